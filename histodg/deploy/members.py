"""Describes the networks of a model, as its card does, and without the folders of any machine."""

import re
from dataclasses import replace
from typing import Any, Self

from pydantic import BaseModel, Field, model_validator

from histodg.dataset import unset
from histodg.planning.methods import Method
from histodg.runs.record import Scores
from histodg.runs.spec import RunSpec
from histodg.targets import Target


class BackboneCard(BaseModel):
    """Says how to build a backbone, and what input it takes."""

    backbone: str
    blueprint: dict[str, Any] | None
    """This says how to build the backbone. It is None for one that is registered by its name."""
    untrained: bool = False
    """Whether the backbone began with random weights."""
    mean: list[float]
    std: list[float]
    input_size: int | None

    @model_validator(mode="after")
    def _drop_folders_of_the_backbone(self) -> Self:
        self.backbone = without_folders(self.backbone)
        self.blueprint = without_folders(self.blueprint)
        return self


class Member(BaseModel):
    """Describes one trained network, and the run that it came from."""

    spec: RunSpec
    step: int
    validation: dict[str, Scores]
    """This is empty if the validation samples trained too."""
    learnt: dict[str, Any] = {}
    """What the target took from the training samples, such as a number's mean."""
    method: Method | None = None
    """If this or `network` is None, it is that of the model's first member."""
    network: BackboneCard | None = Field(default=None, exclude_if=unset)
    weight: float = 1
    """A member's share of the ensemble is in proportion to this."""

    @property
    def target(self) -> Target:
        return self.spec.data.target.with_statistics(self.learnt)

    @model_validator(mode="after")
    def _drop_folders_of_the_run(self) -> Self:
        spec = self.spec
        backbone = without_folders(spec.protocol.backbone)
        public = {
            "method": "+".join(map(without_folders, spec.method.split("+"))),
            "hparams": without_folders(spec.hparams),
            "protocol": spec.protocol.model_copy(update={"backbone": backbone}),
        }
        if any(value != getattr(spec, name) for name, value in public.items()):
            self.spec = spec.model_copy(update={**public, "planned_key": spec.key})
        if self.method:
            self.method = replace(self.method, backbone=without_folders(self.method.backbone))
        return self


_OUTSIDE_PATH = re.compile(r"([^/\\]+?:)??((?:[/\\~]|\.\.[/\\]|[A-Za-z]:[/\\]).*)", re.DOTALL)
"""A path that does not start in the workspace, perhaps after an encoder's name, as in uni:/a.pt."""
_IN_HUB_CACHE = re.compile(r"models--([^/\\]+?)--([^/\\]+)")


def without_folders(value: Any) -> Any:
    """Cuts each absolute path in a JSON value down to its last name.

    A copy in the Hugging Face cache, whose last name is a commit, becomes OWNER/MODEL.
    """
    if isinstance(value, dict):
        return {name: without_folders(item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_folders(item) for item in value]
    if not isinstance(value, str) or not (match := _OUTSIDE_PATH.fullmatch(value)):
        return value
    prefix, path = match[1] or "", match[2]
    if cached := _IN_HUB_CACHE.search(path):
        return f"{prefix}{cached[1]}/{cached[2]}"
    return prefix + re.split(r"[/\\]", path.rstrip("/\\"))[-1]
