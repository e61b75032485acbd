"""Bags in shards: writing them one at a time, and reading a whole bag or some of its rows.

A bag's members follow each other: `features.npy`, `checks` (a CRC-32 a row) and `coords.npy`. The
index's offset, size and crc32 span all three, so that the readers of patches can fetch a bag. Only
the index has the labels, so that every target on the same slides has the same shards.
"""

import hashlib
import io
import math
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histodg.dataset import Bag, DatasetInfo
from histodg.errors import UserError
from histodg.shards.index import Description, Index, Location
from histodg.shards.reader import Reader, open_reader
from histodg.shards.writer import ShardFile, ShardTar, Written, write_variant

SHARD_BYTES = 128 << 20
"""A shard ends with the bag that takes it past this."""
SHARD_BAGS = 1000

Bytes = NDArray[np.uint8]


class BagSample(NamedTuple):
    key: str
    domain: str
    label: int
    group: str
    origin: str
    bag: Bag


class _Layout(NamedTuple):
    """A bag's own columns of the index. Where its arrays start is counted from its `offset`."""

    rows: int
    width: int
    dtype: str
    features_at: int
    checks_at: int
    coords_at: int
    """0 without coordinates."""
    tile: float
    unit: str
    slide_width: int
    slide_height: int


def write_bags(
    location: Location,
    info: DatasetInfo,
    samples: Iterable[BagSample],
    most: int = SHARD_BAGS,
    **described: Any,
) -> Description:
    """Shards and index, in the order given, which keeps each domain's samples together."""

    def write(folder: Path) -> list[Written]:
        return bag_shards(folder, info, samples, most)

    return write_variant(location, info, write, **described)


def bag_shards(
    folder: Path, info: DatasetInfo, samples: Iterable[BagSample], most: int = SHARD_BAGS
) -> list[Written]:
    md5s: list[str] = []
    if info.classes_in_turn:
        samples = _hashed_with_labels(samples, info, most, md5s)
    # Each shard goes on where the last one ended.
    written = [
        write_bag_shard(ShardFile(folder, domain, number, None), chain([first], rest), most)
        for domain, rest in groupby(samples, lambda sample: sample.domain)
        for number, first in enumerate(rest)
    ]
    return [replace(first, labelled_md5s=md5s) for first in written[:1]] + written[1:]


class _Md5Stream(io.BytesIO):
    """Hashes what is written to it, and keeps none of it."""

    def __init__(self) -> None:
        self.md5 = hashlib.md5(usedforsecurity=False)

    def write(self, content: Any) -> int:
        self.md5.update(content)
        return len(content)


def _hashed_with_labels(
    samples: Iterable[BagSample], info: DatasetInfo, most: int, md5s: list[str]
) -> Iterator[BagSample]:
    """Passes the samples on, and adds to `md5s` those of the shards that would hold their labels.

    Stored runs are filed under keys that are made of these checksums.
    """
    for domain, rest in groupby(samples, lambda sample: sample.domain):
        for first in rest:
            with ShardTar(stream := _Md5Stream(), domain, info.classes) as tar:
                for count, sample in enumerate(chain([first], rest), 1):
                    row = _write_bag(tar, sample)
                    yield sample
                    if _ends_shard(row, count, most):
                        break
            md5s.append(stream.md5.hexdigest())


def _ends_shard(row: dict[str, Any], count: int, most: int) -> bool:
    return bool(count == most or row["offset"] + row["size"] >= SHARD_BYTES)


def write_bag_shard(
    shard: ShardFile, samples: Iterable[BagSample], most: int = SHARD_BAGS
) -> Written:
    """Takes samples until they end or the shard is full."""
    rows = []
    with shard:
        for sample in samples:
            rows.append(_write_bag(shard, sample))
            if _ends_shard(rows[-1], len(rows), most):
                break
    with shard.path.open("rb") as file:
        for row in rows:
            file.seek(row["offset"])
            row["crc32"] = zlib.crc32(file.read(row["size"]))
    return shard.written(pd.DataFrame(rows))


def _write_bag(shard: ShardTar, sample: BagSample) -> dict[str, Any]:
    bag, key = sample.bag, sample.key
    features = np.ascontiguousarray(bag.features, "<f2" if bag.features.itemsize == 2 else "<f4")
    content = _npy(features)
    offset, features_at = shard.add(key, "features.npy", content), len(content) - features.nbytes
    checks = _checks(features).tobytes()
    checks_at = shard.add(key, "checks", checks) - offset
    size, coords_at = checks_at + len(checks), 0
    if bag.coords is not None:
        coords = np.ascontiguousarray(bag.coords, "<f4")
        content = _npy(coords)
        size = shard.add(key, "coords.npy", content) - offset + len(content)
        coords_at = size - coords.nbytes
    tile = None if bag.tile is None else float(bag.tile)
    shard.add_label(key, sample.label, sample.group, tile=tile, unit=bag.unit)
    width, height = bag.slide_size or (0, 0)
    places = features_at, checks_at, coords_at
    shape = len(features), features.shape[1], features.dtype.name
    layout = _Layout(*shape, *places, tile or math.nan, bag.unit, width, height)
    about = {name: value for name, value in sample._asdict().items() if name != "bag"}
    return {**about, "offset": offset, "size": size, "crc32": 0, **layout._asdict()}


def _npy(array: NDArray[Any]) -> bytes:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return file.getvalue()


def _checks(features: NDArray[Any]) -> NDArray[np.uint32]:
    return np.fromiter(map(zlib.crc32, features), "<u4", len(features))


class BagReader:
    """Keeps no bag and no open file, so it can be handed to worker processes."""

    def __init__(self, index: Index, stored: Reader | None = None) -> None:
        self.stored = stored or open_reader(index)
        """Local or streaming. Its `schedule` and `keep` work as for patches."""
        self.sizes: NDArray[np.int64] = index.patches["rows"].to_numpy("int64")
        """The number of rows in each bag."""
        self._encoder = index.description.info.encoder
        columns = index.patches[list(_Layout._fields)]
        self._layouts = [_Layout(*values) for values in columns.itertuples(index=False)]

    def read(self, row: int, rows: NDArray[np.integer[Any]] | None = None) -> Bag:
        """The bag in this row of the index, or only these of its rows, in their order."""
        if rows is not None and (bag := self._read_part(row, rows)):
            return bag
        # Damage, too, ends up here, where it is named or mended from the remote.
        return self._bag(row, np.frombuffer(self.stored.read(row), np.uint8), rows)

    def close(self) -> None:
        self.stored.close()

    def _read_part(self, row: int, rows: NDArray[np.integer[Any]]) -> Bag | None:
        if (place := self.stored.place_on_disk(row)) is None:
            return None
        layout, size = self._layouts[row], int(self.stored.places[row, 2])
        with suppress(FileNotFoundError, ValueError):  # evicted from the cache, or cut short
            content = np.asarray(np.memmap(place[0], np.uint8, "r", place[1], size))
            bag = self._bag(row, content, rows)
            expected = np.frombuffer(content, "<u4", layout.rows, layout.checks_at)[rows]
            if np.array_equal(_checks(bag.features), expected):
                return bag
        return None

    def _bag(self, row: int, content: Bytes, rows: NDArray[np.integer[Any]] | None) -> Bag:
        layout = self._layouts[row]

        def array(dtype: str, width: int, start: int) -> NDArray[Any]:
            whole = np.frombuffer(content, dtype, layout.rows * width, start).reshape(-1, width)
            return whole.copy() if rows is None else whole[rows]

        return Bag(
            array(layout.dtype, layout.width, layout.features_at),
            array("<f4", 2, layout.coords_at) if layout.coords_at else None,
            None if math.isnan(layout.tile) else layout.tile,
            "um" if layout.unit == "um" else "px",
            (layout.slide_width, layout.slide_height) if layout.slide_width else None,
            self._encoder,
        )


def as_stored(features: NDArray[np.float32]) -> NDArray[np.float16]:
    """Round embedded features to the precision in which bags are stored."""
    with np.errstate(over="ignore"):
        stored = features.astype(np.float16)
    if not np.isfinite(stored).all():
        raise UserError(
            "The backbone's features are not finite, or too large for the float16 that bags are "
            "stored in. Check its weights, or set train.precision to float32."
        )
    return stored
