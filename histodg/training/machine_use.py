"""Decides how a run uses its machine. None of that is part of a run's key."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal

import torch

from histodg.algorithms.distributed import World
from histodg.config import TrainSettings
from histodg.embedding.embedder import Precision, choose_precision, explaining_compiler_failures
from histodg.errors import UserError

MOST_LOADER_WORKERS = 12
STEPS_TO_CAPTURE = 100
"""Capturing costs about ten steps, in which the graph is made and checked."""
STEPS_TO_COMPILE = 20_000
"""Compiling takes two or three minutes, and a worker's runs share the compiled code."""


@dataclass(frozen=True)
class MachineUse:
    """The settings of `train` that concern speed and memory, resolved for one device."""

    precision: Precision | Literal["auto"] = "auto"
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
        choose_precision(train.precision, device)  # It refuses what the device cannot do.
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", train.processes))
        # On a CPU, loading would only take cores from the network.
        workers = max(1, min(MOST_LOADER_WORKERS, cores // ranks - 1)) if on_gpu else 0
        return cls(
            train.precision,
            train.compile is True,
            on_gpu if train.augment_on == "auto" else train.augment_on == "device",
            workers if train.loader_workers is None else train.loader_workers,
            _save_seconds(),
            train.checkpoint_activations,
            train.capture is True,
            train.cache_gb,
            train.runs_per_gpu if train.processes == 1 else 1,
        )

    def for_fine_tuning(
        self, train: TrainSettings, world: World, steps: int, runs: int
    ) -> "MachineUse":
        """Turns capture and compilation on where they are `auto`, and `runs` such runs repay them.

        Several processes exchange values within a step, so a graph would hold little of it.
        """
        if world.device.type != "cuda":
            return self
        captures = train.capture == "auto" and world.size == 1 and steps >= STEPS_TO_CAPTURE
        compiles = train.compile == "auto" and steps * runs >= STEPS_TO_COMPILE
        return replace(self, capture=self.capture or captures, compile=self.compile or compiles)

    def explaining_the_compiler(self) -> AbstractContextManager[None]:
        """Turns a failure of `torch.compile`, if that is used, into advice."""
        return explaining_compiler_failures() if self.compile else nullcontext()


def _save_seconds() -> int:
    text = os.environ.get("HISTODG_SAVE_SECONDS", "30")
    if not text.isdecimal():
        raise UserError(f"HISTODG_SAVE_SECONDS must be a whole number of seconds, not {text!r}.")
    return int(text)
