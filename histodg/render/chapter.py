"""The part of a report that is about one dataset."""

from dataclasses import dataclass
from functools import cached_property

from histodg.analysis.results import Results
from histodg.analysis.verdict import Verdict
from histodg.config import Metric
from histodg.render import details
from histodg.render.document import Command, Drawing, Items, Paragraph, Section, present
from histodg.render.entries import dataset_label
from histodg.render.paper import paper_table
from histodg.render.scores import domain_table, site_table, subgroup_table
from histodg.render.table import Table
from histodg.render.verdict import Wording


@dataclass(frozen=True)
class Chapter:
    """One dataset's verdict and tables. A table is made when it is first shown."""

    results: Results
    verdict: Verdict
    wording: Wording

    @property
    def dataset(self) -> str:
        return self.verdict.dataset

    @property
    def title(self) -> str:
        return dataset_label(self.results, self.dataset)

    def verdict_section(self, figure: Drawing | None = None) -> Section:
        wording = self.wording
        blocks = present(
            *(Paragraph(line, "strong") for line in wording.preface),
            Items(wording.answers, numbered=True),
            Command(wording.command) if wording.command else None,
            *(Paragraph(line, "note") for line in wording.caveats),
            figure,
        )
        return Section(f"Verdict on {self.title}", blocks, "verdict")

    @cached_property
    def scores(self) -> dict[Metric, Table]:
        return {m: domain_table(self.results, self.dataset, m) for m in self.results.metrics}

    @cached_property
    def differences(self) -> Table | None:
        return details.difference_table(self.results, self.dataset, self.verdict.comparison)

    @cached_property
    def by_setting(self) -> Table | None:
        found = self.verdict.by_setting
        return details.difference_table(self.results, self.dataset, found) if found else None

    @cached_property
    def recall(self) -> Table | None:
        return details.recall_table(self.results, self.verdict)

    @cached_property
    def cost(self) -> Table | None:
        return details.cost_table(self.results, self.dataset)

    def main_tables(self, *, statistics: bool) -> list[Table]:
        results, verdict = self.results, self.verdict
        tables = [*self.scores.values(), paper_table(results, self.dataset)]
        if statistics:
            tables.append(site_table(results, self.dataset, verdict.baseline))
        tables.append(subgroup_table(results, self.dataset))
        if statistics or results.compared or results.ensembles:
            tables += [self.differences, self.by_setting]
        if statistics:
            tables += [details.measure_table(results, verdict), self.recall]
            tables += [details.winner_table(results, verdict), self.cost]
        return [table for table in tables if table]

    @cached_property
    def tables(self) -> list[Table]:
        """The main tables, and the scores by domain in every other measure that the runs have."""
        results = self.results
        others = results.recorded if results.imported else results.measures
        return self.main_tables(statistics=True) + [
            domain_table(results, self.dataset, m) for m in others if m not in results.metrics
        ]
