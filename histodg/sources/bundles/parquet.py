"""Parquet, as Hugging Face stores datasets: images embedded, and class names in the schema."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from histodg.errors import UserError
from histodg.sources import limits
from histodg.sources.table import Rows, typed_cell

IMAGES_AT_ONCE = 16
ROWS_AT_ONCE = 1024


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        # Without a buffer, a whole row group of images would be read at once.
        with pq.ParquetFile(path, buffer_size=limits.MIB, pre_buffer=False) as file:
            about = file.metadata
            size = sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups))
            limits.require_bundle(path, about.num_rows, size)
            yield file
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"{path} is damaged, or not a Parquet file ({error}). If git cloned it, run `git lfs "
            "pull`; otherwise fetch it again."
        ) from None


def _is_binary(kind: Any) -> bool:
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _is_image(kind: Any) -> bool:
    return _is_binary(kind) or (pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0)


def image_columns(path: Path) -> list[str]:
    """Returns the columns that embed images. Without any, the file is a manifest."""
    with _opened(path) as file:
        images = [field.name for field in file.schema_arrow if _is_image(field.type)]
        return [name for name in images if not _has_only_paths(file.metadata, name)]


def _has_only_paths(metadata: Any, name: str) -> bool:
    """Hugging Face leaves an image's bytes null if it was not asked to embed the file."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
    own = [chunk.statistics for chunk in chunks if chunk.path_in_schema == f"{name}.bytes"]
    nulls = sum(counts.null_count for counts in own if counts and counts.has_null_count)
    return bool(own) and nulls == metadata.num_rows


def rows(path: Path) -> Rows:
    """Reads the table without its images. An image's cell holds its file name, or else its row."""
    with _opened(path) as file:
        schema = file.schema_arrow
        images = [field for field in schema if _is_image(field.type)]
        plain = [f.name for f in schema if not pa.types.is_nested(f.type) and f not in images]
        named = [f.name for f in images if pa.types.is_struct(f.type)]
        named = [name for name in named if schema.field(name).type.get_field_index("path") >= 0]
        classes = _class_names(schema)
        yield 0, [*(field.name for field in images), *plain]
        wanted = [*plain, *(f"{name}.path" for name in named)]
        batches = file.iter_batches(ROWS_AT_ONCE, columns=wanted, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            files = [(row.get(field.name) or {}).get("path") or number for field in images]
            cells = [_class(row[n], classes[n]) if n in classes else row[n] for n in plain]
            yield number, [typed_cell(cell) for cell in (*files, *cells)]


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Each file has its own: the splits of one dataset may number their classes differently."""
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {
            name: list(feature["names"])
            for name, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
            if feature.get("names")
        }
    return {}


def _class(value: object, names: list[str]) -> object:
    """Hugging Face gives an unlabelled row -1."""
    if isinstance(value, int):
        return names[value] if 0 <= value < len(names) else None
    return value


def images(path: Path, column: str, wanted: Sequence[int]) -> Iterator[tuple[int, bytes]]:
    with _opened(path) as file:
        rows_wanted, first = set(wanted), 1
        nested = not _is_binary(file.schema_arrow.field(column).type)
        for group in range(file.metadata.num_row_groups):
            numbers = range(first, first := first + file.metadata.row_group(group).num_rows)
            if rows_wanted.isdisjoint(numbers):
                continue
            batches = file.iter_batches(IMAGES_AT_ONCE, [group], [column], use_threads=False)
            cells = (cell for batch in batches for cell in batch.column(0))
            for number, cell in zip(numbers, cells, strict=True):
                if number in rows_wanted:
                    content = cell["bytes"] if nested and cell.is_valid else cell
                    yield number, content.as_py() or b""
