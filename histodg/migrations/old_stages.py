"""Stopping a stage of release 0.1.0 before it imports modules that are gone."""

import sys

from histodg.errors import friendly_errors
from histodg.workspace.paths import Workspace
from histodg.workspace.template import require_upgraded


def refuse_old_stage() -> None:
    """Ends the process if it is a stage of a workspace that needs `histodg upgrade`."""
    program = getattr(sys.modules["__main__"], "__spec__", None)
    if program and program.name.startswith("stages."):
        with friendly_errors():
            require_upgraded(Workspace.find())
