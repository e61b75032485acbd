"""How the frozen mode's defaults fare on the simulator, by validation F1 alone.

It downloads `resnet18.a1_in1k`. The patches are synthetic.
"""

import tempfile
from pathlib import Path
from statistics import fmean

from histodg.algorithms import ALGORITHMS
from histodg.algorithms.distributed import World
from histodg.config import ShardSettings, SimulatorSettings, parse_settings
from histodg.defaults import FROZEN_STEPS
from histodg.planning.specs import plan_runs
from histodg.shards.index import Location
from histodg.shards.pack import pack_dataset
from histodg.sources.simulator import Simulator
from histodg.training.runner import Runner
from histodg.workspace import Workspace
from histodg.workspace.scaffold import create_workspace


def show(workspace: Workspace, rule: str, steps: int = FROZEN_STEPS, **hparams: float) -> None:
    train = {"backbone": "resnet18.a1_in1k", "frozen": True, "steps": steps}
    sweep = {"draws": 1, "trials": 1}
    settings = parse_settings(
        {"algorithms": [rule], "train": train, "sweep": sweep, "hparams": hparams}
    )
    runner = Runner(settings, workspace, World())
    curves = [
        [checkpoint.mean_validation("f1") or 0 for checkpoint in record.checkpoints]
        for spec in plan_runs(settings, workspace)
        if (record := runner.train(spec))
    ]
    best, last = fmean(map(max, curves)), fmean(curve[-1] for curve in curves)
    title = " ".join([rule, f"steps={steps}", *(f"{name}={v:g}" for name, v in hparams.items())])
    print(f"{title:48} best {100 * best:.1f}  last {100 * last:.1f}", flush=True)


def main() -> None:
    simulator = Simulator(SimulatorSettings(slides=20, patches=50, size=64))
    with tempfile.TemporaryDirectory() as folder:
        workspace = create_workspace(Path(folder, "workspace"))
        location = Location.of(workspace, simulator.info.name)
        pack_dataset(simulator.info, simulator.patches_of, location, ShardSettings())
        for lr in (3e-5, 1e-4, 2e-4, 1e-3, 6e-3, 3e-2):
            show(workspace, "ERM", lr=lr)
        for steps in (100, 500, 2000):
            show(workspace, "ERM", steps)
        for name, rule in ALGORITHMS.items().items():
            if not rule.needs_pixels:
                show(workspace, name)


if __name__ == "__main__":
    main()
