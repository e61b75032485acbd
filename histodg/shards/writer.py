"""Writing shards and their index."""

import io
import json
import tarfile
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Self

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
    labelled_md5s: Sequence[str] = ()

    def with_targets(self, info: DatasetInfo, given: Mapping[str, tuple[str, str]]) -> "Written":
        """Adds the columns that only the index holds. `given` has each key's label and fold."""
        if info.classes_in_turn:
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


class ShardTar:
    """Writes samples' members to a stream, with the same bytes on any machine."""

    def __init__(self, file: IO[bytes], domain: str, classes: Sequence[str]) -> None:
        """Without `classes`, no label is written."""
        self._file, self.domain, self._classes = file, domain, classes
        # Not webdataset's writer, whose package imports torch.
        self._tar = tarfile.open(fileobj=file, mode="w|", format=tarfile.USTAR_FORMAT)  # noqa: SIM115

    def __enter__(self) -> Self:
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
        if self._classes:
            about["label"] = self._classes[label]
            self.add(key, "cls", str(label).encode())
        about |= {"group": group, **more}
        self.add(key, "json", json.dumps(about).encode())


class ShardFile(ShardTar):
    """One shard that is being written to its domain's folder."""

    def __init__(self, folder: Path, domain: str, number: int, info: DatasetInfo | None) -> None:
        """It holds labels if `info` is given and is of classes held out in turn."""
        self.folder, self.path = folder, folder / slug(domain) / f"{number:06d}.tar"
        self.path.parent.mkdir(exist_ok=True)
        classes = info.classes if info and info.classes_in_turn else ()
        super().__init__(self.path.open("wb"), domain, classes)

    def written(self, rows: pd.DataFrame) -> Written:
        """Describes the shard, once it is closed."""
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
        if tables and not info.classes_in_turn:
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
            labelled_md5s=[md5 for part in written for md5 in part.labelled_md5s],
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
