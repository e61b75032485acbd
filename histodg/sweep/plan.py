"""Stores a sweep's plan, so that nothing after planning has to import torch."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from pydantic import ConfigDict, Field

from histodg._util.files import digest
from histodg._util.processes import Nodes
from histodg._util.progress import say
from histodg._util.stored import Stored
from histodg._util.yaml_text import edit_params, parse_yaml
from histodg.config import Settings, parse_settings
from histodg.errors import DamagedFile
from histodg.runs.store import Needs
from histodg.sweep.work_list import Experiment, Job, WorkList
from histodg.workspace import Workspace


class Sweep(Stored):
    """A Sweep is the stored plan of one sweep: its settings and the experiments to run."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    format: int = 1
    params: str
    """This is the text of params.yaml with the sweep's changes."""
    kinds: dict[str, str] = Field(default={}, exclude_if=lambda kinds: not kinds)
    """This gives each dataset's kinds of sample and target, unless they are patches and classes.

    The settings that params.yaml leaves null get defaults that depend on them.
    """
    baseline: str
    """DVC files the experiments under this Git commit."""
    snapshot: str
    """This names the copy of the workspace as it was when the sweep started."""
    experiments: list[Experiment] = Field(validation_alias="cells", serialization_alias="cells")
    """Stored plans have these under the key `cells`."""
    not_applicable: list[str] = []
    """Plans from release 0.1.0 list here the methods that need pixels. Later ones use `reasons`."""
    reasons: dict[str, dict[str, str]] = {}
    """This says, by dataset and method, why each method that is left out does not apply."""
    screening: str | None = None
    """This names the whole sweep if the plan is one round of its screening, and is else None."""
    screened_out: dict[str, list[str]] = {}
    """This lists, by dataset, the methods that screening has dropped for their scores so far."""

    @cached_property
    def settings(self) -> Settings:
        """Returns the first dataset's settings. `settings_of` gives those of any experiment."""
        return parse_settings(parse_yaml(self.params), "The sweep's settings", self.kinds)

    @property
    def name(self) -> str:
        """Returns a digest of the experiments' names. The rounds of a screening share one name."""
        return self.screening or digest(sorted(experiment.name for experiment in self.experiments))

    def params_of(self, experiment: Experiment) -> str:
        """Returns the text of the params.yaml that runs this experiment alone."""
        changes = _changes_of(experiment)
        # A model and a blend are of the whole study, and not of one method's experiment.
        if self.settings.models:
            changes["models"] = {}
        if self.settings.report.ensemble == "methods":
            changes["report.ensemble"] = None
        return edit_params(self.params, changes)

    def settings_of(self, experiment: Experiment) -> Settings:
        return self.settings.changed(_changes_of(experiment))

    def needs(self) -> list[tuple[Experiment, Needs]]:
        """Pairs each experiment with what its finished runs must hold, such as saved weights."""
        return [
            (experiment, Needs.of(self.settings_of(experiment))) for experiment in self.experiments
        ]

    def only(self, experiments: list[Experiment]) -> "Sweep":
        """Returns a copy of the plan that has only these experiments."""
        return self.model_copy(update={"experiments": experiments})

    def work_list(self, workspace: Workspace, nodes: Nodes | None = None) -> WorkList:
        jobs = [
            Job(experiment=experiment, settings=self.settings_of(experiment))
            for experiment in self.experiments
        ]
        return WorkList(workspace=workspace, jobs=jobs, nodes=nodes)

    def save(self, workspace: Workspace) -> None:
        self.write(_folder(workspace) / f"{self.name}.json")


def _changes_of(experiment: Experiment) -> dict[str, object]:
    return {**experiment.changes, "dataset": experiment.dataset, "algorithms": [experiment.method]}


def saved_plans(workspace: Workspace) -> list[Path]:
    """Returns the files of the workspace's sweeps, the latest first."""
    return sorted(_folder(workspace).glob("*.json"), key=lambda path: -path.stat().st_mtime_ns)


def read_sweeps(plans: list[Path]) -> Iterator[Sweep]:
    """Yields the sweep in each file. A damaged file is skipped with a warning."""
    for path in plans:
        try:
            yield Sweep.read(path)
        except DamagedFile as error:
            say(f"warning: {error} Running that sweep again writes it anew.")


def _folder(workspace: Workspace) -> Path:
    return workspace.local / "sweeps"
