"""The `histodg` command. Each command imports what it needs when it runs, to keep --help fast."""

from typing import Annotated

import typer

import histodg
from histodg._util.program import program
from histodg.cli import algorithms, auto, data, models, report, sweep, workspace

app = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"histodg {histodg.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Train a pathology model on your own cohort, and learn what it will do at a new hospital.

    `auto` does it all in one command. To compare domain-generalization methods yourself, go through
    init, add, sweep, report and fit. A domain is a hospital, a scanner or an organ.
    """


app.command()(auto.auto)
app.command()(workspace.init)
app.command()(workspace.upgrade)
app.command()(workspace.doctor)
app.command()(data.add)
app.command()(data.inspect)
app.command()(sweep.sweep)
app.command()(sweep.status)
app.command()(report.report)
app.command()(report.forget)
app.command()(models.diagnose)
app.command()(models.fit)
app.command()(models.predict)
app.command()(models.evaluate)
app.command()(models.calibrate)
app.command()(models.export)
app.command()(algorithms.algorithms)
app.command()(algorithms.check_algorithm)


def main() -> None:
    with program():
        app()
