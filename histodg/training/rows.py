"""A run's samples, the order of its batches, and the interface by which they are loaded."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from histodg._util.files import seed_from
from histodg.algorithms.distributed import World
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.spec import RunSpec
from histodg.shards.index import Index
from histodg.training.fold_samples import FoldSamples
from histodg.training.machine_use import MachineUse
from histodg.training.order import (
    DomainOrder,
    Rows,
    SitesInTurns,
    pool_small_sites,
    shares_of_slices,
)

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
        self.fold, target = spec.fold, spec.data.target
        self.samples = FoldSamples.of(spec, index.patches)
        self.rows, self.aside = self.samples.rows, self.samples.aside
        self.warnings = list(self.samples.warnings)
        self.labels, self.groups = target.truth(index.patches), index.patches["group"]
        by_site = [self.training_rows(domain) for domain in self.fold.training]
        training = np.concatenate(by_site)
        self.learnt = target.learn(self.labels[training])
        self.target = target.with_statistics(self.learnt)
        self.training_parts = by_site
        """The training rows in as many parts as a batch has slices. Each is in a random order."""
        if spec.dealing:
            shuffled = np.random.default_rng(0).permutation(training)
            self.training_parts = np.array_split(shuffled, min(self.fold.slices, len(shuffled)))
        self._index = index

    @cached_property
    def orders(self) -> list[DomainOrder | SitesInTurns]:
        """The order of each slice's samples."""
        spec, samples = self.spec, self._index.patches
        by_site = [self.training_rows(domain) for domain in self.fold.training]
        strata, shards = samples["label"].to_numpy(), samples["shard"].to_numpy()
        size, balance = int(spec.hparams["batch_size"]), spec.balances_classes

        def order(rows: Rows, *name: str | int) -> DomainOrder:
            seed = seed_from(self.seed, *name)
            return DomainOrder(rows, strata[rows], shards[rows], size, seed, balance)

        if not self.spec.dealing:
            return list(map(order, by_site, self.fold.training))
        pools = pool_small_sites(by_site)
        orders: list[DomainOrder | SitesInTurns] = []
        for number, shares in enumerate(shares_of_slices([*map(len, pools)], self.fold.slices)):
            own = np.flatnonzero(shares)
            sites = [order(pools[place], number, int(place)) for place in own]
            orders.append(SitesInTurns(sites, shares[own], seed_from(self.seed, number)))
        return orders

    def training_rows(self, domain: str) -> Rows:
        return self.samples.training(domain)

    def validation_rows(self, domain: str) -> Rows:
        return self.samples.validation(domain)

    @property
    def validation_parts(self) -> list[Rows]:
        """The validation rows of each domain that has any."""
        return [rows for rows in map(self.validation_rows, self.fold.validation) if len(rows)]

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
        """Yields the inputs of each group of rows."""

    def close(self) -> None:  # noqa: B027
        """Lets go of what was opened for this run."""


class FrozenRows(RunRows):
    """Here every sample is made of stored features, so a probe can be fitted to them."""

    width: int
    """The number of features that the backbone gives."""
    view_count: int
    """The number of views of a training sample, counting the plain one."""

    @abstractmethod
    def vectors(self, rows: Rows, view: int) -> Tensor:
        """Returns each sample's features, or the mean and then the deviation of its bag's."""
