"""Averaged (ERM++, Teterwak 2023): the running mean of the weights stands in for the latest."""

from dataclasses import dataclass
from typing import Any

from histodg.training.parts.swad import Span, Weights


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
