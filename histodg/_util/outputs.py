"""Files that a command writes for the user, which must never replace a file of the user's own.

The marker of `DIR/NAME` is `DIR/.histodg-wrote/NAME.sha256`, the digest of what histodg wrote. So
the output stays plain, and an edit makes it the user's.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from histodg._util.files import file_digest, remove_partial_files, write_bytes, write_text
from histodg._util.git import keep_out_of_git
from histodg.errors import UserError

MARKERS = ".histodg-wrote"
MOST_NAMED = 5


def require_writable(paths: Iterable[Path], *, force: bool = False) -> None:
    """Refuse outputs that would replace the user's own files, and clear up after a killed command.

    Call it with all of a command's outputs before any work, so that a refusal costs nothing.
    """
    paths = list(paths)
    _refuse_foreign(paths, force)
    for folder in {path.parent for path in paths}:
        remove_partial_files(folder)
        remove_partial_files(folder / MARKERS)


def _refuse_foreign(paths: list[Path], force: bool) -> None:
    refusals = []
    for path in paths:
        _require_place(path)
        if not force and os.path.lexists(path) and not is_own_output(path):
            edited = has_marker(path)
            cause = "was changed after histodg wrote it" if edited else "has no marker of histodg's"
            refusals.append(f"{path} {cause}.")
    if refusals:
        lines = ["This would overwrite what may be your own work.", *refusals[:MOST_NAMED]]
        if len(refusals) > MOST_NAMED:
            lines.append(f"So do {len(refusals) - MOST_NAMED:,} more files.")
        lines.append("Choose another place for the output, or add --force to overwrite.")
        raise UserError("\n".join(lines))


def _require_place(path: Path) -> None:
    if path.is_dir():
        raise UserError(f"{path} is a folder, but a file must go there. Choose another place.")
    if blocking := [p for p in path.parents if os.path.lexists(p) and not p.is_dir()]:
        raise UserError(f"{blocking[0]} is a file, not a folder. Choose another place.")


@contextmanager
def output_lock(path: Path) -> Iterator[None]:
    """Keep other commands from writing `path` during the block, which may call `write_output`.

    Within it, a command can look at the file that is there and decide whether to replace it.
    """
    from filelock import FileLock

    _require_place(path)
    (markers := _marker(path).parent).mkdir(parents=True, exist_ok=True)
    with FileLock(markers.resolve() / f"{path.name}.lock", is_singleton=True):
        yield


def write_output(
    path: Path, content: str | bytes, *, force: bool = False, private: bool = True
) -> None:
    """Write atomically and mark the file. It checks again, since the work may have taken hours.

    A `private` file may name patients, so within a workspace it is hidden from `git add --all`.
    """
    data = content.encode() if isinstance(content, str) else content
    new, marker = hashlib.sha256(data).hexdigest(), _marker(path)
    with output_lock(path):
        _refuse_foreign([path], force)
        if private:
            keep_out_of_git(path)
        # Both digests stand while the file is replaced, so that a kill leaves it known either way.
        write_text(marker, "\n".join([*_marked(path), new, ""]))
        write_bytes(path, data)
        write_text(marker, f"{new}\n")


def is_own_output(path: Path) -> bool:
    """Whether histodg wrote this file, and nobody has changed it since."""
    if path.is_symlink() or not path.is_file():
        return False
    marked = _marked(path)
    return bool(marked) and file_digest(path) in marked


def has_marker(path: Path) -> bool:
    return _marker(path).is_file()


def _marker(path: Path) -> Path:
    return path.parent / MARKERS / f"{path.name}.sha256"


def _marked(path: Path) -> list[str]:
    marker = _marker(path)
    return marker.read_text("ascii", "replace").split() if marker.is_file() else []
