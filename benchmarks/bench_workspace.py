"""Synthetic JPEGs as shards and as folders, and untrained networks: nothing is downloaded."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import timm
from safetensors.torch import save_file

from histodg._util.images import decode, encode
from histodg.algorithms.distributed import World
from histodg.config import Settings, ShardSettings, SimulatorSettings, parse_settings
from histodg.dataset import Patch
from histodg.planning.specs import plan_runs
from histodg.runs.record import RunRecord
from histodg.shards.index import Location
from histodg.shards.pack import pack_dataset
from histodg.sources.simulator import Simulator
from histodg.training.loop import Trainer
from histodg.training.runner import Runner
from histodg.workspace import Workspace
from histodg.workspace.template import create_workspace

DOMAINS, SLIDES = 4, 10
MOST_DRAWN = 250
"""A slide's further patches are copies, which cost as much to read and far less to make."""


def _jpegs(simulator: Simulator, copies: int, folder: Path | None, domain: str) -> Iterator[Patch]:
    drawn = [(patch, encode(decode(patch.image), 75)) for patch in simulator.patches_of(domain)]
    for number, (patch, jpeg) in enumerate(drawn * copies):
        if folder:
            (folder / domain / patch.label).mkdir(parents=True, exist_ok=True)
            (folder / domain / patch.label / f"{number}.jpg").write_bytes(jpeg)
        yield replace(patch, image=jpeg, extension="jpg")


@dataclass(frozen=True)
class Bench:
    workspace: Workspace
    world: World

    @classmethod
    def make(
        cls, folder: Path, patches: int, side: int, world: World, loose: Path | None = None
    ) -> "Bench":
        """`loose` also gets every patch as a file, for ImageFolder."""
        each = round(patches / DOMAINS / SLIDES)
        copies = -(-each // MOST_DRAWN)
        simulator = Simulator(SimulatorSettings(slides=SLIDES, patches=each // copies, size=side))
        workspace = create_workspace(folder)
        source, location = partial(_jpegs, simulator, copies, loose), Location.of(workspace, "demo")
        pack_dataset(simulator.info, source, location, ShardSettings())
        return cls(workspace, world)

    def settings(self, algorithm: str, backbone: str, batch: int, **train: Any) -> Settings:
        if backbone != "tiny":
            file = self.workspace.root / f"{backbone}.safetensors"
            if not file.exists():
                save_file(timm.create_model(backbone, num_classes=0).state_dict(), file)
            backbone = f"{backbone}.a1_in1k:{file.name}"
        return parse_settings(
            {
                "algorithms": [algorithm],
                "split": {"by": "patch"},
                "train": {"backbone": backbone, **train},
                "hparams": {"batch_size": batch},
            }
        )

    def trainer(self, settings: Settings) -> Trainer:
        spec = plan_runs(settings, self.workspace)[0]
        trainer, _ = Runner(settings, self.workspace, self.world).prepare(spec)
        assert isinstance(trainer, Trainer)
        return trainer

    def train(self, settings: Settings) -> RunRecord:
        spec = plan_runs(settings, self.workspace)[0]
        record = Runner(settings, self.workspace, self.world).train(spec)
        assert record is not None and record.status == "finished"
        return record
