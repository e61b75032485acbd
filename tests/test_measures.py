"""The measures against scikit-learn, and what a run records of them."""

import warnings

import numpy as np
import pytest
from sklearn import metrics
from small import REPOSITORY, result_of, settings_with, train

from histodg.config import ReportSettings
from histodg.errors import DamagedFile, UserError
from histodg.planning.checks import check_selectable
from histodg.runs import integrity
from histodg.runs.predictions import read_predictions, score
from histodg.runs.record import Checkpoint, RunRecord, best_checkpoint
from histodg.runs.store import Needs, StoredRun
from histodg.targets.classes import CLASS_MEASURES, recalls

RELEASED = REPOSITORY / "tests" / "stored" / "format-1"
TASKS = [(2, 0), (2, 1), (4, None), (9, None)]


def by_scikit_learn(labels, probabilities, positive):
    predicted = probabilities.argmax(1)
    if positive is None:
        f1 = metrics.f1_score(labels, predicted, average="macro")
        auroc = metrics.roc_auc_score(labels, probabilities, multi_class="ovr")
    else:
        f1 = metrics.f1_score(labels, predicted, pos_label=positive)
        auroc = metrics.roc_auc_score(labels == positive, probabilities[:, positive])
    return {
        "accuracy": metrics.accuracy_score(labels, predicted),
        "f1": f1,
        "balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted),
        "auroc": auroc,
    }


def sample(classes, size=199):
    """With unequal classes, and ties among the probabilities."""
    random = np.random.default_rng(classes)
    labels = random.choice(classes, size, p=random.dirichlet([9] * classes))
    weights = random.integers(1, 5, (size, classes)) + np.eye(classes)[labels]
    return labels, weights / weights.sum(1, keepdims=True)


def test_a_run_takes_every_measure_of_its_target_and_no_other(packed):
    for name in CLASS_MEASURES:
        check_selectable(settings_with(report={"metric": name}), packed)
    for name, message in (("aurok", "auroc"), ("c_index", "no measure of this dataset's target")):
        with pytest.raises(UserError, match=message):
            check_selectable(settings_with(report={"metric": name}), packed)


@pytest.mark.parametrize(("classes", "positive"), TASKS)
def test_scores_are_scikit_learn_s(classes, positive):
    labels, probabilities = sample(classes)
    scores, predicted = score(labels, probabilities, positive), probabilities.argmax(1)
    expected = by_scikit_learn(labels, probabilities, positive)
    assert {name: scores.of(name) for name in CLASS_MEASURES} == pytest.approx(expected)
    assert scores.loss == pytest.approx(metrics.log_loss(labels, probabilities))
    assert scores.confusion == metrics.confusion_matrix(labels, predicted).tolist()
    assert recalls(scores.confusion) == pytest.approx(
        metrics.recall_score(labels, predicted, average=None)
    )


@pytest.mark.parametrize(("classes", "positive"), TASKS)
def test_chance_is_the_best_constant_answer(classes, positive):
    labels = sample(classes)[0]
    constants = [np.tile(answer, (len(labels), 1)) for answer in np.eye(classes)]
    expected = [by_scikit_learn(labels, constant, positive) for constant in constants]
    for name, measure in CLASS_MEASURES.items():
        best = max(by_name[name] for by_name in expected)
        assert measure.chance(np.bincount(labels), positive) == pytest.approx(best)


def test_an_absent_class_is_left_out_of_the_means():
    labels, probabilities = sample(4)
    labels, probabilities = labels[labels != 2], probabilities[labels != 2]
    scores, predicted = score(labels, probabilities, None), probabilities.argmax(1)
    areas = [metrics.roc_auc_score(labels == c, probabilities[:, c]) for c in (0, 1, 3)]
    with warnings.catch_warnings(action="ignore"):
        balanced = metrics.balanced_accuracy_score(labels, predicted)
    assert scores.auroc == pytest.approx(np.mean(areas))
    assert scores.balanced_accuracy == pytest.approx(balanced)


def test_an_undefined_measure_is_left_out_of_means_and_selection():
    negatives = score(np.zeros(4, int), np.array([[0.9, 0.1]] * 4), 1)
    assert (negatives.f1, negatives.auroc, negatives.accuracy) == (None, None, 1)
    assert [CLASS_MEASURES[name].chance([4, 0], 1) for name in ("f1", "auroc")] == [None, None]
    mixed = score(*sample(2), 1)
    alone = Checkpoint(step=1, losses={}, validation={"a": negatives})
    both = Checkpoint(step=2, losses={}, validation={"a": negatives, "b": mixed})
    assert both.mean_validation("f1") == mixed.f1
    assert best_checkpoint([alone, both], "f1") is both
    assert best_checkpoint([alone], "f1") is None


def test_settings_without_a_metric_name_experiments_as_the_release_did():
    released = {"selection": "training-domain", "select_by": "f1", "part": "all"}
    assert ReportSettings().identity() == released
    assert ReportSettings(metric="auroc").identity() != released
    assert ReportSettings(metric="auroc", select_by="own").selection_metric == "auroc"


def test_a_run_without_the_selecting_measure_is_trained_again_under_its_key(packed):
    record = train(packed)[0]
    stored = StoredRun.of(packed, record.spec.key)
    RunRecord.read(RELEASED / "record.json").model_copy(update={"spec": record.spec}).write(
        stored.record
    )
    needs = Needs.of(settings_with(report={"select_by": "auroc"}))
    assert stored.is_done(Needs(metric="accuracy"))
    assert not stored.is_done(needs)
    assert result_of(train(packed, report={"select_by": "auroc"})[0]) == result_of(record)
    assert stored.is_done(needs)


@pytest.mark.parametrize("released", [False, True])
def test_zeros_anywhere_in_the_predictions_are_noticed(packed, released):
    stored = StoredRun.of(packed, train(packed)[0].spec.key)
    whole = (RELEASED / "predictions.parquet" if released else stored.predictions).read_bytes()
    for start in [*range(0, len(whole) - 200, 23), len(whole) - 200]:
        stored.predictions.write_bytes(whole[:start] + bytes(200) + whole[start + 200 :])
        assert stored.finished() is None
        with pytest.raises(DamagedFile, match="is damaged"):
            read_predictions(stored.predictions)
    stored.predictions.write_bytes(whole)
    assert stored.finished()


def test_one_changed_bit_is_noticed_and_an_unchanged_file_is_read_once(packed, monkeypatch):
    stored = StoredRun.of(packed, train(packed)[0].spec.key)
    is_whole, reads = integrity.is_whole, []
    monkeypatch.setattr(integrity, "_SETTLED_SECONDS", -1)
    monkeypatch.setattr(integrity, "is_whole", lambda data: reads.append(1) or is_whole(data))
    assert stored.finished() == stored.finished() is not None
    assert len(reads) == 1
    content = bytearray(stored.predictions.read_bytes())
    content[len(content) // 3] ^= 1
    stored.predictions.write_bytes(content)
    assert stored.finished() is None


def test_a_released_file_that_cannot_be_decoded_leaves_its_run_unfinished(packed):
    stored = StoredRun.of(packed, train(packed)[0].spec.key)
    whole = (RELEASED / "predictions.parquet").read_bytes()
    stored.predictions.write_bytes(whole[:4] + b"\xff" * 40 + whole[44:])
    with pytest.raises(DamagedFile):
        stored.read_predictions()
    assert stored.finished() is None
