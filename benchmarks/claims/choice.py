"""The sentence "Train X": how far the chosen method truly lies below the best one.

Twelve methods have true accuracies that are drawn around 75%. Each also has luck with each patient,
in each run and in each trial. The methods' training times say nothing about their accuracy.
"""

import numpy as np

from benchmarks.claims.inputs import panel_of
from histodg.analysis.trial_noise import erratic
from histodg.analysis.verdict import choose

METHODS, TRIALS, DOMAINS, PATIENTS = 12, 3, 4, 20


def _outcome(spread: float, random: np.random.Generator) -> tuple[float, float, bool]:
    truth = random.normal(0.75, spread, METHODS)
    accuracies = truth[:, None, None, None] + random.normal(0, 0.1, (DOMAINS, PATIENTS))
    accuracies = accuracies + random.laplace(0, 0.05, (METHODS, 1, DOMAINS, PATIENTS))
    accuracies = accuracies + random.normal(0, 0.02, (METHODS, TRIALS, DOMAINS, 1))
    accuracies += random.normal(0, 0.005, (METHODS, TRIALS, 1, 1))
    panel, rows = panel_of(accuracies), np.arange(METHODS)

    means = panel.scores.mean((1, 2))
    shortlist = rows[panel.could_be_best(rows, METHODS - 1)]
    gains = panel.differences(rows[1:], np.zeros_like(rows[1:]), METHODS - 1)
    winners = [str(row) for row, gain in enumerate(gains, 1) if gain.sign > 0]
    unsteady = [str(row) for row in rows[erratic(panel.scores, panel.trials)]]
    chosen = int(choose({str(row): means[row] for row in shortlist}, "0", winners, unsteady) or 0)

    # For comparison, the fastest of the winners, or else of those that match the baseline.
    matching = [row for row in shortlist if means[row] >= means[0]]
    fastest = random.choice([row for row in shortlist if str(row) in winners] or matching)
    return (
        truth.max() - truth[chosen],
        truth.max() - truth[fastest],
        truth[0] - truth[chosen] > 0.01,
    )


def rates(studies: int, random: np.random.Generator) -> dict[str, float]:
    found = {}
    for spread in (0.01, 0.02):
        lost, by_clock, worse = np.mean([_outcome(spread, random) for _ in range(studies)], 0)
        where = f"methods differ by {100 * spread:g}"
        found[f"{where}: points lost against the truly best"] = lost
        found[f"{where}: the same, had time decided"] = by_clock
        found[f"{where}: the choice is over 1 point worse than ERM"] = worse
    return found
