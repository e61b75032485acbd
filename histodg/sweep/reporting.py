"""Declares the options of `histodg report` and `histodg forget`. Importing this is instant."""

from typing import Annotated, Literal, TypedDict

from histodg._util.options import Flag, Names


class RunFilters(TypedDict, total=False):
    """These options choose among a workspace's runs."""

    datasets: Annotated[Names | None, Flag("NAME", spellings=("--dataset", "-d"))]
    """Take only this dataset. Repeatable."""
    algorithms: Annotated[Names | None, Flag("NAME", spellings=("--algorithm", "-a"))]
    """Take only this method. Repeatable."""
    where: Annotated[Names | None, Flag("NAME=VALUE")]
    """Take only runs with this value, as in `steps=5000`, or with `!=` those without it."""


class ReportOptions(RunFilters, total=False):
    """These are the options of `Study.report` and, with `-` for `_`, of `histodg report`.

    Those that are named as a setting of `report` default to its value in the latest sweep.
    """

    metric: Annotated[str | None, Flag("NAME")]
    """Judge methods by `f1`, `accuracy`, `balanced_accuracy`, `auroc`, `kappa`, `spearman`, `mae`
    or `c_index`. Default: the latest sweep's."""
    summary: Literal["overall", "average"] | None
    """Weigh sites by their precision, or alike. Default: `report.summary`."""
    select_by: Annotated[str | None, Flag("NAME")]
    """Pick hyper-parameters and checkpoints by this measure, or with `own` by each column's.
    Default: `report.select_by`."""
    selection: Literal["training-domain", "leave-one-domain-out", "oracle"] | None
    """Say whose scores pick them. Default: `report.selection`."""
    part: Literal["all", "in"] | None
    """Score all of a held-out domain, or 80% as DomainBed does. Default: `report.part`."""
    by: Literal["sample", "group", "patient"] | None
    """Score each patch or slide, or each patient once. Default: `report.by`."""
    ensemble: Literal["draws", "trials", "methods", "none"] | None
    """Add a row for each method's ensemble, or with `methods` one for their blend. Default:
    `report.ensemble`."""
    subgroup: Annotated[Names | None, Flag("COLUMN")]
    """Also score each value of this column of the table, such as `sex`. Repeatable.

    A column of many numbers is cut into thirds."""
    baseline: Annotated[str | None, Flag("NAME")]
    """Compare the other methods with this one. Default: ERM, or Probe if ERM did not run."""
    compare: Annotated[Names | None, Flag("SETTING")]
    """Give each value of a setting its own rows, as for `train.backbone`. Repeatable.

    A second table pairs each row with the same method at params.yaml's value."""
    current: bool
    """Take only the runs that today's params.yaml, code and data would give."""
    mix: bool
    """Show all runs, even if they differ in data, protocol or version.

    Those compete as further draws, and their dataset gets no verdict."""
