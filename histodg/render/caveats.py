"""The verdict's last lines: what limits its answers, and what to know of the method to train."""

from statistics import fmean

import numpy as np

from histodg._util.progress import counted, plural
from histodg._util.wording import listing
from histodg.analysis.jackknife import known_mean
from histodg.analysis.results import Results
from histodg.analysis.verdict import Verdict
from histodg.render.entries import case
from histodg.render.phrases import points_from
from histodg.render.table import OWN_SETTINGS, TEST_BATCHES
from histodg.targets import MEASURES

MOST_NAMED = 4


def caveats(results: Results, verdict: Verdict) -> list[str]:
    """Gives the notes under the answers, with one line for each kind of note."""
    groups = (
        _ranked_apart(verdict),
        _recipes(results, verdict),
        _of_evidence(results, verdict) if verdict.comparison.scores else [],
        _of_methods(results, verdict),
        _blind_spots(results, verdict) + _selection_bias(results, verdict),
    )
    return [" ".join(notes) for notes in groups if notes]


def _ranked_apart(verdict: Verdict) -> list[str]:
    apart, lead = verdict.comparison.apart, verdict.comparison.apart_lead
    if lead is None:
        return []
    best, *others = apart
    rival = (
        f"{lead.baseline}, the best of the rest"
        if verdict.comparison.scores.keys() - {lead.baseline}
        else str(lead.baseline)
    )
    notes = [
        f"{TEST_BATCHES} Ranked apart, for using the new site's unlabelled data: {best} reaches "
        f"{100 * apart[best]:.1f}, {points_from(lead.estimate, rival)}."
    ]
    if others:
        ranked = listing((f"{method} {100 * apart[method]:.1f}" for method in others), 3)
        notes.append(f"Then come {ranked}.")
    return notes


def _recipes(results: Results, verdict: Verdict) -> list[str]:
    notes = []
    for row, found in list(verdict.recipes.items())[:1]:
        if found:
            against = points_from(found.estimate, f"{found.baseline} on the same backbone")
            notes.append(f"{OWN_SETTINGS} {row} brings its own settings, and scores {against}.")
        else:
            backbone = results.runs(verdict.dataset, row)[0].backbone
            notes.append(
                f"{OWN_SETTINGS} {row} brings its own backbone. To see that one's share, sweep ERM "
                f"with -S train.backbone={backbone}, and report with --compare train.backbone."
            )
    return notes


def _of_evidence(results: Results, verdict: Verdict) -> list[str]:
    dataset, comparison, metric = verdict.dataset, verdict.comparison, results.main_metric
    limits, notes, samples = comparison.limits, [], plural(results.sample(dataset))
    group = "patient" if samples == "slides" else "slide or patient"
    reasons = []
    if limits.trials < 2:
        reasons.append("one trial cannot show how much training varies")
    if limits.trials_only:
        reasons.append("without predictions, slides or patients cannot be resampled")
    if limits.ungrouped:
        reasons.append(
            f"{samples} in {listing(limits.ungrouped, 3)} have no known {group}, and count as "
            "independent (add the dataset from a manifest with a group column)"
        )
    if limits.single_group:
        reasons.append(f"one group in {listing(limits.single_group, 3)} is too few to resample")
    if limits.single_group_class:
        reasons.append(f"one group holds a whole class in {listing(limits.single_group_class, 3)}")
    few = [f"{counted(number, 'group')} in {name}" for name, number in limits.few_groups.items()]
    if reasons:
        notes.append(f"Provisional, as the intervals leave out some noise: {'; '.join(reasons)}.")
    elif few:
        notes.append(f"There are only {listing(few, 3)}: too few to tell small differences.")
    if comparison.undefined_domains:
        notes.append(
            f"Left out, as {MEASURES[metric].title} is undefined there: "
            f"{listing(comparison.undefined_domains, MOST_NAMED)}."
        )
    elif lone := [d for d in comparison.domains if _has_one_class(verdict, d)]:
        notes.append(
            f"Only one class is in {listing(lone, MOST_NAMED)}, so a score there says nothing of "
            "the others. --metric auroc leaves such domains out."
        )
    return notes


def _has_one_class(verdict: Verdict, domain: str) -> bool:
    return any(np.count_nonzero(t.confusion.sum(1)) == 1 for t in verdict.evidence.on(domain))


def _of_methods(results: Results, verdict: Verdict) -> list[str]:
    comparison, dropped = verdict.comparison, results.screened_out(verdict.dataset)
    collapsed = {
        method: f"{method} ({found.count} of {found.trials} trials)"
        for method, found in comparison.collapses.items()
        if found.count
    }
    erratic = [
        f"{method} ({100 * low:.1f} to {100 * high:.1f})"
        for method, (low, high) in comparison.erratic.items()
        if method not in collapsed
    ]
    groups = {
        "Collapsed towards chance": list(collapsed.values()),
        "Trials disagree, so a single training is unreliable": erratic,
        "Screened out, and not shown to be worse": [m for m in comparison.unjudged if m in dropped],
        "Not judged, being incomplete": [m for m in comparison.unjudged if m not in dropped],
        f"{TEST_BATCHES} Predicts from unlabelled batches of the held-out domain": [
            m for m in comparison.shortlist if m in results.uses_test_batches
        ],
    }
    return [f"{what}: {listing(names, MOST_NAMED)}." for what, names in groups.items() if names]


def _blind_spots(results: Results, verdict: Verdict) -> list[str]:
    """Names a class or a domain that the chosen method misses, which its mean score can hide."""
    dataset, choice, notes = verdict.dataset, verdict.choice, []
    if choice is None:
        return []
    one = case(results, dataset)
    domains, classes = results.domains[dataset], results.specs[dataset].data.classes
    profiles = [p for domain in domains if (p := verdict.evidence.profile(choice, domain))]
    if len(profiles) == len(domains):
        recalls = known_mean(np.array([profile.recalls for profile in profiles]), 0)
        if recalls[worst := np.nanargmin(recalls)] < 0.5:
            share, name = f"{recalls[worst]:.0%}", classes[worst]
            notes.append(f"{choice} finds only {share} of the {name} {plural(one)}.")
    metric = results.main_metric
    if blind := [d for d in domains if results.one_class_trials(dataset, choice, d, metric)]:
        notes.append(
            f"In at least one trial, {choice} gave every {one} of {listing(blind, 3)} one class."
        )
    return notes


def _selection_bias(results: Results, verdict: Verdict) -> list[str]:
    """Gives a fairer score for a method that was picked by the very score that is shown."""
    dataset, scores, picks = verdict.dataset, verdict.comparison.scores, verdict.fair_picks
    roles, top = results.specs[dataset].roles, next(iter(scores), None)
    if roles and roles.test:
        unseen = results.selected_method(dataset, scores)
        if verdict.choice in (None, unseen) or unseen not in scores or unseen is None:
            return []
        return [
            f"{verdict.choice} is picked on the test domains, which flatters its score there. To "
            f"keep them an independent test, train {unseen}: validation alone picks it, and it "
            f"scores {100 * scores[unseen]:.1f}."
        ]
    if not verdict.above_chance or all(pick.method == top for pick in picks):
        return []
    return [
        f"{top} is flattered by being picked on its own score: picking for each domain on the "
        f"others gives {100 * fmean(pick.score for pick in picks):.1f}."
    ]
