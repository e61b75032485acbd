"""Which patches each step takes: a pure function of the seed and the step."""

import numpy as np
from numpy.typing import NDArray

from histodg._util.files import seed_from

Rows = NDArray[np.int64]
"""Row numbers of a dataset's index."""

WINDOW_SHARDS = 2
"""Shards of one domain that are shuffled together. Few, so that a small cache can stream them."""
EPOCHS_KEPT = 8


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
