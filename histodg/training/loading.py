"""Running loading jobs ahead of their use, in worker processes and with shards on their way."""

import atexit
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from histodg.errors import UserError
from histodg.shards.reader import Reader, Rows

JOBS_AHEAD = 16
"""How far a streaming reader fetches beyond the batches that loaders work on."""

Job = TypeVar("Job")
Item = TypeVar("Item")


class Loaders(Generic[Job, Item]):
    """Processes that start with the first jobs, and wait for more for as long as this is kept."""

    def __init__(
        self, load: Callable[[Job], Item], reader: Reader, workers: int, device: torch.device
    ) -> None:
        self._reader, self._jobs = reader, _Jobs()
        self._loader = DataLoader(
            _Items(load),
            batch_size=None,
            sampler=self._jobs,
            num_workers=workers,
            # Python 3.14's default would import torch again, and lack the plug-ins.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
            generator=torch.Generator(),
        )

    def load(self, jobs: Iterable[Job], rows: Iterable[Rows]) -> Generator[Item, None, None]:
        """Each job's item, in order, and pinned for a GPU. `rows` are those that each job reads."""
        self._jobs.coming = iter(jobs)
        ahead = 2 * self._loader.num_workers + JOBS_AHEAD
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
    """Each job's item, from processes that end with the last."""
    return Loaders(load, reader, min(workers, len(jobs)), device).load(jobs, map(rows_of, jobs))


class _Jobs:
    """A DataLoader's sampler cannot be replaced, so this one is refilled."""

    coming: Iterator[Any] = iter(())

    def __iter__(self) -> Iterator[Any]:
        # Lets go of jobs that are done. They may refer to what keeps the loaders, and in a cycle
        # of references each process would take five seconds to end.
        yield from self.coming
        self.coming = iter(())


class _Items(Dataset[Item | UserError], Generic[Job, Item]):
    def __init__(self, load: Callable[[Job], Item]) -> None:
        self.load = load

    def __getitem__(self, job: Job) -> Item | UserError:
        try:
            return self.load(job)
        except UserError as error:
            # Raised in a worker, it would arrive with a traceback in its message.
            return error
