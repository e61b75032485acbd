"""Whole runs in one process."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.metrics import f1_score
from small import packed_workspace, result_of, settings_with, train, with_own_store

from histodg._util.images import decode, encode
from histodg.models import BACKBONES
from histodg.planning.specs import plan_runs
from histodg.runs.predictions import probabilities_of
from histodg.runs.store import StoredRun
from histodg.shards.index import Location, read_index
from histodg.shards.reader import open_reader
from histodg.sources.simulator import Simulator
from histodg.sweep.executor import train_runs
from histodg.targets.classes import CLASS_MEASURES
from histodg.training.evaluation import Diverged, Evaluator
from histodg.training.loop import Trainer
from histodg.training.parts.swad import Swad


def test_a_run_scores_each_held_out_patch_once_unaugmented_where_selection_needs_it(packed):
    record, predictions = train(packed, train={"steps": 11, "keep_weights": True})
    assert [checkpoint.step for checkpoint in record.checkpoints] == [2, 4, 6, 8, 10, 11]
    best = {
        metric: max(record.checkpoints, key=lambda c: c.mean_validation(metric)).step
        for metric in CLASS_MEASURES
    }
    assert record.chosen_step == best["f1"]
    scored = {checkpoint.step for checkpoint in record.checkpoints if checkpoint.held_out}
    assert scored == set(predictions["step"]) == {*best.values(), 11}

    index = read_index(Location.of(packed, "demo"))
    held_out = index.patches[index.patches["domain"] == "site_a"]
    chosen = predictions[predictions["step"] == record.chosen_step]
    assert chosen["key"].tolist() == held_out["key"].tolist()
    assert record.held_out["site_a"].f1 == pytest.approx(
        f1_score(chosen["label"], chosen["p1"] > chosen["p0"])
    )

    weights = load_file(StoredRun.of(packed, record.spec.key).weights)
    backbone, reader = BACKBONES["tiny"].build(), open_reader(index)
    backbone.load_state_dict({n: weights[f"backbone.{n}"] for n in backbone.state_dict()})
    features = backbone(
        backbone.prepare(torch.tensor(np.stack([*map(reader.image, held_out.index)])))
    )
    logits = features @ weights["head.weight"].T + weights["head.bias"]
    assert probabilities_of(chosen) == pytest.approx(logits.softmax(1).detach().numpy(), abs=1e-5)


def with_another_site_a(domain):
    patches = list(Simulator(settings_with().simulator).patches_of(domain))
    if domain != "site_a":
        return patches
    return [replace(p, image=encode(255 - decode(p.image))) for p in patches[:40]]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["CORAL+RandStainNA+SWAD", "Macenko"])
def test_the_held_out_domain_has_no_influence(packed, tmp_path, method):
    other = packed_workspace(tmp_path / "other", with_another_site_a)
    first, second = (train(workspace, algorithms=[method])[0] for workspace in (packed, other))
    assert first.held_out != second.held_out
    assert first.chosen_step == second.chosen_step
    for ours, theirs in zip(first.checkpoints, second.checkpoints, strict=True):
        assert (ours.losses, ours.validation) == (theirs.losses, theirs.validation)


def interrupt_at(monkeypatch, steps):
    step, taken = Trainer.step, []

    def counted(self, *batch):
        if len(taken) == steps:
            raise KeyboardInterrupt
        taken.append(1)
        return step(self, *batch)

    monkeypatch.setattr(Trainer, "step", counted)
    return taken


@pytest.mark.slow
@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize("method", ["StainAug", "GroupDRO+HEDJitter+SWAD"])
def test_an_interrupted_run_resumes_to_the_same_result(
    packed, tmp_path, monkeypatch, method, damaged
):
    changes = {"algorithms": [method], "train": {"steps": 12}, "hparams": {"dropout": 0.1}}
    record, predictions = train(with_own_store(packed, tmp_path / "undisturbed"), **changes)
    with monkeypatch.context() as patched:
        interrupt_at(patched, 9)
        with pytest.raises(KeyboardInterrupt):
            train(packed, **changes)
    checkpoint = StoredRun.of(packed, record.spec.key).checkpoint
    if damaged:
        checkpoint.write_bytes(checkpoint.read_bytes()[:-100])
    taken = interrupt_at(monkeypatch, None)
    resumed, resumed_predictions = train(packed, **changes)
    assert len(taken) == (12 if damaged else 4)
    assert result_of(resumed) == result_of(record)
    assert resumed_predictions.equals(predictions)
    assert not checkpoint.exists()


@pytest.mark.parametrize("file", ["record", "predictions"])
def test_a_finished_run_is_repeated_only_if_its_files_are_damaged(packed, monkeypatch, file):
    record = train(packed)[0]
    taken = interrupt_at(monkeypatch, None)
    assert (train(packed)[0], len(taken)) == (record, 0)
    path = getattr(StoredRun.of(packed, record.spec.key), file)
    path.write_bytes(path.read_bytes()[:-50])
    assert (result_of(train(packed)[0]), len(taken)) == (result_of(record), 6)


def test_a_diverged_run_is_recorded_and_the_others_go_on(packed):
    settings = settings_with(algorithms=["SD", "ERM"], hparams={"penalty_weight": 1e300})
    specs = plan_runs(settings, packed)
    train_runs(specs, settings, packed, workers=1)
    records = [StoredRun.of(packed, spec.key).finished() for spec in specs]
    assert [record.status for record in records] == ["diverged"] * 3 + ["finished"] * 3
    assert (records[0].chosen_step, records[0].held_out) == (None, {})


def test_held_out_predictions_that_overflow_do_not_stop_training(packed, monkeypatch):
    def overflow(self):
        raise Diverged

    monkeypatch.setattr(Evaluator, "held_out", overflow)
    record = train(packed, sweep={"leave_one_domain_out": True})[0]
    assert (record.status, record.held_out, len(record.checkpoints)) == ("diverged", {}, 3)


def test_leave_one_domain_out_adds_pairs_and_scores_every_checkpoint(packed):
    record = train(packed, 3, sweep={"leave_one_domain_out": True})[0]
    assert [list(c.held_out) for c in record.checkpoints] == [["site_a", "site_b"]] * 3
    assert list(record.checkpoints[0].validation) == ["site_c"]


def test_a_split_by_patch_is_recorded_as_a_warning(packed):
    assert train(packed)[0].warnings == []
    assert "site_b is split by patch" in train(packed, split={"by": "patch"})[0].warnings[0]


@pytest.mark.parametrize(
    ("losses", "first", "last"),
    [
        ([9, 5, 1, 1, 1, 2, 1, 2, 2, 2, 2, 2, 2, 0, 0], 5, 14),
        ([9, 5, 1, 1, 1, 2, 2], 5, 14),
        ([5, 4, 3, 2], 7, 8),
    ],
)
def test_swad_averages_every_step_of_the_valley(losses, first, last):
    swad = Swad()
    for checkpoint, loss in enumerate(losses):
        for step in (2 * checkpoint + 1, 2 * checkpoint + 2):
            swad.after_step(step, {"w": torch.tensor(step**2.0)})
        swad.after_validation(loss)
        if swad.ended:
            break
    span = swad.result()
    assert (span.first, span.last) == (first, last)
    assert span.mean["w"].item() == pytest.approx(np.mean(np.arange(first, last + 1) ** 2))
