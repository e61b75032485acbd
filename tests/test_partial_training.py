"""Frozen weights, and a head that starts at zero, learns first or has its own rate."""

import copy

import pytest
import torch
from distributed_work import with_frozen_stem

from histodg.algorithms import ALGORITHMS
from histodg.algorithms.contract import Toy, toy_settings


def toy_for(name, **hparams):
    rule = ALGORITHMS[name]
    return Toy(with_frozen_stem(rule), {**toy_settings(rule, 0), "lr": 1e-3, **hparams})


def moved(learner, toy, until):
    """By name, the largest change of each weight that changed."""
    before = copy.deepcopy(dict(learner.model.named_parameters()))
    toy.train(learner, until)
    changes = {n: (w - before[n]).abs().max().item() for n, w in learner.model.named_parameters()}
    return {name: change for name, change in changes.items() if change}


@pytest.mark.slow
@pytest.mark.parametrize("name", list(ALGORITHMS))
def test_a_zero_head_learns_first_and_frozen_weights_never(name):
    toy = toy_for(name, head_lr=1e-2)
    learner = toy.learner(zero_head=True, head_only_steps=2)
    assert not learner.predict(toy.unseen()[0]).any()
    first = moved(learner, toy, 2)
    assert "head.weight" in first and not any(n.startswith("backbone.") for n in first)

    checkpoint = copy.deepcopy(learner.state_dict())
    assert "backbone.0.weight" not in checkpoint["model"]
    later = moved(learner, toy, 6)
    assert "backbone.3.weight" in later and "backbone.0.weight" not in later

    resumed = toy.learner(zero_head=True, head_only_steps=2)
    resumed.load_state_dict(checkpoint)
    toy.train(resumed, 6)
    torch.testing.assert_close(
        resumed.model.state_dict(), learner.model.state_dict(), rtol=0, atol=0
    )


def test_the_held_backbone_has_no_backward_pass_and_frozen_weights_no_moments():
    toy, tracked = toy_for("ERM"), []
    learner = toy.learner(head_only_steps=1)
    learner.model.backbone.register_forward_hook(lambda *a: tracked.append(a[2].requires_grad))
    toy.train(learner, 2)
    assert tracked == [False, True]
    assert len(learner.state_dict()["optimizers"]["main"]["state"]) == 4


@pytest.mark.parametrize("name", ["ERM", "MLDG"])
def test_the_head_learns_at_its_own_rate(name):
    toy = toy_for(name, head_lr=0.1)
    changes = moved(toy.learner(), toy, 1)  # Adam's first step is as long as its rate
    assert changes["head.weight"] == pytest.approx(0.1, rel=1e-3)
    assert changes["backbone.3.weight"] == pytest.approx(1e-3, rel=1e-3)


def test_a_rule_that_lowers_the_rate_lowers_the_heads_in_proportion():
    toy = toy_for("EQRM", head_lr=0.1, quantile_lr=1e-4)
    learner = toy.learner()
    toy.train(learner, 2)
    assert moved(learner, toy, 3)["head.weight"] == pytest.approx(0.01, rel=1e-3)


def test_loading_trained_weights_needs_all_of_them():
    learner = toy_for("ERM").learner()
    learner.load_trained_weights(learner.model.state_dict())
    with pytest.raises(RuntimeError, match=r"head\.bias"):
        weights = learner.trained_weights()
        learner.load_trained_weights({n: t for n, t in weights.items() if n != "head.bias"})
