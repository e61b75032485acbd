"""`histodg add` and `histodg inspect`."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from histodg.study import Study

Bits = Annotated[
    list[str] | None,
    Option(
        metavar="[NAME=]N",
        help="The bits that 16-bit patches use, such as 12, or site_a=12 for one domain or folder. "
        "Repeatable.",
    ),
]


class Origin(StrEnum):
    auto = "auto"
    slide = "slide"
    bounds = "bounds"


def _scale(text: str) -> Any:
    return Option(min=0.01, max=16, metavar="UM", help=text)


def _share(text: str) -> Any:
    return Option(min=0, max=1, metavar="SHARE", help=f"Slides: {text}")


def _flag(name: str, text: str) -> Any:
    return Option(name, help=text)


def _show(text: str) -> None:
    """A domain called Zürich must not crash a terminal that knows only ASCII."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


def add(
    name: Annotated[
        str, Argument(help="A name of your own, or camelyon17, midog22, midogpp or histopantum.")
    ],
    source: Annotated[
        str | None,
        Argument(help="<domain>/<class>/ folders, a table, or Parquet, HDF5 or tar files."),
    ] = None,
    copy: Annotated[
        str | None,
        Option(
            "--from",
            metavar="PLACE",
            help="Your copy of one of the paper's datasets: an archive, a folder or a URL.",
        ),
    ] = None,
    size: Annotated[
        int | None,
        Option(
            min=8,
            max=4096,
            metavar="PX",
            help="Store patches with this side. Needed if they differ in size.",
        ),
    ] = None,
    positive: Annotated[
        str | None,
        Option(metavar="CLASS", help="Of two classes, the one to detect, for F1 and sensitivity."),
    ] = None,
    mpp: Annotated[
        float | None, _scale("Resample everything to this µm/px. Default for slides: 0.5.")
    ] = None,
    group_pattern: Annotated[
        str | None,
        Option(
            metavar="REGEX",
            help="Find the patient in each file's name, by the first (...), as in '^([^_]+)_'.",
        ),
    ] = None,
    column: Annotated[
        list[str] | None,
        Option(
            metavar="ROLE=VALUE",
            help="The column that holds a role, as in label=diagnosis, or a template such as "
            "'path={site}_{id}.png'. Repeatable.",
        ),
    ] = None,
    files: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="Find the table's files by name, anywhere under this folder."),
    ] = None,
    join: Annotated[
        Path | None,
        Option(
            metavar="TABLE", help="A second table, such as the patients', to take columns from."
        ),
    ] = None,
    sheet: Annotated[
        str | None,
        Option(metavar="NAME", help="The sheet of a workbook, if several could be meant."),
    ] = None,
    join_sheet: Annotated[
        str | None, Option(metavar="NAME", help="The sheet of the --join workbook.")
    ] = None,
    join_on: Annotated[
        list[str] | None,
        Option(
            metavar="COLUMN[=COLUMN]",
            help="The column that matches the rows of both tables, or one of each, as in "
            "'PATIENT=Patient ID' or '{slide:.12}=PATIENT'. Repeatable.",
        ),
    ] = None,
    skip_unmatched: Annotated[
        bool,
        _flag(
            "--skip-unmatched", "Leave out, and record, files that the joined table has no row for."
        ),
    ] = False,
    bits: Bits = None,
    skip_unreadable: Annotated[
        bool, _flag("--skip-unreadable", "Leave out, and record, files that cannot be read.")
    ] = False,
    skip_conflicts: Annotated[
        bool,
        _flag(
            "--skip-conflicts",
            "Leave out every copy of a sample that has two labels, domains or patients.",
        ),
    ] = False,
    allow_missing_class: Annotated[
        bool, _flag("--allow-missing-class", "Accept a domain that lacks a class.")
    ] = False,
    allow_shared_groups: Annotated[
        bool, _flag("--allow-shared-groups", "Accept one patient in two domains.")
    ] = False,
    synthetic: Annotated[
        bool, _flag("--synthetic", "Mark the data as generated, in every report.")
    ] = False,
    mapping: Annotated[
        list[str] | None,
        Option(
            "--map",
            metavar="NAME=CLASS",
            help="Give a label, annotation name or mask value a class. NAME=exclude leaves it out, "
            "and NAME=ignore treats an outline as never drawn. Repeatable.",
        ),
    ] = None,
    outside: Annotated[
        str | None, Option(metavar="CLASS", help="Slides: the class of unannotated tissue.")
    ] = None,
    tile: Annotated[
        int | None,
        Option(
            min=8,
            max=4096,
            metavar="PX",
            help="Slides: a tile's side. Default: 512, or 256 without annotations.",
        ),
    ] = None,
    min_tissue: Annotated[
        float | None, _share("the share of a tile that must be tissue. Default: 0.5.")
    ] = None,
    min_annotated: Annotated[
        float | None, _share("the share of a tile that must lie in one class. Default: 0.75.")
    ] = None,
    max_per_slide: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Slides: take at most this many tiles from each."),
    ] = None,
    slide_mpp: Annotated[
        float | None, _scale("Slides: the µm/px of those that state none.")
    ] = None,
    origin: Annotated[
        Origin | None,
        Option(help="Slides: outlines count from the corner of the slide, or of its scanned area."),
    ] = None,
    icc: Annotated[
        bool, _flag("--icc", "Slides: convert colours from each slide's ICC profile to sRGB.")
    ] = False,
) -> None:
    """Add a dataset of patches, slides or stored features.

    A table (a manifest, as CSV or xlsx) has the columns path,domain,label for patches, feature
    files or slides with one label each. For annotated slides it has slide,annotation,domain. Paths
    start at the table's folder. --column maps a table with other headings.

    Add a column `group` with the patient, so that nobody is in both training and validation. A
    column `mpp` gives each file's µm/px.

    Every file is checked, and stays where it is. NAME_small, a subset for quick tries, is added
    too. Add a dataset again when its files or labels change.
    """
    from histodg.sources.add import summary

    if source and copy:
        raise typer.BadParameter("Give SOURCE or --from, not both.")
    study = Study.find()
    added = study.add(
        name,
        source or copy,
        size=size,
        positive=positive,
        mpp=mpp,
        group_pattern=group_pattern,
        column=column,
        files=files,
        join=join,
        sheet=sheet,
        join_sheet=join_sheet,
        join_on=join_on,
        skip_unmatched=skip_unmatched,
        map=mapping,
        bits=bits,
        skip_unreadable=skip_unreadable,
        skip_conflicts=skip_conflicts,
        allow_missing_class=allow_missing_class,
        allow_shared_groups=allow_shared_groups,
        synthetic=synthetic,
        outside=outside,
        tile=tile,
        min_tissue=min_tissue,
        min_annotated=min_annotated,
        max_per_slide=max_per_slide,
        slide_mpp=slide_mpp,
        origin=origin.value if origin else None,
        icc=icc,
    )
    _show(summary(study.workspace, added))


def inspect(
    name: Annotated[str, Argument(help="A dataset that you added, or demo.")],
    output: Annotated[
        Path | None, Option(metavar="FILE.png", help="Where to write the contact sheet or map.")
    ] = None,
    samples: Annotated[
        int, Option(min=1, max=32, help="Patches to show of each class and domain.")
    ] = 6,
    force: Annotated[
        bool, _flag("--force", "Overwrite a file that histodg did not write.")
    ] = False,
) -> None:
    """Check a dataset before you train on it.

    It packs the dataset, prints its counts, and draws a contact sheet of patches or a map of
    slides. It warns of what would mislead, such as duplicates or patients in two domains.
    """
    _show(Study.find().inspect(name, output=output, samples=samples, force=force))
