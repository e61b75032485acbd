"""Dealing folds, and setting samples aside for validation. A split depends on its samples alone."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from histodg._util.files import seed_from
from histodg._util.patients import number_patients
from histodg.config import SplitSettings
from histodg.errors import UserError
from histodg.shards.index import Location, read_index

GROUP_ORDERS_TRIED = 500


@dataclass(frozen=True)
class Split:
    aside: NDArray[np.bool_]
    """This marks the patches of the validation part."""
    warning: str | None


def split_version(location: Location, settings: SplitSettings) -> int:
    """Returns the version of the splitting that a dataset's run keys hold.

    Version 1 split a whole domain by patch if one patient was unknown, or if a class had a single
    patient. Only the datasets that this touched have version 2, so that no other is trained again.
    """
    index = read_index(location)
    info = index.description.info
    if info.kind != "patches" or not info.classes_in_turn or settings.by == "patch":
        return 1
    for _, samples in index.patches[["domain", "label", "group"]].groupby("domain"):
        labels, groups = samples["label"].to_numpy(np.int64), samples["group"].to_numpy(str)
        known = groups != ""
        if not known.any():
            continue
        random = np.random.default_rng(0)
        if not known.all() or _by_group(labels, groups, settings.validation, random) is None:
            return 2
    return 1


def deal(sizes: NDArray[np.integer], count: int, needed: int | None = None) -> NDArray[np.int64]:
    """Returns the fold of each site or patient. `sizes` has its samples in each stratum.

    From the largest to the smallest, each joins the fold that has least of what it brings. Those
    that have the `needed` stratum go first, so that every fold gets one.
    """
    shares = sizes / np.maximum(sizes.sum(0), 1)
    shares = np.c_[shares, sizes.sum(1) / sizes.sum()]
    lacking = np.zeros(len(sizes), bool) if needed is None else sizes[:, needed] == 0
    folds, held = np.empty(len(sizes), np.int64), np.zeros((count, shares.shape[1]))
    for unit in np.lexsort((-shares.sum(1), lacking)):
        folds[unit] = (held @ shares[unit]).argmin()
        held[folds[unit]] += shares[unit]
    return folds


def split_domain(
    domain: str,
    labels: NDArray[np.integer],
    groups: NDArray[np.str_],
    by: str,
    fraction: float,
    trial: int,
) -> Split:
    """Splits a domain of patches, and keeps every known patient whole unless `by` is "patch"."""
    random = np.random.default_rng(seed_from("split", trial, domain))
    known = groups != ""
    if by == "patch" or not known.any():
        reason = "split.by is patch" if by == "patch" else "its groups are not known"
        aside = _by_patch(labels, fraction, random)
        if not aside.any():
            raise UserError(
                f"The domain {domain!r} is too small to split: it needs 2 patches of each class. "
                "Add patches, or join it to another domain."
            )
        warning = f"{domain} is split by patch, as {reason}: one slide can be on both sides."
        return Split(aside, warning)

    # A patch of an unknown patient always trains, since it may be of a patient who does.
    patients = np.unique(groups[known], return_inverse=True)[1]
    chosen = _by_group(labels[known], patients, fraction, random)
    if chosen is None:
        chosen = _sparing_rare_classes(labels[known], patients, fraction, random)
    aside = np.zeros(len(labels), bool)
    aside[known] = chosen
    if not aside.any():
        raise UserError(
            f"The domain {domain!r} has too few patients to set any aside for validation: it needs "
            "two of one class. Add patients, join it to another domain, or only score it with "
            "domains.test. Setting split.by to patch would validate on the training patients."
        )
    return Split(aside, _unvalidated_class_warning(domain, labels, aside))


def split_bags(
    domain: str, labels: NDArray[np.integer], groups: NDArray[np.str_], fraction: float, trial: int
) -> Split:
    """Never parts a patient's slides. A slide without a group is taken for a patient of its own."""
    random = np.random.default_rng(seed_from("split", trial, domain))
    unknown, warnings = groups == "", []
    if unknown.any():
        warnings.append(
            f"{domain} lacks the group of {unknown.sum():,} of its {len(groups):,} samples, so one "
            "patient can be on both sides of its split."
        )
    patients = number_patients(groups)
    if unknown.all():
        aside = _by_patch(labels, fraction, random)
    elif (even := _by_group(labels, patients, fraction, random)) is not None:
        aside = even
    else:
        aside = _sparing_rare_classes(labels, patients, fraction, random)
    if not aside.any():
        raise UserError(
            f"The domain {domain!r} has too few patients to set any aside for validation: it needs "
            "two of one class. Join it to another domain in the manifest, or leave it out with "
            "domains.train."
        )
    if warning := _unvalidated_class_warning(domain, labels, aside):
        warnings.append(warning)
    return Split(aside, " ".join(warnings) or None)


def _unvalidated_class_warning(
    domain: str, labels: NDArray[np.integer], aside: NDArray[np.bool_]
) -> str | None:
    if set(labels[aside].tolist()) == set(labels.tolist()):
        return None
    return f"{domain} has too few patients of one class to validate on it: they all train."


def _sparing_rare_classes(
    labels: NDArray[np.integer],
    patients: NDArray[np.integer],
    fraction: float,
    random: np.random.Generator,
) -> NDArray[np.bool_]:
    """Take patients in random order, but never the last that training has of a class."""
    whole = np.bincount(labels)
    left, taken = whole.copy(), []
    order = np.argsort(patients, kind="stable")
    members = np.split(order, np.flatnonzero(np.diff(patients[order])) + 1)
    for number in random.permutation(len(members)):
        own = np.bincount(labels[members[number]], minlength=len(whole))
        has = own > 0
        if (own < left)[has].all() and (whole - left < fraction * whole)[has].any():
            left -= own
            taken.append(patients[members[number][0]])
    return np.isin(patients, taken)


def _by_patch(
    labels: NDArray[np.integer], fraction: float, random: np.random.Generator
) -> NDArray[np.bool_]:
    aside = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        members = random.permutation(np.flatnonzero(labels == label))
        aside[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    return aside


def _by_group(
    labels: NDArray[np.integer],
    groups: NDArray[np.str_] | NDArray[np.integer],
    fraction: float,
    random: np.random.Generator,
) -> NDArray[np.bool_] | None:
    """Take groups in random order, until every class has about its share aside."""
    group_of = np.unique(groups, return_inverse=True)[1]
    class_of = np.unique(labels, return_inverse=True)[1]
    counts = np.zeros((group_of.max() + 1, class_of.max() + 1), np.int64)
    np.add.at(counts, (group_of, class_of), 1)
    best, least_error = None, np.inf
    for _ in range(GROUP_ORDERS_TRIED):
        order = random.permutation(len(counts))
        shares = counts[order].cumsum(axis=0) / counts.sum(axis=0)
        errors = np.abs(shares - fraction).max(axis=1)
        errors[((shares == 0) | (shares == 1)).any(axis=1)] = np.inf
        last = errors.argmin()
        if errors[last] < least_error:
            best, least_error = order[: last + 1], errors[last]
        # Good enough, not best: otherwise every trial would find the same split.
        if least_error <= fraction / 2:
            break
    return None if best is None else np.isin(group_of, best)
