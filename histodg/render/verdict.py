"""The verdict in sentences: a line for each of six questions, and then what limits the answers."""

from dataclasses import dataclass

from histodg._util.progress import counted, plural
from histodg._util.wording import listing
from histodg.analysis.comparison import Comparison
from histodg.analysis.cost import TrainingCost, costs
from histodg.analysis.forecast import FEWEST_SITES
from histodg.analysis.gap import Gap
from histodg.analysis.results import Results
from histodg.analysis.verdict import Verdict
from histodg.defaults import TINY
from histodg.render.advice import what_next
from histodg.render.caveats import MOST_NAMED, caveats
from histodg.render.entries import measure_title
from histodg.render.phrases import briefly, interval_of, points_from
from histodg.render.table import time_text
from histodg.targets import MEASURES

NO_NEW_SITE = (
    "No new site was tested. The folds share their sites, so these scores are for new patients of "
    "the sites that trained, and the domain gap is unknown."
)
CAUSES = {
    "threshold": (
        "AUROC holds while accuracy falls by {accuracy} points, so the threshold has shifted. "
        "`histodg calibrate` sets it again from a few labelled cases."
    ),
    "signal": (
        "AUROC falls by {auroc} points, so signal is lost and no calibration restores it. "
        "Try {encoding} or more varied training data."
    ),
    "both": (
        "AUROC falls by {auroc} points and accuracy by {accuracy}. Signal is lost and the "
        "threshold has shifted, so calibration recovers only a part."
    ),
}


@dataclass(frozen=True)
class Wording:
    """The sentences of a verdict, in the order in which they are shown."""

    preface: list[str]
    """What a reader must know before any answer."""
    answers: list[str]
    command: str | None
    """The command that the last answer says to run."""
    caveats: list[str]

    @property
    def lines(self) -> list[str]:
        lines = list(self.preface)
        lines += [f"{number}. {answer}" for number, answer in enumerate(self.answers, 1)]
        if self.command:
            lines.append(f"   {self.command}")
        return lines + self.caveats


def word(results: Results, verdict: Verdict, command: str | None) -> Wording:
    """Puts a verdict into sentences. `command` trains the method that it has chosen."""
    comparison, preface = verdict.comparison, _untrained(results, verdict)
    if comparison.limits.withheld:
        return Wording([*preface, _withheld(results, verdict)], [], None, [])
    notes = caveats(results, verdict)
    if not comparison.scores:
        return Wording([*preface, _nothing_judged(results, comparison)], [], None, notes)
    sample, kind = results.sample(verdict.dataset), results.specs[verdict.dataset].data.kind
    by = f" by {sample}" if results.by_group else ""
    tests_new_sites = results.specs[verdict.dataset].tests_new_sites
    gap = gap_sentence(comparison.gap, provisional=comparison.limits.provisional, by=by, kind=kind)
    answers = [
        _chance(results, verdict),
        gap if tests_new_sites else NO_NEW_SITE,
        _against_baseline(verdict, tests_new_sites) + _by_setting(results, verdict),
        _shortlist(results, verdict),
        _forecast(results, verdict),
        what_next(results, verdict, has_command=command is not None),
    ]
    return Wording(preface, answers, command, notes)


def _untrained(results: Results, verdict: Verdict) -> list[str]:
    if not verdict.untrained:
        return []
    which = "These runs"
    if len(verdict.untrained) < len(results.methods(verdict.dataset)):
        which = f"The runs of {listing(verdict.untrained, MOST_NAMED)}"
    return [
        f"The backbone is untrained. {which} use `{TINY}`, a small network that "
        "starts from random weights, so they do not show how a pretrained one would do. For a real "
        "study, set train.backbone to a pretrained network."
    ]


def _withheld(results: Results, verdict: Verdict) -> str:
    """Says which evidence is missing, and how to get it."""
    limits, opening = verdict.comparison.limits, "No interval, winner or advice is given, because"
    if limits.mixed:
        return (
            f"{opening} these runs were mixed on request, and differ in their data, settings or "
            "code. Leave out --mix, or name the difference with --compare."
        )
    if not limits.without_predictions:
        return (
            f"{opening} {listing(limits.unpaired, MOST_NAMED)} and {verdict.baseline} were scored "
            f"on different {plural(results.sample(verdict.dataset))}. Sweep them on the same data "
            "and split."
        )
    line = (
        f"{opening} predictions of {listing(limits.without_predictions, MOST_NAMED)} are missing "
        "or damaged on this machine. Fetch them with `dvc pull`, or for experiments with "
        "`dvc exp pull origin -A`, and report again."
    )
    if results.by_group:
        line += " Until then, only --by sample has scores."
    elif results.main_metric not in results.recorded:
        line += " Until then, only --metric f1 and accuracy have scores."
    return line


def _nothing_judged(results: Results, comparison: Comparison) -> str:
    name = MEASURES[results.main_metric].title
    if comparison.domains and results.diverged and not results.gathered.missing:
        return "No method has a score in every trial, as runs diverged. Try a lower hparams.lr."
    if comparison.domains:
        return "No method has a score from every planned run. `histodg status` shows what is left."
    if "accuracy" not in results.measures:
        return f"No held-out domain has enough patients or events for {name}. Set domains.folds."
    return f"Every held-out domain lacks a class that {name} needs. Choose --metric accuracy."


def _forecast(results: Results, verdict: Verdict) -> str:
    if verdict.forecast:
        return verdict.forecast.sentences(str(verdict.featured))
    if not results.specs[verdict.dataset].tests_new_sites:
        reason = "no whole site was held out"
    elif results.settings.selection == "oracle":
        reason = "oracle selection has seen the sites that it is scored on"
    elif results.imported:
        reason = "these runs have no predictions"
    else:
        reason = f"fewer than {FEWEST_SITES} scored sites cannot show how much sites differ"
    return f"There is no forecast for a new site, as {reason}."


def _chance(results: Results, verdict: Verdict) -> str:
    comparison, name = verdict.comparison, measure_title(results, verdict.dataset)
    if verdict.guessing:
        comparison = verdict.guessing
        name = "balanced accuracy (in macro F1, even a random guess beats a constant answer)"
    scores, above, scale = comparison.scores, verdict.above_chance, comparison.scale
    best = (above or list(scores))[0]
    reached = best
    if len(scores) > 1 and len(above) != 1:
        reached = f"The best of these, {best}," if above else f"The best, {best},"
    reached += f" reaches {scale.text(scores[best])}"
    if comparison.chance is None:
        return f"Chance is unknown, as these runs have no class counts. {reached} in {name}."
    lead = comparison.over_chance[best].estimate
    reached += f" and a constant answer {scale.text(comparison.chance)}. That is "
    reached += f"{points_from(lead, scale, 'chance')}."
    if not above:
        opening = "Nothing is shown to beat" if lead.mean > 0 else "Nothing beats"
        return f"{opening} chance in {name}. {reached}"
    judged = "judged " if comparison.unjudged or comparison.apart else ""
    who, several = f"Of {len(scores)} {judged}methods, {len(above)}", len(above) > 1
    if len(above) == len(scores):
        who, several = f"Every {judged}method" if several else best, False
    elif not several:
        who = f"Of {len(scores)} {judged}methods, only {best}"
    if comparison.limits.provisional:
        verb = "seem" if several else "seems"
    else:
        verb = "are shown" if several else "is shown"
    return f"{who} {verb} to beat chance in {name}. {reached}"


def gap_sentence(gap: Gap | None, *, provisional: bool, by: str = "", kind: str = "patches") -> str:
    if gap is None:
        return "The domain gap cannot be measured, as these runs have no validation scores."
    scale, pooled = gap.scale, ", pooled within each fold," if gap.pooled else ""
    scores = (
        f"{gap.method}'s {scale.measure.title}{by}{pooled} is {scale.text(gap.validation)} on the "
        f"training domains and {scale.text(gap.held_out)} on held-out ones"
    )
    size, interval = scale.amount(gap.drop.mean), interval_of(gap.drop, scale)
    if gap.biased:
        return (
            f"The domain gap cannot be measured: {scores}, but the first score chose the "
            "checkpoint, and so is too high. With one training domain, correcting that needs new "
            "trials, with at least two validation patients of each class."
        )
    if gap.drop.on_these_domains is None:
        return f"The domain gap cannot be told from the noise of one trial: {scores}."
    cause = ""
    if gap.cause and gap.accuracy_drop and gap.auroc_drop:
        accuracy, auroc = (f"{100 * d.mean:.1f}" for d in (gap.accuracy_drop, gap.auroc_drop))
        encoding = "another encoder" if kind == "bags" else "stain treatments, a stronger backbone"
        cause = " " + CAUSES[gap.cause].format(accuracy=accuracy, auroc=auroc, encoding=encoding)
    if gap.drop.sign > 0:
        verb = "seems to be" if provisional else "is"
        return f"There {verb} a domain gap of {size} ({interval}): {scores}.{cause}"
    measure, cause = (" in this measure", f" But{cause}") if cause else ("", "")
    return (
        f"There is no measurable domain gap{measure}: {scores}, a drop of {size} "
        f"({interval}).{cause}"
    )


def _against_baseline(verdict: Verdict, tests_new_sites: bool) -> str:
    comparison, baseline = verdict.comparison, verdict.baseline
    if baseline not in comparison.scores:
        return f"{baseline} has no complete runs to compare with. Run it, or set --baseline."
    judged = {m: d for m, d in comparison.differences.items() if m in comparison.scores}
    if comparison.entrants == 1:
        return f"Only {baseline} was run. Sweep other methods to compare them with it."
    if not judged and comparison.apart and not comparison.unjudged:
        return f"Only {baseline} was run without unlabelled data from the new site."
    if not judged:
        return f"No other method has all its runs, so none is compared with {baseline}."
    provisional, scale = comparison.limits.provisional, comparison.scale
    first = (verdict.winners or list(judged))[0]
    who = f"The best other, {first}," if len(judged) > 1 else first
    if comparison.limits.trials < 2:
        lead = points_from(judged[first].estimate, scale, "it")
        return f"One trial cannot show that a method beats {baseline}. {who} scores {lead}."
    if verdict.winners:
        verb = "seems to score" if provisional else "scores"
        line = f"{first} {verb} {points_from(judged[first].estimate, scale, baseline)}. "
        line += _scope(comparison) + _collapse_risk(verdict, first)
        if others := [briefly(m, judged[m].estimate, scale) for m in verdict.winners[1:]]:
            line += f" Also ahead: {listing(others, 2)}."
        if tests_new_sites:
            line += _on_new_domains(verdict)
    else:
        lead = points_from(judged[first].estimate, scale, "it")
        line = f"No method is shown to beat {baseline}. {who} scores {lead}. {_scope(comparison)}"
    if worse := [method for method, difference in judged.items() if difference.sign < 0]:
        line += f" {'Seemingly worse' if provisional else 'Worse'} than {baseline}: "
        line += f"{listing(worse, MOST_NAMED)}."
    return line


def _scope(comparison: Comparison) -> str:
    """Says what an interval against the baseline is for."""
    if comparison.limits.trials_only:
        line = "The interval is for other trials on these very samples"
    else:
        line = "The interval is for new patients at these sites, with these training patients"
    if comparison.entrants > 2:
        line += f", and is corrected for {comparison.entrants - 1} comparisons"
    return f"{line}."


def _collapse_risk(verdict: Verdict, winner: str) -> str:
    """Says how often the winner's training could fail, and whether that would undo its lead."""
    comparison = verdict.comparison
    if winner not in comparison.collapses or winner not in verdict.above_chance:
        return ""
    found = comparison.collapses[winner]
    allowed = f"which allows a rate of up to {found.highest_rate:.0%}"
    if found.count:
        return (
            f" It includes {counted(found.count, 'collapse')} in {found.trials} trials, {allowed}."
        )
    line = (
        f" It holds for trainings that do not collapse: none of {found.trials} trials did, "
        f"{allowed}"
    )
    # A collapsed training is taken to score as chance does.
    lead = comparison.differences[winner].estimate.mean
    break_even = lead / comparison.over_chance[winner].estimate.mean
    if break_even < found.highest_rate:
        line += f", and {break_even:.0%} would undo the lead"
    return f"{line}."


def _on_new_domains(verdict: Verdict) -> str:
    comparison = verdict.comparison
    if len(comparison.domains) == 1:
        return " One held-out domain cannot show whether a gain carries to another."
    intervals = {m: comparison.differences[m].estimate.over_domains for m in verdict.winners}
    if steady := [method for method, ends in intervals.items() if ends and ends[0] > 0]:
        return (
            f" The gain is steady over domains, and may carry to a new one: {listing(steady, 3)}."
        )
    return " No gain is steady enough to count on at a new domain."


def _by_setting(results: Results, verdict: Verdict) -> str:
    if (found := verdict.by_setting) is None or found.limits.trials < 2 or found.limits.withheld:
        return ""
    judged = {m: d for m, d in found.differences.items() if d.complete and not d.screened_out}
    if not judged:
        return ""
    parts = [
        f"{word} {listing(named, 3)}"
        for word, sign in (("helps", 1), ("harms", -1))
        if (
            named := [
                briefly(m, d.estimate, found.scale) for m, d in judged.items() if d.sign == sign
            ]
        )
    ]
    effect = ", and ".join(parts) or "makes no measurable difference"
    changes = []
    if results.compared:
        changes.append(f"changing {' and '.join(results.compared)}")
    if results.ensembles and not results.blenders:
        changes.append("an ensemble")
    return f" Within each method, {' or '.join(changes)} {effect}."


def _shortlist(results: Results, verdict: Verdict) -> str:
    comparison, shortlist = verdict.comparison, verdict.comparison.shortlist
    among = " of the methods judged" if comparison.unjudged or comparison.apart else ""
    line = f"Could be the best{among}: {listing(shortlist, 6)}."
    if len(comparison.scores) == 1:
        line = f"{shortlist[0]} is the only method judged."
    elif len(shortlist) == 1:
        line = f"Only {shortlist[0]} could be the best{among}."
    method = verdict.choice or shortlist[0]
    if cost := costs(results, verdict.dataset).get(method):
        line += f" {method} takes {_time(cost, results.sample(verdict.dataset))}."
    return line


def _time(cost: TrainingCost, sample: str) -> str:
    text = time_text(cost.training) + (" a run" if cost.runs == 1 else f" for {cost.runs} runs")
    if cost.embedding is None:
        text += " after embedding, which was not timed"
    elif cost.embedding:
        text += f" after {time_text(cost.embedding)} to embed the {plural(sample)} once"
    if cost.normalizes:
        text += ", not counting stain normalization"
    return text
