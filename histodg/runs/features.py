"""Where a frozen backbone's features lie: a file for each domain and view, named by its content.

For slides that file is an index, and each slide's bag is a shard of its own.
"""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

from histodg._util.files import atomic_directory, digest, link_or_copy, slug, write_bytes
from histodg._util.stored import Stored
from histodg.errors import DamagedFile
from histodg.workspace import Workspace

FORMAT = 1
"""Raise it with any change to the files, or to how their features are computed."""

BAG_INDEXES = "index"
"""A folder of its own, so that a clone can pull it alone and stream the shards."""

EXPORTS = "feature-lists"

Record = TypeVar("Record", bound=Stored)


@dataclass(frozen=True)
class FeaturePart:
    """Everything that decides one file."""

    dataset: str
    fingerprint: str
    variant: str
    variant_version: str
    backbone_version: str
    domain: str
    augmenter: str = ""
    augmenter_version: str = ""
    view: int = 0
    """0 is the patch as it is stored."""
    fitted_on: tuple[str, ...] = ()
    """The domains that the augmenter learnt from, if it learns."""
    precision: str = "auto"
    of_slides: bool = False
    shared: bool = False
    """Whether every dataset of these very patches reads this file, whatever its name and target."""

    @property
    def title(self) -> str:
        view = f"{self.augmenter} view {self.view}" if self.view else self.variant
        return f"{self.dataset}/{self.domain}, {view}"

    @property
    def name(self) -> str:
        named = replace(self, dataset="shared") if self.shared else self
        readable, fields = slug(re.sub(r"\W+", "-", named.title.lower())), asdict(named)
        del fields["shared"]
        if self.precision == "auto":
            del fields["precision"]
        if fields.pop("of_slides"):
            return f"{BAG_INDEXES}/{readable}-{digest([FORMAT, fields])}.json"
        return f"{readable}-{digest([FORMAT, fields])}.safetensors"


class BagShard(Stored):
    """One view of one slide. This record lies beside the shard, and again in each index."""

    format: int = 1
    name: str
    bytes: int
    md5: str
    row: dict[str, int | float | str]
    """The bag's row of an index."""
    untrained: bool = False
    """Whether the backbone's weights were random."""
    damaged: int = 0
    """The tiles that could not be read, and were left out."""

    @staticmethod
    def record_name(name: str) -> str:
        return name.removesuffix(".tar") + ".json"

    def file(self, workspace: Workspace) -> Path | None:
        copies = find_features(workspace, self.name)
        return next((path for path in copies if path.stat().st_size == self.bytes), None)


class BagIndex(Stored):
    format: int = 1
    shards: list[BagShard]
    """The shards are in the order of the domain's slides in the dataset's index."""


class EmbeddingStats(Stored):
    """The time and the precision with which a file was embedded on this machine.

    They are kept beside the file, which is the same in every clone.
    """

    format: int = 1
    seconds: float
    precision: str

    @classmethod
    def of(cls, workspace: Workspace, part: FeaturePart) -> "EmbeddingStats | None":
        try:
            return cls.read(cls.path(workspace, part))
        except (FileNotFoundError, DamagedFile):
            return None

    @classmethod
    def total(cls, each: Sequence["EmbeddingStats | None"]) -> "EmbeddingStats | None":
        """Adds up several files' statistics. Returns None if any are unknown."""
        known = [stats for stats in each if stats]
        if len(known) < len(each):
            return None
        precision = " and ".join(sorted({stats.precision for stats in known}))
        return cls(seconds=sum(stats.seconds for stats in known), precision=precision)

    @staticmethod
    def path(workspace: Workspace, part: FeaturePart) -> Path:
        return (store_of(workspace) / part.name).with_suffix(".made" if part.of_slides else ".json")


def store_of(workspace: Workspace) -> Path:
    """Shared by every experiment, as the run store is."""
    return workspace.local / "features"


def feature_folders(workspace: Workspace) -> list[Path]:
    """Returns the folders of features that were embedded here, and of those that DVC fetched."""
    folders = store_of(workspace), workspace.features, Workspace.at(workspace.main).features
    return list(dict.fromkeys(folders))


def find_features(workspace: Workspace, name: str) -> list[Path]:
    """The copies of a file."""
    return [path for folder in feature_folders(workspace) if (path := folder / name).is_file()]


def find_record(kind: type[Record], workspace: Workspace, name: str) -> Record | None:
    """The first copy that is not damaged."""
    for path in find_features(workspace, name):
        with suppress(DamagedFile):
            return kind.read(path)
    return None


def is_bag_index(name: str) -> bool:
    return name.startswith(f"{BAG_INDEXES}/")


def export_features(workspace: Workspace, names: Iterable[str]) -> None:
    """Makes these files and their shards, and no others, the embed stage's output."""
    wanted = sorted(set(names))
    # `dvc gc` may delete the output's own list, without which it could not be put together again.
    write_bytes(workspace.local / EXPORTS / f"{digest(wanted)}.json", _list_file(wanted))
    with atomic_directory(workspace.features) as folder:
        for name, content in exported_files(workspace, wanted).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, bytes):
                (folder / name).write_bytes(content)
            else:
                link_or_copy(content, folder / name)


def exported_files(workspace: Workspace, names: Iterable[str]) -> dict[str, Path | bytes]:
    """Returns what the embed stage's output holds for these features, by relative path."""
    wanted = sorted(set(names))
    indexes = [find_record(BagIndex, workspace, name) for name in filter(is_bag_index, wanted)]
    shards = {shard.name for index in indexes if index for shard in index.shards}
    files: dict[str, Path | bytes] = {"files.json": _list_file(wanted)}
    for name in [*wanted, *shards, *map(BagShard.record_name, shards)]:
        # There is none where it is streamed, or every run came finished from another clone.
        if copies := find_features(workspace, name):
            files[name] = copies[0]
    return files


def earlier_exports(workspace: Workspace) -> list[list[str]]:
    """Returns each list of features that has been the embed stage's output on this machine."""
    lists = []
    for path in (workspace.local / EXPORTS).glob("*.json"):
        with suppress(ValueError):
            lists.append(json.loads(path.read_bytes()))
    return lists


def _list_file(names: list[str]) -> bytes:
    return (json.dumps(names, indent=1, ensure_ascii=False) + "\n").encode()
