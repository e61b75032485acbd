"""Registers the installed plug-ins and one workspace's, and reports those that fail to load."""

import functools
import importlib
import os
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from histodg._util.git import git
from histodg._util.registry import hide_components_of
from histodg.errors import UserError
from histodg.plugins.packages import PACKAGES, PluginFolder, PluginPackage
from histodg.plugins.versions import with_imports
from histodg.workspace import Workspace
from histodg.workspace.installed_code import ENTRY_POINTS as ENTRY_POINTS

_folders: dict[Path, PluginFolder] = {}


def load_plugins(workspace: Workspace | None) -> None:
    """Registers the installed plug-ins and this workspace's, in place of any other workspace's.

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
        _folders[workspace.plugins] = PluginFolder(workspace.plugins)
    folder = _folders[workspace.plugins]
    _activate(folder)
    try:
        for file in files:
            _import(folder, file)
    except UserError:
        del _folders[workspace.plugins]  # so that the mended files are read afresh
        _activate(None)
        raise


def reload_plugins(workspace: Workspace | None) -> None:
    """Loads the plug-ins again if their files were edited.

    A long-lived process, such as a notebook, calls this at the start of each command.
    """
    for package in PACKAGES.values():
        if not isinstance(package, PluginFolder) and (edited := package.edited()):
            raise UserError(
                f"{edited[0]}, of an installed plug-in, has changed since it was imported. "
                "Restart Python."
            )
    if workspace and workspace.plugins in _folders and _folders[workspace.plugins].edited():
        del _folders[workspace.plugins]
    load_plugins(workspace)


def untracked_plugins(workspace: Workspace) -> list[Path]:
    """Lists the plug-in files that a queued experiment would lack, from the main checkout."""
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


def _activate(folder: PluginFolder | None) -> None:
    """Hides the components of every workspace's plug-in folder but this one."""
    others = {
        name for name, p in PACKAGES.items() if isinstance(p, PluginFolder) and p is not folder
    }
    if hide_components_of(others):
        # What a plug-in imported from its folder by other means must not serve the next one.
        paths = tuple(f"{PACKAGES[name].folders[0]}{os.sep}" for name in others)
        for name, module in list(sys.modules.items()):
            file = getattr(module, "__dict__", {}).get("__file__") or ""
            if name.partition(".")[0] not in PACKAGES and file.startswith(paths):
                del sys.modules[name]


def _import(folder: PluginFolder, file: Path) -> None:
    if "." in file.stem:
        raise UserError(f"Python cannot import {file}. Take the extra dot out of its name.")
    name = f"{folder.name}.{file.stem}".removesuffix(".__init__")
    if name not in sys.modules:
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
            spec = find_spec(top)
            if spec and spec.submodule_search_locations:
                PluginPackage(top, [*map(Path, spec.submodule_search_locations)])
            entry.load()
        with_imports([entry.module])


@contextmanager
def blamed_on(plugin: str, folder: Path | None) -> Iterator[None]:
    """Turns any exception in the block into a UserError that points into the plug-in's code."""
    try:
        yield
    except Exception as error:
        raise UserError(
            f"{plugin} failed to load: {describe_failure(error, folder)} Mend it or remove it."
        ) from error


def describe_failure(error: Exception, folder: Path | None = None) -> str:
    """Describes an exception in one sentence, with the last line it passed in the user's code."""
    places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    reason = str(error)
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno))
        reason = error.msg
    if not isinstance(error, UserError):
        reason = f"{type(error).__name__}: {reason}"
    ours = (Path(__file__).parents[1], Path(importlib.__file__).parent)
    outside = [
        (file, line)
        for file, line in places
        if not file.startswith("<") and not any(Path(file).is_relative_to(own) for own in ours)
    ]
    inside = [(file, line) for file, line in outside if folder and folder in Path(file).parents]
    sentence = f"{reason.rstrip('.')}."
    if not outside:
        return sentence
    file, line = (inside or outside)[-1]
    return f"{file}, line {line}: {sentence}"
