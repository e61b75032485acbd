"""An evaluation as tables, figures and one HTML page."""

import math

import numpy as np

from histodg._util.progress import counted
from histodg.analysis.intervals import LEVEL
from histodg.analysis.jackknife import known_mean, ratio
from histodg.analysis.tallies import ROC_GRID
from histodg.deploy.familiarity import Judgement
from histodg.deploy.local.evaluation import DomainResult, Findings
from histodg.deploy.local.scores import TITLES, CaseScores
from histodg.render.document import Block, Document, Items, Paragraph, Section, present
from histodg.render.figures import BLUE, GREY, ORANGE, Picture, panels, style
from histodg.render.formats import printable
from histodg.render.mistakes import HINT, mistake_blocks
from histodg.render.pages import RowKeys, html_page
from histodg.render.profiles import LEAST_SHARE
from histodg.render.table import NOTHING, UNDEFINED, Table, TableEntry, percent, words


def page(findings: Findings, keys: RowKeys) -> str:
    """Renders the page. It shows keys in place of patients and files, and adds them to `keys`."""
    summary = [Items(headlines(findings)), Paragraph(findings.card.notice, "note")]
    scores = present(
        scores_table(findings), _curves(findings).drawing(), _confusion_table(findings)
    )
    facts = [f"{heading}: {fact}" for heading, fact in findings.card.facts()]
    blocks = present(
        Section("On these cases", summary, "verdict"),
        Section("Warnings", present(Items(findings.warnings)), "warnings"),
        Section("Scores", scores),
        Section("Mistakes", _mistakes(findings, keys)),
        Section("The model", [Items(facts)]),
    )
    return html_page(Document(f"Evaluation of {findings.card.title}", blocks))


def _mistakes(findings: Findings, keys: RowKeys) -> list[Block]:
    blocks: list[Block] = []
    if len(findings.worst_slides):
        blocks.append(_slide_table(findings, keys))
    if findings.worst_patches:
        note = Paragraph(f"Before any stain treatment. {HINT}", "note")
        patches = mistake_blocks(findings.worst_patches, keys)
        blocks.append(Section("The worst patches", [note, *patches]))
    if keys:
        note = Paragraph(
            "Keys such as S1 and P1 stand for samples and patients, which keys.csv lists.",
            "note",
        )
        blocks.append(note)
    return blocks


def headlines(findings: Findings) -> list[str]:
    metric, lines = findings.card.metric, []
    for domain, result in findings.domains.items():
        shown = "accuracy" if math.isnan(result.scores.measures[metric].value) else metric
        samples = counted(int(result.scores.confusion.sum()), findings.noun)
        if result.patients is None:
            cases = f"{samples}; patients unknown"
        elif result.without_patient:
            cases = f"{samples} of at least {counted(result.patients, 'patient')}"
        else:
            cases = f"{samples} of {counted(result.patients, 'patient')}"
        lines.append(
            f"{printable(domain)}: {TITLES[shown]} {_estimate(result, shown).text}, on {cases}."
        )
    return lines


def scores_table(findings: Findings) -> Table:
    """Gives each domain a column, as there is usually one."""
    results = findings.domains.values()
    rows = [
        [words(title), *(_estimate(result, name) for result in results)]
        for name, title in TITLES.items()
    ]
    notes = []
    if any(result.scores.calibration_floor is not None for result in results):
        rows.append([words("calibration error"), *(_calibration_error(r.scores) for r in results)])
        notes.append(
            "A calibration error below its floor may be luck: a perfect model shows it too."
        )
    if findings.card.limit:
        rows.append([words("distance from training"), *(_far(r.arrival.batch) for r in results)])
    title = "Scores in %"
    if any(result.patients for result in results):
        title += f", with {LEVEL:.0%} intervals over patients"
    return Table("scores", title, ["measure", *findings.domains], rows, notes)


def _estimate(result: DomainResult, name: str) -> TableEntry:
    measure = result.scores.measures[name]
    if math.isnan(measure.value):
        return TableEntry(UNDEFINED)
    text, ends = f"{100 * measure.value:.1f}", measure.interval
    if ends:
        text += f" ({100 * ends[0]:.1f} to {100 * ends[1]:.1f})"
    elif result.patients:
        text += " (too few patients)"
    return TableEntry(text, measure.value, interval=ends)


def _calibration_error(scores: CaseScores) -> TableEntry:
    """Shows the error only beside its floor, without which it cannot be read."""
    if scores.calibration_floor is None:
        return TableEntry(NOTHING)
    error = scores.curves.calibration_error
    return TableEntry(f"{100 * error:.1f} (floor {100 * scores.calibration_floor:.1f})", error)


def _far(judgement: Judgement | None) -> TableEntry:
    if judgement is None:
        return TableEntry(NOTHING)
    text = f"{judgement.distance:z.1f} (limit {judgement.limit:z.1f})"
    return TableEntry(f"unlike: {text}" if judgement.unlike else text, judgement.distance)


def _count(number: int) -> TableEntry:
    return TableEntry(f"{number:,}", float(number))


def _confusion_table(findings: Findings) -> Table:
    classes = findings.card.spec.data.classes
    rows = [
        [words(domain), words(label), *map(_count, counts)]
        for domain, result in findings.domains.items()
        for label, counts in zip(classes, result.scores.confusion, strict=True)
    ]
    header = ["domain", "labelled", *(f"called {name}" for name in classes)]
    return Table("confusion", f"What each {findings.noun} is called", header, rows)


def _slide_table(findings: Findings, keys: RowKeys) -> Table:
    of_patches, rows = findings.card.bags is None, []
    for row in findings.worst_slides.itertuples():
        if of_patches and row.slide == row.group:
            key = keys.patient(row.group)
        else:
            key = keys.sample(row.slide, row.domain, row.group)
        entries = [words(row.domain), words(key)]
        if of_patches:
            entries += [_count(row.samples), _count(row.wrong)]
        judgement = findings.domains[row.domain].arrival.slides.get(row.slide)
        mistake = words(f"{row.label}, called {row.prediction}")
        rows.append([*entries, mistake, percent(row.right), _far(judgement)])
    if of_patches:
        middle = ["slide or patient", "patches", "wrong", "usual mistake"]
    else:
        middle = ["slide", "mistake"]
    header = ["domain", *middle, "% given to the right class", "distance from training"]
    return Table("slides", "The worst slides", header, rows)


@style()
def _curves(findings: Findings) -> Picture:
    title, positive = "Calibration and ROC", findings.card.spec.data.positive_label
    figure, grid = panels(title, 2 * len(findings.domains), (3, 3.1), 4)
    pairs = zip(findings.domains.items(), grid[::2], grid[1::2], strict=True)
    for (domain, result), calibration, roc in pairs:
        curves, measures = result.scores.curves, result.scores.measures
        counts, confidence, hits = curves.calibration
        kept = (shares := counts / counts.sum()) >= LEAST_SHARE
        places = ratio(confidence, counts)[kept], ratio(hits, counts)[kept]
        calibration.plot(*places, c=BLUE, linewidth=1)
        calibration.scatter(*places, 8 + 150 * shares[kept], BLUE, clip_on=False)
        calibration.set(
            xlabel="confidence; a larger dot holds more", ylabel="share of right answers"
        )
        shown = slice(None) if positive is None else [positive]
        roc.plot(ROC_GRID, known_mean(curves.roc[shown], 0), c=BLUE, clip_on=False)
        point = 1 - measures["specificity"].value, measures["sensitivity"].value
        if np.isnan(point).any():
            roc.text(0.5, 0.6, "undefined with one class", ha="center", color=GREY)
        else:
            roc.plot(*point, "o", c=ORANGE, clip_on=False, label="the model's answers")
            roc.legend(loc="lower right")
        roc.set(xlabel="false-positive rate", ylabel="sensitivity")
        for axes in (calibration, roc):
            axes.plot([0, 1], [0, 1], c=GREY, linewidth=0.8, linestyle="--")
            axes.set(title=printable(domain), xlim=(0, 1), ylim=(0, 1))
    return Picture("curves", title, figure)
