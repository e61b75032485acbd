"""Supplies a run's pixels, as augmented training batches and as unaugmented groups to score."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from histodg._util.images import Image
from histodg._util.progress import say
from histodg.algorithms import ALGORITHMS
from histodg.algorithms.distributed import World
from histodg.algorithms.precision import features_in
from histodg.embedding.embedder import batch_size_on, choose_precision, disagreement
from histodg.models import Backbone, trainable_backbone
from histodg.models.inference import CHECKED_IMAGES, agree
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.spec import Protocol, RunSpec
from histodg.shards.index import Index
from histodg.shards.reader import Reader
from histodg.stain import Augmenter, ScannerAug
from histodg.training.augmentation.host_and_device import (
    Augmentation,
    DeviceAugmentation,
    RandomParams,
)
from histodg.training.augmentation.protocol import Draws
from histodg.training.machine_use import MachineUse
from histodg.training.order import WINDOW_SHARDS, Rows
from histodg.training.patches.cache import PatchCache
from histodg.training.patches.feed import PatchBatch, PatchFeed, PixelsAndDraws
from histodg.training.rows import Batch, Encoder, RunRows

FIT_PATCHES_PER_DOMAIN = 256
SCORED_PER_TRAINED = 4
"""A pass without gradients holds this many samples in less memory than one takes in a step."""


@dataclass(frozen=True, eq=False)
class _StepWork:
    """Augments one rank's part of each training batch.

    It is a class and not a closure, because a loader process may unpickle it.
    """

    augmentation: Augmentation
    protocol: Protocol
    seeds: list[int]
    """There is one seed for each training domain."""
    batch_size: int
    mine: range

    def __call__(self, step: int, rows: Rows, images: list[Image] | None) -> PixelsAndDraws:
        augmentation, protocol = self.augmentation, self.protocol
        samples = [(seed, step, position, 1) for seed in self.seeds for position in self.mine]
        crops = [
            Draws.make(random, augmentation.side, protocol.smallest_crop, protocol.rotate)
            for random in map(np.random.default_rng, samples)
        ]
        # Stains have generators of their own, so that the crop and the jitter are ERM's.
        stain_generators = []
        if augmentation.augmenter:
            for sample in samples:
                stain_seed = np.random.SeedSequence(sample, spawn_key=(0,))
                stain_generators.append(np.random.default_rng(stain_seed))
        scans = None
        if scanner := augmentation.scanner:
            sources = (np.random.default_rng([seed, step, 3]) for seed in self.seeds)
            scans = np.concatenate([scanner.draw(s, self.batch_size)[self.mine] for s in sources])
        return augmentation(images, RandomParams(rows, stain_generators, scans, crops))


class PatchRows(RunRows):
    """Reads the samples of a run that trains its backbone on patches."""

    def __init__(
        self,
        spec: RunSpec,
        index: Index,
        reader: Reader,
        augmenter: Augmenter | None,
        world: World,
        workers: int,
        augment_on_device: bool = False,
        scanner: ScannerAug | None = None,
        cache: PatchCache | None = None,
    ) -> None:
        super().__init__(spec, index, world)
        self.reader, self.workers, self.size = reader, workers, index.description.info.size
        mirror, batch_size = spec.protocol.borders == "mirror", int(spec.hparams["batch_size"])
        augmentation = Augmentation(index, augmenter, scanner, augment_on_device, mirror)
        seeds = [order.seed for order in self.orders]
        self._work = _StepWork(
            augmentation, spec.protocol, seeds, batch_size, world.share(batch_size)
        )
        self._on_device = (
            DeviceAugmentation(augmentation, world.device) if augment_on_device else None
        )
        self._feed = PatchFeed(
            index, reader, cache, workers, world.device, augmentation.all_on_device
        )
        training, often = self.training_parts, self.validation_parts
        if spec.score_every_checkpoint:
            often += [self.rows[domain] for domain in spec.held_out]
        self._feed.kept.reserve([*often, *training, *self.rows.values()])
        if augmenter:
            augmenter.fit(sample_of(self._feed, training))

    def encoder(self, resolved: ResolvedMethod, machine_use: MachineUse) -> Encoder:
        backbone = trainable_backbone(
            resolved.backbone, self.spec.hparams, machine_use.checkpoint_activations
        )
        backbone.to(self.world.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        backbone.check_size(self.size)
        self.scored_at_once = min(
            batch_size_on(self.world.device, max(self.size, backbone.input_size or 0)),
            SCORED_PER_TRAINED * self._work.batch_size * len(self.orders),
        )
        precision = self._checked_precision(backbone, machine_use)
        # Compiled code has no second derivatives.
        if machine_use.compile and not ALGORITHMS[resolved.method.rule].second_order:
            backbone.compile()
        if machine_use.compile and self._on_device is not None:
            self._on_device.compile()
        return Encoder(backbone, backbone.features, precision, backbone.prepare)

    @torch.no_grad()
    def _checked_precision(self, backbone: Backbone, machine_use: MachineUse) -> torch.dtype:
        """Returns the precision to train in, or float32 if `auto` gives other features."""
        precision = choose_precision(machine_use.precision, self.world.device, backbone)
        if precision == torch.float32 or machine_use.precision != "auto":
            return precision
        (pixels,) = self.unaugmented([self.training_parts[0][:CHECKED_IMAGES]])
        images = backbone.prepare(pixels.to(self.world.device))
        # Every rank must decide alike.
        if self.world.broadcast(agree(features_in(precision, backbone, images), backbone(images))):
            return precision
        say(disagreement(precision))
        return torch.float32

    def augmented(self, samples: Tensor, *draws: Tensor) -> Tensor:
        if self._on_device is None or not draws:
            return samples
        if self._on_device._compiled_call_impl is not None:
            for tensor in (samples, *draws):
                # So that runs with other batch sizes share its compiled code.
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        augmented: Tensor = self._on_device(samples, *draws)
        return augmented

    def batches(self, steps: range) -> Iterator[Batch]:
        windows = sum(len(order.streams) for order in self.orders)
        self._feed.read_often(self.validation_parts, windows * WINDOW_SHARDS)
        return map(self._batch, steps, self._feed.stream(self._work, steps, self._my_rows))

    def batch(self, step: int) -> Batch:
        return self._batch(step, self._feed.one(self._work, step, self._my_rows(step)))

    def unaugmented(self, groups: Sequence[Rows]) -> Iterator[Tensor]:
        return self._feed.unaugmented(groups)

    def close(self) -> None:
        self._feed.close()

    def _my_rows(self, step: int) -> Rows:
        return self.batch_rows(step)[:, self._work.mine].ravel()

    def _batch(self, step: int, patches: PatchBatch) -> Batch:
        shape = len(self.orders), len(self._work.mine)
        pixels, *draws = (part.unflatten(0, shape) for part in patches if part is not None)
        return pixels, torch.from_numpy(self.labels[self.batch_rows(step)]), *draws


def sample_of(feed: PatchFeed, domains: Sequence[Rows]) -> Iterator[Image]:
    """Yields the patches that an augmenter is fitted to.

    Shards are shuffled, so each domain's first rows are a random sample.
    """
    for pixels in feed.unaugmented([rows[:FIT_PATCHES_PER_DOMAIN] for rows in domains]):
        yield from pixels.cpu().numpy()
