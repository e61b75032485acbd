"""HeadFirst, Averaged, ComBat, T3A and Robust, each beside its formula or an outside reference."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from small import packed_workspace, result_of, settings_with, train, with_own_store
from small_vits import write_vit
from test_training import interrupt_at, with_another_site_a

from histodg._util.yaml_text import read_yaml
from histodg.algorithms.distributed import World, on_cpu_ranks
from histodg.config import parse_settings
from histodg.errors import UserError
from histodg.planning.applicability import inapplicable_reasons
from histodg.planning.methods import Method
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.robust import describe_recipe
from histodg.planning.specs import plan_runs
from histodg.runs.predictions import probabilities_of, read_predictions
from histodg.runs.store import StoredRun
from histodg.training.history import History
from histodg.training.parts.combat import site_corrections
from histodg.training.parts.t3a import prototype_logits
from histodg.training.runner import Runner


def trainer_of(workspace, method, **changes):
    settings = settings_with(algorithms=[method], **changes)
    return Runner(settings, workspace, World()).prepare(plan_runs(settings, workspace)[0])[0]


def trajectory(trainer):
    """The weights before the first step, and after each."""

    def weights():
        return {name: t.clone() for name, t in trainer.learner.trained_weights().items()}

    states = [weights()]
    for batch in trainer.data.batches(range(trainer.spec.protocol.steps)):
        trainer.step(*batch)
        states.append(weights())
    return states


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("averaged+lora+headfirst", "ERM+LoRA+HeadFirst+Averaged"),
        ("t3a+ScannerAug+CORAL+hedjitter+combat", "CORAL+HEDJitter+ScannerAug+ComBat+T3A"),
        ("erm+robust+LoRA", "Robust"),
        ("tiny+Robust", "Robust+tiny"),
        ("Robust+CORAL+StainAug", "CORAL+Robust+StainAug"),
    ],
)
def test_a_method_has_one_spelling(typed, name):
    assert Method.parse(typed).name == name
    assert Method.parse(name) == Method.parse(typed)


def test_two_kinds_of_averaging_are_refused():
    with pytest.raises(UserError, match="more than one averaging: SWAD and Averaged"):
        Method.parse("SWAD+Averaged")


def test_parts_that_need_features_or_fine_tuning_are_not_applicable(packed):
    methods = ["ERM", "LoRA", "HeadFirst", "ComBat", "T3A", "Averaged"]
    frozen = settings_with(algorithms=methods, train={"frozen": True})
    assert list(inapplicable_reasons(frozen, packed)) == ["ERM+HeadFirst", "ERM+LoRA"]
    assert list(inapplicable_reasons(settings_with(algorithms=methods), packed)) == ["ERM+ComBat"]


def test_the_head_has_its_own_rate_only_where_it_is_asked_for(packed):
    def rate(method, **changes):
        spec = plan_runs(settings_with(algorithms=[method], **changes), packed)[0]
        return spec.hparams.get("head_lr")

    assert [rate("ERM"), rate("HeadFirst"), rate("ERM", hparams={"head_lr": 0.5})] == [
        None,
        1e-3,
        0.5,
    ]


def test_head_first_holds_the_backbone_for_a_tenth_of_the_run(packed):
    states = trajectory(trainer_of(packed, "HeadFirst", train={"steps": 20}))
    moved = [{n.split(".")[0] for n in s if not s[n].equal(states[0][n])} for s in states[:4]]
    assert moved == [set(), {"head"}, {"head"}, {"head", "backbone"}]


def test_averaged_keeps_the_mean_of_erms_weights(packed, monkeypatch):
    states = trajectory(trainer_of(packed, "ERM"))
    trainer = trainer_of(packed, "Averaged", hparams={"average_after_share": 0.5})
    kept, add = {}, History.add

    def keeping(history, checkpoint, weights):
        kept[checkpoint.step] = {name: tensor.clone() for name, tensor in weights.items()}
        add(history, checkpoint, weights)

    monkeypatch.setattr(History, "add", keeping)
    trainer.run(packed.root / "checkpoint")
    for step, steps in {2: [2], 4: [4], 6: [4, 5, 6]}.items():
        for name, tensor in kept[step].items():
            mean = torch.stack([states[s][name].float() for s in steps]).mean(0)
            torch.testing.assert_close(tensor.float(), mean)


def test_averaged_scores_the_held_out_domain_with_the_mean(packed):
    every = {"train": {"eval_every": 6}}
    plain, averaged = (train(packed, algorithms=[m], **every)[1] for m in ("ERM", "Averaged"))
    late = train(packed, algorithms=["Averaged"], hparams={"average_after_share": 1}, **every)[1]
    assert late.equals(plain) and not averaged.equals(plain)


def test_t3a_follows_its_formula():
    random = np.random.default_rng(0)
    features, rows = random.normal(size=(40, 5)), random.normal(size=(3, 5))
    logits = features @ rows.T + [0, 0.5, -50]  # the last class is never the answer
    chances = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    entropy = -(chances * np.log(chances)).sum(1)
    prototypes = []
    for label, row in enumerate(rows):
        members = sorted(np.flatnonzero(logits.argmax(1) == label), key=lambda i: entropy[i])
        total = sum(v / np.linalg.norm(v) for v in [row, *features[members[:4]]])
        prototypes.append(total / np.linalg.norm(total))
    found = prototype_logits(*map(torch.tensor, (features, logits, rows)), supports=4)
    np.testing.assert_allclose(found, features @ np.transpose(prototypes))


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["ERM", "MTL", "SagNet"])
def test_t3a_changes_predictions_and_not_training(packed, rule):
    plain, adapted = (train(packed, algorithms=[m])[0] for m in (rule, f"{rule}+T3A"))
    assert [c.losses for c in plain.checkpoints] == [c.losses for c in adapted.checkpoints]
    assert plain.checkpoints[-1].held_out != adapted.checkpoints[-1].held_out
    assert adapted.uses_test_batches


def sites():
    random = np.random.default_rng(0)
    return {
        name: torch.tensor(
            random.normal(random.normal(size=30), random.uniform(0.5, 2, 30), (count, 30))
        )
        for name, count in {"a": 12, "b": 40, "c": 7}.items()
    }


def test_combat_agrees_with_neurocombat():
    from neuroCombat import neuroCombat

    data = sites()
    names = pd.DataFrame({"site": [name for name, rows in data.items() for _ in rows]})
    expected = neuroCombat(torch.cat([*data.values()]).T.numpy(), names, "site")["data"].T
    corrections = site_corrections(data, list(data))
    found = torch.cat([corrections[name](rows) for name, rows in data.items()])
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_combat_survives_constant_features_and_names_a_site_of_one():
    data = sites()
    for rows in data.values():
        rows[:, 0] = 3
    data["c"][:, 1] = 0
    corrected = site_corrections(data, ["a", "b"])["c"](data["c"])
    assert corrected.isfinite().all() and (corrected[:, 0] == 3).all()
    with pytest.raises(UserError, match="c has fewer"):
        site_corrections({**data, "c": data["c"][:1]}, ["a", "b"])


@pytest.mark.slow
def test_combat_lets_the_held_out_domain_change_nothing_in_training(packed, tmp_path):
    other = packed_workspace(tmp_path / "other", with_another_site_a)
    run = partial(train, algorithms=["ComBat+HEDJitter"], train={"frozen": True, "views": 1})
    first, second = run(packed)[0], run(other)[0]
    for ours, theirs in zip(first.checkpoints, second.checkpoints, strict=True):
        assert (ours.losses, ours.validation) == (theirs.losses, theirs.validation)
    plain = run(packed, algorithms=["HEDJitter"])[0]
    assert first.uses_test_batches and first.held_out != plain.held_out


def test_robust_brings_what_the_user_has_not_set(packed):
    def robust(name="Robust", **changes):
        params = read_yaml(packed.params)
        params["train"].update(changes)
        settings = parse_settings({**params, "algorithms": [name]})
        resolved = ResolvedMethod.of(name, settings, packed)
        note = describe_recipe(name, settings.train, resolved.train)
        return plan_runs(settings, packed)[0], note

    spec, note = robust()
    assert (spec.backbone, spec.protocol.input_size) == ("facebook/dinov2-small", 112)
    assert spec.hparams["lora_rank"] == 16 and "train.steps=150" in note
    spec, note = robust(steps=7)
    assert spec.protocol.steps == 7 and note.endswith("It keeps your train.steps=7.")
    spec, _ = robust(steps=160, borders="black", backbone="tiny")
    assert (spec.protocol.steps, spec.protocol.borders, spec.backbone) == (160, "black", "tiny")
    spec, _ = robust("Robust+tiny")
    assert (spec.backbone, spec.protocol.input_size) == ("tiny", None)
    assert "lora_rank" not in spec.hparams and spec.protocol.zero_head


def on_ranks(workspace, changes, world):
    settings = settings_with(**changes)
    spec = plan_runs(settings, workspace)[0]
    Runner(settings, workspace, world).train(spec)
    return spec.key


@pytest.mark.slow
def test_all_parts_together_resume_exactly_and_agree_on_two_processes(
    packed, tmp_path, monkeypatch
):
    changes = {
        "algorithms": ["CORAL+Robust+HeadFirst+T3A"],
        "train": {
            "backbone": write_vit(tmp_path / "vit", "timm"),
            "steps": 10,
            "keep_weights": True,
        },
        "hparams": {"t3a_supports": 1000},
    }
    alone = with_own_store(packed, tmp_path / "alone")
    record, predictions = train(alone, **changes)
    kept = load_file(StoredRun.of(alone, record.spec.key).weights)
    assert all("lora_" in name or name.startswith("head.") for name in kept)

    with monkeypatch.context() as patched:
        interrupt_at(patched, 7)
        with pytest.raises(KeyboardInterrupt):
            train(packed, **changes)
    assert result_of(train(packed, **changes)[0]) == result_of(record)

    shared = with_own_store(packed, tmp_path / "shared")
    StoredRun.of(shared, record.spec.key).folder.mkdir(parents=True)
    key, _ = on_cpu_ranks(2, partial(on_ranks, shared, changes))
    found = read_predictions(StoredRun.of(shared, key).predictions)
    np.testing.assert_allclose(probabilities_of(found), probabilities_of(predictions), atol=1e-3)
