"""Whether a table of labels lists patches, feature files or whole slides."""

import os
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal

from histodg._util.progress import counted
from histodg.errors import UserError
from histodg.sources.bags.feature_files import is_feature_file
from histodg.sources.bags.namesakes import AS_SLIDES, PROBED, tiffs_are_slides
from histodg.sources.bags.slide_names import is_slide_file, is_tiff
from histodg.sources.entry import Entry, indented
from histodg.sources.folders import is_image

Kind = Literal["patches", "bags", "labelled_slides"]

_NOUNS = {"patches": "patch", "bags": "feature file", "labelled_slides": "whole slide"}


def kind_of(table: Path, entries: list[Entry], tiled: bool) -> Kind:
    """Return the one kind of file that a table lists, or refuse a mixture.

    `tiled` is whether the user gave an option for slides, which makes slides of small TIFFs.
    """
    root = table.parent
    tiff_slides = tiled or tiffs_are_slides(root, [e.path for e in entries if is_tiff(e.path)])
    by_kind: dict[Kind, list[Entry]] = defaultdict(list)
    for entry in entries:
        if kind := _kind(root, entry.path, tiff_slides):
            by_kind[kind].append(entry)
    if len(by_kind) < 2:
        return next(iter(by_kind), "patches")
    # A slide's name that found no features keeps its suffix, so only files that are there count.
    present = {
        kind: found
        for kind, listed in by_kind.items()
        if (found := [entry for entry in listed if os.path.lexists(root / entry.path)])
    }
    if len(present) == 1:
        return next(iter(present))
    lines = [
        f"{counted(len(listed), _NOUNS[kind])}, as in {listed[0].where}"
        for kind, listed in (present or by_kind).items()
    ]
    remedy = "Keep to one kind; --files can name the folder of that kind."
    if "labelled_slides" in present and any(is_tiff(e.path) for e in present.get("patches", ())):
        remedy += f" If the small TIFFs are slides too, {AS_SLIDES}"
    raise UserError(f"{table} lists more than one kind of file:{indented(lines)}{remedy}")


def _kind(root: Path, path: str, tiff_slides: bool) -> Kind | None:
    if is_feature_file(path):
        return "bags"
    if is_image(path):
        return "labelled_slides" if tiff_slides and is_tiff(path) else "patches"
    if is_slide_file(path) or _is_dicom(root / path):
        return "labelled_slides"
    return None


def _is_dicom(path: Path) -> bool:
    """Tell whether this is a DICOM slide, which may be a folder or a file without a suffix."""
    from histodg.sources.slides.slide_files import is_dicom

    with suppress(OSError, ValueError):
        return any(map(is_dicom, islice(path.iterdir(), PROBED) if path.is_dir() else [path]))
    return False
