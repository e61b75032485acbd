"""Shards made from other shards: the subsampled dataset, and stain-normalized variants."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd
from filelock import FileLock

from histodg._util.files import digest, seed_from, write_text
from histodg._util.images import decode, encode
from histodg._util.parallel import available_cores, map_in_parallel, tick
from histodg.dataset import SMALL_SUFFIX
from histodg.errors import UserError
from histodg.shards.bags import BagReader, BagSample, write_bags
from histodg.shards.index import (
    DESCRIPTION_FILE,
    SAMPLE_COLUMNS,
    STAIN_COLUMNS,
    Description,
    Index,
    Location,
    read_description,
    read_index,
)
from histodg.shards.pack import even_parts
from histodg.shards.reader import open_reader
from histodg.shards.slides import write_slides
from histodg.shards.writer import Sample, Written, stain_row, write_shard, write_variant
from histodg.stain import Normalizer
from histodg.workspace import Workspace

FEWEST_SMALL_SLIDES = 8
"""A small dataset keeps this many slides of each class and domain, or none could validate."""
NO_VARIANT = "stores no pixels, so it has no normalized shards."


class Recipe(Protocol):
    """What is needed here of a `Normalization`."""

    @property
    def name(self) -> str: ...
    @property
    def variant(self) -> str: ...
    @property
    def version(self) -> str: ...
    @property
    def jpeg_quality(self) -> int | None: ...
    def build(self) -> Normalizer: ...


@dataclass(frozen=True)
class _Job:
    """One new shard, as rows of the source's index."""

    domain: str
    number: int
    rows: pd.DataFrame


def subsample(source: Index, location: Location, patches_per_shard: int) -> Description:
    """A seeded sample of each class in each domain, as a dataset of its own."""
    info = source.description.info
    # Two, so that the class can be on both sides of a split.
    fewest = 2 if info.kind == "patches" else FEWEST_SMALL_SLIDES
    kept: list[int] = []
    for (domain, label), of_class in source.patches.groupby(["domain", "label"]):
        count = max(round(info.small_fraction * len(of_class)), fewest)
        random = np.random.default_rng(seed_from("small", domain, info.strata[label]))
        kept.extend(random.permutation(of_class.index.to_numpy())[:count])
    sample = source.patches.loc[sorted(kept)]
    parent: dict[str, Any] = {"derived_from": source.description.fingerprint, "parent": sample}
    small = info.model_copy(update={"name": info.name + SMALL_SUFFIX, "recipe": info.small_recipe})
    if info.kind == "slides":
        return write_slides(location, small, sample, **parent)
    if info.kind == "bags":
        reader, about = BagReader(source), sample[SAMPLE_COLUMNS].itertuples(name=None)
        bags = (BagSample._make([*fields, reader.read(row)]) for row, *fields in about)
        return write_bags(location, small, bags, **parent)
    jobs = [
        _Job(domain, number, rows.iloc[part])
        for domain, rows in sample.groupby("domain", sort=False)
        for number, part in enumerate(even_parts(len(rows), patches_per_shard))
    ]
    write = partial(_write_jobs, source, jobs, f"Sampling {small.name}", None, None)
    return write_variant(location, small, write, **parent)


def normalize(source: Index, location: Location, normalization: Recipe) -> Description:
    """The same keys in the same shards, with each image normalized where it can be."""
    info = source.description.info
    if info.kind != "patches":
        # The pipeline has this stage for every dataset, and DVC needs its outputs to exist.
        def explain(folder: Path) -> list[Written]:
            write_text(folder / "README", f"{info.name} {NO_VARIANT}\n")
            return []

        return write_variant(location, info, explain, variant=normalization.variant)
    jobs = [
        _Job(domain, number, shard)
        for domain, rows in source.patches.groupby("domain", sort=False)
        for number, (_, shard) in enumerate(rows.groupby("shard"))
    ]
    title = f"Normalizing {info.name} ({normalization.name})"
    normalizer, quality = normalization.build(), normalization.jpeg_quality
    return write_variant(
        location,
        info,
        partial(_write_jobs, source, jobs, title, normalizer, quality),
        source.patches,
        variant=normalization.variant,
        variant_version=normalization.version,
        derived_from=source.description.fingerprint,
    )


def _write_jobs(
    source: Index,
    jobs: list[_Job],
    title: str,
    normalizer: Normalizer | None,
    quality: int | None,
    folder: Path,
) -> list[Written]:
    # A few batches a core balance the load, without sending the description with every shard.
    size = max(1, len(jobs) // (8 * available_cores()))
    batches = [jobs[start : start + size] for start in range(0, len(jobs), size)]
    work = partial(_write_batch, source.location, source.description, normalizer, quality, folder)
    done = map_in_parallel(work, batches, title, sum(len(job.rows) for job in jobs))
    return [written for batch in done for written in batch]


def _write_batch(
    location: Location,
    description: Description,
    normalizer: Normalizer | None,
    quality: int | None,
    folder: Path,
    jobs: list[_Job],
) -> list[Written]:
    def write(job: _Job) -> Written:
        unchanged = 0

        def samples() -> Iterator[Sample]:
            nonlocal unchanged
            reader = open_reader(Index(location, description, job.rows))
            stains = job.rows[STAIN_COLUMNS].to_numpy(np.float32)
            for position, row in enumerate(job.rows.itertuples()):
                content, stain = reader.read(position), stains[position]
                if normalizer is not None:
                    if (image := normalizer(decode(content))) is None:
                        unchanged += 1
                    else:
                        content, stain = encode(image, quality), stain_row(image)
                tick()
                yield Sample(row.key, content, row.label, row.group, row.origin, stain)

        written = write_shard(folder, job.domain, job.number, description.info, samples())
        return replace(written, passed_through=unchanged)

    return [write(job) for job in jobs]


def normalized_shards(normalization: Recipe, dataset: str, workspace: Workspace) -> Location:
    """The variant that DVC keeps, if it is this one; otherwise one derived here, once."""
    original = Location.of(workspace, dataset)
    description = read_description(original)
    if description.info.kind == "slides":
        return original  # their tiles are normalized as they are embedded
    if description.info.kind == "bags":
        raise UserError(f"{dataset} {NO_VARIANT} Leave out {normalization.name}.")
    wanted = (description.fingerprint, normalization.version)
    versioned = Location.of(workspace, dataset, normalization.variant)
    if _holds(versioned, wanted):
        return versioned
    folder = workspace.local / "variants" / f"{dataset}-{normalization.variant}-{digest(wanted)}"
    derived = Location(folder / "shards", folder / "index")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not _holds(derived, wanted):
            normalize(read_index(original), derived, normalization)
    return derived


def _holds(location: Location, wanted: tuple[str, str]) -> bool:
    if not (location.index / DESCRIPTION_FILE).is_file():
        return False
    description = read_description(location)
    return (description.derived_from, description.variant_version) == wanted
