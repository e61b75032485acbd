"""Numbers the patients of some samples, for splitting and for counting them."""

import numpy as np
from numpy.typing import NDArray


def number_patients(groups: NDArray[np.str_]) -> NDArray[np.int64]:
    """Numbers each sample's patient from 0. A sample of unknown group is a patient of its own."""
    unknown, patients = groups == "", np.unique(groups, return_inverse=True)[1]
    patients[unknown] = len(groups) + np.arange(unknown.sum())
    return np.asarray(np.unique(patients, return_inverse=True)[1])
