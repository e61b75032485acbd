"""What a new dataset predicts, and how its samples will be held out."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from histodg._util.progress import counted
from histodg._util.wording import listing
from histodg.dataset import Design
from histodg.errors import UserError
from histodg.sources.checks import check_counts
from histodg.sources.entry import Entry, bullets
from histodg.sources.fingerprint import Counts, tabulate
from histodg.sources.labels import EXCLUDE, map_option
from histodg.sources.names import match_key
from histodg.sources.request import ReadRequest
from histodg.targets import Target
from histodg.targets.base import TARGETS

MOST_IN_TURN = 8
TINY_SAMPLES, TINY_SHARE = 20, 0.25
"""A site is tiny if it has fewer samples than this, and less than this share of the largest's."""


@dataclass(frozen=True)
class Layout:
    counts: Counts
    """The samples of each domain, by class or by another target's strata."""
    fields: dict[str, Any]
    """The fields of `DatasetInfo` that describe the domains, the target and the folds."""


def layout_of(
    request: ReadRequest,
    entries: Sequence[Entry],
    counts: Counts | None = None,
    published: bool = False,
) -> Layout:
    """Describes the samples, and refuses those from which no study could be made.

    `counts` are given for annotated slides, whose entries have no labels. The domains of a
    `published` dataset are always held out in turn.
    """
    fields: dict[str, Any] = {"target_kind": request.target_kind}
    strata, target = [entry.label for entry in entries], None
    if request.has_classes:
        counts = counts or tabulate(zip((entry.domain for entry in entries), strata, strict=True))
        names = fields["classes"] = _classes(request, list(next(iter(counts.values()))))
    else:
        target = TARGETS[request.target_kind]()
        strata, names, fields["classes"] = _strata(target, entries), target.stratum_names, []
        counts = tabulate(zip((entry.domain for entry in entries), strata, strict=True))
    counts = {d: {name: row.get(name, 0) for name in names} for d, row in counts.items()}
    fields["domains"] = list(counts)
    if request.scoring:
        return Layout(counts, fields)

    design = "in turn" if published else _design(request, entries, counts)
    if target:
        _require_variety(target, entries, strata)
    else:
        check_counts(counts, request.allowed, design)
    if design != "in turn":
        fields |= {"design": design, "sizes": {d: list(row.values()) for d, row in counts.items()}}
    if design == "given folds":
        fields["folds"] = _given_folds(entries, strata, target)
    return Layout(counts, fields)


def _classes(request: ReadRequest, found: list[str]) -> list[str]:
    """Returns the classes in the order of their names, or the grades in the order given."""
    if not request.order:
        return found
    by_spelling = {match_key(name): name for name in found}
    if others := [name for name in found if match_key(name) not in map(match_key, request.order)]:
        raise UserError(
            f"--order lacks {listing(others, 8)}. Name every grade, from the lowest. Give another "
            f"spelling its grade with {map_option(others[0], 'GRADE')}, or leave it out with "
            f"{map_option(others[0], EXCLUDE)}."
        )
    if absent := [grade for grade in request.order if match_key(grade) not in by_spelling]:
        raise UserError(
            f"--order names {listing(absent, 8)}, which no sample has. The labels are "
            f"{listing(found, 12)}."
        )
    return [by_spelling[match_key(grade)] for grade in request.order]


def _strata(target: Target, entries: Sequence[Entry]) -> list[str]:
    import pandas as pd

    table = pd.DataFrame([target.encode(entry.label) for entry in entries], columns=target.columns)
    names = target.stratum_names
    return [names[stratum] for stratum in target.strata(target.truth(table))]


def _require_variety(target: Target, entries: Sequence[Entry], strata: list[str]) -> None:
    if len({entry.label for entry in entries}) < 2:
        columns = " and ".join(target.columns)
        raise UserError(f"Every sample has the same {columns}, so there is nothing to predict.")
    if (needed := _needed(target)) and needed not in strata:
        raise UserError(
            f"No sample has an {needed}, so there is nothing to learn. Check its column."
        )


def _needed(target: Target | None) -> str | None:
    if target is None or target.needed_stratum is None:
        return None
    return target.stratum_names[target.needed_stratum]


def _design(request: ReadRequest, entries: Sequence[Entry], counts: Counts) -> Design:
    if "fold" in request.columns:
        return "given folds"
    if len(counts) == 1:
        return "patient folds"
    if request.was_in_turn(list(counts)):
        return "in turn"
    if len(counts) > MOST_IN_TURN:
        return "site folds"
    if request.allowed.missing_class:
        return "in turn"
    sizes = {domain: sum(row.values()) for domain, row in counts.items()}
    if any(entry.annotation for entry in entries):  # Their patches are not counted yet.
        return "in turn" if all(all(row.values()) for row in counts.values()) else "site folds"
    patients = defaultdict(set)
    for entry in entries:
        patients[entry.domain].add(entry.group)
    for domain, row in counts.items():
        is_tiny = sizes[domain] < min(TINY_SAMPLES, TINY_SHARE * max(sizes.values()))
        has_one_patient = len(patients[domain]) == 1 and "" not in patients[domain]
        if is_tiny or has_one_patient or min(row.values()) < 1 or max(row.values()) < 2:
            return "site folds"
    return "in turn"


def _given_folds(
    entries: Sequence[Entry], strata: list[str], target: Target | None
) -> dict[str, list[str]]:
    """Returns the sites in each fold, and refuses folds that would leak or have no score."""
    sites, of_patient, held = defaultdict(set), defaultdict(set), Counter[tuple[str, str]]()
    for entry, stratum in zip(entries, strata, strict=True):
        sites[entry.fold].add(entry.domain)
        held[entry.fold, stratum] += 1
        if entry.group:
            of_patient[entry.domain, entry.group].add(entry.fold)
    if len(sites) < 2:
        raise UserError(f"Every sample is in {next(iter(sites))}. Give two folds or more.")
    if parted := [
        f"{p}: {listing(sorted(own))}" for (_, p), own in of_patient.items() if own - {min(own)}
    ]:
        raise UserError(
            f"{counted(len(parted), 'patient')} in more than one fold, so a model would be tested "
            f"on whom it was trained:{bullets(parted)}Keep each patient in one fold."
        )
    if (needed := _needed(target)) and (empty := [f for f in sites if not held[f, needed]]):
        raise UserError(
            f"There is no {needed} in {listing(sorted(empty))}, so it could not be scored. Join it "
            "to another fold, or leave out --column fold=… and histodg deals the folds."
        )
    # Numbers are padded, so that fold 10 comes after fold 2.
    names = sorted(sites, key=lambda name: re.sub(r"\d+", lambda n: n[0].zfill(9), name))
    return {name: sorted(sites[name]) for name in names}
