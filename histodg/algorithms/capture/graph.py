"""Records operations as a graph, on a GPU or a CPU, and compares replays with eager results."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from histodg.algorithms.precision import features_in
from histodg.algorithms.randomness import global_generators

T = TypeVar("T")

CHECKED_REPLAYS = 2
"""This many of a graph's first replays also run eagerly. The second reveals stale inputs."""
TOLERANCE = 0.1
"""A replay may differ from the eager result by this share of that result's size.

A GPU adds in any order, and Adam magnifies that where a gradient is about zero. Another batch or
dropout mask moves the gradient by about its own size.
"""


class NotCapturable(Exception):
    """Says why a graph cannot stand in for the eager computation."""


class Recorder(Protocol):
    """Makes graphs that share their memory: a replay may overwrite the others' results."""

    def warming(self) -> AbstractContextManager[None]:
        """Returns the context in which the work must run once before it is recorded."""

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        """Returns the work's result, and a function that replays it on the same tensors.

        Until the first replay, the result and all that the work writes hold undefined values.
        """


def features_without_draws(precision: torch.dtype, backbone: nn.Module, images: Tensor) -> Tensor:
    """Runs the backbone eagerly, and raises NotCapturable if it draws random numbers.

    A backbone's draws have a seed of their own, and a graph cannot reseed.
    """
    states = {generator: generator.get_state() for generator in global_generators(images.device)}
    features = features_in(precision, backbone, images)
    if not all(torch.equal(generator.get_state(), state) for generator, state in states.items()):
        raise NotCapturable("the backbone draws random numbers")
    return features


def require_close(
    what: str, found: Sequence[Tensor], eager: Sequence[Tensor], start: Sequence[Tensor] = ()
) -> None:
    """Raises NotCapturable unless the replayed tensors are close to the eager ones.

    The error is measured against the size of the eager tensors or, if `start` is given, against how
    far they moved from it.
    """
    size, error = _distance(eager, start), _distance(found, eager)
    # A run that diverges is reported as such, whichever way it runs.
    if size.isfinite() and not error <= TOLERANCE * size:
        raise NotCapturable(f"a replay gives other {what} than eager code")


def _distance(these: Sequence[Tensor], those: Sequence[Tensor]) -> Tensor:
    """Returns the Euclidean distance between two lists of tensors. An empty `those` is zero."""
    gaps = (a.double() - b for a, b in zip(these, those, strict=True)) if those else these
    distance: Tensor = torch.stack([gap.double().norm() for gap in gaps]).norm()
    return distance


def failure_reason(error: Exception) -> str:
    """Returns why capture failed, worded to follow "because"."""
    if isinstance(error, NotCapturable):
        return str(error)
    first_line = str(error).strip().partition("\n")[0]
    return f"it raises {type(error).__name__}: {first_line.rstrip('.')}"


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the one stream on which a device records.

    The default stream cannot be captured, and cuBLAS keeps a workspace for every other.
    """
    return torch.cuda.Stream(device)


@contextmanager
def no_waiting() -> Iterator[None]:
    """Makes any operation raise an error if the host would have to wait for the GPU."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class CudaRecorder:
    """Records CUDA graphs that share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, _side_stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @contextmanager
    def warming(self) -> Iterator[None]:
        # Whole waits, since tensors cross between the streams in both directions.
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            torch.cuda.synchronize(self._device)

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        # A dead autograd graph would tie weights to the default stream, and a dead CUDA graph
        # must not be destroyed during a capture.
        gc.collect()
        graph = torch.cuda.CUDAGraph()
        # Loader threads go on pinning memory, which the default mode would take for a breach.
        capture = torch.cuda.graph(
            graph, self._pool, self._stream, capture_error_mode="thread_local"
        )
        try:
            # A failed capture would leave its stream current. Refusing a wait before CUDA sees it
            # lets most failures end cleanly.
            with self.warming(), capture, no_waiting():
                result = work()
        except RuntimeError:
            # After a capture that CUDA itself ended, torch 2.12 still takes it to be under way.
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._stream.device.index, self._pool)
            raise
        return result, graph.replay


_READS = {"item", "tolist", "numpy", "cpu", "equal", "allclose"}
_READS |= {"__bool__", "__int__", "__float__", "__index__", "__array__"}
_SENDS = {"tensor", "new_tensor"}
_SENDING = "it makes a tensor from values on the host"

Operation = tuple[Callable[..., Any], Sequence[Any], dict[str, Any], list[Tensor]]
"""An operation is a function, its arguments, and the tensors that receive its results."""


class _StayOnDevice(TorchFunctionMode):
    """Refuses the calls that would move values between the host and a GPU."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _READS:
            raise NotCapturable(f"it reads a tensor's value on the host ({name})")
        if name in _SENDS or (name == "as_tensor" and not isinstance(args[0], Tensor)):
            raise NotCapturable(_SENDING)
        return func(*args, **(kwargs or {}))


class Tape(TorchDispatchMode):
    """Notes the operations that compute something. Views need no repeating."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Operation] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        _require_fixed(func, args)
        # Aliases keep today's shapes, and leave autograd its own objects.
        noted = tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}))
        result = func(*args, **(kwargs or {}))
        inputs = {tensor.untyped_storage()._cdata for tensor in _tensors(noted)}
        outputs = [tensor.detach() for tensor in _tensors(result)]
        writes = func._schema.is_mutable and torch.Tag.inplace_view not in func.tags
        if writes or any(tensor.untyped_storage()._cdata not in inputs for tensor in outputs):
            self.operations.append((func, noted[0], noted[1], outputs))
        return result


def _require_fixed(func: Any, args: Sequence[Any]) -> None:
    """Refuses an operation that takes values from the host, or whose output's shape varies."""
    if func is torch.ops.aten.lift_fresh.default and args[0].ndim:
        raise NotCapturable(_SENDING)
    varies = torch.Tag.dynamic_output_shape in func.tags
    if func is torch.ops.aten.index.Tensor:
        varies = any(index.dtype == torch.bool for index in _tensors(args[1]))
    if varies:
        raise NotCapturable(f"a tensor's shape depends on values ({func.__name__})")


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


@torch.no_grad()
def _replay(operations: Sequence[Operation]) -> None:
    for func, args, kwargs, outputs in operations:
        for output, result in zip(outputs, _tensors(func(*args, **kwargs)), strict=True):
            if output.data_ptr() != result.data_ptr():
                output.copy_(result)


class TapeRecorder:
    """Stands in for CUDA graphs on a CPU. It is as blind to Python and as strict, but no faster.

    It notes each operation with the very tensors that it read and wrote. A replay runs those
    operations again on that memory, so what is wrong to capture on a GPU is wrong here too.
    """

    def warming(self) -> AbstractContextManager[None]:
        return nullcontext()

    def record(self, work: Callable[[], T]) -> tuple[T, Callable[[], None]]:
        # Compiled kernels would go unnoted.
        with torch.compiler.set_stance("force_eager"), _StayOnDevice(), Tape() as tape:
            result = work()
        return result, partial(_replay, tape.operations)


def new_recorder(device: torch.device) -> Recorder:
    """Returns the recorder that suits a device."""
    return CudaRecorder(device) if device.type == "cuda" else TapeRecorder()
