"""The versions of the installed code that methods come from, found without importing any of it.

Importing a method takes seconds, because of torch. These versions are therefore coarser than a
run's key. When one changes, the train stage runs, and the keys decide what is trained again.
"""

import ast
import sys
from collections.abc import Iterator
from importlib.machinery import all_suffixes
from importlib.metadata import entry_points, version
from importlib.util import find_spec
from pathlib import Path

from histodg._util.files import digest, file_digest
from histodg.workspace.paths import Workspace

ENTRY_POINTS = "histodg.plugins"
_NO_METHODS = {"histodg", "plugins", "numpy", "pydantic", "timm", "torch", *sys.stdlib_module_names}
"""Packages that are in no plug-in's version, or that are watched in another way."""


def installed_versions(workspace: Workspace) -> dict[str, str]:
    """Returns histodg's release, and a digest of each package that plug-ins are in or import."""
    packages = {entry.module.partition(".")[0] for entry in entry_points(group=ENTRY_POINTS)}
    for file in workspace.plugins.rglob("*.py"):
        packages.update(_imported_packages(file))
    versions = {"histodg": version("histodg")}
    for package in sorted(packages - _NO_METHODS):
        if files := _code_files(package):
            versions[package] = digest(sorted(map(file_digest, files)))
    return versions


def _imported_packages(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError, OSError):  # loading it says so, if it is a plug-in at all
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _code_files(package: str) -> list[Path]:
    if (spec := find_spec(package)) is None:
        return []
    if spec.submodule_search_locations is None:
        return [Path(spec.origin)] if spec.origin and spec.has_location else []
    suffixes = tuple(suffix for suffix in all_suffixes() if suffix != ".pyc")
    return [
        file
        for folder in spec.submodule_search_locations
        for file in Path(folder).rglob("*")
        if file.name.endswith(suffixes) and file.is_file()
    ]
