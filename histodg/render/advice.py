"""The verdict's last answer: what would settle an open question, and what to train or to try."""

from histodg._util.progress import counted
from histodg.analysis.cost import seconds_a_trial
from histodg.analysis.outlook import EVEN_ODDS, USUAL_TRIALS
from histodg.analysis.results import Results
from histodg.analysis.summaries import Scale
from histodg.analysis.verdict import NEAR_TIE, Verdict
from histodg.defaults import BLEND
from histodg.render.table import time_text

IMBALANCED = 1.3
"""The commonest class is this many times as common as it would be among equals."""
NOTABLE_AUROC = 0.6


def what_next(results: Results, verdict: Verdict, *, has_command: bool) -> str:
    if results.settings.selection == "oracle":
        return "These scores come from oracle selection, and are no basis for a choice."
    comparison, settle = verdict.guessing or verdict.comparison, _to_settle(results, verdict)
    if any(name.startswith(f"{verdict.dataset}/") for name in results.gathered.missing):
        settle = "Finish the sweep first, as its missing runs may change these answers."
    if verdict.choice:
        reason = _reason(verdict)
        action = f"{'Meanwhile, train' if settle else 'Train'} {verdict.choice}{reason}"
        if has_command:
            action += ", with:" if reason else " with:"
        else:
            action += "."
    elif comparison.chance is None:
        action = "No method is recommended while it is unknown whether any beats chance."
    elif results.uses_test_batches.issuperset(verdict.comparison.shortlist):
        action = (
            "No saved model holds ARM, MTL, ComBat or T3A, whose answers depend on the other "
            "samples. Run and judge the methods without them."
        )
    elif verdict.above_chance:
        which = "the blend is not" if results.blenders else "none that could be the best is"
        action = f"Train no model yet, as {which} shown to beat chance."
    else:
        action = f"Train no model yet. {_to_try(results, verdict)}"
    return f"{settle} {action}" if settle else action


def _reason(verdict: Verdict) -> str:
    """Says why the chosen method is not the one at the top of the table."""
    scores, choice = verdict.comparison.scores, str(verdict.choice)
    top = next(iter(scores))
    if choice == top:
        return ""
    if choice == BLEND:
        return ", as no other score allows for the choice among methods"
    if choice == verdict.baseline and scores[top] - scores[choice] < NEAR_TIE:
        return f", as no method leads it by {_near_tie(verdict.comparison.scale)}"
    collapses = verdict.comparison.collapses.get(top)
    if top in verdict.comparison.erratic or (collapses and collapses.count):
        return f", as the trials of {top} are unsteady"
    return ", which no method is shown to beat"


def _near_tie(scale: Scale) -> str:
    return f"{100 * NEAR_TIE:g} point" if scale.measure.higher_is_better else scale.amount(NEAR_TIE)


def _to_settle(results: Results, verdict: Verdict) -> str | None:
    """Says which larger study could settle the first open question, and with what odds."""
    comparison = verdict.guessing or verdict.comparison
    trials, outlook = comparison.limits.trials, comparison.outlook
    if trials < 2:
        more, how = USUAL_TRIALS - trials, _how_to_sweep(results, verdict, USUAL_TRIALS)
        return f"{counted(more, 'more trial')} would show how much training varies ({how})."
    if outlook is None or (study := outlook.study) is None:
        return None
    question = f"whether {outlook.method} beats {outlook.rival or 'chance'}"
    size = f"{study.trials} trials"
    if study.patient_factor > 1:
        size = f"{study.patient_factor} times the patients, with {size},"
    odds = f"about {round(study.probability, 1):.0%}" if study.probability >= 0.1 else "under 10%"
    if study.probability < EVEN_ODDS:
        return (
            f"The lead is probably too small to settle {question}: even {size} would do so with a "
            f"probability of {odds}."
        )
    if study.patient_factor > 1:
        return (
            f"More trials alone are unlikely to settle {question}. {size} would do so with a "
            f"probability of {odds}."
        )
    more, how = study.trials - trials, _how_to_sweep(results, verdict, study.trials)
    return (
        f"{counted(more, 'more trial')} would settle {question} with a probability of {odds} "
        f"({how})."
    )


def _how_to_sweep(results: Results, verdict: Verdict, trials: int) -> str:
    dataset, comparison = verdict.dataset, verdict.comparison
    how = f"sweep again with --trials {trials}"
    if results.screened_out(dataset):
        how += " --screen"
    each = seconds_a_trial(results, dataset, list(comparison.scores | comparison.apart))
    if seconds := each * (trials - comparison.limits.trials):
        how += f", about {time_text(seconds, rough=True)} for one worker"
    return how


def _to_try(results: Results, verdict: Verdict) -> str:
    """Suggests what to change when nothing beats chance."""
    dataset, best = verdict.dataset, next(iter(verdict.comparison.scores))
    spec, ideas = results.runs(dataset, best)[0].spec, []
    confusions = [
        rows
        for domain in verdict.comparison.domains
        for pick in results.picks(dataset, best, domain, results.main_metric).values()
        if (rows := results.confusion(pick))
    ]
    sizes = [sum(map(sum, of_class)) for of_class in zip(*confusions, strict=True)]
    if sizes and not spec.balances_classes and max(sizes) * len(sizes) > IMBALANCED * sum(sizes):
        ideas.append("-S train.balance_classes=true")
    if (kind := results.specs[dataset].data.kind) == "patches":
        ideas += [
            "a stronger train.backbone",
            "fine-tuning" if spec.protocol.frozen else "more train.steps",
        ]
    else:
        encoder = "another encoder's features" if kind == "bags" else "a stronger train.backbone"
        ideas += [encoder, "another train.pooling", "more slides"]
    line = f"Try {', '.join(ideas[:-1])} or {ideas[-1]}, and check the labels."
    auroc = (
        results.scores(dataset, best, None, "auroc").mean if "auroc" in results.measures else None
    )
    if results.main_metric != "auroc" and auroc and auroc >= NOTABLE_AUROC:
        line += f" The AUROC of {best} is {100 * auroc:.1f}: --metric auroc tests that signal."
    return line
