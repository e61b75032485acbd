"""Loads a researcher's own components, and tells when their code has changed."""

from histodg.plugins.loading import (
    ENTRY_POINTS,
    describe_failure,
    load_plugins,
    reload_plugins,
    untracked_message,
    untracked_plugins,
)
from histodg.plugins.versions import version_of

__all__ = [
    "ENTRY_POINTS",
    "describe_failure",
    "load_plugins",
    "reload_plugins",
    "untracked_message",
    "untracked_plugins",
    "version_of",
]
