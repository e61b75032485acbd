"""The workers' heartbeats for a reader: a live table in a terminal, and plain lines in a log."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

from rich import table as rich_table
from rich.console import Console
from rich.live import Live
from rich.text import Text

from histodg._util import progress
from histodg._util.progress import counted, duration, say
from histodg.render.formats import printable
from histodg.render.table import Table, words
from histodg.sweep.heartbeat import BEAT_SECONDS, Heartbeat, read_heartbeats
from histodg.sweep.work_list import WorkList
from histodg.targets import MEASURES

HEADER = ["worker", "run", "done", "speed", "validation", "left"]
LONGEST_PAUSE = 20
"""The most that the pause between two lines of progress grows to, as a multiple of the first."""


def _columns(beat: Heartbeat) -> list[str]:
    unit, measure = "/s" if beat.task else " steps/s", MEASURES[beat.metric]
    speed = beat.speed and (f"{beat.speed:,.0f}" if beat.speed >= 100 else f"{beat.speed:.3g}")
    return [
        beat.worker,
        printable(beat.task or beat.run),
        f"{beat.done:,}/{beat.total:,}" if beat.total else "preparing",
        f"{speed}{unit}" if speed else "",
        "" if beat.score is None else f"{measure.title} {measure.unit.text(beat.score)}",
        "" if beat.seconds_left is None else duration(beat.seconds_left),
    ]


def seconds_left(beats: Sequence[Heartbeat], runs_left: int) -> float | None:
    """Estimates the time for `runs_left` runs, which include those of these workers."""
    training = [beat for beat in beats if beat.task is None]
    each = [b.seconds_a_run for b in beats if b.seconds_a_run is not None] or [
        beat.total / beat.speed for beat in training if beat.speed
    ]
    if not each:
        return None
    usual = fmean(each)
    own = [left for beat in training if (left := beat.seconds_left) is not None]
    shared = (sum(own) + usual * max(runs_left - len(own), 0)) / len(beats)
    return max([shared, *own])


def _outlook(beats: Sequence[Heartbeat], runs_left: int) -> list[str]:
    if not runs_left or (seconds := seconds_left(beats, runs_left)) is None:
        return []
    workers = counted(len(beats), "worker")
    return [f"{counted(runs_left, 'run')} left: about {duration(seconds)} for {workers}."]


def worker_table(beats: Sequence[Heartbeat], runs_left: int) -> Table:
    rows = [[*map(words, _columns(beat))] for beat in beats]
    return Table("workers", "Workers", HEADER, rows, _outlook(beats, runs_left))


def worker_lines(beats: Sequence[Heartbeat], runs_left: int) -> list[str]:
    """Returns a line for each worker's run, as a log shows it."""

    def line(_worker: str, run: str, done: str, speed: str, score: str, left: str) -> str:
        facts = done, speed, score and f"validation {score}", left and f"{left} left"
        return f"{run}: {', '.join(filter(None, facts))}"

    return [*(line(*_columns(beat)) for beat in beats), *_outlook(beats, runs_left)]


def _live_table(beats: Sequence[Heartbeat], runs_left: int) -> rich_table.Table | Text:
    if not beats:
        return Text()
    caption = "".join(_outlook(beats, runs_left))
    table = rich_table.Table(box=None, pad_edge=False, caption=caption, caption_justify="left")
    for name in HEADER:
        # In a narrow window names fold, and numbers stay whole.
        table.add_column(name, overflow="fold", no_wrap=name not in ("worker", "run"))
    for beat in beats:
        table.add_row(*map(Text, _columns(beat)))
    return table


class Board:
    """Shows the workers of a work list's runs, whoever started them and wherever they are."""

    def __init__(self, work_list: WorkList, runs_left: int) -> None:
        self.runs_left = 0 if work_list.embed_only else runs_left
        """The caller keeps this up to date."""
        self._workspace = work_list.workspace
        self._keys = {key for job in work_list.jobs for key in job.experiment.runs.values()}
        self._pause = float(progress.LOG_EVERY_SECONDS)
        self._last_line = time.monotonic()
        self._work_has_finished = False

    def say_progress(self, line: str, *, last: bool = False) -> None:
        """Prints a line about finished work, if one is due or it is the last."""
        self._work_has_finished = True
        if last or self._line_is_due():
            say(line)

    def _line_is_due(self) -> bool:
        """Each pause is twice the one before, so that a long sweep also prints few lines."""
        if (now := time.monotonic()) < self._last_line + self._pause:
            return False
        self._last_line = now
        self._pause = min(2 * self._pause, LONGEST_PAUSE * progress.LOG_EVERY_SECONDS)
        return True

    @contextmanager
    def shown(self) -> Iterator[None]:
        console = Console(stderr=True, soft_wrap=True)
        if not sys.stderr.isatty() or console.is_dumb_terminal:
            with _repeated(self._log, progress.LOG_EVERY_SECONDS):
                yield
            return
        live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

        def draw() -> None:
            live.update(_live_table(self._beats(), self.runs_left), refresh=True)

        with live, _repeated(draw, BEAT_SECONDS):
            yield

    def _beats(self) -> list[Heartbeat]:
        return [beat for beat in read_heartbeats(self._workspace) if beat.key in self._keys]

    def _log(self) -> None:
        """Says how far each run is, unless finished work has lately shown the progress."""
        if self._work_has_finished:
            self._work_has_finished = False
        elif (lines := worker_lines(self._beats(), self.runs_left)) and self._line_is_due():
            say("\n".join(lines))


@contextmanager
def _repeated(work: Callable[[], None], seconds: float) -> Iterator[None]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(seconds):
            work()

    (thread := threading.Thread(target=repeat, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
