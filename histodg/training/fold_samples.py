"""Which rows of a dataset's index a run trains on, validates on and holds out."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histodg._util.patients import number_patients
from histodg.errors import UserError
from histodg.runs.fold import ALL_SITES, Dealing
from histodg.runs.spec import RunSpec
from histodg.shards.splits import Split, deal, split_bags, split_domain
from histodg.training.order import Rows


@dataclass(frozen=True)
class FoldSamples:
    """The rows of the index that one fold uses."""

    sites: dict[str, Rows]
    """All rows of each site that the fold uses."""
    rows: dict[str, Rows]
    """The rows under each name that the fold has. They are those of `sites`, except that a fold
    which is held out has its own, and the sites that it straddles lack those."""
    aside: NDArray[np.bool_]
    """For each row of the index, whether it is set aside for validation.

    A domain that is held out in turn has such a part too, which only oracle selection looks at.
    """
    warnings: list[str]
    trains_on_all: bool = False
    """Whether the parts that are set aside train too."""

    @classmethod
    def of(cls, spec: RunSpec, samples: pd.DataFrame) -> "FoldSamples":
        fold, by_domain = spec.fold, samples.groupby("domain").indices
        sites: dict[str, Rows] = {d: by_domain[d] for d in spec.data.domains if fold.uses(d)}
        rows = dict(sites)
        if spec.dealing and spec.dealing.straddles and fold.held_out:
            held_out = _rows_of_fold(spec, spec.dealing, samples, [sites[d] for d in fold.training])
            rows = {site: np.setdiff1d(own, held_out) for site, own in sites.items()}
            rows[fold.held_out[0]] = held_out

        aside, warnings = np.zeros(len(samples), bool), []
        for domain in fold.validation_only:
            aside[rows[domain]] = True
        if spec.dealing:
            parts = {ALL_SITES: np.concatenate([rows[domain] for domain in fold.training])}
        else:
            parts = {name: own for name, own in rows.items() if name not in fold.validation_only}
        stratifying = samples[["label", "group"]]
        for name, own in parts.items():
            split = _split(spec, name, stratifying.iloc[own])
            aside[own] = split.aside
            if split.warning and name not in fold.held_out:
                warnings.append(split.warning)
        return cls(sites, rows, aside, warnings, spec.final_step is not None)

    def training(self, domain: str) -> Rows:
        rows = self.rows[domain]
        return rows if self.trains_on_all else rows[~self.aside[rows]]

    def validation(self, domain: str) -> Rows:
        return self.rows[domain][self.aside[self.rows[domain]]]


def _rows_of_fold(
    spec: RunSpec, dealing: Dealing, samples: pd.DataFrame, sites: list[Rows]
) -> Rows:
    """Finds the held-out rows where sites straddle the folds. Patients are never parted."""
    (name,), rows, target = spec.held_out, np.concatenate(sites), spec.data.target
    if dealing.given:
        return np.asarray(rows[samples["fold"].to_numpy()[rows] == name])
    groups = samples["group"].to_numpy(str)
    if spec.data.kind == "patches" and (known := groups[rows] != "").any():
        rows = rows[known]  # A patch of an unknown patient always trains, as in validation splits.
    patients = number_patients(groups[rows])
    sizes = np.zeros((patients.max() + 1, len(target.stratum_names)), np.int64)
    np.add.at(sizes, (patients, samples["label"].to_numpy()[rows]), 1)
    needed, count = target.needed_stratum, len(dealing.folds)
    having = len(sizes) if needed is None else np.count_nonzero(sizes[:, needed])
    if having < count:
        which = "" if needed is None else f" with an {target.stratum_names[needed]}"
        raise UserError(
            f"{count} folds need as many patients{which}, and {spec.dataset} has {having}. Lower "
            "domains.folds, or add patients."
        )
    # Patients who are alike are dealt in turn, and the order of their names must not decide that.
    order = np.random.default_rng(0).permutation(len(sizes))
    folds = deal(sizes[order], count, needed)[order.argsort()]
    return np.asarray(rows[folds[patients] == list(dealing.folds).index(name)])


def _split(spec: RunSpec, name: str, samples: pd.DataFrame) -> Split:
    """Sets a part of these samples aside, which are a domain's or all training sites'."""
    strata, groups = samples["label"].to_numpy(np.int64), samples["group"].to_numpy(str)
    fraction, by = spec.protocol.validation_fraction, spec.protocol.split_by
    is_only_scored = name in spec.fold.roles.test
    try:
        if spec.data.kind != "patches":
            return split_bags(name, strata, groups, fraction, spec.trial)
        return split_domain(name, strata, groups, by, fraction, spec.trial)
    except UserError:
        if not is_only_scored:
            raise
    # Nothing can leak within a domain that is only scored, so a single patient will do.
    if np.bincount(strata).max() < 2:
        return Split(np.zeros(len(strata), bool), None)
    return split_domain(name, strata, groups, "patch", fraction, spec.trial)
