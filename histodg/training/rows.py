"""Which rows of a dataset a run trains on, validates on and holds out, and in what order."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from histodg._util.files import seed_from
from histodg.algorithms.distributed import World
from histodg.errors import UserError
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.record import RunSpec
from histodg.shards.index import Index
from histodg.shards.splits import Split as Split
from histodg.shards.splits import split_bags as split_bags
from histodg.shards.splits import split_domain as split_domain
from histodg.training.machine_use import MachineUse
from histodg.training.order import DomainOrder, Rows


@dataclass(frozen=True)
class FoldSamples:
    """The rows of the index that one fold uses. A sample's domain is its column in the index."""

    rows: dict[str, Rows]
    """All rows of each domain that the fold uses."""
    aside: NDArray[np.bool_]
    """For each row of the index, whether it is in its domain's validation part.

    A held-out domain has such a part too, which only oracle selection looks at.
    """
    warnings: list[str]

    @classmethod
    def of(cls, spec: RunSpec, samples: pd.DataFrame) -> "FoldSamples":
        fold, by_domain = spec.fold, samples.groupby("domain").indices
        rows: dict[str, Rows] = {d: by_domain[d] for d in spec.data.domains if fold.uses(d)}
        aside, warnings = np.zeros(len(samples), bool), []
        stratifying = samples[[*spec.data.target.columns, "group"]]
        for domain, own in rows.items():
            if domain in fold.validation_only:
                aside[own] = True
                continue
            split = split_of(spec, domain, stratifying.iloc[own])
            aside[own] = split.aside
            if split.warning and domain in fold.training:
                warnings.append(split.warning)
        return cls(rows, aside, warnings)

    def training(self, domain: str) -> Rows:
        return self.rows[domain][~self.aside[self.rows[domain]]]

    def validation(self, domain: str) -> Rows:
        return self.rows[domain][self.aside[self.rows[domain]]]


def split_of(spec: RunSpec, domain: str, samples: pd.DataFrame) -> Split:
    """Splits the domain whose rows of the index are `samples`."""
    target, fraction = spec.data.target, spec.protocol.validation_fraction
    strata, groups = target.strata(target.truth(samples)), samples["group"].to_numpy(str)
    if spec.data.kind != "patches":
        return split_bags(domain, strata, groups, fraction, spec.trial)
    try:
        return split_domain(domain, strata, groups, spec.protocol.split_by, fraction, spec.trial)
    except UserError:
        if domain not in spec.fold.roles.test:
            raise
    # Nothing can leak within a domain that is only scored, so a single patient will do.
    return split_domain(domain, strata, groups, "patch", fraction, spec.trial)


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
