"""A bundle's format, and its images by their rows."""

import re
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from histodg.sources.entry import Entry

_SUFFIXES = {
    "parquet": r"\.(parquet|pq)$",
    "hdf5": r"\.(h5|hdf5)(\.gz)?$",
    "tars": r"\.(tar|tgz|tar\.(gz|bz2|xz))$",
}
_STARTS = {b"PAR1": "parquet", b"\x89HDF": "hdf5"}


def format_by_name(name: str) -> str | None:
    return next((f for f, suffix in _SUFFIXES.items() if re.search(suffix, name.lower())), None)


def without_format(name: str) -> str:
    """Returns a bundle's name without its suffix. Other dots stay, as in H20.1040.h5."""
    return re.sub("|".join(_SUFFIXES.values()), "", name, flags=re.IGNORECASE)


def format_of(path: Path) -> str | None:
    """A cache may keep a file under its hash, without a suffix."""
    if found := format_by_name(path.name):
        return found
    with path.open("rb") as file:
        return _STARTS.get(file.read(4))


def reader_of(path: Path) -> Any:
    """The format's module, imported late since pyarrow and h5py take a while."""
    return import_module(f"histodg.sources.bundles.{format_of(path)}")


def images_of(root: Path, entries: Sequence[Entry]) -> Iterator[bytes]:
    """Yields the images of one bundle's entries, which are in its order. An absent one is empty."""
    path, rows = root / entries[0].path, [entry.row for entry in entries]
    found = reader_of(path).images(path, entries[0].column, rows)
    for _ in rows:
        yield next(found, (0, b""))[1]
