"""The git command line, and what git may see of a workspace."""

import errno
import os
import re
import subprocess
from pathlib import Path

from histodg.errors import UserError


def git(folder: Path, *arguments: str | Path) -> str:
    """Run git in a folder and return what it printed."""
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True)
    except FileNotFoundError:
        raise UserError("git is not installed, and DVC needs it. Install git.") from None
    if os.strerror(errno.ENOSPC) in done.stderr:
        raise OSError(errno.ENOSPC, done.stderr)
    if done.returncode:
        raise UserError(f"`git {' '.join(map(str, arguments))}` failed: {done.stderr.strip()}")
    return done.stdout.strip()


def ensure_identity(folder: Path, like: Path | None = None) -> None:
    """Every DVC experiment is a commit, and git makes none without an identity."""
    try:
        identity = git(like or folder, "var", "GIT_COMMITTER_IDENT")
        if like is None:
            return
    except UserError:
        identity = "histodg <histodg@localhost>"
    name, _, address = identity.partition(">")[0].partition(" <")
    git(folder, "config", "user.name", name)
    git(folder, "config", "user.email", address)


def is_workspace(folder: Path) -> bool:
    return (folder / "params.yaml").is_file() and (folder / "data" / "dvc.yaml").is_file()


def workspace_root(folder: Path) -> Path | None:
    """Returns the histodg workspace that a folder is, or lies in."""
    folder = folder.resolve()
    return next(filter(is_workspace, (folder, *folder.parents)), None)


def keep_out_of_git(path: Path) -> None:
    """Hides a file or folder in a workspace from `git add --all`. Elsewhere it does nothing.

    The pattern goes into .git/info/exclude. It is never committed, so a name may be a patient's.
    """
    if (root := workspace_root(path.parent)) is None:
        return
    try:
        top, exclude = git(
            root, "rev-parse", "--show-toplevel", "--git-path", "info/exclude"
        ).splitlines()
    except UserError:  # a copy of a workspace without its repository
        return
    ignore(root / exclude, (path.parent.resolve() / path.name).relative_to(top))


def ignore(ignore_file: Path, relative: Path) -> None:
    """Adds the pattern for exactly this path to one of git's ignore files, unless it is there."""
    escaped = re.sub(r"([][*?\\]| $)", r"\\\1", relative.as_posix())
    pattern = os.fsencode("/" + re.sub(r"[\r\n]", "?", escaped))
    ignore_file.parent.mkdir(parents=True, exist_ok=True)
    # Appending lets several commands add their lines at once.
    with ignore_file.open("a+b") as file:
        file.seek(0)
        held = file.read()
        if pattern not in held.splitlines():
            start = b"\n" if held and not held.endswith(b"\n") else b""
            file.write(start + pattern + b"\n")
