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
from histodg.training.splits import split_of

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
    """From samples as they are loaded, on the device, to the network's input."""


def run_seed(spec: RunSpec) -> int:
    """The same for every method, so that methods are compared on the same batches."""
    return seed_from("run", spec.draw, spec.trial)


class RunRows(ABC):
    """A subclass says what a sample is: how rows are loaded, and which network takes them."""

    workers = 0
    """The processes that load batches beside this one."""
    scored_at_once = 0
    """How many samples are best scored in one pass, where that is more than one group."""

    def __init__(self, spec: RunSpec, index: Index, world: World) -> None:
        self.spec, self.world, self.seed = spec, world, run_seed(spec)
        patches, protocol = index.patches, spec.protocol
        self.labels = patches["label"].to_numpy(np.int64)
        every = patches.groupby("domain").indices
        self.rows: dict[str, Rows] = {domain: every[domain] for domain in spec.used_domains}
        self.groups = patches["group"]
        self.aside = np.zeros(len(patches), bool)
        self.warnings: list[str] = []
        for domain, rows in self.rows.items():
            if domain in spec.validation_only_domains:
                self.aside[rows] = True
                continue
            split = split_of(spec, domain, patches[["label", "group"]].iloc[rows])
            self.aside[rows] = split.aside
            if split.warning and domain in spec.training_domains:
                self.warnings.append(split.warning)
        shards = patches["shard"].to_numpy()
        self.orders = [
            DomainOrder(
                rows := self.training_rows(domain),
                self.labels[rows],
                shards[rows],
                int(spec.hparams["batch_size"]),
                seed_from(self.seed, domain),
                protocol.balance_classes,
            )
            for domain in spec.training_domains
        ]

    def training_rows(self, domain: str) -> Rows:
        return self.rows[domain][~self.aside[self.rows[domain]]]

    def validation_rows(self, domain: str) -> Rows:
        return self.rows[domain][self.aside[self.rows[domain]]]

    def batch_rows(self, step: int) -> Rows:
        return np.stack([order.batch(step) for order in self.orders])

    @abstractmethod
    def encoder(self, resolved: ResolvedMethod, machine_use: MachineUse) -> Encoder:
        """A new one, initialized from torch's global generator."""

    def augmented(self, samples: Tensor, *draws: Tensor) -> Tensor:
        """Whatever augmentation loading has left to the device."""
        return samples

    @abstractmethod
    def batch(self, step: int) -> Batch: ...

    @abstractmethod
    def batches(self, steps: range) -> Iterator[Batch]: ...

    @abstractmethod
    def unaugmented(self, groups: Sequence[Rows]) -> Iterator[Tensor]:
        """The inputs of each group of rows, which lie in one domain."""

    def close(self) -> None:  # noqa: B027
        """Let go of what was opened for this run."""
