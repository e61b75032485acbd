"""Check and time the GPU path. Nothing is downloaded.

    python -m benchmarks.gpu                 # every row, each printed as soon as it is known
    python -m benchmarks.gpu --only step-96  # one row; may be given several times
    python -m benchmarks.gpu --rehearse      # the same code, tiny, uncompiled and on the CPU

Each row has a process of its own, so one that fails, hangs or spoils its CUDA context stops no
other. Its preparations, such as making data and compiling, run side by side before it. A row and
its preparations have eight minutes together. A failed row is an error, and a slow one is not.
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

from benchmarks import gpu_checks, gpu_models, gpu_timings
from benchmarks.gpu_setup import FULL, REHEARSAL, Setup, Size
from histodg._util.processes import exit_with_parent
from histodg.algorithms.distributed import join_world

ROW_MINUTES = 8

Task = Callable[[Setup], None]


@dataclass(frozen=True)
class Row:
    work: Task
    needs: tuple[str, ...] = ()


PREPARATIONS: Mapping[str, Task] = {
    "making patches for short runs": gpu_timings.make_for_short_runs,
    "making patches for a whole run": gpu_timings.make_for_a_whole_run,
    "making patches to embed": gpu_timings.make_for_embedding,
    "compiling our step at 96 px": partial(gpu_timings.compile_our_step, large=False),
    "compiling our step at 224 px": partial(gpu_timings.compile_our_step, large=True),
    "compiling the plain step at 96 px": partial(gpu_timings.compile_plain_step, large=False),
    "compiling the plain step at 224 px": partial(gpu_timings.compile_plain_step, large=True),
}
_SHORT, _WHOLE, _MANY, _OUR_96, _OUR_224, _PLAIN_96, _PLAIN_224 = PREPARATIONS

ROWS: Mapping[str, Row] = {
    "checks-1": Row(partial(gpu_checks.eager, half=0)),
    "checks-2": Row(partial(gpu_checks.eager, half=1)),
    "capture": Row(gpu_checks.captured),
    "ranks": Row(gpu_checks.ranks),
    "models": Row(gpu_models.models),
    "step-96": Row(partial(gpu_timings.step, large=False), needs=(_OUR_96, _PLAIN_96)),
    "step-224": Row(partial(gpu_timings.step, large=True), needs=(_OUR_224, _PLAIN_224)),
    "run": Row(gpu_timings.run, needs=(_SHORT, _WHOLE)),
    "stains": Row(gpu_timings.stains, needs=(_SHORT,)),
    "embedding": Row(gpu_timings.embedding, needs=(_MANY,)),
    "prediction": Row(gpu_timings.prediction, needs=(_MANY,)),
}


def _write_whole_lines() -> None:
    """Unbuffered, `print` writes a line's end apart, and another process may come in between."""
    sys.stdout.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]


def _work(task: Task, folder: Path, size: Size, alone: bool) -> None:
    exit_with_parent()
    _write_whole_lines()
    if not alone:
        torch.set_num_threads(1)  # or the checks' steps on the CPU wait for cores that are taken
    with join_world() as world:
        task(Setup(folder, size, world))


def run_together(tasks: Mapping[str, Task], folder: Path, size: Size, seconds: float) -> list[str]:
    """Each task in a new process. Returns the names of those that failed or took too long."""
    _write_whole_lines()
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
    """Gives each row `seconds`, and returns what failed. Rows share their preparations."""
    failed, prepared = [], set[str]()
    for name, row in rows.items():
        deadline = time.monotonic() + seconds
        needed = {need: PREPARATIONS[need] for need in row.needs if need not in prepared}
        prepared |= needed.keys()
        failed += run_together(needed, folder, size, seconds)
        failed += run_together({name: row.work}, folder, size, deadline - time.monotonic())
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", action="append", choices=ROWS)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--minutes", type=float, default=ROW_MINUTES, help="each row's limit")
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
        # Compile times start from nothing, and two compilers share the cores.
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "8")
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/compiled"
        size, seconds = REHEARSAL if arguments.rehearse else FULL, 60 * arguments.minutes - 15
        failed = run_rows(rows, Path(folder), size, seconds)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
