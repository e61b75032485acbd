"""Warnings about a packed dataset."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from histodg._util.progress import counted
from histodg.audit.duplicates import Copies
from histodg.config import SplitSettings
from histodg.errors import UserError
from histodg.runs.fold import ALL_SITES
from histodg.shards.index import Index
from histodg.shards.splits import split_bags, split_domain
from histodg.sources.checks import shared_groups
from histodg.sources.entry import bullets
from histodg.targets.units import in_another_unit

CONFOUNDED = 0.9
"""The share of a constant guess's errors that knowing the group removes."""
FEWEST_FOR_VALIDATION = 10
FEWEST_SLIDES_FOR_VALIDATION = 3
IMBALANCED = 3
"""How many times commoner than the rarest class the commonest is."""


def findings(index: Index, duplicates: list[Copies], split: SplitSettings) -> list[str]:
    info = index.description.info
    classes, of_patches = info.strata, info.kind == "patches"
    patches = index.patches[["domain", "label", "group", "origin"]]
    by_patch: set[str] = set()
    # Sites that are dealt into folds are split together, and small ones are expected to be uneven.
    parts_split = patches if info.design == "in turn" else patches.assign(domain=ALL_SITES)
    found = [*_shared(patches), *(_imbalanced(parts_split, classes) if info.classes else ())]
    for domain, rows in parts_split.groupby("domain"):
        if lacking := [name for n, name in enumerate(classes) if not (rows.label == n).any()]:
            found.append(
                f"{domain} has no {', '.join(lacking)}, so its scores do not compare with others'."
            )
        if of_patches and info.classes:
            found += _confounded(domain, rows)
        labels, groups = rows.label.to_numpy(), rows.group.to_numpy(str)
        try:
            if of_patches:
                parts = split_domain(domain, labels, groups, split.by, split.validation, trial=0)
            else:
                parts = split_bags(domain, labels, groups, split.validation, trial=0)
        except UserError as error:
            found.append(str(error))
            continue
        if parts.warning:
            found.append(parts.warning)
        if split.by == "patch" or (groups == "").all():
            by_patch.update(patches.domain[rows.index])
        found += _too_small(domain, labels, parts.aside, classes, of_patches)
    return [*_duplicates(patches, duplicates, by_patch), *_mixed_units(index), *found]


def _mixed_units(index: Index) -> Iterator[str]:
    target = index.description.info.target
    try:
        learnt = target.learn(target.truth(index.patches))
    except UserError as error:
        yield str(error)
        return
    if sites := in_another_unit(target.with_statistics(learnt), index.patches):
        yield (
            f"The {target.columns[0]}s of some sites may be in another unit than the cohort's. "
            f"Their medians are:{bullets(sites, 5)}If so, convert them and run `histodg add` again."
        )


def _duplicates(patches: pd.DataFrame, sets: list[Copies], by_patch: set[str]) -> Iterator[str]:
    domains, labels, groups, origins = (patches[name].to_numpy() for name in patches)
    # What a split moves as one: a group or, in a domain that is split by patch, each patch.
    units = np.where(patches.domain.isin(by_patch), np.arange(len(patches)), groups)
    within = [copies for copies in sets if len(set(domains[copies.rows])) == 1]
    for values, candidates, consequence in (
        (domains, sets, "in more than one domain, so a held-out domain is partly seen in training"),
        (labels, sets, "under two labels"),
        (
            units,
            within,
            "with copies that a split can put on both sides, which flatters validation",
        ),
    ):
        lines = [
            (" = " if copies.exact else " ~ ").join(
                f"{origins[row]} ({domains[row]})" for row in list(differing.values())[:4]
            )
            for copies in candidates
            if len(differing := {values[row]: row for row in copies.rows}) > 1
        ]
        if lines:
            text = f"Duplicates: {counted(len(lines), 'patch')} {consequence}:"
            text += bullets(sorted(lines), 5)
            if any(" ~ " in line for line in lines):
                text += "~ marks a near-duplicate, such as a recompressed or resized copy. "
            yield f"{text}Remove the copies, and run `histodg add` again."


def _imbalanced(patches: pd.DataFrame, classes: list[str]) -> Iterator[str]:
    lines = []
    for domain, labels in patches.groupby("domain").label:
        shares = labels.value_counts(normalize=True).sort_index()
        if shares.max() >= IMBALANCED * shares.min():
            lines.append(
                f"{domain}: {shares.min():.1%} {classes[shares.idxmin()]}, "
                f"{shares.max():.1%} {classes[shares.idxmax()]}"
            )
    if lines:
        yield (
            f"The classes are imbalanced, by {IMBALANCED} to 1 or more:{bullets(lines, 10)}Always "
            "answering the commonest class gets its share as accuracy, and training favours it. "
            "Judge every score against what a constant answer gets."
        )


def _shared(patches: pd.DataFrame) -> Iterator[str]:
    pairs = patches[["group", "domain"]].drop_duplicates().itertuples(index=False, name=None)
    if shared := shared_groups(pairs):
        yield f"A held-out domain shares patients with another:{bullets(shared, 5).rstrip()}"


def _confounded(domain: str, rows: pd.DataFrame) -> Iterator[str]:
    known = rows[rows.group != ""]
    sizes = known.groupby(["group", "label"]).size()
    groups = known.group.nunique()
    # Where most patches have a group to themselves, there is no slide to recognize.
    if known.label.nunique() < 2 or len(known) < 2 * groups:
        return
    by_group = sizes.groupby("group").max().sum() / len(known)
    constant = known.label.value_counts().max() / len(known)
    if by_group - constant >= CONFOUNDED * (1 - constant):
        yield (
            f"In {domain}, labels are confounded with slides: the group alone gives {by_group:.0%} "
            f"of them ({counted(groups, 'group')}). A network can score well by recognizing "
            "slides, above all if the split is by patch."
        )


def _too_small(
    domain: str,
    labels: NDArray[np.integer],
    is_aside: NDArray[np.bool_],
    classes: list[str],
    of_patches: bool,
) -> Iterator[str]:
    fewest = FEWEST_FOR_VALIDATION if of_patches else FEWEST_SLIDES_FOR_VALIDATION
    sample = "patch" if of_patches else "slide"
    aside = {classes[label]: int((labels[is_aside] == label).sum()) for label in set(labels)}
    if few := [counted(n, f"{name} {sample}") for name, n in sorted(aside.items()) if n < fewest]:
        yield (
            f"{domain} is too small to split well: its validation part has only "
            f"{' and '.join(few)}, so selection on it is mostly chance."
        )
