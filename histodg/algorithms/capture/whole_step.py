"""Captures the whole step as one graph: augmentation, the rule, its backward passes and Adam."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from histodg.algorithms.base import Algorithm, Terms
from histodg.algorithms.capture.graph import (
    CHECKED_REPLAYS,
    NotCapturable,
    Recorder,
    failure_reason,
    features_without_draws,
    new_recorder,
    require_close,
)
from histodg.algorithms.engine import Engine, Question, Step
from histodg.algorithms.randomness import seeded

State = Mapping[tuple[str, str], Tensor]
"""This holds tensors by kind and name. The tensors of one kind are compared together."""


def live_state(model: Algorithm, engine: Engine) -> State:
    """Returns every tensor that a step changes: weights, buffers and the optimizers' state."""
    state = {("weights", name): weight for name, weight in engine.weights.items()}
    state |= {(f"values of {name}", ""): buffer for name, buffer in model.named_buffers()}
    return state | engine.tensors()


class Snapshot:
    """Remembers the state at one moment, so that a step can be taken twice and compared."""

    def __init__(self, model: Algorithm, engine: Engine) -> None:
        self._tensors = live_state(model, engine)
        self._values = {key: tensor.detach().clone() for key, tensor in self._tensors.items()}
        # Some backbones cache what they derive from their input's shape, which is harmless.
        inside = set(model.backbone.modules())
        holders = [vars(module) for module in model.modules() if module not in inside]
        holders += [module._buffers for module in model.modules()]
        self._bindings = [(holder, dict(holder)) for holder in holders]

    def restore(self) -> None:
        for holder, bound in self._bindings:
            holder.clear()
            holder.update(bound)
        with torch.no_grad():
            for key, tensor in self._tensors.items():
                tensor.copy_(self._values[key])

    def require_same_objects(self) -> None:
        """Raises NotCapturable if an attribute was assigned, which a replay would not repeat."""
        for holder, bound in self._bindings:
            for name, value in holder.items():
                if name not in bound or value is not bound[name]:
                    raise NotCapturable(f"it assigns to {name}, and does not change it in place")

    def require_reached(self, start: "Snapshot") -> None:
        """Raises NotCapturable unless the state has gone from `start` to about this snapshot."""
        for kind in dict.fromkeys(kind for kind, _ in self._values):
            keys = [key for key in self._values if key[0] == kind]
            now = [self._tensors[key].detach() for key in keys]
            expected = [self._values[key] for key in keys]
            before = [start._values[key] for key in keys]
            require_close(kind, now, expected, before)


Update = Callable[[Step, Sequence[Tensor]], Terms]
"""This takes one eager step on tensors that lie on the device. Its caller does the seeding."""

MAX_BRANCHES = 8


@dataclass
class _Branch:
    """A branch is one path through the rule, such as its warm-up, for one shape of batch."""

    answers: list[tuple[Question, bool]]
    layout: list[tuple[torch.Size, torch.dtype]]
    inputs: list[Tensor] = field(default_factory=list)
    terms: Terms = field(default_factory=dict)
    replay: Callable[[], None] | None = None
    checks: int = 0

    def serves(self, step: Step, layout: list[tuple[torch.Size, torch.dtype]]) -> bool:
        """Returns whether this step would take the same path, on inputs of the same shapes."""
        if layout != self.layout:
            return False
        return all(question(step.index) == answer for question, answer in self.answers)


class CapturedStep:
    """Takes training steps by replaying a graph for each branch of the rule.

    A branch's first step is eager. The next two run both eagerly and as replays, and must agree.
    The generator is seeded before each replay as before an eager step, so dropout is the same.
    """

    def __init__(self, model: Algorithm, engine: Engine) -> None:
        self._model, self._engine, self._device = model, engine, engine.world.device
        self._branches: list[_Branch] = []
        self._recorder: Recorder | None = None
        self._state: State = {}
        self.replays = 0
        self.failure: str | None = None
        """This says why capture was given up. The step in which it was has the eager result."""

    def forget(self) -> None:
        """Frees the graphs. Call it whenever a tensor that they use is replaced."""
        self._branches, self._recorder = [], None

    def __call__(self, update: Update, step: Step, inputs: Sequence[Tensor]) -> Terms:
        layout = [(tensor.shape, tensor.dtype) for tensor in inputs]
        for branch in self._branches:
            if branch.serves(step, layout):
                if branch.checks < CHECKED_REPLAYS:
                    return self._check(branch, update, step, inputs)
                self.replays += 1
                return self._replay(branch, step, inputs)
        terms = self._eager(update, step, inputs)
        if len(self._branches) < MAX_BRANCHES:
            self._branches.append(_Branch(step.answers, layout))
        return terms

    def _eager(self, update: Update, step: Step, inputs: Sequence[Tensor]) -> Terms:
        with seeded(step.seed, self._device):
            terms = update(step, [tensor.to(self._device, non_blocking=True) for tensor in inputs])
        before, self._state = self._state, live_state(self._model, self._engine)
        if any(self._state.get(key) is not tensor for key, tensor in before.items()):
            self.forget()  # as when a warm-up ends, and Adam starts afresh
        return terms

    def _replay(self, branch: _Branch, step: Step, inputs: Sequence[Tensor]) -> Terms:
        assert branch.replay
        for fixed, tensor in zip(branch.inputs, inputs, strict=True):
            fixed.copy_(tensor, non_blocking=True)
        with seeded(step.seed, self._device):
            branch.replay()
        return {name: term.clone() for name, term in branch.terms.items()}

    def _check(
        self, branch: _Branch, update: Update, step: Step, inputs: Sequence[Tensor]
    ) -> Terms:
        """Takes a step that tests the graph. If that fails, undoes it and steps eagerly."""
        start = None
        try:
            start = Snapshot(self._model, self._engine)
            return self._compare(branch, update, _fresh_copy(step), inputs, start)
        except Exception as error:  # if the fault is the rule's own, the eager step raises it again
            self.failure = failure_reason(error)
        # The memory of the graph and of the snapshot may be what an eager step lacks.
        branch.terms, branch.replay = {}, None
        self.forget()
        self._engine.clear_gradients()
        if start:
            start.restore()
        del start
        return self._eager(update, step, inputs)

    def _compare(
        self, branch: _Branch, update: Update, step: Step, inputs: Sequence[Tensor], start: Snapshot
    ) -> Terms:
        """Takes the step eagerly, undoes it, replays it, and raises unless both agree."""
        recorder = self._recorder = self._recorder or new_recorder(self._device)
        step.backbone_pass = partial(
            features_without_draws, self._model.precision, self._model.backbone
        )
        copies = [tensor.to(self._device, copy=True) for tensor in inputs]
        with recorder.warming():
            # On the very tensors that are recorded, so that nothing is left to compile then.
            expected = self._eager(update, step, copies)
        start.require_same_objects()
        eager = Snapshot(self._model, self._engine)
        if branch.replay is None:
            branch.inputs = copies
            again = replace(_fresh_copy(step), recording=True, backbone_draws=False)
            work = partial(update, again, branch.inputs)
            with seeded(step.seed, self._device):
                branch.terms, branch.replay = recorder.record(work)
        start.restore()
        terms = self._replay(branch, step, inputs)
        eager.require_reached(start)
        require_close("terms", [terms[name] for name in expected], [*expected.values()])
        branch.checks += 1
        return terms


def _fresh_copy(step: Step) -> Step:
    """Returns a copy of the step that can be taken once more, with the same draws."""
    return replace(
        step, random=copy.deepcopy(step.random), backbone_pass=None, backbone_passes=0, answers=[]
    )
