"""The sentence "X scores above ERM", for a method that collapses in a fifth of its trials.

When it trains, that method is 5 points above three others, which score 80%. When it collapses, it
scores as chance does, so on average it is 2 points below them.
"""

import numpy as np

from benchmarks.claims.inputs import panel_of
from histodg.analysis.comparison import count_collapses
from histodg.analysis.trial_noise import erratic
from histodg.analysis.verdict import choose

METHODS, DOMAINS, PATIENTS = 4, 4, 25
USUAL, LEAD, CHANCE, RATE = 0.8, 0.05, 0.5, 0.2


def _outcome(trials: int, random: np.random.Generator) -> tuple[bool, ...]:
    failed = random.random(trials) < RATE
    levels = np.full((METHODS, trials), USUAL)
    levels[1] = np.where(failed, CHANCE, USUAL + LEAD)
    accuracies = levels[..., None, None] + random.triangular(-0.15, 0, 0.15, (DOMAINS, PATIENTS))
    accuracies += random.normal(0, 0.04, (METHODS, 1, DOMAINS, PATIENTS))
    accuracies += 0.01 * random.standard_t(5, (METHODS, trials, DOMAINS, 1))
    panel, rows = panel_of(accuracies), np.arange(METHODS)

    counts = [count_collapses(scores, np.full(DOMAINS, CHANCE)) for scores in panel.scores]
    gains = panel.differences(rows[1:], np.zeros_like(rows[1:]), METHODS - 1)
    winners = [str(row) for row, gain in enumerate(gains, 1) if gain.sign > 0]
    flagged = erratic(panel.scores, panel.trials)
    unsteady = [str(row) for row in rows if flagged[row] or counts[row].count]
    shortlist = rows[panel.could_be_best(rows, METHODS - 1)]
    choice = choose(
        {str(row): panel.scores[row].mean() for row in shortlist}, "0", winners, unsteady
    )

    low, high = gains[0].on_these_domains or (0, 0)
    claimed = LEAD if counts[1].count == 0 else LEAD - RATE * (USUAL + LEAD - CHANCE)
    untrue = not low <= claimed <= high or counts[1].highest_rate < RATE
    miscounted = [found.count for found in counts] != [0, failed.sum(), 0, 0]
    return (
        "1" in winners and untrue,
        miscounted,
        choice == "1" and bool(failed.any()),
        choice == "1",
    )


def rates(studies: int, random: np.random.Generator) -> dict[str, float]:
    names = (
        "it wins, with a wrong interval or too low a rate",
        "collapses are miscounted",
        "it is chosen although it collapsed",
        "it is chosen",
    )
    found: dict[str, float] = {}
    for trials in (3, 10):
        shares = np.mean([_outcome(trials, random) for _ in range(studies)], 0)
        found |= {f"{trials} trials: {name}": v for name, v in zip(names, shares, strict=True)}
    return found
