"""What it costs to train a method, from the timings of its finished runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from histodg.analysis.results import Results
from histodg.defaults import BLEND
from histodg.runs.record import RunRecord
from histodg.workspace.paths import ORIGINAL


@dataclass(frozen=True)
class TrainingCost:
    """The seconds that one run takes from nothing, without evaluation."""

    training: float
    embedding: float | None
    """The time to embed a frozen backbone's features, which runs share. None if unrecorded."""
    normalizes: bool
    """Whether its patches' stains are normalized first, which is not timed."""
    runs: int = 1
    """An ensemble has several runs, and its `training` covers them all."""

    @property
    def total(self) -> float:
        return self.training + (self.embedding or 0)


def costs(results: Results, dataset: str) -> dict[str, TrainingCost]:
    """Gives each method's cost, best method first. A method without a timed run is left out."""
    plain = {
        _embedder(run): run.embedding_seconds or 0
        for run in results.records
        if (run.spec.dataset, run.spec.method) == (dataset, "ERM")
    }
    found = {}
    for method in results.methods(dataset):
        runs = results.runs(dataset, method)
        if timed := [r for r in runs if r.status == "finished" and r.timings.training > 0]:
            # No method embeds fewer patches than ERM, so a shorter time is the machine's luck.
            least = plain.get(_embedder(timed[0]), 0)
            embedding = [r.embedding_seconds if _embeds(r) else 0.0 for r in timed]
            known = [max(seconds, least) for seconds in embedding if seconds is not None]
            # A worker's first run, or one on a busy machine, can take many times as long.
            training = median(run.timings.training for run in timed)
            normalizes = timed[0].spec.data.variant != ORIGINAL
            count = results.members(dataset) if method in results.ensembles else 1
            found[method] = TrainingCost(
                count * training, max(known, default=None), normalizes, count
            )
    if blender := results.blenders.get(dataset):
        members = [found[method] for method in blender.final.methods if method in found]
        found[BLEND] = TrainingCost(
            results.members(dataset) * sum(cost.training for cost in members),
            sum({cost.embedding or 0 for cost in members}),
            any(cost.normalizes for cost in members),
            results.members(dataset) * len(members),
        )
    return found


def _embeds(run: RunRecord) -> bool:
    return run.spec.protocol.frozen and run.spec.data.kind != "bags"


def _embedder(run: RunRecord) -> tuple[str, bool, str]:
    return run.backbone, run.spec.protocol.frozen, run.spec.protocol.precision


def seconds_a_trial(results: Results, dataset: str, methods: Sequence[str]) -> float:
    """Estimates one worker's time for another trial of these methods, with features stored."""
    singles = dict.fromkeys(results.single(dataset, method) for method in methods)
    timings = [run.timings for method in singles for run in results.runs(dataset, method)]
    return sum(t.training + t.evaluation for t in timings) / len(results.trials(dataset))
