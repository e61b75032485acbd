"""Averaging stored probabilities: over a patient's samples, or over an ensemble's members."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from histodg.errors import UserError


def _probability_columns(table: pd.DataFrame) -> list[str]:
    return list(table.filter(regex=r"^p\d+$").columns)


def by_group(rows: pd.DataFrame) -> pd.DataFrame:
    """Reduces a domain's rows to one for each group and label. A sample of unknown group stays.

    The mean is over all of a group's samples, whatever their labels: averaging each class's
    apart would hand the model the very labels that it is tested on.
    """
    groups, columns = rows["group"].astype(str), _probability_columns(rows)
    # No real group starts with a tab.
    cases = groups.where(groups != "", "\t" + rows["key"].astype(str)).to_numpy()
    means = rows[columns].astype(np.float64).groupby(cases).transform("mean")
    return rows.assign(key=cases, **{c: means[c] for c in columns}).drop_duplicates(
        ["key", "label"]
    )


def averaged(rows: pd.DataFrame, members: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Gives these rows of one domain the mean of the members' probabilities."""
    columns, total = _probability_columns(rows), 0.0
    for member in members:
        places = pd.Index(member["key"]).get_indexer(pd.Index(rows["key"]))
        if (places < 0).any():
            raise UserError("The runs of an ensemble were scored on different samples.")
        total = total + member[columns].to_numpy(np.float64)[places]
    return rows.assign(**dict(zip(columns, np.transpose(total) / len(members), strict=True)))
