"""What each worker is doing, in a file that any process on any machine can read.

Training only counts its steps in memory. A thread writes them down, so a short run costs no file.
"""

import os
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from histodg._util.progress import Activity, Task, observed
from histodg._util.stored import Stored
from histodg.config import Metric
from histodg.errors import DamagedFile
from histodg.workspace import Workspace

BEAT_SECONDS = 1.0
BEATS_OF_SPEED = 60
"""Speed is measured over this many, so that compiling is soon forgotten."""


class Heartbeat(Stored):
    """One worker's progress at one moment."""

    format: int = 1
    worker: str
    run: str
    key: str
    task: str | None = None
    """What it counts, such as an embedding pass. None for the run's own steps."""
    done: int = 0
    total: int = 0
    """0 while the run is being set up."""
    speed: float | None = None
    """The task's units a second, counting the time that validation takes."""
    metric: Metric = "f1"
    score: float | None = None
    """The score at the latest validation."""
    seconds_a_run: float | None = None
    """The mean time of this worker's finished runs."""

    @property
    def seconds_left(self) -> float | None:
        return (self.total - self.done) / self.speed if self.speed else None


class HeartbeatWriter:
    """Writes this worker's progress to a file each second.

    It holds a lock meanwhile, which a kill releases, so readers can tell that the worker is alive.
    """

    def __init__(self, workspace: Workspace, gpus: str, *, logs: bool) -> None:
        """With `logs`, progress still writes its plain lines, for the log of the run."""
        host = os.uname().nodename.partition(".")[0]
        self._worker = f"{host}:{os.getpid()}"
        if gpus:
            self._worker += f" GPU {gpus}"
        self._file = _folder(workspace) / f"{uuid.uuid4().hex}.json"
        self._logs = logs
        self._now: tuple[str, str, Metric, Activity] | None = None
        self._task: Task | None = None
        self._counts: deque[tuple[float, int]] = deque(maxlen=BEATS_OF_SPEED)
        self._runs, self._seconds = 0, 0.0

    @contextmanager
    def beating(self) -> Iterator[None]:
        stop = threading.Event()
        (thread := threading.Thread(target=self._beat, args=[stop], daemon=True)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    @contextmanager
    def at_work(self, run: str, key: str, metric: Metric) -> Iterator[None]:
        self._now = run, key, metric, (activity := Activity(self._logs))
        try:
            with observed(activity):
                yield
        finally:
            self._now = None

    def finished(self, seconds: float) -> None:
        self._runs, self._seconds = self._runs + 1, self._seconds + seconds

    def _beat(self, stop: threading.Event) -> None:
        # Watching must never fail a run, as a full disk would make it.
        with suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(self._file.with_suffix(".lock")):
                heartbeat = None
                while not stop.wait(BEAT_SECONDS):
                    previous, heartbeat = heartbeat, self.heartbeat()
                    with suppress(OSError):
                        if heartbeat:
                            heartbeat.write(self._file)
                        elif not previous:  # or a worker would vanish between two runs
                            self._file.unlink(missing_ok=True)
                _remove(self._file)

    def heartbeat(self) -> Heartbeat | None:
        if (now := self._now) is None:
            return None
        run, key, metric, activity = now
        found = Heartbeat(worker=self._worker, run=run, key=key, metric=metric)
        found.score = activity.validation(metric) if activity.validation else None
        found.seconds_a_run = self._seconds / self._runs if self._runs else None
        if task := activity.task:
            found.task = None if task.description == run else task.description
            found.done, found.total, found.speed = task.done, task.total, self._speed(task)
        return found

    def _speed(self, task: Task) -> float | None:
        if task is not self._task:
            self._task = task
            self._counts.clear()
            self._counts.append((task.started, task.first))
        (then, before), now, done = self._counts[0], time.monotonic(), task.done
        # Only a change is kept, or a step that takes minutes would leave no speed at all.
        if done > self._counts[-1][1]:
            self._counts.append((now, done))
        return (done - before) / (now - then) if done > before and now > then else None


def read_heartbeats(workspace: Workspace) -> list[Heartbeat]:
    """Returns the heartbeats of the workers that are alive, and removes those of killed ones."""
    found = []
    for file in _folder(workspace).glob("*.json"):
        with suppress(OSError, DamagedFile):
            try:
                with FileLock(file.with_suffix(".lock"), blocking=False):
                    _remove(file)
            except Timeout:
                found.append(Heartbeat.read(file))
    return sorted(found, key=lambda heartbeat: heartbeat.worker)


def _folder(workspace: Workspace) -> Path:
    return workspace.local / "workers"


def _remove(file: Path) -> None:
    file.unlink(missing_ok=True)
    file.with_suffix(".lock").unlink(missing_ok=True)
