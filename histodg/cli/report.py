"""`histodg report` and `histodg forget`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from histodg._util.progress import say
from histodg.study import Study

Datasets = Annotated[
    list[str] | None,
    typer.Option("--dataset", "-d", metavar="NAME", help="Only this dataset. Repeatable."),
]
Algorithms = Annotated[
    list[str] | None,
    typer.Option("--algorithm", "-a", metavar="NAME", help="Only this method. Repeatable."),
]
Where = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME=VALUE",
        help="Only runs with this value, as in steps=5000, or without it (!=).",
    ),
]


def report(
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Write the HTML page, Markdown, LaTeX, CSV and figures."),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Let --out replace files that histodg did not write.")
    ] = False,
    metric: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="What methods are judged by: f1, accuracy, balanced_accuracy, auroc, kappa, "
            "spearman, mae or c_index. Default: the latest sweep's.",
        ),
    ] = None,
    summary: Annotated[
        Literal["overall", "average"] | None,
        typer.Option(help="Weigh sites by their precision, or alike. Default: report.summary."),
    ] = None,
    subgroup: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COLUMN", help="Also score each value of this column of the table. Repeatable."
        ),
    ] = None,
    compare: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SETTING",
            help="Give each value of a setting its own rows, as for train.backbone.",
        ),
    ] = None,
    statistics: Annotated[
        bool,
        typer.Option(
            "--statistics", help="Also print intervals, other measures and costs, as --out does."
        ),
    ] = False,
    figures: Annotated[Literal["svg", "png"], typer.Option(help="The figures' format.")] = "svg",
    selection: Annotated[
        Literal["training-domain", "leave-one-domain-out", "oracle"] | None,
        typer.Option(
            help="Whose scores pick the hyper-parameters and checkpoint. Default: report.selection."
        ),
    ] = None,
    select_by: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The measure that picks them; own is each column's. Default: report.select_by.",
        ),
    ] = None,
    part: Annotated[
        Literal["all", "in"] | None,
        typer.Option(
            help="Score all of a held-out domain, or 80% as DomainBed does. Default: report.part."
        ),
    ] = None,
    by: Annotated[
        Literal["sample", "group", "patient"] | None,
        typer.Option(help="Score each patch or slide, or each patient once. Default: report.by."),
    ] = None,
    ensemble: Annotated[
        Literal["draws", "trials", "none"] | None,
        typer.Option(help="Add a row for each method's ensemble. Default: report.ensemble."),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="NAME", help="The method to compare with. Default: ERM.")
    ] = None,
    dataset: Datasets = None,
    algorithm: Algorithms = None,
    where: Where = None,
    current: Annotated[
        bool, typer.Option("--current", help="Only runs that match params.yaml and today's code.")
    ] = False,
    mix: Annotated[
        bool,
        typer.Option("--mix", help="Show all runs, but without a verdict where they differ."),
    ] = False,
    domainbed: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Read a DomainBed or HistoDomainBed sweep instead."),
    ] = None,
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
    from histodg.sweep.reporting import ReportOptions

    options = ReportOptions(
        metric=metric,
        summary=summary,
        subgroup=subgroup,
        select_by=select_by,
        selection=selection,
        part=part,
        by=by,
        ensemble=ensemble,
        baseline=baseline,
        datasets=dataset,
        algorithms=algorithm,
        where=where,
        compare=compare,
        current=current,
        mix=mix,
    )
    made = domainbed_report(domainbed, **options) if domainbed else Study.find().report(**options)
    page = made.save(out, figures=figures, force=force) if out else None
    statistics = statistics or bool(out)
    print(
        made.text(statistics=statistics, colour=wants_colour(), width=reading_width()), flush=True
    )
    if page:
        say(f"Wrote {page}, with Markdown, LaTeX, CSV and figures beside it.")


def forget(
    latest: Annotated[
        bool, typer.Option("--latest", help="Only the runs that the latest sweep added.")
    ] = False,
    dataset: Datasets = None,
    algorithm: Algorithms = None,
    where: Where = None,
    undo: Annotated[bool, typer.Option("--undo", help="Bring forgotten runs back.")] = False,
) -> None:
    """Keep runs out of this workspace's reports.

    Nothing is deleted: the runs stay in the run store and in their DVC experiments. Sweeping them
    again brings them back without training, and so does --undo.
    """
    study = Study.find()
    print(
        study.forget(latest=latest, datasets=dataset, algorithms=algorithm, where=where, undo=undo)
    )
