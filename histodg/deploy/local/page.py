"""An evaluation as tables, figures and one HTML page."""

import math
from dataclasses import replace

from histodg._util.progress import counted, plural
from histodg.analysis.case_scores import RATES, CaseScores, measures_of
from histodg.analysis.intervals import LEVEL
from histodg.analysis.summaries import Summary, column_name
from histodg.deploy.familiarity import Judgement
from histodg.deploy.local.evaluation import Findings, GroupResult
from histodg.render.charts import chart_drawing
from histodg.render.document import Block, Document, Drawing, Items, Paragraph, Section, present
from histodg.render.forest import Forest, ForestRow, forest_plot
from histodg.render.formats import printable
from histodg.render.mistakes import HINT, mistake_blocks
from histodg.render.pages import RowKeys, html_page
from histodg.render.table import NOTHING, Table, TableEntry, count, percent, score, words
from histodg.targets import MEASURES, PERCENT, Measure

MOST_COLUMNS = 4
"""With more domains than these, only all together get a column."""
MOST_SLIDES_LISTED = 40


def page(findings: Findings, keys: RowKeys) -> str:
    """Renders the page. It shows keys in place of patients and files, and adds them to `keys`."""
    summary: list[Block] = [Items(headlines(findings)), Paragraph(findings.card.notice, "note")]
    scores = present(
        *score_tables(findings), _forest(findings), _curves(findings), _confusion_table(findings)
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


def _shown(findings: Findings) -> dict[str, GroupResult]:
    """Picks the results that get a column: those of a few domains, and of all together."""
    shown = {column_name(domain): result for domain, result in findings.domains.items()}
    if len(shown) == 1:
        return shown
    return {**(shown if len(shown) <= MOST_COLUMNS else {}), Summary.POOLED.value: findings.pooled}


def headlines(findings: Findings) -> list[str]:
    main, lines = MEASURES[findings.card.metric], []
    for name, result in _shown(findings).items():
        is_undefined = math.isnan(result.measures[main.name].value)
        measure = MEASURES["accuracy"] if is_undefined and result.scores else main
        cases = counted(sum(result.counts), findings.noun)
        if result.patients is None:
            cases += "; patients unknown"
        elif findings.noun != "patient":
            least = "at least " if result.without_patient else ""
            cases += f" of {least}{counted(result.patients, 'patient')}"
        lines.append(
            f"{printable(name)}: {measure.title} {_estimate(result, measure).text}, on {cases}."
        )
    if len(findings.domains) > 1 and (found := findings.over_domains(main.name)):
        names, analysis = found
        entry = score(
            analysis.overall, main.unit, analysis.interval if findings.pooled.patients else None
        )
        lines.append(
            f"overall: {main.title} {entry.text}, over {counted(len(names), 'domain')} weighted by "
            "their precision."
        )
    return lines


def score_tables(findings: Findings) -> list[Table]:
    """Makes the table of the domains' scores, and that of the subgroups' if there are any."""
    tables = [_scores_table(findings)]
    if subgroups := {str(name): result for name, result in findings.subgroups.items()}:
        measures = [MEASURES[findings.card.metric], *(RATES if findings.pooled.scores else ())]
        rows = [
            [words(name), count(sum(result.counts)), *(_estimate(result, m) for m in measures)]
            for name, result in subgroups.items()
        ]
        header = ["subgroup", plural(findings.noun), *map(_name, measures)]
        tables.append(Table("subgroups", "Scores by subgroup, over all domains", header, rows))
    return tables


def _scores_table(findings: Findings) -> Table:
    shown, notes = _shown(findings), []
    results = shown.values()
    rows = [
        [words(_name(measure)), *(_estimate(result, measure) for result in results)]
        for measure in measures_of(findings.target)
    ]
    if any(result.scores and result.scores.calibration_floor is not None for result in results):
        rows.append([words("calibration error"), *(_calibration_error(r.scores) for r in results)])
        notes.append(
            "A calibration error below its floor may be luck: a perfect model shows it too."
        )
    if any(result.arrival.batch for result in results):
        rows.append([words("distance from training"), *(_far(r.arrival.batch) for r in results)])
    title = "Scores in %"
    if any(result.patients for result in results):
        title += f", with {LEVEL:.0%} intervals over patients"
    return Table("scores", title, ["measure", *shown], rows, notes)


def _name(measure: Measure) -> str:
    return measure.title if measure.unit is PERCENT else f"{measure.title} (not in %)"


def _estimate(result: GroupResult, measure: Measure) -> TableEntry:
    found = result.measures[measure.name]
    entry = score(found.value, measure.unit, found.interval)
    if entry.value is not None and result.patients and not found.interval:
        return replace(entry, text=f"{entry.text} (too few patients)")
    return entry


def _calibration_error(scores: CaseScores | None) -> TableEntry:
    """Shows the error only beside its floor, without which it cannot be read."""
    if scores is None or scores.calibration_floor is None:
        return TableEntry(NOTHING)
    error = scores.curves.calibration_error
    return TableEntry(f"{100 * error:.1f} (floor {100 * scores.calibration_floor:.1f})", error)


def _far(judgement: Judgement | None) -> TableEntry:
    if judgement is None:
        return TableEntry(NOTHING)
    text = f"{judgement.distance:z.1f} (limit {judgement.limit:z.1f})"
    return TableEntry(f"unlike: {text}" if judgement.unlike else text, judgement.distance)


def _confusion_table(findings: Findings) -> Table | None:
    if not (classes := findings.card.spec.data.classes):
        return None
    rows = [
        [words(domain), words(label), *map(count, counts)]
        for domain, result in _shown(findings).items()
        if result.scores
        for label, counts in zip(classes, result.scores.confusion, strict=True)
    ]
    header = ["domain", "labelled", *(f"called {name}" for name in classes)]
    return Table("confusion", f"What each {findings.noun} is called", header, rows)


def _slide_table(findings: Findings, keys: RowKeys) -> Table:
    of_patches, rows = findings.card.bags is None, []
    worst = findings.worst_slides
    if len(worst) > MOST_SLIDES_LISTED:
        worst = worst.nsmallest(MOST_SLIDES_LISTED, "right")
    for row in worst.itertuples():
        if of_patches and row.slide == row.group:
            key = keys.patient(row.group)
        else:
            key = keys.sample(row.slide, row.domain, row.group)
        entries = [words(row.domain), words(key)]
        if of_patches:
            entries += [count(row.samples), count(row.wrong)]
        judgement = findings.domains[row.domain].arrival.slides.get(row.slide)
        mistake = words(f"{row.label}, called {row.prediction}")
        rows.append([*entries, mistake, percent(row.right), _far(judgement)])
    if of_patches:
        middle = ["slide or patient", "patches", "wrong", "usual mistake"]
    else:
        middle = ["slide", "mistake"]
    header = ["domain", *middle, "% given to the right class", "distance from training"]
    return Table("slides", "The worst slides", header, rows)


def _curves(findings: Findings) -> Drawing | None:
    target, rows, pooled = findings.target, findings.scored, findings.pooled
    charts = target.charts(target.truth(rows), target.predictions(rows))
    title = "All cases together" if len(findings.domains) > 1 else "These cases"
    return chart_drawing("curves", title, [charts], bounded=pooled.patients == sum(pooled.counts))


def _forest(findings: Findings) -> Drawing | None:
    metric, pooled = findings.card.metric, findings.pooled
    if len(findings.domains) < 2 or (found := findings.over_domains(metric)) is None:
        return None
    names, analysis = found
    weights = dict(zip(names, analysis.weights.tolist(), strict=True))

    def row(name: str, result: GroupResult) -> ForestRow:
        own, size = result.measures[metric], sum(result.counts)
        if name not in weights and result is not pooled:
            return ForestRow(name, None, size=size)
        return ForestRow(name, own.value, own.interval, size, weights.get(name))

    overall = ForestRow("overall", analysis.overall, analysis.interval if pooled.patients else None)
    sites = [row(domain, result) for domain, result in findings.domains.items()]
    measure = analysis.measure
    forest = Forest(
        measure,
        plural(findings.noun),
        sites,
        [overall, row("pooled", pooled)],
        None,
        measure.chance_level,
    )
    return forest_plot("forest", "Each domain", forest).drawing()
