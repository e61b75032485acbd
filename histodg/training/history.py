"""Holds what a run has found so far, and the file from which it resumes."""

import errno
import io
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from histodg._util.files import write_bytes
from histodg._util.progress import say
from histodg.runs.record import Averaging, Checkpoint, Timings, best_checkpoint
from histodg.targets import MEASURES, Target
from histodg.targets.base import Predictions
from histodg.training.evaluation import Evaluator
from histodg.training.parts.swad import Weights


@dataclass
class History:
    checkpoints: list[Checkpoint] = field(default_factory=list)
    weights: dict[int, Weights] = field(default_factory=dict)
    """These are the weights, by step, of the checkpoints that are best by some measure."""
    predictions: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    """The predictions are kept by step, and then by held-out domain."""
    timings: Timings = field(default_factory=Timings)

    @property
    def step(self) -> int:
        return self.checkpoints[-1].step if self.checkpoints else 0

    def chosen(self, target: Target) -> Checkpoint | None:
        """Returns the best checkpoint by the first of the target's measures that is defined."""
        each = (best_checkpoint(self.checkpoints, metric) for metric in target.default_measures)
        return next(filter(None, each), None)

    def add(self, checkpoint: Checkpoint, weights: Weights) -> None:
        self.checkpoints.append(checkpoint)
        wanted = {best.step for m in MEASURES if (best := best_checkpoint(self.checkpoints, m))}
        self.weights = {step: kept for step, kept in self.weights.items() if step in wanted}
        if checkpoint.step in wanted:
            self.weights[checkpoint.step] = {n: t.to("cpu", copy=True) for n, t in weights.items()}

    def add_held_out(
        self, checkpoint: Checkpoint, predicted: Mapping[str, Predictions], evaluator: Evaluator
    ) -> None:
        """Scores a checkpoint's predictions on each held-out domain, and keeps them."""
        checkpoint.held_out = {d: evaluator.score_parts(d, own) for d, own in predicted.items()}
        if predicted and not evaluator.data.spec.serves_selection_only:
            tensors = {domain: torch.from_numpy(own) for domain, own in predicted.items()}
            self.predictions[checkpoint.step] = tensors

    def state_dict(self) -> dict[str, Any]:
        return {
            **vars(self),
            "checkpoints": [checkpoint.model_dump() for checkpoint in self.checkpoints],
            "timings": self.timings.model_dump(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.checkpoints = [Checkpoint(**fields) for fields in state["checkpoints"]]
        self.weights, self.predictions = state["weights"], state["predictions"]
        self.timings = Timings(**state["timings"])


def save_checkpoint(path: Path, state: dict[str, Any]) -> None:
    # Through memory, since torch's own writer reports a full disk as an unnamed RuntimeError.
    buffer = io.BytesIO()
    torch.save({**state, "release": version("histodg")}, buffer)
    write_bytes(path, buffer.getbuffer())


def load_checkpoint(path: Path) -> dict[str, Any] | None:
    """Returns None if there is none to trust. Starting again leads to the same result."""
    if not path.is_file():
        return None
    problem = "is damaged"
    try:
        # torch.load does not verify the archive's checksums.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip() is None:
                state: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
                if state.get("release") == version("histodg"):
                    return state
                problem = "was written by another release"
    except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError):
        pass
    except OSError as error:
        # A damaged offset makes zipfile seek to a negative position.
        if error.errno != errno.EINVAL:
            raise
    say(f"{path} {problem}, so this run starts again.")
    return None


@dataclass(frozen=True)
class Outcome:
    history: History
    diverged: bool
    averaging: Averaging | None
    warnings: list[str]
