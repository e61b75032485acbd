"""Passing the tiles of whole slides through a frozen backbone, once for all runs and workers."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property
from itertools import chain, islice
from tempfile import TemporaryFile

import numpy as np
import torch
from filelock import FileLock, Timeout

from histodg._util.files import digest, seed_from
from histodg._util.images import Image
from histodg._util.progress import Tell, counted, duration, progress
from histodg.algorithms.distributed import CPU
from histodg.algorithms.randomness import seeded
from histodg.dataset import SMALL_SUFFIX, Bag
from histodg.errors import UserError
from histodg.models import BACKBONES
from histodg.planning.specs import ResolvedMethod
from histodg.runs.features import FeaturePart, Making, store_of
from histodg.shards.bags import as_stored
from histodg.shards.slides import SlideFile, slide_files
from histodg.sources.entry import bullets
from histodg.sources.images import Unreadable
from histodg.sources.reading import read_source
from histodg.sources.slides.slide import DamagedRegion
from histodg.stain import Normalizer
from histodg.training.evaluation import GROUP_SIZE
from histodg.training.frozen.encoder import FrozenEncoder
from histodg.training.machine_use import MachineUse
from histodg.training.patches.rows import FIT_PATCHES_PER_DOMAIN
from histodg.training.slides.store import SlideStore
from histodg.training.slides.views import SurveyedSlide, TileAugmentation, TileViews, surveyed

FIT_SLIDES_PER_DOMAIN = 16


def untrained_warning(backbone: str) -> str:
    return (
        f"The backbone {backbone} has random weights, and is not trained on slides, so its "
        "features say little. Set train.backbone to a pretrained encoder."
    )


class SlideEmbedder:
    """Of one method, on one dataset."""

    def __init__(
        self,
        resolved: ResolvedMethod,
        backbone: str,
        store: SlideStore,
        device: torch.device,
        machine_use: MachineUse,
    ) -> None:
        self.resolved, self.name, self.store = resolved, backbone, store
        self.device, self.machine_use = device, machine_use
        self.info, self.workspace = store.slides.description.info, store.workspace
        self._domains = store.slides.patches["domain"]
        self._problems: dict[int, str] = {}
        self._fitted: dict[tuple[str, ...], TileAugmentation | None] = {}
        self._samples: dict[str, list[Image]] = {}

    def embed(self, parts: Sequence[FeaturePart], tell: Tell) -> None:
        """The slides that nobody has claimed, and then the others. Indexes what is complete."""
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
        """Why a part is not complete."""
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
        """The number of tiles that were embedded."""
        parts = [part for part in self._missing(parts, row) if not self.store.relabel(part, row)]
        parts = [part for part in parts if self._augmentation(part)]
        if not parts:
            return 0
        try:
            with self._surveyed(row) as slide:
                return self._embed(parts, row, slide, tell)
        except Unreadable as reason:
            self._note(row, reason)
            tell(f"warning: Cannot embed {self._files[row].path}: {self._problems[row]}.")
            return 0

    def _embed(self, parts: list[FeaturePart], row: int, slide: SurveyedSlide, tell: Tell) -> int:
        encoder, file, precision = self._encoder, self._files[row], self.machine_use.precision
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
                while group := list(islice(tiles, GROUP_SIZE)):
                    corners += [tile.corner for tile in group]
                    for view, spool in enumerate(spools):
                        pixels = torch.from_numpy(np.stack([tile.views[view] for tile in group]))
                        spool.write(as_stored(encoder(pixels).cpu().numpy()).data)
            making = Making(
                seconds=(time.perf_counter() - started) / len(parts),
                precision=str(precision).removeprefix("torch."),
            )
            grid, damaged = slide.grid, slide.reader.damaged
            size = grid.slide.size or grid.slide.bounds[2:]
            for part, spool in zip(parts, spools, strict=True):
                spool.seek(0)
                stored = np.fromfile(spool, np.float16).reshape(len(corners), -1)
                bag = Bag(stored, np.array(corners, np.float32), grid.side, "px", size)
                self.store.write(part, row, bag, making, untrained=self._untrained, damaged=damaged)
        return len(corners)

    def _augmentation(self, part: FeaturePart) -> TileAugmentation | None:
        """None while a slide that its augmenter learns from is broken."""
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
        """What an augmenter is fitted to, or nothing if one of its slides is broken."""
        if domain not in self._samples:
            # The index is in the order of hashes, so its first rows are a random sample.
            rows = np.flatnonzero(self._domains == domain)[:FIT_SLIDES_PER_DOMAIN].tolist()
            images, plain = [], TileViews(self._normalizer)
            for row in rows:
                try:
                    with self._surveyed(row, FIT_PATCHES_PER_DOMAIN // len(rows)) as slide:
                        images += [tile.views[0] for tile in slide.tiles(plain)]
                except Unreadable as reason:
                    self._note(row, reason)
            self._samples[domain] = images if self._problems.keys().isdisjoint(rows) else []
        return self._samples[domain]

    def _surveyed(self, row: int, most: int | None = None) -> AbstractContextManager[SurveyedSlide]:
        workers = max(1, self.machine_use.loader_workers)
        return surveyed(self._files[row], self.info, workers, self._skips_damage, most)

    def _note(self, row: int, reason: Unreadable) -> None:
        remedy = "; `add --skip-unreadable` leaves out such tiles"
        self._problems[row] = f"{reason}{remedy * isinstance(reason, DamagedRegion)}"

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
    def _encoder(self) -> FrozenEncoder:
        return FrozenEncoder(self.resolved, self.device, self.machine_use, self.info.size)

    @cached_property
    @torch.no_grad()
    def _untrained(self) -> bool:
        """Only a registered backbone can be. Its features then depend on the seed."""
        if self.name not in BACKBONES:
            return False
        with seeded(1, CPU):
            other = self.resolved.backbone.build().to(self.device)
            pixels = torch.randint(256, (1, self.info.size, self.info.size, 3)).to(self.device)
        ours, theirs = (net(net.prepare(pixels)) for net in (self._encoder.backbone, other))
        return bool((ours - theirs).norm() > 0.01 * ours.norm())
