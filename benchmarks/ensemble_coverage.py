"""How often the intervals of an ensemble of trials hold the truth, in synthetic studies.

A run gets a sample right if a sum of normal effects is positive, and an ensemble averages its
members' sums. So the true accuracy of both has a closed form.
"""

import argparse

import numpy as np
from scipy.special import ndtr

from histodg.analysis.ensembles import pseudo_values
from histodg.analysis.group_noise import DomainGroups
from histodg.analysis.intervals import Panel
from histodg.targets import Floats

DOMAINS, GROUPS, SAMPLES = 4, 20, 20
SKILL, BY_GROUP, BY_SAMPLE, OWN_BY_SAMPLE = 1.0, 0.4, 1.0, 0.5
"""Standard deviations, but for the first. Only the last is each run's own."""
SCENARIOS = {
    "3 trials": (3, 0.05, 0.02),
    "2 trials": (2, 0.05, 0.02),
    "runs differ most": (3, 0.4, 0.02),
    "whole trials differ most": (3, 0.05, 0.3),
}
"""The number of trials, and the luck of a run and of a trial."""


def _covered(
    random: np.random.Generator, trials: int, by_run: float, by_trial: float
) -> list[bool]:
    """With the jackknife's spread over trials and without any: is ensemble − baseline held?"""
    shared = random.normal(SKILL, BY_GROUP, (DOMAINS, GROUPS, 1))
    sums = shared + random.normal(0, BY_SAMPLE, (DOMAINS, GROUPS, SAMPLES))
    sums = sums + random.normal(0, OWN_BY_SAMPLE, (2, trials, *sums.shape))
    sums += random.normal(0, by_run, (2, trials, DOMAINS, 1, 1))
    sums += random.normal(0, by_trial, (2, trials, 1, 1, 1))
    total = sums[1].sum(0)
    by_group = (np.concatenate([sums, np.broadcast_to(total, sums[:1].shape)]) > 0).mean(-1)
    scores, without = by_group.mean(-1), (total - sums[1] > 0).mean((-2, -1))
    changes = (scores[..., None] - by_group) / (GROUPS - 1)
    changes = np.concatenate([changes, np.zeros_like(changes[:1])])
    groups = [
        DomainGroups(np.arange(GROUPS) + d * GROUPS, np.ones(GROUPS), changes[:, :, d])
        for d in range(DOMAINS)
    ]
    own = OWN_BY_SAMPLE**2 + by_run**2 + by_trial**2
    single, together = (
        ndtr(SKILL / np.sqrt(BY_GROUP**2 + BY_SAMPLE**2 + own / n)) for n in (1, trials)
    )

    def holds(ensemble: Floats) -> bool:
        panel = Panel(np.concatenate([scores[:2], ensemble[None]]), groups)
        (found,) = panel.differences(np.array([2]), np.array([0]), 1)
        low, high = found.on_these_domains or (0, 0)
        return bool(low <= together - single <= high)

    return [holds(pseudo_values(scores[2, 0], without)), holds(scores[2])]


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure the coverage of ensembles' intervals.")
    parser.add_argument("--studies", type=int, default=1000, help="simulated for each scenario")
    studies = parser.parse_args().studies
    print("| Scenario | With the jackknife | Without |\n| --- | ---: | ---: |")
    for name, scenario in SCENARIOS.items():
        random = np.random.default_rng(0)
        shares = np.mean([_covered(random, *scenario) for _ in range(studies)], 0)
        print(f"| {name} | {100 * shares[0]:.1f} | {100 * shares[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
