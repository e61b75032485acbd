"""Updates weights with PyTorch's fused kernels for Adam and for loss scaling."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class ParamGroup:
    """Holds the weights that share a learning rate."""

    weights: list[Tensor]
    lr: float


class FusedAdam:
    """Runs Adam as two calls to PyTorch's fused kernels.

    torch.optim calls the same two, so the weights agree with its to the bit. But its bookkeeping
    costs a small network more than the update, and it must be told beforehand of a CUDA graph.
    """

    def __init__(
        self, groups: Sequence[ParamGroup], weight_decay: float, betas: tuple[float, float]
    ) -> None:
        self.groups, self._weight_decay, self._betas = groups, weight_decay, betas
        self._weights = [weight for group in groups for weight in group.weights]
        self._state: dict[int, dict[str, Tensor]] = {}
        """This holds the moments of each weight that has had a gradient, by its position."""
        # A kernel takes weights of one type.
        self._calls: dict[tuple[int, torch.dtype], list[int]] = {}
        numbers = (number for number, group in enumerate(groups) for _ in group.weights)
        for position, (number, weight) in enumerate(zip(numbers, self._weights, strict=True)):
            self._calls.setdefault((number, weight.dtype), []).append(position)

    def step(self, gradients: Mapping[int, Tensor], overflowed: Tensor | None) -> None:
        """Updates each weight whose `id` is in `gradients`. Nothing moves if `overflowed` is 1."""
        for (number, _), positions in self._calls.items():
            moving = [p for p in positions if id(self._weights[p]) in gradients]
            if not moving:
                continue
            weights = [self._weights[position] for position in moving]
            states = [self._state.get(position) or self._start(position) for position in moving]
            steps = [state["step"] for state in states]
            with torch.no_grad():
                torch._foreach_add_(steps, 1)
                torch._fused_adam_(
                    weights,
                    [_laid_out_as(weight, gradients[id(weight)]) for weight in weights],
                    [state["exp_avg"] for state in states],
                    [state["exp_avg_sq"] for state in states],
                    [],
                    steps,
                    lr=self.groups[number].lr,
                    beta1=self._betas[0],
                    beta2=self._betas[1],
                    weight_decay=self._weight_decay,
                    eps=1e-8,
                    amsgrad=False,
                    maximize=False,
                    found_inf=overflowed,
                )
                if overflowed is not None:
                    torch._foreach_sub_(steps, [overflowed] * len(steps))

    def reset(self, lr: float | None) -> None:
        """Forgets the moments. The first group takes `lr`, and the others keep their ratios."""
        self._state.clear()
        if lr is not None:
            common, *others = self.groups
            for group in others:
                group.lr *= lr / common.lr if common.lr else 1
            common.lr = lr

    def tensors(self) -> Iterator[tuple[str, int, Tensor]]:
        """Yields the kind, the weight's position and the tensor of each part of the state."""
        for position, state in self._state.items():
            yield from ((kind, position, tensor) for kind, tensor in state.items())

    def state_dict(self) -> dict[str, Any]:
        return {"state": dict(self._state), "rates": [group.lr for group in self.groups]}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for group, rate in zip(self.groups, saved["rates"], strict=True):
            group.lr = rate
        self._state.clear()
        for position, state in saved["state"].items():
            for kind, tensor in self._start(position).items():
                tensor.copy_(state[kind])

    def _start(self, position: int) -> dict[str, Tensor]:
        weight = self._weights[position]
        self._state[position] = {
            "step": weight.new_zeros((), dtype=torch.float32),
            "exp_avg": torch.zeros_like(weight),
            "exp_avg_sq": torch.zeros_like(weight),
        }
        return self._state[position]


def _laid_out_as(weight: Tensor, gradient: Tensor) -> Tensor:
    """Returns the gradient in the weight's memory layout, as the kernel walks memory in order."""
    if gradient.stride() == weight.stride():
        return gradient
    if gradient.is_contiguous() and weight.is_contiguous():  # as of a 1 × 1 convolution
        return gradient.as_strided(weight.shape, weight.stride())
    return torch.empty_like(weight).copy_(gradient)


FIRST_FACTOR = 2.0**14
STEPS_BEFORE_DOUBLING = 2000


class LossScale:
    """Scales the loss dynamically for float16, and decides on the device when to change the scale.

    torch's GradScaler unscales inside an optimizer's step, which is too late for rules that read
    their gradients or take several steps. This calls the same two kernels around each backward
    pass.
    """

    def __init__(self, device: torch.device) -> None:
        self.factor = torch.full((), FIRST_FACTOR, device=device)
        self.overflowed = torch.zeros((), device=device)
        """This is 1 if a gradient since the last update was not finite. Adam then skips a step."""
        self._calm_steps = torch.zeros((), dtype=torch.int32, device=device)

    def unscale(self, gradients: list[Tensor]) -> None:
        torch._amp_foreach_non_finite_check_and_unscale_(
            gradients, self.overflowed, self.factor.reciprocal()
        )
        # A rule may use them before the step is skipped, as MLDG does.
        for gradient in gradients:
            gradient.nan_to_num_(0, 0, 0)

    def update(self) -> None:
        torch._amp_update_scale_(
            self.factor, self._calm_steps, self.overflowed, 2, 0.5, STEPS_BEFORE_DOUBLING
        )
        self.overflowed.zero_()

    def state_dict(self) -> dict[str, Tensor]:
        return {"factor": self.factor, "calm_steps": self._calm_steps}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        self.factor.copy_(state["factor"])
        self._calm_steps.copy_(state["calm_steps"])
