"""data/sources/NAME.json: what decides a dataset's shards, the same on every machine."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from pydantic import BaseModel, Field

from histodg._util.stored import Stored
from histodg.dataset import DatasetInfo, unset
from histodg.dataset import Tiling as Tiling
from histodg.sources.entry import Entry

Counts = dict[str, dict[str, int]]
"""Samples are counted by domain, and then by class."""


class Allowed(BaseModel, frozen=True):
    """Faults that the user chose to go on with."""

    skip_unreadable: bool = False
    skip_conflicts: bool = False
    missing_class: bool = False
    shared_groups: bool = False
    any_design: bool = Field(default=False, exclude_if=unset)
    """One domain or one class will do, since these samples are only scored."""


class Source(Stored):
    format: int = 1
    kind: Literal["patches", "points", "slides", "bags", "labelled_slides"]
    """`slides` are annotated, and cut into patches. `labelled_slides` have one label each."""
    info: DatasetInfo
    digest: str
    """This covers the files' contents and labels in any order, and the names of whole slides."""
    counts: Counts
    """Samples; for slides that are cut later, the slides on which a class is annotated."""
    groups: dict[str, int]
    mpp: float | None = None
    """The scale that patches with an mpp of their own are brought to."""
    tiling: Tiling | None = None
    allowed: Allowed = Allowed()
    skipped: dict[str, str] = Field(default={})
    """The files and rows that were left out, and why. Their names may identify patients, so the
    fingerprint in git has none: `.histodg/sources/NAME/left-out.csv` lists them."""
    left_out: int = Field(default=0, exclude_if=unset)
    """The fingerprint in git only counts the files and rows that were left out."""
    corrections: list[str] = Field(default=[], exclude_if=unset)
    """Sorted names for what release 0.1.0 misread in these files, so that its shards are stale."""

    def without_names(self) -> "Source":
        """Returns the fingerprint as git may hold it."""
        count = self.left_out + len(self.skipped)
        return self.model_copy(update={"skipped": {}, "left_out": count})


def content_digest(entries: Iterable[Entry]) -> str:
    # A sum does not depend on the order, and needs no memory.
    total = 0
    for e in entries:
        fields = [e.sha256, e.domain, e.label, e.group, e.mpp, e.centre, e.annotation_sha256]
        # Later fields count only where they are set, so that earlier datasets keep their digests.
        line = json.dumps([*fields, *filter(None, (e.bits, e.slide, e.fold))])
        total += int.from_bytes(hashlib.sha256(line.encode()).digest())
    return hashlib.sha256(str(total).encode()).hexdigest()[:32]


def tabulate(pairs: Iterable[tuple[str, str]], domains: Iterable[str] = ()) -> Counts:
    """Count (domain, class) pairs, with a zero where a domain lacks a class."""
    found = Counter(pairs)
    classes = sorted({label for _, label in found})
    names = sorted({*domains, *(domain for domain, _ in found)})
    return {domain: {label: found[domain, label] for label in classes} for domain in names}


def count_groups(entries: Iterable[Entry]) -> dict[str, int]:
    pairs = {(entry.domain, entry.group) for entry in entries}
    known = Counter(domain for domain, group in pairs if group)
    return {domain: known[domain] for domain in sorted({domain for domain, _ in pairs})}


def format_counts(
    counts: Counts, groups: dict[str, int], total: bool = True, unit: str = "groups"
) -> str:
    classes = list(next(iter(counts.values())))
    rows = {domain: list(row.values()) for domain, row in counts.items()}
    numbers = [[*row, *[sum(row)] * total, groups[domain]] for domain, row in rows.items()]
    numbers.append([sum(column) for column in zip(*numbers, strict=True)])
    lines = [["domain", *classes, *["total"] * total, unit]]
    for name, row in zip([*counts, "all"], numbers, strict=True):
        lines.append([name, *(f"{number:,}" for number in row)])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in lines
    )
