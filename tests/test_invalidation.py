"""Each input in turn: exactly what it rebuilds, and which of DVC's stages it makes run.

Results are told apart by their keys. A stage runs if a dependency or a parameter that it declares
has changed, once the stages before it have run.
"""

import shutil
from functools import reduce
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from pydantic import BaseModel
from small import TINY

from histodg._util.files import file_digest
from histodg._util.yaml_text import apply_changes, read_yaml
from histodg.config import Settings, parse_settings
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import plan_features, plan_runs
from histodg.plugins import load_plugins, reload_plugins
from histodg.shards.index import Location, read_description
from histodg.shards.pack import pack_dataset
from histodg.sources.add import add_dataset
from histodg.sources.reading import open_source
from histodg.sources.simulator import Simulator
from histodg.workspace import Workspace
from histodg.workspace.template import create_workspace
from histodg.workspace.watched import write_digests

RULE = """
from histodg.algorithms import Algorithm, register

@register("Mine")
class Mine(Algorithm):
    def objective(self, out):
        from plugins.helper import SCALE
        return {"loss": SCALE * out.risk}
"""
BASE = TINY | {
    "dataset": "mine",
    "algorithms": ["ERM", "Macenko", "StainAug", "SSL", "Mine"],
    "train.frozen": True,
    "train.backbone": "resnet18:weights.pt",
    "train.ssl_weights": "ssl.pt",
    "sweep.draws": 2,
    "shards.patches": 8,
    "shards.reference": "reference.png",
    "simulator": {"sites": 2, "slides": 2, "patches": 4, "size": 16},
}
RUNS = "ERM Macenko StainAug SSL Mine"
DATA = f"shards variant features {RUNS}"
TRAINS = "check embed train report"
REPACKS = "pack subsample normalize embed train report"


def write(name, text):
    return lambda root: (root / name).write_text(text)


def save(path, seed):
    path.parent.mkdir(parents=True, exist_ok=True)
    PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 200, (16, 16, 3), "u1")).save(path)


def swap_labels(root):
    """The counts stay as they are."""
    for name, old, new in [("n0.png", "normal", "tumor"), ("t0.png", "tumor", "normal")]:
        (root / "raw" / "a" / old / name).rename(root / "raw" / "a" / new / name)


# What is changed: (what is then made anew, the stages that run). A method stands for its runs.
FILES = {
    "a label": (swap_labels, f"fingerprint {DATA}", REPACKS),
    "pixels": (lambda root: save(root / "raw/a/tumor/t0.png", 99), f"fingerprint {DATA}", REPACKS),
    "a patch's name": (
        lambda r: (r / "raw/a/tumor/t0.png").rename(r / "raw/a/tumor/x.png"),
        "",
        "",
    ),
    "weights": (
        write("weights.pt", "others"),
        "features ERM Macenko StainAug Mine",
        "embed train report",
    ),
    "SSL's weights": (write("ssl.pt", "others"), "features SSL", "embed train report"),
    "the stain reference": (
        lambda root: save(root / "reference.png", 99),
        "variant features Macenko",
        "normalize embed train report",
    ),
    "a plug-in": (write("plugins/mine.py", RULE.replace("*", "+")), "Mine", TRAINS),
    "a plug-in's helper": (write("plugins/helper.py", "SCALE = 2"), "Mine", TRAINS),
    "a comment in it": (write("plugins/helper.py", "SCALE = 1  # one"), "", "check embed train"),
}
RECORDED_ONLY = ("", "check embed train")
DEMO = ("demo", "check simulate")
SETTINGS = {
    "dataset": ("demo", DATA, TRAINS),
    "algorithms": (["ERM", "CORAL"], "CORAL", TRAINS),
    "domains.train": (["a", "b"], RUNS, "embed train report"),
    "domains.folds": (2, RUNS, "embed train report"),
    "domains.validate": (["a"], RUNS, "embed train report"),
    "domains.test": (["a"], RUNS, "embed train report"),
    "sweep.draws": (3, RUNS, TRAINS),
    "sweep.trials": (2, RUNS, TRAINS),
    "sweep.leave_one_domain_out": (True, RUNS, TRAINS),
    "split.by": ("patch", RUNS, "check train report"),
    "split.validation": (0.3, RUNS, "check train report"),
    "train.backbone": ("tiny", f"features {RUNS}", TRAINS),
    "train.frozen": (False, RUNS, TRAINS),
    "train.views": (4, f"features {RUNS}", TRAINS),
    "train.steps": (7, RUNS, TRAINS),
    "train.eval_every": (3, RUNS, TRAINS),
    "train.balance_classes": (True, RUNS, TRAINS),
    "train.ssl_weights": ("weights.pt", "features SSL", TRAINS),
    "train.precision": ("bfloat16", f"features {RUNS}", TRAINS),
    "train.input_size": (32, f"features {RUNS}", TRAINS),
    "train.standardize": ("patch", f"features {RUNS}", TRAINS),
    "train.borders": ("mirror", RUNS, TRAINS),
    "train.zero_head": (True, RUNS, TRAINS),
    "train.pooling": ("mean", "", "check embed train"),  # no sample here is a bag
    "train.bag_size": (7, "", "check embed train"),
    "train.runs_per_gpu": (2, *RECORDED_ONLY),
    "train.cache_gb": (1, *RECORDED_ONLY),
    "train.capture": (True, *RECORDED_ONLY),
    "train.checkpoint_activations": (True, *RECORDED_ONLY),
    "train.processes": (2, *RECORDED_ONLY),
    "train.loader_workers": (3, *RECORDED_ONLY),
    "train.keep_weights": (True, *RECORDED_ONLY),
    "train.augment_on": ("device", *RECORDED_ONLY),
    "train.compile": (True, *RECORDED_ONLY),
    "hparams": ({"lr": 0.123}, RUNS, "check train report"),
    "search": ({"lr": {"pow10": [-2, -1]}}, RUNS, "check train report"),
    "report.summary": ("average", "", "check report"),
    "report.selection": ("oracle", "", "check report"),
    "report.metric": ("auroc", "", "check report"),
    "report.select_by": ("accuracy", "", "check embed train report"),
    "report.part": ("in", "", "check report"),
    "report.by": ("group", "", "check report"),
    "report.ensemble": ("draws", "", "check report"),
    "shards.patches": (3, f"demo {DATA}", f"check simulate {REPACKS}"),
    "shards.jpeg_quality": (80, f"demo {DATA}", f"check simulate {REPACKS}"),
    "shards.reference": (None, "variant features Macenko", f"normalize {TRAINS}"),
    "shards.variants": (["macenko", "reinhard"], "", "check"),
    "defaults": ({"train": {"zero_head": True}}, RUNS, "embed train report"),
    "models": ({"model": "ERM"}, "", "fit"),
    "preset_wins": (True, "", ""),
    "stream.cache_gb": (1, "", ""),
    "stream.folder": ("elsewhere", "", ""),
    "simulator.seed": (1, *DEMO),
    "simulator.sites": (3, *DEMO),
    "simulator.slides": (3, *DEMO),
    "simulator.patches": (3, *DEMO),
    "simulator.size": (20, *DEMO),
    "simulator.covariate": (0.2, *DEMO),
    "simulator.prior": (1, *DEMO),
    "simulator.posterior": (1, *DEMO),
    "simulator.class_conditional": (1, *DEMO),
}


def observe(workspace, changes, pack):
    """The keys of the results, and what each stage would see. `pack` names the data to build."""
    params = read_yaml(workspace.params)
    apply_changes(params, BASE | {"simulator": dict(BASE["simulator"])})
    apply_changes(params, changes)
    settings = parse_settings(params)
    reload_plugins(workspace)
    write_digests(workspace, settings)
    for name in pack:
        source = Simulator(settings.simulator) if name == "demo" else open_source(workspace, name)
        pack_dataset(source.info, source.patches_of, Location.of(workspace, name), settings.shards)
    shards = {n: read_description(Location.of(workspace, n)).fingerprint for n in ("mine", "demo")}
    specs = plan_runs(settings, workspace)
    normalization = ResolvedMethod.of("Macenko", settings, workspace).normalization
    made = {
        "fingerprint": {file_digest(workspace.source("mine"))},
        "demo": {shards["demo"]},
        "shards": {shards[settings.dataset]},
        "variant": {(shards[settings.dataset], normalization.version)},
        "features": set(plan_features(specs, settings, workspace)),
    }
    for spec in specs:
        made.setdefault(spec.method, set()).add(spec.key)
    outputs = {"data/features": made["features"], "metrics/runs": {spec.key for spec in specs}}

    def content(dependency):
        for variable in ("${item}", "${item.dataset}"):
            dependency = dependency.replace(variable, "mine")
        path = workspace.root / dependency.replace("${dataset}", settings.dataset)
        files = [file for file in (path, *sorted(path.rglob("*"))) if file.is_file()]
        return outputs.get(dependency, [*map(file_digest, files)])

    seen = {}
    for file in ("dvc.yaml", "data/dvc.yaml"):
        for name, stage in read_yaml(workspace.root / file)["stages"].items():
            if stage.get("foreach") == "${models}" and not settings.models:
                continue
            stage = stage.get("do", stage)
            values = [reduce(dict.get, p.split("."), params) for p in stage.get("params", [])]
            seen[name] = [values, [*map(content, stage.get("deps", []))]]
    return made, seen


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    workspace = create_workspace(tmp_path_factory.mktemp("inputs") / "study")
    root = workspace.root
    places = [(d, c, n) for d in "abc" for c in ("normal", "tumor") for n in range(3)]
    for seed, (domain, label, number) in enumerate(places):
        save(root / "raw" / domain / label / f"{label[0]}{number}.png", seed)
    save(root / "reference.png", 50)
    texts = {"weights.pt": "w", "ssl.pt": "s", "plugins/helper.py": "SCALE = 1"}
    for name, text in {**texts, "plugins/mine.py": RULE}.items():
        (root / name).write_text(text)
    add_dataset(workspace, "mine", root / "raw")
    yield workspace, observe(workspace, {}, ["mine", "demo"])
    load_plugins(None)


@pytest.fixture
def study(start, tmp_path):
    shutil.copytree(start[0].root, tmp_path / "study")
    return Workspace.at(tmp_path / "study")


def effect(before, after):
    rebuilt = {name for name, keys in after[0].items() if keys - before[0].get(name, set())}
    return rebuilt, {stage for stage, seen in after[1].items() if seen != before[1].get(stage)}


def test_every_setting_has_a_row():
    names = set()
    for name, value in Settings():
        names |= {f"{name}.{i}" for i, _ in value} if isinstance(value, BaseModel) else {name}
    assert {name for name in names if not name.startswith("resolution.")} == set(SETTINGS)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting(start, study, name):
    value, rebuilt, stages = SETTINGS[name]
    # Packing is given these two sections and nothing else.
    pack = {"shards": ["mine", "demo"], "simulator": ["demo"]}.get(name.partition(".")[0], [])
    after = observe(study, {name: value}, pack)
    assert effect(start[1], after) == (set(rebuilt.split()), set(stages.split()))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_a_file(start, study, name):
    change, rebuilt, stages = FILES[name]
    change(study.root)
    add_dataset(study, "mine", study.root / "raw")
    changed = file_digest(study.source("mine")) != file_digest(start[0].source("mine"))
    after = observe(study, {}, ["mine"] * changed)
    assert effect(start[1], after) == (set(rebuilt.split()), set(stages.split()))


@pytest.mark.slow
def test_a_slides_other_files(study, tmp_path):
    scans = tmp_path / "scans"
    shutil.copytree(Path(__file__).parent / "sources/slide_cases/dicom-rescanned", scans)

    def added():
        add_dataset(study, "mine", next(scans.glob("*.csv")), tile=32, size=16, min_tissue=0)
        return observe(study, {}, ["mine"])

    before = added()
    shutil.copy(scans / "rescan" / "level0.dcm", scans / "x")  # the manifest names level1.dcm
    assert effect(before, added()) == (set(f"fingerprint {DATA}".split()), set(REPACKS.split()))


def test_a_shard_size_that_cuts_alike_repacks_the_same_bytes(start, study):
    rebuilt, stages = effect(start[1], observe(study, {"shards.patches": 9}, ["mine", "demo"]))
    assert (rebuilt, stages) == (set(), {"check", "simulate", "pack", "subsample"})


def test_the_device_and_threads_are_in_no_key(start, study, monkeypatch):
    import torch

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setenv("OMP_NUM_THREADS", "64")
    assert effect(start[1], observe(study, {}, [])) == (set(), set())
