"""The label tables of CLAM and STAMP, which give a slide's name in place of a path."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice

from histodg.sources.bags.slide_names import may_be_whole_slide
from histodg.sources.columns import SLIDE_NAMES, Header, as_header, column_key, find_header
from histodg.sources.named_files import NamedFiles
from histodg.sources.table import Read

_PROBED_ROWS = 1000


def slides_as_paths(
    ways: Sequence[Read], columns: Mapping[str, str], files: NamedFiles
) -> Mapping[str, str]:
    """Return the roles, with the column of slides as the path if it names features or slides."""
    others = {role: value for role, value in columns.items() if role != "slide"}
    if others.keys() & {"path", "annotation", "mask"}:
        return columns
    for read in ways:
        header = find_header(read(), others)
        if header is None or header.of_slides:
            continue
        for column in _slide_columns(header, columns):
            slides = _first_values(header, read, column)
            # Where most rows repeat a slide, they are the patches that were cut from it.
            of_patches = "slide" not in columns and 2 * len(set(slides)) < len(slides)
            if not of_patches and any(files.knows(slide, may_be_whole_slide) for slide in slides):
                return {**others, "path": column}
    return columns


def _slide_columns(header: Header, columns: Mapping[str, str]) -> list[str]:
    """Return the columns that could stand for the path."""
    if "slide" not in columns:
        if "path" not in header.missing:
            return []
        return [cell for cell in header.cells if column_key(cell) in SLIDE_NAMES]
    annotated = "annotation" in as_header(header.row, header.cells, {}, of_slides=True).matches
    if "label" in header.missing or (annotated and "label" not in columns):
        return []
    return [columns["slide"]]


def _first_values(header: Header, read: Read, column: str) -> list[str]:
    template = as_header(header.row, header.cells, {"path": column}, False).given.get("path")
    if template is None:
        return []
    values = []
    for cells in islice((cells for number, cells in read() if number > header.row), _PROBED_ROWS):
        # A bad row is reported when the table is read.
        with suppress(ValueError, IndexError):
            values.append(template.fill(cells))
    return values
