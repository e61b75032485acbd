"""Loads batches ahead of their use, in worker processes, while streamed shards are fetched."""

import atexit
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from histodg.errors import UserError
from histodg.shards.reader import Reader, Rows
from histodg.training.handover import JOBS_A_WORKER, Buffers, Parcel

JOBS_AHEAD = 16
"""A streaming reader fetches so many batches beyond those that loaders work on."""

Job = TypeVar("Job")
Item = TypeVar("Item")


class Loaders(Generic[Job, Item]):
    """Runs jobs in processes that start on first use, and live as long as this object."""

    def __init__(
        self, load: Callable[[Job], Item], reader: Reader, workers: int, device: torch.device
    ) -> None:
        self._reader, self._jobs = reader, _JobSampler()
        forks = workers > 0 and sys.platform == "linux"
        self._loader = DataLoader(
            _Items(load, Buffers(workers) if forks else None),
            batch_size=None,
            sampler=self._jobs,
            num_workers=workers,
            # Python 3.14's default would import torch again, and lack the plug-ins.
            multiprocessing_context="fork" if forks else None,
            prefetch_factor=JOBS_A_WORKER if workers else None,
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
        )

    def load(self, jobs: Iterable[Job], rows: Iterable[Rows]) -> Generator[Item, None, None]:
        """Yields each job's item in order, pinned for a GPU. Each job reads its `rows`."""
        self._jobs.coming = iter(jobs)
        ahead = JOBS_A_WORKER * self._loader.num_workers + JOBS_AHEAD
        with closing(self._reader.schedule(rows, ahead)) as readable:
            next(readable, None)
            items = iter(self._loader)
            # With pinned memory, torch's exit hook would keep each ended process's files open.
            atexit.unregister(getattr(items, "_clean_up_worker", lambda: None))
            for item in items:
                if isinstance(item, UserError):
                    raise item
                yield item
                next(readable, None)


def load_ahead(
    load: Callable[[Job], Item],
    jobs: Sequence[Job],
    rows_of: Callable[[Job], Rows],
    reader: Reader,
    workers: int,
    device: torch.device,
) -> Iterator[Item]:
    """Yields each job's item, from processes that end after the last."""
    return Loaders(load, reader, min(workers, len(jobs)), device).load(jobs, map(rows_of, jobs))


class _JobSampler:
    """This sampler is refilled, because a DataLoader's sampler cannot be replaced."""

    coming: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        # Lets go of jobs that are done. They may refer to what keeps the loaders, and in a cycle
        # of references each process would take five seconds to end.
        yield from self.coming
        self.coming = iter(())


class _Items(Dataset[object], Generic[Job, Item]):
    """Runs one job. A `UserError` is returned, as raising it would add a traceback to its text."""

    def __init__(self, load: Callable[[Job], Item], buffers: Buffers | None) -> None:
        self.load, self.buffers = load, buffers

    def __getitem__(self, job: Job) -> object:
        try:
            item = self.load(job)
            worker = get_worker_info()
            return item if worker is None else Parcel(item, self.buffers, worker.id)
        except UserError as error:
            return error
