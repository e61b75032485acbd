"""The bags that a run on whole slides reads: stored, pulled or streamed, and else embedded now."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from histodg._util.progress import Tell, counted, say
from histodg.config import Settings
from histodg.planning.specs import ResolvedMethod
from histodg.runs.features import BagIndex, BagShard, FeaturePart
from histodg.runs.record import RunSpec
from histodg.shards.index import Index, Location, read_index
from histodg.training.frozen.embedding import parts_of_other_runs
from histodg.training.machine_use import MachineUse
from histodg.training.slides.embedding import SlideEmbedder, untrained_warning
from histodg.training.slides.store import SlideStore, readable_index
from histodg.workspace import Workspace


@dataclass(frozen=True)
class EmbeddedBags:
    index: Index
    """As of a dataset of bags, with a row for each view of each slide."""
    rows: NDArray[np.int64]
    """By view and by row of the dataset's own index, the row of `index`, or -1 for none."""
    warnings: list[str]


class SlideBags:
    """Of one method."""

    def __init__(
        self,
        resolved: ResolvedMethod,
        settings: Settings,
        workspace: Workspace,
        device: torch.device,
        machine_use: MachineUse,
    ) -> None:
        self.resolved, self.settings, self.workspace = resolved, settings, workspace
        self.device, self.machine_use = device, machine_use
        self._backbone = resolved.method.backbone or settings.train.backbone
        self._indexes: dict[FeaturePart, BagIndex] = {}

    def open(self, spec: RunSpec, tell: Tell = say) -> EmbeddedBags:
        store = SlideStore(self.workspace, read_index(Location.of(self.workspace, spec.dataset)))
        parts = self.resolved.feature_parts(spec)
        if self._lacking(parts):
            embedder = SlideEmbedder(
                self.resolved, self._backbone, store, self.device, self.machine_use
            )
            # Making the other runs' views too saves reading each slide again.
            later = parts_of_other_runs(self.resolved, self.settings, spec)
            embedder.embed(self._lacking([*parts, *later]), tell)
            if self._lacking(parts):
                raise embedder.failure()
        domains = store.slides.patches["domain"].to_numpy()
        rows = np.full((1 + max(part.view for part in parts), len(domains)), -1)
        shards: list[BagShard] = []
        for part in parts:
            own = self._indexes[part].shards
            rows[part.view, domains == part.domain] = len(shards) + np.arange(len(own))
            shards += own
        plain = [shards[row] for row in rows[0] if row >= 0]
        return EmbeddedBags(store.as_index(shards), rows, self._warnings(plain))

    def stored(self, spec: RunSpec) -> EmbeddedBags | None:
        """As `open`, but None where that would embed."""
        return None if self._lacking(self.resolved.feature_parts(spec)) else self.open(spec)

    def _lacking(self, parts: list[FeaturePart]) -> list[FeaturePart]:
        for part in set(parts) - set(self._indexes):
            if index := readable_index(self.workspace, part.name):
                self._indexes[part] = index
        return [part for part in dict.fromkeys(parts) if part not in self._indexes]

    def _warnings(self, shards: list[BagShard]) -> list[str]:
        warnings = [untrained_warning(self._backbone)] * any(shard.untrained for shard in shards)
        if damaged := [shard for shard in shards if shard.damaged]:
            warnings.append(
                f"Left out {counted(sum(shard.damaged for shard in damaged), 'unreadable tile')} "
                f"of {counted(len(damaged), 'slide')}."
            )
        return warnings
