"""Finds a fold's samples for a training loop of the user's own."""

from typing import Literal, get_args

import numpy as np

from histodg.config import load_settings
from histodg.errors import UserError, unknown
from histodg.planning.folds import final_fold, plan_folds
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import runs_of
from histodg.runs.fold import Fold
from histodg.shards.index import Index, Location, read_description
from histodg.training.fold_samples import FoldSamples
from histodg.training.order import Rows
from histodg.workspace import Workspace

FoldPart = Literal["training", "validation", "test"]


def rows_of_part(
    workspace: Workspace, index: Index, fold: str | None, part: FoldPart, trial: int
) -> Rows:
    """Returns the rows that histodg's own runs have in this part. No fold means a final fit's."""
    if part not in get_args(FoldPart):
        raise unknown("part", part, get_args(FoldPart))
    if trial < 0:
        raise UserError(f"Trials count from 0, so there is no trial {trial}.")
    description = read_description(Location.of(workspace, index.description.info.name))
    changes = {"sweep.draws": 1, "sweep.trials": trial + 1, "sweep.leave_one_domain_out": False}
    settings = load_settings(workspace.params).changed(
        {"dataset": description.info.name, **changes}
    )
    if fold is None:
        chosen = final_fold(settings, description.info)
    else:
        folds = {
            name: own for own in plan_folds(settings, description.info) for name in _names(own)
        }
        if (found := folds.get(fold)) is None:
            raise unknown("fold or held-out site,", fold, folds)
        chosen = found
    if part == "test" and not chosen.held_out:
        raise UserError("The test part belongs to a fold. Name it, or a site that it holds out.")
    *_, spec = runs_of(
        ResolvedMethod.of("ERM", settings, workspace), description, settings, [chosen]
    )
    samples = FoldSamples.of(spec, index.patches)
    parts = {
        "training": map(samples.training, chosen.training),
        "validation": map(samples.validation, chosen.validation),
        "test": map(samples.rows.__getitem__, chosen.held_out),
    }
    return np.concatenate(list(parts[part]))


def _names(fold: Fold) -> list[str]:
    """A fold goes by any site that it holds out and, if it was dealt, by its own name."""
    dealt = fold.dealing.folds if fold.dealing else {}
    return [*fold.held_out, *(name for name, sites in dealt.items() if sites == fold.held_out)]
