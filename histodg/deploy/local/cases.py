"""Labelled samples together with a model's scores."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histodg.deploy.model import Model, Scored


@dataclass(frozen=True)
class Cases:
    table: pd.DataFrame
    """A row a sample: `domain`, `group` ("" if unknown), `origin`, `hash`, the target's columns as
    an index has them, and the `other` cells of its row in the source."""
    scored: Scored

    @property
    def labels(self) -> NDArray[np.int64]:
        return np.asarray(self.table["label"], np.int64)


def sample_noun(model: Model) -> str:
    return "slide" if model.card.bags else "patch"
