"""Averaging stored predictions: over a patient's samples, or over an ensemble's members."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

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
    columns = target.prediction_columns
    total = np.zeros((len(rows), len(columns)))
    for member in members:
        # Column by column, which for a small site is many times as fast as taking a table.
        predictions = np.array([member[column] for column in columns], np.float64).T
        total += predictions[_places(rows, member)]
    return rows.assign(**dict(zip(columns, total.T / len(members), strict=True)))


def _places(rows: pd.DataFrame, member: pd.DataFrame) -> NDArray[np.intp]:
    """Finds each of these samples in a member's rows."""
    # Two domains may each have a slide of the same name.
    names = ["domain", "key"]
    if all(rows[name].array.equals(member[name].array) for name in names):
        return np.arange(len(rows))
    wanted = pd.MultiIndex.from_frame(rows[names])
    places = pd.MultiIndex.from_frame(member[names]).get_indexer(wanted)
    if (places < 0).any():
        raise UserError("The runs of an ensemble were scored on different samples.")
    return np.asarray(places)
