"""Averaging stored predictions: over a patient's samples, or over an ensemble's members."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from histodg.errors import UserError
from histodg.targets import Target


def by_group(rows: pd.DataFrame, target: Target) -> pd.DataFrame:
    """Reduces rows to one for each group and truth. A sample of unknown group stays.

    The mean is over all of a group's samples, whatever their labels: averaging each class's
    apart would hand the model the very labels that it is tested on.
    """
    groups, columns = rows["group"].astype(str), target.prediction_columns
    # No real group starts with a tab.
    own = groups.where(groups != "", "\t" + rows["key"].astype(str))
    cases = (rows["domain"].astype(str) + "\t" + own).to_numpy()
    means = rows[columns].astype(np.float64).groupby(cases).transform("mean")
    averaged = rows.assign(key=cases, **{column: means[column] for column in columns})
    return averaged.drop_duplicates(["key", *target.columns])


def averaged(rows: pd.DataFrame, members: Sequence[pd.DataFrame], target: Target) -> pd.DataFrame:
    """Gives these rows the mean of the members' predictions."""
    columns, total = target.prediction_columns, 0.0
    # Two domains may each have a slide of the same name.
    wanted = pd.MultiIndex.from_frame(rows[["domain", "key"]])
    for member in members:
        places = pd.MultiIndex.from_frame(member[["domain", "key"]]).get_indexer(wanted)
        if (places < 0).any():
            raise UserError("The runs of an ensemble were scored on different samples.")
        total = total + member[columns].to_numpy(np.float64)[places]
    return rows.assign(**dict(zip(columns, np.transpose(total) / len(members), strict=True)))
