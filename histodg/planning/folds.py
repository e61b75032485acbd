"""From the `domains` settings to the folds of a sweep or a fit."""

from collections.abc import Sequence
from itertools import combinations

from histodg.config import Settings
from histodg.errors import UserError, unknown
from histodg.runs.fold import Fold, Purpose, Roles


def roles_of(settings: Settings, domains: Sequence[str]) -> Roles:
    """Return each domain's role, and refuse names that are unknown or given twice."""
    role_of: dict[str, str] = {}
    for role, names in settings.domains:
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


def plan_folds(settings: Settings, domains: Sequence[str]) -> list[Fold]:
    """Return the folds of one method, draw and trial. Those that are reported come first."""
    roles = roles_of(settings, domains)
    cross_validates = settings.sweep.leave_one_domain_out
    if cross_validates and (roles.test or roles.validation):
        raise UserError(
            "sweep.leave_one_domain_out selects by holding out each domain in turn, so it "
            "cannot go with domains.validate or domains.test. Set it to false, and name the "
            "domains to select on in domains.validate."
        )
    if roles.test:
        return [Fold.holding_out(roles.test, roles, Purpose.TEST)]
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


def final_fold(settings: Settings, domains: Sequence[str]) -> Fold:
    """Return the fold of a final fit, which trains on every domain that may train."""
    return Fold.holding_out([], roles_of(settings, domains), Purpose.FINAL_FIT)


def count_training_domains(folds: Sequence[Fold]) -> int:
    """Return the fewest domains that a reported run trains on."""
    return min(len(fold.training) for fold in folds if fold.is_test)
