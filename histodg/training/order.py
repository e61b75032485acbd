"""Which patches each step takes: a pure function of the seed and the step."""

import numpy as np
from numpy.typing import NDArray

from histodg._util.files import seed_from

Rows = NDArray[np.int64]
"""Row numbers of a dataset's index."""

WINDOW_SHARDS = 2
"""Shards of one domain that are shuffled together. Few, so that a small cache can stream them."""
EPOCHS_KEPT = 8
FEWEST_ALIGNED = 8
"""A site with fewer samples has no distribution to speak of, and is pooled with other such."""
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Stream:
    """Endless epochs over some rows. Each epoch shuffles the shards, then windows of them."""

    def __init__(self, rows: Rows, shards: NDArray[np.integer], seed: int) -> None:
        self.rows, self.seed = rows, seed
        # Counted from 0, so that other domains' shards have no bearing on the order.
        self.shards = np.unique(shards, return_inverse=True)[1]
        self._orders: dict[int, Rows] = {}

    def take(self, start: int, stop: int) -> Rows:
        parts = [self.rows[:0]]
        while start < stop:
            epoch, offset = divmod(start, len(self.rows))
            parts.append(self._shuffled(epoch)[offset : offset + stop - start])
            start += len(parts[-1])
        return np.concatenate(parts)

    def _shuffled(self, epoch: int) -> Rows:
        if epoch not in self._orders:
            random = np.random.default_rng([self.seed, epoch])
            window = random.permutation(self.shards.max() + 1)[self.shards] // WINDOW_SHARDS
            order = self.rows[np.lexsort((random.random(len(self.rows)), window))]
            # The last few, since loading asks for steps ahead of those in training.
            self._orders = dict([*self._orders.items(), (epoch, order)][-EPOCHS_KEPT:])
        return self._orders[epoch]


class DomainOrder:
    """The batches of one training domain. With `balance`, the target's strata take turns."""

    def __init__(
        self,
        rows: Rows,
        strata: NDArray[np.integer],
        shards: NDArray[np.integer],
        batch_size: int,
        seed: int,
        balance: bool = False,
    ) -> None:
        self.batch_size, self.seed = batch_size, seed
        if not balance:
            strata = np.zeros_like(strata)
        self.streams = [
            Stream(
                rows[strata == stratum], shards[strata == stratum], seed_from(seed, int(stratum))
            )
            for stratum in np.unique(strata)
        ]

    def batches(self, steps: range) -> Rows:
        """Returns a row for each of these consecutive steps."""
        if len(self.streams) > 1:
            return np.stack([self.batch(step) for step in steps])
        taken = self.streams[0].take(steps.start * self.batch_size, steps.stop * self.batch_size)
        return taken.reshape(len(steps), self.batch_size)

    def batch(self, step: int) -> Rows:
        turns = len(self.streams)
        start, stop = step * self.batch_size, (step + 1) * self.batch_size
        parts = [
            stream.take((start + turns - 1 - turn) // turns, (stop + turns - 1 - turn) // turns)
            for turn, stream in enumerate(self.streams)
        ]
        if turns == 1:
            return parts[0]
        # Some rules divide a batch by position, which must not tell the stratum.
        return np.random.default_rng([self.seed, step]).permutation(np.concatenate(parts))


class SitesInTurns:
    """The batches of one slice that several sites share. Each batch is of a single site."""

    def __init__(self, sites: list[DomainOrder], shares: NDArray[np.floating], seed: int) -> None:
        self.sites, self.seed, self.batch_size = sites, seed, sites[0].batch_size
        self.streams = [stream for site in sites for stream in site.streams]
        self._ends = shares.cumsum() / shares.sum()
        self._start = np.random.default_rng(seed).random()
        self._turns: list[tuple[int, int]] = []
        """Each step so far has its site here, and the number of turns that site had before."""
        self._taken = [0] * len(sites)

    def batches(self, steps: range) -> Rows:
        return np.stack([self.batch(step) for step in steps])

    def batch(self, step: int) -> Rows:
        while len(self._turns) <= step:
            # Steps of the golden ratio give each site its share more evenly than random draws.
            point = (self._start + GOLDEN_RATIO * len(self._turns)) % 1
            site = int(self._ends[:-1].searchsorted(point, "right"))
            self._turns.append((site, self._taken[site]))
            self._taken[site] += 1
        site, turn = self._turns[step]
        return self.sites[site].batch(turn)


def pool_small_sites(sites: list[Rows]) -> list[Rows]:
    """Joins the sites that are too small to be aligned, into pools that are just large enough."""
    pools = [rows for rows in sites if len(rows) >= FEWEST_ALIGNED]
    waiting: list[Rows] = []
    for rows in sorted((rows for rows in sites if len(rows) < FEWEST_ALIGNED), key=len):
        waiting.append(rows)
        if sum(map(len, waiting)) >= FEWEST_ALIGNED:
            pools.append(np.concatenate(waiting))
            waiting = []
    if sum(map(len, waiting)):
        pools.sort(key=len)
        pools[:1] = [np.concatenate([*pools[:1], *waiting])]
    return sorted(pools, key=lambda rows: -len(rows))


def shares_of_slices(sizes: list[int], slices: int) -> NDArray[np.floating]:
    """Lays the sites end to end, cuts them into equal slices, and returns slices × sites.

    So every sample is drawn equally often, and a site that is larger than a slice fills several.
    """
    ends = slices * np.cumsum(sizes) / sum(sizes)
    filled = (np.r_[0, ends] - np.arange(slices)[:, None]).clip(0, 1)
    return np.asarray(np.diff(filled).round(9))
