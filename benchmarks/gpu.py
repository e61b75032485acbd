"""Check and time the GPU path. Nothing is downloaded.

    python -m benchmarks.gpu                 # every row, each printed as soon as it is known
    python -m benchmarks.gpu --only step-96  # one row; may be given several times
    python -m benchmarks.gpu --rehearse      # the same code, tiny, uncompiled and on the CPU

Each row has a process of its own, so one that fails, hangs or spoils its CUDA context stops no
other. First the checks run, beside the making of data and the filling of the compiler's cache.
Then the timed rows have the machine in turn. A failed row is an error; a missed target is not.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.context import ForkProcess, SpawnProcess
from pathlib import Path

import psutil
import torch

from benchmarks import gpu_checks, gpu_timings
from benchmarks.gpu_setup import FULL, REHEARSAL, Setup, Size
from histodg._util.processes import exit_with_parent
from histodg.algorithms.distributed import join_world

MINUTES = 20
"""A limit. On an H100, eight were too few for the checks and the authors' recipe."""
UNTIMED_SHARE = 0.42
"""Of the time, the most that the checks and the preparations may take."""
LEAST_SHARE = 0.06
"""What each timed row is left, however slow those before it are."""

Task = Callable[[Setup], None]


@dataclass(frozen=True)
class Row:
    work: Task
    timed: bool = True
    needs: tuple[str, ...] = ()


PREPARATIONS: Mapping[str, Task] = {
    "making patches": gpu_timings.make_patches,
    "compiling our step at 96 px": partial(gpu_timings.compile_our_step, large=False),
    "compiling our runs at 224 px": gpu_timings.compile_our_runs,
    "compiling the plain step at 96 px": partial(gpu_timings.compile_plain_step, large=False),
    "compiling the plain step at 224 px": partial(gpu_timings.compile_plain_step, large=True),
}
_PATCHES, _OUR_96, _OUR_224, _PLAIN_96, _PLAIN_224 = PREPARATIONS

ROWS: Mapping[str, Row] = {
    "checks": Row(gpu_checks.eager, timed=False),
    "capture": Row(gpu_checks.captured, timed=False),
    "ranks": Row(gpu_checks.ranks, timed=False),
    "step-96": Row(partial(gpu_timings.step, large=False), needs=(_OUR_96, _PLAIN_96)),
    "step-224": Row(partial(gpu_timings.step, large=True), needs=(_OUR_224, _PLAIN_224)),
    "run": Row(gpu_timings.run, needs=(_PATCHES, _OUR_224)),
    "stains": Row(gpu_timings.stains, needs=(_PATCHES, _OUR_224)),
    "embedding": Row(gpu_timings.embedding, needs=(_PATCHES,)),
}


def _work(task: Task, folder: Path, size: Size, alone: bool) -> None:
    exit_with_parent()
    if not alone:
        torch.set_num_threads(1)  # or the checks' steps on the CPU wait for cores that are taken
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with join_world() as world:
        task(Setup(folder, size, world))


def run_together(tasks: Mapping[str, Task], folder: Path, size: Size, seconds: float) -> list[str]:
    """Each task in a new process. Returns the names of those that failed or took too long."""
    # CUDA does not survive a fork, which spares a rehearsal the imports.
    new_process = ForkProcess if size == REHEARSAL else SpawnProcess
    processes = {
        name: new_process(target=_work, args=(task, folder, size, len(tasks) == 1))
        for name, task in tasks.items()
    }
    deadline, failed = time.monotonic() + seconds, []
    for process in processes.values():
        process.start()
    for name, process in processes.items():
        process.join(max(0, deadline - time.monotonic()))
        problem = process.exitcode and f"its process ended with status {process.exitcode}"
        if process.is_alive():
            _kill_with_children(psutil.Process(process.pid))
            process.join()
            problem = f"stopped after {seconds:.0f} s. Give it more --minutes"
        if problem:
            print(f"FAILED  {name}: {problem}.", flush=True)
            failed.append(name)
    return failed


def _kill_with_children(process: psutil.Process) -> None:
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def run_rows(rows: Mapping[str, Row], folder: Path, size: Size, seconds: float) -> Sequence[str]:
    deadline = time.monotonic() + seconds
    timed = {name: row.work for name, row in rows.items() if row.timed}
    first = {name: row.work for name, row in rows.items() if not row.timed}
    first |= {name: PREPARATIONS[name] for row in rows.values() for name in row.needs}
    failed = run_together(first, folder, size, seconds * (UNTIMED_SHARE if timed else 1))
    for done, (name, work) in enumerate(timed.items(), 1):
        left = deadline - time.monotonic() - (len(timed) - done) * LEAST_SHARE * seconds
        failed += run_together({name: work}, folder, size, left)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", action="append", choices=ROWS)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--minutes", type=float, default=MINUTES, help="for a slower GPU")
    arguments = parser.parse_args()
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        torch.compiler.set_stance("force_eager")
        torch.compile(torch.neg)  # imports the compiler once, for all rows
        print("A rehearsal on the CPU: its times mean nothing.", flush=True)
    elif torch.cuda.is_available():
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    else:
        sys.exit("There is no GPU here. --rehearse runs the same code on the CPU.")
    rows = {name: ROWS[name] for name in arguments.only or ROWS}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        # Compile times start from nothing, and four compilers share the cores.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled"
        size, seconds = REHEARSAL if arguments.rehearse else FULL, 60 * arguments.minutes - 15
        failed = run_rows(rows, Path(folder), size, seconds)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
