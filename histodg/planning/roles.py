"""What each domain is for: from the `domains` settings to what each run holds out."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from histodg.config import Settings
from histodg.errors import UserError, unknown
from histodg.runs.record import Roles


def roles_of(settings: Settings, domains: Sequence[str]) -> Roles | None:
    """Return each domain's role, or None where every domain is held out in turn."""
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
    if len(train) == len(domains):
        return None
    return Roles(train=train, validation=validation, test=test)


def _unknown_domain(name: str, role: str, dataset: str, domains: Sequence[str]) -> UserError:
    error = unknown(f"domain of {dataset} in domains.{role},", name, domains)
    if "," in name:
        return UserError(f"{error} Write a list in brackets: [{name}].")
    if name.isdecimal() and any(domain.lstrip("0") == name.lstrip("0") for domain in domains):
        return UserError(f"{error} Put a name with leading zeros in quotes.")
    return error


def held_out_sets(domains: list[str], leave_one_domain_out: bool) -> list[list[str]]:
    sets = [[domain] for domain in domains]
    if leave_one_domain_out:
        if len(domains) < 3:
            raise UserError("sweep.leave_one_domain_out needs at least three domains.")
        sets += [list(pair) for pair in combinations(domains, 2)]
    return sets


@dataclass(frozen=True)
class Design:
    """The runs of one method, draw and trial."""

    held_out: list[list[str]]
    """The domains that each run holds out."""
    training_domains: int
    """The number of domains that each reported run trains on."""

    @classmethod
    def of(cls, settings: Settings, domains: Sequence[str]) -> "Design":
        roles = roles_of(settings, domains) or Roles(train=list(domains))
        extra_runs = settings.sweep.leave_one_domain_out
        if extra_runs and (roles.test or roles.validation):
            raise UserError(
                "sweep.leave_one_domain_out selects by holding out each domain in turn, so it "
                "cannot go with domains.validate or domains.test. Set it to false, and name the "
                "domains to select on in domains.validate."
            )
        if roles.test:
            return cls([roles.test], len(roles.train))
        if len(roles.train) < 2:
            raise UserError(
                f"Only {roles.train[0]} may train, so no domain is left to hold out. "
                "Name the domains to test on in domains.test."
            )
        return cls(held_out_sets(roles.train, extra_runs), len(roles.train) - 1)
