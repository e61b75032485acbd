"""Importing TIAToolbox without handing it the program's logging."""

import importlib
import logging
from types import ModuleType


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
