"""Packs a source's patches, bags or slides into the dataset's `original` variant."""

import hashlib
import json
import math
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd

from histodg._util.files import digest
from histodg._util.images import decode, encode
from histodg._util.parallel import map_in_parallel, tick
from histodg.config import ShardSettings
from histodg.dataset import DatasetInfo, LabelledSlide, Patch
from histodg.errors import UserError
from histodg.shards.bags import BagSample, bag_shards
from histodg.shards.index import Description, Location
from histodg.shards.slides import SLIDE_COLUMNS, write_slides
from histodg.shards.writer import Sample, Written, stain_row, write_shard, write_variant

PatchesOf = Callable[[str], Iterable[Any]]
"""This yields a domain's `Patch` values or, for bags and slides, its `LabelledSlide` values."""


class _Spooled(NamedTuple):
    """Describes a patch whose image waits in a temporary file. `key` is first, to sort by it."""

    key: str
    origin: str
    label: str
    fold: str
    group: str
    offset: int
    size: int


def pack_dataset(
    info: DatasetInfo,
    patches_of: PatchesOf,
    location: Location,
    settings: ShardSettings,
    expected_patches: int = 0,
) -> Description:
    """Packs the domains in parallel. `expected_patches` only scales the progress bar.

    The shards of whole slides hold only a record of each slide, and no pixels.
    """
    if info.kind == "slides":
        rows, targets = [], {}
        for domain in info.domains:
            for key, slide in _sorted_by_key(domain, patches_of(domain)):
                label = _shard_label(info, slide.label)
                rows.append(
                    (key, domain, label, slide.group, slide.origin, slide.sha256, slide.mpp)
                )
                targets[key] = slide.label, slide.fold
        return write_slides(location, info, pd.DataFrame(rows, columns=SLIDE_COLUMNS), targets)

    def write_shards(folder: Path) -> list[Written]:
        if info.kind == "bags":
            work, ticks = partial(_pack_bags, info, patches_of, folder), expected_patches
            description = f"Packing {info.name}"
        else:
            work = partial(_pack_domain, info, patches_of, folder, settings)
            ticks = 2 * expected_patches
            description = f"Packing {info.name} (each patch counts twice: read and written)"
        domains = map_in_parallel(work, info.domains, description, ticks)
        return [written for domain in domains for written in domain]

    return write_variant(location, info, write_shards)


def even_parts(count: int, most: int) -> list[range]:
    """Splits `range(count)` into parts of at most `most`, evenly so that no shard is tiny."""
    parts = math.ceil(count / most)
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def _shard_label(info: DatasetInfo, label: str) -> int:
    """Returns the class number that a shard stores, or a placeholder if only the index has it."""
    return info.classes.index(label) if info.classes_in_turn else 0


def _sorted_by_key(domain: str, slides: Iterable[LabelledSlide]) -> list[tuple[str, LabelledSlide]]:
    """Returns each slide with its key, in the order of the keys.

    A key hashes only the domain and the name, so that a slide has the same key and place whichever
    encoder made its features.
    """
    return sorted(((digest([domain, s.name]), s) for s in slides), key=lambda pair: pair[0])


def _pack_bags(info: DatasetInfo, slides_of: PatchesOf, folder: Path, domain: str) -> list[Written]:
    slides = _sorted_by_key(domain, slides_of(domain))

    def samples() -> Iterator[BagSample]:
        for key, slide in slides:
            assert slide.read_bag
            label = _shard_label(info, slide.label)
            yield BagSample(key, domain, label, slide.group, slide.origin, slide.read_bag())
            tick()

    targets = {key: (slide.label, slide.fold) for key, slide in slides}
    return [shard.with_targets(info, targets) for shard in bag_shards(folder, info, samples())]


def _pack_domain(
    info: DatasetInfo, patches_of: PatchesOf, folder: Path, settings: ShardSettings, domain: str
) -> list[Written]:
    # Sorting by a key that hashes the content shuffles the patches, and makes the shards
    # independent of file names and row order. Until then the images wait on disk.
    with tempfile.TemporaryFile(dir=folder) as spool:
        entries = sorted(_spool(spool, info, domain, patches_of(domain), settings.jpeg_quality))
        if not entries:
            raise UserError(f"The domain {domain!r} of {info.name} has no patches.")
        shards = [
            write_shard(folder, domain, n, info, (_load(spool, info, entries[i]) for i in part))
            for n, part in enumerate(even_parts(len(entries), settings.patches))
        ]
    targets = {entry.key: (entry.label, entry.fold) for entry in entries}
    return [shard.with_targets(info, targets) for shard in shards]


def _spool(
    spool: IO[bytes], info: DatasetInfo, domain: str, patches: Iterable[Patch], quality: int | None
) -> Iterator[_Spooled]:
    """Writes each patch's image to `spool`, and yields its key and where the image lies."""
    copies: Counter[bytes] = Counter()
    for patch in patches:
        image = patch.image
        if quality is not None and patch.extension != "jpg":
            image = encode(decode(image), quality)
        label = patch.label if info.classes_in_turn else None
        metadata = json.dumps([domain, label, patch.group]).encode()
        content_hash = hashlib.sha256(metadata + image).digest()
        # Identical patches are numbered, so that each has a key of its own.
        copies[content_hash] += 1
        key = hashlib.sha256(b"%b%d" % (content_hash, copies[content_hash])).hexdigest()[:20]
        place = spool.tell(), len(image)
        yield _Spooled(key, patch.origin, patch.label, patch.fold, patch.group, *place)
        spool.write(image)
        tick()


def _load(spool: IO[bytes], info: DatasetInfo, entry: _Spooled) -> Sample:
    """Reads a patch back from `spool`, and refuses it if it is unreadable or of the wrong size."""
    spool.seek(entry.offset)
    content = spool.read(entry.size)
    try:
        image = decode(content)
    except ValueError:
        raise UserError(f"{entry.origin} is not a readable image. Replace or remove it.") from None
    if image.shape[:2] != (info.size, info.size):
        size = "×".join(map(str, np.flip(image.shape[:2])))
        raise UserError(f"{entry.origin} is {size} px, but {info.name} has {info.size} px patches.")
    tick()
    label = _shard_label(info, entry.label)
    return Sample(entry.key, content, label, entry.group, entry.origin, stain_row(image))
