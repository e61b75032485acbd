"""Which rows and columns a set of runs makes, and how many runs each cell should have."""

import re
from collections import defaultdict
from collections.abc import Sequence

from histodg._util.wording import listing
from histodg.analysis.compared import row_of
from histodg.errors import UserError
from histodg.migrations.runs import trained_on_one_domain
from histodg.runs.collection import Gathered
from histodg.runs.obstacles import NEEDS_PIXELS, NEEDS_TWO_DOMAINS
from histodg.runs.record import RunRecord
from histodg.runs.spec import RunSpec

FINE_TUNED = "fine-tuned"
RUN_NAME = re.compile(r"([^/]+)/(.+)/([^/]+)-draw(\d+)-trial(\d+)")


class Roster:
    """The rows and columns of a table of runs.

    A "method" here is a row. Where settings are compared, its name holds them too.
    """

    def __init__(
        self, gathered: Gathered, compared: Sequence[str], cross_validates: bool, of_tuning: bool
    ) -> None:
        """Lists either the runs that tune a blend, if `of_tuning` is true, or all other runs."""
        self.gathered, self.compared, self._cross_validates = gathered, compared, cross_validates
        own = [run for run in gathered.records if run.spec.tunes_blend == of_tuning]
        self._lone_domain = trained_on_one_domain(own)
        self.records = [
            run
            for run in own
            if run.spec.held_out
            and (cross_validates or not run.spec.serves_selection_only)
            and (run.spec.dataset, run.spec.method) not in self._lone_domain
        ]
        if self._lone_domain and not self.records:
            names = listing(sorted(method for _, method in self._lone_domain))
            raise UserError(
                f"Not applicable: {names}. Each {NEEDS_TWO_DOMAINS}. Run ERM or a stain treatment."
            )
        self.specs: dict[str, RunSpec] = {}
        """One run's spec for each dataset, for what all its runs share."""
        self.domains: dict[str, list[str]] = {}
        """This lists each dataset's scored domains."""
        self.modes: dict[str, str] = {}
        """This says whether each dataset's backbone is fine-tuned, frozen or partly frozen."""
        self.uses_test_batches: set[str] = set()
        self.diverged = [run for run in self.records if run.status == "diverged"]
        self._runs: dict[tuple[str, str, str, int], list[RunRecord]] = defaultdict(list)
        self._planned: dict[str, set[tuple[int, int]]] = defaultdict(set)
        self._rows: dict[str, dict[str, str]] = defaultdict(dict)
        for run in self.records:
            self._add(run)
        for name in gathered.missing:
            parsed = RUN_NAME.fullmatch(name)
            if parsed and parsed.group(1, 2) not in self._lone_domain:
                dataset, method, _, draw, trial = parsed.groups()
                self.domains.setdefault(dataset, [])
                self._planned[dataset].add((int(trial), int(draw)))
                if method not in self._rows[dataset].values():
                    self._rows[dataset][method] = method
        self.datasets = sorted(self.domains)
        self.ensembles: dict[str, str] = {}
        """This maps the row of each ensemble to the row of its members."""

    def _add_ensembles(self, dataset: str, of: str) -> None:
        """Add an ensemble's row beside each row that has runs and was not screened out."""
        dropped = self.screened_out(dataset)
        for single, method in list(self._rows[dataset].items()):
            if single in dropped or not (runs := self.runs(dataset, single)):
                continue
            row = row_of(runs[0].spec, self.compared, of)
            self._rows[dataset][row], self.ensembles[row] = method, single
            if single in self.uses_test_batches:
                self.uses_test_batches.add(row)

    def _add(self, run: RunRecord) -> None:
        spec, row = run.spec, row_of(run.spec, self.compared)
        self.specs.setdefault(spec.dataset, spec)
        mode = "frozen" if spec.protocol.frozen else FINE_TUNED
        if self.modes.setdefault(spec.dataset, mode) != mode:
            self.modes[spec.dataset] = "partly frozen"
        known = self.domains.get(spec.dataset, [])
        self.domains[spec.dataset] = list(dict.fromkeys([*known, *spec.scored_domains]))
        self._rows[spec.dataset][row] = spec.method
        self._planned[spec.dataset].add((spec.trial, spec.draw))
        if run.uses_test_batches:
            self.uses_test_batches.add(row)
        for domain in spec.held_out:
            self._runs[spec.dataset, row, domain, spec.trial].append(run)

    def rows(self, dataset: str) -> dict[str, str]:
        """Each row's method, without the settings that are compared."""
        return self._rows[dataset]

    def folds(self, dataset: str) -> dict[str, list[str]]:
        """List, by a name, the domains that are held out together and scored by one network."""
        spec, domains = self.specs[dataset], self.domains[dataset]
        if spec.roles and spec.roles.test:
            return {"the test domains": domains}
        folds = dict(spec.dealing.folds) if spec.dealing and spec.tests_new_sites else {}
        dealt = {domain for own in folds.values() for domain in own}
        return folds | {domain: [domain] for domain in domains if domain not in dealt}

    def trials(self, dataset: str) -> list[int]:
        return sorted({trial for trial, _ in self._planned[dataset]})

    def draws(self, dataset: str) -> list[int]:
        return sorted({draw for _, draw in self._planned[dataset]})

    def runs_of_trial(self, dataset: str, method: str, domain: str, trial: int) -> list[RunRecord]:
        """List the row's runs of this trial that hold `domain` out."""
        return self._runs.get((dataset, self.single(dataset, method), domain, trial), [])

    def single(self, dataset: str, row: str) -> str:
        """Return the row of an ensemble's members, or any other row itself."""
        return self.ensembles.get(row, row)

    def sample(self, dataset: str) -> str:
        """What one sample is called."""
        spec = self.specs.get(dataset)
        return "patch" if spec is None or spec.data.kind == "patches" else "slide"

    def runs(self, dataset: str, method: str) -> list[RunRecord]:
        """List each of the row's runs once, without those that serve selection only."""
        found = {
            id(run): run
            for domain in self.domains[dataset]
            for trial in self.trials(dataset)
            for run in self.runs_of_trial(dataset, method, domain, trial)
            if not run.spec.serves_selection_only
        }
        return list(found.values())

    def lacking(self, dataset: str, method: str, domain: str) -> int:
        """How many runs the cell has fewer than were planned for any method on this dataset."""
        each = len(self.domains[dataset]) if self._cross_validates else 1
        found = {
            (trial, run.spec.draw, frozenset(run.spec.held_out))
            for trial in self.trials(dataset)
            for run in self.runs_of_trial(dataset, method, domain, trial)
        }
        return each * len(self._planned[dataset]) - len(found)

    def screened_out(self, dataset: str) -> set[str]:
        """Find the rows that screening dropped, unless a later, full sweep has completed them."""
        dropped = self.gathered.screened_out.get(dataset, ())
        return {
            row
            for row, method in self._rows[dataset].items()
            if method in dropped
            and any(self.lacking(dataset, row, domain) for domain in self.domains[dataset])
        }

    def not_applicable(self, dataset: str) -> dict[str, str]:
        """Give the reason why each method that was asked for and has no runs is not applicable."""
        frozen = self.modes.get(dataset) == "frozen"
        reasons = dict.fromkeys(self.gathered.not_applicable if frozen else (), NEEDS_PIXELS)
        reasons |= self.gathered.reasons.get(dataset, {})
        reasons |= {m: NEEDS_TWO_DOMAINS for name, m in self._lone_domain if name == dataset}
        shown = set(self._rows[dataset].values())
        return {method: why for method, why in sorted(reasons.items()) if method not in shown}
