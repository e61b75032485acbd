"""A run's inputs when a sample is a bag: parts of bags to train on, and whole bags to score."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histodg.algorithms.distributed import World
from histodg.models.pooling import MARKS, POOLINGS, ROWS_AT_ONCE, Pooling
from histodg.models.probe import bag_statistics
from histodg.planning.methods import Method
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.spec import RunSpec
from histodg.shards.bags import BagReader
from histodg.shards.index import Index
from histodg.shards.reader import Reader
from histodg.training.loading import load_ahead
from histodg.training.machine_use import MachineUse
from histodg.training.order import WINDOW_SHARDS, Rows
from histodg.training.parts.combat import Correction, corrections_of_run
from histodg.training.rows import Batch, Encoder, FrozenRows

USUAL_GIGABYTES = 0.5
"""Larger sets are left to the operating system's cache, which all workers share."""
ARRAY_OVERHEAD = 200
"""Bytes, which count where there are very many bags of one short vector."""
SHARDS_AHEAD = 2

Features = NDArray[np.floating[Any]]


class BagCache:
    def __init__(self, index: Index, stored: Reader, gigabytes: float | None = None) -> None:
        self.fingerprint = index.description.fingerprint
        self._reader = BagReader(index, stored)
        self.sizes = self._reader.sizes
        self.width = int(index.patches["width"].iloc[0])
        self._shards = index.patches["shard"].to_numpy()
        self._costs = index.patches["size"].to_numpy(np.int64) + ARRAY_OVERHEAD
        self._room = 1e9 * (USUAL_GIGABYTES if gigabytes is None else gigabytes)
        self._kept: dict[int, Features] = {}
        self._is_kept = np.zeros(len(self.sizes), bool)
        self._statistics: dict[int, Tensor] = {}

    @property
    def stored(self) -> Reader:
        """Each run has its own, since one that streams holds that run's validation bags."""
        return self._reader.stored

    @stored.setter
    def stored(self, reader: Reader) -> None:
        self._reader.stored = reader

    def hold(self, bags: Rows) -> bool:
        """Read all of these now if they fit. Returns whether they are in memory."""
        absent = self.absent(bags)
        if self._costs[absent].sum() > self._room:
            return False
        for _ in self.whole(absent):
            pass
        return True

    def absent(self, bags: Rows) -> Rows:
        return bags[~self._is_kept[bags]]

    def whole(self, bags: Rows) -> Iterator[Features]:
        """Each is kept while there is room: validation asks for the same ones again and again."""
        for bag in self.fetched(bags):
            features = self.part(bag)
            if not self._is_kept[bag] and self._costs[bag] <= self._room:
                self._kept[bag], self._is_kept[bag] = features, True
                self._room -= self._costs[bag]
            yield features

    def statistics(self, bags: Rows) -> Tensor:
        """Returns the mean and the deviation of each bag's rows. A bag is read once for them."""
        new = np.unique([bag for bag in bags if bag not in self._statistics]).astype(np.int64)
        for bag, features in zip(new.tolist(), self.whole(new) if len(new) else (), strict=True):
            self._statistics[bag] = bag_statistics(torch.from_numpy(features))
        return torch.stack([self._statistics[bag] for bag in bags.tolist()])

    def part(self, bag: int, rows: Rows | None = None) -> Features:
        """These rows of one bag, or all. The caller must not change them."""
        if (kept := self._kept.get(bag)) is None:
            return self._reader.read(bag, rows).features
        return kept if rows is None else kept[rows]

    def fetched(self, bags: Rows) -> Iterator[int]:
        """Each bag's number, once its shard has come from the remote if it is streamed."""
        parts: Sequence[Rows] = np.split(bags, np.flatnonzero(np.diff(self._shards[bags])) + 1)
        with closing(self.stored.schedule(map(self.absent, parts), SHARDS_AHEAD)) as readable:
            for part in parts:
                next(readable)
                yield from part.tolist()


SAMPLED_ROWS, FEWEST_SAMPLED_BAGS = 4096, 64
"""The features' means and deviations come from this many rows and bags of each domain."""


class BagRows(FrozenRows):
    """Here a row of the index is called a sample, since a bag has rows of its own."""

    _pooling: Pooling

    def __init__(
        self,
        spec: RunSpec,
        index: Index,
        bags: BagCache,
        world: World,
        workers: int = 0,
        views: Rows | None = None,
    ) -> None:
        """`views` is each sample's number in `bags`, plain and then augmented, or -1 for none."""
        super().__init__(spec, index, world)
        self.bags = bags
        self.views = np.arange(len(self.labels))[None] if views is None else views
        used = self.views[:, np.concatenate([*self.rows.values()])]
        self._in_memory = bags.hold(np.unique(used[used >= 0]))
        self.workers = 0 if self._in_memory else workers
        self._domains = index.patches["domain"].to_numpy()
        self.width, self.view_count = bags.width, len(self.views)
        self._corrections: dict[str, Correction] = {}
        if Method.parse(spec.method).harmonizer:
            means = {site: self._means(samples) for site, samples in self.samples.sites.items()}
            self._corrections = corrections_of_run(means, spec)
        if not spec.protocol.is_solved:
            self._warn_if_few_are_drawn()

    def _warn_if_few_are_drawn(self) -> None:
        trained = sum(map(len, self.training_parts))
        drawn = self.spec.protocol.steps * sum(order.batch_size for order in self.orders)
        if drawn < trained:
            self.warnings.append(
                f"A run draws only {drawn:,} of its {trained:,} training samples. Raise "
                "train.steps or hparams.batch_size."
            )

    def vectors(self, rows: Rows, view: int) -> Tensor:
        statistics = self.bags.statistics(self.views[view, rows])
        for own, site in zip(statistics, self._domains[rows], strict=True):
            if correction := self._corrections.get(site):
                # A correction shifts and scales each feature, and a deviation is only scaled.
                mean, above = correction(torch.stack([own[0], own[0] + own[1]]))
                own[0], own[1] = mean, above - mean
        return statistics.flatten(1)

    def encoder(self, resolved: ResolvedMethod, machine_use: MachineUse) -> Encoder:
        assert self.spec.protocol.pooling
        self._pooling = POOLINGS[self.spec.protocol.pooling](self.bags.width)
        self._pooling.standardize_by(torch.cat([*map(self._some_rows, self.training_parts)]))
        return Encoder(self._pooling, self._pooling.features)

    def batch(self, step: int) -> Batch:
        """Padded to the longest bag of the whole batch, so that every rank's has one shape."""
        assert self.spec.protocol.bag_size
        samples, bags = self._drawn(step)
        lengths = self.bags.sizes[bags].clip(max=self.spec.protocol.bag_size)
        mine = self.world.share(bags.shape[1])
        batch = np.zeros((len(bags), len(mine), lengths.max(), self.bags.width + 1), np.float32)
        for domain, order in enumerate(self.orders):
            ends = lengths[domain].cumsum().tolist()
            marks = np.random.default_rng([order.seed, step, 4]).integers(1, MARKS + 1, ends[-1])
            for slot, position in enumerate(mine):
                bag, length = int(bags[domain, position]), int(lengths[domain, position])
                place = batch[domain, slot, :length]
                place[:, :-1] = self._part(bag, length, [order.seed, step, position, 5])
                place[:, -1] = marks[ends[position] - length : ends[position]]
        inputs = torch.from_numpy(batch)
        if self._corrections:
            for own, sample in zip(inputs.flatten(0, 1), samples[:, mine].flat, strict=True):
                own[:, :-1] = self._corrections[self._domains[sample]](own[:, :-1])
        return inputs, torch.from_numpy(self.labels[samples])

    def batches(self, steps: range) -> Iterator[Batch]:
        if self._in_memory:
            return map(self.batch, steps)
        validation = [self.views[0, samples] for samples in self.validation_parts]
        windows = sum(len(order.streams) for order in self.orders)
        self.bags.stored.keep(validation, windows * WINDOW_SHARDS)
        return load_ahead(
            self.batch,
            steps,
            lambda step: self._drawn(step)[1].ravel(),
            self.bags.stored,
            self.workers,
            self.world.device,
        )

    def unaugmented(self, groups: Sequence[Rows]) -> Iterator[Tensor]:
        """Pooled already, with the present weights: a group of whole bags may not fit in memory."""
        if not groups:
            return
        every = np.concatenate(groups)
        bags = map(self._corrected, every.tolist(), self.bags.whole(self.views[0, every]))
        for samples in groups:
            counts = _counts_at_once(self.bags.sizes[self.views[0, samples]].tolist())
            # Small results, kept apart, would each stop a whole bag's memory from being reused.
            pooled = self._pooling.centre.new_empty(len(samples), self._pooling.features)
            for part in pooled.split(counts):
                part.copy_(self._pooling.whole([*islice(bags, len(part))]).features)
            yield pooled

    def close(self) -> None:
        self.bags.stored.close()

    def _drawn(self, step: int) -> tuple[Rows, Rows]:
        """The step's samples, and for each the bag of one of its views."""
        samples = self.batch_rows(step)
        if len(self.views) == 1:
            return samples, self.views[0, samples]
        chosen = [
            np.random.default_rng([order.seed, step, 2]).integers(len(self.views), size=len(own))
            for order, own in zip(self.orders, samples, strict=True)
        ]
        return samples, self.views[np.stack(chosen), samples]

    def _part(self, bag: int, most: int, seed: list[int]) -> Features:
        if (size := int(self.bags.sizes[bag])) <= most:
            return self.bags.part(bag)
        rows = np.random.default_rng(seed).choice(size, most, replace=False, shuffle=False)
        return self.bags.part(bag, np.sort(rows))

    def _some_rows(self, samples: Rows) -> Tensor:
        """Shards are shuffled, so the first samples are a random choice."""
        bags = self.views[0, samples]
        enough = int(np.searchsorted(self.bags.sizes[bags].cumsum(), SAMPLED_ROWS)) + 1
        bags = bags[: max(enough, FEWEST_SAMPLED_BAGS)]
        each = -(-SAMPLED_ROWS // len(bags))
        fetched = enumerate(self.bags.fetched(bags))
        parts = [self._part(bag, each, [number]) for number, bag in fetched]
        return torch.cat([rows.float() for rows in map(self._corrected, samples.tolist(), parts)])

    def _means(self, samples: Rows) -> Tensor:
        """ComBat's samples are slides: the rows of one slide are not independent."""
        bags = self.bags.whole(self.views[0, samples[:SAMPLED_ROWS]])
        return torch.from_numpy(np.stack([bag.mean(0, dtype=np.float32) for bag in bags]))

    def _corrected(self, sample: int, features: Features) -> Tensor:
        rows = torch.from_numpy(features)
        return self._corrections[self._domains[sample]](rows.float()) if self._corrections else rows


def _counts_at_once(sizes: Sequence[int]) -> list[int]:
    """Consecutive bags that are small enough to share a pass."""
    counts, rows = [0], 0
    for size in sizes:
        if rows and rows + size > ROWS_AT_ONCE:
            counts.append(rows := 0)
        counts[-1] += 1
        rows += size
    return counts
