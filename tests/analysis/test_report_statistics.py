"""From run records and predictions to the numbers behind a verdict."""

from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from fake_runs import DOMAINS, make_run, make_spec, record_of, sweep_with_scores, synthetic_sweep
from scipy import stats
from sklearn import metrics
from sklearn.calibration import calibration_curve

from histodg.analysis.comparison import compare
from histodg.analysis.evidence import read_evidence
from histodg.analysis.results import Results
from histodg.config import ReportSettings
from histodg.runs.collection import Gathered
from histodg.runs.predictions import score, score_without_each_fold
from histodg.runs.record import Checkpoint
from histodg.targets.classes import CLASS_MEASURES, Classes

TWO_CLASSES = Classes(["normal", "tumor"], 1)


def compared(gathered, baseline="ERM", imported=False, **settings):
    results = Results(gathered, ReportSettings(**settings), imported=imported)
    return compare(results, "toy", read_evidence(results, "toy"), baseline)


def signs(differences):
    return {method: difference.sign for method, difference in differences.items()}


def sweep_of(methods, *, trials=3, released=False, label_of=lambda domain, index: index % 2):
    """`methods` gives a separation of the classes and an offset on held-out domains.

    In validation they are 1.5 and 0. A domain has 12 slides of 50 patches.
    """
    random, index = np.random.default_rng(0), np.arange(600)

    def predict(labels, separation=1.5, offset=0):
        p1 = stats.norm.cdf(random.normal(separation * (2 * labels - 1) + offset) / 3)
        return np.stack([1 - p1, p1], 1).astype(np.float32)

    def scores(labels, probabilities):
        found = score(labels, probabilities, 1)
        older = {"f1": found.f1 or 0, "balanced_accuracy": None, "auroc": None, "confusion": None}
        return found.model_copy(update=older if released else {})

    records, tables = [], {}
    for method, domain, trial in (
        (m, d, t) for m in methods for d in DOMAINS for t in range(trials)
    ):
        spec, labels = make_spec(method, domain, trial=trial), label_of(domain, index)
        p = predict(labels, *methods[method])
        validation = {d: scores(index % 2, predict(index % 2)) for d in spec.training_domains}
        held_out = {domain: {"all": scores(labels, p)}}
        last = Checkpoint(step=200, losses={}, validation=validation, held_out=held_out)
        measures = ["accuracy", "f1"] if released else list(CLASS_MEASURES)
        records.append(record_of(spec, [last]).model_copy(update={"measures": measures}))
        tables[spec.name] = pd.DataFrame(
            {"step": 200, "domain": domain, "key": index, "part": "in", "label": labels}
            | {"group": [f"{domain}{n}" for n in index // 50], "p0": p[:, 0], "p1": p[:, 1]}
        )
    return Gathered(records, [], lambda record: tables[record.spec.name])


@pytest.mark.slow
@pytest.mark.parametrize("metric", CLASS_MEASURES)
@pytest.mark.parametrize("part", ["all", "in"])
def test_what_was_planted_is_found_under_every_measure(metric, part):
    skills = {"ERM": 0.8, "ARM": 0.8, "IGA": -0.2, "StainAug": 1.7, "SSL": 1.71}
    found = compared(synthetic_sweep(skills, groups=20), metric=metric, part=part)
    assert signs(found.differences) == {"SSL": 1, "StainAug": 1, "ARM": 0, "IGA": -1}
    assert found.chance == pytest.approx(2 / 3 if metric == "f1" else 0.5)
    assert found.over_chance["SSL"].sign == 1
    assert found.over_chance["IGA"].sign < 1
    assert set(found.shortlist) == {"SSL", "StainAug"}
    assert (found.outlook.question, found.outlook.rival) == ("best", found.shortlist[1])
    assert not found.limits.provisional
    # Near chance the same luck moves a score furthest, so IGA is truly noisier than the rest.
    assert found.erratic.keys() <= {"IGA"}


@pytest.mark.parametrize(
    ("metric", "reference"),
    [
        ("auroc", lambda rows: metrics.roc_auc_score(rows["label"], rows["p1"])),
        ("f1", lambda rows: metrics.f1_score(rows["label"], rows["p1"] > rows["p0"])),
    ],
)
def test_with_equal_trials_and_one_domain_the_interval_is_a_brute_force_jackknife(
    metric, reference
):
    gathered = synthetic_sweep({"ERM": 0.5, "CORAL": 0.8}, trials=1, domains=["a"], groups=8)
    for record in gathered.records:
        record.checkpoints[0].validation["a"] = record.checkpoints[0].held_out["a"]["all"]
    erm, coral = map(gathered.predictions, gathered.records)
    again = [run.model_copy(deep=True) for run in gathered.records]
    for run in again:
        run.spec.trial = 1
    tables = {"ERM": erm, "CORAL": coral}
    gathered = Gathered(gathered.records + again, [], lambda run: tables[run.spec.method])
    without = [
        reference(coral[coral["group"] != name]) - reference(erm[erm["group"] != name])
        for name in erm["group"].unique()
    ]
    error = np.sqrt(7 * np.var(without))
    expected = stats.t.interval(0.95, 7, reference(coral) - reference(erm), error)
    found = compared(gathered, metric=metric).differences["CORAL"].estimate
    assert found.on_these_domains == pytest.approx(expected)
    assert found.over_domains is None


def test_a_high_accuracy_that_a_constant_answer_matches_does_not_beat_chance():
    rare = sweep_of({"ERM": (0, -1.5)}, label_of=lambda domain, index: (index % 5 == 0) * 1)
    found = compared(rare, metric="accuracy")
    assert found.chance == pytest.approx(0.8)
    assert found.scores["ERM"] > 0.7
    assert found.over_chance["ERM"].sign == -1
    assert (found.outlook.question, found.outlook.study) == ("chance", None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("held_out", "sign", "cause"),
    [
        ((1.5, 0), 0, None),
        ((1.5, 2), 1, "threshold"),
        ((0.6, 0), 1, "signal"),
        ((1, 2.5), 1, "both"),
    ],
)
def test_a_shifted_threshold_is_told_from_lost_signal(held_out, sign, cause):
    gap = compared(sweep_of({"ERM": held_out}), metric="balanced_accuracy").gap
    assert (gap.drop.sign, gap.cause) == (sign, cause)
    separation, offset = held_out
    expected = stats.norm.cdf([separation + offset, separation - offset]).mean()
    assert (gap.validation, gap.held_out) == pytest.approx(
        (stats.norm.cdf(1.5), expected), abs=0.02
    )
    assert gap.drop.mean == pytest.approx(gap.validation - gap.held_out)


@pytest.mark.parametrize("selecting", ["balanced_accuracy", "auroc"])
def test_the_luck_of_selection_is_no_gap(selecting):
    """Every checkpoint truly scores 60 on every domain, and validation is noisy."""
    random, runs = np.random.default_rng(0), []
    for domain, trial, draw in product(DOMAINS, range(8), range(2)):
        run = make_run("ERM", domain, [(0.6, 0.6)] * 12, trial=trial, draw=draw)
        for scores in (s for c in run.checkpoints for s in c.validation.values()):
            scores.balanced_accuracy, scores.auroc = random.normal(0.6, 0.04, 2)
        runs.append(run)
    settings = {"metric": selecting, "select_by": selecting}
    results = Results(Gathered(runs), ReportSettings(**settings))
    assert results.validation("toy", "ERM", None, selecting).mean > 0.645
    gap = compared(Gathered(runs), imported=True, **settings).gap
    assert (gap.drop.sign, gap.cause) == (0, None)
    assert gap.validation == pytest.approx(0.6, abs=0.012)


def test_with_one_training_domain_each_fifth_is_scored_where_the_others_would_stop():
    random, patients = np.random.default_rng(0), np.arange(40) // 4
    labels = np.arange(40) % 2
    right = random.random((6, 40)) < 0.7
    runs = [make_run(held_out=d, curve=[(0, 0.7)] * 6, domains="ab") for d in "ab"]
    for run in runs:
        for checkpoint, hits in zip(run.checkpoints, right, strict=True):
            answers = np.eye(2)[(labels == hits) * 1]
            checkpoint.validation = {run.spec.training_domains[0]: score(labels, answers, 1)}
            checkpoint.leave_fold_out = score_without_each_fold(
                TWO_CLASSES, labels, answers, patients.astype(str)
            )
    fifths = [patients % 5 == fold for fold in range(5)]
    expected = np.mean([right[right[:, ~own].mean(1).argmax(), own] for own in fifths])
    settings = {"metric": "accuracy", "select_by": "accuracy"}
    gap = compared(Gathered(runs), **settings).gap
    assert gap.validation == pytest.approx(expected) and expected < right.mean(1).max()


def test_runs_that_kept_no_fifths_claim_no_gap_from_one_training_domain():
    curve = [(0.9, 0.6), (0.8, 0.6)]
    runs = [make_run("ERM", d, curve, domains="ab", trial=t) for d in "ab" for t in range(3)]
    gap = compared(Gathered(runs), imported=True).gap
    assert (gap.biased, gap.drop.on_these_domains, gap.cause) == (True, None, None)


def test_folds_keep_patients_whole_and_need_two_of_each_class():
    labels, answers = np.array([0, 0, 0, 1, 1, 1]), np.full((6, 2), 0.5)

    def sizes(groups):
        return [
            s.patches
            for s in score_without_each_fold(TWO_CLASSES, labels, answers, np.array(groups))
        ]

    assert sizes(["a", "a", "b", "c", "", ""]) == [4, 5, 5, 5, 5]
    assert sizes(["a", "a", "b", "c", "c", "c"]) == []


def test_mixed_runs_with_other_training_domains_still_have_a_gap():
    runs = [make_run(held_out=domain) for domain in DOMAINS]
    runs.append(make_run(curve=[(0.5, 0.7)], domains="ab", draw=0, steps=100))
    assert compared(Gathered(runs)).gap.drop.mean == pytest.approx(0.2)


@pytest.mark.slow
def test_released_runs_are_judged_by_auroc_and_their_gap_is_in_accuracy():
    methods = {"ERM": (0.6, 0), "CORAL": (1, 0)}
    old, new = (compared(sweep_of(methods, released=r), metric="auroc") for r in (True, False))
    assert old.differences["CORAL"].estimate.on_these_domains == pytest.approx(
        new.differences["CORAL"].estimate.on_these_domains
    )
    assert (old.gap.metric, old.gap.drop.sign, old.gap.cause) == ("accuracy", 1, None)
    assert new.gap.metric == "auroc"


@pytest.mark.slow
@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("metric", ["f1", "auroc"])
def test_a_domain_without_positives_is_left_out(metric, released):
    gathered = sweep_of(
        {"ERM": (1, 0), "CORAL": (1.5, 0)},
        released=released,
        label_of=lambda domain, index: index % 2 * (domain != "b"),
    )
    found = compared(gathered, metric=metric)
    assert (found.domains, found.undefined_domains) == (["a", "c"], ["b"])
    assert found.differences["CORAL"].estimate.mean == pytest.approx(
        found.scores["CORAL"] - found.scores["ERM"]
    )
    assert found.scores["ERM"] > 0.8
    assert not found.limits.provisional


def test_a_measure_that_is_defined_nowhere_judges_nothing():
    found = compared(sweep_of({"ERM": (1, 0), "IRM": (1, 0)}, label_of=lambda d, index: 0 * index))
    assert (found.scores, found.shortlist, found.gap, found.outlook) == ({}, [], None, None)


def test_a_class_that_lies_in_one_slide_makes_the_result_provisional():
    gathered = sweep_of({"ERM": (1, 0)}, label_of=lambda d, i: (i < 50) * 1 if d == "a" else i % 2)
    found = compared(gathered, metric="auroc")
    assert found.limits.single_group_class == ["a"]
    assert found.limits.provisional
    assert found.over_chance["ERM"].sign == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sweep", "limit", "value"),
    [
        ({"trials": 1}, "trials", 1),
        ({"named_groups": False}, "ungrouped", list(DOMAINS)),
        ({"groups": 1}, "single_group", list(DOMAINS)),
    ],
)
def test_noise_that_cannot_be_measured_is_named(sweep, limit, value):
    found = compared(synthetic_sweep({"ERM": 0.5, "StainAug": 2}, **sweep))
    assert getattr(found.limits, limit) == value
    assert found.limits.provisional
    assert found.differences["StainAug"].sign == (limit != "trials")


@pytest.mark.slow
def test_without_the_baseline_there_is_still_a_shortlist_and_a_gap():
    found = compared(synthetic_sweep({"CORAL": 1.5, "IRM": 0.2}, groups=4))
    assert (found.differences, found.shortlist, found.gap.method) == ({}, ["CORAL"], "CORAL")
    assert found.limits.few_groups == dict.fromkeys(DOMAINS, 4)


def test_each_method_may_have_its_own_baseline():
    gathered = synthetic_sweep({"A": 0.5, "A2": 1, "B": 1.5, "B2": 1})
    found = compared(gathered, {"A2": "A", "B2": "B"})
    assert signs(found.differences) == {"A2": 1, "B2": -1}
    assert (found.baseline, found.differences["B2"].baseline) == (None, "B")


def runs_of(scores):
    """Records alone, from each method's score by trial."""
    return [
        make_run(method, domain, [(0.9, value)], trial=trial)
        for method, values in scores.items()
        for trial, value in enumerate(values)
        for domain in DOMAINS
    ]


def test_for_imported_runs_the_interval_is_the_paired_t_interval_of_the_trials():
    scores = {"ERM": [0.70, 0.72, 0.69], "CORAL": [0.75, 0.76, 0.76]}
    runs = runs_of(scores)
    for run in runs:
        run.checkpoints[0].held_out[run.spec.held_out[0]]["all"].confusion = None
    found = compared(Gathered(runs), imported=True)
    low, high = found.differences["CORAL"].estimate.on_these_domains
    # The domains of a trial are copies here, so they must count as one.
    expected = stats.ttest_rel(scores["CORAL"], scores["ERM"]).confidence_interval()
    assert (low, high) == pytest.approx(tuple(expected))
    assert found.limits.trials_only
    # DomainBed does not record how many samples each class has.
    assert (found.chance, found.over_chance) == (None, {})


@pytest.mark.parametrize(
    ("trials", "count"), [([0.85, 0.5, 0.86], 1), ([0.99, 0.9, 0.85], 0), ([0.7, 0.67, 0.58], 1)]
)
def test_a_trial_collapses_if_it_loses_most_of_the_lead_over_chance(trials, count):
    gathered = sweep_with_scores({"ERM": [0.8, 0.81, 0.79], "IRM": trials}, "ab")
    found = compared(gathered, metric="accuracy")
    assert found.erratic == {"IRM": pytest.approx((min(trials), max(trials)))}
    assert (found.collapses["ERM"].count, found.collapses["IRM"].count) == (0, count)
    expected = stats.binomtest(count, 3, alternative="less").proportion_ci().high
    assert found.collapses["IRM"].highest_rate == pytest.approx(expected)


@pytest.mark.slow
def test_a_screened_out_method_is_allowed_for_but_neither_judged_nor_ruled_out():
    whole = synthetic_sweep({"ERM": 1, "CORAL": 1.5, "IGA": 0})
    kept = [run for run in whole.records if run.spec.method != "IGA" or run.spec.trial == 0]
    found = compared(replace(whole, records=kept, screened_out={"toy": ["IGA"]}))
    assert found.differences["IGA"].estimate.mean < -0.2
    assert signs(found.differences) == {"CORAL": 1, "IGA": 0}
    assert (found.shortlist, found.unjudged, found.entrants) == (["CORAL"], ["IGA"], 3)
    alone = compared(replace(whole, records=[run for run in kept if run.spec.method != "IGA"]))
    wide, narrow = (c.differences["CORAL"].estimate.on_these_domains for c in (found, alone))
    assert wide[0] < narrow[0] < narrow[1] < wide[1]


@pytest.mark.slow
def test_copies_of_patches_do_not_narrow_the_interval():
    gathered = synthetic_sweep({"ERM": 1, "CORAL": 1.2})

    def copied(record):
        table = gathered.predictions(record)
        return table.loc[table.index.repeat(9)]

    before = compared(gathered).differences["CORAL"].estimate.on_these_domains
    assert compared(replace(gathered, predictions=copied)).limits.without_predictions
    for record in gathered.records:
        record.checkpoints[0].held_out[record.spec.held_out[0]]["all"].patches *= 9
    after = compared(replace(gathered, predictions=copied)).differences["CORAL"].estimate
    assert after.on_these_domains == pytest.approx(before)


def test_methods_scored_on_other_patches_are_named():
    gathered = synthetic_sweep({"ERM": 1, "CORAL": 1})

    def renamed(record):
        table = gathered.predictions(record)
        return table.assign(key=table["key"] + record.spec.method)

    found = compared(replace(gathered, predictions=renamed))
    assert found.limits.unpaired == ["CORAL"]
    assert found.differences["CORAL"].estimate.on_these_domains is None


def test_a_profile_pools_the_trials():
    gathered = synthetic_sweep({"ERM": 1})
    profile = read_evidence(Results(gathered, ReportSettings()), "toy").profile("ERM", "a")
    runs = [run for run in gathered.records if run.spec.held_out == ["a"]]
    rows = pd.concat(map(gathered.predictions, runs))
    predicted = (rows["p1"] > rows["p0"]) * 1
    assert 3 * profile.confusion == pytest.approx(
        metrics.confusion_matrix(rows["label"], predicted)
    )
    assert profile.recalls == pytest.approx(
        metrics.recall_score(rows["label"], predicted, average=None)
    )
    accuracy, confidence = calibration_curve(
        predicted == rows["label"], rows[["p0", "p1"]].max(axis=1), n_bins=15
    )
    assert profile.accuracy[profile.share > 0] == pytest.approx(accuracy)
    assert profile.confidence[profile.share > 0] == pytest.approx(confidence)
    assert np.trapezoid(profile.roc[1], dx=0.01) == pytest.approx(profile.aurocs[1], abs=0.005)
