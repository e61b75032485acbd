"""Deals the samples of some shards to DDP's ranks and their loader processes."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from webdataset.utils import pytorch_worker_info

MOST_LOADERS = 128


class RankShare:
    """Splits by sample and not by shard: DDP hangs unless every rank takes as many steps."""

    def __init__(self, members: dict[str, NDArray[np.int64]]) -> None:
        """`members` has the places of the wanted samples in each shard, by its address."""
        self._members, self._mine = members, dict[str, set[int]]()
        # Loader processes end after an epoch, so they count their epochs in shared memory. Each
        # number of them counts apart, or those of one loader could disagree.
        self._epochs = torch.zeros(
            MOST_LOADERS + 1, MOST_LOADERS, dtype=torch.int32
        ).share_memory_()

    @property
    def length(self) -> int:
        """The number of samples that this rank gets in an epoch."""
        return int(sum(map(len, self._members.values())) // pytorch_worker_info()[1])

    def shards(self, shards: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Starts an epoch, and yields the shards that this process needs in it."""
        self._mine = self._deal()
        yield from (shard for shard in shards if self._mine[shard["url"]])

    def samples(self, samples: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        seen = Counter[str]()
        for sample in samples:
            if seen[url := sample["__url__"]] in self._mine[url]:
                yield sample
            seen[url] += 1

    def _deal(self) -> dict[str, set[int]]:
        """Lines the shards up in the epoch's order, and takes this process's stretch of them."""
        rank, ranks, worker, workers = pytorch_worker_info()
        epoch = int(self._epochs[workers, worker])
        self._epochs[workers, worker] += 1
        urls, total, offset = list(self._members), sum(map(len, self._members.values())), 0
        if ranks > 1 and epoch:
            random = np.random.default_rng(epoch)
            urls = [urls[n] for n in random.permutation(len(urls))]
            offset = int(random.integers(total))
        each = total // ranks
        start, stop = (rank * each + each * n // workers for n in (worker, worker + 1))
        mine = {}
        for url in urls:
            turns = (offset + np.arange(len(places := self._members[url]))) % total
            mine[url] = set(places[(start <= turns) & (turns < stop)].tolist())
            offset += len(places)
        return mine
