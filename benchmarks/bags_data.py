"""Synthetic bags, and a workspace that holds them or those of a manifest."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from histodg._util.files import digest
from histodg.config import Settings, parse_settings
from histodg.dataset import Bag, DatasetInfo
from histodg.defaults import BAG_STEPS
from histodg.shards.bags import BagSample, write_bags
from histodg.shards.index import Location
from histodg.sources.bags.feature_files import read_bag
from histodg.workspace import Workspace
from histodg.workspace.template import create_workspace

NAME = "slides"
TISSUES = 8


@dataclass(frozen=True)
class SyntheticBags:
    """Each row is one of a few tissues, moved by its site, its slide and noise.

    In the second class, a share of the rows is also moved in one direction. By default the sites,
    bags and width are of the sizes of the lung study's.
    """

    slides: tuple[int, ...] = (82, 63, 117, 134, 73)
    rows: tuple[int, int] = (1, 91)
    width: int = 192
    share: float = 0.5
    strength: float = 3

    def __iter__(self) -> Iterator[BagSample]:
        random = np.random.default_rng(0)
        tissues = random.standard_normal((TISSUES, self.width), np.float32)
        direction = random.standard_normal(self.width, np.float32) / self.width**0.5
        for site, slides in enumerate(self.slides):
            shift, prior = 0.5 * random.normal(size=self.width), random.uniform(0.3, 0.7)
            for slide in range(slides):
                size = random.integers(*self.rows, endpoint=True)
                kinds = random.choice(TISSUES, size, p=random.dirichlet(np.ones(TISSUES)))
                rows = tissues[kinds] + random.standard_normal((size, self.width), np.float32)
                rows += shift + 0.5 * random.normal(size=self.width)
                if label := int(random.random() < prior):
                    rows[: max(1, round(self.share * size))] += self.strength * direction
                name, bag = f"site{site}-slide{slide}", Bag(rows)
                yield BagSample(name, f"site{site}", label, name, f"{name}.npy", bag)


def bags_of(manifest: Path) -> list[BagSample]:
    """Of a table with the columns path, domain, label and group."""
    rows = list(csv.DictReader(manifest.read_text("utf-8").splitlines()))
    classes = sorted({row["label"] for row in rows})
    return [
        BagSample(
            digest(row["path"]),
            row["domain"],
            classes.index(row["label"]),
            row["group"],
            row["path"],
            read_bag(manifest.parent / row["path"]),
        )
        for row in rows
    ]


def workspace_of(bags: Iterable[BagSample], folder: Path) -> Workspace:
    samples = sorted(bags, key=lambda sample: (sample.domain, sample.key))
    classes = [str(label) for label in sorted({sample.label for sample in samples})]
    info = DatasetInfo(
        name=NAME,
        domains=sorted({sample.domain for sample in samples}),
        classes=classes,
        positive=classes[1] if len(classes) == 2 else None,
        size=0,
        kind="bags",
        width=samples[0].bag.features.shape[1],
    )
    workspace = create_workspace(folder)
    write_bags(Location.of(workspace, NAME), info, samples)
    return workspace


def settings_of(trials: int = 1, hparams: dict[str, Any] | None = None, **train: Any) -> Settings:
    """ERM, as the slides preset trains it."""
    return parse_settings(
        {
            "dataset": NAME,
            "sweep": {"draws": 1, "trials": trials},
            "train": {"steps": BAG_STEPS, **train},
            "hparams": hparams,
        }
    )
