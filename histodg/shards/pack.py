"""Packing a source's patches into the original variant."""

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
"""From a domain to its `Patch` values or, by the dataset's kind, its `LabelledSlide` values."""


class _Spooled(NamedTuple):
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
    """Pack the domains in parallel. `expected_patches` only scales the progress bar."""

    if info.kind == "slides":
        rows, targets = [], {}
        for domain in info.domains:
            for key, s in _by_key(domain, patches_of(domain)):
                label = _in_shard(info, s.label)
                rows.append((key, domain, label, s.group, s.origin, s.sha256, s.mpp))
                targets[key] = s.label, s.fold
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
    """Consecutive ranges of at most `most`, so even that no shard is a small remainder."""
    parts = math.ceil(count / most)
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def _in_shard(info: DatasetInfo, label: str) -> int:
    """Returns a label's number. Where only the index holds it, that is filled in later."""
    return info.classes.index(label) if info.shards_hold_labels else 0


def _by_key(domain: str, slides: Iterable[LabelledSlide]) -> list[tuple[str, LabelledSlide]]:
    """By name alone, so that a slide has the same key and place under every encoder."""
    return sorted(((digest([domain, s.name]), s) for s in slides), key=lambda pair: pair[0])


def _pack_bags(info: DatasetInfo, slides_of: PatchesOf, folder: Path, domain: str) -> list[Written]:
    slides = _by_key(domain, slides_of(domain))

    def samples() -> Iterator[BagSample]:
        for key, slide in slides:
            assert slide.read_bag
            label = _in_shard(info, slide.label)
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
    copies: Counter[bytes] = Counter()
    for patch in patches:
        image = patch.image
        if quality is not None and patch.extension != "jpg":
            image = encode(decode(image), quality)
        label = patch.label if info.shards_hold_labels else None
        about = json.dumps([domain, label, patch.group]).encode()
        content = hashlib.sha256(about + image).digest()
        copies[content] += 1
        key = hashlib.sha256(b"%b%d" % (content, copies[content])).hexdigest()[:20]
        place = spool.tell(), len(image)
        yield _Spooled(key, patch.origin, patch.label, patch.fold, patch.group, *place)
        spool.write(image)
        tick()


def _load(spool: IO[bytes], info: DatasetInfo, entry: _Spooled) -> Sample:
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
    label = _in_shard(info, entry.label)
    return Sample(entry.key, content, label, entry.group, entry.origin, stain_row(image))
