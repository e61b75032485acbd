"""How a run uses its machine. None of it is part of a run's key."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from histodg.config import TrainSettings
from histodg.errors import UserError

MOST_LOADER_WORKERS = 12
PIXELS_AT_ONCE = 256 * 224**2
MOST_IMAGES_AT_ONCE = 1024


@dataclass(frozen=True)
class MachineUse:
    precision: torch.dtype = torch.float32
    """Of the backbone. Weights, heads, penalties and statistics stay in float32."""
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
        """`cores` is the share of the machine of all the run's ranks together."""
        on_gpu = device.type == "cuda"
        # On a CPU, loading would only take cores from the network.
        workers = max(1, min(MOST_LOADER_WORKERS, cores // train.processes - 1)) if on_gpu else 0
        return cls(
            _precision(train.precision, device),
            train.compile,
            on_gpu if train.augment_on == "auto" else train.augment_on == "device",
            workers if train.loader_workers is None else train.loader_workers,
            _save_seconds(),
            train.checkpoint_activations,
            train.capture,
            train.cache_gb,
            train.runs_per_gpu if train.processes == 1 else 1,
        )

    @contextmanager
    def explaining_the_compiler(self) -> Iterator[None]:
        if not self.compile:
            yield
            return
        # Only here, since the compiler takes about as long to load as the rest of torch.
        from torch._dynamo import config
        from torch._dynamo.exc import BackendCompilerFailed

        try:
            with config.patch(suppress_errors=False):  # which importing TIAToolbox turns on
                yield
        except BackendCompilerFailed as error:
            raise UserError(
                f"torch.compile failed: {str(error).strip().splitlines()[0]} "
                "Install a C++ compiler, or set train.compile to false."
            ) from None


def images_at_once(side: int, device: torch.device) -> int:
    """For a pass without gradients. A CPU gains nothing from many, and asks for none."""
    return min(MOST_IMAGES_AT_ONCE, PIXELS_AT_ONCE // side**2) if device.type == "cuda" else 0


def _save_seconds() -> int:
    text = os.environ.get("HISTODG_SAVE_SECONDS", "30")
    if not text.isdecimal():
        raise UserError(f"HISTODG_SAVE_SECONDS must be a whole number of seconds, not {text!r}.")
    return int(text)


def _precision(name: str, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        generation = torch.cuda.get_device_capability(device)[0]
        # Tensor cores came with generation 7 (V100), and bfloat16 with 8 (A100).
        best = "bfloat16" if generation >= 8 else "float16" if generation == 7 else "float32"
        if name == "bfloat16" != best:
            raise UserError(
                f"{torch.cuda.get_device_name(device)} has no bfloat16. Use train.precision auto."
            )
    else:
        best = "float32"
    precision: torch.dtype = getattr(torch, best if name == "auto" else name)
    return precision
