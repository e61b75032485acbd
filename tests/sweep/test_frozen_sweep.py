import csv
import shutil

import pytest
from sweep_support import copy_of, results, stages_run

from histodg.runs.experiments import experiment_names
from histodg.runs.restoring import restore_outputs

pytestmark = pytest.mark.slow

FROZEN = ("-S", "train.frozen=true", "-S", "train.views=1")


def test_a_frozen_sweep_is_marked_and_its_features_travel_without_shards(prepared, tmp_path, shell):
    workspace = copy_of(prepared, tmp_path)

    def run(*command):
        return shell(*command, cwd=workspace.root)

    output = run("histodg", "sweep", "-a", "ERM,ARM,StainAug", "--workers", "2", *FROZEN)
    assert "ARM needs pixels" in output and "6 runs: 6 finished" in output
    assert "dvc push" not in output and "Running stage" not in output
    swept = results(workspace)

    # What `dvc gc` takes of the experiments comes back from the stores.
    cache = workspace.root / ".dvc" / "cache" / "files"
    before = set(cache.rglob("*.dir"))
    run("dvc", "gc", "--workspace", "--force")
    assert len(before - set(cache.rglob("*.dir"))) >= 4
    assert restore_outputs(workspace) == 2 and restore_outputs(workspace) == 0

    output = " ".join(run("histodg", "report", "--out", "report").split())
    assert "demo (synthetic, frozen backbone)" in output and "ARM: not applicable" in output
    for table in (workspace.root / "report" / "tables").glob("[!.]*"):
        holds_scores = table.stem not in ("demo-cohort", "demo-predictions")
        assert ("frozen" in table.read_text()) == holds_scores, table.name

    (name,) = (name for name in experiment_names(workspace.root) if "StainAug" in name)
    run("dvc", "exp", "apply", name)
    assert len(list(workspace.features.glob("*.safetensors"))) == 6
    assert len(list(workspace.metrics.glob("predictions/demo/StainAug/*.parquet"))) == 3
    assert stages_run(run("dvc", "repro", "report")) == []
    with (workspace.metrics / "table.csv").open() as file:
        assert {row["backbone"] for row in csv.DictReader(file)} == {"frozen"}

    # What a colleague has after pulling the index and the features alone.
    shutil.rmtree(workspace.root / "data" / "shards")
    shutil.rmtree(workspace.local)
    changed = workspace.params.read_text().replace("[StainAug", "[CORAL+StainAug, StainAug")
    workspace.params.write_text(changed)
    output = run("dvc", "repro", "--single-item", "embed", "train")
    assert "Embedded" not in output and "3 to train" in output
    assert swept.items() < results(workspace).items()
