"""Defines `histodg init`, `histodg upgrade` and `histodg doctor`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from histodg.study import Study


def init(directory: Annotated[Path, typer.Argument(help="A new or empty folder.")]) -> None:
    """Make a workspace: the folder that holds a study.

    It is a git and DVC repository, with its settings in params.yaml. Run the other commands in it.
    """
    workspace = Study.create(directory).workspace
    if not str(workspace.root).isascii():
        print(
            "warning: DVC cannot queue experiments whose cache has accents in its path. "
            "Move the workspace, or run `dvc cache dir --local PLAIN_PATH` in it."
        )
    print(
        f"Created the workspace {directory}. There, add your data with `histodg add`, or run "
        "`dvc repro` for a demo on synthetic patches."
    )


def upgrade(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show the changes.")] = False,
    force: Annotated[
        bool,
        typer.Option("--force", help="Replace conflicting files, and keep yours as NAME.orig."),
    ] = False,
) -> None:
    """Bring a workspace up to date with the installed release.

    Your settings, data and runs stay, and nothing is trained again. Your edits to the pipeline's
    files are merged in. If they conflict, nothing changes without --force.
    """
    print(Study.find().upgrade(dry_run=dry_run, force=force))


def doctor(
    timeout: Annotated[
        float, Option(min=0.1, max=3600, metavar="SECONDS", help="How long to wait for the remote.")
    ] = 10,
) -> None:
    """Check the installation, GPUs, disk and remote storage."""
    from histodg.doctor.examination import examine
    from histodg.workspace.template import workspace_if_any

    show = partial(print, flush=True)
    examine(workspace_if_any(), timeout=timeout, folder=Path.cwd(), on_line=show).require_passed()
