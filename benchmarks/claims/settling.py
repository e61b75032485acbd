"""The sentence "N more trials would settle it": its odds, and how often they come true.

A large study is drawn, and the verdict sees only its first three trials and first patients. Where
the leader is not shown to beat ERM, the advised part of the large study is then analysed. The
number of methods, their true spread and each kind of noise vary from study to study.
"""

from collections import defaultdict

import numpy as np

from benchmarks.claims.inputs import panel_of
from histodg.analysis.outlook import EVEN_ODDS, MOST_TRIALS, PATIENT_FACTORS, larger_study

TRIALS, DOMAINS, PATIENTS = 3, 4, 15


def _outcome(random: np.random.Generator) -> tuple[str, float, bool] | None:
    methods, patients = random.choice([2, 5, 12]), PATIENTS * PATIENT_FACTORS[-1]
    spread, by_patient, by_run = random.uniform([0, 0.01, 0.005], [0.02, 0.12, 0.04])
    accuracies = random.normal(0.75, spread, (methods, 1, 1, 1))
    accuracies = accuracies + random.normal(0, by_patient, (methods, 1, DOMAINS, patients))
    accuracies = accuracies + random.normal(0, by_run, (methods, MOST_TRIALS, DOMAINS, 1))
    accuracies += random.uniform(-0.08, 0.08, accuracies.shape)

    panel, rows = panel_of(accuracies[:, :TRIALS, :, :PATIENTS]), np.arange(methods)
    means = panel.scores.mean((1, 2))
    leader = int(means.argmax())
    gains = panel.differences(rows[1:], np.zeros_like(rows[1:]), methods - 1)
    if leader == 0 or any(gain.sign > 0 for gain in gains):
        return None
    contenders = means[panel.could_be_best(rows, methods - 1) | (rows == 0)]
    study = larger_study(panel, leader, 0, means[leader] - means[0], methods - 1, contenders)
    if study is None:
        return None

    later = panel_of(accuracies[:, : study.trials, :, : PATIENTS * study.patient_factor])
    (gain,) = later.differences(np.array([leader]), np.array([0]), methods - 1)
    advice = "more patients and trials" if study.patient_factor > 1 else "more trials"
    return (
        advice if study.probability >= EVEN_ODDS else "too small to settle",
        study.probability,
        gain.sign != 0,
    )


def rates(studies: int, random: np.random.Generator) -> dict[str, float]:
    """Draws until there are `studies` open questions for each kind of advice, on average."""
    outcomes: dict[str, list[tuple[float, bool]]] = defaultdict(list)
    while sum(map(len, outcomes.values())) < 3 * studies:
        if outcome := _outcome(random):
            outcomes[outcome[0]].append(outcome[1:])
    found = {}
    for advice, each in sorted(outcomes.items()):
        found[f"{advice}: is the advice"] = len(each) / (3 * studies)
        found[f"{advice}: stated odds"], found[f"{advice}: settled"] = np.mean(each, 0)
    return found
