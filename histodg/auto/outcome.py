"""Says in ten plain lines what `histodg auto` found."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from histodg._util.progress import counted
from histodg._util.wording import listing
from histodg.analysis.forecast import analyse_sites
from histodg.analysis.intervals import LEVEL
from histodg.analysis.results import Results
from histodg.analysis.summaries import Summary
from histodg.analysis.tallies import ClassTally
from histodg.analysis.verdict import Verdict
from histodg.defaults import BLEND
from histodg.deploy.card import NOT_USABLE, read_card
from histodg.render.formats import printable
from histodg.render.report import Report
from histodg.targets import MEASURES


@dataclass(frozen=True)
class AutoResult:
    """Holds what `Study.auto` leaves. `print` it for the ten lines that end the command."""

    model: Path
    """This is the model's file, for `load_model`."""
    page: Path
    """This is the report's page."""
    report: Report
    """Its row `Blend` has the scores of the whole procedure."""
    lines: list[str]

    @property
    def usable(self) -> bool:
        """Whether the model is shown to beat chance."""
        return self.report.chapters[0].verdict.choice == BLEND

    def __str__(self) -> str:
        return "\n".join(map(printable, self.lines))


def describe(
    report: Report, model: Path, page: Path, audit: Path, warnings: int, skipped: Mapping[str, str]
) -> list[str]:
    """Returns the ten lines. `skipped` says why each candidate that was not tried was left out."""
    results, verdict = report.results, report.chapters[0].verdict
    blender, card = results.blenders[verdict.dataset], read_card(model)
    tried = f"of {counted(len(blender.candidates), 'method')} tried"
    if skipped:
        tried += f"; not tried: {listing(skipped, 4)}"
    found = f"gave {counted(warnings, 'warning')}" if warnings else "found nothing amiss"
    usable = "The model is shown to do better than guessing."
    if verdict.comparison.limits.provisional:
        usable = "The model seems to do better than guessing. The report says what is uncertain."
    if verdict.choice != BLEND:
        usable = "There is no usable model: it is not shown to do better than guessing."
    notice = card.notice.replace(f"{NOT_USABLE} ", "")
    return [
        f"Cohort:    {_cohort(results, verdict.dataset)}",
        f"Result:    {usable}",
        f"Score:     {_score(results, verdict)}",
        f"Meaning:   {_meaning(results, verdict.dataset)}",
        f"Tested:    {_design(results, verdict)}",
        f"Next site: {_forecast(results, verdict)}",
        f"Model:     {model} averages {listing(blender.final.methods, 4)} ({tried}).",
        f"Data:      The audit {found}. It is in {os.path.relpath(audit)}.",
        f"Report:    {page}. Check a new site with `histodg evaluate {model} CASES`.",
        f"Use:       {notice}",
    ]


def _cohort(results: Results, dataset: str) -> str:
    spec, metric = results.specs[dataset], results.main_metric
    scores = [
        pick.scores for pick in next(iter(results.picks_by_trial(dataset, BLEND, metric).values()))
    ]
    size = counted(sum(own.patches for own in scores), results.sample(dataset))
    if all(own.patients for own in scores):
        size += f" of {counted(sum(own.patients or 0 for own in scores), 'patient')}"
    sites = len(results.domains[dataset] if spec.tests_new_sites else spec.used_domains)
    task = spec.data.target.task
    return f"{size} from {counted(sites, 'site')} were scored. The task is {task}."


def _score(results: Results, verdict: Verdict) -> str:
    dataset, measure = verdict.dataset, MEASURES[results.main_metric]
    if (score := results.scores(dataset, BLEND, None, measure.name).mean) is None:
        return f"There is no {measure.title}, as no held-out site has enough cases for it."
    text = measure.unit.text
    line = f"Its {measure.title} is {text(score)}"
    found = analyse_sites(results, dataset, verdict.evidence, BLEND)
    interval = found[1].interval if found and results.summary is Summary.OVERALL else None
    if interval:
        line += f" ({LEVEL:.0%} interval {text(interval[0])} to {text(interval[1])})"
    if (chance := results.sites.chance(dataset, None, measure.name)) is None:
        return f"{line}."
    line += f", where guessing gives {text(chance)}."
    if verdict.guessing:  # `chance` is then a constant answer's macro F1, which is too low.
        line += " Answering at random would give more than that."
    elif interval:
        clears_chance = all(measure.direction * (end - chance) > 0 for end in interval)
        line += seeming_contradiction(clears_chance, usable=verdict.choice == BLEND)
    return line


def seeming_contradiction(clears_chance: bool, usable: bool) -> str:
    """Explains an interval that disagrees with the result, or returns "".

    The result is for these sites, and allows for the number of methods. The interval is for sites
    like these, and for the blend alone.
    """
    if clears_chance == usable:
        return ""
    if usable:
        return " It beat that at these sites, but may not at others."
    return " That lead is too slight to trust, as several methods were tried."


def _meaning(results: Results, dataset: str) -> str:
    """Says what the pooled predictions come to, in a clinician's terms."""
    data = results.specs[dataset].data
    tally = next(iter(results.pooled_tallies(dataset, BLEND, results.main_metric).values()))
    if isinstance(tally, ClassTally) and (positive := data.positive_label) is not None:
        return (
            f"It found {tally.recalls[positive]:.0%} of the {data.positive} cases, and was right "
            f"on {tally.recalls[1 - positive]:.0%} of the others."
        )
    if isinstance(tally, ClassTally):
        right = tally.confusion.trace() / tally.confusion.sum()
        mean = fmean(
            recall for recall, row in zip(tally.recalls, tally.confusion, strict=True) if row.any()
        )
        return f"It was right on {right:.0%} of the cases, and on {mean:.0%} of an average class."
    if data.target_kind == "survival":
        # Pairs from two sites would reward the model for telling the sites apart.
        if (share := results.scores(dataset, BLEND, None, "c_index").mean) is None:
            return "Too few patients had the event to say."
        return f"Of two patients at a site, it told whose event came first in {share:.0%} of pairs."
    return f"Its predictions were off by {tally.score('mae'):.3g} on average."


def _design(results: Results, verdict: Verdict) -> str:
    if results.specs[verdict.dataset].tests_new_sites:
        return "Each site was scored by models that were trained, chosen and tuned on other sites."
    if verdict.comparison.limits.ungrouped:
        return (
            "On samples whose patients are not known and may have trained too, so the score may be "
            "far too high. No new site was tested."
        )
    return "On patients that took no part in training. No new site was tested."


def _forecast(results: Results, verdict: Verdict) -> str:
    if (forecast := verdict.forecast) is None:
        return "There is no forecast, which takes three sites that were held out whole."
    text = MEASURES[forecast.metric].unit.text
    so_far = f"{forecast.worst[0]} did worst, and {forecast.best[0]} best"
    return (
        f"Expect {text(forecast.low)} to {text(forecast.high)} at {forecast.level:.0%} of new "
        f"sites. So far {'all scored alike' if forecast.sites_tie else so_far}."
    )
