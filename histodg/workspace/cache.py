"""Putting files into DVC's cache.

The cache's layout and the `.dvc` file are formats that DVC documents. Writing them here takes no
lock on the repository, so it cannot fail because the user is running a DVC command.
"""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from histodg._util.files import atomic_file, file_digest, link_or_copy, write_text
from histodg._util.git import git, ignore, workspace_root
from histodg._util.yaml_text import read_yaml
from histodg.errors import UserError
from histodg.workspace.dvc import cache_folder, dvc_config
from histodg.workspace.remote import address


def folder_md5(md5s: Mapping[str, str]) -> str:
    """Returns DVC's name for a folder, from the md5 of each file by its relative path."""
    return hashlib.md5(_listing(md5s)).hexdigest() + ".dir"


def _listing(md5s: Mapping[str, str]) -> bytes:
    return json.dumps([{"md5": md5s[name], "relpath": name} for name in sorted(md5s)]).encode()


class Cache:
    """The DVC cache of one workspace, which holds each file under its md5."""

    def __init__(self, root: Path) -> None:
        self.folder = cache_folder(root)
        self._shared = bool(dvc_config(root)["cache"].get("shared"))

    def path(self, md5: str) -> Path:
        return self.folder / address(md5)

    def add(self, md5: str, content: Path | bytes, *, link: bool = False) -> None:
        """Stores a copy. With `link`, a file that is never changed in place is linked instead."""
        if self.path(md5).is_file():
            return
        with self._writing(self.path(md5)) as temporary:
            if isinstance(content, bytes):
                temporary.write_bytes(content)
            elif link:
                link_or_copy(content, temporary)
            else:
                shutil.copyfile(content, temporary)

    def add_listing(self, md5s: Mapping[str, str]) -> None:
        """Stores the object that stands for a folder of these files."""
        self.add(folder_md5(md5s), _listing(md5s))

    @contextmanager
    def _writing(self, path: Path) -> Iterator[Path]:
        new_folders = [folder for folder in path.parents if not folder.exists()]
        with atomic_file(path) as temporary:
            yield temporary
        path.chmod(0o444)
        if self._shared:
            for folder in new_folders:
                folder.chmod(0o2775)


def version_with_dvc(*paths: Path) -> list[Path]:
    """Has DVC, and not git, version these files, or the files in these folders, as `dvc add` does.

    Files outside a workspace, or in a folder that git ignores, are left alone. Returns the `.dvc`
    files, which `git add --all` stages in their place.
    """
    files = []
    for path in paths:
        files += sorted(path.glob("[!.]*")) if path.is_dir() else [path]
    pointers = []
    for file in files:
        pointer = file.with_name(f"{file.name}.dvc")
        root = workspace_root(file.parent)
        if root is None or file.suffix == ".dvc" or not file.is_file() or not _git_sees(pointer):
            continue
        if is_output_of_a_stage(file):  # DVC refuses a `.dvc` file for it.
            continue
        md5 = file_digest(file, "md5")
        Cache(root).add(md5, file)
        ignore(file.with_name(".gitignore"), Path(file.name))
        # DVC refuses a file that git tracks, as it may an earlier model of this name.
        untrack = ("rm", "--cached", "--force", "--quiet", "--ignore-unmatch")
        if git(file.parent, "--literal-pathspecs", "ls-files", "--", file.name):
            git(file.parent, "--literal-pathspecs", *untrack, "--", file.name)
        name = json.dumps(file.name, ensure_ascii=False)
        size = file.stat().st_size
        write_text(pointer, f"outs:\n- md5: {md5}\n  size: {size}\n  hash: md5\n  path: {name}\n")
        pointers.append(pointer)
    return pointers


def is_output_of_a_stage(file: Path) -> bool:
    """Tells whether a workspace's fit stage makes this file."""
    root = workspace_root(file.parent)
    if root is None or file.suffix != ".safetensors" or file.parent.resolve() != root.resolve():
        return False
    return file.stem in (read_yaml(root / "params.yaml").get("models") or {})


def _git_sees(path: Path) -> bool:
    """Whether a path lies in a git repository, and is not ignored there."""
    try:
        git(path.parent, "rev-parse", "--git-dir")
    except UserError:
        return False
    try:
        git(path.parent, "check-ignore", "--quiet", "--", f"./{path.name}")
    except UserError:  # how the command says no
        return True
    return False
