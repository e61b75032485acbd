"""A report's files: one HTML page, Markdown, LaTeX, CSV and figures."""

from collections.abc import Callable
from dataclasses import dataclass, replace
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
from histodg.render.formats import (
    csv_table,
    markdown_list,
    markdown_table,
    markdown_text,
    printable,
)
from histodg.render.latex import latex_document, latex_section, tabular
from histodg.render.mistakes import Gallery, gallery
from histodg.render.pages import RowKeys, page_template
from histodg.render.profiles import confusion_csv, profile_pictures
from histodg.render.scores import scores_csv
from histodg.render.table import Table
from histodg.render.verdict import Wording
from histodg.targets import MEASURES
from histodg.workspace import Workspace

TITLE = "Domain generalization report"


@dataclass(frozen=True)
class Contents:
    """What a report's files show. They are handed on, so they name no patient and no folder."""

    results: Results
    chapters: list[Chapter]
    overview: list[Table]
    encoders: list[tuple[str, list[str]]]
    """Each answer's title and sentences."""
    warnings: Callable[[], list[str]]
    """They are asked for last, since drawing may find that more predictions are absent."""
    workspace: Workspace | None
    """Where the images of patches come from."""

    @cached_property
    def _pictures(self) -> dict[str, list[figures.Picture]]:
        """The figures, by the name of the table or the verdict that they follow."""
        results, metric = self.results, self.results.main_metric
        found = {t.name: [figures.rank_plot(t)] for t in self.overview if t.name == "ranks"}
        scores = "oracle-selected scores" if results.settings.selection == "oracle" else "scores"
        for chapter in self.chapters:
            name, verdict = slug(chapter.dataset), chapter.verdict
            bars = figures.domain_bars(
                f"{name}-domains",
                f"{chapter.title}: {scores} on each held-out domain, in %",
                {MEASURES[shown].title: table for shown, table in chapter.scores.items()},
                verdict.baseline,
            )
            found[chapter.scores[metric].name] = [bars]
            if table := chapter.differences:
                found[_opening(chapter)] = [figures.verdict_plot(f"{name}-verdict", table)]
            for table in filter(None, (chapter.differences, chapter.by_setting)):
                found[table.name] = [figures.difference_plot(table)]
            if table := chapter.recall:
                found[table.name] = profile_pictures(results, verdict)
            if table := chapter.cost:
                found[table.name] = [figures.cost_plot(table, MEASURES[metric].title)]
        return found

    def _drawn(self, image_format: str) -> dict[str, bytes]:
        pictures = [picture for group in self._pictures.values() for picture in group]
        drawn = {}
        with progress("Drawing figures", len(pictures)) as advance:
            for picture in pictures:
                drawn[picture.name] = picture.render(image_format)
                advance(1)
        return drawn

    @cached_property
    def _svgs(self) -> dict[str, bytes]:
        return self._drawn("svg")

    def _public(self, lines: list[str]) -> list[str]:
        return list(map(redactor(self.results), lines))

    def _wording(self, chapter: Chapter) -> Wording:
        wording, public = chapter.wording, redactor(self.results)
        return replace(
            wording,
            preface=self._public(wording.preface),
            answers=self._public(wording.answers),
            command=wording.command and public(wording.command),
            caveats=self._public(wording.caveats),
        )

    @property
    def _encoders(self) -> list[tuple[str, list[str]]]:
        return [(title, self._public(lines)) for title, lines in self.encoders]

    @cached_property
    def _galleries(self) -> dict[str, Gallery]:
        return {
            chapter.dataset: gallery(self.results, chapter.dataset, best, self.workspace)
            for chapter in self.chapters
            if self.workspace and (best := next(iter(chapter.verdict.comparison.scores), ""))
        }

    @property
    def _key_table(self) -> Path:
        """The place in the workspace of the table that resolves the page's row keys.

        Its name follows from the page's scores, so a later report leaves this one's table alone.
        """
        shown = [
            [dataset, found.method, [(m.domain, m.label, m.confidence) for m in found.mistakes]]
            for dataset, found in self._galleries.items()
        ]
        return Path(".histodg", "row-keys", f"report-{digest(shown)[:8]}.csv")

    def page(self) -> str:
        """Render the HTML page, and leave the table of its row keys in the workspace."""
        row_keys, galleries = RowKeys(), self._galleries
        page = page_template("render/page.html.jinja").render(
            title=TITLE,
            report=self,
            wording_of=self._wording,
            encoders=self._encoders,
            protocol=self._public(protocol_lines(self.results)),
            versions=version_table(self.results),
            pictures=self._pictures,
            svgs=self._svgs,
            opening=_opening,
            galleries=galleries,
            row_keys=row_keys,
            key_table=self._key_table.as_posix(),
            warnings=self._public(self.warnings()),
        )
        if self.workspace and row_keys:
            write_text(self.workspace.main / self._key_table, row_keys.csv())
        return page

    def save(self, folder: Path, image_format: str, force: bool) -> Path:
        """Write every file, or none if any would replace the user's own."""
        page = folder / "report.html"
        require_writable([page], force=force)
        files = {folder / name: content for name, content in self._files(image_format).items()}
        require_writable(files, force=force)
        for path, content in files.items():
            write_output(path, content, force=force, private=False)
        # An earlier report's tables and figures would pass for this one's.
        for path in [*folder.glob("tables/*"), *folder.glob("figures/*")]:
            if path not in files and is_own_output(path):
                path.unlink()
        return page

    def _files(self, image_format: str) -> dict[str, str | bytes]:
        drawn = self._svgs if image_format == "svg" else self._drawn(image_format)
        files: dict[str, str | bytes] = {
            f"figures/{name}.{image_format}": content for name, content in drawn.items()
        }
        tables = [*self.overview, version_table(self.results)]
        for chapter in self.chapters:
            tables += [self._standing_alone(chapter, table) for table in chapter.tables]
            if chapter.recall:
                name = f"tables/{slug(chapter.dataset)}-confusion.csv"
                files[name] = confusion_csv(self.results, chapter.verdict)
        for table in tables:
            files[f"tables/{table.name}.csv"] = csv_table(table)
            files[f"tables/{table.name}.tex"] = tabular(table)
        files["scores.csv"] = scores_csv(self.results, with_trials=True)
        files["report.html"] = self.page()
        files["report.tex"] = latex_document(
            [latex_section(f"Verdict on {c.title}", self._wording(c).lines) for c in self.chapters]
            + [latex_section(*answer) for answer in self._encoders]
            + [latex_section(*part) for part in self._after_the_verdicts()]
        )
        files["report.md"] = self._markdown(image_format)
        return files

    def _after_the_verdicts(self) -> list[tuple[str, list[str], list[Table]]]:
        """List each later part's title, sentences and tables."""
        warnings, protocol = map(self._public, (self.warnings(), protocol_lines(self.results)))
        return [
            *([("Warnings", warnings, [])] if warnings else []),
            ("Overview", [], self.overview),
            *((chapter.title, [], chapter.tables) for chapter in self.chapters),
            ("Protocol and versions", protocol, [version_table(self.results)]),
        ]

    def _markdown(self, image_format: str) -> str:
        def images(after: str) -> list[str]:
            return [
                f"![{markdown_text(picture.title)}](figures/{picture.name}.{image_format})\n"
                for picture in self._pictures.get(after, ())
            ]

        blocks = [f"# {TITLE}\n"]
        for chapter in self.chapters:
            wording = self._wording(chapter)
            blocks += [
                f"## Verdict on {markdown_text(chapter.title)}\n",
                markdown_list(wording.preface),
                "".join(f"{n}. {markdown_text(a)}\n" for n, a in enumerate(wording.answers, 1)),
                f"~~~sh\n{printable(wording.command)}\n~~~\n" if wording.command else "",
                markdown_list(wording.caveats),
                *images(_opening(chapter)),
            ]
        for title, lines in self._encoders:
            blocks += [f"## {markdown_text(title)}\n", markdown_list(lines)]
        for title, lines, tables in self._after_the_verdicts():
            blocks += [f"## {markdown_text(title)}\n", markdown_list(lines)]
            for table in tables:
                blocks += [markdown_table(table), *images(table.name)]
        return "\n".join(filter(None, blocks))

    def _standing_alone(self, chapter: Chapter, table: Table) -> Table:
        """A table in its own file has no title, so its first heading tells of a frozen backbone."""
        if (mode := self.results.modes[chapter.dataset]) == FINE_TUNED:
            return table
        first, *others = table.header
        return replace(table, header=[f"{first} ({mode} backbone)", *others])


def _opening(chapter: Chapter) -> str:
    return f"verdict on {chapter.dataset}"
