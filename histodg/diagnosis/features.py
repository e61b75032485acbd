"""Describes patches and slides by numbers: by hand-made measures, or by a pretrained backbone."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from histodg._util.images import Image
from histodg._util.progress import progress
from histodg.config import Settings, TrainSettings
from histodg.shards.bags import BagReader
from histodg.shards.index import Index
from histodg.shards.streaming import open_or_stream
from histodg.stain.augmenters import HED_VECTORS
from histodg.stain.estimate import concentrations, optical_density
from histodg.workspace import Workspace

Matrix = NDArray[np.float64]
Describe = Callable[[Sequence[Image]], Matrix]


def stain_amounts(image: Image) -> NDArray[np.float32]:
    """Haematoxylin and eosin by fixed vectors, so that they compare between patches."""
    return concentrations(optical_density(image), HED_VECTORS[:2])


def colour_and_texture(images: Sequence[Image]) -> Matrix:
    def describe(image: Image) -> list[float]:
        lab = cv2.cvtColor(image, cv2.COLOR_RGB2LAB)
        lightness = lab[..., 0].astype(np.float32)
        blurred = [lightness, *(cv2.GaussianBlur(lightness, (0, 0), s) for s in (1, 2, 4))]
        detail = np.log1p(np.diff(blurred, axis=0).std(axis=(1, 2)))
        return [*np.percentile(lab.reshape(-1, 3), [5, 25, 50, 75, 95], axis=0).ravel(), *detail]

    return np.array([describe(image) for image in images], np.float64)


def nuclear_shape(images: Sequence[Image]) -> Matrix:
    """The number, size and elongation of the patches of haematoxylin, whatever its strength."""

    def describe(image: Image) -> list[float]:
        # Eosin absorbs hardly any red.
        red = cv2.resize(optical_density(image)[..., 0], (128, 128), interpolation=cv2.INTER_CUBIC)
        middle, high = np.percentile(red, [50, 98])
        nuclei = (red > (middle + high) / 2).astype(np.uint8)
        blobs = cv2.findContours(nuclei, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0]
        moments = [m for m in map(cv2.moments, blobs) if m["m00"] >= 4]
        if not moments:
            return [0.0] * 6
        areas = np.log([m["m00"] for m in moments])
        elongations = [
            np.hypot(m["mu20"] - m["mu02"], 2 * m["mu11"]) / (m["mu20"] + m["mu02"])
            for m in moments
        ]
        sizes = np.percentile(areas, [50, 90])
        return [nuclei.mean(), np.log(len(moments)), *sizes, *np.percentile(elongations, [25, 50])]

    return np.array([describe(image) for image in images], np.float64)


def require_backbone(name: str, root: Path, ssl_weights: str | None) -> None:
    from histodg.models import resolve_backbone

    resolve_backbone(name, root, ssl_weights).check()


def pretrained(name: str, root: Path, train: TrainSettings, side: int) -> Describe:
    """Describe patches of `side` px by a backbone's features, in the precision of a frozen run."""
    import torch

    from histodg._util.gpus import usable_device
    from histodg.embedding.embedder import Embedder
    from histodg.models import resolve_backbone

    source, device = resolve_backbone(name, root, train.ssl_weights), usable_device()
    embedder = Embedder.build(source, side, device, train.precision)

    def describe(images: Sequence[Image]) -> Matrix:
        return np.asarray(embedder(torch.from_numpy(np.stack(images))).cpu(), np.float64)

    return describe


MOST_ROWS = 2048
"""At most this many rows of a bag are read. More would take longer, and hardly move the mean."""


@dataclass(frozen=True)
class SlideMeans:
    reader: BagReader
    bags: NDArray[np.int64]
    """This maps each row of the dataset's index to its number in `reader`."""
    warnings: list[str]

    def of(self, rows: Sequence[int]) -> Matrix:
        means = []
        with closing(self.reader), progress("Describing slides", len(rows)) as advance:
            for bag in self.bags[list(rows)].tolist():
                size = int(self.reader.sizes[bag])
                some = np.sort(np.random.default_rng(0).permutation(size)[:MOST_ROWS])
                means.append(self.reader.read(bag, some).features.mean(0, dtype=np.float64))
                advance(1)
        return np.array(means)


def stored_means(workspace: Workspace, settings: Settings, index: Index) -> SlideMeans:
    reader = BagReader(index, open_or_stream(index, workspace, settings.stream))
    return SlideMeans(reader, np.arange(len(index.patches)), [])


def embedded_means(workspace: Workspace, settings: Settings, backbone: str) -> SlideMeans:
    """Embed the slides as a run of ERM on this backbone does, so a later sweep finds the bags."""
    from histodg._util.gpus import usable_device
    from histodg.embedding.slides import SlideBags
    from histodg.planning.resolved import ResolvedMethod
    from histodg.planning.specs import plan_runs

    # Every domain is described, whatever role the study gives it.
    changes = {"algorithms": ["ERM"], "domains": {}, "sweep.leave_one_domain_out": False}
    plain = settings.changed({**changes, "train.backbone": backbone, "train.processes": 1})
    spec = plan_runs(plain, workspace)[0]
    device = usable_device()
    resolved = ResolvedMethod.of("ERM", plain, workspace)
    bags = SlideBags(resolved, plain, workspace, device).open(spec)
    reader = BagReader(bags.index, open_or_stream(bags.index, workspace, settings.stream))
    return SlideMeans(reader, bags.rows[0], bags.warnings)
