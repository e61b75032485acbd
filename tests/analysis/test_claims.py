"""The verdict's error rates, in small seeded runs of `benchmarks.claims`.

The bounds allow for the few studies. docs/figures.md has the rates from many more.
"""

import numpy as np
import pytest

from benchmarks.claims import cause, chance, choice, collapse, gap, interval, settling

pytestmark = pytest.mark.slow


def rates(sentence, studies):
    return sentence.rates(studies, np.random.default_rng(2))


def test_the_best_steady_mean_loses_less_than_the_fastest_method():
    found = rates(choice, 40)
    lost = found["methods differ by 2: points lost against the truly best"]
    assert lost < 0.008 < found["methods differ by 2: the same, had time decided"]


def test_advised_studies_settle_about_as_often_as_their_odds_say():
    found = rates(settling, 60)
    kinds = ("more trials", "more patients and trials", "too small to settle")
    errors = [found[f"{kind}: settled"] - found[f"{kind}: stated odds"] for kind in kinds]
    assert abs(np.average(errors, weights=[found[f"{k}: is the advice"] for k in kinds])) < 0.15
    assert found["more patients and trials: settled"] > 0.3


def test_the_interval_holds_at_these_sites():
    assert rates(interval, 60)["some interval misses the gain at these sites"] <= 0.05


def test_a_collapsing_method_gets_no_false_claim():
    found = rates(collapse, 40)
    assert found["3 trials: it wins, with a wrong interval or too low a rate"] <= 0.05
    assert found["3 trials: collapses are miscounted"] <= 0.05
    assert found["3 trials: it is chosen although it collapsed"] == 0


def test_with_one_training_domain_the_luck_of_selection_is_no_gap():
    found, design = rates(gap, 6), "no gap, each site held out in turn"
    assert found[f"{design}: the same with the luck of selection"] > 0.07
    assert abs(found[f"{design}: its mean size"]) < 0.05
    assert found["a gap of about 19 points: its mean size"] == pytest.approx(0.19, abs=0.07)


def test_the_threshold_is_blamed_only_where_calibration_can_move_it():
    assert list(rates(cause, 3).values()) == [0, 0, 1, 0]


def test_one_class_sites_do_not_raise_chance():
    found = rates(chance, 3)
    assert found["the level given for chance"] == 0.5
    assert found["a model with 80% is said to beat it"] == 1
