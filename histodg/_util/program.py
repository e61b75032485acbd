"""What every command, stage and worker does around its work."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

from histodg.errors import friendly_errors


@contextmanager
def program() -> Iterator[None]:
    # Python would spend a second looking for garbage among torch's objects as they are imported,
    # and another on its way out. Young objects are searched as often as before.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)
    with friendly_errors():
        yield
