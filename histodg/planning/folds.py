"""From a dataset's design and the `domains` settings to the folds of a sweep or a fit."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from histodg._util.wording import listing
from histodg.config import Settings
from histodg.dataset import DatasetInfo
from histodg.errors import UserError, unknown
from histodg.runs.fold import Dealing, Fold, Purpose, Roles
from histodg.shards.splits import deal

USUAL_FOLDS = 5


def roles_of(settings: Settings, domains: Sequence[str]) -> Roles:
    """Return each domain's role, and refuse names that are unknown or given twice."""
    role_of: dict[str, str] = {}
    for role, names in settings.domains.by_role.items():
        for name in names:
            if name not in domains:
                raise _unknown_domain(name, role, settings.dataset, domains)
            if role_of.setdefault(name, role) != role:
                raise UserError(
                    f"{name} is in both domains.{role_of[name]} and domains.{role}. A domain has "
                    "one role: take it out of one list."
                )
    unlisted = "unused" if settings.domains.train else "train"
    train, validation, test = (
        [domain for domain in domains if role_of.get(domain, unlisted) == role]
        for role in ("train", "validate", "test")
    )
    if not train:
        raise UserError(
            f"domains.validate and domains.test leave no domain of {settings.dataset} to train on. "
            "Take one out of them."
        )
    return Roles(train=train, validation=validation, test=test)


def _unknown_domain(name: str, role: str, dataset: str, domains: Sequence[str]) -> UserError:
    error = unknown(f"domain of {dataset} in domains.{role},", name, domains)
    if "," in name:
        return UserError(f"{error} Write a list in brackets: [{name}].")
    if name.isdecimal() and any(domain.lstrip("0") == name.lstrip("0") for domain in domains):
        return UserError(f"{error} Put a name with leading zeros in quotes.")
    return error


def dealing_of(settings: Settings, info: DatasetInfo) -> Dealing | None:
    """Return the folds into which the samples are dealt, or None if sites are held out in turn."""
    roles, asked = roles_of(settings, info.domains), settings.domains.folds
    if asked is None and info.design == "in turn":
        return None
    if roles.test:
        return Dealing()
    if asked is None and info.design == "given folds":
        sites = {name: [d for d in own if d in roles.train] for name, own in info.folds.items()}
        folds = {name: own for name, own in sites.items() if own}
        return Dealing(
            folds=folds, given=True, straddles=sum(map(len, folds.values())) > len(roles.train)
        )
    if len(roles.train) == 1:
        names = map(_fold_name, range(asked or USUAL_FOLDS))
        return Dealing(folds=dict.fromkeys(names, roles.train), straddles=True)
    return Dealing(folds=_site_folds(info, roles.train, asked))


def _fold_name(number: int) -> str:
    return f"fold {number + 1}"


def _site_folds(info: DatasetInfo, sites: list[str], asked: int | None) -> dict[str, list[str]]:
    """Deal whole sites into folds that are balanced in size and in the target."""
    if asked and asked > len(sites):
        raise UserError(
            f"domains.folds is {asked}, but {info.name} has only {len(sites)} sites to deal. "
            f"Set it to {len(sites)} or fewer."
        )
    # Large sites, which are held out in turn by default, count alike.
    sizes = np.array([info.sizes.get(site, [1] * len(info.strata)) for site in sites])
    count, needed = asked or min(USUAL_FOLDS, len(sites)), info.target.needed_stratum
    if needed is not None:
        having = [site for site, size in zip(sites, sizes, strict=True) if size[needed]]
        count = asked or max(min(count, len(having)), 2)
        if len(having) < count:
            raise UserError(
                f"A fold of {info.name} would have no {info.strata[needed]}, and so no score: "
                f"{count} folds need as many sites with one, and there are {len(having)} "
                f"({listing(having, 6) or 'none'}). Lower domains.folds, or take all samples for "
                "one site with `histodg add --column domain=none`."
            )
    dealt = deal(sizes, count, needed)
    return {_fold_name(n): [sites[at] for at in np.flatnonzero(dealt == n)] for n in range(count)}


def plan_folds(settings: Settings, info: DatasetInfo) -> list[Fold]:
    """Return the folds of one method, draw and trial. Those that are reported come first."""
    roles = roles_of(settings, info.domains)
    return folds_of(roles, dealing_of(settings, info), settings.sweep.leave_one_domain_out)


def tuning_folds(settings: Settings, info: DatasetInfo) -> list[Fold]:
    """Return the folds of the training sites on which a blend is chosen and recalibrated.

    Only a study with test domains needs them. In any other, the folds serve each other.
    """
    roles = roles_of(settings, info.domains)
    if not roles.test or settings.report.ensemble != "methods":
        return []
    changes: dict[str, object] = {"domains.train": roles.train, "domains.test": []}
    given = [sites for sites in info.folds.values() if {*sites} & {*roles.train}]
    if not settings.domains.folds and (len(roles.train) == 1 or len(given) == 1):
        sites = len(roles.train)
        changes["domains.folds"] = min(sites, USUAL_FOLDS) if sites > 1 else USUAL_FOLDS
    return plan_folds(settings.changed(changes), info)


def folds_of(roles: Roles, dealing: Dealing | None, cross_validates: bool) -> list[Fold]:
    if cross_validates and dealing:
        raise UserError(
            "sweep.leave_one_domain_out needs a few large sites that are held out in turn, and "
            "these are dealt into folds. Set it to false."
        )
    if cross_validates and (roles.test or roles.validation):
        raise UserError(
            "sweep.leave_one_domain_out selects by holding out each domain in turn, so it "
            "cannot go with domains.validate or domains.test. Set it to false, and name the "
            "domains to select on in domains.validate."
        )
    if roles.test:
        return [Fold.holding_out(roles.test, roles, Purpose.TEST, dealing)]
    if dealing and len(dealing.folds) > 1:
        held_out = ([name] if dealing.straddles else own for name, own in dealing.folds.items())
        return [Fold.holding_out(own, roles, Purpose.TEST, dealing) for own in held_out]
    if dealing:
        raise UserError("domains.train leaves one of the given folds. Name sites of another too.")
    if len(roles.train) < 2:
        raise UserError(
            f"Only {roles.train[0]} may train, so no domain is left to hold out. "
            "Name the domains to test on in domains.test."
        )
    folds = [Fold.holding_out([domain], roles, Purpose.TEST) for domain in roles.train]
    if cross_validates:
        if len(roles.train) < 3:
            raise UserError("sweep.leave_one_domain_out needs at least three domains.")
        pairs = combinations(roles.train, 2)
        folds += [Fold.holding_out(pair, roles, Purpose.SELECTION) for pair in pairs]
    return folds


def final_fold(settings: Settings, info: DatasetInfo) -> Fold:
    """Return the fold of a final fit, which trains on every domain that may train."""
    roles = roles_of(settings, info.domains)
    return Fold.holding_out([], roles, Purpose.FINAL_FIT, dealing_of(settings, info))


def count_training_domains(folds: Sequence[Fold]) -> int:
    """Return the fewest domains that a reported run trains on."""
    return min(len(fold.training) for fold in folds if fold.is_test)
