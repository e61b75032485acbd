"""Declares the options of `histodg sweep`. Importing this is instant."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, TypedDict

from histodg._util.options import Flag

_COUNT = Flag("N", 1)


class SweepOptions(TypedDict, total=False):
    """These say which runs to make. They outrank params.yaml, whose nulls the preset fills."""

    datasets: Annotated[Sequence[str], Flag("NAMES", spellings=("--datasets", "--dataset", "-d"))]
    """Name the datasets, with commas or repeated. Default: params.yaml's, or the preset's."""
    algorithms: Annotated[
        Sequence[str], Flag("NAMES", spellings=("--algorithms", "--algorithm", "-a"))
    ]
    """Name the methods, with commas or repeated. Default: params.yaml's, or the preset's."""
    preset: Annotated[str | None, Flag("paper|frozen|slides|wilds")]
    """Take ready settings. `paper` is the published benchmark. `frozen` has all methods on a frozen
    backbone, and needs no GPU. `slides` is for one label a slide. `wilds` splits CAMELYON17 as
    WILDS does."""
    settings: Mapping[str, object]
    """Change settings by their dotted names, as in `{"train.steps": 40}`."""
    compare: Mapping[str, Sequence[object]]
    """Give settings several values, as in `{"train.backbone": ["a", "b"]}`."""
    draws: Annotated[int | None, _COUNT]
    """Try this many sets of hyper-parameters. Default: `sweep.draws`."""
    trials: Annotated[int | None, _COUNT]
    """Repeat each run this often, with another split and seed. Default: `sweep.trials`."""
    leave_one_domain_out: bool
    """Add the runs that `report --selection leave-one-domain-out` needs."""


@dataclass(frozen=True)
class Slurm:
    """Says what one job asks for. GPUs, cores and memory are for each of its nodes."""

    partition: Annotated[str | None, Flag("NAME")] = None
    """Slurm: submit to this partition."""
    gpus: Annotated[int | None, Flag("N", 0)] = None
    """Slurm: ask for so many GPUs a node, each with one process. Default: `train.processes`."""
    time: Annotated[str, Flag("H:MM:SS")] = "24:00:00"
    """Slurm: limit a job to this time. Default: 24:00:00."""
    cpus: Annotated[int | None, _COUNT] = None
    """Slurm: ask for so many cores a node. Default: 8 a GPU."""
    memory: Annotated[str | None, Flag("SIZE")] = None
    """Slurm: ask for this memory on each node, as in 64G."""
    nodes: Annotated[int, _COUNT] = 1
    """Slurm: let each run span so many nodes."""
    options: Annotated[Mapping[str, str | bool], Flag("NAME=VALUE", spellings=("--sbatch",))] = (
        field(default_factory=dict)
    )
    """Slurm: give any other option of sbatch, as in `account=lab`."""
    wait: bool = False
    """Slurm: return only when the jobs have ended."""
