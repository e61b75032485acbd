"""What each rank of test_distributed.py runs. Starting ranks is slow, so one start does it all."""

import copy
from dataclasses import replace

import torch
from conformance_cases import CASES, largest_error
from torch import nn

from histodg.algorithms import ALGORITHMS, Algorithm, Learner
from histodg.algorithms.contract import Breach, Toy, matches_one_process, toy_settings
from histodg.algorithms.distributed import World
from histodg.algorithms.randomness import seeded
from histodg.models import Backbone

# Two samples a domain leave one of three ranks without any.
SMALLEST_BATCH = 2


class BypassesTheReduction(Algorithm):
    def update(self, images, labels):
        loss = self.outputs(images, labels).risk
        gradients = torch.autograd.grad(loss, list(self.weights.values()))
        self.descend(dict(zip(self.weights, gradients, strict=True)))
        return {"loss": loss}


class DifferentiatesOnePassTwice(Algorithm):
    def update(self, images, labels):
        out = self.outputs(images, labels)
        first = self.gradients(out.risks[0], keep_graph=True)
        rest = self.gradients(out.risks[1:].sum())
        self.descend({name: first[name] + 0.5 * rest[name] for name in first})
        return {"loss": out.risk}


def breach(rule, world):
    try:
        matches_one_process(rule, world)
    except Breach as found:
        return str(found)
    return None


def smallest_batch(rule, world):
    """Two steps on one process and three more on all ranks, against five steps on one process."""
    hparams = {**toy_settings(rule, 0), "batch_size": SMALLEST_BATCH, "lr": 1e-3}
    alone = Toy(rule, hparams, dtype=torch.float64)
    shared = replace(alone, world=world)
    one, many = alone.learner(), shared.learner()
    alone.train(one, 2)
    many.load_state_dict(copy.deepcopy(one.state_dict()))
    alone.train(one, 5)
    losses = [float(terms["loss"]) for terms in shared.train(many, 5)]
    probe = alone.unseen()[0][:4]
    error = float((one.predict(probe) - many.predict(probe)).abs().max())

    # Only the last rank's images overflow; no rank may raise or wait.
    images, labels = shared.batch(5)
    diverged = many.step(images * (torch.nan if world.rank == world.size - 1 else 1), labels)
    return {"error": error, "losses": losses, "finite": bool(diverged["loss"].isfinite())}


def partly_trained(rule, world):
    """How far all ranks end from one, with a frozen layer and a head that starts first."""
    hparams = {**toy_settings(rule, 0), "batch_size": 5, "lr": 1e-3, "head_lr": 1e-2}
    states = []
    for where in (World(), world):
        toy = Toy(with_frozen_stem(rule), hparams, dtype=torch.float64, world=where)
        learner = toy.learner(zero_head=True, head_only_steps=2)
        toy.train(learner, 4)
        states.append(learner.trained_weights())
    return max(float((states[0][name] - states[1][name]).abs().max()) for name in states[0])


def with_frozen_stem(rule):
    class Partly(rule):
        def build(self):
            self.backbone[0].requires_grad_(False)
            super().build()

    return Partly


def replays_beside_eager(name, world):
    """How often a captured backbone was replayed, if the weights are the eager ones."""
    rule, states = ALGORITHMS[name], []
    toy = Toy(rule, {**toy_settings(rule, 0), "batch_size": SMALLEST_BATCH}, world=world)
    for capture in (False, True):
        with seeded(0, world.device):
            network = nn.Sequential(nn.Conv2d(3, 4, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
        sizes = {"features": 4, "classes": 2, "domains": 3, "hparams": toy.hparams}
        learner = Learner(rule, Backbone(network), **sizes, seed=0, world=world, capture=capture)
        toy.train(learner, 4)
        states.append(learner.trained_weights())
    same = all(map(torch.equal, states[0].values(), states[1].values()))
    return learner.captured.replays if same else None


def everything(world):
    rules = ALGORITHMS.items()
    return {
        "broadcast": world.broadcast({"from": world.rank}),
        "gathered": world.gather_objects(list(world.share(2))),
        "conformance": {case: largest_error(case, world) for case in CASES},
        "breach": {name: breach(rule, world) for name, rule in rules.items() if world.size == 2},
        "smallest": {
            name: smallest_batch(r, world) for name, r in rules.items() if world.size == 3
        },
        "partly": {name: partly_trained(r, world) for name, r in rules.items() if world.size == 2},
        "replays": {name: replays_beside_eager(name, world) for name in ("CORAL", "MLDG", "ARM")},
        "bypass": breach(BypassesTheReduction, world),
        "twice": breach(DifferentiatesOnePassTwice, world),
    }
