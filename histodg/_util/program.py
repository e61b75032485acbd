"""What every command, stage and worker does around its work."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

from histodg.errors import friendly_errors


def search_old_objects_less() -> None:
    """Python would spend a second on torch's objects as they are imported, and one as it exits."""
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)


@contextmanager
def program() -> Iterator[None]:
    search_old_objects_less()
    with friendly_errors():
        yield
