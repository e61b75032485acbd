"""Captured steps, with the CPU's tape in the place of a CUDA graph."""

import copy
import random

import numpy as np
import pytest
import torch
from distributed_work import DifferentiatesOnePassTwice
from torch import nn

from histodg.algorithms import ALGORITHMS, Algorithm, Learner, contract
from histodg.algorithms.capture.backbone import CapturedBackbone
from histodg.algorithms.capture.graph import TapeRecorder
from histodg.algorithms.capture.whole_step import CapturedStep
from histodg.algorithms.contract import toy_settings
from histodg.algorithms.distributed import World
from histodg.models import Backbone

DRAW_ON_THE_HOST = {"CausIRL_MMD", "CausIRL_CORAL", "Mixup", "SelfReg", "SagNet", "MLDG"}
BUILT_IN = {n: ALGORITHMS[n] for n in ALGORITHMS if ALGORITHMS[n].__module__.startswith("histodg.")}
ERM = ALGORITHMS["ERM"]


def learner_for(rule, *layers, **options):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.AdaptiveAvgPool2d(2), nn.Tanh(), nn.Flatten())
    hparams = {**toy_settings(rule, 0), "lr": 1e-2, "dropout": 0.2, "weight_decay": 1e-3}
    backbone = Backbone(network.extend(layers)).to(memory_format=torch.channels_last)
    sizes = {"features": 16, "classes": 2, "domains": 3}
    return Learner(rule, backbone, **sizes, hparams=hparams, seed=0, world=World(), **options)


def batch(step, size=6):
    generator = torch.Generator().manual_seed(step)
    images = torch.randn(3, size, 3, 8, 8, generator=generator)
    return images, torch.randint(2, (3, size), generator=generator)


def train(learner, until):
    return [learner.step(*batch(step)) for step in range(learner.steps, until)]


def assert_same(one, other, by=0):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=by, atol=by)


def both(rule, steps, *layers, by=0, **options):
    """The captured learner, after it has taken the steps of an eager one."""
    eager = learner_for(rule, *layers, **options)
    captured = learner_for(rule, *layers, capture=True, **options)
    torch.testing.assert_close(train(captured, steps), train(eager, steps), rtol=by, atol=by)
    assert_same(captured, eager, by)
    return captured


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_captured_steps_give_the_eager_weights(name):
    graphs = both(BUILT_IN[name], 8).captured
    assert type(graphs) is (CapturedBackbone if name in DRAW_ON_THE_HOST else CapturedStep)
    assert graphs.replays >= 2


@pytest.mark.slow
@pytest.mark.parametrize("rule", [*BUILT_IN.values(), DifferentiatesOnePassTwice])
def test_so_does_the_backbone_alone_however_often_a_rule_calls_it(rule):
    graphs = both(type("Undeclared", (rule,), {}), 6).captured
    assert graphs is None if rule.second_order else graphs.replays >= 1


def test_two_passes_can_wait_for_one_gradient():
    class TwoViews(Algorithm):
        def update(self, images, labels):
            loss = self.outputs(images, labels).risk + self.outputs(-images, labels).risk
            self.minimize(loss)
            return {"loss": loss}

    assert both(TwoViews, 3).captured.replays == 4


@pytest.mark.parametrize("precision", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["ERM", "Mixup"])
def test_with_mixed_precision_and_a_head_that_learns_first(name, precision):
    options = {"precision": precision, "zero_head": True, "head_only_steps": 4}
    assert both(ALGORITHMS[name], 8, **options).captured.replays >= 2


def test_a_replay_runs_no_python_and_prepares_each_batch_with_its_own_draws():
    calls = []

    def prepare(samples, draws):
        calls.append(1)
        return samples * draws

    learners = [learner_for(ERM, prepare=prepare, capture=capture) for capture in (False, True)]
    for learner in learners:
        calls.clear()
        for step in range(10):
            learner.step(*batch(step), torch.full((1,), 1.0 + step))
    assert len(calls) == 4  # the first step, two checks and the recording
    assert_same(*learners)


@pytest.mark.parametrize("name", ["GroupDRO", "Mixup"])
def test_predicting_loading_and_other_batch_sizes_between_replays(name):
    learners = [learner_for(ALGORITHMS[name], capture=capture) for capture in (False, True)]
    logits = []
    for learner in learners:
        train(learner, 4)
        checkpoint = copy.deepcopy(learner.state_dict())
        logits.append(learner.predict(batch(99)[0][0]))
        train(learner, 6)
        learner.load_trained_weights(checkpoint["model"])
        learner.step(*batch(6, size=4))
        train(learner, 9)
        last = copy.deepcopy(learner.state_dict())
        train(learner, 10)
        learner.load_state_dict(last)
        train(learner, 14)
    assert torch.equal(*logits)
    assert_same(*learners)


def test_the_contract_accepts_a_true_declaration():
    contract.can_be_captured(ALGORITHMS["VREx"])


def declared(weight):
    class Liar(Algorithm):
        capturable, calls = True, 0

        def build(self):
            self.register_buffer("total", torch.zeros(()))
            self.seen = []

        def objective(self, out):
            return out.penalized(weight(self, out), out.logits.square().mean())

    return Liar


def rebinds(rule, out):
    rule.total = rule.total + out.risk.detach()
    return rule.total


def counts(rule, out):
    rule.calls += 1
    return rule.calls


FALSE_DECLARATIONS = [
    (lambda rule, out: rule.random.beta(1, 1), "reads self.random"),
    (lambda rule, out: float(rule.t > 1000), "reads self.t"),
    (lambda rule, out: sum(rule.label_list), "reads self.label_list"),
    (lambda rule, out: out.risk.item(), "value on the host"),
    (lambda rule, out: 1 if out.risk > 100 else 2, "value on the host"),
    (lambda rule, out: out.losses[out.labels == 0].sum(), "shape depends on values"),
    (lambda rule, out: torch.tensor(0.5), "values on the host"),
    (lambda rule, out: torch.from_numpy(np.ones(2)).sum(), "values on the host"),
    (rebinds, "assigns to total"),
    (counts, "assigns to calls"),
]


@pytest.mark.parametrize(
    ("weight", "finding"),
    [
        *FALSE_DECLARATIONS,
        (lambda rule, out: random.random(), "give"),
        (lambda rule, out: rule.seen.append(1) or 1 + 1e-3 * len(rule.seen), "give another"),
    ],
)
def test_the_contract_catches_a_false_declaration(weight, finding):
    with pytest.raises(contract.Breach, match=f"capturable = True`, but .*{finding}"):
        contract.can_be_captured(declared(weight))


@pytest.mark.parametrize(("weight", "finding"), FALSE_DECLARATIONS)
def test_a_run_falls_back_from_one_with_a_message_and_loses_nothing(weight, finding, capsys):
    assert type(both(declared(weight), 4).captured) is CapturedBackbone
    (message,) = capsys.readouterr().err.splitlines()
    assert finding in message and "goes on with the backbone alone" in message


def test_a_backbone_that_draws_runs_eagerly(capsys):
    class Noise(nn.Module):
        def forward(self, features):
            return features + 1e-4 * torch.randn_like(features)

    assert both(ERM, 5, Noise()).captured is None
    assert "draws random numbers. The run goes on without capture" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["ERM", "Mixup"])
def test_a_graph_that_replays_once_and_never_again_is_found_out(name, monkeypatch):
    record = TapeRecorder.record

    def broken(self, work):
        result, replay = record(self, work)
        replays = [replay]
        return result, lambda: replays and replays.pop()()

    monkeypatch.setattr(TapeRecorder, "record", broken)
    assert both(ALGORITHMS[name], 6).captured is None


def test_a_rules_own_error_is_not_swallowed():
    def fails_later(rule, out):
        rule.seen.append(1)
        return 1 / (len(rule.seen) == 1)

    with pytest.raises(ZeroDivisionError):
        train(learner_for(declared(fails_later), capture=True), 2)
