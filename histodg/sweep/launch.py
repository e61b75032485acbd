"""`histodg sweep` from beginning to end."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

from histodg._util.git import git
from histodg._util.progress import counted, say
from histodg._util.wording import listing
from histodg.analysis.results import Results
from histodg.analysis.screening import Rung, rungs, survivors
from histodg.errors import UserError
from histodg.planning.applicability import resolve_methods
from histodg.runs.collection import Gathered
from histodg.runs.finder import RunFinder
from histodg.runs.restoring import restore_outputs
from histodg.runs.spec import RunSpec
from histodg.runs.store import Needs
from histodg.sweep.executor import (
    announce,
    derive_variants,
    embed_first,
    execute,
    take_finished,
    warn_of_retraining,
)
from histodg.sweep.experiments import (
    check_request,
    experiments_of,
    experiments_with,
    not_applicable,
)
from histodg.sweep.leases import Devices, devices_for
from histodg.sweep.ledger import Backlog, Ledger
from histodg.sweep.options import Slurm
from histodg.sweep.plan import Sweep, read_sweeps, saved_plans
from histodg.sweep.queue import Queue, require_queue
from histodg.sweep.recording import Recorder, take_snapshot
from histodg.sweep.request import SweepRequest
from histodg.sweep.slurm import SlurmLauncher
from histodg.sweep.status import Status, experiment_statuses, failure_lines, totals
from histodg.sweep.work_list import Experiment, WorkList
from histodg.workspace import ORIGINAL, Workspace
from histodg.workspace.dvc import build_shards
from histodg.workspace.requirements import write_requirements


def screened_sweeps(workspace: Workspace, whole: Sweep) -> Iterator[Sweep]:
    """Yields the rounds, each of which must be finished before the next is asked for.

    A method that is dropped keeps the experiment of its last round.
    """
    design = whole.settings.sweep
    ladder = rungs(design.draws, design.trials)
    alive, dropped = whole.experiments, list[Experiment]()
    for number, rung in enumerate(ladder, 1):
        say(
            f"Screening, round {number} of {len(ladder)}: {counted(len(alive), 'experiment')} with "
            f"{counted(rung.draws, 'draw')} and {counted(rung.trials, 'trial')}."
        )
        alive = [_at(rung, experiment, whole, workspace) for experiment in alive]
        out = {d: [c.method for c in dropped if c.dataset == d] for d in _datasets(dropped)}
        yield whole.model_copy(
            update={"experiments": alive + dropped, "screened_out": out, "screening": whole.name}
        )
        if number < len(ladder):
            kept = [c for d in _datasets(alive) for c in _survivors(alive, d, whole, workspace)]
            if losers := [experiment for experiment in alive if experiment not in kept]:
                say(f"Screened out: {listing([experiment.title for experiment in losers], 40)}.")
            alive, dropped = kept, losers + dropped


def _datasets(experiments: list[Experiment]) -> list[str]:
    return list(dict.fromkeys(experiment.dataset for experiment in experiments))


def _at(rung: Rung, experiment: Experiment, whole: Sweep, workspace: Workspace) -> Experiment:
    changes = {"sweep.draws": rung.draws, "sweep.trials": rung.trials}
    settings = whole.settings_of(experiment.model_copy(update={"changes": changes}))
    (narrowed,) = experiments_with(workspace, settings, changes)
    return narrowed


def _survivors(
    experiments: list[Experiment], dataset: str, whole: Sweep, workspace: Workspace
) -> list[Experiment]:
    """Ranks by this round's runs alone, so that a resumed sweep decides as the first did."""
    experiments, finder = (
        [experiment for experiment in experiments if experiment.dataset == dataset],
        RunFinder(workspace),
    )
    records = finder.records(key for experiment in experiments for key in experiment.runs.values())
    settings = whole.settings_of(experiments[0])
    report, has_test = settings.report, bool(settings.domains.test)
    if has_test:  # test domains must not choose among the methods that they will judge
        report = report.model_copy(update={"selection": "training-domain"})
    results = Results(Gathered(records, [], finder.predictions), report)
    score = results.validation if has_test else results.scores
    scores = {
        c.method: score(dataset, c.method, None, results.main_metric).mean for c in experiments
    }
    if all(value is None for value in scores.values()):
        raise UserError(
            f"No method has a score on {dataset}, so none can be screened out. `histodg report` "
            "says why. Choose another report.metric, or leave out --screen."
        )
    merit = results.scale(dataset).merit
    kept = survivors({name: None if s is None else merit(s) for name, s in scores.items()})
    return [experiment for experiment in experiments if experiment.method in kept]


class Launcher(Protocol):
    """Has a sweep's missing runs trained: here, in DVC's queue or on Slurm."""

    def launch(self, sweep: Sweep, backlog: Backlog) -> bool:
        """Starts the work, and returns whether it has also ended."""


@dataclass(frozen=True)
class Local:
    """Runs a sweep in worker processes on this machine."""

    devices: Devices

    def launch(self, sweep: Sweep, backlog: Backlog) -> bool:
        for experiment in sweep.experiments:
            Ledger(backlog.workspace, experiment).reset()
        recorder = Recorder(sweep, backlog)
        recorder.record_all_finished()
        execute(backlog, embed_first(backlog, self.devices), recorder.record_if_finished)
        recorder.record_all_finished()
        return True


def run_sweep(
    workspace: Workspace,
    request: SweepRequest,
    workers: int | None = None,
    screen: bool = False,
    queue: bool = False,
    slurm: Slurm | None = None,
) -> Status:
    launcher: Launcher
    if workers is not None and workers < 1:
        raise UserError(f"workers must be at least 1, not {workers}.")
    if screen and request.choices:
        raise UserError("--screen compares methods under one setting. Give each -S one value.")
    if slurm and queue:
        raise UserError("Give --queue or --slurm, not both.")
    if queue:
        require_queue(workspace)
    if slurm:
        # Each round of a screening needs the scores of the one before.
        launcher = SlurmLauncher(slurm, workers, slurm.wait or screen)
    else:
        launcher = (Queue if queue else Local)(_devices(workspace, request, workers))
    whole = plan_sweep(workspace, request)
    _restore_experiments(workspace)
    for needs, specs in _runs_by_needs(whole.work_list(workspace)).items():
        warn_of_retraining(workspace, (spec.key for spec in specs), needs)
    for sweep in screened_sweeps(workspace, whole) if screen else [whole]:
        sweep.save(workspace)
        backlog = Backlog(sweep.work_list(workspace))
        for needs, specs in _runs_by_needs(backlog.work_list).items():
            take_finished(workspace, specs, needs)
        runs = sum(len(experiment.runs) for experiment in sweep.experiments)
        announce(backlog, f"{counted(len(sweep.experiments), 'experiment')}, {runs} runs")
        derive_variants(backlog)
        ended = launcher.launch(sweep, backlog)
        experiments = experiment_statuses(RunFinder(workspace), sweep.needs())
        if ended and (failed := sum(bool(c.failures) or not c.recorded for c in experiments)):
            say("\n".join([*failure_lines(experiments), totals(experiments)]))
            raise UserError(
                f"{failed} of {len(experiments)} experiments failed. "
                "The same command tries again what is missing."
            )
    hint = "`histodg report` prints the table." if ended else "`histodg status` follows the jobs."
    return Status("The sweep", experiments, hint=hint)


def _devices(workspace: Workspace, request: SweepRequest, workers: int | None) -> Devices:
    every = [request.on(d, changes) for d in request.datasets for changes in request.combinations]
    trains = [method.train for settings in every for method in resolve_methods(settings, workspace)]
    return devices_for(trains, workers)


def plan_sweep(workspace: Workspace, request: SweepRequest) -> Sweep:
    check_request(workspace, request)
    write_requirements(workspace)
    variants = ORIGINAL, *request.settings.shards.variants
    build_shards(workspace, [(d, v) for d in request.datasets for v in variants], stream=True)
    return Sweep(
        params=request.params,
        kinds=request.settings.resolution.kinds,
        baseline=git(workspace.root, "rev-parse", "HEAD"),
        snapshot=take_snapshot(workspace),
        experiments=experiments_of(workspace, request),
        reasons=not_applicable(workspace, request),
    )


def _runs_by_needs(work_list: WorkList) -> dict[Needs, list[RunSpec]]:
    runs: dict[Needs, list[RunSpec]] = {}
    for job in work_list.jobs:
        runs.setdefault(Needs.of(job.settings), []).extend(job.experiment.specs)
    return runs


def _restore_experiments(workspace: Workspace) -> None:
    # Earlier releases noted an experiment's features only in their sweep's plan.
    planned = (
        experiment.features
        for s in read_sweeps(saved_plans(workspace))
        for experiment in s.experiments
    )
    if restored := restore_outputs(workspace, planned):
        say(f"DVC's cache has the files of {counted(restored, 'experiment')} again.")
