"""Hands a loader process's batches over to the process that trains."""

import io
import mmap
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from histodg.errors import UserError

JOBS_A_WORKER = 2
"""A loader works so many jobs ahead, and has a buffer for each and one to spare."""
BUFFER_BYTES = 128 << 20
"""A buffer takes memory only as far as it is written, and none of /dev/shm."""
ALIGNMENT = 64


class Buffers:
    """Memory that forked loaders share with their parent, and fill again for batch after batch.

    Torch's own way maps new shared memory for each batch, which takes many times as long as a copy.
    """

    def __init__(self, workers: int) -> None:
        self.name, self._turn = id(self), 0
        self.memory = [mmap.mmap(-1, BUFFER_BYTES) for _ in range(workers * (JOBS_A_WORKER + 1))]
        _open_buffers[self.name] = self

    def next_of(self, worker: int) -> int:
        """Returns the number of the buffer that this loader, in its own process, fills next."""
        self._turn = (self._turn + 1) % (JOBS_A_WORKER + 1)
        return worker * (JOBS_A_WORKER + 1) + self._turn


_open_buffers: WeakValueDictionary[int, Buffers] = WeakValueDictionary()


def _copied_out(name: int, number: int, start: int, shape: tuple[int, ...], dtype: str) -> Tensor:
    memory = _open_buffers[name].memory[number]
    return torch.from_numpy(np.ndarray(shape, dtype, memory, start).copy())


class _Packer(ForkingPickler):
    """Writes each tensor into one buffer. One that does not fit goes torch's own way."""

    def __init__(self, file: io.BytesIO, buffers: Buffers | None, worker: int) -> None:
        super().__init__(file)
        self._buffers, self._used = buffers, 0
        self._number = buffers.next_of(worker) if buffers else 0

    def reducer_override(self, value: object) -> Any:
        start = self._used
        if not (self._buffers and type(value) is Tensor and start + value.nbytes <= BUFFER_BYTES):
            return NotImplemented
        array = value.numpy()
        np.ndarray(array.shape, array.dtype, self._buffers.memory[self._number], start)[...] = array
        self._used += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
        return _copied_out, (self._buffers.name, self._number, start, array.shape, array.dtype.str)


class Parcel:
    """Moves an item's tensors to shared memory at once, and unpickles as the item itself.

    Otherwise a background thread of the worker's queue moves them. If shared memory is full, that
    thread drops the item, and the training process waits for it for ever.
    """

    def __init__(self, item: object, buffers: Buffers | None, worker: int) -> None:
        try:
            _Packer(file := io.BytesIO(), buffers, worker).dump(item)
        except RuntimeError as error:
            raise UserError(
                f"A loader process cannot put a batch into shared memory: {error}. If /dev/shm is "
                "full, enlarge it (for a container, with --shm-size=8g), or lower "
                "train.loader_workers. With 0, no shared memory is used."
            ) from None
        self._pickled = file.getvalue()

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._pickled,)
