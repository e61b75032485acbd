"""Successive halving: every method gets a short look, and the better half gets more runs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

GROWTH = 3
FEWEST_SURVIVORS = 3
"""The baseline and two others, so that there is still something to compare."""


@dataclass(frozen=True)
class Rung:
    """The first `draws` draws of the first `trials` trials. It includes the rungs before it."""

    draws: int
    trials: int


def rungs(draws: int, trials: int) -> list[Rung]:
    """Lists the rungs, from draw 0 of one trial to the full design.

    Trials grow first: they average out the luck by which a good method could be dropped.
    """
    first = [Rung(1, count) for count in _growing(trials)]
    return first + [Rung(count, trials) for count in _growing(draws)[1:]]


def _growing(full: int) -> list[int]:
    counts, count = [], 1
    # A step of less than a half is not worth dropping methods for.
    while 1.5 * count <= full:
        counts.append(count)
        count *= GROWTH
    return [*counts, full]


def survivors(scores: Mapping[str, float | None], baseline: str = "ERM") -> list[str]:
    """Picks the methods that go on to the next rung, in the order given.

    The baseline always does, and takes one of the places. A method whose score is None or NaN
    never does. Ties go to the name that sorts first.
    """
    scored = {
        method: score
        for method, score in scores.items()
        if method != baseline and score is not None and not math.isnan(score)
    }
    places = _places(len(scores)) - (baseline in scores)
    best = sorted(scored, key=lambda method: (-scored[method], method))[:places]
    return [method for method in scores if method == baseline or method in best]


def _places(methods: int) -> int:
    return min(methods, max(math.ceil(methods / 2), FEWEST_SURVIVORS))


def most_runs(methods: int, draws: int, trials: int) -> int:
    """Counts the runs for one held-out domain. A full sweep has methods × draws × trials."""
    total = done = 0
    for rung in rungs(draws, trials):
        total += methods * (rung.draws * rung.trials - done)
        methods, done = _places(methods), rung.draws * rung.trials
    return total
