"""The options of a report."""

from collections.abc import Sequence
from typing import Literal, TypedDict

from histodg.config import Metric, Selection


class ReportOptions(TypedDict, total=False):
    """The flags of `histodg report`. The first seven default to the latest sweep's `report`."""

    metric: Metric | None
    summary: Literal["overall", "average"] | None
    select_by: Metric | Literal["own"] | None
    selection: Selection | None
    part: Literal["all", "in"] | None
    by: Literal["sample", "group", "patient"] | None
    """A patient is a group."""
    ensemble: Literal["draws", "trials", "none"] | None
    subgroup: str | Sequence[str] | None
    """Columns of the dataset's table, such as `sex`, each of whose values is scored apart. A column
    of many numbers is cut into thirds."""
    baseline: str | None
    """The method that the others are compared with, in place of ERM."""
    datasets: str | Sequence[str] | None
    algorithms: str | Sequence[str] | None
    where: str | Sequence[str] | None
    """Each is `NAME=VALUE` or `NAME!=VALUE`, and keeps only such runs, as `steps=5000` does."""
    compare: str | Sequence[str] | None
    """Settings such as `train.backbone`, each of whose values gets rows of its own. A second table
    pairs each row with the same method at params.yaml's value."""
    current: bool
    """Keep only the runs that today's params.yaml, code and data would give."""
    mix: bool
    """Show all runs, even if they differ in data, protocol or version. Those compete as further
    draws, and their dataset gets no verdict."""
