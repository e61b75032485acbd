"""Reads and writes stored features.

A domain's patches have one file for each view, with a checksum. Slides have a shard for each slide
and view, and an index for each domain and view.
"""

import shutil
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from histodg._util.files import atomic_file, digest, file_digest, write_bytes
from histodg._util.progress import say
from histodg.config import Settings
from histodg.dataset import Bag
from histodg.errors import require_format
from histodg.planning.folds import folds_of
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.features import (
    FORMAT,
    BagIndex,
    BagShard,
    EmbeddingStats,
    FeaturePart,
    feature_folders,
    find_features,
    find_record,
    is_bag_index,
    store_of,
)
from histodg.runs.spec import RunSpec
from histodg.shards.bags import BagSample, write_bag_shard
from histodg.shards.index import SAMPLE_COLUMNS, Index, Location, Shard
from histodg.shards.writer import ShardFile
from histodg.workspace import Workspace
from histodg.workspace.remote import Remote


def write_features(path: Path, features: Tensor) -> None:
    # One entry, since safetensors writes several in an order that varies.
    header = {"histodg": f"{FORMAT} {zlib.crc32(features.numpy().data)}"}
    write_bytes(path, save({"features": features}, header))


def read_features(path: Path) -> Tensor | None:
    """Maps the features into memory, which workers share. Returns None if they are damaged."""
    try:
        with safe_open(path, "pt") as file:
            version, checksum = map(int, (file.metadata() or {})["histodg"].split())
            require_format(str(path), version, FORMAT)
            features: Tensor = file.get_tensor("features")
    except (SafetensorError, KeyError, ValueError):
        return None
    return features if zlib.crc32(features.numpy().data) == checksum else None


@dataclass(frozen=True)
class SlideStore:
    """Holds the bags of one dataset's slides.

    A shard's folder is named by what decides its features, and any dataset reads whichever shard
    the folder has. So adding a slide embeds that slide, and another label or target stores nothing.
    """

    workspace: Workspace
    slides: Index

    def folder(self, part: FeaturePart, row: int) -> str:
        # An augmenter that learns has seen the other slides.
        own = part if part.fitted_on else replace(part, fingerprint="")
        embedding = asdict(replace(own, dataset="", domain=""))
        del embedding["shared"]
        cutting = self.slides.description.info.model_dump(mode="json", include={"size", "tiling"})
        sha256, mpp = (self.slides.patches.at[row, name] for name in ("sha256", "mpp"))
        return f"shards/{digest([FORMAT, embedding, cutting, sha256, float(mpp)])}"

    def find(self, part: FeaturePart, row: int) -> BagShard | None:
        # Older shards are named by their labels, so any record in the slide's folder serves.
        pattern = f"{self.folder(part, row)}/[!.]*.json"
        for folder in feature_folders(self.workspace):
            for record in sorted(folder.glob(pattern)):
                if shard := self._whole(record.relative_to(folder).as_posix()):
                    return self.labelled(shard, row)
        return None

    def labelled(self, shard: BagShard, row: int) -> BagShard:
        """Gives a shard this dataset's labels, as another dataset may have stored it."""
        return shard.model_copy(update={"row": shard.row | self._labels_of(row)})

    def write(
        self,
        part: FeaturePart,
        row: int,
        bag: Bag,
        stats: EmbeddingStats,
        *,
        untrained: bool,
        damaged: int,
    ) -> None:
        """Writes one slide's shard, and then the record that marks it as complete."""
        name = f"{self.folder(part, row)}/bag.tar"
        path = store_of(self.workspace) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        for leftover in path.parent.glob(".*.partial/"):
            shutil.rmtree(leftover, ignore_errors=True)
        with TemporaryDirectory(".partial", ".", path.parent) as folder, atomic_file(path) as file:
            sample = BagSample(**self._labels_of(row), bag=bag)
            shard = ShardFile(Path(folder), sample.domain, 0, None)
            written = write_bag_shard(shard, [sample])
            shard.path.replace(file)
        stats.write(path.with_suffix(".made"))
        BagShard(
            name=name,
            bytes=written.shard.bytes,
            md5=written.shard.md5,
            row=written.rows.to_dict("records")[0],
            untrained=untrained,
            damaged=damaged,
        ).write(store_of(self.workspace) / BagShard.record_name(name))

    def write_index(self, part: FeaturePart, rows: Iterable[int]) -> None:
        """Writes the index of a part, unless one of its slides has no bag yet."""
        found = [self.find(part, row) for row in rows]
        if len(shards := list(filter(None, found))) < len(found):
            return
        if stats := EmbeddingStats.total([self._stats(shard) for shard in shards]):
            stats.write(EmbeddingStats.path(self.workspace, part))
        BagIndex(shards=shards).write(store_of(self.workspace) / part.name)

    def as_index(self, shards: Sequence[BagShard]) -> Index:
        """Presents the shards as a dataset of bags. Paths are absolute, as some may be pulled."""
        pulled = Workspace.at(self.workspace.main).features
        files = [
            Shard(
                path=str(shard.file(self.workspace) or pulled / shard.name),
                domain=str(shard.row["domain"]),
                patches=1,
                bytes=shard.bytes,
                md5=shard.md5,
            )
            for shard in shards
        ]
        table = pd.DataFrame([shard.row for shard in shards]).assign(shard=range(len(shards)))
        description = self.slides.description.model_copy(update={"shards": files})
        return Index(Location(pulled, pulled), description, table)

    def _labels_of(self, row: int) -> dict[str, Any]:
        sample: dict[str, Any] = self.slides.patches.loc[row, SAMPLE_COLUMNS].to_dict()
        return sample | {"label": int(sample["label"])}

    def _whole(self, record_name: str) -> BagShard | None:
        shard = find_record(BagShard, self.workspace, record_name)
        return shard if shard and shard.file(self.workspace) else None

    def _stats(self, shard: BagShard) -> EmbeddingStats | None:
        return find_record(
            EmbeddingStats, self.workspace, shard.name.removesuffix(".tar") + ".made"
        )


def readable_index(workspace: Workspace, name: str) -> BagIndex | None:
    """Returns the index of that name if each of its shards is here, or can be streamed."""
    if (index := find_record(BagIndex, workspace, name)) is None:
        return None
    if all(shard.file(workspace) for shard in index.shards):
        return index
    pulled = not (store_of(workspace) / name).is_file()
    return index if pulled and Remote.default(workspace.main) else None


def are_features_intact(workspace: Workspace, names: Iterable[str]) -> bool:
    """Tells whether all these parts, of patches or of slides, are stored and undamaged."""
    # A list, so that every damaged shard is removed, and not only the first part's.
    intact = [
        (_are_bags_intact if is_bag_index(name) else _is_file_intact)(workspace, name)
        for name in names
    ]
    return all(intact)


def _is_file_intact(workspace: Workspace, name: str) -> bool:
    return any(read_features(path) is not None for path in find_features(workspace, name)[:1])


def _are_bags_intact(workspace: Workspace, name: str) -> bool:
    """Reads every shard of an index, and removes the damaged, so that they are made again."""
    index, intact = find_record(BagIndex, workspace, name), True
    for shard in index.shards if index else ():
        copies = find_features(workspace, shard.name)
        if copies and file_digest(copies[0], "md5") != shard.md5:
            say(f"The bag of {shard.row['origin']} is damaged, so it is made again.")
            for copy in copies:
                copy.unlink()
            intact = False
    return intact and readable_index(workspace, name) is not None


def parts_of_other_runs(
    resolved: ResolvedMethod, settings: Settings, spec: RunSpec
) -> Iterator[FeaturePart]:
    """Yields the parts that are read by the method's runs that hold out other domains."""
    cross_validates = settings.sweep.leave_one_domain_out
    for fold in folds_of(spec.fold.roles, spec.dealing, cross_validates) if spec.held_out else ():
        yield from resolved.feature_parts(spec.model_copy(update={"held_out": fold.held_out}))
