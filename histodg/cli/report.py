"""`histodg report` and `histodg forget`."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from histodg._util.progress import say
from histodg.cli.options import AsJson, print_json, with_options
from histodg.study import Study
from histodg.sweep.reporting import ReportOptions, RunFilters


@with_options(ReportOptions)
def report(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the HTML page, Markdown, LaTeX, CSV and figures."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Let --out replace files that histodg did not write.")
    ] = False,
    statistics: Annotated[
        bool,
        typer.Option(
            "--statistics", help="Also print intervals, other measures and costs, as --out does."
        ),
    ] = False,
    figures: Annotated[Literal["svg", "png"], typer.Option(help="The figures' format.")] = "svg",
    domainbed: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Read a DomainBed or HistoDomainBed sweep instead."),
    ] = None,
    as_json: AsJson = False,
    **options: Any,
) -> None:
    """Compare the methods that were run, and give a verdict.

    The verdict says whether anything beats chance, how much is lost on held-out domains, whether
    any method beats plain training (ERM), which could be the best, what to expect at a new site,
    and what to do next.

    The table holds the runs of the latest sweep or experiment, judged by its measure, and all
    earlier runs with the same data and settings. Choose others with --dataset, --where or
    --current, or set them side by side with --compare.
    """
    from histodg.render.formats import reading_width, wants_colour
    from histodg.reporting.command import domainbed_report

    made = domainbed_report(domainbed, **options) if domainbed else Study.find().report(**options)
    page = made.save(out, figures=figures, force=force) if out else None
    statistics = statistics or bool(out)
    if as_json:
        print_json(made.to_dict())
    else:
        text = made.text(statistics=statistics, colour=wants_colour(), width=reading_width())
        print(text, flush=True)
    if page:
        say(f"Wrote {page}, with Markdown, LaTeX, CSV and figures beside it.")


@with_options(RunFilters)
def forget(
    latest: Annotated[
        bool, typer.Option("--latest", help="Only the runs that the latest sweep added.")
    ] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Bring forgotten runs back.")] = False,
    **filters: Any,
) -> None:
    """Keep runs out of this workspace's reports.

    Nothing is deleted: the runs stay in the run store and in their DVC experiments. Sweeping them
    again brings them back without training, and so does --undo.
    """
    print(Study.find().forget(latest=latest, undo=undo, **filters))
