"""Delivers batches of patches, from the cache where they are kept and otherwise from loaders."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, tee
from typing import Any, Generic, NamedTuple, TypeVar
from weakref import WeakSet

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histodg._util.images import Image
from histodg.shards.index import Index
from histodg.shards.reader import Reader, Rows
from histodg.training.loading import Loaders
from histodg.training.patches.cache import DevicePatches, HostPatches, PatchCache, on_device

ROWS_A_JOB = 64
"""Larger batches are joined from such parts, which bounds the memory that loaders hold."""

JobT = TypeVar("JobT")
PixelsAndDraws = tuple[NDArray[np.uint8] | None, NDArray[np.float32] | None]
"""This holds pixels, and the draws for whatever augmentation is left to the device."""
Work = Callable[[JobT, Rows, list[Image] | None], PixelsAndDraws]
"""A loader calls this with a job, its rows, and their patches unless the device keeps those."""


class PatchBatch(NamedTuple):
    """Holds a batch's pixels, and the draws for the augmentation that the device still applies."""

    pixels: Tensor
    draws: Tensor | None


@dataclass(frozen=True)
class _Loaded:
    """Holds what a loader sends back for one job."""

    pixels: Tensor | None
    draws: NDArray[np.float32] | None
    """These stay an array, which crosses a pipe faster than a tensor's memory is handed over."""

    def pin_memory(self) -> "_Loaded":
        return self if self.pixels is None else replace(self, pixels=self.pixels.pin_memory())


@dataclass(frozen=True)
class _LoadJob(Generic[JobT]):
    """Loads one job. It is a class and not a closure, because a loader process may unpickle it."""

    reader: Reader
    host: HostPatches | None
    work: Work[JobT] | None

    def __call__(self, order: tuple[JobT, Rows, Rows]) -> _Loaded:
        """Loads an order, which is a job, its rows, and those of them that must be read."""
        job, rows, asked = order
        pixels, draws = None, None
        if self.host:
            images = [self.host.image(self.reader, row) for row in rows]
            pixels, draws = self.work(job, rows, images) if self.work else (np.stack(images), None)
        else:
            if len(asked):
                pixels = np.stack([self.reader.image(row) for row in asked])
            if self.work:
                _, draws = self.work(job, rows, None)
        return _Loaded(None if pixels is None else torch.from_numpy(pixels), draws)


class PatchFeed:
    """Feeds patches to one run or one embedding. Its loader processes last until it is closed."""

    def __init__(
        self,
        index: Index,
        reader: Reader,
        cache: PatchCache | None,
        workers: int,
        device: torch.device,
        keep_on_device: bool,
    ) -> None:
        self.reader, self.workers, self.device = reader, workers, device
        cache = cache or PatchCache()
        self.kept: DevicePatches | HostPatches
        if keep_on_device:
            self.kept = cache.open(DevicePatches, index, device)
        else:
            self.kept = cache.open(HostPatches, index, device)
        self._idle: dict[Work[Any] | None, Loaders[Any, _Loaded]] = {}
        self._streams: WeakSet[Generator[PatchBatch, None, None]] = WeakSet()

    def stream(
        self, work: Work[JobT] | None, jobs: Sequence[JobT], rows_of: Callable[[JobT], Rows]
    ) -> Iterator[PatchBatch]:
        """Yields each job's batch in order, while loaders prepare the coming ones."""
        stream = self._stream(work, jobs, rows_of)
        self._streams.add(stream)
        return stream

    def one(self, work: Work[JobT], job: JobT, rows: Rows) -> PatchBatch:
        """Loads one job's batch at once, in this process."""
        (order,) = self._orders([job], lambda _: rows)
        return self._batch(*order[1:], _LoadJob(self.reader, self._host, work)(order))

    def unaugmented(self, groups: Sequence[Rows]) -> Iterator[Tensor]:
        """Yields the plain pixels of each group of rows."""
        parts = [np.split(rows, range(ROWS_A_JOB, len(rows), ROWS_A_JOB)) for rows in groups]
        if self._host is None and not any(len(self.kept.absent(rows)) for rows in groups):
            yield from (self._batch(rows, rows[:0], _Loaded(None, None)).pixels for rows in groups)
            return
        stream = self.stream(None, [rows for own in parts for rows in own], lambda rows: rows)
        for own in parts:
            yield joined([batch.pixels for batch in islice(stream, len(own))], self.device)

    def read_often(self, groups: Sequence[Rows], shards_in_use: int) -> None:
        """Has a streaming reader keep those of these rows that are not decoded yet."""
        # Also those with a slot: beside training's shards they could only be fetched one by one.
        self.reader.keep([*map(self.kept.absent, groups)], shards_in_use)
        self._idle.clear()  # Their copies of the reader do not know of it.

    def close(self) -> None:
        for stream in list(self._streams):
            stream.close()
        self._idle.clear()
        self.reader.close()

    @property
    def _host(self) -> HostPatches | None:
        return self.kept if isinstance(self.kept, HostPatches) else None

    def _stream(
        self, work: Work[JobT] | None, jobs: Sequence[JobT], rows_of: Callable[[JobT], Rows]
    ) -> Generator[PatchBatch, None, None]:
        loaders = self._idle.pop(work, None) or Loaders(
            _LoadJob(self.reader, self._host, work), self.reader, self.workers, self.device
        )
        ordered, awaited = tee(self._orders(jobs, rows_of))
        items = loaders.load(ordered, self._unread(map(rows_of, jobs)))
        for number, (_, rows, asked) in enumerate(awaited, 1):
            loaded = next(items)
            if number == len(jobs):
                # Lets go of the shards now, since a caller need not ask beyond its last batch.
                next(items, None)
                self._idle[work] = loaders
            yield self._batch(rows, asked, loaded)

    def _orders(
        self, jobs: Sequence[JobT], rows_of: Callable[[JobT], Rows]
    ) -> Iterator[tuple[JobT, Rows, Rows]]:
        """Yields each job with its rows, and with the rows that a loader is asked to read."""
        rows, again = tee(map(rows_of, jobs))
        asked = map(np.unique, self._unread(again)) if self._host is None else again
        return zip(jobs, rows, asked, strict=True)

    def _unread(self, coming: Iterable[Rows]) -> Iterator[Rows]:
        """Yields each job's rows that are not cached, and will not be after the jobs before it."""
        on_their_way = np.zeros(len(self.kept.slots), bool)
        for rows in coming:
            unread = self.kept.absent(rows[~on_their_way[rows]])
            on_their_way[unread] = self.kept.slots[unread] >= 0
            yield unread

    def _batch(self, rows: Rows, asked: Rows, loaded: _Loaded) -> PatchBatch:
        """Completes what a loader sent with the patches that the device keeps."""
        draws = None if loaded.draws is None else on_device(loaded.draws, self.device)
        if isinstance(self.kept, HostPatches):
            assert loaded.pixels is not None
            return PatchBatch(loaded.pixels, draws)
        absent = self.kept.absent(rows)
        if len(absent) and not np.isin(absent, asked).all():
            # Another feed of the same cache has taken their slots since they were asked for.
            asked = np.unique(absent)
            loaded = _LoadJob[None](self.reader, None, None)((None, rows, asked))
        return PatchBatch(self.kept.gather(rows, asked, loaded.pixels), draws)


def joined(parts: Sequence[Tensor], device: torch.device, dimension: int = 0) -> Tensor:
    """Moves the parts to the device, and concatenates them there."""
    moved = [part.to(device, non_blocking=True) for part in parts]
    return torch.cat(moved, dimension) if len(moved) > 1 else moved[0]
