"""Decides whether a candidate fits into the minutes that are left."""

import time
from dataclasses import dataclass, field

from histodg.algorithms.distributed import join_world
from histodg.auto.portfolio import Candidate
from histodg.config import Settings
from histodg.embedding.store import are_features_intact
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_features, plan_runs
from histodg.runs.features import EmbeddingStats
from histodg.runs.finder import RunFinder
from histodg.runs.spec import RunSpec
from histodg.sweep.estimate import cost_of
from histodg.training.runner import Runner
from histodg.workspace import Workspace

SWEEP_SECONDS, FINISHING_SECONDS = 20, 60
"""Starting a sweep's workers, and the last stages with the report, take about this long."""


@dataclass
class Budget:
    """Keeps the time of one command. Work that an earlier command finished costs nothing."""

    workspace: Workspace
    minutes: float
    started: float
    _reserved: float = field(default=FINISHING_SECONDS, init=False)

    def book(self, candidate: Candidate, settings: Settings) -> float:
        """Books the candidate's time and returns 0, or else returns the seconds that it lacks."""
        specs = plan_runs(settings.changed({"algorithms": list(candidate.methods)}), self.workspace)
        finished = {
            record.spec.key for record in RunFinder(self.workspace).records(s.key for s in specs)
        }
        if not (missing := [spec for spec in specs if spec.key not in finished]):
            return 0
        needed = float(SWEEP_SECONDS)
        if not are_features_intact(
            self.workspace, plan_features(missing, settings, self.workspace)
        ):
            needed += candidate.embedding * self._embedding_seconds(settings)
            each_run = 0.0  # Timing a run would embed, and runs are quick beside that.
        else:
            each_run = self._run_seconds(missing, settings) if needed < self._left else 0
        # The model's members train once more, on all samples.
        final = each_run * settings.sweep.trials
        needed += each_run * len(missing) + final
        if needed <= self._left:
            self._reserved += final
        return max(needed - self._left, 0)

    @property
    def _left(self) -> float:
        return 60 * self.minutes - (time.monotonic() - self.started) - self._reserved

    def _embedding_seconds(self, settings: Settings) -> float:
        """Returns what the study's own backbone took, or infinity if another machine ran it."""
        plain = settings.changed({"algorithms": ["Probe"]})
        resolved = ResolvedMethod.of("Probe", plain, self.workspace)
        parts = resolved.feature_parts(plan_runs(plain, self.workspace)[0])
        stats = EmbeddingStats.total([EmbeddingStats.of(self.workspace, part) for part in parts])
        return stats.seconds if stats else float("inf")

    def _run_seconds(self, specs: list[RunSpec], settings: Settings) -> float:
        with join_world() as world:
            return cost_of(Runner(settings, self.workspace, world), specs).seconds / len(specs)
