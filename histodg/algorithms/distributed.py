"""Joins the processes that train one run together, and exchanges values between them."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.multiprocessing.spawn import spawn

from histodg._util.gpus import require_usable_gpus
from histodg._util.processes import under_torchrun
from histodg.errors import UserError

T = TypeVar("T")

CPU = torch.device("cpu")

# Ranks wait while the first one downloads weights or writes to slow storage.
_TIMEOUT = timedelta(hours=1)


class _SumOverRanks(torch.autograd.Function):
    """Sums a tensor over all ranks. The sum is its own adjoint, so all its derivatives exist."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _sum_over_ranks(gradient)


_sum_over_ranks: Callable[[Tensor], Tensor] = _SumOverRanks.apply


@dataclass(frozen=True)
class World:
    """Gives one process's place among `size`. All ranks must make the same calls in one order."""

    rank: int = 0
    size: int = 1
    device: torch.device = CPU

    def share(self, n: int) -> range:
        """Returns the contiguous positions, out of `n`, that this rank holds. There may be none."""
        return range(n * self.rank // self.size, n * (self.rank + 1) // self.size)

    def broadcast(self, value: T) -> T:
        """Returns rank 0's value, which must be picklable."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]

    def gather_objects(self, value: T) -> list[T]:
        """Returns every rank's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        """Returns the sum of every rank's tensor. Gradients flow through it."""
        return _sum_over_ranks(tensor) if self.size > 1 else tensor

    def gather(self, part: Tensor, n: int) -> Tensor:
        """Joins the ranks' shares of `n` positions along dimension 1. Gradients flow through it."""
        if self.size == 1:
            return part
        share = self.share(n)
        # Summing zero-padded parts is exact, and needs no special case for uneven or empty ones.
        padding = (0, 0) * (part.ndim - 2) + (share.start, n - share.stop)
        return self.sum(torch.nn.functional.pad(part, padding))


@contextmanager
def join_world(gpu: int = 0) -> Iterator[World]:
    """Joins the processes that torchrun started, or else stands alone on this visible GPU."""
    launched = under_torchrun()
    size = int(os.environ["WORLD_SIZE"]) if launched else 1
    device = CPU
    require_usable_gpus()
    if torch.cuda.is_available():
        local_rank = int(os.environ["LOCAL_RANK"]) if launched else gpu
        gpus = torch.cuda.device_count()
        if local_rank >= gpus:
            raise UserError(
                f"Each process needs a GPU of its own, and this machine has {gpus}. "
                f"Set train.processes to at most {gpus}."
            )
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
        # A run has few shapes, so timing the convolution kernels for each soon pays.
        torch.backends.cudnn.benchmark = True
    if size == 1:
        yield World(device=device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
    yield World(dist.get_rank(), size, device)
    # Only on success. After an error this would block while the other ranks wait in a collective,
    # and hold every GPU until they time out. A rank that exits makes torchrun end the others.
    dist.destroy_process_group()


def on_cpu_ranks(size: int, work: Callable[[World], T]) -> list[T]:
    """Runs a picklable function in `size` new processes, and returns each one's result."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        spawn(_cpu_rank, (size, work, folder), nprocs=size)
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(size)]


def _cpu_rank(rank: int, size: int, work: Callable[[World], object], folder: Path) -> None:
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    rendezvous = f"file://{folder}/store"
    dist.init_process_group(
        "gloo", init_method=rendezvous, rank=rank, world_size=size, timeout=timedelta(minutes=2)
    )
    try:
        (folder / str(rank)).write_bytes(pickle.dumps(work(World(rank, size))))
    finally:
        dist.destroy_process_group()


class _PooledBatchNorm(nn.BatchNorm2d):
    """Normalizes over the images of all ranks. PyTorch's SyncBatchNorm refuses the CPU."""

    world: World

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return super().forward(input)
        axes = (0, 2, 3)
        count = self.world.sum(input.new_full((), input.numel() // self.num_features))
        mean = self.world.sum(input.sum(axes)) / count
        centred = input - mean[:, None, None]
        variance = self.world.sum(centred.square().sum(axes)) / count
        self._track(mean, variance * count / (count - 1))
        scale = (variance + self.eps).rsqrt()
        if not self.affine:
            return centred * scale[:, None, None]
        return centred * (scale * self.weight)[:, None, None] + self.bias[:, None, None]

    @torch.no_grad()
    def _track(self, mean: Tensor, variance: Tensor) -> None:
        batches = self.num_batches_tracked
        if batches is None or self.running_mean is None or self.running_var is None:
            return
        batches += 1
        momentum = 1 / int(batches) if self.momentum is None else self.momentum
        self.running_mean.lerp_(mean, momentum)
        self.running_var.lerp_(variance, momentum)


def pool_batch_norms(module: nn.Module, world: World) -> None:
    """Makes each BatchNorm2d within `module` take its statistics over all ranks."""
    for name, child in module.named_children():
        if type(child) is not nn.BatchNorm2d:
            pool_batch_norms(child, world)
            continue
        pooled = _PooledBatchNorm(child.num_features)
        vars(pooled).update(vars(child), world=world)
        setattr(module, name, pooled)
