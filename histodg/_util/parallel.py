"""Jobs in worker processes, with shared progress and no orphans."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from functools import lru_cache
from multiprocessing.sharedctypes import Synchronized
from typing import TypeVar

from threadpoolctl import ThreadpoolController

from histodg._util.progress import progress
from histodg.errors import UserError

Job = TypeVar("Job")
Result = TypeVar("Result")

# Forking spares each worker seconds of imports, but is safe only on Linux. joblib would not
# do: its default workers import everything again, and its forked ones hang if one is killed.
_CONTEXT = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")

_finished: "Synchronized[int] | None" = None


def available_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def tick() -> None:
    """Count one unit of a job's work towards the progress bar."""
    if _finished is not None:
        with _finished.get_lock():
            _finished.value += 1


@lru_cache(maxsize=1)
def _thread_pools(modules: int) -> ThreadpoolController:
    """Finding them takes longer than a fork, and only an import brings new ones."""
    return ThreadpoolController()


def _start_worker(counter: "Synchronized[int] | None") -> None:
    global _finished
    _finished = counter
    _thread_pools(len(sys.modules)).limit(limits=1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def worker_pool(workers: int, counter: "Synchronized[int] | None" = None) -> ProcessPoolExecutor:
    """Starts workers of one thread each. They leave interrupts to this process, and end with it."""
    _thread_pools(len(sys.modules))  # for forked workers to inherit
    return ProcessPoolExecutor(workers, _CONTEXT, _start_worker, (counter,))


def map_in_parallel(
    work: Callable[[Job], Result], jobs: Sequence[Job], description: str, total_ticks: int
) -> list[Result]:
    """The results in the order of the jobs. The first failure stops the other workers."""
    counter = _CONTEXT.Value("q", 0)
    others = set(multiprocessing.active_children())
    with worker_pool(max(1, min(len(jobs), available_cores())), counter) as pool:
        futures = [pool.submit(work, job) for job in jobs]
        try:
            with progress(description, total_ticks) as advance:
                shown, waiting = 0, set(futures)
                while waiting:
                    done, waiting = wait(waiting, 0.2, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    # Without the lock, which a killed worker may hold.
                    now = counter.get_obj().value
                    advance(now - shown)
                    shown = now
        except BaseException as error:
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
            if isinstance(error, BrokenProcessPool):
                raise UserError(
                    f"{description}: a worker was killed, perhaps for lack of memory. Run it again."
                ) from None
            raise
    return [future.result() for future in futures]
