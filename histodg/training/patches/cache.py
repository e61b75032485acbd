"""Keeps decoded patches, within a budget, from one run of a worker to the next."""

import gc
import math
import mmap
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histodg._util.images import Image
from histodg._util.progress import say
from histodg.algorithms.distributed import CPU, World
from histodg.shards.index import Index
from histodg.shards.reader import Reader, Rows
from histodg.training.machine_use import MachineUse

GPU_SHARE = 0.3
"""All the workers on a GPU together keep patches in at most this share of its memory."""
GB_PER_LOADER = 0.5
MIN_GB = 0.15
"""This is the budget without loaders. A CPU trains then, and decoding is a small part of that."""


def on_device(values: NDArray[Any], device: torch.device) -> Tensor:
    """Copies an array to the device, without waiting for a GPU."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def _shared(shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    """Returns zeros that forked loaders share. They take memory once written, and no /dev/shm."""
    count = math.prod(shape)
    memory = mmap.mmap(-1, max(1, count * np.dtype(dtype).itemsize))
    return np.frombuffer(memory, dtype, count).reshape(shape)


class CachedPatches:
    """Tracks which rows of one dataset have a slot, and which slots hold their patch already."""

    def __init__(self, rows: int, capacity: int, side: int, device: torch.device) -> None:
        self.capacity, self.side, self.device = capacity, side, device
        self.slots = _shared((rows,), np.int64)
        self.slots[:] = -1
        self.filled = _shared((capacity + 1,), np.bool_)
        """The last entry stays false, for the rows without a slot, whose slot number is -1."""

    def reserve(self, groups: Sequence[Rows]) -> None:
        """Gives slots to as many rows as fit, the first group first.

        Rows that are not asked for keep their slots while there is room.
        """
        wanted = np.concatenate(
            [rows[np.argsort(self._lacks(rows), stable=True)] for rows in groups]
        )
        wanted = wanted[np.sort(np.unique(wanted, return_index=True)[1])][: self.capacity]
        new = wanted[self.slots[wanted] < 0]
        spare = np.setdiff1d(np.arange(self.capacity), self.slots[wanted])
        taken = spare[np.argsort(self.filled[spare], stable=True)][: len(new)]
        self.slots[np.isin(self.slots, taken)] = -1
        self.filled[taken] = False
        self.slots[new] = taken

    def absent(self, rows: Rows) -> Rows:
        """Returns those of the rows that are not cached, and so must be decoded."""
        return rows[self._lacks(rows)]

    def _lacks(self, rows: Rows) -> NDArray[np.bool_]:
        return np.asarray(~self.filled[self.slots[rows]])


class HostPatches(CachedPatches):
    """Caches patches in the host's memory, where any process that loads can fill and read them."""

    def __init__(self, rows: int, capacity: int, side: int, device: torch.device) -> None:
        super().__init__(rows, capacity, side, device)
        self._pixels = _shared((capacity, side, side, 3), np.uint8)

    def __reduce__(self) -> tuple[Any, ...]:
        # A loader that is not forked cannot share the memory, and so keeps nothing.
        return HostPatches, (len(self.slots), 0, self.side, CPU)

    def image(self, reader: Reader, row: int) -> Image:
        slot = self.slots[row]
        if self.filled[slot]:
            # A copy, since a plug-in may change what it is given.
            return np.array(self._pixels[slot])
        image = reader.image(row)
        slot = self.slots[row]  # Another process may have reassigned it during the decoding.
        if slot >= 0:
            self._pixels[slot] = image
            self.filled[slot] = True
        return image


class DevicePatches(CachedPatches):
    """Caches patches on the device. The training process fills it with what its loaders decode."""

    def __init__(self, rows: int, capacity: int, side: int, device: torch.device) -> None:
        super().__init__(rows, capacity, side, device)
        shape = max(1, capacity), side, side, 3
        self._pixels = torch.empty(shape, dtype=torch.uint8, device=device)

    def gather(self, rows: Rows, arrived: Rows, pixels: Tensor | None) -> Tensor:
        """Returns the patches of `rows`, and caches the new ones that have a slot.

        `pixels` holds the patches that were just decoded, and `arrived` holds their rows, sorted.
        """
        if pixels is None:
            return self._take(self._pixels, self.slots[rows])
        pixels = pixels.to(self.device, non_blocking=True)
        kept = np.flatnonzero(self.slots[arrived] >= 0)
        if len(kept):
            slots = self.slots[arrived[kept]]
            self._pixels.index_copy_(0, on_device(slots, self.device), self._take(pixels, kept))
            self.filled[slots] = True
        batch = self._take(self._pixels, self.slots[rows].clip(0))
        uncached = np.flatnonzero(self.slots[rows] < 0)
        if len(uncached):
            own = self._take(pixels, arrived.searchsorted(rows[uncached]))
            batch.index_copy_(0, on_device(uncached, self.device), own)
        return batch

    def _take(self, pixels: Tensor, places: NDArray[np.intp]) -> Tensor:
        return pixels.index_select(0, on_device(places, self.device))


Patches = TypeVar("Patches", bound=CachedPatches)
Result = TypeVar("Result")


class PatchCache:
    """Holds one process's cached patches: one variant of one dataset, on the host or the device."""

    def __init__(self, machine_use: MachineUse | None = None) -> None:
        """Takes its budget from `machine_use`, and keeps nothing if there is none."""
        self._use = machine_use or MachineUse(cache_gb=0)
        self._content, self._given_up = "", False
        self._kept: CachedPatches | None = None

    def open(self, kind: type[Patches], index: Index, device: torch.device) -> Patches:
        """Returns the cached patches of this dataset, and drops those of any other."""
        description, rows = index.description, len(index.patches)
        content = f"{description.fingerprint} {description.patches_md5}"
        if not (isinstance(self._kept, kind) and content == self._content):
            self._kept = None  # before its successor takes memory
            side = description.info.size
            on_gpu = kind is DevicePatches and device.type == "cuda"
            budget = self._budget(device if on_gpu else None)
            self._kept = kind(rows, min(rows, int(budget) // (3 * side**2)), side, device)
            self._content = content
        return self._kept

    def giving_way(self, train: Callable[[], Result], world: World) -> Result:
        """Calls `train`, and again without the cache if an automatic budget filled the GPU."""
        try:
            return train()
        except torch.OutOfMemoryError:
            holds_some = isinstance(self._kept, DevicePatches) and self._kept.capacity > 0
            # Other ranks would be waiting in the step that this one has left.
            if not holds_some or self._use.cache_gb is not None or world.size > 1:
                raise
        say("note: The GPU is full, so decoded patches are no longer kept on it.")
        self._kept, self._given_up = None, True
        gc.collect()
        return train()

    def _budget(self, gpu: torch.device | None) -> float:
        if self._use.cache_gb is not None:
            return 1e9 * self._use.cache_gb
        if self._given_up:
            return 0
        if gpu is None:
            return 1e9 * max(MIN_GB, GB_PER_LOADER * self._use.loader_workers)
        torch.cuda.empty_cache()
        free, whole = torch.cuda.mem_get_info(gpu)
        return min(GPU_SHARE * whole / self._use.runs_per_gpu, free / 2)
