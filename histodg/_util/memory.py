"""Turning an allocator's failure into advice."""

from collections.abc import Iterator
from contextlib import contextmanager

from histodg.errors import UserError

SIGNS = ("out of memory", "can't allocate memory", "alloc_failed")
"""Words in what torch and CUDA's libraries raise. Only a GPU's error has a class of its own."""


@contextmanager
def advising(doing: str, advice: str) -> Iterator[None]:
    """Raises a UserError with the advice if memory runs out within the block."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error).lower() for s in SIGNS):
            raise
        cause = ". ".join(str(error).splitlines()[0].split(". ")[:2]) if str(error) else "host"
        raise UserError(f"Memory ran out while {doing} ({cause.rstrip('.')}). {advice}") from None
