"""The index beside a variant's shards: `dataset.json` and `patches.parquet`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel, Field

from histodg._util.files import digest, file_digest
from histodg._util.stored import Stored
from histodg.dataset import DatasetInfo, unset
from histodg.errors import UserError
from histodg.workspace import ORIGINAL, Workspace

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
"""This numbers the format of shards and index. data/dvc.yaml repeats it, to rebuild them."""

DESCRIPTION_FILE = "dataset.json"
PATCHES_FILE = "patches.parquet"
SAMPLE_COLUMNS = ["key", "domain", "label", "group", "origin"]
STAIN_COLUMNS = ["h_red", "h_green", "h_blue", "e_red", "e_green", "e_blue", "dark", "bright"]


def target_columns(info: DatasetInfo) -> list[str]:
    """Lists the columns of an index that say what is predicted of a sample, and in which fold."""
    given = ["fold"] if info.design == "given folds" else []
    return list(dict.fromkeys(["label", *info.target.columns, *given]))


@dataclass(frozen=True)
class Location:
    """The two folders of one variant of one dataset."""

    shards: Path
    index: Path

    @classmethod
    def of(cls, workspace: Workspace, dataset: str, variant: str = ORIGINAL) -> "Location":
        return cls(workspace.shards(dataset, variant), workspace.index(dataset, variant))


class Shard(BaseModel):
    path: str
    """Relative to the variant's shard folder."""
    domain: str
    patches: int
    bytes: int
    md5: str
    """Also the file's address in a DVC cache or remote."""


class Description(Stored):
    format: int = FORMAT
    info: DatasetInfo
    variant: str = ORIGINAL
    variant_version: str = ""
    """A digest of the normalizer's version, its reference and the encoding."""
    derived_from: str | None = None
    """The fingerprint of the shards that these were made from."""
    passed_through: dict[str, int] = {}
    """This counts each domain's patches that could not be normalized and are unchanged."""
    shards: list[Shard]
    patches_md5: str
    targets: str = Field(default="", exclude_if=unset)
    """A digest of the index's targets and folds, unless they are classes held out in turn."""
    labelled_md5s: list[str] = Field(default=[], exclude_if=unset)
    """These are the checksums that the shards would have if they held labels.

    Run keys are made of them where bags have classes and their sites are held out in turn.
    """

    @property
    def fingerprint(self) -> str:
        md5s = self.labelled_md5s or [shard.md5 for shard in self.shards]
        about = [self.info.classes, self.info.positive, md5s]
        return digest([*about, self.targets] if self.targets else about)

    @property
    def samples_fingerprint(self) -> str:
        return digest([shard.md5 for shard in self.shards])


@dataclass(frozen=True)
class Index:
    location: Location
    description: Description
    patches: "pd.DataFrame"
    """A row a sample, in shard order: key, domain, label (an index into the strata), group,
    origin, shard (an index into the description's), offset, size and crc32. Patches also have
    STAIN_COLUMNS; docs/reference/formats.md lists what bags and slides have."""


def _present(location: Location, name: str) -> Path:
    path = location.index / name
    if not path.is_file():
        raise UserError(
            f"{path} is missing. Build the shards with `dvc repro`, or fetch them with `dvc pull`."
        )
    return path


def read_description(location: Location) -> Description:
    return Description.read(_present(location, DESCRIPTION_FILE))


def read_index(location: Location) -> Index:
    import pandas as pd

    description = read_description(location)
    path = _present(location, PATCHES_FILE)
    if file_digest(path, "md5") != description.patches_md5:
        raise UserError(f"{path} is damaged. Delete it and run `dvc pull` or `dvc repro`.")
    return Index(location, description, pd.read_parquet(path))
