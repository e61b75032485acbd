"""Runs on bags of features."""

from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from generated_slides import add_slides, generate_slides
from small import REPOSITORY, result_of, with_own_store
from small_bags import bag_settings, bag_workspace, outputs_after_training, samples, trainer_of

from histodg.algorithms import ALGORITHMS
from histodg.algorithms.distributed import World, on_cpu_ranks
from histodg.errors import UserError
from histodg.planning.applicability import inapplicable_reasons
from histodg.planning.specs import plan_features, plan_runs
from histodg.runs.obstacles import NEEDS_IMAGES
from histodg.runs.store import StoredRun
from histodg.shards.splits import split_bags
from histodg.shards.streaming import Cache, StreamingReader
from histodg.sweep.request import SLIDES_SETTINGS
from histodg.training import loop, runner
from histodg.training.runner import Runner
from histodg.workspace.template import create_workspace

RULES = [name for name, rule in ALGORITHMS.items().items() if not rule.needs_pixels]
GUIDE = (REPOSITORY / "docs" / "guides" / "plugins.md").read_text("utf-8")
PLUG_IN = GUIDE.partition("# plugins/max_pooling.py")[2].partition("```")[0]


@pytest.fixture(scope="module")
def _packed_bags(tmp_path_factory):
    return bag_workspace(tmp_path_factory.mktemp("bags") / "workspace")


@pytest.fixture
def bags(_packed_bags, tmp_path):
    return with_own_store(_packed_bags, tmp_path)


def train(workspace, settings):
    spec = plan_runs(settings, workspace)[0]
    with StoredRun.of(workspace, spec.key).claim():
        return Runner(settings, workspace, World()).train(spec)


def key(workspace, **changes):
    return plan_runs(bag_settings(**changes), workspace)[0].key


@pytest.mark.parametrize(
    ("method", "pooling"), [("ERM", "attention"), ("ERM", "mean"), ("ERM+ComBat", "attention")]
)
def test_a_run_learns_what_a_few_rows_show(bags, method, pooling):
    record = train(bags, bag_settings(method, steps=60, eval_every=60, pooling=pooling))
    assert record.held_out["a"].auroc > 0.9 and record.held_out["a"].patches == 20


def test_combat_removes_the_sites_shift_from_training_and_scoring(bags):
    def shift(method):
        data = trainer_of(bags, bag_settings(method, {"batch_size": 16})).data
        b, c = (own[own[..., -1] > 0][:, -2].mean() for own in data.batch(0)[0])
        a, also_c = (f.mean(0) for f in data.unaugmented([data.rows["a"], data.rows["c"]]))
        return abs(b - c), (a - also_c).norm()

    for plain, corrected in zip(shift("ERM"), shift("ERM+ComBat"), strict=True):
        assert corrected < plain / 3


@pytest.mark.slow
def test_every_rule_gives_the_same_on_three_processes_as_on_one(bags):
    def without_warm_up(rule):
        names = [n for n in ALGORITHMS[rule].hyperparameters if n.endswith("warmup_steps")]
        return dict.fromkeys(names, 1) | {"dropout": 0.1}

    # With a batch of 2, one process has no share.
    methods = {rule: without_warm_up(rule) for rule in RULES} | {"ERM+T3A": {"batch_size": 2}}
    work = partial(outputs_after_training, bags, methods)
    alone = work(World())
    for shared in on_cpu_ranks(3, work):
        assert not [m for m in methods if not np.allclose(shared[m], alone[m], 0, 1e-6)]
    assert not np.allclose(alone["ERM"], alone["CORAL"], atol=1e-6)


def test_a_resumed_run_ends_as_an_uninterrupted_one(bags, monkeypatch):
    settings = bag_settings("Mixup", steps=6)
    expected, save = result_of(train(bags, settings)), loop.save_checkpoint

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(loop, "save_checkpoint", save_and_stop)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(bags, settings)
    assert result_of(train(bags, settings)) == expected


@pytest.mark.parametrize("machine", [{"cache_gb": 0}, {"cache_gb": 1e-5, "loader_workers": 1}])
def test_bags_on_disk_give_what_bags_in_memory_give(bags, machine):
    assert result_of(train(bags, bag_settings(**machine))) == result_of(train(bags, bag_settings()))


def test_streamed_bags_give_what_local_ones_give(bags, tmp_path, monkeypatch):
    def streamed(index, *_):
        files = {s.md5: index.location.shards / s.path for s in index.description.shards}
        remote = Mock(read=lambda md5, start, stop, *_: files[md5].read_bytes()[start:stop])
        return StreamingReader(
            index, set(range(len(files))), remote, Cache(tmp_path / "c", 100_000)
        )

    expected = result_of(train(bags, bag_settings()))
    monkeypatch.setattr(runner, "open_or_stream", streamed)
    for gigabytes in 0, 1:
        assert result_of(train(bags, bag_settings(cache_gb=gigabytes))) == expected


def test_training_takes_part_of_a_bag_and_scoring_all_of_it(bags):
    trainer, stored = trainer_of(bags, bag_settings(bag_size=5)), list(samples())
    batch, taken = trainer.data.batch(0)[0], trainer.data.batch_rows(0)
    assert batch.shape[2] == 5
    for padded, sample in zip(batch.flatten(0, 1), taken.ravel(), strict=True):
        whole = {tuple(row) for row in stored[sample].bag.features.tolist()}
        part = {tuple(row[:-1]) for row in padded.tolist() if row[-1]}
        assert part <= whole and len(part) == min(5, len(whole))
    pool = trainer.encoder.network.whole
    alone = torch.cat([pool([torch.from_numpy(s.bag.features)]).features for s in stored[:20]])
    expected = trainer.learner.predict(alone).softmax(1)
    np.testing.assert_allclose(trainer.evaluator.held_out()["a"], expected, atol=1e-6)


def test_mixup_blends_the_pooled_features(bags):
    trainer, seen = trainer_of(bags, bag_settings("Mixup", {"alpha": 50.0})), []
    model = trainer.learner.model
    model.backbone.register_forward_hook(lambda _, inputs, pooled: seen.append(pooled))
    model.head.register_forward_hook(lambda _, inputs, logits: seen.append(inputs[0]))
    trainer.step(*trainer.data.batch(0))
    (b, c), blends = seen[0].unflatten(0, (2, 3)), seen[1]
    for blend in blends:
        share = ((blend - b) * (c - b)).sum() / (c - b).square().sum()
        torch.testing.assert_close(blend, b.lerp(c, share))
        assert 0.2 < share < 0.8


@pytest.mark.slow
def test_bags_of_one_train_and_a_run_that_sees_few_of_them_says_so(tmp_path):
    workspace = bag_workspace(tmp_path / "w", samples(largest=1, slides=300))
    record = train(workspace, bag_settings(steps=40, eval_every=40))
    assert record.held_out["a"].auroc > 0.95
    assert "draws only 240 of its" in record.warnings[0]


@pytest.mark.slow
def test_slides_train_on_their_views_and_are_scored_plain(tmp_path):
    workspace = create_workspace(tmp_path / "study")
    generate_slides(tmp_path / "slides", across=2)
    add_slides(workspace, tmp_path / "slides")
    methods = ["HEDJitter", "ARM", "Robust", "ERM+LoRA"]
    settings = bag_settings(methods, backbone="tiny", views=1)
    settings = settings.model_copy(update={"dataset": "mine"})
    assert sorted(inapplicable_reasons(settings, workspace)) == sorted(methods[1:])
    data = trainer_of(workspace, settings).data
    rows = [row[:-1] for step in range(4) for row in data.batch(step)[0].flatten(0, 2) if row[-1]]
    trained = np.concatenate([*map(data.training_rows, data.spec.training_domains)])
    views = [
        {tuple(r) for bag in data.bags.whole(v[trained]) for r in bag.tolist()} for v in data.views
    ]
    seen = {tuple(row.tolist()) for row in rows}
    assert seen <= views[0] | views[1] and seen - views[0] and seen - views[1]
    record = train(workspace, settings)
    assert record.embedding_seconds and any("tiny" in warning for warning in record.warnings)


def test_only_settings_that_bear_on_bags_are_in_the_key(bags):
    for name, value in {
        "backbone": "no-such-file.safetensors",
        "frozen": True,
        "views": 7,
        "input_size": 64,
        "standardize": "patch",
        "borders": "mirror",
        "precision": "bfloat16",
        "pooling": "Attention",
        "split": {"by": "patch"},
    }.items():
        assert key(bags, **{name: value}) == key(bags), name
    assert len({key(bags), key(bags, pooling="mean"), key(bags, bag_size=9)}) == 3
    assert plan_features(plan_runs(bag_settings(), bags), bag_settings(), bags) == []


def test_a_plug_in_pooling_trains_and_its_code_is_in_the_key(tmp_path):
    keys = set()
    for dropout in 0.1, 0.2:
        workspace = bag_workspace(tmp_path / str(dropout))
        (workspace.plugins / "max.py").write_text(PLUG_IN.replace("0.25", str(dropout)))
        record = train(workspace, bag_settings(pooling="max"))
        assert record.status == "finished"
        keys.add(record.spec.key)
    assert len(keys) == 2
    with pytest.raises(UserError, match="attention"):
        key(workspace, pooling="atention")


def test_methods_that_need_pixels_are_not_applicable(bags):
    methods = ["ARM", "CORAL+Macenko", "ERM+ScannerAug", "ERM+tiny", "Robust", "SSL", "StainAug"]
    settings = bag_settings(["ERM", *methods])
    assert inapplicable_reasons(settings, bags) == dict.fromkeys(methods, NEEDS_IMAGES)
    assert {spec.method for spec in plan_runs(settings, bags)} == {"ERM"}
    with pytest.raises(UserError, match="SSL needs pixels, and this dataset holds only stored"):
        plan_runs(bag_settings("SSL"), bags)


def test_the_preset_holds_every_rule_that_applies():
    assert sorted(SLIDES_SETTINGS["algorithms"]) == sorted([*RULES, "Probe"])


def test_a_patient_stays_on_one_side_whatever_split_by_says(bags):
    aside = trainer_of(bags, bag_settings(split={"by": "patch"})).data.aside
    assert aside.any() and (aside[::2] == aside[1::2]).all()


@pytest.mark.parametrize("trial", range(3))
def test_the_only_patient_of_a_class_trains(trial):
    labels, groups = np.array([0, 0, 0, 0, 0, 1, 1]), np.array([*"aabbcdd"])
    split = split_bags("x", labels, groups, 0.2, trial)
    assert set(groups[split.aside]) in ({"a"}, {"b"}, {"c"})
    assert not set(groups[split.aside]) & set(groups[~split.aside])
    assert "too few patients of one class" in split.warning


def test_a_site_with_one_patient_a_class_is_refused():
    with pytest.raises(UserError, match="'x' has too few patients"):
        split_bags("x", np.array([0, 0, 1, 1]), np.array([*"aabb"]), 0.2, 0)
