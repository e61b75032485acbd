"""Sharing a machine's GPUs and cores among workers, through file locks that a kill releases."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from histodg._util.parallel import available_cores
from histodg._util.processes import PARENT_VARIABLE
from histodg.config import TrainSettings
from histodg.errors import UserError

MOST_CPU_WORKERS = 8
"""The most workers without `--workers`. Each holds torch in memory, and may hold a backbone."""
CORES_A_GPU = 4
"""Frozen runs leave a GPU for the host if it has at least so many workers in that GPU's place."""


@dataclass(frozen=True)
class Lease:
    """What one worker may use."""

    gpus: list[str]
    cores: int
    locks: list[BaseFileLock] = field(default_factory=list)
    hides_gpus: bool = False

    def environment(self, processes: int) -> dict[str, str]:
        chooses = self.gpus or self.hides_gpus
        return {
            "OMP_NUM_THREADS": str(max(1, self.cores // processes)),
            **os.environ,
            PARENT_VARIABLE: str(os.getpid()),
            **({"CUDA_VISIBLE_DEVICES": ",".join(self.gpus)} if chooses else {}),
        }

    def release(self) -> None:
        for lock in self.locks:
            lock.release()


class Devices:
    """Decides how many workers run at once, and leases their GPUs or cores.

    The default is as many as the GPUs allow. Without GPUs it is one, or one a core if frozen.
    """

    def __init__(
        self, train: TrainSettings, workers: int | None = None, *, on_host: bool = False
    ) -> None:
        """`on_host` keeps the workers off the GPUs."""
        self.train, self.processes, self._chosen = train, train.processes, workers
        self.gpus, self._on_host = [] if on_host else visible_gpus(), on_host
        # Ranks wait for each other, so a neighbour that slowed one would stall them all.
        self.runs_per_gpu = train.runs_per_gpu if self.gpus and self.processes == 1 else 1
        room = len(self.gpus) // self.processes * self.runs_per_gpu
        if self.gpus:
            usual = room
        elif train.frozen:
            usual = min(available_cores() // self.processes, MOST_CPU_WORKERS)
        else:
            usual = 1
        self.most_workers = workers or max(1, usual)
        if self.gpus and self.most_workers > room:
            needed = -(-self.most_workers * self.processes // self.runs_per_gpu)
            setting, remedy = f"train.processes {self.processes}", "Lower either one."
            if self.processes == 1:
                setting = f"train.runs_per_gpu {self.runs_per_gpu}"
                remedy = "Lower the first, or raise the second if the runs are small."
            raise UserError(
                f"--workers {self.most_workers} with {setting} needs {needed} GPUs, and "
                f"{len(self.gpus)} are visible. {remedy}"
            )

    def after_embedding(self) -> "Devices | None":
        """Returns the cores, if they train more frozen runs at once than the GPUs would.

        Such a run is too small to fill a GPU. Workers or GPUs that the user has set out stay.
        """
        train = self.train
        if (
            not (self.gpus and train.frozen)
            or self._chosen
            or max(train.processes, train.runs_per_gpu) > 1
        ):
            return None
        cores = Devices(train, on_host=True)
        return cores if cores.most_workers >= CORES_A_GPU * self.most_workers else None

    def lease(self, first: bool) -> Lease | None:
        """Returns None while others hold the devices. A first worker may always share cores."""
        cores = max(1, available_cores() // self.most_workers)
        if self.gpus:
            taken = _take("gpu", self.gpus, self.processes, self.runs_per_gpu)
            return Lease(list(taken), cores, list(taken.values())) if taken else None
        if self._chosen or self.most_workers == 1:
            return Lease([], cores, hides_gpus=self._on_host)
        taken = _take("cores", [str(number) for number in range(self.most_workers)], 1)
        return Lease([], cores, list(taken.values()), self._on_host) if taken or first else None


def visible_gpus() -> list[str]:
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [gpu for gpu in listed.replace(" ", "").split(",") if gpu not in ("", "-1")]
    import torch

    return [str(number) for number in range(torch.cuda.device_count())]


def devices_for(trains: Iterable[TrainSettings], workers: int | None) -> Devices:
    """Returns the devices that suit the most demanding of several methods' settings."""
    return Devices(min(trains, key=lambda train: (train.frozen, train.runs_per_gpu)), workers)


def _take(kind: str, names: list[str], count: int, slots: int = 1) -> dict[str, BaseFileLock]:
    """Locks a slot on each of the `count` emptiest devices, or none.

    Two takers that each held a part would wait for ever. A device is shared only by takers that
    ask for the same number of slots, so that no run gets more neighbours than it allows.
    """
    with _turn() as folder:
        free = {n: _free_slots(folder, f"{kind}-{n.replace('/', '-')}", slots) for n in names}
        chosen = sorted(filter(free.get, names), key=lambda name: -len(free[name]))[:count]
        if len(chosen) < count:
            return {}
        taken: dict[str, BaseFileLock] = {name: FileLock(free[name][0]) for name in chosen}
        for lock in taken.values():
            lock.acquire()
        return taken


@contextmanager
def _turn() -> Iterator[Path]:
    """Yield the folder of the locks, in which nobody else takes one meanwhile."""
    # For all of this user's workspaces. Each Slurm job numbers its own GPUs from 0.
    job = "".join(f"-{os.environ.get(name, '')}" for name in ("SLURM_JOB_ID", "SLURM_NODEID"))
    place = f"histodg-leases-{os.getuid()}-{os.uname().nodename}{job}".rstrip("-")
    (folder := Path(tempfile.gettempdir(), place)).mkdir(exist_ok=True)
    with FileLock(folder / "turn"):
        yield folder


def _free_slots(folder: Path, device: str, slots: int) -> list[Path]:
    own = [folder / f"{device}@{slot}-of-{slots}" for slot in range(slots)]
    own = own if slots > 1 else [folder / device]
    held = {p for p in folder.iterdir() if p.name.partition("@")[0] == device and _is_held(p)}
    return [path for path in own if path not in held] if held.issubset(own) else []


def _is_held(path: Path) -> bool:
    with suppress(Timeout), FileLock(path, blocking=False):
        return False
    return True
