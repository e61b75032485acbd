"""The time and disk that a sweep still needs, from a few timed steps of each experiment."""

import io
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from itertools import count, product
from statistics import median

import torch

from histodg._util.progress import duration, progress
from histodg.algorithms.distributed import join_world
from histodg.render.formats import text_table
from histodg.render.table import Table, TableEntry, words
from histodg.runs.finder import RunFinder
from histodg.runs.spec import RunSpec
from histodg.runs.store import Needs
from histodg.shards.current import why_stale
from histodg.sweep.experiments import experiments_with
from histodg.sweep.leases import Devices
from histodg.sweep.request import SweepRequest
from histodg.training.evaluation import GROUP_SIZE
from histodg.training.fold_samples import FoldSamples
from histodg.training.probe import ProbeTrainer
from histodg.training.runner import Runner
from histodg.workspace import Workspace

TIMED_STEPS, TIMED_BAGS = 3, 8
# Rounded up from stored runs.
RECORD_BYTES, SCORE_BYTES, PREDICTION_BYTES = 6_000, 200, 16


@dataclass(frozen=True)
class Estimate:
    """The time and disk that some runs still need."""

    seconds: float
    results: int
    """The bytes that finished runs keep."""
    checkpoint: int
    """The bytes that a run needs only while it trains."""


def describe_cost(workspace: Workspace, request: SweepRequest, workers: int | None) -> str:
    finder, costs = RunFinder(workspace), {}
    packed = [dataset for dataset in request.datasets if not why_stale(workspace, dataset)]
    with join_world() as world:
        for dataset, changes in product(packed, request.combinations):
            settings = request.on(dataset, changes)
            runner = Runner(settings, workspace, world)
            experiments = experiments_with(workspace, settings, changes)
            specs = {spec.key: spec for experiment in experiments for spec in experiment.specs}
            for record in filter(Needs.of(settings).can_select, finder.records(specs)):
                del specs[record.spec.key]
            with progress(f"Timing {dataset}", len(experiments)) as advance:
                for experiment in experiments:
                    if todo := [specs[key] for key in experiment.runs.values() if key in specs]:
                        costs[dataset, experiment.label] = cost_of(runner, todo)
                    advance(1)
    lines = []
    if costs:
        rows = [
            [
                *map(words, place),
                TableEntry(duration(cost.seconds)),
                TableEntry(_size(cost.results)),
            ]
            for place, cost in costs.items()
        ]
        title = f"What is left, timed in one process on {world.device.type}"
        seconds = sum(cost.seconds for cost in costs.values())
        workers = workers or Devices(request.settings.train).most_workers
        processes = workers * request.settings.train.processes
        # A checkpoint is written beside the one that it replaces.
        passing = 2 * workers * max(cost.checkpoint for cost in costs.values())
        lines += [
            text_table(Table("estimate", title, ["dataset", "algorithm", "time", "disk"], rows)),
            f"About {duration(seconds)} in one process, and at best "
            f"{duration(seconds / processes)} in {processes}. "
            f"Disk: about {_size(sum(cost.results for cost in costs.values()))} of results, "
            f"and {_size(passing)} of checkpoints while it runs.",
        ]
    if unpacked := [dataset for dataset in request.datasets if dataset not in packed]:
        lines.append(f"No estimate without current shards: {', '.join(unpacked)}.")
    return "\n".join(lines)


def cost_of(runner: Runner, specs: list[RunSpec]) -> Estimate:
    """Time one run, and scale the others by the patches that they train on and score."""
    trainer, index = runner.prepare(specs[0])
    if isinstance(trainer, ProbeTrainer):
        return _cost_of_probes(trainer, specs)
    data, numbers = trainer.data, count()
    with closing(data):
        batch = data.batch(0)
        # With loader processes, loading hides behind the step.
        step = _seconds(
            lambda: trainer.step(*(batch if data.workers else data.batch(next(numbers))))
        )
        if specs[0].data.kind == "patches":
            group = torch.cat([batch[0].flatten(0, 1)] * GROUP_SIZE)[:GROUP_SIZE]
            score = _seconds(lambda: trainer.evaluator.predict(group)) / len(group)
        else:  # whole bags are scored, and their pooling is nearly all of it
            bags = data.training_parts[0][:TIMED_BAGS]
            score = _seconds(lambda: list(data.unaugmented([bags]))) / len(bags)
    weights = _bytes(trainer.learner.model.state_dict())
    checkpoint = _bytes(trainer.learner.state_dict()) + len(data.target.measures) * weights
    seconds, results = 0.0, 0
    for spec in specs:
        checkpoints = -(-spec.protocol.steps // spec.protocol.eval_every)
        scored = checkpoints
        if not spec.score_every_checkpoint:
            scored = min(checkpoints, len(data.target.measures) + 1)
        samples = FoldSamples.of(spec, index.patches)
        validation = sum(len(samples.validation(domain)) for domain in spec.fold.validation)
        held_out = scored * sum(len(samples.rows[domain]) for domain in spec.held_out)
        seconds += spec.protocol.steps * step * _batch(spec) / _batch(specs[0])
        seconds += score * (checkpoints * validation + held_out)
        scores = checkpoints * spec.fold.slices + 3 * scored * len(spec.held_out)
        predictions = 0 if spec.serves_selection_only else held_out
        # Once in the run store, and once in the experiment.
        results += 2 * (RECORD_BYTES + SCORE_BYTES * scores + PREDICTION_BYTES * predictions)
        results += weights if runner.settings.train.keep_weights else 0
    return Estimate(seconds, results, checkpoint)


def _cost_of_probes(trainer: ProbeTrainer, specs: list[RunSpec]) -> Estimate:
    """Times one fit. A run has two, and scoring is quick beside them."""
    with closing(data := trainer.data):
        started = time.perf_counter()
        trainer.fit([data.rows[domain] for domain in data.fold.training])
        seconds = 2 * (time.perf_counter() - started)
    held_out = sum(len(data.rows[domain]) for domain in data.fold.held_out)
    results = 2 * (RECORD_BYTES + PREDICTION_BYTES * held_out)
    return Estimate(len(specs) * seconds, len(specs) * results, 0)


def _batch(spec: RunSpec) -> int:
    return int(spec.hparams["batch_size"]) * spec.fold.slices


def _seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(1 + TIMED_STEPS):
        started = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return median(times[1:])


def _bytes(state: object) -> int:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.tell()


def _size(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
