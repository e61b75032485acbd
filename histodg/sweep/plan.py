"""A sweep's plan, stored so that nothing after planning has to import torch."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from pydantic import Field

from histodg._util.files import digest
from histodg._util.processes import Nodes
from histodg._util.progress import say
from histodg._util.stored import Stored
from histodg._util.yaml_text import edit_params, parse_yaml
from histodg.config import Settings, parse_settings
from histodg.errors import DamagedFile
from histodg.runs.store import Needs
from histodg.sweep.orders import Cell, Job, Order
from histodg.workspace import Workspace


class Sweep(Stored):
    format: int = 1
    params: str
    """The text of params.yaml with the sweep's changes."""
    kinds: dict[str, str] = Field(default={}, exclude_if=lambda kinds: not kinds)
    """The kind of sample of each dataset that does not hold patches, which its nulls depend on."""
    baseline: str
    """The commit that the experiments are filed under."""
    snapshot: str
    """The name of the copy of the workspace as it was when the sweep started."""
    cells: list[Cell]
    not_applicable: list[str] = []
    """Release 0.1.0's list of the methods that need pixels."""
    reasons: dict[str, dict[str, str]] = {}
    """Why each method that is left out does not apply, by dataset and method."""
    screening: str | None = None
    """The name of the whole sweep, if this is a round of its screening."""
    screened_out: dict[str, list[str]] = {}
    """The methods that screening has dropped, by dataset."""

    @cached_property
    def settings(self) -> Settings:
        """The settings for the first dataset. `settings_of` gives those of any cell."""
        return parse_settings(parse_yaml(self.params), "The sweep's settings", self.kinds)

    @property
    def name(self) -> str:
        return self.screening or digest(sorted(cell.experiment for cell in self.cells))

    def params_of(self, cell: Cell) -> str:
        return edit_params(self.params, _changes_of(cell))

    def settings_of(self, cell: Cell) -> Settings:
        return self.settings.changed(_changes_of(cell))

    def needs(self) -> list[tuple[Cell, Needs]]:
        return [(cell, Needs.of(self.settings_of(cell))) for cell in self.cells]

    def only(self, cells: list[Cell]) -> "Sweep":
        return self.model_copy(update={"cells": cells})

    def order(self, workspace: Workspace, nodes: Nodes | None = None) -> Order:
        jobs = [Job(cell=cell, settings=self.settings_of(cell)) for cell in self.cells]
        return Order(workspace=workspace, jobs=jobs, nodes=nodes)

    def save(self, workspace: Workspace) -> None:
        self.write(_folder(workspace) / f"{self.name}.json")


def _changes_of(cell: Cell) -> dict[str, object]:
    return {**cell.changes, "dataset": cell.dataset, "algorithms": [cell.method]}


def saved_plans(workspace: Workspace) -> list[Path]:
    """Return the files of the workspace's sweeps, the latest first."""
    return sorted(_folder(workspace).glob("*.json"), key=lambda path: -path.stat().st_mtime_ns)


def read_sweeps(plans: list[Path]) -> Iterator[Sweep]:
    for path in plans:
        try:
            yield Sweep.read(path)
        except DamagedFile as error:
            say(f"warning: {error} Running that sweep again writes it anew.")


def _folder(workspace: Workspace) -> Path:
    return workspace.local / "sweeps"
