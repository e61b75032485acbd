"""Checks on a toy task that a rule, built in or plugged in, does what training relies on."""

import copy
import functools
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stderr
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.spawn import ProcessExitedException

from histodg._util.files import seed_from
from histodg.algorithms.base import ALGORITHMS, Algorithm, Terms
from histodg.algorithms.distributed import CPU, World, on_cpu_ranks
from histodg.algorithms.learner import Learner
from histodg.algorithms.randomness import seeded
from histodg.hyperparameters import SHARED, Value, draw_values
from histodg.plugins import describe_failure, load_plugins
from histodg.workspace import Workspace

WARMUP_STEPS = 2


def toy_settings(rule: type[Algorithm], draw: int) -> dict[str, Value]:
    """Draws hyper-parameters, with warm-ups so short that a few steps get past them."""
    values = draw_values({**SHARED, **rule.hyperparameters}, draw, trial=0)
    shortened = {
        name: WARMUP_STEPS for name in values if "warmup" in name and type(values[name]) is int
    }
    return {**values, **shortened, "batch_size": 8}


@dataclass(frozen=True)
class Toy:
    """Trains a rule on a task so small that it takes a fraction of a second.

    Each class has a pattern and each domain a tint, under noise.
    """

    rule: type[Algorithm]
    hparams: Mapping[str, Value]
    domains: int = 3
    classes: int = 2
    dtype: torch.dtype = torch.float32
    world: World = field(default_factory=World)

    def learner(self, **options: Any) -> Learner:
        with seeded(0, CPU):
            backbone = nn.Sequential(nn.Conv2d(3, 6, 2), nn.Tanh(), nn.Flatten(), nn.Linear(24, 12))
        return Learner(
            self.rule,
            backbone.to(self.dtype),
            features=12,
            classes=self.classes,
            domains=self.domains,
            hparams=self.hparams,
            seed=0,
            world=self.world,
            **options,
        )

    def train(self, learner: Learner, until: int) -> list[Terms]:
        """Continues from the learner's step, and returns each step's terms."""
        return [learner.step(*self.batch(step)) for step in range(learner.steps, until)]

    def batch(self, step: int) -> tuple[Tensor, Tensor]:
        size = int(self.hparams["batch_size"])
        samples = [self._samples(domain, step, size) for domain in range(self.domains)]
        images, labels = (torch.stack(parts) for parts in zip(*samples, strict=True))
        share = self.world.share(size)
        return images[:, share.start : share.stop], labels

    def unseen(self) -> tuple[Tensor, Tensor]:
        """Returns images and labels of a domain that training never meets."""
        return self._samples(self.domains, 0, 64)

    def _samples(self, domain: int, step: int, count: int) -> tuple[Tensor, Tensor]:
        images, labels = _toy_samples(self.classes, domain, step, count)
        return images.to(self.dtype, copy=True), labels.clone()


@functools.cache
def _toy_samples(classes: int, domain: int, step: int, count: int) -> tuple[Tensor, Tensor]:
    with seeded(0, CPU):
        patterns = torch.randn(classes, 3, 3, 3)
    with seeded(seed_from(domain), CPU):
        tint = 0.2 * torch.randn(3, 1, 1)
    with seeded(seed_from(domain, step), CPU):
        labels = torch.randint(classes, (count,))
        return patterns[labels] + tint + 0.5 * torch.randn(count, 3, 3, 3), labels


# The warm-up, and then the longest cycle of alternating updates that DANN can draw.
STEPS = WARMUP_STEPS + 8


class Breach(Exception):
    """A rule broke the contract."""


def _toys(rule: type[Algorithm]) -> Iterator[Toy]:
    """Yields tasks with the defaults and two random draws, on two to four domains and classes."""
    for draw, (domains, classes) in enumerate([(3, 2), (2, 3), (4, 4)]):
        yield Toy(rule, toy_settings(rule, draw), domains, classes)


def _require(condition: object, problem: str, toy: Toy) -> None:
    if not condition:
        settings = ", ".join(f"{name}={value}" for name, value in toy.hparams.items())
        raise Breach(f"{problem} ({toy.domains} domains, {toy.classes} classes, {settings})")


def _differing(a: Mapping[str, Tensor], b: Mapping[str, Tensor], by: float = 0) -> list[str]:
    """Returns the names of the tensors that differ by more than `by`."""
    return [name for name in a if not torch.allclose(a[name], b[name], rtol=0, atol=by)]


def has_valid_ranges(rule: type[Algorithm]) -> None:
    for name, parameter in rule.hyperparameters.items():
        parameter.checked(name, parameter.default)
        if parameter.search is not None:
            for fraction in (1e-6, 0.25, 0.5, 0.75, 1 - 1e-6):
                parameter.at(name, parameter.search, fraction)


def has_finite_terms(rule: type[Algorithm]) -> None:
    for toy in _toys(rule):
        for step, terms in enumerate(toy.train(toy.learner(), STEPS)):
            _require("loss" in terms, f'Step {step} returns no term named "loss".', toy)
            for name, value in terms.items():
                _require(value.ndim == 0, f"The term {name} is not a scalar.", toy)
                _require(value.isfinite(), f"The term {name} is {value} at step {step}.", toy)


def moves_every_parameter(rule: type[Algorithm]) -> None:
    for drawn in _toys(rule):
        # Decay would move a parameter that learns nothing.
        no_decay = {name: 0.0 for name in drawn.hparams if name.endswith("weight_decay")}
        toy = replace(drawn, hparams={**drawn.hparams, **no_decay}, dtype=torch.float64)
        learner = toy.learner()
        toy.train(learner, WARMUP_STEPS)
        weights = {name: w for name, w in learner.model.named_parameters() if w.requires_grad}
        before = copy.deepcopy(weights)
        toy.train(learner, STEPS)
        still = [name for name in weights if torch.equal(weights[name], before[name])]
        _require(not still, f"These never change: {', '.join(still)}.", toy)


def predicts_deterministically(rule: type[Algorithm]) -> None:
    for toy in _toys(rule):
        learner = toy.learner()
        toy.train(learner, WARMUP_STEPS + 1)
        images, _ = toy.unseen()
        before = copy.deepcopy(learner.model.state_dict())
        logits = learner.predict(images)
        _require(logits.shape == (len(images), toy.classes), "Logits are not (N, classes).", toy)
        changed = _differing(before, learner.model.state_dict())
        _require(not changed, f"Predicting changes {', '.join(changed)}.", toy)
        _require(torch.equal(logits, learner.predict(images)), "Two predictions differ.", toy)
        alone = learner.predict(images[:1])
        _require(
            rule.uses_test_batches or torch.allclose(alone, logits[:1], atol=1e-4),
            "A prediction depends on the rest of its batch. Set `uses_test_batches = True`.",
            toy,
        )


def resumes_exactly(rule: type[Algorithm]) -> None:
    for toy in _toys(rule):
        steady, interrupted = toy.learner(), toy.learner()
        toy.train(steady, STEPS)
        for stop in (WARMUP_STEPS - 1, WARMUP_STEPS + 3):
            toy.train(interrupted, stop)
            checkpoint = io.BytesIO()
            torch.save(interrupted.state_dict(), checkpoint)
            checkpoint.seek(0)
            interrupted = toy.learner()
            interrupted.load_state_dict(torch.load(checkpoint, weights_only=True))
        toy.train(interrupted, STEPS)
        _require(
            not _differing(steady.model.state_dict(), interrupted.model.state_dict()),
            "A resumed run ends elsewhere. Keep state in buffers, and draw from `self.random`.",
            toy,
        )


def can_be_captured(rule: type[Algorithm]) -> None:
    """Checks that a rule which claims to be capturable trains the same when it is replayed."""
    if not rule.capturable:
        return
    for drawn in _toys(rule):
        hparams = {**drawn.hparams, "dropout": 0.1, "lr": 1e-3}
        toy = replace(drawn, hparams=hparams, dtype=torch.float64)
        eager, replayed = toy.learner(), toy.learner(capture=True)
        graphs = replayed.captured
        assert graphs
        toy.train(eager, STEPS)
        with redirect_stderr(io.StringIO()):  # the breach says the same
            toy.train(replayed, STEPS)
        wrong = _differing(eager.model.state_dict(), replayed.model.state_dict(), by=1e-9)
        problem = graphs.failure
        if wrong and not problem:
            problem = f"replays give another {', '.join(wrong[:3])}"
        _require(not problem, f"It declares `capturable = True`, but {problem}.", toy)


def reports_divergence(rule: type[Algorithm]) -> None:
    toy = next(_toys(rule))
    learner = toy.learner()
    for step in range(WARMUP_STEPS + 2):
        images, labels = toy.batch(step)
        loss = learner.step(images * torch.nan, labels)["loss"]
        _require(not loss.isfinite(), "The loss hides features that are not numbers.", toy)


def learns(rule: type[Algorithm]) -> None:
    """Checks that the rule reaches 90% accuracy on the toy task.

    Learning rates are raised to at least 0.01, and penalty weights are lowered as far as it takes.
    """
    defaults, best = toy_settings(rule, 0), 0.0
    real = {name: value for name, value in defaults.items() if isinstance(value, float)}
    rates = {n: max(v, 0.01) for n, v in real.items() if n.split("_")[-1] == "lr"}
    for scale in (1, 1e-2, 1e-4):
        weights = {n: scale * v for n, v in real.items() if n.endswith("_weight")}
        toy = Toy(rule, {**defaults, **rates, **weights}, classes=3)
        learner, (images, labels) = toy.learner(), toy.unseen()
        for until in range(20, 101, 20):
            toy.train(learner, until)
            best = max(best, float((learner.predict(images).argmax(1) == labels).float().mean()))
            if best >= 0.9:
                return
    _require(False, f"It reaches {best:.0%} accuracy on a toy task that needs 90%.", toy)


def matches_one_process(rule: type[Algorithm], world: World) -> None:
    """Checks that several processes make the same update as one. Every rank must call it."""
    # An odd batch is shared unevenly, and a mask must not depend on how.
    hparams = {**toy_settings(rule, 1), "batch_size": 5, "dropout": 0.1, "lr": 1e-3}
    toy = Toy(rule, hparams, classes=3, dtype=torch.float64)
    states = []
    for run in (toy, replace(toy, world=world)):
        learner = run.learner()
        run.train(learner, STEPS)
        states.append(learner.model.state_dict())
    apart = _differing(states[1], world.broadcast(states[1]))
    wrong = apart or _differing(states[0], states[1], by=1e-7)
    wrong = max(world.gather_objects(wrong), key=len)
    _require(
        not wrong,
        f"{world.size} processes give another {', '.join(wrong[:3])} than one. Take gradients "
        "with `self.minimize` or `self.gradients`, and mix samples only after `self.gather`.",
        toy,
    )


CLAUSES: Mapping[str, Callable[[type[Algorithm]], None]] = {
    "defaults and search ranges lie within their bounds": has_valid_ranges,
    "terms are finite scalars": has_finite_terms,
    "every trainable parameter moves": moves_every_parameter,
    "prediction is deterministic": predicts_deterministically,
    "stopping and resuming changes nothing": resumes_exactly,
    "if it is declared capturable, replayed steps equal eager ones": can_be_captured,
    "divergence shows in the loss": reports_divergence,
    "it learns a toy task": learns,
}


def check(name: str, workspace: Workspace | None) -> Iterator[tuple[str, str | None]]:
    """Yields each clause with how the registered rule breaks it, or with None where it holds."""
    plugins = workspace.plugins if workspace else None
    for clause, test in CLAUSES.items():
        yield clause, _failure(partial(test, ALGORITHMS[name]), plugins)
    try:
        failures = on_cpu_ranks(2, partial(_check_rank, name, workspace))
    except ProcessExitedException as error:
        failures = [f"The {error}. All processes must make the same calls, whatever their images."]
    yield "two processes make the same update as one", next(filter(None, failures), None)


def _check_rank(name: str, workspace: Workspace | None, world: World) -> str | None:
    load_plugins(workspace)
    plugins = workspace.plugins if workspace else None
    return _failure(partial(matches_one_process, ALGORITHMS[name], world), plugins)


def _failure(test: Callable[[], None], plugins: Path | None) -> str | None:
    """Runs one clause's test, and returns what went wrong, or None if it passed."""
    try:
        test()
    except Breach as breach:
        return str(breach)
    except Exception as error:  # whatever a plug-in raises is a finding, and the check goes on
        return describe_failure(error, plugins)
    return None
