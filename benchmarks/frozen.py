"""Frozen runs beside those of release 0.1.0, embedding and the recording of experiments aside.

Each code has a process with one thread, as each of two workers on two cores has, and they take
turns on the same runs: every method of the preset, with the draws and held-out domains in rotation.
"""

import argparse
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from histodg.config import Settings, ShardSettings, SimulatorSettings, parse_settings
from histodg.dataset import Patch
from histodg.embedding.store import write_features
from histodg.planning.specs import ResolvedMethod, plan_runs
from histodg.runs.features import store_of
from histodg.runs.record import RunSpec
from histodg.shards.index import Location, read_index
from histodg.shards.pack import pack_dataset
from histodg.sources.simulator import Simulator
from histodg.sweep.request import PRESETS
from histodg.workspace import Workspace
from histodg.workspace.scaffold import create_workspace

REPOSITORY, RELEASE = Path(__file__).parent.parent, "f45b4e8"
BACKBONE, FEATURES = "resnet18.a1_in1k", 512
TUMOR4_PATCHES = (1500, 500, 1000, 2000)


def released_code(folder: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", RELEASE, "histodg"], cwd=REPOSITORY)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def _first_patches(simulator: Simulator, sizes: dict[str, int], domain: str) -> Iterator[Patch]:
    return islice(simulator.patches_of(domain), sizes[domain])


def synthetic_workspace(folder: Path, settings: Settings) -> Workspace:
    """Domains of tumor4's sizes, with noise for features, shifted by class and by domain."""
    workspace = create_workspace(folder)
    simulator = Simulator(SimulatorSettings(slides=40, patches=50, size=16))
    sizes = dict(zip(simulator.info.domains, TUMOR4_PATCHES, strict=True))
    location = Location.of(workspace, settings.dataset)
    patches_of = partial(_first_patches, simulator, sizes)
    pack_dataset(simulator.info, patches_of, location, ShardSettings())
    labels = read_index(location).patches.groupby("domain")["label"]
    random = np.random.default_rng(0)
    by_class = random.normal(0, 0.07, (2, FEATURES))
    by_domain = {domain: random.normal(0, 0.3, FEATURES) for domain in sizes}
    specs = plan_runs(settings, workspace)
    methods = {
        name: ResolvedMethod.of(name, settings, workspace) for name in {s.method for s in specs}
    }
    for part in dict.fromkeys(p for s in specs for p in methods[s.method].feature_parts(s)):
        centres = by_class[labels.get_group(part.domain)] + by_domain[part.domain]
        features = torch.from_numpy(random.normal(centres)).float().relu()
        write_features(store_of(workspace) / part.name, features)
    return workspace


def copy_of(source: Workspace, folder: Path) -> Workspace:
    """With the index and the features, and no finished run."""
    copy = create_workspace(folder)
    shutil.copytree(source.root / "data" / "index", copy.root / "data" / "index")
    store_of(copy).mkdir(parents=True)
    for file in store_of(source).glob("*.*"):
        if file.suffix != ".lock":
            (store_of(copy) / file.name).symlink_to(file)
    return copy


def mix_of(specs: list[RunSpec], each: int) -> list[RunSpec]:
    methods, mix = list(dict.fromkeys(spec.method for spec in specs)), []
    for number, method in enumerate(methods):
        own = [spec for spec in specs if spec.method == method]
        # 5 shares no factor with the preset's 36 runs a method, and steps past its 4 domains.
        mix += [own[5 * (number * each + turn) % len(own)] for turn in range(each)]
    return mix


class Contender:
    def __init__(self, code: Path, workspace: Workspace, settings: dict[str, Any]) -> None:
        script = Path(__file__).with_name("frozen_worker.py")
        self.process = subprocess.Popen(
            [sys.executable, "-P", script, workspace.root, json.dumps(settings)],
            env={**os.environ, "PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def train(self, spec: RunSpec) -> Any:
        print(spec.name, file=self.process.stdin, flush=True)
        if not (self.process.stdout and (line := self.process.stdout.readline())):
            raise SystemExit(f"{spec.name} failed, with the error above.")
        return json.loads(line)


def compare(released: Contender, present: Contender, mix: list[RunSpec]) -> None:
    for contender in (released, present):
        contender.train(mix[-1])  # A worker's first run also imports, once in hundreds of runs.
    before, after, same = Counter[str](), Counter[str](), 0
    for spec in mix:
        old, new = released.train(spec), present.train(spec)
        same += old.pop("curve") == new.pop("curve")
        before.update(old)
        after.update(new)
        print(
            f"{spec.name:58}{old['cpu']:7.2f} s{new['cpu']:7.2f} s{old['cpu'] / new['cpu']:6.2f}×"
        )
    for clock, title in [("cpu", "Processor time"), ("wall", "Wall time")]:
        print(
            f"{title} of a run: {before[clock] / len(mix):.2f} s in release 0.1.0 and "
            f"{after[clock] / len(mix):.2f} s here, {before[clock] / after[clock]:.2f}× as fast"
        )
    print(f"{same} of {len(mix)} runs have the release's losses bit for bit.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, help=f"its code; by default {RELEASE} from git")
    parser.add_argument("--workspace", type=Path, help="with stored features; by default synthetic")
    parser.add_argument("--dataset", default="demo", help="of that workspace")
    parser.add_argument("--runs", type=int, default=1, help="of each method")
    parser.add_argument("--methods", nargs="+", help="by default the preset's")
    options = parser.parse_args()
    preset = PRESETS["frozen"]
    values = {
        "dataset": options.dataset,
        "algorithms": options.methods or preset["algorithms"],
        "sweep": {"draws": preset["sweep.draws"], "trials": preset["sweep.trials"]},
        "train": {"backbone": BACKBONE, "frozen": True, "steps": preset["train.steps"]},
    }
    settings = parse_settings(values)
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder = Path(name)
        if options.workspace:
            source = Workspace.open(options.workspace)
        else:
            print("On synthetic features.")
            source = synthetic_workspace(folder / "source", settings)
        codes = options.release or released_code(folder / "release"), REPOSITORY
        released, present = (
            Contender(code.resolve(), copy_of(source, folder / str(number)), values)
            for number, code in enumerate(codes)
        )
        stack.enter_context(released.process)
        stack.enter_context(present.process)
        compare(released, present, mix_of(plan_runs(settings, source), options.runs))


if __name__ == "__main__":
    main()
