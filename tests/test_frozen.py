from dataclasses import replace

import numpy as np
import pytest
import torch
from small import packed_workspace, result_of, settings_with, train, with_own_store

from histodg._util.images import decode, encode
from histodg.algorithms import ALGORITHMS
from histodg.algorithms.distributed import World
from histodg.deploy import fit, load_model
from histodg.embedding.embedder import frozen_backbone
from histodg.embedding.store import read_features
from histodg.errors import UserError
from histodg.models import Backbone
from histodg.planning.applicability import inapplicable_reasons
from histodg.planning.specs import plan_features, plan_runs
from histodg.runs.features import store_of
from histodg.runs.predictions import probabilities_of
from histodg.runs.store import StoredRun
from histodg.shards.index import Location, read_index
from histodg.shards.reader import open_reader
from histodg.sources.simulator import Simulator
from histodg.sweep.executor import train_runs
from histodg.training.loop import Trainer
from histodg.training.runner import Runner

pytestmark = pytest.mark.slow

FROZEN = {"frozen": True, "views": 2}


def frozen(*algorithms, **changes):
    return settings_with(algorithms=list(algorithms), train={**FROZEN, **changes})


@pytest.fixture
def embedded(monkeypatch):
    """The number of patches in each pass through a backbone."""
    counts, prepare = [], Backbone.prepare

    def counting(self, pixels):
        if pixels.dtype == torch.uint8:
            counts.append(len(pixels))
        return prepare(self, pixels)

    monkeypatch.setattr(Backbone, "prepare", counting)
    return counts


def test_each_patch_is_embedded_once_for_all_runs_and_once_more_a_view(packed, embedded):
    patches = len(read_index(Location.of(packed, "demo")).patches)
    for settings, passes in [(frozen("ERM", "CORAL"), 1), (frozen("DANN", "StainAug"), 3)]:
        train_runs(plan_runs(settings, packed), settings, packed, workers=1)
        assert sum(embedded) == passes * patches
    stored = sorted(path.name for path in store_of(packed).glob("*.safetensors"))
    assert stored == plan_features(plan_runs(settings, packed), settings, packed)


def test_stored_features_are_the_backbone_s_and_views_differ(packed):
    settings = frozen("StainAug")
    runner, spec = Runner(settings, packed, World()), plan_runs(settings, packed)[0]
    trainer, index = runner.prepare(spec)
    domain = spec.training_domains[0]
    views = [f for part, f in runner.embed(spec).items() if part.domain == domain]
    rows, reader = trainer.data.rows[domain], open_reader(index)
    backbone = frozen_backbone(runner._resolve("StainAug").backbone)
    pixels = torch.from_numpy(np.stack([reader.image(row) for row in rows]))
    torch.testing.assert_close(views[0], backbone(backbone.prepare(pixels)))
    assert len(views) == 3 and not torch.allclose(views[1], views[2])

    used = set()
    for step in range(10):
        inputs, _ = trainer.data.batch(step)
        for features, row in zip(inputs[0], trainer.data.batch_rows(step)[0], strict=True):
            place = int(np.searchsorted(rows, row))
            (*_, view) = (n for n in range(3) if torch.equal(views[n][place], features))
            used.add(view)
    assert used == {0, 1, 2}


def test_every_rule_that_needs_no_pixels_trains_the_adapter(packed):
    settings = frozen(*ALGORITHMS)
    assert list(inapplicable_reasons(settings, packed)) == ["ARM"]
    specs = {spec.method: spec for spec in plan_runs(settings, packed)}
    assert set(specs) == set(ALGORITHMS) - {"ARM"}
    runner = Runner(settings, packed, World())
    for spec in specs.values():
        trainer, _ = runner.prepare(spec)
        before = trainer.encoder.network.layer.weight.clone()
        for step in range(6):
            assert trainer.step(*trainer.data.batch(step))["loss"].isfinite(), spec.method
        assert not torch.equal(before, trainer.encoder.network.layer.weight), spec.method
    with pytest.raises(UserError, match="ARM needs pixels"):
        plan_runs(frozen("ARM"), packed)


def test_rates_are_higher_and_warm_ups_keep_their_share_of_the_run(packed):
    tuned, adapted = (
        plan_runs(
            settings_with(algorithms=["EQRM"], sweep={"draws": 2}, train={**train, "steps": steps}),
            packed,
        )[-1].hparams
        for train, steps in [({}, 5000), (FROZEN, 500)]
    )
    assert adapted["warmup_steps"] == tuned["warmup_steps"] // 10
    assert adapted["quantile_lr"] == pytest.approx(20 * tuned["quantile_lr"], rel=1e-5)
    assert adapted["quantile"] == tuned["quantile"]


def with_the_first_domain_inverted(domain):
    simulator = Simulator(settings_with().simulator)
    for patch in simulator.patches_of(domain):
        inverted = replace(patch, image=encode(255 - decode(patch.image)))
        yield inverted if domain == simulator.info.domains[0] else patch


@pytest.mark.parametrize("method", ["CORAL", "RandStainNA"])
def test_the_held_out_domain_has_no_influence(packed, tmp_path, method):
    other = packed_workspace(tmp_path / "other", with_the_first_domain_inverted)
    first, second = (train(w, algorithms=[method], train=FROZEN)[0] for w in (packed, other))
    assert first.held_out != second.held_out
    for one, another in zip(first.checkpoints, second.checkpoints, strict=True):
        assert (one.losses, one.validation) == (another.losses, another.validation)


def test_an_interrupted_run_resumes_and_damaged_features_are_made_again(
    packed, tmp_path, monkeypatch, capsys
):
    changes = {"algorithms": ["IRM+HEDJitter"], "train": FROZEN}
    expected, _ = train(with_own_store(packed, tmp_path / "whole"), **changes)
    step = Trainer.step

    def failing(self, *batch):
        if self.learner.steps == 5:
            raise KeyboardInterrupt
        return step(self, *batch)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Trainer, "step", failing)
        train(packed, **changes)
    cut, flipped, *_ = sorted(store_of(packed).glob("*site_b*.safetensors"))
    cut.write_bytes(cut.read_bytes()[:-9])
    flipped.write_bytes(flipped.read_bytes()[:-4] + b"\x01\x02\x03\x04")
    assert result_of(train(packed, **changes)[0]) == result_of(expected)
    said = capsys.readouterr().err
    assert "resuming at step 4" in said and said.count("damaged, so they are made again") == 2


def test_newer_features_are_refused(packed):
    train(packed, train=FROZEN)
    path = next(store_of(packed).glob("*.safetensors"))
    path.write_bytes(path.read_bytes().replace(b'"histodg":"1 ', b'"histodg":"2 '))
    with pytest.raises(UserError, match="Upgrade histodg"):
        read_features(path)


def test_a_fitted_model_carries_its_backbone_and_agrees_with_validation(packed, tmp_path):
    settings = frozen("CORAL+Macenko")
    fit("CORAL+Macenko", settings, packed).save(tmp_path / "model.safetensors")
    model = load_model(tmp_path / "model.safetensors")
    trainer, index = Runner(settings, packed, World()).prepare(model.card.spec)
    domain, scores = next(iter(model.card.validation.items()))
    rows = trainer.data.validation_rows(domain)
    predicted = model.predict(map(open_reader(index).image, rows))
    loss = -np.log(predicted[np.arange(len(rows)), trainer.data.labels[rows]]).mean()
    assert loss == pytest.approx(scores.loss, abs=1e-4)


def test_two_ranks_share_the_embedding_and_agree_with_one(packed, tmp_path):

    from histodg.runs.predictions import read_predictions

    _, expected = train(with_own_store(packed, tmp_path / "one"), algorithms=["MMD"], train=FROZEN)
    settings = frozen("MMD", processes=2)
    spec = plan_runs(settings, packed)[0]
    train_runs([spec], settings, packed)
    found = read_predictions(StoredRun.of(packed, spec.key).predictions)
    np.testing.assert_allclose(probabilities_of(found), probabilities_of(expected), atol=1e-3)
