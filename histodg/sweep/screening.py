"""Successive halving: a series of sweeps, each of which gives the better methods more runs."""

from collections.abc import Iterator

from histodg._util.progress import counted, say
from histodg._util.wording import listing
from histodg.analysis.results import Results
from histodg.analysis.screening import Rung, rungs, survivors
from histodg.errors import UserError
from histodg.runs.collection import Gathered
from histodg.runs.finder import RunFinder
from histodg.sweep.experiments import experiments_with
from histodg.sweep.plan import Sweep
from histodg.sweep.work_list import Experiment
from histodg.workspace import Workspace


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
    kept = survivors(scores)
    return [experiment for experiment in experiments if experiment.method in kept]
