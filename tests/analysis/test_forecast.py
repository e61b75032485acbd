"""The weights of sites, the forecast for a new one, and subgroups. The data is synthetic."""

import numpy as np
import pytest

from benchmarks.forecast import SCENARIOS, simulate
from histodg import UserError
from histodg.analysis.forecast import Forecast
from histodg.analysis.meta_analysis import MetaAnalysis
from histodg.analysis.subgroups import subgroups_of
from histodg.analysis.summaries import effective_sizes, precision_weights
from histodg.targets import MEASURES, Classes

TARGET = Classes(["no", "yes"], 1)


def analysis_of(scores, sizes, metric="auroc", noise=0.16):
    sizes = np.array(sizes, float)
    return MetaAnalysis(MEASURES[metric], np.array([scores]), noise / sizes[None], sizes)


def test_large_sites_weigh_about_alike_and_few_patients_little_however_many_their_patches():
    counts = [[500, 500], [5000, 5000], [2, 3], [2000, 3000], [40, 0]]
    sizes = effective_sizes(TARGET, "auroc", counts, [1000, 10_000, 5, 5, 40])
    large, huge, tiny, few_patients, one_class = precision_weights(sizes)
    assert large > 0.9 * huge and tiny < large / 12 and few_patients < large / 3 and one_class == 0


@pytest.mark.parametrize("metric", ["auroc", "kappa"])
def test_perfect_scores_on_a_few_patients_promise_little(metric):
    few, many = (analysis_of([1] * 4, [size] * 4, metric, noise=0) for size in (8, 800))
    # Of 32 patients, all are right once in 40 studies if the true share is 89%.
    assert few.interval[0] < 0.89 and few.prediction(0.8)[0] < 0.95 < many.interval[0]
    assert few.interval[1] == 1
    forecast = Forecast.of(dict.fromkeys("abcd", 1.0), few)
    assert forecast.sentences("ERM").endswith("The 4 sites so far scored alike.")


def test_sites_that_happen_to_agree_still_leave_doubt_and_a_small_new_site_more():
    analysis = analysis_of([0.8, 0.8, 0.8], [100] * 3)
    low, high = analysis.prediction(0.8)
    assert low < 0.77 and high > 0.83
    lower, higher = analysis.prediction(0.8, size=10)
    assert lower < low - 0.1 and high < higher <= 1


@pytest.mark.parametrize(("metric", "score"), [("auroc", 1), ("spearman", -1), ("mae", 0)])
def test_scores_at_the_end_of_their_range_get_an_interval_within_it(metric, score):
    low, high = analysis_of([score] * 3, [20] * 3, metric, noise=0).prediction(0.8)
    assert MEASURES[metric].lowest <= low <= score <= high <= MEASURES[metric].highest


def test_an_unlucky_tiny_site_is_not_called_the_worst():
    sites = {"tiny": 0.5, "poor": 0.65, "usual": 0.8, "good": 0.9}
    forecast = Forecast.of(sites, analysis_of(list(sites.values()), [3, 200, 200, 200]))
    assert (forecast.worst, forecast.best) == (("poor", 0.65), ("good", 0.9))


@pytest.mark.slow
def test_the_intervals_hold_among_thirty_uneven_sites():
    forecast, overall, differences = simulate(SCENARIOS[0], 100, seed=1)
    assert 0.7 <= forecast <= 0.95 and min(overall, differences) >= 0.89


def test_subgroups_join_spellings_cut_numbers_and_never_show_ids():
    rows = [{"Sex": ["F", " f", "M", "NA"][n % 4], "age": str(n), "id": f"p{n}"} for n in range(30)]
    assert set(subgroups_of([*rows, None], "sex")) == {"f", "M", "unknown"}
    assert subgroups_of(rows, "age")[9:11] == ["9 or less", "over 9, up to 19"]
    with pytest.raises(UserError, match="30 different values"):
        subgroups_of(rows, "id")
    with pytest.raises(UserError, match="Did you mean 'age'"):
        subgroups_of(rows, "ages")
