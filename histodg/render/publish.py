"""A report as a document, and its files: one HTML page, Markdown, LaTeX, CSV and figures."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from histodg._util.files import digest, slug, write_text
from histodg._util.outputs import is_own_output, require_writable, write_output
from histodg._util.progress import progress
from histodg.analysis.results import Results
from histodg.analysis.roster import FINE_TUNED
from histodg.render import figures
from histodg.render.chapter import Chapter
from histodg.render.context import protocol_lines, redactor, version_table
from histodg.render.document import (
    Block,
    Document,
    Drawing,
    Items,
    Paragraph,
    Section,
    present,
    reworded,
)
from histodg.render.entries import has_many_domains
from histodg.render.for_a_paper import PaperPart, for_a_paper
from histodg.render.formats import csv_table, markdown_document
from histodg.render.latex import latex_document, tabular
from histodg.render.mistakes import gallery, mistake_blocks
from histodg.render.pages import RowKeys, html_page
from histodg.render.profiles import confusion_csv, profile_pictures
from histodg.render.scores import scores_csv
from histodg.render.table import Table
from histodg.targets import MEASURES
from histodg.workspace import Workspace

TITLE = "Domain generalization report"
NOTICE = "For research, not for diagnosis."


@dataclass(frozen=True)
class Publication:
    """What a report's files show. They are handed on, so they name no patient and no folder."""

    results: Results
    chapters: list[Chapter]
    overview: list[Table]
    encoders: list[Section]
    warnings: Callable[[], list[str]]
    """They are asked for last, since drawing may find that more predictions are absent."""
    workspace: Workspace | None
    """Where the images of patches come from, and where the table of row keys stays."""
    _keys: RowKeys = field(default_factory=RowKeys)

    @cached_property
    def document(self) -> Document:
        results = self.results
        verdicts = [chapter.verdict_section(_verdict_figure(chapter)) for chapter in self.chapters]
        chapters = [self._chapter(chapter) for chapter in self.chapters]
        protocol = protocol_lines(results)
        versions = Section("Every setting and version", [version_table(results)], "folded")
        blocks = present(
            *verdicts,
            Section("Warnings", present(Items(self.warnings())), "warnings"),
            Paragraph(f"{protocol[-1]} {NOTICE}", "note"),
            *self.encoders,
            Section("Overview", self._overview()) if len(results.datasets) > 1 else None,
            *(part.section for part in self._paper_parts),
            *chapters,
            Section("Protocol and versions", present(Items(protocol), self._key_note(), versions)),
        )
        return Document(TITLE, [reworded(block, redactor(results)) for block in blocks])

    @cached_property
    def _paper_parts(self) -> list[PaperPart]:
        each = (
            for_a_paper(self.results, c.verdict, self.workspace, self._keys) for c in self.chapters
        )
        return [part for part in each if part]

    def _overview(self) -> list[Block]:
        blocks: list[Block] = []
        for table in self.overview:
            blocks.append(table)
            if table.name == "ranks":
                blocks.append(figures.rank_plot(table).drawing())
        return blocks

    def _chapter(self, chapter: Chapter) -> Section:
        pictures = _pictures(chapter)
        blocks: list[Block] = []
        for table in chapter.tables:
            blocks += [table, *(picture.drawing() for picture in pictures.get(table.name, ()))]
        return Section(chapter.title, present(*blocks, self._mistakes(chapter)))

    def _mistakes(self, chapter: Chapter) -> Section | None:
        best = next(iter(chapter.verdict.comparison.scores), None)
        if self.workspace is None or best is None:
            return None
        found = gallery(self.results, chapter.dataset, best, self.workspace)
        if not found.mistakes:
            return None
        title = f"The {found.samples} that {found.method} gets most wrong"
        blocks = mistake_blocks(found.mistakes, self._keys)
        return Section(title, [Paragraph(found.note, "note"), *blocks])

    def _key_note(self) -> Paragraph | None:
        if not (self.workspace and self._keys):
            return None
        return Paragraph(
            "Keys such as S1 and P1 stand for files and patients, which "
            f"{self._key_table().as_posix()} lists. That table stays in the workspace.",
            "note",
        )

    def _key_table(self) -> Path:
        """Returns the place in the workspace of the table that resolves the row keys.

        Its name follows from the runs and their scores, and from no patient's id. So a later
        report leaves this one's table alone.
        """
        runs = sorted(run.spec.key for run in self.results.records)
        scores = scores_csv(self.results, with_trials=True)
        shown = [runs, scores, self.results.settings.identity(), len(self._keys)]
        choices = [chapter.wording.lines for chapter in self.chapters]
        return Path(".histodg", "row-keys", f"report-{digest([shown, choices])[:8]}.csv")

    def page(self) -> str:
        """Writes the HTML page, and leaves the table of its row keys in the workspace."""
        self._drawn("svg")
        if self.workspace and self._keys:
            write_text(self.workspace.main / self._key_table(), self._keys.csv())
        return html_page(self.document)

    def _drawn(self, image_format: str) -> dict[str, bytes]:
        drawings, drawn = self.document.find(Drawing), {}
        with progress("Drawing figures", len(drawings)) as advance:
            for drawing in drawings:
                drawn[f"figures/{drawing.name}.{image_format}"] = drawing.render(image_format)
                advance(1)
        return drawn

    def save(self, folder: Path, image_format: str, force: bool) -> Path:
        """Writes every file, or none if any would replace the user's own."""
        page = folder / "report.html"
        require_writable([page], force=force)
        files = {folder / name: content for name, content in self._files(image_format).items()}
        require_writable(files, force=force)
        # These hold each patient's outcome, and the page may show patches too.
        private = {page, *(folder / f"tables/{p.predictions.name}.csv" for p in self._paper_parts)}
        for path, content in files.items():
            write_output(path, content, force=force, private=path in private)
        # An earlier report's tables and figures would pass for this one's.
        for path in [*folder.glob("tables/*"), *folder.glob("figures/*")]:
            if path not in files and is_own_output(path):
                path.unlink()
        return page

    def _files(self, image_format: str) -> dict[str, str | bytes]:
        files: dict[str, str | bytes] = {**self._drawn(image_format)}
        tables = {table.name: table for table in [*self.overview, *self.document.find(Table)]}
        for chapter in self.chapters:
            own = [
                *chapter.tables,
                *(p.pooled for p in self._paper_parts if p.dataset == chapter.dataset),
            ]
            tables |= {table.name: self._standing_alone(chapter, table) for table in own}
            if chapter.recall:
                name = f"tables/{slug(chapter.dataset)}-confusion.csv"
                files[name] = confusion_csv(self.results, chapter.verdict)
        for name, table in tables.items():
            files[f"tables/{name}.csv"] = csv_table(table)
            files[f"tables/{name}.tex"] = tabular(table)
        for part in self._paper_parts:
            files[f"tables/{part.predictions.name}.csv"] = csv_table(part.predictions)
            del files[f"tables/{part.predictions.name}.tex"]
        files["scores.csv"] = scores_csv(self.results, with_trials=True)
        files["report.html"] = self.page()
        files["report.tex"] = latex_document(self.document)
        files["report.md"] = markdown_document(self.document, image_format)
        return files

    def _standing_alone(self, chapter: Chapter, table: Table) -> Table:
        """Names a frozen backbone in the first heading, since a table's own file has no title."""
        if (mode := self.results.modes[chapter.dataset]) == FINE_TUNED:
            return table
        first, *others = table.header
        return replace(table, header=[f"{first} ({mode} backbone)", *others])


def _verdict_figure(chapter: Chapter) -> Drawing | None:
    if chapter.differences is None:
        return None
    name, unit = f"{slug(chapter.dataset)}-verdict", MEASURES[chapter.results.main_metric].unit
    return figures.verdict_plot(name, chapter.differences, unit).drawing()


def _pictures(chapter: Chapter) -> dict[str, list[figures.Picture]]:
    """Draws a chapter's figures, by the name of the table that they follow."""
    results, measure = chapter.results, MEASURES[chapter.results.main_metric]
    scores = "oracle-selected scores" if results.settings.selection == "oracle" else "scores"
    found = {}
    if not has_many_domains(results, chapter.dataset):  # The forest plot shows many.
        bars = figures.domain_bars(
            f"{slug(chapter.dataset)}-domains",
            f"{chapter.title}: {scores} on each held-out domain, in {measure.unit.name}",
            {MEASURES[shown]: table for shown, table in chapter.scores.items()},
            len(results.domains[chapter.dataset]),
            chapter.verdict.baseline,
        )
        found[chapter.scores[measure.name].name] = [bars]
    for table in filter(None, (chapter.differences, chapter.by_setting)):
        found[table.name] = [figures.difference_plot(table, measure.unit)]
    if chapter.recall:
        found[chapter.recall.name] = profile_pictures(results, chapter.verdict)
    if chapter.cost:
        found[chapter.cost.name] = [figures.cost_plot(chapter.cost, measure)]
    return found
