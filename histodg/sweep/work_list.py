"""What the executor is asked to do, and what its workers tell it."""

import re
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from histodg._util.files import digest
from histodg._util.processes import Nodes
from histodg.config import Settings
from histodg.runs.spec import RunSpec
from histodg.workspace import Workspace


class Experiment(BaseModel):
    """The runs of one method on one dataset, which become one DVC experiment."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    dataset: str
    method: str
    name: str = Field(validation_alias="experiment", serialization_alias="experiment")
    """Its name in DVC. Stored plans have this under the key `experiment`."""
    runs: dict[str, str]
    """The key of each run, by its name."""
    specs: list[RunSpec] = Field(default=[], exclude=True, repr=False)
    """The runs themselves, in the process that planned them."""
    features: list[str] = []
    """The files that its runs read, if the backbone is frozen."""
    changes: dict[str, object] = {}
    """How its settings differ from the sweep's, by dotted name."""

    @classmethod
    def of(
        cls, dataset: str, method: str, runs: dict[str, str], settings: Settings
    ) -> "Experiment":
        """Names the experiment after its content, so that every clone knows it when it arrives."""
        content = digest([runs, settings.report.identity()])[:8]
        name = re.sub(r"[^A-Za-z0-9_+-]", "_", f"{dataset}-{method}")[:120]
        return cls(dataset=dataset, method=method, name=f"{name}-{content}", runs=runs)

    @property
    def title(self) -> str:
        return f"{self.dataset}/{self.label}"

    @property
    def label(self) -> str:
        compared = [f" {n}={v}" for n, v in self.changes.items() if not n.startswith("sweep.")]
        return self.method + "".join(compared)


class Job(BaseModel):
    """An experiment with the settings that its runs are trained under."""

    experiment: Experiment
    settings: Settings
    """The sweep's settings, with the experiment's dataset, method and changes."""
    unplanned: list[RunSpec] = []
    """Runs that the settings do not lead to, as those of a final fit."""


class WorkList(BaseModel):
    """The jobs that workers are given, and where they run."""

    workspace: Workspace
    jobs: list[Job]
    """The jobs share `train.processes`, and are worked through in this order."""
    embed_only: bool = False
    nodes: Nodes | None = None
    cores: int | None = None
    """One worker's share of the machine."""


class Event(BaseModel):
    """One line on a worker's standard output."""

    kind: Literal["started", "progress", "finished", "failed", "disk-full"]
    experiment: str
    run: str
    text: str = ""
    seconds: float = 0
    """The time that a finished run took, without embedding."""
