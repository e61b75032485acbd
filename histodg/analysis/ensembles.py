"""Which checkpoints an ensemble averages, and how much one of all the trials would vary."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from histodg.analysis.selection import Pick, Selector, select
from histodg.runs.record import RunRecord
from histodg.targets import Floats


def of_draws(runs: Sequence[RunRecord], domain: str, selector: Selector) -> Pick | None:
    """Makes an ensemble of one trial's draws, each at the checkpoint that selection picks in it."""
    draws = sorted({run.spec.draw for run in runs})
    each = (select([run for run in runs if run.spec.draw == d], domain, selector) for d in draws)
    members = tuple(filter(None, each))
    return replace(members[0], members=members) if members else None


def of_trials(picks: Mapping[int, Pick]) -> dict[int, Pick]:
    """Gives each trial the ensemble of all trials, scored on that trial's part of the domain."""
    members = tuple(picks.values())
    return {trial: replace(pick, members=members) for trial, pick in picks.items()}


def as_a_trial(pick: Pick, score: Callable[[Pick], float | None]) -> float | None:
    """Gives the pseudo-value that stands for the pick's trial in an ensemble of all trials."""
    whole, members = score(pick), pick.members
    trials = list(dict.fromkeys(member.record.spec.trial for member in members))
    if whole is None or len(trials) < 2:
        return whole
    rests = (tuple(m for m in members if m.record.spec.trial != trial) for trial in trials)
    without = [
        score(replace(rest[0], part="all", members=rest, recalibration=pick.recalibration))
        for rest in rests
    ]
    if None in without:
        return None
    return float(pseudo_values(whole, np.array(without))[trials.index(pick.record.spec.trial)])


def pseudo_values(whole: float | Floats, without: Floats) -> Floats:
    """Computes the jackknife's pseudo-values from an ensemble's scores without each trial.

    There is one such ensemble, but other trials would have made another. These values have its
    score as their mean, and the error of their mean is the jackknife's for that luck. They also
    pair with other rows' trials, whose luck the ensemble shares.
    """
    return np.asarray(whole + (len(without) - 1) * (without.mean(0) - without))
