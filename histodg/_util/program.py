"""Sets up the logging and the error handling of every command, stage and worker."""

import atexit
import gc
import importlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from histodg.errors import friendly_errors


def collect_garbage_less_often() -> None:
    """Saves a second while torch's many objects are imported, and another as Python exits."""
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)


@contextmanager
def program() -> Iterator[None]:
    collect_garbage_less_often()
    with friendly_errors():
        yield


def import_tiatoolbox(module: str) -> ModuleType:
    """It would print every library's log lines, unless it finds a handler on the root logger."""
    root, placeholder = logging.getLogger(), logging.NullHandler()
    # It warns there of each slide that lacks a magnification, which histodg does not need.
    root.addFilter(_is_from_elsewhere)
    root.addHandler(placeholder)
    try:
        return importlib.import_module(f"tiatoolbox.{module}")
    finally:
        root.removeHandler(placeholder)
        logging.captureWarnings(False)


def _is_from_elsewhere(record: logging.LogRecord) -> bool:
    return "tiatoolbox" not in record.pathname
