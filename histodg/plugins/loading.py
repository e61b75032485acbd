"""Which plug-ins are registered: the installed ones, and those of one workspace at a time."""

import functools
import importlib
import os
import shlex
import sys
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from histodg._util.git import git
from histodg._util.registry import hide_components_of
from histodg.errors import UserError
from histodg.plugins.failures import blamed_on
from histodg.plugins.packages import PACKAGES, Folder, Package
from histodg.plugins.versions import with_imports
from histodg.workspace import Workspace
from histodg.workspace.installed_code import ENTRY_POINTS as ENTRY_POINTS

_folders: dict[Path, Folder] = {}


def load_plugins(workspace: Workspace | None) -> None:
    """Register the installed plug-ins and this workspace's, in place of any other workspace's.

    A file is read once in a process, so an edit does not disturb work that is under way.
    """
    _load_entry_points()
    files = _plugin_files(workspace.root) if workspace else []
    if workspace and workspace.root != workspace.main:
        lacking = [p for p in untracked_plugins(workspace) if not (workspace.root / p).exists()]
        if lacking:
            raise UserError(untracked_message(lacking))
    if workspace is None or not (files or workspace.plugins in _folders):
        _activate(None)
        return
    if workspace.plugins not in _folders:
        _folders[workspace.plugins] = Folder(workspace.plugins)
    _activate(folder := _folders[workspace.plugins])
    try:
        for file in files:
            _import(folder, file)
    except UserError:
        del _folders[workspace.plugins]  # so that the mended files are read afresh
        _activate(None)
        raise


def reload_plugins(workspace: Workspace | None) -> None:
    """As `load_plugins`, but with any edits. For the start of a command in a lasting process."""
    for package in PACKAGES.values():
        if not isinstance(package, Folder) and (edited := package.edited()):
            raise UserError(
                f"{edited[0]}, of an installed plug-in, has changed since it was imported. "
                "Restart Python."
            )
    if workspace and (folder := _folders.get(workspace.plugins)) and folder.edited():
        del _folders[workspace.plugins]
    load_plugins(workspace)


def untracked_plugins(workspace: Workspace) -> list[Path]:
    """Plug-in files that a queued experiment would lack, relative to the main checkout."""
    files = [path.relative_to(workspace.main) for path in _plugin_files(workspace.main)]
    if not files:
        return []
    tracked = set(map(Path, git(workspace.main, "ls-files", "-z", "plugins").split("\0")))
    return [path for path in files if path not in tracked]


def untracked_message(files: list[Path]) -> str:
    command = shlex.join(["git", "add", *(path.as_posix() for path in files)])
    return (
        "Queued and temporary experiments see only the plug-ins that git tracks. "
        f"Run `{command}` in the workspace, and start the experiment again."
    )


def _plugin_files(checkout: Path) -> list[Path]:
    # Editors and macOS leave hidden files with the same ending.
    return sorted(p for p in (checkout / "plugins").glob("*.py") if not p.name.startswith("."))


def _activate(folder: Folder | None) -> None:
    others = {name for name, p in PACKAGES.items() if isinstance(p, Folder) and p is not folder}
    if hide_components_of(others):
        # What a plug-in imported from its folder by other means must not serve the next one.
        paths = tuple(f"{PACKAGES[name].folders[0]}{os.sep}" for name in others)
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__") or ""
            if name.partition(".")[0] not in PACKAGES and file.startswith(paths):
                del sys.modules[name]


def _import(folder: Folder, file: Path) -> None:
    if "." in file.stem:
        raise UserError(f"Python cannot import {file}. Take the extra dot out of its name.")
    if (name := f"{folder.name}.{file.stem}".removesuffix(".__init__")) not in sys.modules:
        importlib.invalidate_caches()
        with blamed_on(f"The plug-in {file.name}", folder.path):
            importlib.import_module(name)
            with_imports([name])  # reads the files that its methods will import


@functools.cache
def _load_entry_points() -> None:
    for entry in sorted(entry_points(group=ENTRY_POINTS), key=lambda entry: entry.name):
        with blamed_on(f"The installed plug-in {entry.name} ({entry.value})", None):
            top = entry.module.partition(".")[0]
            # Before the import, since a backbone takes its version as it is registered.
            if (spec := find_spec(top)) and spec.submodule_search_locations:
                Package(top, [*map(Path, spec.submodule_search_locations)])
            entry.load()
        with_imports([entry.module])
