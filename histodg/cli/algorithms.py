"""`histodg algorithms` and `histodg check-algorithm`."""

from functools import partial
from typing import Annotated

import typer


def algorithms(
    name: Annotated[str | None, typer.Argument(help="Show only this one, such as CORAL.")] = None,
) -> None:
    """List the methods, their papers and their hyper-parameters."""
    from histodg.planning.listing import list_algorithms
    from histodg.workspace.template import workspace_if_any

    print(list_algorithms(workspace_if_any(), name))


def check_algorithm(
    name: Annotated[str, typer.Argument(help="An algorithm, built in or from a plug-in.")],
) -> None:
    """Test an algorithm of your own before you train with it.

    It must pass the checks that every built-in one passes. They need no data.
    """
    from histodg.planning import listing
    from histodg.workspace.template import workspace_if_any

    print(listing.check_algorithm(workspace_if_any(), name, on_line=partial(print, flush=True)))
