"""Describing a slide by the mean of its bag, whether that is stored or must be embedded."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from histodg._util.progress import progress
from histodg.config import Settings
from histodg.diagnosis.features import Matrix
from histodg.shards.bags import BagReader
from histodg.shards.index import Index
from histodg.shards.streaming import open_or_stream
from histodg.workspace import Workspace

MOST_ROWS = 2048
"""Of one bag. More would take longer to read, and hardly move the mean."""


@dataclass(frozen=True)
class SlideMeans:
    reader: BagReader
    bags: NDArray[np.int64]
    """For each row of the dataset's index, its number in `reader`."""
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
