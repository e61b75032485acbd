"""Averages the weights over steps, either as SWAD does or as a running mean."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

Weights = dict[str, Tensor]

START_PATIENCE = 3
END_PATIENCE = 6
TOLERANCE = 1.3


@dataclass
class Span:
    """Holds the mean weights of the steps `first` to `last`."""

    first: int
    last: int
    mean: Weights

    def extend(self, following: "Span") -> None:
        """Takes the steps that follow this span into its mean."""
        share = (following.last - self.last) / (following.last - self.first + 1)
        for name, tensor in following.mean.items():
            if tensor.is_floating_point():
                self.mean[name].lerp_(tensor.to(self.mean[name].device), share)
            else:
                self.mean[name].copy_(tensor)
        self.last = following.last


@dataclass
class Swad:
    """Averages the weights of every step in the valley of the validation loss (SWAD, Cha 2021).

    The valley starts at the first checkpoint that the next two do not beat. It ends before the
    first six in a row whose loss is above 1.3 times the mean of those three.
    """

    current: Span | None = None
    undecided: list[tuple[float, Span]] = field(default_factory=list)
    valley: Span | None = None
    threshold: float | None = None
    ended: bool = False

    def after_step(self, step: int, weights: Weights) -> None:
        if self.current is None:
            self.current = Span(step, step, {name: t.clone() for name, t in weights.items()})
        else:
            self.current.extend(Span(step, step, weights))

    def after_validation(self, loss: float) -> None:
        assert self.current is not None
        self.current.mean = {name: tensor.cpu() for name, tensor in self.current.mean.items()}
        self.undecided.append((loss, self.current))
        self.current = None
        if self.threshold is None:
            del self.undecided[:-START_PATIENCE]
            losses = [loss for loss, _ in self.undecided]
            if len(losses) < START_PATIENCE or losses[0] > min(losses):
                return
            self.threshold = TOLERANCE * sum(losses) / len(losses)
        # A loss under the threshold shows that everything up to it was still in the valley.
        while any(loss <= self.threshold for loss, _ in self.undecided):
            self._join(self.undecided.pop(0)[1])
        if len(self.undecided) == END_PATIENCE:
            self.ended = True
            self.undecided.clear()

    def result(self) -> Span:
        """Returns the valley or, if the loss never stopped falling, the last checkpoint's steps."""
        if self.threshold is None:
            return self.undecided[-1][1]
        while self.undecided:
            self._join(self.undecided.pop(0)[1])
        assert self.valley is not None
        return self.valley

    def _join(self, span: Span) -> None:
        if self.valley is None:
            self.valley = span
        else:
            self.valley.extend(span)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state to save at a checkpoint, where there is no current span."""
        return {
            "undecided": [(loss, vars(span)) for loss, span in self.undecided],
            "valley": self.valley and vars(self.valley),
            "threshold": self.threshold,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.undecided = [(loss, Span(**span)) for loss, span in state["undecided"]]
        self.valley = state["valley"] and Span(**state["valley"])
        self.threshold = state["threshold"]


@dataclass
class RunningMean:
    """Keeps the running mean of the weights, which Averaged (ERM++, Teterwak 2023) scores."""

    first: int
    """This is the first step whose weights count."""
    span: Span | None = None

    def after_step(self, step: int, weights: Weights) -> None:
        if self.span:
            # A checkpoint is read to the host.
            self.span.mean = {n: t.to(weights[n].device) for n, t in self.span.mean.items()}
            self.span.extend(Span(step, step, weights))
        elif step >= self.first:
            self.span = Span(step, step, {name: tensor.clone() for name, tensor in weights.items()})

    def state_dict(self) -> dict[str, Any]:
        return {"span": self.span and vars(self.span)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.span = state["span"] and Span(**state["span"])
