"""The commands that a user types, from an installed wheel, through DVC and torchrun."""

import csv
import json
import os
import re
import signal
import subprocess
import sys
import time
import zipfile

import numpy as np
import psutil
import pytest
import timm
import torch
from ruamel.yaml import YAML
from safetensors.torch import load_file, save_file
from small import REPOSITORY, packed_workspace, result_of, settings_with, train, with_own_store

from histodg.planning.specs import plan_runs
from histodg.runs.predictions import probabilities_of, read_predictions
from histodg.runs.store import StoredRun
from histodg.sources.simulator import Simulator
from histodg.workspace.template import PIPELINE_FILES, STARTING_FILES, create_workspace

pytestmark = pytest.mark.slow


def write_params(root, **changes):
    YAML().dump(
        settings_with(**changes).model_dump(mode="json", exclude={"resolution"}),
        root / "params.yaml",
    )


@pytest.fixture(scope="module")
def lab(tmp_path_factory, shell):
    """A workspace made by the built wheel, after its first `dvc repro`, and a way to work in it."""
    folder = tmp_path_factory.mktemp("lab")
    shell(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, REPOSITORY)
    zipfile.ZipFile(next(folder.glob("*.whl"))).extractall(folder / "site")
    installed, root = {"PYTHONPATH": str(folder / "site")}, folder / "my work"
    shell("python", "-m", "histodg", "init", root, cwd=folder, env=installed)
    for pattern in (*PIPELINE_FILES, *STARTING_FILES, "stages/*.*"):
        for file in REPOSITORY.glob(pattern):
            assert (root / file.relative_to(REPOSITORY)).read_bytes() == file.read_bytes()

    def run(*command, fails=False):
        return shell(*command, cwd=root, env=installed, fails=fails)

    assert str(folder / "site") in run("python", "-c", "import histodg; print(histodg.__file__)")
    write_params(root, algorithms=["ERM", "Macenko"])
    run.root, run.first_output = root, run("dvc", "repro")
    run("git", "add", "--all")
    run("git", "commit", "--message", "Run the demo")
    return run


def table_of(root):
    return list(csv.DictReader((root / "metrics" / "table.csv").read_text().splitlines()))


def test_repro_prints_and_writes_the_table_and_then_has_nothing_to_do(lab):
    assert "demo (synthetic)" in lab.first_output
    rows = table_of(lab.root)
    assert ",".join(rows[0]) == (
        "dataset,algorithm,domain,accuracy,accuracy_se,f1,f1_se,"
        "balanced_accuracy,balanced_accuracy_se,auroc,auroc_se,score,score_se"
    )
    domains = ["site_a", "site_b", "site_c", "average", "overall"]
    assert sorted((row["algorithm"], row["domain"]) for row in rows) == sorted(
        (algorithm, domain) for algorithm in ("ERM", "Macenko") for domain in domains
    )
    record = json.loads((lab.root / "metrics/runs/demo/ERM/site_b-draw0-trial0.json").read_text())
    (row,) = [r for r in rows if (r["algorithm"], r["domain"]) == ("ERM", "site_b")]
    assert float(row["f1"]) == pytest.approx(record["held_out"]["site_b"]["f1"], abs=1e-6)
    assert re.findall("Running stage '(.*)'", lab("dvc", "repro")) == ["watch"]
    lab("dvc", "plots", "show")
    assert "Macenko" in (lab.root / "dvc_plots" / "index.html").read_text()


def test_a_wrong_name_stops_an_experiment_before_any_work(lab):
    output = lab("dvc", "exp", "run", "--temp", "-S", "dataset=demo_smal", fails=True)
    assert "Did you mean 'demo_small'?" in output
    assert re.findall("Running stage '(.*)'", output) == ["check"]
    assert "Traceback" not in output


def test_own_patches_are_added_benchmarked_and_compared(lab, tmp_path):
    simulator = Simulator(settings_with(simulator={"seed": 5}).simulator)
    for domain in simulator.info.domains:
        for number, patch in enumerate(simulator.patches_of(domain)):
            file = tmp_path / domain / patch.label / f"{number}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(patch.image)
    assert "site_c" in lab("histodg", "add", "mine", tmp_path)
    settings = ["dataset=mine_small", "algorithms=[macenko]", "hparams.batch_size=4"]
    output = lab("dvc", "exp", "run", "--temp", "-n", "own", *(f"-S{s}" for s in settings))
    assert "normalize@mine_small-macenko" in output
    changes = json.loads(lab("dvc", "metrics", "diff", "HEAD", "own", "--json"))
    assert list(changes) == ["metrics/summary.json"]
    assert changes["metrics/summary.json"]["accuracy"]["diff"] != 0
    changes_and_rest = json.loads(lab("dvc", "metrics", "diff", "HEAD", "own", "--all", "--json"))
    header, *rows = csv.reader(lab("dvc", "exp", "show", "--csv").strip().splitlines())
    # Only the summary is a metric: the runs' records would add hundreds of columns.
    summary = changes_and_rest["metrics/summary.json"]
    assert set(header[header.index("parent") + 1 :][: len(summary)]) == summary.keys()
    assert len(header) < 130
    assert [row[header.index("dataset")] for row in rows if row[0] == "own"] == ["mine_small"]


def test_overwritten_weights_and_references_are_noticed(tmp_path, shell):
    workspace = create_workspace(tmp_path / "workspace")
    weights, reference = tmp_path / "weights.safetensors", tmp_path / "reference.png"
    patches = Simulator(settings_with(simulator={"size": 64}).simulator).patches_of("site_a")
    for file, content in [(weights, b"one"), (reference, next(patches).image)]:
        file.write_bytes(content)
    write_params(
        workspace.root, train={"ssl_weights": str(weights)}, shards={"reference": str(reference)}
    )

    def repro():
        output = shell("dvc", "repro", "embed", cwd=workspace.root)
        return [stage.rpartition(":")[2] for stage in re.findall("Running stage '(.*)'", output)]

    assert {"normalize@demo-macenko", "embed"} <= set(repro())
    weights.write_bytes(b"another")
    assert repro() == ["watch", "embed"]
    reference.write_bytes(next(patches).image)
    assert repro() == ["watch", "normalize@demo-macenko", "embed"]


def test_two_processes_through_torchrun_train_a_resnet_as_one_does(tmp_path, shell):
    workspace = packed_workspace(tmp_path / "workspace")
    torch.manual_seed(0)
    network = timm.create_model("resnet18", zero_init_last=False)
    save_file(network.state_dict(), tmp_path / "resnet.safetensors")
    changes = {"backbone": str(tmp_path / "resnet.safetensors"), "steps": 2, "keep_weights": True}
    changes["precision"] = "float32"  # In bfloat16, rounding depends on each process's batch.
    write_params(workspace.root, algorithms=["CORAL"], train={**changes, "processes": 2})
    shell("python", "-m", "stages.train", cwd=workspace.root)
    alone = with_own_store(workspace, tmp_path / "alone")
    record, predictions = train(alone, algorithms=["CORAL"], train=changes)
    one, two = (StoredRun.of(place, record.spec.key) for place in (alone, workspace))

    assert two.finished().environment.processes == 2
    assert two.finished().checkpoints[0].losses == pytest.approx(record.checkpoints[0].losses, 1e-4)
    theirs = read_predictions(two.predictions)
    assert theirs["key"].equals(predictions["key"])
    assert np.abs(probabilities_of(theirs) - probabilities_of(predictions)).max() < 1e-3
    start, by_one, by_two = (
        torch.cat(
            [weights[prefix + name].flatten() for name, _ in network.layer1.named_parameters()]
        )
        for prefix, weights in [
            ("layer1.", network.state_dict()),
            *(("backbone.network.layer1.", load_file(run.weights)) for run in (one, two)),
        ]
    )
    assert (by_one - by_two).norm() < 0.01 * (by_one - start).norm()


def test_a_killed_rank_is_replaced_and_its_run_resumes(tmp_path, shell):
    workspaces = [packed_workspace(tmp_path / name) for name in ("calm", "killed")]
    changes = {"train": {"steps": 40, "eval_every": 5, "processes": 2}}
    for workspace in workspaces:
        write_params(workspace.root, **changes)
    specs = plan_runs(settings_with(**changes), workspaces[1])
    command = [sys.executable, "-m", "stages.train"]
    with subprocess.Popen(
        command, cwd=workspaces[1].root, stderr=subprocess.PIPE, text=True
    ) as stage:
        while not StoredRun.of(workspaces[1], specs[0].key).checkpoint.exists():
            assert stage.poll() is None, stage.stderr.read()
            time.sleep(0.005)
        ranks = psutil.Process(stage.pid).children(recursive=True)
        os.kill(ranks[-1].pid, signal.SIGKILL)
        errors = stage.communicate(timeout=300)[1]
    assert stage.returncode == 0
    assert "its worker ended with" in errors
    assert not psutil.wait_procs(ranks, timeout=60)[1]
    assert "resuming at step" in "".join(p.read_text() for p in workspaces[1].local.rglob("*.log"))
    shell(*command, cwd=workspaces[0].root)
    for spec in specs:
        calm, killed = (StoredRun.of(workspace, spec.key) for workspace in workspaces)
        assert result_of(killed.finished()) == result_of(calm.finished())
        assert killed.predictions.read_bytes() == calm.predictions.read_bytes()


def test_training_on_patches_leaves_out_the_slow_imports_that_it_does_not_need(tmp_path, shell):
    workspace = packed_workspace(tmp_path / "workspace")
    write_params(workspace.root, algorithms=["StainAug"])
    unneeded = ["dvc", "tiatoolbox", "torch._dynamo", "openslide", "scipy.fft", "requests"]
    script = (
        f"import runpy, sys; sys.modules |= dict.fromkeys({unneeded});"
        "runpy.run_module('stages.train', run_name='__main__')"
    )
    shell("python", "-c", script, cwd=workspace.root)
    assert len(list(workspace.metrics.glob("runs/demo/StainAug/*.json"))) == 3


def test_making_shards_does_not_import_torch(workspace, shell):
    write_params(workspace.root)
    script = (
        "import runpy, sys; sys.modules['torch'] = None;"
        "runpy.run_module(f'stages.{sys.argv.pop(1)}', run_name='__main__')"
    )
    for stage in ("simulate 1", "subsample 1 demo", "normalize 1 demo_small macenko"):
        shell("python", "-c", script, *stage.split())
    assert list(workspace.root.glob("data/shards/demo_small/macenko/*/*.tar"))
