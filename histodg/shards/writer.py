"""Writing shards and their index."""

import io
import json
import tarfile
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from histodg._util.files import atomic_directory, digest, file_digest, slug
from histodg._util.images import Image, extension_of
from histodg.dataset import DatasetInfo
from histodg.shards.index import (
    DESCRIPTION_FILE,
    PATCHES_FILE,
    SAMPLE_COLUMNS,
    STAIN_COLUMNS,
    Description,
    Location,
    Shard,
    target_columns,
)
from histodg.stain.estimate import Floats, StainEstimate, estimate_stains


class Sample(NamedTuple):
    key: str
    image: bytes
    label: int
    group: str
    origin: str
    stain: Floats


@dataclass(frozen=True)
class Written:
    """One shard, and its rows of the index."""

    shard: Shard
    rows: pd.DataFrame
    passed_through: int = 0

    def with_targets(self, info: DatasetInfo, given: Mapping[str, tuple[str, str]]) -> "Written":
        """Adds the columns that only the index holds. `given` has each key's label and fold."""
        if info.shards_hold_labels:
            return self
        labels, folds = zip(*map(given.__getitem__, self.rows["key"]), strict=True)
        encoded = zip(*map(info.target.encode, labels), strict=True)
        columns: dict[str, object] = dict(zip(info.target.columns, encoded, strict=True))
        if info.design == "given folds":
            columns["fold"] = folds
        return replace(self, rows=self.rows.assign(**columns))


def stain_row(image: Image) -> Floats:
    """Estimated once here, so that StainAug does not at every use."""
    stain = estimate_stains(image)
    return np.full(StainEstimate.WIDTH, np.nan, np.float32) if stain is None else stain.to_row()


class ShardFile:
    """One tar that is being written, with the same bytes on any machine."""

    def __init__(self, folder: Path, domain: str, number: int, info: DatasetInfo) -> None:
        self.folder, self.domain, self.info = folder, domain, info
        self.path = folder / slug(domain) / f"{number:06d}.tar"

    def __enter__(self) -> Self:
        self.path.parent.mkdir(exist_ok=True)
        self._file = self.path.open("wb")
        # Not webdataset's writer, whose package imports torch.
        self._tar = tarfile.open(fileobj=self._file, mode="w|", format=tarfile.USTAR_FORMAT)
        return self

    def __exit__(self, *error: object) -> None:
        with self._file:
            self._tar.close()

    def add(self, key: str, extension: str, content: bytes) -> int:
        """Write one member, and return where its content starts."""
        offset = self._tar.offset + tarfile.BLOCKSIZE
        member = tarfile.TarInfo(f"{key}.{extension}")
        member.size, member.mode = len(content), 0o444
        member.uname = member.gname = "bigdata"  # webdataset's default, and part of the checksums
        self._tar.addfile(member, io.BytesIO(content))
        return offset

    def add_label(self, key: str, label: int, group: str, **more: object) -> None:
        about: dict[str, object] = {"domain": self.domain}
        if self.info.shards_hold_labels:
            about["label"] = self.info.classes[label]
            self.add(key, "cls", str(label).encode())
        about |= {"group": group, **more}
        self.add(key, "json", json.dumps(about).encode())

    def written(self, rows: pd.DataFrame) -> Written:
        """Once it is closed."""
        shard = Shard(
            path=self.path.relative_to(self.folder).as_posix(),
            domain=self.domain,
            patches=len(rows),
            bytes=self.path.stat().st_size,
            md5=file_digest(self.path, "md5"),
        )
        return Written(shard, rows)


def write_shard(
    folder: Path, domain: str, number: int, info: DatasetInfo, samples: Iterable[Sample]
) -> Written:
    rows, stains = [], []
    with ShardFile(folder, domain, number, info) as shard:
        for sample in samples:
            offset = shard.add(sample.key, extension_of(sample.image), sample.image)
            shard.add_label(sample.key, sample.label, sample.group)
            place = (offset, len(sample.image), zlib.crc32(sample.image))
            rows.append((sample.key, domain, sample.label, sample.group, sample.origin, *place))
            stains.append(sample.stain)
    table = pd.DataFrame(rows, columns=[*SAMPLE_COLUMNS, "offset", "size", "crc32"])
    table[STAIN_COLUMNS] = np.array(stains, np.float32)
    return shard.written(table)


def write_variant(
    location: Location,
    info: DatasetInfo,
    write_shards: Callable[[Path], list[Written]],
    parent: pd.DataFrame | None = None,
    **described: Any,
) -> Description:
    """Have the shards written into a folder, index them, and only then put both in place.

    `parent` is the index of the shards that these are made from, which has the samples' targets.
    """
    describe = partial(Description, info=info, **described)
    # The index appears last, and is what marks a variant as complete.
    with atomic_directory(location.index) as index, atomic_directory(location.shards) as folder:
        written = write_shards(folder)
        tables = [w.rows.assign(shard=n) for n, w in enumerate(written)]
        table = pd.concat(tables) if tables else pd.DataFrame(columns=SAMPLE_COLUMNS)
        if tables and not info.shards_hold_labels:
            table = _with_strata(table, info, parent)
            targets = table[target_columns(info)].to_numpy(object).tolist()
            describe = partial(describe, targets=digest([info.target_kind, targets]))
        table.to_parquet(index / PATCHES_FILE, index=False, compression="zstd")
        passed = dict.fromkeys(info.domains, 0)
        for part in written:
            passed[part.shard.domain] += part.passed_through
        description = describe(
            shards=[part.shard for part in written],
            passed_through={domain: count for domain, count in passed.items() if count},
            patches_md5=file_digest(index / PATCHES_FILE, "md5"),
        )
        description.write(index / DESCRIPTION_FILE)
    return description


def _with_strata(
    table: pd.DataFrame, info: DatasetInfo, parent: pd.DataFrame | None
) -> pd.DataFrame:
    """Fills in `label`. A number's strata are thirds of the whole dataset, so this comes last."""
    if parent is None:
        return table.assign(label=info.target.strata(info.target.truth(table)))
    targets = parent.set_index("key").loc[table["key"], target_columns(info)]
    return table.assign(**{name: targets[name].to_numpy() for name in targets})
