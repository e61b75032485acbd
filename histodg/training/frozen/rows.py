"""A run's inputs when the backbone is frozen: stored features in place of pixels."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histodg.algorithms.distributed import World
from histodg.models.adapter import Adapter
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.features import FeaturePart
from histodg.runs.spec import RunSpec
from histodg.shards.index import Index
from histodg.training.machine_use import MachineUse
from histodg.training.order import Rows
from histodg.training.rows import Batch, Encoder, FrozenRows

SAMPLE_PER_DOMAIN = 4096
STEPS_AT_ONCE = 10


class FeatureRows(FrozenRows):
    scored_at_once = 2048

    def __init__(
        self, spec: RunSpec, index: Index, parts: Mapping[FeaturePart, Tensor], world: World
    ) -> None:
        super().__init__(spec, index, world)
        sites = self.samples.sites
        self._views: dict[str, list[NDArray[np.float32]]] = {domain: [] for domain in sites}
        for part in sorted(parts, key=lambda part: part.view):
            self._views[part.domain].append(parts[part].numpy())
        self.width = next(iter(parts.values())).shape[1]
        self.view_count = len(self._views[self.fold.training[0]])
        self._names = list(sites)
        self._sites, self._places = np.empty((2, len(self.labels)), np.int64)
        for number, rows in enumerate(sites.values()):
            self._sites[rows], self._places[rows] = number, np.arange(len(rows))

    def encoder(self, resolved: ResolvedMethod, machine_use: MachineUse) -> Encoder:
        adapter = Adapter.standardizing(self.training_sample())
        return Encoder(adapter, adapter.features)

    def training_sample(self) -> Tensor:
        """Unaugmented, and without validation or held-out patches."""
        return torch.cat([*self.unaugmented([r[:SAMPLE_PER_DOMAIN] for r in self.training_parts])])

    def batch(self, step: int) -> Batch:
        return next(self._gathered(range(step, step + 1)))

    def batches(self, steps: range) -> Iterator[Batch]:
        # Several steps at a time, as a call costs more than gathering one step's features.
        for start in range(0, len(steps), STEPS_AT_ONCE):
            yield from self._gathered(steps[start : start + STEPS_AT_ONCE])

    def unaugmented(self, groups: Sequence[Rows]) -> Iterator[Tensor]:
        return (torch.from_numpy(self._features(rows, 0)) for rows in groups)

    def vectors(self, rows: Rows, view: int) -> Tensor:
        return torch.from_numpy(self._features(rows, view))

    def _features(self, rows: Rows, view: int) -> NDArray[np.float32]:
        """Gathers one view of these rows, from the file of each one's site."""
        sites, places = self._sites[rows], self._places[rows]
        if len(present := np.unique(sites)) == 1:
            return self._views[self._names[present[0]]][view].take(places, 0)
        features = np.empty((*rows.shape, self.width), np.float32)
        for site in present:
            features[sites == site] = self._views[self._names[site]][view][places[sites == site]]
        return features

    def _gathered(self, steps: range) -> Iterator[Batch]:
        rows = np.stack([order.batches(steps) for order in self.orders], 1)
        mine = self.world.share(rows.shape[2])
        share, views = slice(mine.start, mine.stop), len(self._views[self.fold.training[0]])
        inputs = np.empty((*rows.shape[:2], len(mine), self.width), np.float32)
        for number, order in enumerate(self.orders):
            own = rows[:, number, share]
            if views == 1:
                inputs[:, number] = self._features(own, 0)
                continue
            sources = (np.random.default_rng([order.seed, step, 2]) for step in steps)
            drawn = [source.integers(views, size=rows.shape[2]) for source in sources]
            chosen = np.array(drawn)[:, share]
            for view in range(views):
                inputs[:, number][chosen == view] = self._features(own[chosen == view], view)
        return zip(torch.from_numpy(inputs), torch.from_numpy(self.labels[rows]), strict=True)
