"""Defines the commands `histodg add` and `histodg inspect`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from histodg.cli.options import with_options
from histodg.sources.options import AddOptions
from histodg.study import Study


def _show(text: str) -> None:
    """Prints text, and escapes what the terminal cannot show, such as the ü of Zürich."""
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))


@with_options(AddOptions)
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
    **options: Any,
) -> None:
    """Add a dataset of patches, slides or stored features.

    A table (a manifest, as CSV or xlsx) has the columns path,domain,label for patches, feature
    files or slides with one label each. For annotated slides it has slide,annotation,domain. Paths
    start at the table's folder. --column maps a table with other headings.

    Add a column `group` with the patient, so that nobody is in both training and validation. A
    column `mpp` gives each file's µm/px.

    In place of classes, predict a number with --column value=COLUMN, survival with --column
    time=COLUMN --column event=COLUMN, or grades with --order. --column fold=COLUMN gives your own
    folds.

    Every file is checked, and stays where it is. NAME_small, a subset for quick tries, is added
    too. Add a dataset again when its files or labels change.
    """
    from histodg.sources.add import summary

    if source and copy:
        raise typer.BadParameter("Give SOURCE or --from, not both.")
    study = Study.find()
    added = study.add(name, source or copy, **options)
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
        bool, Option("--force", help="Overwrite a file that histodg did not write.")
    ] = False,
) -> None:
    """Check a dataset before you train on it.

    It packs the dataset, prints its counts, and draws a contact sheet of patches or a map of
    slides. It warns of what would mislead, such as duplicates or patients in two domains.
    """
    _show(Study.find().inspect(name, output=output, samples=samples, force=force))
