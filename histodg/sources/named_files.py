"""From the name that a table gives a file to the file: beside the table, or under `--files`."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from pathlib import Path

from histodg.errors import UserError
from histodg.sources.bags.feature_files import SUFFIXES as FEATURE_SUFFIXES
from histodg.sources.bags.feature_files import is_feature_file
from histodg.sources.bags.namesakes import Namesakes, features_among, one_format
from histodg.sources.bags.slide_names import (
    SLIDE_SUFFIXES,
    TIFF_SUFFIXES,
    is_slide_file,
    may_be_whole_slide,
    without_suffix,
)
from histodg.sources.columns import column_option
from histodg.sources.folders import is_image, walk

_ANNOTATIONS = (".xml", ".json", ".geojson", ".gz", ".zip", ".ndpa", ".annotations")
_NUMBER_MARKS = re.compile(r"(?<=\d)(?:[.,]0(?!\d)|[.,'\s](?=\d{3}(?!\d)))")
"""What a spreadsheet adds to a whole number that is part of a name: 12.0, or 12,345."""


@dataclass
class _Matches:
    """The files that a name can mean, narrowed by the `depth` folders above it that a table gives.

    Each answer is kept, since thousands of slides may each have a tile of this name.
    """

    paths: list[str]
    depth: int = 0

    @cached_property
    def by_next_folder(self) -> dict[str, "_Matches"]:
        inside = defaultdict(list)
        for path in self.paths:
            inside[_folded(path).split("/")[-self.depth - 2 :][0]].append(path)
        return {folder: _Matches(paths, self.depth + 1) for folder, paths in inside.items()}

    @cached_property
    def folders(self) -> set[str]:
        return {folder for path in self.paths for folder in _folded(path).split("/")}

    @cached_property
    def distinct(self) -> list[str]:
        return one_format(self.paths)


class NamedFiles:
    """Finds the files that a table names. Paths are relative to the table's folder, or absolute."""

    def __init__(self, folder: Path, searched: Sequence[Path] = ()) -> None:
        self.folder = str(folder)
        self.prefixes: list[str] = []
        self.by_name: dict[str, list[str]] = defaultdict(list)
        self.by_stem: dict[str, list[str]] = defaultdict(list)
        self.by_slide: dict[str, list[str]] = defaultdict(list)
        self.folders: dict[str, list[str]] = defaultdict(list)
        self.claims: dict[str, str] = {}
        """This maps each file that was found to the first path with folders that led to it."""
        self.feature_folders: set[str] = set()
        """The names of the folders that have feature files somewhere below them."""
        self.namesakes = Namesakes(folder)
        self._recurring: dict[tuple[str, str], _Matches] = {}
        tops, home = {_top(folder, place) for place in searched}, folder.resolve()
        for top in sorted(top for top in tops if not tops & set(top.parents)):
            prefix = f"{top.relative_to(home) if top.is_relative_to(home) else top}/"
            self._index(top, prefix.removeprefix("./"))

    def _index(self, top: Path, prefix: str) -> None:
        self.prefixes.append(prefix)
        parents = set()
        for path in walk(top, prefix):
            parent, _, name = path.rpartition("/")
            name = _folded(name)
            stem = name.removesuffix(".gz").rpartition(".")[0].removesuffix(".ome")
            self.by_name[name].append(path)
            self.by_stem[stem].append(path)
            if may_be_whole_slide(name):
                self.by_slide[without_suffix(name)].append(path)
            if is_feature_file(name):
                self.feature_folders.update(_folded(parent).split("/"))
            parents.add(parent)
        for parent in sorted(parents):
            self.folders[_folded(parent.rpartition("/")[2])].append(parent)

    def locate(self, typed: str, role: str) -> str:
        """Return the path that a cell means. Raise ValueError if it could mean several."""
        path = _normalized(typed)
        find = partial(self._search if self.prefixes else self._beside, role=role)
        if found := find(path) or find(_NUMBER_MARKS.sub("", path)):
            return found
        # It is reported with the other unreadable files.
        return self.prefixes[0] + path.rpartition("/")[2] if self.prefixes else path

    def knows(self, typed: str, wanted: Callable[[str], bool]) -> bool:
        """Tell whether a cell is, or leads to, a wanted path. Unlike `locate`, it claims none."""
        path = _normalized(typed)
        near = self._matches(_folded(path).rpartition("/")[2], "path").paths
        return any(map(wanted, [path, self._beside(path, "path") or "", *near]))

    def _matches(self, name: str, role: str) -> _Matches:
        if (name, role) in self._recurring:
            return self._recurring[name, role]
        matches = _Matches(self._named(name, role))
        if len(matches.paths) > 1:
            self._recurring[name, role] = matches
        return matches

    def _named(self, name: str, role: str) -> list[str]:
        """Return the files of this name or, if it has no suffix, those that suit the role."""
        exact, stems = self.by_name.get(name, []), self.by_stem.get(name, [])
        images = list(filter(is_image, stems))
        if role == "annotation":
            # An image can be a mask.
            return exact or list(filter(_is_outlines, stems)) or images
        # A DICOM slide is a folder.
        folders = self.folders.get(name, [])
        if role == "slide":
            others = [path for path in stems if not _is_outlines(path)]
            return exact or list(filter(is_slide_file, stems)) or others or folders
        whole = self.by_slide.get(without_suffix(name), [])
        features = set(features_among(whole))
        exact = [path for path in exact if path in features or not is_feature_file(path)]
        return exact or self.namesakes.meant(images, whole) or folders

    def _search(self, path: str, role: str) -> str | None:
        *above, name = _folded(path).split("/")
        matches = self._matches(name, role)
        if not matches.paths:
            return None
        # Folders that the table gives can tell two files of one name apart.
        for folder in reversed(above):
            if folder in matches.by_next_folder:
                matches = matches.by_next_folder[folder]
                continue
            # Where the named folder lacks the slide, another encoder's must not stand in.
            elsewhere = folder in self.feature_folders and folder not in matches.folders
            if elsewhere and is_feature_file(matches.paths[0]):
                return None
            break
        found = matches.distinct
        if len(found) > 1:
            raise ValueError(
                f"{path} is there {len(found)} times, as {' and '.join(found[:3])}; "
                f"{_how_to_choose(found[:3], role)}, or narrow --files"
            )
        other = self.claims.setdefault(found[0], path) if above else path
        if _folded(other).split("/")[:-1] != above:
            raise ValueError(
                f"{path} and {other} both lead to {found[0]}, the only file of that name; restore "
                "the other one"
            )
        return found[0]

    def _is_file(self, path: str) -> bool:
        # Unlike Path's, it takes a name that is too long for one that is not there.
        return os.path.isfile(Path(self.folder, path))  # noqa: PTH113

    def _beside(self, path: str, role: str) -> str | None:
        """Return the path as it is spelled here. macOS splits accents, and Windows ignores case."""
        if role == "path" and not is_image(path) and not self._is_file(path):
            of_slides = () if is_feature_file(path) else (*SLIDE_SUFFIXES, *TIFF_SUFFIXES)
            for end, start in product(
                (*FEATURE_SUFFIXES, *of_slides), (without_suffix(path), path)
            ):
                if self._is_file(start + end):
                    return start + end
        stem, dot, suffix = path.rpartition(".")
        for form in ("", "NFC", "NFD"):
            start = unicodedata.normalize(form, stem) if form else stem  # type: ignore[arg-type]
            for ending in (suffix, suffix.lower(), suffix.upper()):
                if os.path.lexists(os.path.join(self.folder, start + dot + ending)):  # noqa: PTH118
                    return start + dot + ending
        return None


def _normalized(typed: str) -> str:
    path = os.path.normpath(typed.replace("\\", "/"))
    return f"{Path.home()}{path[1:]}" if path.startswith("~/") else path


def _top(folder: Path, place: Path) -> Path:
    for candidate in (place.expanduser(), folder / place):
        if candidate.is_dir():
            return candidate.resolve()
    raise UserError(f"--files {place} is not a folder, here or beside the table. Give the files'.")


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _is_outlines(path: str) -> bool:
    return path.lower().endswith(_ANNOTATIONS)


def _how_to_choose(paths: Sequence[str], role: str) -> str:
    suffixes = dict.fromkeys(Path(path).suffix for path in paths)
    if len(suffixes) == 1:
        return f"put its folder into --column {role}=..."
    return "choose with " + " or ".join(column_option(role, "{COLUMN}" + end) for end in suffixes)
