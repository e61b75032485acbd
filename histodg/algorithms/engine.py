"""Computes gradients over all ranks and applies them, on behalf of every rule.

Each rank runs the backbone on its share of the batch, gathers the features, and computes the whole
loss. The gather's backward pass is its exact adjoint, so the ranks together differentiate the sum
of their equal losses. Averaging their gradients then gives that of one process, for the backbone
and for every module behind the gather alike.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from histodg.algorithms.distributed import World
from histodg.algorithms.optimizer import FusedAdam, LossScale, ParamGroup
from histodg.algorithms.randomness import RandomSource

Gradients = dict[str, Tensor]
"""This maps parameters' names to gradients. One that the loss does not reach has no entry."""


@dataclass(frozen=True)
class Adam:
    """Describes an Adam optimizer over some modules, for `Algorithm.optimizers` to return.

    If `lr` or `weight_decay` is left out, the run's hyper-parameter of that name is used.
    """

    modules: Sequence[nn.Module]
    lr: float | None = None
    weight_decay: float | None = None
    betas: tuple[float, float] = (0.9, 0.999)


class _Touch(torch.autograd.Function):
    """Links the loss to every weight, without giving any of them a gradient."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *weights: Tensor) -> Tensor:
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)


class _Objective(nn.Module):
    """Hands a finished loss to DistributedDataParallel, which arms one reduction for each call.

    Wrapping the backbone instead would allow only one backward pass after each forward pass, and
    would leave the heads unreduced and free to drift apart. The reduction waits for every weight,
    so all are touched; `find_unused_parameters` would stall a GPU at each step instead.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)

    def forward(self, loss: Tensor) -> Tensor:
        touch: Callable[..., Tensor] = _Touch.apply
        return touch(loss, *self.weights)


class Engine:
    """Differentiates objectives over all ranks, and holds the optimizers."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Mapping[str, Adam],
        *,
        lr: float,
        weight_decay: float,
        world: World,
        scale: LossScale | None = None,
        own_rates: Sequence[tuple[nn.Module, float]] = (),
    ) -> None:
        """Builds the optimizers. `own_rates` gives some modules a learning rate of their own."""
        self.world, self.scale = world, scale
        self._trainable: dict[str, Tensor] = {
            name: weight for name, weight in model.named_parameters() if weight.requires_grad
        }
        self._optimizers = {
            name: FusedAdam(
                _groups(a.modules, lr if a.lr is None else a.lr, own_rates),
                weight_decay if a.weight_decay is None else a.weight_decay,
                a.betas,
            )
            for name, a in optimizers.items()
        }
        self.hold(())

    def hold(self, held: Iterable[Tensor]) -> None:
        """Trains all weights but these, which autograd then skips. All ranks must call this."""
        held = set(held)
        self.weights = {n: weight for n, weight in self._trainable.items() if weight not in held}
        for weight in self._trainable.values():
            weight.requires_grad_(weight not in held)
        self._parallel: nn.Module | None = None
        if self.world.size > 1:
            self._parallel = DistributedDataParallel(_Objective(self.weights.values()))

    def gradients(self, loss: Tensor, *, keep_graph: bool = False) -> Gradients:
        """Returns the gradient of `loss`, averaged over the ranks and free of the loss scale."""
        weights = self.weights
        if not loss.requires_grad and len(weights) < len(self._trainable):
            return {}
        if self.scale:
            loss = loss * self.scale.factor
        if self._parallel is not None:
            # The reduction leaves zeros where the loss does not reach, and Adam must skip those.
            reached = _leaves(loss)
            weights = {name: weight for name, weight in weights.items() if weight in reached}
            loss = self._parallel(loss)
        loss.backward(retain_graph=keep_graph)
        gradients = {name: w.grad for name, w in weights.items() if w.grad is not None}
        self.clear_gradients()
        if self.scale and gradients:
            self.scale.unscale(list(gradients.values()))
        return gradients

    def differentiable_gradient(self, loss: Tensor) -> Tensor:
        parts = torch.autograd.grad(
            loss, list(self.weights.values()), create_graph=True, allow_unused=True
        )
        # `autograd.grad` bypasses DistributedDataParallel.
        local = torch.cat([part.flatten() for part in parts if part is not None])
        return self.world.sum(local) / self.world.size

    def descend(self, gradients: Gradients, optimizers: Iterable[str]) -> None:
        by_weight = {id(self.weights[name]): gradient for name, gradient in gradients.items()}
        for name in optimizers:
            self._optimizers[name].step(by_weight, self.scale.overflowed if self.scale else None)
        if self.scale:
            self.scale.update()
        self.clear_gradients()

    def reset(self, lr: float | None) -> None:
        for optimizer in self._optimizers.values():
            optimizer.reset(lr)

    def clear_gradients(self) -> None:
        for weight in self.weights.values():
            weight.grad = None

    def tensors(self) -> dict[tuple[str, str], Tensor]:
        """Returns what the optimizers and the loss scale keep between steps, by kind and name."""
        kept = {
            (f"{kind} of Adam", f"{name}.{position}"): tensor
            for name, optimizer in self._optimizers.items()
            for kind, position, tensor in optimizer.tensors()
        }
        scale = self.scale.state_dict() if self.scale else {}
        return kept | {(f"{kind} of the loss scale", ""): tensor for kind, tensor in scale.items()}

    def state_dict(self) -> dict[str, Any]:
        return {name: optimizer.state_dict() for name, optimizer in self._optimizers.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, optimizer in self._optimizers.items():
            optimizer.load_state_dict(state[name])


def _groups(
    modules: Sequence[nn.Module], lr: float, own_rates: Sequence[tuple[nn.Module, float]]
) -> list[ParamGroup]:
    """Groups the weights by learning rate. The group with the optimizer's own rate comes first."""
    common = dict.fromkeys(p for p in nn.ModuleList(modules).parameters() if p.requires_grad)
    others = []
    for module, own in own_rates:
        weights = [weight for weight in module.parameters() if weight in common]
        if weights:
            others.append(ParamGroup([*weights], own))
        for weight in weights:
            del common[weight]
    return [ParamGroup([*common], lr), *others]


def _leaves(loss: Tensor) -> set[Tensor]:
    """Returns the tensors to which a backward pass from `loss` gives a gradient."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(source for source, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}


Question = Callable[[int], bool]
"""A rule asks this of the number of finished steps, such as whether a warm-up is over."""


@dataclass
class Step:
    """Holds what the learner lends to a rule for one training step."""

    index: int
    batch_size: int
    seed: int
    random: RandomSource
    engine: Engine
    host_labels: Tensor
    backbone_draws: bool = True
    """This is false where the backbone is known to need no random numbers."""
    backbone_pass: Callable[[Tensor], Tensor] | None = None
    """This is called in place of the backbone, where that is captured."""
    recording: bool = False
    """This is true if later steps will replay this one's operations without running the rule."""
    backbone_passes: int = 0
    answers: list[tuple[Question, bool]] = field(default_factory=list)
    """A recording of this step serves every other that gives the same answers."""
