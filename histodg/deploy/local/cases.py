"""Labelled samples together with a model's scores."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histodg.deploy.model import Model, Scored


@dataclass(frozen=True)
class Cases:
    table: pd.DataFrame
    """A row a sample: `domain`, `group` ("" if unknown), `origin`, `label` (an index into the
    model's classes) and `hash`."""
    scored: Scored

    @property
    def labels(self) -> NDArray[np.int64]:
        return np.asarray(self.table["label"], np.int64)

    def of_domain(self, domain: str) -> "Cases":
        rows = np.flatnonzero(self.table["domain"] == domain)
        distances = None if self.scored.distances is None else self.scored.distances[rows]
        return Cases(self.table.iloc[rows], Scored(self.scored.logits[rows], distances))


def sample_noun(model: Model) -> str:
    return "slide" if model.card.bags else "patch"
