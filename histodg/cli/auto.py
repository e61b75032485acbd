"""Defines the command `histodg auto`."""

import signal
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from histodg.cli.options import with_options
from histodg.sources.options import AddOptions
from histodg.study import Study


@with_options(AddOptions)
def auto(
    source: Annotated[
        str | None,
        Argument(help="The cohort, as `histodg add` takes it. Leave it out to continue a study."),
    ] = None,
    out: Annotated[
        Path, Option(metavar="DIR", help="The workspace to make or to continue.")
    ] = Path("study"),
    minutes: Annotated[
        float | None,
        Option(
            metavar="N",
            help="Try as many candidates as fit into this time. Default: the usual ones.",
        ),
    ] = None,
    name: Annotated[
        str | None,
        Option("--name", metavar="NAME", help="The dataset's name. Default: the source's."),
    ] = None,
    overrides: Annotated[
        list[str] | None,
        Option(
            "--set",
            "-S",
            metavar="NAME=VALUE",
            help="Write a setting into params.yaml. Repeatable.",
        ),
    ] = None,
    **options: Any,
) -> None:
    """Go from a cohort to a model, with a forecast for the next hospital.

    It adds and audits the data, compares a short list of methods on held-out sites, and blends
    those that hold up. It leaves DIR/model.safetensors and DIR/report/report.html. The score allows
    for that choice.

    The same command resumes after an interruption, and more minutes try more candidates. DIR is an
    ordinary workspace, where `dvc repro` makes the model again.
    """
    from histodg._util.yaml_text import parse_changes

    # So that `kill` stops the workers as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    settings = parse_changes(overrides or [])
    print(Study.auto(source, out=out, minutes=minutes, name=name, settings=settings, **options))
