"""Gives the features of patches. A patch is embedded once, for all runs and all workers."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np
import torch
from filelock import FileLock, Timeout
from torch import Tensor

from histodg._util.files import seed_from
from histodg._util.images import Image
from histodg._util.progress import Advance, Tell, counted, progress, say
from histodg.config import StreamSettings
from histodg.embedding.embedder import Embedder, precision_name
from histodg.embedding.store import read_features, write_features
from histodg.errors import UserError
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.features import EmbeddingStats, FeaturePart, find_features, store_of
from histodg.shards.index import Index, read_index
from histodg.shards.reader import Reader, Rows
from histodg.shards.streaming import open_or_stream
from histodg.training.augmentation.host_and_device import (
    Augmentation,
    DeviceAugmentation,
    RandomParams,
)
from histodg.training.machine_use import MachineUse
from histodg.training.patches.cache import PatchCache
from histodg.training.patches.feed import ROWS_A_JOB, PatchBatch, PatchFeed, PixelsAndDraws, joined
from histodg.training.patches.rows import FIT_PATCHES_PER_DOMAIN, sample_of
from histodg.workspace import Workspace

ROWS_ON_DEVICE = 16_384
"""Features are fetched when there are so many, as each fetch waits for a GPU."""
ROWS_A_CLAIM = 50_000


@dataclass(frozen=True)
class _PatchRange:
    """Consecutive patches of one domain, and the parts whose views are wanted of them."""

    parts: Sequence[FeaturePart]
    first: int
    """This counts within the domain, so that other domains have no bearing on the draws."""


@dataclass(frozen=True, eq=False)
class _ViewMaker:
    """Makes the views of some patches. It is no closure, as a loader process may unpickle it."""

    augmentations: Mapping[tuple[str, ...], Augmentation]
    """The keys are the domains that each was fitted on."""

    def __call__(self, job: _PatchRange, rows: Rows, images: list[Image] | None) -> PixelsAndDraws:
        made = [self._view(part, job.first, rows, images) for part in job.parts]
        pixels, draws = ([v for v in values if v is not None] for values in zip(*made, strict=True))
        return np.stack(pixels) if pixels else None, np.stack(draws) if draws else None

    def _view(
        self, part: FeaturePart, first: int, rows: Rows, images: list[Image] | None
    ) -> PixelsAndDraws:
        own = None if images is None else np.stack(images)  # A plug-in may change what it gets.
        if not part.view:
            return own, None
        augmentation = self.augmentations[part.fitted_on]
        seed, scanner = seed_from("view", part.domain, part.view), augmentation.scanner
        places = range(first, first + len(rows)) if augmentation.augmenter else ()
        sources = [np.random.default_rng([seed, place]) for place in places]
        scans = (
            scanner.draw(np.random.default_rng([seed, first, 3]), len(rows)) if scanner else None
        )
        return augmentation(None if own is None else list(own), RandomParams(rows, sources, scans))


class _ViewEmbedder:
    """Embeds all views of a domain's patches in one pass over them. It must be closed."""

    def __init__(
        self,
        parts: Sequence[FeaturePart],
        resolved: ResolvedMethod,
        index: Index,
        reader: Reader,
        embedder: Embedder,
        use: MachineUse,
        cache: PatchCache | None,
    ) -> None:
        self.embedder, device = embedder, embedder.device
        self._batch_size = embedder.batch_size(index.description.info.size)
        self.rows: dict[str, Rows] = dict(index.patches.groupby("domain").indices)

        def augmentation() -> Augmentation:
            treatments = resolved.new_augmenter(), resolved.new_scanner_aug()
            return Augmentation(index, *treatments, use.augment_on_device)

        self._work = _ViewMaker(
            {on: augmentation() for on in {p.fitted_on for p in parts if p.view}}
        )
        unfitted = augmentation()
        self._feed = PatchFeed(
            index, reader, cache, use.loader_workers, device, unfitted.all_on_device
        )
        self._on_device = DeviceAugmentation(unfitted, device)
        if use.compile:
            self._on_device.compile(dynamic=True)
        learnt = sorted({domain for part in parts for domain in part.fitted_on})
        fitting = [self.rows[domain][:FIT_PATCHES_PER_DOMAIN] for domain in learnt]
        self._feed.kept.reserve([*fitting, *self.rows.values()])
        for domains, own in self._work.augmentations.items():
            if own.augmenter:
                own.augmenter.fit(sample_of(self._feed, [self.rows[name] for name in domains]))

    def stream(self, domains: Sequence[Sequence[FeaturePart]]) -> Iterator[PatchBatch]:
        """Loads the patches for each domain's parts, without a pause between the domains."""
        jobs = [
            _PatchRange(parts, first)
            for parts in domains
            for first in range(0, len(self.rows[parts[0].domain]), ROWS_A_JOB)
        ]
        return self._feed.stream(
            self._work, jobs, lambda job: self.rows[job.parts[0].domain][job.first :][:ROWS_A_JOB]
        )

    def features(
        self, parts: Sequence[FeaturePart], stream: Iterator[PatchBatch], advance: Advance
    ) -> list[Tensor]:
        """Returns the features of the stream's next domain, whose parts these are, on the host."""
        own = islice(stream, -(-len(self.rows[parts[0].domain]) // ROWS_A_JOB))
        fetched: list[Tensor] = []
        waiting: list[Tensor] = []
        while batch := list(islice(own, self._batch_size // ROWS_A_JOB)):
            waiting.append(self._embed(parts, batch))
            advance(waiting[-1].shape[1])
            if len(waiting) * len(parts) * self._batch_size >= ROWS_ON_DEVICE:
                fetched.append(torch.cat(waiting, 1).cpu())
                waiting.clear()
        return list(torch.cat(fetched + [features.cpu() for features in waiting], 1))

    def close(self) -> None:
        self._feed.close()

    def _embed(self, parts: Sequence[FeaturePart], batch: list[PatchBatch]) -> Tensor:
        device = self.embedder.device
        pixels = joined([fed.pixels for fed in batch], device, -4)
        drawn = [fed.draws for fed in batch if fed.draws is not None]
        draws, features = iter(joined(drawn, device, 1) if drawn else ()), []
        # Patches that the device keeps come once for all views.
        for part, own in zip(parts, pixels.expand(len(parts), -1, -1, -1, -1), strict=True):
            view = self._on_device(own, next(draws)) if part.view and drawn else own
            features.append(self.embedder(view))
        return torch.stack(features)


class PatchFeatures:
    """Loads one method's features of patches, embedding the domains that lack them."""

    def __init__(
        self,
        resolved: ResolvedMethod,
        workspace: Workspace,
        stream: StreamSettings,
        device: torch.device,
        machine_use: MachineUse,
        patches: PatchCache | None = None,
    ) -> None:
        self.resolved, self.workspace, self.stream = resolved, workspace, stream
        self.device, self.machine_use, self.patches = device, machine_use, patches
        self._opened: dict[FeaturePart, Tensor] = {}
        self.embedders: dict[int, Embedder] = {}

    def features(
        self, parts: Sequence[FeaturePart], tell: Tell = say, later: Iterable[FeaturePart] = ()
    ) -> dict[FeaturePart, Tensor]:
        """Embeds the domains that nobody has claimed, and then waits for the others.

        While a domain's patches are decoded, its parts that are needed `later` are made too.
        """
        if domains := dict.fromkeys(part.domain for part in self._missing(parts)):
            wanted = self._missing(
                p for p in dict.fromkeys([*parts, *later]) if p.domain in domains
            )
            with ExitStack() as stack, self.machine_use.explaining_the_compiler():
                views = cache(lambda: stack.enter_context(closing(self._views(wanted))))
                by_domain = [[part for part in wanted if part.domain == d] for d in domains]
                for wait in (False, True):
                    for claimed in self._claims(by_domain, wait, views):
                        stream = views().stream(claimed)
                        for own in claimed:
                            self._make(own, views(), stream, tell)
        return {part: self._opened[part] for part in parts}

    def embedder(self, side: int) -> Embedder:
        """Returns the embedder for patches of this size, which is built only once."""
        if side not in self.embedders:
            use = self.machine_use
            self.embedders[side] = Embedder.build(
                self.resolved.backbone, side, self.device, use.precision, compile=use.compile
            )
        return self.embedders[side]

    def _missing(self, parts: Iterable[FeaturePart]) -> list[FeaturePart]:
        return [part for part in parts if not self._open(part)]

    def _open(self, part: FeaturePart) -> bool:
        if part not in self._opened:
            for path in find_features(self.workspace, part.name):
                if (features := read_features(path)) is not None:
                    self._opened[part] = features
                    break
        return part in self._opened

    def _claims(
        self, by_domain: list[list[FeaturePart]], wait: bool, views: Callable[[], _ViewEmbedder]
    ) -> Iterator[list[list[FeaturePart]]]:
        """Yields the missing parts of some domains at a time, which stay claimed meanwhile.

        A GPU takes several small domains together, since it would wait for the first batch of each.
        """
        least = ROWS_A_CLAIM if self.device.type == "cuda" and not wait else 1
        coming = iter(by_domain)
        while True:
            with ExitStack() as locks:
                claimed, rows = [], 0
                for parts in coming:
                    with suppress(Timeout):
                        locks.enter_context(self._claimed(self._missing(parts), wait))
                        if own := self._missing(parts):
                            claimed.append(own)
                            rows += len(views().rows[own[0].domain])
                    if rows >= least:
                        break
                if not claimed:
                    return
                yield claimed

    @contextmanager
    def _claimed(self, parts: Sequence[FeaturePart], wait: bool) -> Iterator[None]:
        (store := store_of(self.workspace)).mkdir(parents=True, exist_ok=True)
        with ExitStack() as locks:
            # In one order, or two workers could each wait for the other.
            for name in sorted(part.name for part in parts):
                locks.enter_context(FileLock((store / name).with_suffix(".lock"), blocking=wait))
            yield

    def _views(self, parts: Sequence[FeaturePart]) -> _ViewEmbedder:
        index = read_index(self.resolved.shards_of(parts[0].dataset, self.workspace))
        embedder = self.embedder(index.description.info.size)
        reader = open_or_stream(index, self.workspace, self.stream)
        return _ViewEmbedder(
            parts, self.resolved, index, reader, embedder, self.machine_use, self.patches
        )

    def _make(
        self,
        parts: Sequence[FeaturePart],
        views: _ViewEmbedder,
        stream: Iterator[PatchBatch],
        tell: Tell,
    ) -> None:
        for part in parts:
            for leftover in store_of(self.workspace).glob(f".{part.name}.*.partial"):
                leftover.unlink()
            if find_features(self.workspace, part.name):
                tell(f"The features of {part.title} are damaged, so they are made again.")
        title, patches = parts[0].title, len(views.rows[parts[0].domain])
        if len(parts) > 1:
            title += f" and {counted(len(parts) - 1, 'more view')}"
        started = time.perf_counter()
        with progress(f"Embedding {title}", patches, tell=tell) as advance:
            made = views.features(parts, stream, advance)
        stats = EmbeddingStats(
            seconds=(time.perf_counter() - started) / len(parts),
            precision=precision_name(views.embedder.precision),
        )
        for part, features in zip(parts, made, strict=True):
            self._store(part, features, stats)
            tell(f"Embedded {part.title}: {patches:,} patches.")

    def _store(self, part: FeaturePart, features: Tensor, stats: EmbeddingStats) -> None:
        if not features.isfinite().all():
            raise UserError(
                f"The backbone's features of {part.title} are not finite. Check its weights, or "
                "set train.precision to float32."
            )
        stats.write(EmbeddingStats.path(self.workspace, part))
        write_features(path := store_of(self.workspace) / part.name, features)
        if not self._open(part):
            raise UserError(f"{path} cannot be read back. Check the disk that it is on.")
