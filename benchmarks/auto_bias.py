"""Measures how far the score that `histodg auto` quotes lies from the truth, on synthetic cohorts.

The candidates are linear models that are really trained on the other folds, each on its own
features. So this shows what is left because a fold's patients trained the models whose scores
choose for that fold. The truth is the score of the same blends on new patients of new sites.
"""

import argparse
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from histodg.analysis.blend import not_clearly_worse
from histodg.analysis.summaries import precision_weights
from histodg.targets import Classes, Floats

WIDTH, FOLDS, NEW_PATIENTS = 24, 5, 2000
TARGET = Classes(["no", "yes"], 1)


@dataclass(frozen=True)
class Scenario:
    strengths: tuple[float, ...]
    """How far the classes lie apart in each candidate's features."""
    alike: float = 0.5
    """The share of their noise that the candidates have in common."""
    sizes: tuple[int, ...] = (60, 45, 35, 30, 25, *[15] * 5, *[6] * 10)


SCENARIOS = {
    "Random labels, 3 candidates": Scenario((0, 0, 0)),
    "Random labels, 8 unrelated candidates": Scenario((0,) * 8, alike=0),
    "A weak signal in 8 unrelated candidates": Scenario((0.4,) * 8, alike=0),
    "3 candidates that are equally good": Scenario((1, 1, 1)),
    "5 candidates of unequal worth": Scenario((1.3, 1.1, 0.9, 0.5, 0)),
    "The same at 5 large sites": Scenario((1.3, 1.1, 0.9, 0.5, 0), sizes=(80,) * 5),
}


def _patients(
    scenario: Scenario, sites: np.ndarray, random: np.random.Generator
) -> tuple[Floats, np.ndarray]:
    """Returns candidates × patients × features, and the labels."""
    count, candidates = len(sites), len(scenario.strengths)
    labels = (random.random(count) < 0.4).astype(np.int64)
    features = scenario.alike**0.5 * random.normal(size=(count, WIDTH))
    features = features + (1 - scenario.alike) ** 0.5 * random.normal(
        size=(candidates, count, WIDTH)
    )
    features += 0.3 * random.normal(size=(candidates, sites.max() + 1, WIDTH))[:, sites]
    features[..., 0] += np.outer(scenario.strengths, labels)
    return features, labels


def _auroc(labels: np.ndarray, scores: Floats) -> float:
    value = TARGET.measure("auroc", labels, np.c_[1 - scores, scores])
    return np.nan if value is None else value


def study(scenario: Scenario, random: np.random.Generator) -> tuple[float, float, float]:
    """Returns the quoted score less the truth, the same for the best candidate, and the quote."""
    sites = np.repeat(np.arange(len(scenario.sizes)), scenario.sizes)
    features, labels = _patients(scenario, sites, random)
    # Within a site, its shift changes no rank. So one large site stands for all new ones.
    new_features, new_labels = _patients(scenario, np.zeros(NEW_PATIENTS, np.int64), random)
    held_out, on_new = np.empty(features.shape[:2]), []
    for fold in range(FOLDS):
        trains = sites % FOLDS != fold
        centre = features[:, trains].mean(1, keepdims=True)
        own = features[:, trains] - centre
        gram = own.transpose(0, 2, 1) @ own + 2 * WIDTH * np.eye(WIDTH)
        slopes = 4 * np.linalg.solve(gram, own.transpose(0, 2, 1) @ labels[trains, None])
        held_out[:, ~trains] = expit((features[:, ~trains] - centre) @ slopes)[..., 0]
        on_new.append(expit((new_features - centre) @ slopes)[..., 0])

    members = [sites == site for site in range(len(scenario.sizes))]
    sizes = [TARGET.effective_size("auroc", np.bincount(labels[own])) for own in members]
    scored = np.flatnonzero(sizes)
    weights = precision_weights(np.array(sizes)[scored])
    scores = np.array(
        [[_auroc(labels[members[s]], one[members[s]]) for s in scored] for one in held_out]
    )
    best = int((scores @ weights).argmax())
    quoted, truth, truth_of_best = 0.0, 0.0, 0.0
    for fold in np.unique(scored % FOLDS):
        inside = scored % FOLDS == fold
        kept = not_clearly_worse(scores[:, ~inside], weights[~inside])
        blend = held_out[kept].mean(0)
        quoted += weights[inside] @ [
            _auroc(labels[members[s]], blend[members[s]]) for s in scored[inside]
        ]
        truth += weights[inside].sum() * _auroc(new_labels, on_new[fold][kept].mean(0))
        truth_of_best += weights[inside].sum() * _auroc(new_labels, on_new[fold][best])
    return quoted - truth, scores[best] @ weights - truth_of_best, quoted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    print("Points of AUROC, ± their standard error: the bias of auto, and of quoting the best row.")
    for title, scenario in SCENARIOS.items():
        random = np.random.default_rng(arguments.seed)
        found = 100 * np.array([study(scenario, random) for _ in range(arguments.studies)])
        means, errors = found.mean(0), found.std(0) / len(found) ** 0.5
        print(
            f"{title:40} {means[0]:+.2f} ± {errors[0]:.2f}   {means[1]:+.2f} ± {errors[1]:.2f}   "
            f"(it quotes {means[2]:.1f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
