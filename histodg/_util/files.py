"""Writes files atomically, and links, hashes and names them."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

_PARTIAL = re.compile(r"(\..+\.[0-9a-f]+)(?:\.lock)?\.partial")
"""A temporary file or folder, `.NAME.ID.partial`, or its writer's lock, `.NAME.ID.lock.partial`."""


@contextmanager
def _temporary_beside(path: Path) -> Iterator[Path]:
    """Yield an unused name beside `path`, and remove whatever has that name afterwards.

    A lock, which ends with the process, tells `remove_partial_files` that the writer is alive.
    """
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    stem = f".{path.name}.{uuid.uuid4().hex[:8]}"
    temporary = path.with_name(f"{stem}.partial")
    with FileLock(path.with_name(f"{stem}.lock.partial")):
        try:
            yield temporary
        finally:
            _remove(temporary)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Remove what killed writers left in a folder. What a living one is writing stays."""
    from filelock import FileLock

    matches = (_PARTIAL.fullmatch(path.name) for path in folder.glob(".*.partial"))
    for stem in {match[1] for match in matches if match}:
        # The error is a timeout if the writer is alive, or else the file is another user's.
        with suppress(OSError), FileLock(folder / f"{stem}.lock.partial", blocking=False):
            _remove(folder / f"{stem}.partial")


# Listing a folder for each of the thousands of files written there would take quadratic time.
_remove_partial_files_once = lru_cache(maxsize=256)(remove_partial_files)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` only if the block succeeds."""
    _remove_partial_files_once(path.parent.absolute())
    with _temporary_beside(path) as temporary:
        yield temporary
        with temporary.open("rb") as written:  # A link to DVC's cache is read-only.
            os.fsync(written.fileno())
        temporary.replace(path)


@contextmanager
def atomic_directory(path: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `path` only if the block succeeds."""
    remove_partial_files(path.parent)
    with _temporary_beside(path) as temporary:
        temporary.mkdir()
        yield temporary
        with _temporary_beside(path) as previous:
            if path.exists():
                path.rename(previous)
            temporary.rename(path)


def write_bytes(path: Path, content: bytes | memoryview) -> None:
    with atomic_file(path) as temporary:
        temporary.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False) + "\n")


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, algorithm).hexdigest()


def digest(value: object) -> str:
    """A 16-digit fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def seed_from(*parts: object) -> int:
    """A 63-bit seed that is the same in every process and on every machine."""
    return int(digest(parts), 16) >> 1


def slug(name: str) -> str:
    """A file name for a user's label. Different labels get different names on any file system."""
    safe = re.sub(r"[^a-z0-9_-]+", "_", name.lower())[:60]
    return name if safe == name else f"{safe}-{digest(name)[:6]}"


def link_or_copy(source: str | Path, copy: str | Path) -> None:
    try:
        os.link(Path(source).resolve(), copy)
    except OSError:  # another file system, or one without links
        shutil.copyfile(source, copy)
