"""Files in a workspace's DVC cache and default remote, by their md5."""

import functools
import math
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from histodg._util.progress import say
from histodg.errors import UserError
from histodg.workspace.dvc import default_remote, open_remote

PATIENCE_SECONDS = 20.0
"""How long a request is retried after its first failure."""


def address(md5: str) -> str:
    """Returns an object's path below the root of a DVC cache or remote."""
    return f"files/md5/{md5[:2]}/{md5[2:]}"


def refuses_access(error: Exception) -> bool:
    kind = type(error).__name__
    return isinstance(error, PermissionError) or "Credentials" in kind or "Auth" in kind


@dataclass(frozen=True)
class Remote:
    """A DVC remote. It holds no connection or credential, so it can be sent to other processes."""

    root: Path
    name: str

    @classmethod
    def default(cls, root: Path) -> "Remote | None":
        name = default_remote(root)
        return cls(root, name) if name else None

    def connect(self) -> tuple[Any, str]:
        """Returns DVC's file system, and the remote's path in it."""
        connection = _connect(self, os.getpid())
        return connection.filesystem, connection.base

    def read(
        self, md5: str, start: int, stop: int, what: str, cancel: threading.Event | None = None
    ) -> bytes:
        """Reads a range of a file, or less if the file is shorter. `what` names it in errors."""
        deadline, pause = math.inf, 0.25
        while True:
            try:
                return _connect(self, os.getpid()).read(md5, start, stop)
            except UserError:
                raise
            except FileNotFoundError:
                raise UserError(
                    f"{what} is missing from the remote {self.name!r} ({address(md5)}). "
                    "Run `dvc push` where it was packed."
                ) from None
            # Each kind of storage has exceptions of its own. Their text may hold a signed address
            # or a key, so only their type is ever shown.
            except Exception as error:
                kind = type(error).__name__
                if refuses_access(error):
                    raise UserError(
                        f"{what} cannot be fetched: the remote {self.name!r} refuses access "
                        f"({kind}). Set its credentials with `dvc remote modify --local`."
                    ) from None
                if "not satisfiable" in str(error).lower():
                    return b""
                deadline = min(deadline, time.monotonic() + PATIENCE_SECONDS)
                if time.monotonic() + pause > deadline:
                    raise UserError(
                        f"{what} cannot be fetched: the remote {self.name!r} has failed for "
                        f"{PATIENCE_SECONDS:g} s ({kind}). Check the connection, and run the same "
                        "command again."
                    ) from None
            say(f"{what} did not arrive ({kind}). Trying again.")
            if (cancel or threading.Event()).wait(pause):
                raise Cancelled
            pause = min(2 * pause, 4)


class Cancelled(Exception):
    """A download that is no longer wanted."""


class _Connection:
    """A file system whose first request goes alone.

    s3fs replaces a client that has sent nothing yet, so threads that start together would go on
    replacing each other's, at a third of a second each.
    """

    def __init__(self, filesystem: Any, base: str) -> None:
        self.filesystem, self.base = filesystem, base
        self._first, self._used = threading.Lock(), False

    def read(self, md5: str, start: int, stop: int) -> bytes:
        path = self.filesystem.join(self.base, *address(md5).split("/"))
        request = functools.partial(self.filesystem.cat_file, path, start=start, end=stop)
        with self._first:
            if not self._used:
                self._used = True
                return bytes(request())
        return bytes(request())


@functools.cache
def _connect(remote: Remote, process: int) -> _Connection:
    """Opens one connection for each process, since none survives a fork."""
    return _Connection(*open_remote(remote.root, remote.name))
