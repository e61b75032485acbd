"""A sweep's options. This imports nothing heavy, since `histodg.Study` names them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypedDict


class SweepOptions(TypedDict, total=False):
    """Which runs to make. These options outrank params.yaml, whose nulls the preset fills."""

    datasets: Sequence[str]
    algorithms: Sequence[str]
    preset: str | None
    settings: Mapping[str, object]
    """Settings by dotted name, as in `{"train.steps": 40}`."""
    compare: Mapping[str, Sequence[object]]
    """Settings that take several values, as in `{"train.backbone": ["a", "b"]}`."""
    draws: int | None
    trials: int | None
    leave_one_domain_out: bool


@dataclass(frozen=True)
class Slurm:
    """What one job asks for. GPUs, cores and memory are for each of its nodes."""

    partition: str | None = None
    gpus: int | None = None
    """Each GPU gets one process. None is `train.processes`, and 0 asks for none."""
    time: str = "24:00:00"
    cpus: int | None = None
    """None is 8 a GPU."""
    memory: str | None = None
    nodes: int = 1
    options: Mapping[str, str | bool] = field(default_factory=dict)
    """Any other option of sbatch."""
    wait: bool = False
    """Whether to return only when the jobs have ended."""
