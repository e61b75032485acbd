"""Keeping worker processes running on a work list, one for each device that can be leased."""

import errno
import os
import selectors
import signal
import subprocess
import sys
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pydantic import ValidationError

from histodg._util.progress import say, say_once
from histodg.errors import UserError
from histodg.sweep.leases import Devices, Lease
from histodg.sweep.ledger import Backlog, Ledger
from histodg.sweep.work_list import Event
from histodg.training.memory import FOR_THE_HOST

MOST_CRASHES = 2
"""The crashes after which a run counts as failed, or a worker that cannot start is given up."""
ASKED_TO_STOP = (-signal.SIGTERM, 130)
"""Exit codes that are no fault of the run, as when Slurm announces a pre-emption."""
WAITING_FOR_GPUS = "Waiting for a GPU: your other runs are using them all."


@dataclass
class _WorkerProcess:
    process: "subprocess.Popen[bytes]"
    lease: Lease
    log: Path
    unread: bytes = b""
    last_event: Event | None = None

    def stop(self, how: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, how)


class Supervisor:
    """Starts workers while there are runs and devices for them, and replaces those that die."""

    def __init__(
        self, backlog: Backlog, devices: Devices, on_event: Callable[[Event], None]
    ) -> None:
        self.backlog, self.work_list, self.devices, self.on_event = (
            backlog,
            backlog.work_list,
            devices,
            on_event,
        )
        self._selector = selectors.DefaultSelector()
        self._crashes: Counter[str] = Counter()
        """How often each run's worker has crashed, by the run's key."""
        self._failed_starts = 0
        self._last_error = ""
        self._closed = False
        """Once this is set, no further worker is started."""
        self._said: set[str] = set()

    @property
    def _workers(self) -> list[_WorkerProcess]:
        return [key.data for key in self._selector.get_map().values()]

    def run(self, wait_for_others: bool) -> None:
        with tempfile.TemporaryDirectory() as folder:
            try:
                while self._start_workers(Path(folder), wait_for_others) or self._workers:
                    self._listen()
            finally:
                for worker in self._workers:
                    worker.stop(signal.SIGTERM)
                for worker in self._workers:
                    self._reap(worker)
        if self._closed and self._last_error:
            raise UserError(self._last_error)

    def _start_workers(self, folder: Path, wait_for_others: bool) -> bool:
        """Starts a worker for each free device. Returns whether there is work left to wait for."""
        most, backlog = self.devices.most_workers, self.backlog
        if self._closed or not (vacant := most - len(self._workers)):
            return False
        # Every node must come to the rendezvous, and every embedder goes through all the runs.
        if not (self.work_list.nodes or self.work_list.embed_only):
            free = (run for run in backlog.open_runs() if not backlog.stored(*run).is_claimed())
            starting = sum(worker.last_event is None for worker in self._workers)
            vacant = min(vacant, len(list(islice(free, most))) - starting)
        for _ in range(vacant):
            if lease := self.devices.lease(first=not self._workers):
                self._start(lease, folder)
        if self._workers:
            self._closed = self.work_list.nodes is not None
        elif vacant > 0:
            say_once(WAITING_FOR_GPUS, self._said)
        elif wait_for_others and any(backlog.open_runs()):
            say_once("Waiting for runs that other processes are training.", self._said)
        else:
            return False
        return True

    def _start(self, lease: Lease, folder: Path) -> None:
        name = f"{os.uname().nodename}-{uuid.uuid4().hex[:8]}"
        work_list = self.work_list.model_copy(update={"cores": lease.cores})
        (file := folder / f"{name}.json").write_text(work_list.model_dump_json(), "utf-8")
        log = work_list.workspace.local / "logs" / f"{name}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("ab") as errors:
            process = subprocess.Popen(
                [sys.executable, "-m", "histodg.sweep.worker_process", str(file)],
                cwd=work_list.workspace.root,
                env=lease.environment(self.devices.processes),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=errors,
                start_new_session=True,
            )
        assert process.stdout is not None
        self._selector.register(
            process.stdout, selectors.EVENT_READ, _WorkerProcess(process, lease, log)
        )

    def _listen(self) -> None:
        for key, _ in self._selector.select(timeout=1):
            worker: _WorkerProcess = key.data
            if received := os.read(key.fd, 1 << 16):
                *lines, worker.unread = (worker.unread + received).split(b"\n")
                for line in lines:
                    self._read(worker, line)
            elif (code := self._reap(worker)) not in (0, *ASKED_TO_STOP):
                self._record_crash(worker, code)
            elif self.work_list.embed_only and not code:
                self._closed, self._last_error = True, ""
        # The loaders of a killed worker would keep its pipe open, and its run claimed.
        for worker in self._workers:
            if worker.process.poll() is not None:
                worker.stop(signal.SIGKILL)

    def _read(self, worker: _WorkerProcess, line: bytes) -> None:
        try:
            worker.last_event = event = Event.model_validate_json(line)
        except ValidationError:  # a library that prints when it is imported
            return
        if event.kind == "disk-full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if event.kind == "finished":
            self._failed_starts = 0
        self.on_event(event)

    def _reap(self, worker: _WorkerProcess) -> int:
        """Waits for a worker to end, releases its devices and returns its exit code."""
        assert worker.process.stdout is not None
        self._selector.unregister(worker.process.stdout)
        with suppress(subprocess.TimeoutExpired):
            worker.process.wait(30)
        worker.stop(signal.SIGKILL)
        worker.process.stdout.close()
        code = worker.process.wait()
        worker.lease.release()
        if code in (0, *ASKED_TO_STOP) and not worker.log.stat().st_size:
            worker.log.unlink()
        return code

    def _record_crash(self, worker: _WorkerProcess, code: int) -> None:
        """Counts a crash against the worker's run, or against starting if it had none."""
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit code {code}"
        self._last_error = f"A worker ended with {how}. See {worker.log}."
        if (event := worker.last_event) is None or event.kind == "finished":
            say(self._last_error)
            self._failed_starts += 1
            self._closed |= self._failed_starts >= MOST_CRASHES * self.devices.most_workers
            return
        (experiment,) = (
            job.experiment for job in self.work_list.jobs if job.experiment.name == event.experiment
        )
        ledger, key = Ledger(self.work_list.workspace, experiment), experiment.runs[event.run]
        if not ledger.has_failed(key):
            say(f"{event.run}: its worker ended with {how}.")
            self._crashes[key] += 1
            if self._crashes[key] >= MOST_CRASHES or self.work_list.nodes:
                message = f"Its worker ended with {how}, perhaps for lack of memory. {FOR_THE_HOST}"
                ledger.fail(key, event.run, message, ledger.log(event.run))
        if self.work_list.embed_only and ledger.has_failed(
            key
        ):  # another would begin with the same
            self._closed, self._last_error = True, ""
