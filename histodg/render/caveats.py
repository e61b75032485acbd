"""The verdict's last lines: what limits its answers, and what to know of the method to train."""

from statistics import fmean

import numpy as np

from histodg._util.progress import counted, plural
from histodg._util.wording import listing
from histodg.analysis.jackknife import known_mean
from histodg.analysis.results import Results
from histodg.analysis.summaries import HALF_WEIGHT, Summary
from histodg.analysis.tallies import ClassTally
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
    scale, (best, *others) = verdict.comparison.scale, apart
    rival = (
        f"{lead.baseline}, the best of the rest"
        if verdict.comparison.scores.keys() - {lead.baseline}
        else str(lead.baseline)
    )
    notes = [
        f"{TEST_BATCHES} Ranked apart, for using the new site's unlabelled data: {best} reaches "
        f"{scale.text(apart[best])}, {points_from(lead.estimate, scale, rival)}."
    ]
    if others:
        ranked = listing((f"{method} {scale.text(apart[method])}" for method in others), 3)
        notes.append(f"Then come {ranked}.")
    return notes


def _recipes(results: Results, verdict: Verdict) -> list[str]:
    notes = []
    for row, found in list(verdict.recipes.items())[:1]:
        if found:
            against = points_from(
                found.estimate, verdict.comparison.scale, f"{found.baseline} on the same backbone"
            )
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
        what = (
            "a whole class"
            if results.specs[dataset].data.classes
            else "all that the score rests on"
        )
        reasons.append(f"one group holds {what} in {listing(limits.single_group_class, 3)}")
    few = [f"{counted(number, 'group')} in {name}" for name, number in limits.few_groups.items()]
    if reasons:
        notes.append(f"Provisional, as the intervals leave out some noise: {'; '.join(reasons)}.")
    elif few:
        notes.append(f"There are only {listing(few, 3)}: too few to tell small differences.")
    if comparison.undefined_domains:
        is_defined = set(comparison.undefined_domains) & set(results.sites.defined(dataset, metric))
        why = (
            "they have one class" if is_defined else f"{MEASURES[metric].title} is undefined there"
        )
        notes.append(f"Left out, as {why}: {listing(comparison.undefined_domains, MOST_NAMED)}.")
        if results.summary is Summary.OVERALL:
            notes.append("The pooled score has them.")
    elif lone := _of_one_class(verdict):
        notes.append(
            f"Only one class is in {listing(lone, MOST_NAMED)}, so a score there says nothing of "
            "the others. --metric auroc leaves such domains out."
        )
    return notes


def _of_one_class(verdict: Verdict) -> list[str]:
    return [
        domain
        for domain, tallies in verdict.evidence.by_domain().items()
        if any(
            isinstance(t, ClassTally) and np.count_nonzero(t.confusion.sum(1)) == 1 for t in tallies
        )
    ]


def _of_methods(results: Results, verdict: Verdict) -> list[str]:
    comparison, dropped = verdict.comparison, results.screened_out(verdict.dataset)
    collapsed = {
        method: f"{method} ({found.count} of {found.trials} trials)"
        for method, found in comparison.collapses.items()
        if found.count
    }
    text = comparison.scale.measure.unit.text
    erratic = [
        f"{method} ({text(low)} to {text(high)})"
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
    one, spec = case(results, dataset), results.specs[dataset]
    domains, classes = results.domains[dataset], spec.data.classes
    if choice is None or not classes:
        return []
    # Dealt sites may be tiny, so their samples count together.
    groups = [domains] if spec.dealing else [[domain] for domain in domains]
    profiles = [p for group in groups if (p := verdict.evidence.profile(choice, *group))]
    if len(profiles) == len(groups):
        recalls = known_mean(np.array([profile.recalls for profile in profiles]), 0)
        if recalls[worst := np.nanargmin(recalls)] < 0.5:
            share, name = f"{recalls[worst]:.0%}", classes[worst]
            notes.append(f"{choice} finds only {share} of the {name} {plural(one)}.")
    metric = results.main_metric
    sizes = results.sites.sizes(dataset, metric)
    large = [d for d in domains if not spec.dealing or sizes.get(d, 0) >= HALF_WEIGHT]
    if blind := [d for d in large if results.one_class_trials(dataset, choice, d, metric)]:
        notes.append(
            f"In at least one trial, {choice} gave every {one} of {listing(blind, 3)} one class."
        )
    return notes


def _selection_bias(results: Results, verdict: Verdict) -> list[str]:
    """Gives a fairer score for a method that was picked by the very score that is shown."""
    dataset, scores, picks = verdict.dataset, verdict.comparison.scores, verdict.fair_picks
    roles, top = results.specs[dataset].roles, next(iter(scores), None)
    if results.is_blend(str(verdict.featured)):
        return []
    if roles and roles.test:
        unseen = results.selected_method(dataset, scores)
        if verdict.choice in (None, unseen) or unseen not in scores or unseen is None:
            return []
        return [
            f"{verdict.choice} is picked on the test domains, which flatters its score there. To "
            f"keep them an independent test, train {unseen}: validation alone picks it, and it "
            f"scores {verdict.comparison.scale.text(scores[unseen])}."
        ]
    if not verdict.above_chance or all(pick.method == top for pick in picks):
        return []
    fair = fmean([pick.score for pick in picks], [pick.weight for pick in picks])
    each = "fold" if results.specs[dataset].dealing else "domain"
    return [
        f"{top} is flattered by being picked on its own score: picking for each {each} on the "
        f"others gives {MEASURES[results.main_metric].unit.text(fair)}."
    ]
