"""Shards as a stock WebDataset, for a training loop of the user's own."""

import hashlib
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from histodg.config import load_settings
from histodg.errors import UserError, friendly_errors, unknown
from histodg.shards.current import why_stale
from histodg.shards.index import Index, Location, Shard, read_index
from histodg.sources.misread import require_read_correctly
from histodg.workspace import ORIGINAL, Workspace
from histodg.workspace.catalog import require_dataset
from histodg.workspace.dvc import build_shards
from histodg.workspace.remote import Remote

if TYPE_CHECKING:
    from webdataset import WebDataset

CHUNK_BYTES = 16 << 20


def variant_index(workspace: Workspace, dataset: str, variant: str) -> Index:
    """Built, or fetched from the remote, where it is missing or out of date."""
    require_dataset(workspace, dataset)
    require_read_correctly(workspace, dataset)
    settings, variant = load_settings(workspace.params).shards, variant.lower()
    kept = {ORIGINAL, variant} & {ORIGINAL, *settings.variants}
    here = all(workspace.index(dataset, name).is_dir() for name in kept)
    if why_stale(workspace, dataset) or not here:
        build_shards(workspace, [(dataset, name) for name in sorted(kept)], stream=True)
    if variant == ORIGINAL:
        return read_index(Location.of(workspace, dataset))
    from histodg.shards.normalization import Normalization

    normalization = Normalization.of(variant, settings, workspace)
    return read_index(normalization.shards_of(dataset, workspace))


def web_dataset(
    index: Index,
    workspace: Workspace,
    domains: Sequence[str],
    transform: Callable[[Any], Any] | None = None,
    *,
    rows: NDArray[np.int64] | None = None,
    metadata: bool = False,
    length: bool = False,
) -> "WebDataset":
    """Yields (sample, truth). A sample is a PIL image or a bag's array, unless it is transformed.

    The truth is a class's number, a value, or a time and an event. `rows` keeps only those of the
    index. `metadata` adds a dict to each pair, and `length` gives the dataset a `len`.
    """
    from webdataset import WebDataset

    from histodg.shards.rank_share import RankShare
    from histodg.shards.reader import REMEDY, Reader, absent_shards

    description = index.description
    if description.info.kind == "slides":
        raise UserError(
            f"{description.info.name} is a dataset of whole slides, whose shards hold no pixels or "
            "features. Only patches and stored features can be read so."
        )
    if not domains:
        raise UserError("Name at least one domain, or give None for all of them.")
    for domain in set(domains) - set(description.info.domains):
        raise unknown("domain", domain, description.info.domains)
    absent, remote = absent_shards(Reader(index)), Remote.default(workspace.main)
    samples, members = index.patches, {}
    wanted = np.ones(len(samples), bool) if rows is None else np.isin(np.arange(len(samples)), rows)
    for number, own in samples.groupby("shard").indices.items():
        shard, places = description.shards[number], np.flatnonzero(wanted[own])
        if shard.domain not in domains or not len(places):
            continue
        if number not in absent:
            members[_local(index.location.shards / shard.path)] = places
        elif remote:
            members[_pipe(remote, shard)] = places
        else:
            raise UserError(f"The shard {index.location.shards / shard.path} is missing. {REMEDY}")
    if not members:
        raise UserError("None of these domains has a sample in that part. Leave out `domains`.")
    share = RankShare(members)
    dataset = WebDataset(
        list(members),
        shardshuffle=False,
        nodesplitter=share.shards,
        workersplitter=None,
        empty_check=False,
    )
    truths = description.info.target.truth(samples).tolist()
    about = zip(samples["key"], truths, samples["domain"], samples["group"], strict=True)
    labelled = _Labelled({key: rest for key, *rest in about}, transform, metadata)
    pairs = dataset.compose(share.samples).decode("pil").to_tuple("png;jpg;features.npy", "__key__")
    pairs = pairs.map(labelled)
    return pairs.with_length(share.length, silent=True) if length else pairs


@dataclass(frozen=True)
class _Labelled:
    """Gives a sample its truth. It is no closure, as a loader process may unpickle it."""

    about: dict[str, list[Any]]
    """This has the truth, the site and the patient of each key."""
    transform: Callable[[Any], Any] | None
    metadata: bool

    def __call__(self, pair: tuple[Any, str]) -> tuple[Any, ...]:
        sample, key = pair
        truth, site, patient = self.about[key]
        sample = self.transform(sample) if self.transform else sample
        if self.metadata:
            return sample, truth, {"site": site, "patient": patient, "key": key}
        return sample, truth


def _local(path: Path) -> str:
    """WebDataset takes a path for a URL, in which these marks mean something else."""
    return f"pipe:cat {shlex.quote(str(path))}" if set("#?;") & set(str(path)) else str(path)


def _pipe(remote: Remote, shard: Shard) -> str:
    """A command, which works in any loader process and holds no credential."""
    words = remote.root, remote.name, shard.md5, shard.bytes, shard.path
    return "pipe:" + shlex.join([sys.executable, "-P", "-m", __name__, *map(str, words)])


def _print_shard(root: str, name: str, md5: str, size: str, path: str) -> None:
    """Whole and checked first, so that no sample of a damaged shard is used."""
    remote, what = Remote(Path(root), name), f"The shard {path}"
    content = b"".join(
        remote.read(md5, start, min(start + CHUNK_BYTES, int(size)), what)
        for start in range(0, int(size), CHUNK_BYTES)
    )
    if hashlib.md5(content, usedforsecurity=False).hexdigest() != md5:
        raise UserError(f"{what} is damaged in the remote {name!r}. Run `dvc push` again.")
    sys.stdout.buffer.write(content)


if __name__ == "__main__":
    with friendly_errors():
        _print_shard(*sys.argv[1:])
