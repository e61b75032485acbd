"""Which samples a run's fold trains on, validates on and holds out."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histodg.errors import UserError
from histodg.runs.record import RunSpec
from histodg.shards.splits import Split as Split
from histodg.shards.splits import split_bags as split_bags
from histodg.shards.splits import split_domain as split_domain
from histodg.training.order import Rows


@dataclass(frozen=True)
class FoldSamples:
    """The rows of the index that one fold uses. A sample's domain is its column in the index."""

    rows: dict[str, Rows]
    """All rows of each domain that the fold uses."""
    aside: NDArray[np.bool_]
    """For each row of the index, whether it is in its domain's validation part.

    A held-out domain has such a part too, which only oracle selection looks at.
    """
    warnings: list[str]

    @classmethod
    def of(cls, spec: RunSpec, samples: pd.DataFrame) -> "FoldSamples":
        fold, by_domain = spec.fold, samples.groupby("domain").indices
        rows: dict[str, Rows] = {d: by_domain[d] for d in spec.data.domains if fold.uses(d)}
        aside, warnings = np.zeros(len(samples), bool), []
        stratifying = samples[[*spec.data.target.columns, "group"]]
        for domain, own in rows.items():
            if domain in fold.validation_only:
                aside[own] = True
                continue
            split = split_of(spec, domain, stratifying.iloc[own])
            aside[own] = split.aside
            if split.warning and domain in fold.training:
                warnings.append(split.warning)
        return cls(rows, aside, warnings)

    def training(self, domain: str) -> Rows:
        return self.rows[domain][~self.aside[self.rows[domain]]]

    def validation(self, domain: str) -> Rows:
        return self.rows[domain][self.aside[self.rows[domain]]]


def split_of(spec: RunSpec, domain: str, samples: pd.DataFrame) -> Split:
    """Splits the domain whose rows of the index are `samples`."""
    target, fraction = spec.data.target, spec.protocol.validation_fraction
    strata, groups = target.strata(target.truth(samples)), samples["group"].to_numpy(str)
    if spec.data.kind != "patches":
        return split_bags(domain, strata, groups, fraction, spec.trial)
    try:
        return split_domain(domain, strata, groups, spec.protocol.split_by, fraction, spec.trial)
    except UserError:
        if domain not in spec.fold.roles.test:
            raise
    # Nothing can leak within a domain that is only scored, so a single patient will do.
    return split_domain(domain, strata, groups, "patch", fraction, spec.trial)
