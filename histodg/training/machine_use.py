"""Decides how a run uses its machine. None of that is part of a run's key."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from histodg.config import TrainSettings
from histodg.embedding.embedder import choose_precision, explaining_compiler_failures
from histodg.errors import UserError

MOST_LOADER_WORKERS = 12
PIXELS_AT_ONCE = 256 * 224**2
MOST_IMAGES_AT_ONCE = 1024


@dataclass(frozen=True)
class MachineUse:
    """The settings of `train` that concern speed and memory, resolved for one device."""

    precision: torch.dtype = torch.float32
    """The backbone computes in it. Weights, heads, penalties and statistics stay in float32."""
    compile: bool = False
    augment_on_device: bool = False
    loader_workers: int = 0
    save_seconds: float = 0
    checkpoint_activations: bool = False
    capture: bool = False
    cache_gb: float | None = None
    runs_per_gpu: int = 1

    @classmethod
    def of(cls, train: TrainSettings, device: torch.device, cores: int) -> "MachineUse":
        """Resolves the settings for a run whose ranks have so many `cores` between them."""
        on_gpu = device.type == "cuda"
        # On a CPU, loading would only take cores from the network.
        workers = max(1, min(MOST_LOADER_WORKERS, cores // train.processes - 1)) if on_gpu else 0
        return cls(
            choose_precision(train.precision, device),
            train.compile,
            on_gpu if train.augment_on == "auto" else train.augment_on == "device",
            workers if train.loader_workers is None else train.loader_workers,
            _save_seconds(),
            train.checkpoint_activations,
            train.capture,
            train.cache_gb,
            train.runs_per_gpu if train.processes == 1 else 1,
        )

    def explaining_the_compiler(self) -> AbstractContextManager[None]:
        """Turns a failure of `torch.compile`, if that is used, into advice."""
        return explaining_compiler_failures() if self.compile else nullcontext()


def images_at_once(side: int, device: torch.device) -> int:
    """Returns the best batch size for a pass without gradients, or 0 on a CPU, which has none."""
    return min(MOST_IMAGES_AT_ONCE, PIXELS_AT_ONCE // side**2) if device.type == "cuda" else 0


def _save_seconds() -> int:
    text = os.environ.get("HISTODG_SAVE_SECONDS", "30")
    if not text.isdecimal():
        raise UserError(f"HISTODG_SAVE_SECONDS must be a whole number of seconds, not {text!r}.")
    return int(text)
