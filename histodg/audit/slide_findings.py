"""What `histodg inspect` says of a dataset whose samples are slides."""

from collections.abc import Iterator

import pandas as pd
from tabulate import tabulate

from histodg._util.progress import counted
from histodg.audit.slide_summaries import Summaries
from histodg.shards.index import Index
from histodg.sources.entry import bullets

TINY = 20
"""How many times smaller than its site's median a bag is, to be named."""


def size_table(index: Index, summaries: Summaries) -> str:
    sizes = pd.Series(summaries.sizes)
    parts = [*sizes.groupby(index.patches["domain"]), ("all", sizes)]
    rows = [
        [name, *(f"{round(n):,}" for n in (part.min(), part.median(), part.max(), part.sum()))]
        for name, part in parts
    ]
    table = tabulate(
        rows,
        ["domain", "fewest", "median", "most", "total"],
        "plain",
        disable_numparse=True,
        colalign=("left", *["right"] * 4),
    )
    title = "Tiles a slide, estimated from its overview" if summaries.estimated else "Tiles a slide"
    return f"{title}:\n{table}"


def slide_findings(index: Index, summaries: Summaries) -> list[str]:
    slides, classes = index.patches, index.description.info.strata
    return [
        *summaries.warnings,
        *_copies(slides, summaries.copies),
        *_two_labels(slides, classes),
        *_tiny(slides, pd.Series(summaries.sizes, dtype="int64")),
    ]


def _copies(slides: pd.DataFrame, copies: list[list[int]]) -> Iterator[str]:
    named = slides["origin"] + " (" + slides["domain"] + ")"
    if lines := sorted(" = ".join(named[rows[:4]]) for rows in copies):
        yield (
            f"Duplicates: {counted(len(lines), 'bag')} under several names, so a slide can be both "
            f"trained and scored on:{bullets(lines, 5)}Remove the copies, and run `histodg add` "
            "again."
        )


def _two_labels(slides: pd.DataFrame, classes: list[str]) -> Iterator[str]:
    counts = slides.groupby(["domain", "group", "label"]).size()
    mixed = counts[counts.groupby(["domain", "group"]).transform("size") > 1]
    lines = [
        f"{patient} ({domain}): " + ", ".join(f"{n} {classes[at[2]]}" for at, n in own.items())
        for (domain, patient), own in mixed.groupby(["domain", "group"])
    ]
    if lines:
        yield (
            f"{counted(len(lines), 'patient')} with slides of two classes:{bullets(lines, 10)}That "
            "is right where the label is the slide's, such as tumor or normal. Where it is the "
            "patient's, mend the table."
        )


def _tiny(slides: pd.DataFrame, sizes: pd.Series) -> Iterator[str]:
    medians = sizes.groupby(slides["domain"]).transform("median")
    lines = [
        f"{slides.at[row, 'origin']}: {size:,}, against {medians[row]:,.0f}"
        for row, size in sizes[sizes * TINY < medians].sort_values().items()
    ]
    if lines:
        yield (
            f"{counted(len(lines), 'slide')} with under 1/{TINY} of the usual tiles at its "
            f"site:{bullets(lines, 5)}Check that the tissue was found."
        )
