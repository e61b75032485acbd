"""Which rows of a dataset a run trains on, validates on and holds out, and in what order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from histodg._util.files import seed_from
from histodg.algorithms.distributed import World
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.record import RunSpec
from histodg.shards.index import Index
from histodg.training.machine_use import MachineUse
from histodg.training.order import DomainOrder, Rows
from histodg.training.splits import FoldSamples

Batch = tuple[Tensor, ...]
"""Inputs (domain, this rank's positions, ...) and labels (domain, all positions). If the device
augments, each input's draws follow."""


@dataclass(frozen=True)
class Encoder:
    """What a rule trains between a sample and its head."""

    network: nn.Module
    features: int
    precision: torch.dtype = torch.float32
    prepare: Callable[[Tensor], Tensor] = lambda samples: samples
    """It turns samples as they are loaded, on the device, into the network's input."""


def run_seed(spec: RunSpec) -> int:
    """Returns one seed for every method, so that methods are compared on the same batches."""
    return seed_from("run", spec.draw, spec.trial)


class RunRows(ABC):
    """A subclass says what a sample is: how rows are loaded, and which network takes them."""

    workers = 0
    """The processes that load batches beside this one."""
    scored_at_once = 0
    """How many samples are best scored in one pass, where that is more than one group."""

    def __init__(self, spec: RunSpec, index: Index, world: World) -> None:
        self.spec, self.world, self.seed = spec, world, run_seed(spec)
        self.fold, self.target = spec.fold, spec.data.target
        self.samples = FoldSamples.of(spec, index.patches)
        self.rows, self.aside = self.samples.rows, self.samples.aside
        self.warnings = list(self.samples.warnings)
        self.labels = self.target.truth(index.patches)
        self.groups = index.patches["group"]
        strata, shards = self.target.strata(self.labels), index.patches["shard"].to_numpy()
        self.orders = []
        for domain in self.fold.training:
            rows = self.training_rows(domain)
            order = DomainOrder(
                rows,
                strata[rows],
                shards[rows],
                batch_size=int(spec.hparams["batch_size"]),
                seed=seed_from(self.seed, domain),
                balance=spec.protocol.balance_classes,
            )
            self.orders.append(order)

    def training_rows(self, domain: str) -> Rows:
        return self.samples.training(domain)

    def validation_rows(self, domain: str) -> Rows:
        return self.samples.validation(domain)

    def batch_rows(self, step: int) -> Rows:
        return np.stack([order.batch(step) for order in self.orders])

    @abstractmethod
    def encoder(self, resolved: ResolvedMethod, machine_use: MachineUse) -> Encoder:
        """Builds a new encoder, initialized from torch's global generator."""

    def augmented(self, samples: Tensor, *draws: Tensor) -> Tensor:
        """Applies whatever augmentation loading has left to the device."""
        return samples

    @abstractmethod
    def batch(self, step: int) -> Batch: ...

    @abstractmethod
    def batches(self, steps: range) -> Iterator[Batch]: ...

    @abstractmethod
    def unaugmented(self, groups: Sequence[Rows]) -> Iterator[Tensor]:
        """Yields the inputs of each group of rows, which lie in one domain."""

    def close(self) -> None:  # noqa: B027
        """Let go of what was opened for this run."""
