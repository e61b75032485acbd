"""Reads the code of plug-ins once, so that a run's key describes the code that runs.

A later edit changes neither the key nor the code, even for a file that a method imports long after.
"""

import builtins
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader, all_suffixes
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

PACKAGES: dict[str, "PluginPackage"] = {}
"""This holds each package of plug-ins by the name that it is imported under."""


class PluginPackage:
    """Remembers the source files of an installed package that has plug-ins."""

    def __init__(self, name: str, folders: Sequence[Path]) -> None:
        self.name, self.folders = name, folders
        self._sources: dict[Path, bytes] = {}
        PACKAGES[name] = self

    def locate(self, module: str) -> Path | None:
        """Returns a module's file, or its folder if it has none, without importing anything."""
        top, *parts = module.split(".")
        places = [folder.joinpath(*parts) for folder in self.folders if top == self.name]
        for place in places:
            endings = all_suffixes() if parts else []
            for file in (place / "__init__.py", *(Path(f"{place}{end}") for end in endings)):
                if file in self._sources or file.is_file():
                    return file
        return next(filter(Path.is_dir, places), None)

    def source(self, file: Path) -> bytes:
        if file not in self._sources:
            self._sources[file] = file.read_bytes()
        return self._sources[file]

    def edited(self) -> list[Path]:
        """Lists the files that have changed or gone since they were read."""
        return [f for f, read in self._sources.items() if not f.is_file() or f.read_bytes() != read]

    def own_name(self, module: str) -> str:
        """Returns the name under which an absolute import is loaded."""
        return module


class PluginFolder(PluginPackage):
    """Imports a workspace's plugins/ under a name that no other workspace or edit shares."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"histodg_plugins_{len(PACKAGES)}", [path])
        self.path = path
        sys.meta_path.insert(0, self)

    def own_name(self, module: str) -> str:
        """Maps `plugins.helper` into this folder, and `helper` unless a library has that name."""
        top = module.partition(".")[0]
        if top == "plugins":
            return self.name + module.removeprefix(top)
        if top and self.locate(f"{self.name}.{top}") and not _is_library(top):
            return f"{self.name}.{module}"
        return module

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        place = self.locate(name)
        if place and place.suffix == ".py":
            return spec_from_file_location(name, place, loader=_Loader(self, name, place))
        if name != self.name:
            return None
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [str(self.path)]
        return spec

    def import_statement(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] = (),
        level: int = 0,
    ) -> ModuleType:
        """Stands in for `__import__` in this folder's files."""
        own = name if level else self.own_name(name)
        module = builtins.__import__(own, globals, locals, fromlist, level)
        if own == name or fromlist:
            return module
        return sys.modules[self.own_name(name.partition(".")[0])]


class _Loader(SourceFileLoader):
    """Loads a plug-in without cached bytecode, which would change a stage's dependencies."""

    def __init__(self, folder: PluginFolder, name: str, file: Path) -> None:
        super().__init__(name, str(file))
        self.folder = folder

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.folder.source(Path(self.path)), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        own_import = {"__import__": self.folder.import_statement}
        vars(module)["__builtins__"] = vars(builtins) | own_import
        super().exec_module(module)


def _is_library(name: str) -> bool:
    """Returns whether a module can be imported from somewhere other than a plug-in folder.

    A plug-in may have put its own folder on sys.path, which does not make its files libraries.
    """
    if (spec := find_spec(name)) is None:
        return False
    places = spec.submodule_search_locations or [spec.origin or ""]
    folders = [package.path for package in PACKAGES.values() if isinstance(package, PluginFolder)]
    return not any(Path(place).resolve().parent in folders for place in places)
