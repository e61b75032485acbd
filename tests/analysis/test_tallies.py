import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from fake_runs import synthetic_sweep, write_metrics
from sklearn import metrics

from histodg.analysis import tally_store
from histodg.analysis.results import Results
from histodg.analysis.tallies import ROC_GRID, tally
from histodg.analysis.tally_store import TallyStore
from histodg.config import ReportSettings
from histodg.runs.collection import read_metrics_folder

METRICS = ("accuracy", "f1", "balanced_accuracy", "auroc")
PROBLEMS = [(2, 0), (2, 1), (4, None)]


def table_of(labels, probabilities, groups="g"):
    columns = {"domain": "a", "key": np.arange(len(labels)), "group": groups, "label": labels}
    return pd.DataFrame(columns | {f"p{i}": p for i, p in enumerate(probabilities.T)})


def random_predictions(classes):
    """With many ties, within groups and between them."""
    random = np.random.default_rng(0)
    labels = random.choice(classes, 300, p=random.dirichlet([5] * classes))
    votes = random.integers(1, 6, (300, classes)) + 2 * np.eye(classes)[labels]
    groups = random.choice(list("uvwxyz"), 300, p=random.dirichlet([2] * 6))
    return labels, (votes / votes.sum(1, keepdims=True)).astype(np.float32), groups


def reference(metric, labels, probabilities, positive):
    predicted = probabilities.argmax(1)
    if metric == "accuracy":
        return metrics.accuracy_score(labels, predicted)
    if metric == "balanced_accuracy":
        return metrics.balanced_accuracy_score(labels, predicted)
    if metric == "f1":
        how = {"average": "macro"} if positive is None else {"pos_label": positive}
        return metrics.f1_score(labels, predicted, **how)
    if positive is None:
        return metrics.roc_auc_score(labels, probabilities, multi_class="ovr")
    return metrics.roc_auc_score(labels == positive, probabilities[:, positive])


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("classes", "positive"), PROBLEMS)
def test_scores_with_and_without_each_group_agree_with_scikit_learn(classes, positive, metric):
    labels, probabilities, groups = random_predictions(classes)
    found = tally(table_of(labels, probabilities, groups), positive)
    assert found.score(metric) == pytest.approx(reference(metric, labels, probabilities, positive))
    names = np.unique(groups).astype(object)
    names = names[np.argsort(pd.util.hash_array(names))]
    expected = [
        reference(metric, labels[groups != name], probabilities[groups != name], positive)
        for name in names
    ]
    assert found.without_each(metric) == pytest.approx(expected)
    for answer in range(classes):
        constant = np.eye(classes)[np.full(300, answer)]
        rests = [groups != name for name in names]
        expected = [reference(metric, labels[rest], constant[rest], positive) for rest in rests]
        assert found.constant_without_each(metric, answer) == pytest.approx(expected)


@pytest.mark.parametrize(("classes", "positive"), PROBLEMS)
def test_the_other_measures_and_curves_agree_with_scikit_learn(classes, positive):
    labels, probabilities, _ = random_predictions(classes)
    found, predicted = tally(table_of(labels, probabilities), positive), probabilities.argmax(1)
    assert (found.confusion == metrics.confusion_matrix(labels, predicted)).all()
    recalls = metrics.recall_score(labels, predicted, average=None)
    assert found.recalls == pytest.approx(recalls)
    targets = list(range(classes)) if positive is None else [positive]
    specificity = np.mean([metrics.recall_score(labels != t, predicted != t) for t in targets])
    assert found.measures["sensitivity"] == pytest.approx(recalls[targets].mean())
    assert found.measures["specificity"] == pytest.approx(specificity)
    for target in targets:
        false, true, _ = metrics.roc_curve(labels == target, probabilities[:, target])
        assert found.roc[target] == pytest.approx(np.interp(ROC_GRID, false, true), abs=1e-6)


def test_calibration_error_and_a_domain_of_one_class():
    # Right 3 of 4 times at 0.9, and 1 of 1 at 0.62.
    p1 = np.array([0.9, 0.9, 0.9, 0.1, 0.62])
    table = table_of(np.ones(5, int), np.stack([1 - p1, p1], 1))
    found = tally(table, 1).measures
    assert found["calibration error"] == pytest.approx(0.8 * 0.15 + 0.2 * 0.38)
    assert found["sensitivity"] == pytest.approx(0.8)
    assert math.isnan(found["AUROC"])
    assert math.isnan(found["specificity"])
    assert math.isnan(tally(table, 0).score("f1"))


def test_patches_of_unknown_group_get_stand_ins_that_no_other_domain_shares():
    table = table_of(*random_predictions(2)[:2], groups="")
    here, there = tally(table, 1), tally(table.assign(domain="b"), 1)
    assert here.ungrouped == 300
    assert len(here.groups) > 100
    assert not set(here.groups) & set(there.groups)


@pytest.fixture
def sweep(tmp_path):
    """One run's pick, its predictions file, and a way to open a store that counts its reads."""
    write_metrics(tmp_path / "metrics", synthetic_sweep({"ERM": 1}, trials=1))
    gathered, reads = read_metrics_folder(tmp_path / "metrics"), []
    pick = Results(gathered, ReportSettings()).picks("toy", "ERM", "a", "accuracy")[0]

    def counting(record):
        reads.append(record)
        return gathered.predictions(record)

    def store(cache=tmp_path / "cache"):
        return TallyStore(replace(gathered, predictions=counting), cache)

    return pick, tmp_path / f"metrics/predictions/{pick.record.spec.name}.parquet", store, reads


def test_a_second_store_reads_no_predictions_and_gives_the_same_tally(sweep):
    pick, _, store, reads = sweep
    first, second = store().of(pick), store().of(pick)
    assert len(reads) == 1
    np.testing.assert_equal(vars(second), vars(first))


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:400] + bytes([b[400] ^ 1]) + b[401:]]
)
def test_a_damaged_cache_is_made_again(sweep, tmp_path, damage):
    pick, _, store, reads = sweep
    first = store().of(pick)
    (file,) = (tmp_path / "cache").glob("*/*")
    file.write_bytes(damage(file.read_bytes()))
    np.testing.assert_equal(vars(store().of(pick)), vars(first))
    store().of(pick)
    assert len(reads) == 2


def test_another_version_or_a_run_trained_again_is_not_taken_from_the_cache(sweep, monkeypatch):
    pick, _, store, reads = sweep
    store().of(pick)
    pick.checkpoint.held_out["a"]["all"].loss += 1e-9
    store().of(pick)
    monkeypatch.setattr(tally_store, "VERSION", tally_store.VERSION + 1)
    store().of(pick)
    assert len(reads) == 3


def test_a_cache_that_cannot_be_written_does_no_harm(sweep):
    pick, file, store, _ = sweep
    assert store(file / "cache").of(pick).score("accuracy") == pick.scores.accuracy


def rewritten(change):
    def damage(file):
        table = pd.read_parquet(file)
        changed = change(table)
        changed.attrs = table.attrs
        changed.to_parquet(file)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.write_bytes(b""),
        lambda file: file.write_bytes(file.read_bytes()[:-100]),
        lambda file: file.write_bytes(b"PAR1" + bytes(900) + file.read_bytes()[904:]),
        rewritten(lambda table: table[1:]),
        rewritten(lambda table: table.drop(columns="p1")),
        rewritten(lambda table: table.assign(p0=np.nan)),
        rewritten(lambda table: table.assign(label=1 - table["label"])),
    ],
)
def test_damaged_predictions_are_noted_and_never_cached(sweep, tmp_path, damage):
    pick, file, store, _ = sweep
    damage(file)
    opened = store()
    assert opened.of(pick) is None
    assert (list(opened.damaged), opened.absent) == ([pick.record.spec.name], {})
    assert not (tmp_path / "cache").exists()


def test_absent_predictions_are_noted(sweep):
    pick, file, store, _ = sweep
    file.unlink()
    opened = store()
    assert opened.of(pick) is None
    assert (list(opened.absent), opened.damaged) == ([pick.record.spec.name], {})
