"""Reading patches from shards in a DVC remote, through a cache of bounded size.

An entry is `NAME.data`, which takes its full size from the start, and is complete once `NAME.ready`
exists. Whoever needs it holds a shared lock on it, and only entries that nobody holds are evicted.
A killed process's locks end with it.

The order of samples is known in advance, so shards are fetched just before they are needed and held
until then. A patch whose shard finds no room is fetched alone: a small cache is slow, but it never
thrashes and never grows.
"""

import fcntl
import hashlib
import os
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO
from weakref import WeakSet

import numpy as np

from histodg._util.progress import progress, say
from histodg.config import StreamSettings
from histodg.errors import UserError
from histodg.shards.index import Index, Shard
from histodg.shards.reader import Reader, Rows, Schedule, absent_shards, open_reader
from histodg.workspace import Workspace
from histodg.workspace.remote import Cancelled, Remote, address

_locked: WeakSet[BinaryIO] = WeakSet()


def _forget_locks() -> None:
    """A forked loader must not keep a killed parent's locks alive, and then wait for them."""
    for file in list(_locked):
        file.close()


os.register_at_fork(after_in_child=_forget_locks)


class Hold:
    """A lock on a file. filelock has no shared locks."""

    def __init__(self, path: Path, mode: int) -> None:
        self._file = path.open("a+b", buffering=0)
        _locked.add(self._file)
        try:
            fcntl.flock(self._file, mode)
        except BaseException:
            self._file.close()
            raise

    def release(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)
        self._file.close()

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self.release()


@dataclass(frozen=True)
class Cache:
    folder: Path
    capacity: int
    """The capacity is in bytes."""

    def hold(self, name: str, size: int) -> Hold | None:
        """Keep an entry, or room for it, until it is released. None if there is no room."""
        self.folder.mkdir(parents=True, exist_ok=True)
        data = self._file(name, "data")
        with Hold(self.folder / "lock", fcntl.LOCK_EX):
            if not (data.is_file() and data.stat().st_size == size):
                if not self._make_room(size):
                    return None
                self.distrust(name)
                with data.open("ab") as file:
                    file.truncate(size)
            os.utime(data)
            return Hold(data, fcntl.LOCK_SH)

    @contextmanager
    def filling(self, name: str) -> Iterator[BinaryIO | None]:
        """Yield a held entry's file to write, or None if it is complete already."""
        with Hold(self._file(name, "fill"), fcntl.LOCK_EX):
            if self._file(name, "ready").exists():
                yield None
                return
            with self._file(name, "data").open("r+b") as file:
                yield file
            self._file(name, "ready").touch()

    def complete_file(self, name: str) -> Path | None:
        """Waits for an entry that is being filled. Unless it is held, it may go at any time."""
        ready, fill = self._file(name, "ready"), self._file(name, "fill")
        if not ready.exists():
            if fill.exists():
                Hold(fill, fcntl.LOCK_SH).release()
            if not ready.exists():
                return None
        return self._file(name, "data")

    def read(self, name: str, offset: int, size: int) -> bytes | None:
        """The caller checks what it gets."""
        if (path := self.complete_file(name)) is None:
            return None
        try:
            with path.open("rb", buffering=0) as file:
                file.seek(offset)
                return file.read(size)
        except FileNotFoundError:
            return None

    def distrust(self, name: str) -> None:
        """Have an entry filled again when it is next held."""
        self._file(name, "ready").unlink(missing_ok=True)

    def _file(self, name: str, kind: str) -> Path:
        return self.folder / f"{name}.{kind}"

    def _make_room(self, size: int) -> bool:
        if size > self.capacity:
            return False
        entries = {path: path.stat() for path in self.folder.glob("*.data")}
        excess = size + sum(entry.st_size for entry in entries.values()) - self.capacity
        for path in sorted(entries, key=lambda path: entries[path].st_mtime_ns):
            if excess <= 0:
                break
            with suppress(BlockingIOError), Hold(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
                for kind in ("ready", "fill", "data"):
                    self._file(path.stem, kind).unlink(missing_ok=True)
                excess -= entries[path].st_size
        return excess <= 0


CHUNK_BYTES = 16 << 20
"""One request fetches this much, so a dropped connection loses no more."""
PARALLEL_DOWNLOADS = 4
KEPT_ALONE_BYTES = 1 << 20
"""A sample of this size, such as a bag, stays in the cache when it was fetched alone."""


@dataclass(frozen=True)
class _Download:
    hold: Hold
    done: Future[None]
    cancel: threading.Event

    def end(self) -> None:
        self.cancel.set()
        if not self.done.cancel():
            wait([self.done])
        self.hold.release()


class StreamingReader(Reader):
    """Shards that are in the workspace are read there."""

    def __init__(self, index: Index, absent: set[int], remote: Remote, cache: Cache) -> None:
        super().__init__(index)
        self.absent, self.remote, self.cache = absent, remote, cache
        self._title = f"{index.description.info.name}/{index.description.variant}"
        self._spools: list[str] = []
        self._spooled = np.full((len(self.places), 2), -1)
        """This gives each row's spool, and its offset there."""
        self._holds: list[Hold] = []
        self._schedules: list[Schedule] = []
        remote.connect()  # here, so that several threads never import its libraries at once

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_holds": [], "_schedules": []}

    def read(self, row: int) -> bytes:
        number, offset, size, checksum = self.places[row].tolist()
        if number not in self.absent:
            return super().read(row)
        shard = self.shards[number]
        for name, place in self._entries(row):
            if (content := self.cache.read(name, place, size)) is not None:
                if zlib.crc32(content) == checksum:
                    return content
                self.cache.distrust(name)
        for _ in range(2):
            content = self.remote.read(shard.md5, offset, offset + size, self._named(shard))
            if zlib.crc32(content) == checksum:
                if size >= KEPT_ALONE_BYTES:
                    self._keep_alone(self._entries(row)[-1][0], content)
                return content
        raise self._damaged(shard)

    def place_on_disk(self, row: int) -> tuple[Path, int] | None:
        if self.places[row, 0] not in self.absent:
            return super().place_on_disk(row)
        for name, place in self._entries(row):
            if file := self.cache.complete_file(name):
                return file, place
        return None

    def _entries(self, row: int) -> list[tuple[str, int]]:
        """Lists the cache entries that may hold a row, and where. A large sample's own is last."""
        number, offset, size, _ = self.places[row].tolist()
        spool, position = self._spooled[row].tolist()
        md5 = self.shards[number].md5
        shared = (self._spools[spool], position) if spool >= 0 else (md5, offset)
        return [shared, (f"{md5}-{offset}", 0)] if size >= KEPT_ALONE_BYTES else [shared]

    def _keep_alone(self, name: str, content: bytes) -> None:
        if hold := self.cache.hold(name, len(content)):
            with hold, self.cache.filling(name) as file:
                if file is not None:
                    file.write(content)

    def schedule(self, jobs: Iterable[Rows], ahead: int) -> Schedule:
        self._schedules.append(self._fetch_ahead(jobs, ahead))
        return self._schedules[-1]

    def _fetch_ahead(self, jobs: Iterable[Rows], ahead: int) -> Schedule:
        needs = map(self._shards_of, jobs)
        coming = deque(islice(needs, ahead + 1))
        downloads: dict[int, _Download] = {}
        with ThreadPoolExecutor(PARALLEL_DOWNLOADS) as pool:
            try:
                while coming:
                    self._hold_soonest(list(dict.fromkeys(chain(*coming))), downloads, pool)
                    for number in coming.popleft():
                        if number in downloads:
                            downloads[number].done.result()
                    coming.extend(islice(needs, 1))
                    yield
            finally:
                for download in downloads.values():
                    download.cancel.set()
                for download in downloads.values():
                    download.end()

    def keep(self, groups: Sequence[Rows], shards_in_use: int) -> None:
        sizes = [self.shards[number].bytes for number in self.absent]
        if self._spools or sum(sizes) <= self.cache.capacity:
            return
        groups = [rows[np.isin(self.places[rows, 0], list(self.absent))] for rows in groups]
        needed = sum(int(self.places[rows, 2].sum()) for rows in groups)
        needed += min(sum(sizes), shards_in_use * max(sizes))
        if needed > self.cache.capacity or not all(self._spool(rows) for rows in groups):
            say(
                "warning: The stream cache has no room for the validation patches, so they are "
                f"fetched at every checkpoint. Give stream.cache_gb {needed / 1e9:.2g} a worker."
            )

    def close(self) -> None:
        while self._schedules:
            self._schedules.pop().close()
        while self._holds:
            self._holds.pop().release()

    def _shards_of(self, rows: Rows) -> list[int]:
        numbers = self.places[rows[self._spooled[rows, 0] < 0], 0]
        return [number for number in dict.fromkeys(numbers.tolist()) if number in self.absent]

    def _hold_soonest(
        self, wanted: list[int], downloads: dict[int, _Download], pool: ThreadPoolExecutor
    ) -> None:
        """Fetches as many as fit, in the order of need. A later need gives way to a sooner."""
        for number in downloads.keys() - wanted:
            downloads.pop(number).end()
        for position, number in enumerate(wanted):
            while number not in downloads:
                if download := self._start(self.shards[number], pool):
                    downloads[number] = download
                elif later := [other for other in wanted[position:] if other in downloads]:
                    downloads.pop(later[-1]).end()
                else:
                    return

    def _start(self, shard: Shard, pool: ThreadPoolExecutor) -> _Download | None:
        if (hold := self.cache.hold(shard.md5, shard.bytes)) is None:
            return None
        cancel = threading.Event()
        return _Download(hold, pool.submit(self._download, shard, cancel), cancel)

    def _download(self, shard: Shard, cancel: threading.Event) -> None:
        with self.cache.filling(shard.md5) as file:
            if file is None:
                return
            # Twice, since the damage may have happened on the way.
            for _ in range(2):
                file.seek(0)
                if self._copy(shard, file.write, cancel) == shard.md5:
                    return
            raise self._damaged(shard)

    def _copy(self, shard: Shard, write: Callable[[bytes], int], cancel: threading.Event) -> str:
        md5 = hashlib.md5(usedforsecurity=False)
        for start in range(0, shard.bytes, CHUNK_BYTES):
            if cancel.is_set():
                raise Cancelled
            stop = min(start + CHUNK_BYTES, shard.bytes)
            chunk = self.remote.read(shard.md5, start, stop, self._named(shard), cancel)
            md5.update(chunk)
            write(chunk[: stop - start])
        return md5.hexdigest()

    def _spool(self, rows: Rows) -> bool:
        """Copy these patches into one entry, which other ranks and runs of the same split share."""
        if not len(rows):
            return True
        places = self.places[rows]
        addresses = "".join(self.shards[number].md5 for number in np.unique(places[:, 0]))
        name = "spool-" + hashlib.sha256(addresses.encode() + places.tobytes()).hexdigest()[:32]
        if (hold := self.cache.hold(name, int(places[:, 2].sum()))) is None:
            return False
        self._holds.append(hold)
        with self.cache.filling(name) as file:
            if file is not None:
                parts = np.split(rows, np.flatnonzero(np.diff(places[:, 0])) + 1)
                with (
                    closing(self.schedule(parts, PARALLEL_DOWNLOADS - 1)) as fetched,
                    progress("Fetching validation patches", len(parts)) as advance,
                ):
                    for part, _ in zip(parts, fetched, strict=True):
                        file.writelines(map(self.read, part))
                        advance(1)
        self._spooled[rows, 0] = len(self._spools)
        self._spooled[rows, 1] = places[:, 2].cumsum() - places[:, 2]
        self._spools.append(name)
        return True

    def _named(self, shard: Shard) -> str:
        return f"The shard {self._title}/{shard.path}"

    def _damaged(self, shard: Shard) -> UserError:
        return UserError(
            f"{self._named(shard)} is damaged in the remote {self.remote.name!r}. Delete "
            f"{address(shard.md5)} there, and run `dvc push` where it was packed."
        )


def open_or_stream(index: Index, workspace: Workspace, settings: StreamSettings) -> Reader:
    """Shards that the workspace lacks come from DVC's default remote, if there is one."""
    reader = Reader(index)
    if not (absent := absent_shards(reader)):
        return reader

    # A variant that was derived outside DVC is in no remote.
    remote = Remote.default(workspace.main)
    if remote is None or reader.folder.is_relative_to(workspace.local / "variants"):
        return open_reader(index)
    folder = workspace.local / "stream"
    if settings.folder:
        folder = workspace.main / Path(os.path.expandvars(settings.folder)).expanduser()
    return StreamingReader(index, absent, remote, Cache(folder, round(settings.cache_gb * 1e9)))
