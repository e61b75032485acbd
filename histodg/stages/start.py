"""How every stage starts."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps

from histodg._util.program import program
from histodg.config import Settings, load_settings
from histodg.errors import friendly_errors, require_format
from histodg.shards.index import FORMAT
from histodg.workspace import Workspace
from histodg.workspace.template import require_upgraded


@contextmanager
def stage() -> Iterator[tuple[Workspace, Settings]]:
    with friendly_errors():
        workspace = Workspace.find()
        require_upgraded(workspace)
        yield workspace, load_settings(workspace.params)


def as_stage(body: Callable[[Workspace, Settings], None]) -> Callable[[], None]:
    @wraps(body)
    def main() -> None:
        with program(), stage() as (workspace, settings):
            body(workspace, settings)

    return main


def data_stage_arguments() -> list[str]:
    """What follows the format number, which data/dvc.yaml puts first."""
    require_format("data/dvc.yaml", int(sys.argv[1]), FORMAT)
    return sys.argv[2:]
