"""The runs that `histodg forget` keeps out of reports. Their files stay where they are."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from histodg._util.stored import Stored
from histodg.runs.collection import Batch
from histodg.workspace import Workspace


class Forgotten(Stored):
    format: int = 1
    times: dict[str, float] = {}
    """When each run was forgotten, by its key."""

    def in_force(self, batches: Iterable[Batch]) -> set[str]:
        """The keys that are still forgotten. Asking for a run again brings it back."""
        again = {
            key
            for batch in batches
            for key in batch.keys
            if key in self.times and batch.time > self.times[key]
        }
        return self.times.keys() - again


def read_forgotten(workspace: Workspace) -> Forgotten:
    path = _path(workspace)
    return Forgotten.read(path) if path.is_file() else Forgotten()


@contextmanager
def editing_forgotten(workspace: Workspace) -> Iterator[Forgotten]:
    """Yield the list, and save it if the block succeeds."""
    workspace.local.mkdir(exist_ok=True)
    with FileLock(workspace.local / "forgotten.lock"):
        forgotten = read_forgotten(workspace)
        yield forgotten
        forgotten.write(_path(workspace))


def _path(workspace: Workspace) -> Path:
    return workspace.local / "forgotten.json"
