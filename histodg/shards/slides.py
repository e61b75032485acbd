"""Slides with one label each. Their shards hold a record of each slide, and no pixels."""

import json
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from histodg.dataset import SMALL_SUFFIX, DatasetInfo
from histodg.errors import UserError
from histodg.shards.index import SAMPLE_COLUMNS, Description, Index, Location
from histodg.shards.writer import ShardFile, Written, write_variant
from histodg.sources.listing import Listing
from histodg.workspace import Workspace

SLIDE_COLUMNS = [*SAMPLE_COLUMNS, "sha256", "mpp"]


@dataclass(frozen=True)
class SlideFile:
    """Where a slide was when it was added. It may have gone or changed since."""

    path: Path
    sha256: str
    """Its `slide_digest`."""
    mpp: float
    """This is the scale of its finest level, as the slide or the user stated it."""


def slide_files(workspace: Workspace, index: Index) -> list[SlideFile]:
    """One for each row of the index."""
    from histodg.sources.reading import read_source  # slow: it brings every format's reader

    name = index.description.info.name.removesuffix(SMALL_SUFFIX)
    listing = Listing.open(workspace, read_source(workspace, name), complete=False)
    paths = {entry.sha256: listing.root / entry.path for entry in listing.entries()}
    if set(index.patches["sha256"]) - set(paths):
        raise UserError(
            f"The index of {name} lists other slides than data/sources/{name}.json. Run "
            f"`histodg inspect {name}` to bring it up to date."
        )
    rows = index.patches[["sha256", "mpp"]].itertuples(index=False)
    return [SlideFile(paths[sha256], sha256, mpp) for sha256, mpp in rows]


def write_slides(
    location: Location,
    info: DatasetInfo,
    slides: pd.DataFrame,
    targets: Mapping[str, tuple[str, str]] | None = None,
    **described: Any,
) -> Description:
    """Writes a shard for each domain. `slides` has SLIDE_COLUMNS.

    `targets` has each key's label and fold as the source gives them, unless a `parent` has them.
    """

    def write(folder: Path) -> list[Written]:
        shards = [
            _write_shard(ShardFile(folder, domain, 0, info), info, rows.to_dict("records"))
            for domain, rows in slides[SLIDE_COLUMNS].groupby("domain", sort=False)
        ]
        return [shard.with_targets(info, targets) for shard in shards] if targets else shards

    return write_variant(location, info, write, **described)


def _write_shard(shard: ShardFile, info: DatasetInfo, slides: Iterable[dict[str, Any]]) -> Written:
    rows = []
    with shard:
        for slide in slides:
            # All that decides the slide's tiles is here, and so in the dataset's fingerprint.
            record = {"sha256": slide["sha256"], "mpp": slide["mpp"]}
            content = json.dumps(record | info.model_dump(include={"size", "tiling"})).encode()
            offset = shard.add(slide["key"], "slide.json", content)
            shard.add_label(slide["key"], slide["label"], slide["group"])
            rows.append(
                slide | {"offset": offset, "size": len(content), "crc32": zlib.crc32(content)}
            )
    return shard.written(pd.DataFrame(rows))
