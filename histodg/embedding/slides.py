"""Gives the bags of whole slides. A slide is embedded once, for all runs and all workers."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from tempfile import TemporaryFile

import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from histodg._util.files import digest, seed_from
from histodg._util.images import Image
from histodg._util.progress import Tell, counted, duration, progress, say
from histodg.config import Settings, TrainSettings
from histodg.dataset import SMALL_SUFFIX, Bag
from histodg.embedding.embedder import (
    Embedder,
    has_random_weights,
    precision_name,
)
from histodg.embedding.store import SlideStore, parts_of_other_runs, readable_index
from histodg.embedding.tiles import SurveyedSlide, TileAugmentation, TileViews, surveyed
from histodg.errors import UserError
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.features import BagIndex, BagShard, EmbeddingStats, FeaturePart, store_of
from histodg.runs.spec import RunSpec
from histodg.shards.bags import as_stored
from histodg.shards.index import Index, Location, read_index
from histodg.shards.slides import SlideFile, slide_files
from histodg.sources.entry import bullets
from histodg.sources.images import Unreadable
from histodg.sources.reading import read_source
from histodg.sources.slides.slide import DamagedRegion
from histodg.sources.slides.tiles import workers_for
from histodg.stain import Normalizer
from histodg.workspace import Workspace

FIT_SLIDES_PER_DOMAIN = 16
FIT_TILES_PER_DOMAIN = 256
"""An augmenter that learns is fitted to this many tiles of each domain, from that many slides."""


@dataclass(frozen=True)
class EmbeddedBags:
    """The bags that one run on whole slides reads."""

    index: Index
    """It is laid out as a dataset of bags, with a row for each view of each slide."""
    rows: NDArray[np.int64]
    """It maps a view and a row of the dataset's own index to a row of `index`, or to -1."""
    warnings: list[str]


class SlideBags:
    """Loads one method's bags, embedding slides that lack them."""

    def __init__(
        self,
        resolved: ResolvedMethod,
        settings: Settings,
        workspace: Workspace,
        device: torch.device,
        workers: int | None = None,
    ) -> None:
        """`workers` processes read each slide. By default they may use the whole machine."""
        self.resolved, self.settings, self.workspace = resolved, settings, workspace
        if workers is None:
            workers = settings.train.loader_workers
        self.device = device
        self.workers = workers_for(device.type) if workers is None else max(1, workers)
        self._backbone = resolved.method.backbone or settings.train.backbone
        self._indexes: dict[FeaturePart, BagIndex] = {}

    def open(self, spec: RunSpec, tell: Tell = say) -> EmbeddedBags:
        store = SlideStore(self.workspace, read_index(Location.of(self.workspace, spec.dataset)))
        parts = self.resolved.feature_parts(spec)
        if self._lacking(parts):
            embedder = SlideEmbedder(
                self.resolved, self.settings.train, store, self.device, self.workers
            )
            # Making the other runs' views too saves reading each slide again.
            later = parts_of_other_runs(self.resolved, self.settings, spec)
            embedder.embed(self._lacking([*parts, *later]), tell)
            if self._lacking(parts):
                raise embedder.failure()
        domains = store.slides.patches["domain"].to_numpy()
        views = sorted({part.view for part in parts})
        rows = np.full((len(views), len(domains)), -1)
        shards: list[BagShard] = []
        for part in parts:
            own = np.flatnonzero(domains == part.domain)
            rows[views.index(part.view), own] = len(shards) + np.arange(len(own))
            shards += map(store.labelled, self._indexes[part].shards, own.tolist())
        plain = [shards[row] for row in rows[0] if row >= 0]
        return EmbeddedBags(store.as_index(shards), rows, self._warnings(plain))

    def stored(self, spec: RunSpec) -> EmbeddedBags | None:
        """Returns the run's bags if all are stored, and never embeds."""
        return None if self._lacking(self.resolved.feature_parts(spec)) else self.open(spec)

    def _lacking(self, parts: list[FeaturePart]) -> list[FeaturePart]:
        for part in set(parts) - set(self._indexes):
            if index := readable_index(self.workspace, part.name):
                self._indexes[part] = index
        return [part for part in dict.fromkeys(parts) if part not in self._indexes]

    def _warnings(self, shards: list[BagShard]) -> list[str]:
        warnings = []
        if any(shard.untrained for shard in shards):
            warnings.append(untrained_warning(self._backbone))
        if damaged := [shard for shard in shards if shard.damaged]:
            warnings.append(
                f"Left out {counted(sum(shard.damaged for shard in damaged), 'unreadable tile')} "
                f"of {counted(len(damaged), 'slide')}."
            )
        return warnings


def untrained_warning(backbone: str) -> str:
    return (
        f"The backbone {backbone} has random weights, and is not trained on slides, so its "
        "features say little. Set train.backbone to a pretrained encoder."
    )


class SlideEmbedder:
    """Embeds the slides of one dataset for one method, and writes their bags to the store."""

    def __init__(
        self,
        resolved: ResolvedMethod,
        train: TrainSettings,
        store: SlideStore,
        device: torch.device,
        workers: int,
    ) -> None:
        self.resolved, self.train, self.store = resolved, train, store
        self.name = resolved.method.backbone or train.backbone
        self.device, self.workers = device, workers
        self.info, self.workspace = store.slides.description.info, store.workspace
        self._domains = store.slides.patches["domain"]
        self._problems: dict[int, str] = {}
        self._fitted: dict[tuple[str, ...], TileAugmentation | None] = {}
        self._samples: dict[str, list[Image]] = {}

    def embed(self, parts: Sequence[FeaturePart], tell: Tell) -> None:
        """Embeds the unclaimed slides, waits for the others, and indexes each complete part."""
        rows = np.flatnonzero(self._domains.isin([part.domain for part in parts])).tolist()
        total = len(rows)
        rows = [row for row in rows if self._missing(parts, row)]
        if rows and self._files:
            tell(
                f"Embedding {counted(len(rows), 'slide')} of {self.info.name} with {self.name}; "
                f"{total - len(rows):,} already embedded."
            )
            if self._untrained:
                tell(f"warning: {untrained_warning(self.name)}")
        started, done = time.monotonic(), 0
        for wait in (False, True):
            for number, row in enumerate(rows, 1):
                with suppress(Timeout), self._lock(row, wait):
                    if row not in self._problems and (tiles := self._make(parts, row, tell)):
                        done += 1
                        left = (time.monotonic() - started) / done * (len(rows) - number)
                        tell(
                            f"[{number}/{len(rows)}] {self._files[row].path.name}: "
                            f"{counted(tiles, 'tile')}; {duration(left)} of embedding left"
                        )
        for part in parts:
            self.store.write_index(part, np.flatnonzero(self._domains == part.domain).tolist())
        self._samples.clear()

    def failure(self) -> UserError:
        """Returns the error that says why a part is not complete."""
        lines = [f"{self._files[row].path}: {why}" for row, why in sorted(self._problems.items())]
        return UserError(
            f"Cannot embed {counted(len(lines), 'slide')}:{bullets(lines)}Restore them, or take "
            f"them out of the manifest and run `histodg add {self._source}` again. The other "
            "slides' bags are kept."
        )

    def _missing(self, parts: Sequence[FeaturePart], row: int) -> list[FeaturePart]:
        domain = self._domains[row]
        return [p for p in parts if p.domain == domain and not self.store.find(p, row)]

    def _lock(self, row: int, wait: bool) -> FileLock:
        slide = self.store.slides.patches.at[row, "sha256"]
        name = digest([slide, self.resolved.backbone.version])
        (folder := store_of(self.workspace) / "locks").mkdir(parents=True, exist_ok=True)
        return FileLock(folder / f"{name}.lock", blocking=wait)

    def _make(self, parts: Sequence[FeaturePart], row: int, tell: Tell) -> int:
        """Makes the bags that one slide lacks, and returns how many tiles were embedded."""
        parts = [part for part in self._missing(parts, row) if self._augmentation(part)]
        if not parts:
            return 0
        try:
            with self._surveyed(row) as slide:
                return self._embed(parts, row, slide, tell)
        except Unreadable as reason:
            self._record_problem(row, reason)
            tell(f"warning: Cannot embed {self._files[row].path}: {self._problems[row]}.")
            return 0

    def _embed(self, parts: list[FeaturePart], row: int, slide: SurveyedSlide, tell: Tell) -> int:
        embedder, file = self._embedder, self._files[row]
        views = [
            (augmentation, seed_from("view", file.sha256, part.view))
            for part in parts
            if (augmentation := self._augmentation(part))
        ]
        corners: list[tuple[int, int]] = []
        started = time.perf_counter()
        with ExitStack() as stack:
            # On disk, so that only one view of a slide is ever in memory.
            spools = [
                stack.enter_context(TemporaryFile(dir=store_of(self.workspace))) for _ in parts
            ]
            with progress(f"Embedding {file.path.name}", len(slide.corners), tell=tell) as advance:
                tiles = slide.tiles(TileViews(self._normalizer, views), advance)
                while group := list(islice(tiles, embedder.batch_size(self.info.size))):
                    corners += [tile.corner for tile in group]
                    for view, spool in enumerate(spools):
                        pixels = torch.from_numpy(np.stack([tile.views[view] for tile in group]))
                        spool.write(as_stored(embedder(pixels).cpu().numpy()).data)
            stats = EmbeddingStats(
                seconds=(time.perf_counter() - started) / len(parts),
                precision=precision_name(embedder.precision),
            )
            grid, damaged = slide.grid, slide.reader.damaged
            size = grid.slide.size or grid.slide.bounds[2:]
            for part, spool in zip(parts, spools, strict=True):
                spool.seek(0)
                stored = np.fromfile(spool, np.float16).reshape(len(corners), -1)
                bag = Bag(stored, np.array(corners, np.float32), grid.side, "px", size)
                self.store.write(part, row, bag, stats, untrained=self._untrained, damaged=damaged)
        return len(corners)

    def _augmentation(self, part: FeaturePart) -> TileAugmentation | None:
        """Returns a part's augmentation, or None if a slide that it learns from is broken."""
        if not part.view:
            return TileAugmentation()
        if part.fitted_on not in self._fitted:
            samples = [self._sample(domain) for domain in part.fitted_on]
            made = TileAugmentation(self.resolved.new_augmenter(), self.resolved.new_scanner_aug())
            if made.stain and samples and all(samples):
                made.stain.fit(chain(*samples))
            self._fitted[part.fitted_on] = made if all(samples) else None
        return self._fitted[part.fitted_on]

    def _sample(self, domain: str) -> list[Image]:
        """Returns the tiles that an augmenter is fitted to, or none if a slide is broken."""
        if domain not in self._samples:
            # The index is in the order of hashes, so its first rows are a random sample.
            rows = np.flatnonzero(self._domains == domain)[:FIT_SLIDES_PER_DOMAIN].tolist()
            images, plain = [], TileViews(self._normalizer)
            for row in rows:
                try:
                    with self._surveyed(row, FIT_TILES_PER_DOMAIN // len(rows)) as slide:
                        images += [tile.views[0] for tile in slide.tiles(plain)]
                except Unreadable as reason:
                    self._record_problem(row, reason)
            self._samples[domain] = images if self._problems.keys().isdisjoint(rows) else []
        return self._samples[domain]

    def _surveyed(self, row: int, most: int | None = None) -> AbstractContextManager[SurveyedSlide]:
        return surveyed(self._files[row], self.info, self.workers, self._skips_damage, most)

    def _record_problem(self, row: int, reason: Unreadable) -> None:
        self._problems[row] = str(reason)
        if isinstance(reason, DamagedRegion):
            self._problems[row] += "; `add --skip-unreadable` leaves out such tiles"

    @property
    def _source(self) -> str:
        return self.info.name.removesuffix(SMALL_SUFFIX)

    @cached_property
    def _skips_damage(self) -> bool:
        return read_source(self.workspace, self._source).allowed.skip_unreadable

    @cached_property
    def _files(self) -> list[SlideFile]:
        try:
            return slide_files(self.workspace, self.store.slides)
        except UserError as error:
            raise UserError(
                f"The bags of {self.info.name} with {self.name} are not here. `dvc pull "
                f"data/features` fetches them, if they were pushed; making them needs the slides.\n"
                f"{error}"
            ) from None

    @cached_property
    def _normalizer(self) -> Normalizer | None:
        return self.resolved.normalization.build() if self.resolved.normalization else None

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder.build(
            self.resolved.backbone,
            self.info.size,
            self.device,
            self.train.precision,
            compile=self.train.compile is True,
        )

    @cached_property
    def _untrained(self) -> bool:
        built = self._embedder.backbone
        return has_random_weights(self.name, self.resolved.backbone, built, self.info.size)
