"""Bundles as one table of patches."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from histodg._util.progress import counted, progress, say
from histodg.errors import UserError
from histodg.sources.bags.feature_files import is_feature_file
from histodg.sources.bundles.contents import format_by_name, format_of, reader_of, without_format
from histodg.sources.columns import Header, as_header, column_option
from histodg.sources.entry import Entry
from histodg.sources.images import Unreadable, require_file
from histodg.sources.labels import LabelMap
from histodg.sources.manifest import Choices, choose_header, finish, read_entries
from histodg.sources.names import split_name
from histodg.sources.table import Rows

_PROBED = 5
_COMPANION = re.compile(r"_(y|mask)\.(h5|hdf5)(\.gz)?$", re.IGNORECASE)


def bundles_among(paths: Iterable[str]) -> list[str]:
    """Without PatchCamelyon's labels and masks, and a gzipped copy of what is there plain."""
    found = [path for path in paths if format_by_name(path) and not _COMPANION.search(path)]
    gzipped = {f"{path}.gz" for path in found}
    return [path for path in found if path not in gzipped]


def hold_patches(root: Path, paths: Sequence[str]) -> bool:
    """Whether these files are bundles indeed: HDF5 may as well hold a slide's features."""
    probed = [root / path for path in paths[:: len(paths) // _PROBED + 1]]
    plain = [file for file in probed if is_feature_file(file)]
    if plain and not any(reader_of(file).holds_bag(file) for file in plain):
        return True
    for file in (file for file in probed if file not in plain):
        if format_of(file) != "parquet" or reader_of(file).image_columns(file):
            return True
    return False


def read_bundles(
    unpack_into: Path, root: Path, paths: Sequence[str], choices: Choices
) -> list[Entry]:
    """An entry a patch, with the bundle as its path. No image is decoded."""
    labels, entries, first = LabelMap(choices.map, choices.left_out), [], None
    with progress("Reading tables", len(paths)) as advance:
        for path in paths:
            header, found = _read_bundle(unpack_into, root, path, choices, labels)
            if first is None:
                first = header
                for note in header.notes():
                    say(f"note: {note}")
            elif _columns(header) != _columns(first):
                raise UserError(
                    f"{root / path} has {_columns(header)}, but {paths[0]} has {_columns(first)}. "
                    "Give files of one dataset, or name each role with --column."
                )
            entries += found
            advance(1)
    assert first
    finish(str(root), entries, first, labels)
    say(f"note: Read {counted(len(entries), 'patch')} in {counted(len(paths), 'file')}.")
    return entries


def _columns(header: Header) -> str:
    """Describes the columns that were found by their names."""
    pairs = (f"the {role} in {header.cells[at[0]]!r}" for role, at in header.matches.items())
    return ", ".join(pairs) or "no other role"


def _read_bundle(
    unpack_into: Path, root: Path, path: str, choices: Choices, labels: LabelMap
) -> tuple[Header, list[Entry]]:
    file = stored = root / path
    try:
        require_file(file)
    except Unreadable as reason:
        raise UserError(f"Cannot read {file}: {reason}. Fetch it again.") from None
    reader = reader_of(file)
    own_rows = partial(reader.rows, file)
    if format_of(file) == "hdf5":
        stored, own_rows = (
            reader.seekable(unpack_into, file),
            partial(reader.rows, unpack_into, file),
        )
    column = _image_column(file, reader.image_columns(stored), choices.columns.get("path"))
    derived = {
        "__file__": without_format(file.name),
        "__folder__": file.absolute().parent.name,
        "__split__": next(filter(None, map(split_name, re.split(r"[\W_]", path)[::-1])), ""),
    }

    def rows() -> Rows:
        for number, cells in own_rows():
            yield number, [*cells, *(derived.values() if number else derived)]

    named = {"path": column}
    if format_of(file) == "hdf5" and _y_is_the_label(file, next(rows())[1], column, choices):
        named["label"] = "y"
    header, _ = choose_header(
        str(file), [rows], replace(choices, columns=named | {**choices.columns})
    )
    entries = read_entries(str(file), header, rows(), labels, lambda name, _: name)
    place = path if stored == file else os.fspath(stored)
    for entry in entries:
        # Of a name such as /home/author/data/slide/1.png, only the end says anything.
        name = "/".join(entry.path.replace("\\", "/").split("/")[-2:])
        entry.path, entry.column = place, column
        entry.member = "" if name == str(entry.row) else name
    return header, entries


def _y_is_the_label(file: Path, columns: list[str], images: str, choices: Choices) -> bool:
    """Beside images, `y` usually holds the labels. Beside another `x`, it is a coordinate."""
    is_coordinate = any(name.lower() == "x" and name != images for name in columns)
    if "y" not in columns or is_coordinate or "label" in choices.columns:
        return False
    if others := as_header(0, columns, {}, of_slides=False).matches.get("label"):
        other = columns[others[0]]
        raise UserError(
            f"{file}: the label could be in y or in {other}. Choose with "
            f"{column_option('label', 'y')} or {column_option('label', other)}."
        )
    return True


def _image_column(file: Path, columns: list[str], named: str | None) -> str:
    if not columns:
        raise UserError(
            f"{file} holds no images. If it lists image files, give it alone as the manifest; "
            "otherwise leave it out, with a pattern such as 'data/train-*.parquet'."
        )
    if named in columns or (named is None and len(columns) == 1):
        return named or columns[0]
    raise UserError(
        f"{file} has images in {' and '.join(columns)}. Name the patches' column, as in "
        f"{column_option('path', columns[0])}."
    )
