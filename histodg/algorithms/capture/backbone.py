"""Captures the backbone alone as two graphs, forward and backward, inside an eager step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from histodg.algorithms.capture.graph import (
    CHECKED_REPLAYS,
    failure_reason,
    features_without_draws,
    new_recorder,
    require_close,
)
from histodg.algorithms.precision import features_in
from histodg.algorithms.randomness import seeded

MAX_SHAPES = 3

Grads = Sequence[Tensor | None]


class _Graphs:
    """Holds the two graphs for one shape of input, with the activations of the latest pass."""

    def __init__(self, backbone: nn.Module, precision: torch.dtype, images: Tensor) -> None:
        self._backbone, self._precision = backbone, precision
        self._recorder = new_recorder(images.device)
        tracked = torch.is_grad_enabled()
        self.weights = [w for w in backbone.parameters() if tracked and w.requires_grad]
        self._images = images.detach().clone().requires_grad_(tracked and images.requires_grad)
        self._forward: Callable[[], None] | None = None
        self.checks = 0
        self.latest: object = None
        """This token names the forward pass whose backward pass can still be replayed."""

    def check(self, images: Tensor) -> None:
        """Records the graphs if need be, and raises unless a replay agrees with an eager pass."""
        with self._recorder.warming():
            # A copy is laid out as the recorded input is, so nothing is left to compile later.
            features, grads = self.eagerly(images.detach().clone(), _test_gradient)
        if self._forward is None:
            self._record()
        require_close("features", [self.forward(images)], [features])
        if grads:
            require_close(
                "gradients",
                _without_none(self.backward(_test_gradient(features))),
                _without_none(grads),
            )
        self.checks += 1

    def eagerly(self, images: Tensor, grad: Callable[[Tensor], Tensor]) -> tuple[Tensor, Grads]:
        """Returns the features and their gradients, computed without the graphs."""
        images = images.detach().requires_grad_(self._images.requires_grad)
        with self._leaves(images) as leaves:
            features = features_without_draws(self._precision, self._backbone, images)
            return features.detach(), _gradients(features, leaves, grad(features.detach()))

    def forward(self, images: Tensor) -> Tensor:
        assert self._forward
        self._images.detach().copy_(images.detach())
        self._forward()
        self.latest = object()
        return self._features.clone()

    def backward(self, grad: Tensor) -> Grads:
        self._output_grad.copy_(grad)
        self._backward()
        self.latest = None
        # Copies, in few kernels: a rule may keep them while it takes the next gradient.
        copies = iter(torch._foreach_mul(_without_none(self._grads), 1))
        return [None if found is None else next(copies) for found in self._grads]

    def _record(self) -> None:
        images, record = self._images, self._recorder.record
        with self._leaves(images) as leaves:
            features, self._forward = record(
                lambda: features_in(self._precision, self._backbone, images)
            )
            self._features, self._output_grad = features.detach(), torch.zeros_like(features)
            if leaves:
                self._grads, self._backward = record(
                    lambda: _gradients(features, leaves, self._output_grad)
                )

    @contextmanager
    def _leaves(self, images: Tensor) -> Iterator[list[Tensor]]:
        """Yields the tensors to differentiate by.

        Within the block, the backbone has new parameters that share the old ones' memory, because
        DistributedDataParallel and earlier passes tie the old ones to the default stream.
        """
        aliases = {weight: nn.Parameter(weight.detach()) for weight in self.weights}
        originals = [(m._parameters, dict(m._parameters)) for m in self._backbone.modules()]
        for held, original in originals:
            held.update({name: aliases[w] for name, w in original.items() if w in aliases})
        leaves: list[Tensor] = list(aliases.values())
        if images.requires_grad:
            leaves.append(images)
        try:
            with torch.set_grad_enabled(bool(leaves)):
                yield leaves
        finally:
            for held, original in originals:
                held.update(original)


def _test_gradient(features: Tensor) -> Tensor:
    """Returns an arbitrary gradient of the features, with which to check the backward graph."""
    return features.cos() / len(features)


def _gradients(features: Tensor, leaves: list[Tensor], grad: Tensor) -> Grads:
    return torch.autograd.grad(features, leaves, grad, allow_unused=True) if leaves else []


def _without_none(grads: Grads) -> list[Tensor]:
    return [grad for grad in grads if grad is not None]


class _Replayed(torch.autograd.Function):
    """Presents the replayed graphs to autograd as one operation."""

    @staticmethod
    def forward(ctx: Any, graphs: _Graphs, images: Tensor, *weights: Tensor) -> Tensor:
        features = graphs.forward(images)
        ctx.graphs, ctx.turn = graphs, graphs.latest
        ctx.save_for_backward(images)
        return features

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        graphs = ctx.graphs
        if graphs.latest is ctx.turn:
            grads = graphs.backward(grad)
        else:  # a later pass or an earlier gradient has used up the activations
            _, grads = graphs.eagerly(*ctx.saved_tensors, lambda _: grad)
        # The images' gradient follows those of the weights, if the images need one.
        count = len(graphs.weights)
        of_images = grads[count] if len(grads) > count else None
        return None, of_images, *grads[:count]


class CapturedBackbone:
    """Stands in for a backbone that is in evaluation mode, and so changes no buffer."""

    def __init__(self, backbone: nn.Module, precision: torch.dtype) -> None:
        self._backbone, self._precision = backbone, precision
        self._passes: dict[tuple[object, ...], _Graphs] = {}
        self.replays = 0
        self.failure: str | None = None

    def forget(self) -> None:
        """Frees the graphs. Call it whenever other weights are to be trained."""
        self._passes = {}

    def __call__(self, images: Tensor) -> Tensor:
        graphs = None if self.failure else self._checked(images)
        if graphs is None:
            return features_in(self._precision, self._backbone, images)
        self.replays += 1
        replayed: Callable[..., Tensor] = _Replayed.apply
        return replayed(graphs, images, *graphs.weights)

    def _checked(self, images: Tensor) -> _Graphs | None:
        """Returns the graphs for these images, or None until they have passed all checks."""
        key = images.shape, images.dtype, images.requires_grad, torch.is_grad_enabled()
        try:
            if key not in self._passes and len(self._passes) < MAX_SHAPES:
                self._passes[key] = _Graphs(self._backbone, self._precision, images)
            graphs = self._passes.get(key)
            if graphs is None or graphs.checks == CHECKED_REPLAYS:
                return graphs
            with seeded(0, images.device):  # which leaves the generator as it was
                graphs.check(images)
        except Exception as error:  # if the fault is the backbone's, the eager pass raises it again
            self.failure = failure_reason(error)
            self.forget()
        return None
