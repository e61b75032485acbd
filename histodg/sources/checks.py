"""Faults that would waste a benchmark, explained before any training."""

import re
from collections import defaultdict
from collections.abc import Iterable

from histodg._util.files import write_text
from histodg._util.progress import counted, say
from histodg.errors import UserError
from histodg.sources.entry import LISTED, Entry, bullets
from histodg.sources.fingerprint import Allowed, Counts
from histodg.sources.names import recognized_group, squashed
from histodg.sources.request import AddRequest

EXAMPLES = 10


def refuse_unless(allowed: bool, problem: str, remedy: str) -> None:
    if not allowed:
        raise UserError(problem + remedy)
    say(f"warning: {problem.rstrip()}")


def check_counts(counts: Counts, allowed: Allowed) -> None:
    if allowed.any_design:
        return
    classes = list(next(iter(counts.values()), {}))
    if len(counts) < 2:
        raise UserError(
            "The benchmark holds out one domain and trains on the others, so it needs two or "
            f"more, and there is only {', '.join(counts)}. Add another site, scanner or organ. "
            "With folders, give the one that holds <domain>/<class>/."
        )
    if len(classes) < 2:
        raise UserError(
            f"A classifier needs two or more classes, and there is only {', '.join(classes)}. "
            "Add samples of another class."
        )
    lacking = [
        f"{domain} has no {', '.join(absent)}"
        for domain, row in counts.items()
        if (absent := [label for label, count in row.items() if not count])
    ]
    if lacking:
        refuse_unless(
            allowed.missing_class,
            "Not every domain has every class, so their scores cannot be compared, and a network "
            f"can guess the class from the domain:{bullets(lacking)}",
            _remedy_for_missing_classes(counts),
        )


def _remedy_for_missing_classes(counts: Counts) -> str:
    if all(re.fullmatch(r"TCGA-\w\w", domain) for domain in counts):
        return (
            "TCGA gives an institution another site code for each cancer type. If the classes are "
            "cancer types, take the domain from a table of each patient's institution, with "
            "--join. Otherwise leave these sites out, or go on with --allow-missing-class."
        )
    return "Check the spelling of the labels, or go on with --allow-missing-class."


def shared_groups(pairs: Iterable[tuple[str, str]]) -> list[str]:
    """A line for each group that the (group, domain) pairs put in several domains."""
    domains, spellings = defaultdict(set), defaultdict(set)
    for group, domain in set(pairs):
        if group:
            domains[squashed(group)].add(domain)
            spellings[squashed(group)].add(group)
    return [
        f"{' or '.join(sorted(spellings[key]))} is in {' and '.join(sorted(found))}"
        for key, found in sorted(domains.items())
        if len(found) > 1
    ]


def check_groups(entries: Iterable[Entry], allowed: Allowed) -> None:
    # Where the groups are slides, a file's name can still show the patient.
    pairs = {(g, e.domain) for e in entries for g in (e.group, recognized_group(e.name))}
    pairs |= {(recognized_group(group), domain) for group, domain in pairs}
    if not allowed.any_design and (shared := shared_groups(pairs)):
        refuse_unless(
            allowed.shared_groups,
            f"{counted(len(shared), 'patient')} or group in more than one domain, so a held-out "
            f"domain would not be unseen:{bullets(shared, 10)}",
            "Keep each in one domain. If that is intended, or each domain numbers its own "
            "patients, go on with --allow-shared-groups.",
        )


def check_unreadable(request: AddRequest, source: str, problems: list[str], total: int) -> None:
    if not problems:
        return
    # If all fail, they do so for one reason, and a long list would hide it.
    most = EXAMPLES if len(problems) == total else LISTED
    listed = bullets(problems, most)
    if len(problems) > most:
        report = request.workspace.local / "sources" / request.name / "unreadable.txt"
        write_text(report, "\n".join(problems).encode(errors="replace").decode() + "\n")
        listed += f"All are listed in {report}.\n"
    problem = f"{source}: cannot read {len(problems):,} of {counted(total, 'file')}:{listed}"
    if len(problems) == total:
        raise UserError(
            problem + "Check that they are there. A table's paths start at its folder, and "
            "--files FOLDER finds files by name. --column path=... takes them from other columns."
        )
    refuse_unless(
        request.allowed.skip_unreadable,
        problem,
        "Mend or remove them, or leave them out with --skip-unreadable.",
    )
