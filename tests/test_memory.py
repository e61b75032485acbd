"""Activation checkpointing, freeing finished runs, and the advice when memory runs out."""

import gc
import weakref
from functools import partial

import pytest
import timm
import torch
from small import settings_with, train
from small_vits import write_vit

from benchmarks.activations import step_bytes
from histodg._util.memory import advising
from histodg.algorithms import ALGORITHMS, Learner
from histodg.algorithms.distributed import World, on_cpu_ranks
from histodg.algorithms.precision import features_in
from histodg.errors import UserError
from histodg.hyperparameters import SHARED, draw_values
from histodg.models import (
    LORA_SPACE,
    Backbone,
    BackboneSource,
    resolve_backbone,
    trainable_backbone,
)
from histodg.models.timm_models import wrap
from histodg.training.loop import Trainer
from histodg.training.memory import embedding_advice, training_advice


def small(architecture, lora=False, **layout):
    def build():
        return wrap(timm.create_model(architecture, num_classes=0, **layout))

    return BackboneSource(build, "", lora=lora)


def vit(lora=False, depth=2):
    layout = {"img_size": 32, "pretrained_cfg_overlay": {"input_size": (3, 32, 32)}}
    return small("test_vit", lora, depth=depth, **layout)


def weights_after(source, rule, recomputed, world=None, **changes):
    world, rule = world or World(), ALGORITHMS[rule]
    hparams = draw_values({**SHARED, **LORA_SPACE, **rule.hyperparameters}, 0, 0) | changes
    torch.manual_seed(0)
    backbone = trainable_backbone(source, hparams, recomputed).double()
    sizes = {"features": backbone.features, "classes": 2, "domains": 2}
    learner = Learner(rule, backbone, **sizes, hparams=hparams, seed=0, world=world)
    images = torch.randn(2, 2, 3, 3, 32, 32, dtype=torch.float64)
    for batch in images:
        learner.step(batch[:, list(world.share(3))], torch.tensor([[0, 1, 1], [1, 0, 0]]))
    return learner.trained_weights()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "rule", "changes"),
    [
        (vit(), "ERM", {}),
        (vit(), "IGA", {}),
        (vit(), "MLDG", {}),
        (vit(), "Fish", {}),
        (vit(lora=True), "IGA", {"lora_dropout": 0.3}),
        (small("test_resnet"), "ANDMask", {}),
        (small("test_convnext"), "ERM", {}),
    ],
)
def test_checkpointing_changes_no_weight(source, rule, changes):
    kept, recomputed = (weights_after(source, rule, on, **changes) for on in (False, True))
    torch.testing.assert_close(recomputed, kept, atol=1e-9, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_a_transformers_backbone_keeps_less_and_learns_the_same(tmp_path, lora):
    source = resolve_backbone(write_vit(tmp_path / "start", "dinov2"), tmp_path, lora=lora)
    kept, recomputed = (weights_after(source, "ERM", on) for on in (False, True))
    torch.testing.assert_close(recomputed, kept, atol=0, rtol=0)
    hparams, images = draw_values(LORA_SPACE, 0, 0), torch.zeros(8, 3, 32, 32)
    usual, less = (
        step_bytes(trainable_backbone(source, hparams, on), images, torch.float32)[0]
        for on in (False, True)
    )
    assert less < usual / 4


def test_gradients_in_16_bits_are_close_to_those_in_32_and_unchanged_by_checkpointing():
    def gradient(precision, recomputed):
        torch.manual_seed(0)
        backbone = trainable_backbone(vit(), {}, recomputed)
        features_in(precision, backbone, torch.randn(4, 3, 32, 32))[:, 0].sum().backward()
        return torch.cat([p.grad.flatten() for p in backbone.parameters() if p.grad is not None])

    exact, mixed = gradient(torch.float32, False), gradient(torch.bfloat16, False)
    assert 0 < (mixed - exact).norm() < 0.03 * exact.norm()
    assert torch.equal(gradient(torch.bfloat16, True), mixed)
    assert not torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()


def lora_on(world, recomputed):
    return weights_after(vit(lora=True), "CORAL", recomputed, world)


@pytest.mark.slow
def test_two_processes_with_lora_and_checkpointing_agree_with_one_without():
    alone = lora_on(World(), False)
    assert all(".lora_" in name or name.startswith("head.") for name in alone)
    assert all(weight.any() for weight in alone.values())
    for weights in on_cpu_ranks(2, partial(lora_on, recomputed=True)):
        torch.testing.assert_close(weights, alone, atol=1e-9, rtol=0)


def test_a_network_without_blocks_cannot_be_checkpointed():
    layers = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten())
    with pytest.raises(UserError, match="checkpoint_activations needs"):
        trainable_backbone(BackboneSource(lambda: Backbone(layers), ""), {}, True)


def on_a_gpu():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has ...")


@pytest.mark.parametrize(
    "exhaust", [on_a_gpu, lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytes(2**60)]
)
def test_running_out_of_memory_gets_the_advice(exhaust):
    with pytest.raises(UserError, match=r"ran out while x \(.+\)\. Do y"), advising("x", "Do y"):
        exhaust()


def test_another_error_is_not_taken_for_lack_of_memory():
    with pytest.raises(RuntimeError, match="size"), advising("x", "Do y"):
        torch.ones(2) + torch.ones(3)


def test_the_advice_names_only_what_can_help():
    def advice(on_bags=False, **train):
        return training_advice(settings_with(train=train).train, on_bags=on_bags)

    assert "checkpoint_activations" in advice()
    assert "checkpoint_activations" not in advice(checkpoint_activations=True) + advice(frozen=True)
    assert "runs_per_gpu" in advice(runs_per_gpu=2) and "runs_per_gpu" not in advice()
    assert "bag_size" in advice(on_bags=True) and "bag_size" not in advice()
    embedding = embedding_advice(settings_with().train)
    assert "input_size" in embedding and "batch_size" not in embedding


@pytest.mark.slow
@pytest.mark.parametrize(("frozen", "in_a_cycle"), [(False, False), (True, False), (False, True)])
def test_a_finished_run_is_freed_at_once(packed, monkeypatch, request, frozen, in_a_cycle):
    run, collect, held, searches = Trainer.run, gc.collect, [], []

    def watched(trainer, checkpoint):
        held.extend(map(weakref.ref, (trainer.encoder.network, trainer.learner, trainer.data)))
        if in_a_cycle:
            trainer.learner.model.owner = [trainer]
        return run(trainer, checkpoint)

    train(packed, 1, train={"frozen": frozen})  # a first import can leave cycles of its own
    monkeypatch.setattr(Trainer, "run", watched)
    monkeypatch.setattr(gc, "collect", lambda: searches.append(collect()))
    request.addfinalizer(gc.enable)
    gc.disable()
    train(packed, train={"frozen": frozen})
    assert [reference() for reference in held] == [None] * 3
    assert len(searches) == in_a_cycle  # a search takes longer than many a frozen run
