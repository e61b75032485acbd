"""A report: what it holds and in which order, in a terminal, a notebook or a folder."""

import html
import io
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from histodg.analysis.compared import method_label, usual_rows
from histodg.analysis.encoders import compare_encoders, near_misses
from histodg.analysis.filters import as_recorded
from histodg.analysis.results import Results
from histodg.analysis.verdict import judge
from histodg.dataset import SMALL_SUFFIX
from histodg.render.chapter import Chapter
from histodg.render.context import protocol_lines, warnings
from histodg.render.details import encoder_lines, encoder_table, encoder_title
from histodg.render.document import Block, Items, Paragraph, Section
from histodg.render.formats import plain_text, records
from histodg.render.paper import rank_table
from histodg.render.scores import dataset_table, scores_csv
from histodg.render.table import Table
from histodg.render.verdict import word
from histodg.workspace import Workspace

if TYPE_CHECKING:
    import pandas as pd

    from histodg.render.publish import Publication

FitCommand = Callable[[Results, str, str], tuple[str, list[str]]]
"""Gives the command that trains a dataset's row, and warnings about that command."""


class Report:
    """`print` it for the tables and the verdict, show it in a notebook, or `save` it."""

    def __init__(
        self,
        results: Results,
        baseline: str | None = None,
        notices: Sequence[str] = (),
        *,
        usual: dict[str, object] | None = None,
        workspace: Workspace | None = None,
        fit_command: FitCommand | None = None,
    ) -> None:
        """Judges each dataset. `usual` has params.yaml's value of each compared setting."""
        self.results, self.workspace = results, workspace
        self._notices = list(notices)
        rows = {name for d in results.datasets for row in results.rows(d).items() for name in row}
        if baseline:
            baseline = as_recorded(baseline, rows, "baseline")
        self.chapters = [
            self._chapter(dataset, baseline, usual or {}, fit_command)
            for dataset in sorted(results.specs)
        ]
        verdicts = [chapter.verdict for chapter in self.chapters]
        self._encoders = compare_encoders(results, verdicts)
        self._notices += [
            f"{first} and {second} hold nearly the same slides, but one lacks some, so their "
            "encoders are not compared. Add both from one table of the slides that they share."
            for first, second in near_misses(results, verdicts)
        ]

    def _chapter(
        self, dataset: str, named: str | None, usual: dict[str, object], fit: FitCommand | None
    ) -> Chapter:
        results, methods = self.results, self.results.rows(dataset).values()
        baseline = named or ("Probe" if "Probe" in methods and "ERM" not in methods else "ERM")
        pairs = {}
        if results.compared:
            specs = (run.spec for run in results.records if run.spec.dataset == dataset)
            firsts = usual_rows(specs, results.compared, usual)
            pairs = {row: firsts.get(method, row) for row, method in results.rows(dataset).items()}
            pairs = {row: first for row, first in pairs.items() if row != first}
            baseline = firsts.get(baseline, named or next(iter(pairs.values()), baseline))
        else:
            baseline = method_label(baseline)
        pairs |= {
            row: single
            for row, single in results.ensembles.items()
            if row in results.rows(dataset) and not results.is_blend(row)
        }
        verdict, command = judge(results, dataset, baseline, pairs), None
        if fit and verdict.choice:
            command, notices = fit(results, dataset, verdict.choice)
            self._notices += notices
        return Chapter(results, verdict, word(results, verdict, command))

    @cached_property
    def scores(self) -> "pd.DataFrame":
        """The table of scores.csv, in fractions, with a row for each dataset, method and domain."""
        import pandas as pd

        # A domain may be called 01 or NA.
        names = dict.fromkeys(["dataset", "algorithm", "domain"], "str")
        text = io.StringIO(scores_csv(self.results, with_trials=True))
        return pd.read_csv(text, dtype=names, keep_default_na=False, na_values=[""])

    @property
    def verdict(self) -> str:
        """The verdict's text, as the terminal shows it."""
        return self._verdict_text(None)

    def to_dict(self) -> dict[str, Any]:
        """Returns what `histodg report --json` prints. An undefined score is None."""
        verdicts = [
            {
                "dataset": chapter.dataset,
                "metric": self.results.main_metric,
                "baseline": chapter.verdict.baseline,
                "above_chance": chapter.verdict.above_chance,
                "above_baseline": chapter.verdict.winners,
                "shortlist": chapter.verdict.comparison.shortlist,
                "choice": chapter.verdict.choice,
                "forecast": (found := chapter.verdict.forecast) and found.model_dump(mode="json"),
                "command": chapter.wording.command,
                "text": chapter.wording.lines,
            }
            for chapter in self.chapters
        ]
        return {"verdicts": verdicts, "scores": records(self.scores), "warnings": self.warnings()}

    def _verdict_text(self, width: int | None) -> str:
        verdicts = [chapter.verdict_section() for chapter in self.chapters]
        return plain_text([*verdicts, *self._encoder_sections], width=width)

    @property
    def _encoder_sections(self) -> list[Section]:
        return [
            Section(encoder_title(found), [*map(Paragraph, encoder_lines(self.results, found))])
            for found in self._encoders
        ]

    @cached_property
    def overview(self) -> list[Table]:
        small = [name for name in self.results.datasets if name.endswith(SMALL_SUFFIX)]
        full = [name for name in self.results.datasets if name not in small]
        tables = [
            dataset_table(self.results, datasets, name, title)
            for datasets, name, title in (
                (full, "datasets", "Full datasets" if small else "All datasets"),
                (small, "datasets-small", "Small datasets"),
            )
            if datasets
        ]
        tables += [ranks] if (ranks := rank_table(self.results)) else []
        return tables + [encoder_table(self.results, found) for found in self._encoders]

    def warnings(self, most: int | None = None) -> list[str]:
        return self._notices + warnings(self.results, most)

    def text(
        self, *, statistics: bool = False, colour: bool = False, width: int | None = None
    ) -> str:
        """Lay out the tables and then the verdict, where it stays in view. `width` wraps it."""
        blocks: list[Block] = [
            table
            for chapter in self.chapters
            for table in chapter.main_tables(statistics=statistics)
        ]
        if len(self.results.datasets) > 1:
            blocks += self.overview
        blocks.append(Items(protocol_lines(self.results)))
        blocks += [Paragraph(f"Warning: {warning}") for warning in self.warnings(6)]
        return f"{plain_text(blocks, colour=colour)}\n\n{self._verdict_text(width)}"

    def __repr__(self) -> str:
        return self.text()

    @cached_property
    def _publication(self) -> "Publication":
        from histodg.render.publish import Publication

        return Publication(
            self.results,
            self.chapters,
            self.overview,
            self._encoder_sections,
            self.warnings,
            self.workspace,
        )

    def _repr_html_(self) -> str:
        """Show the page in a frame, so that its styles stay out of the notebook."""
        page = html.escape(self._publication.page())
        return (
            '<iframe title="histodg report" sandbox="allow-scripts" style="width:100%;height:720px;'
            f'border:1px solid #ccc;resize:vertical" srcdoc="{page}"></iframe>'
        )

    def save(
        self, folder: str | Path, *, figures: Literal["svg", "png"] = "svg", force: bool = False
    ) -> Path:
        """Write the page, Markdown, LaTeX, CSV and figures, and return the page's path.

        A file that histodg did not write, or that was changed since, is replaced only by `force`.
        """
        return self._publication.save(Path(folder).expanduser(), figures, force)
