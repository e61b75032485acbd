"""Notices times or values that seem to be in another unit, such as days among months."""

from typing import TYPE_CHECKING

import numpy as np

from histodg.targets.base import Target

if TYPE_CHECKING:
    import pandas as pd

FEWEST_OUTCOMES = 5
"""The median of fewer patients' outcomes says too little about their unit."""


def in_another_unit(target: Target, samples: "pd.DataFrame") -> list[str]:
    """Describes each site whose outcomes are out of scale with those that `target` has learnt.

    If no site stands out by itself, as when all are small, the samples are judged together.
    """
    if (usual := target.usual_magnitudes()) is None:
        return []
    # A patient's many patches have one outcome between them.
    patients = samples.drop_duplicates(["domain", "group", *target.columns])

    def describe(name: str, rows: "pd.DataFrame") -> list[str]:
        magnitudes = target.magnitudes(target.truth(rows))
        if len(magnitudes) < FEWEST_OUTCOMES:
            return []
        median = float(np.median(magnitudes))
        if median == 0 or usual.least <= median <= usual.most:  # Zero is the same in any unit.
            return []
        return [f"{name}: {median:.4g}, against {usual.median:.4g}"]

    sites = patients.groupby("domain", observed=True)
    found = [line for site, rows in sites for line in describe(str(site), rows)]
    return found or describe("all sites together", patients)
