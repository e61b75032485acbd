"""HDF5 arrays of patches, such as PatchCamelyon's NAME_x.h5, NAME_y.h5 and NAME_meta.csv."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from histodg.errors import UserError
from histodg.sources import limits
from histodg.sources.archives import unpacked
from histodg.sources.bags.containers import COORDS, FEATURES
from histodg.sources.table import Rows, readings, typed_cell

BYTES_AT_ONCE = 16 * limits.MIB
MOST_CLASSES = 100
"""A wider array is not read to see whether it holds one-hot labels."""

_NAME = re.compile(r"(.*?)(_x)?\.(h5|hdf5)(\.gz)?", re.IGNORECASE)


def seekable(unpack_into: Path, path: Path) -> Path:
    """HDF5 cannot be read out of a gzip stream, so such a file is decompressed once."""
    gzipped = path.suffix.lower() == ".gz"
    return unpacked(unpack_into, [path]) / path.name / path.stem if gzipped else path


@contextmanager
def _arrays(path: Path) -> Iterator[dict[str, Any]]:
    """Only those stored in the file itself: a link could name any file on this machine."""
    try:
        with h5py.File(path, "r", locking=False, rdcc_nbytes=4 * BYTES_AT_ONCE) as file:
            own = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
            yield {
                name: array
                for name in own
                if isinstance(array := file[name], h5py.Dataset)
                if array.shape and not array.is_virtual and not array.external
            }
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"{path} is damaged, or not an HDF5 file ({error}). Fetch it again."
        ) from None


def _is_image(array: Any) -> bool:
    return bool(array.ndim == 4 and 3 in array.shape[1::2] and array.dtype == "uint8")


def _require_small(path: Path, array: Any) -> None:
    # Labels compress far better than images, and their number is limited already.
    limits.require_bundle(path, len(array), array.nbytes if array.size > len(array) else 0)
    sizes = (
        array.size // max(len(array), 1) // 3,
        math.prod(array.chunks or ()),
        array.dtype.itemsize,
    )
    if sizes[0] > limits.PATCH_PIXELS or sizes[1] > limits.REGION_BYTES or sizes[2] > 1024:
        raise UserError(
            f"{path}: the patches or chunks of {array.name} are past the limits of "
            f"{limits.PATCH_PIXELS:,} pixels and 1 GiB. Store smaller ones."
        )


def holds_bag(path: Path) -> bool:
    """Whether it has a slide's features or coordinates, and no patches."""
    with suppress(UserError), _arrays(path) as arrays:
        named = any(name.lower() in (*FEATURES, *COORDS) for name in arrays)
        return named and not any(map(_is_image, arrays.values()))
    return False


def image_columns(path: Path) -> list[str]:
    with _arrays(path) as arrays:
        if names := [name for name, array in arrays.items() if _is_image(array)]:
            return names
        held = ", ".join(f"{name} {a.shape} {a.dtype}" for name, a in arrays.items()) or "no array"
    if groups := _groups(path):
        raise UserError(
            f"{path} keeps its arrays inside the groups {', '.join(groups[:8])}, and only those at "
            "the top of a file are read. Save each group as a file, and give their folder."
        )
    raise UserError(
        f"{path} has no array of 8-bit RGB patches, N × height × width × 3. It holds {held}. Of "
        "PatchCamelyon, give the folder or a file that ends in _x.h5. "
        "Of slides' features, give the table of labels, and their folder with --files."
    )


def _groups(path: Path) -> list[str]:
    with h5py.File(path, "r", locking=False) as file:
        own = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
        return [name for name in own if isinstance(file[name], h5py.Group)]


def rows(unpack_into: Path, path: Path) -> Rows:
    """The columns are the file's own lists of numbers or text, and those of its companions."""
    own = seekable(unpack_into, path)
    names = image_columns(own)
    with _arrays(own) as arrays:
        _require_small(own, arrays[names[0]])
        count = len(arrays[names[0]])
    columns = [(name, cells) for name, cells in _lists(own) if len(cells) == count]
    stem = found[1] if (found := _NAME.fullmatch(path.name)) and found[2] else None
    for suffixes in (
        (("_y.h5", "_y.hdf5", "_y.h5.gz", "_y.hdf5.gz"), ("_meta.csv",)) if stem else ()
    ):
        companions = [path.with_name(f"{stem}{suffix}") for suffix in suffixes]
        if companion := next(filter(Path.is_file, companions), None):
            is_table = companion.suffix == ".csv"
            more = _table(companion) if is_table else _lists(seekable(unpack_into, companion))
            if lengths := {len(cells) for _, cells in more} - {count}:
                raise UserError(
                    f"{companion} has {min(lengths):,} rows, but {path.name} has {count:,} "
                    "patches. Rows are matched by their order, so restore the whole file."
                )
            columns += more
    yield 0, [*names, *(name for name, _ in columns)]
    for row in range(count):
        yield row + 1, [*[str(row + 1)] * len(names), *(cells[row] for _, cells in columns)]


def _lists(path: Path) -> list[tuple[str, list[str]]]:
    with _arrays(path) as arrays:
        flat = {n: a for n, a in arrays.items() if a.size == len(a) and a.dtype.kind in "biufSO"}
        for array in flat.values():
            _require_small(path, array)
        lists = {name: array[()].ravel() for name, array in flat.items()}
        for name, array in arrays.items():
            if _is_one_hot(path, array):
                lists[name] = array[()].argmax(axis=1)
        return [(name, list(map(typed_cell, values.tolist()))) for name, values in lists.items()]


def _is_one_hot(path: Path, array: Any) -> bool:
    if array.ndim != 2 or array.dtype.kind not in "biuf" or not 1 < array.shape[1] <= MOST_CLASSES:
        return False
    _require_small(path, array)
    values = array[()]
    return bool(np.isin(values, (0, 1)).all() and (values.sum(axis=1) == 1).all())


def _table(path: Path) -> list[tuple[str, list[str]]]:
    read = max(readings(path), key=lambda read: len(next(read(), (0, []))[1]))
    header, *body = [cells for _, cells in read() if any(cells)] or [[]]
    columns = [
        (name, [cells[place] if place < len(cells) else "" for cells in body])
        for place, name in enumerate(header)
    ]
    # pandas' index may number the patches, or the rows of a table that was shuffled to make them.
    if columns and not columns[0][0] and all(map(str.isdecimal, columns[0][1])):
        numbers = list(map(int, columns[0][1]))
        if numbers != sorted(numbers) == list(range(first := min(numbers), first + len(numbers))):
            raise UserError(
                f"{path} is not in the order of its first column, and rows are matched to patches "
                "by their order. If that column numbers the patches, sort by it; if the rows are "
                "in the patches' order, delete it."
            )
    return columns


def images(path: Path, column: str, wanted: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    """Yields the wanted images as PPM, which is the pixels behind a header."""
    with _arrays(path) as arrays:
        array = arrays[column]
        _require_small(path, array)
        step = max(1, BYTES_AT_ONCE // max(1, math.prod(array.shape[1:])))
        for _, near in groupby(wanted, lambda number: number // step):
            numbers = list(near)
            block = array[numbers[0] - 1 : numbers[-1]]
            block = block if block.shape[3] == 3 else block.transpose(0, 2, 3, 1)
            header = b"P6 %d %d 255\n" % (block.shape[2], block.shape[1])
            for number in numbers:
                if number - numbers[0] < len(block):
                    yield number, header + block[number - numbers[0]].tobytes()
