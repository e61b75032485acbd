"""The sentence "X scores 5 points above ERM (95% interval …)", and the ± of a table.

Five methods are better or worse at each of four sites. A patient's patches are all easier or all
harder, and each is answered rightly or wrongly. The truth is the accuracy on endless new patients.
"""

import numpy as np

from benchmarks.claims.inputs import panel_of
from histodg.analysis.results import TrialScores

METHODS, TRIALS, DOMAINS, PATIENTS, PATCHES = 5, 3, 4, 16, 40


def _outcome(random: np.random.Generator) -> tuple[bool, bool, bool]:
    typical = random.uniform(0.65, 0.75, (METHODS, 1))
    truth = typical + random.uniform(-0.05, 0.05, (METHODS, DOMAINS))
    at_a_new_site = typical[:, 0] + random.uniform(-0.05, 0.05, METHODS)
    expected = truth[:, None, :, None] + 0.45 * (random.beta(2, 1, (DOMAINS, PATIENTS)) - 2 / 3)
    expected = expected + random.uniform(-0.03, 0.03, (METHODS, 1, DOMAINS, PATIENTS))
    expected = expected + random.uniform(-0.02, 0.02, (METHODS, TRIALS, DOMAINS, 1))
    panel, others = panel_of(random.binomial(PATCHES, expected) / PATCHES), np.arange(1, METHODS)

    gains = panel.differences(others, np.zeros_like(others), METHODS - 1)
    low, high = np.array([gain.on_these_domains for gain in gains]).T

    def missed(scores: np.ndarray) -> bool:
        true_gains = scores[1:] - scores[0]
        return bool(((true_gains < low) | (true_gains > high)).any())

    entry = TrialScores(dict(enumerate(panel.scores[0, :, 0])), complete=True)
    assert entry.mean is not None and entry.error is not None
    beyond = abs(entry.mean - truth[0, 0]) > 2 * entry.error
    return missed(truth.mean(1)), missed(at_a_new_site), beyond


def rates(studies: int, random: np.random.Generator) -> dict[str, float]:
    names = (
        "some interval misses the gain at these sites",
        "some interval misses the gain at one new site, which it does not claim",
        "a site's true score is beyond twice the ±, which it does not claim",
    )
    return dict(zip(names, np.mean([_outcome(random) for _ in range(studies)], 0), strict=True))
