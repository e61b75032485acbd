"""What one sweep plans must stand in one report. The specs here are the planner's own."""

import pytest
from fake_runs import record_of
from small import settings_with
from small_bags import bag_settings, bag_workspace

from histodg._util.yaml_text import edit_params
from histodg.algorithms import ALGORITHMS
from histodg.analysis.comparability import conflicts
from histodg.migrations.weights import complete_components
from histodg.models.pooling import AttentionPooling
from histodg.planning.parts import PARTS
from histodg.planning.resolved import ResolvedMethod, components_of
from histodg.planning.specs import plan_runs
from histodg.workspace import Workspace


def planned_records(workspace, settings):
    specs = plan_runs(settings, workspace)
    methods = {m: ResolvedMethod.of(m, settings, workspace) for m in {s.method for s in specs}}
    records = [record_of(spec, []) for spec in specs]
    for run in records:
        run.components = components_of(methods[run.spec.method], run.spec)
    return records


def refusals(workspace, settings, setting, values, compared=True):
    each = [settings.changed({setting: value}) for value in values]
    runs = [run for one in each for run in planned_records(workspace, one)]
    return [c.name for c in conflicts(runs, [setting] if compared else [])]


@pytest.mark.parametrize(
    "changes",
    [{}, {"train.frozen": True}, {"hparams.head_lr": 0.01}, {"train.frozen": None}],
    ids=str,
)
def test_all_methods_of_one_sweep_agree_with_or_without_recorded_components(packed, changes):
    parts = PARTS.keys() - {"LoRA", "Probe", "Spread", "SiteIntercepts"}
    methods = [*ALGORITHMS, *(f"CORAL+{part}" for part in sorted(parts)), "StainAug"]
    methods += ["Probe", "Probe+SiteIntercepts"]
    sweep = {"algorithms": [*methods, "Robust", "CORAL+Robust"], "sweep.draws": 2}
    runs = planned_records(packed, settings_with().changed(sweep | changes))
    assert conflicts(runs) == []
    assert conflicts([run.model_copy(update={"components": None}) for run in runs]) == []


@pytest.mark.parametrize("recorded", [True, False])
def test_overwritten_weights_part_two_methods(packed, tmp_path, recorded):
    backbone = {"train.backbone": f"resnet18:{tmp_path}/w.pt"}
    (tmp_path / "params.yaml").write_text(edit_params(packed.params.read_text(), backbone))

    def sweep(method):
        changes = {"algorithms": [method], **backbone}
        runs = planned_records(packed, settings_with().changed(changes))
        return runs if recorded else [r.model_copy(update={"components": None}) for r in runs]

    def differences(runs):
        runs = [run.model_copy() for run in runs]
        complete_components(Workspace.at(tmp_path), runs)
        return [conflict.name for conflict in conflicts(runs)]

    (tmp_path / "w.pt").write_text("first")
    erm = sweep("ERM")
    assert differences(erm + sweep("CORAL")) == []
    (tmp_path / "w.pt").write_text("second")
    assert differences(erm + sweep("CORAL")) == ["weights"]


@pytest.mark.parametrize(
    ("setting", "values"),
    [
        ("train.input_size", [16, 32]),
        ("train.standardize", ["backbone", "patch"]),
        ("train.frozen", [False, True]),
    ],
)
def test_a_setting_that_is_in_a_methods_version_can_be_compared(packed, setting, values):
    settings = settings_with(algorithms=["ERM", "Robust"])
    assert refusals(packed, settings, setting, values) == []
    refused = refusals(packed, settings, setting, values, compared=False)
    assert setting.removeprefix("train.") in refused and "version" not in refused


def test_a_recipe_has_an_input_size_for_each_backbone(packed):
    settings = settings_with(algorithms=["ERM", "Robust", "Robust+tiny"], train={"backbone": None})
    assert refusals(packed, settings, "train.steps", [6], compared=False) == []
    assert refusals(packed, settings, "train.input_size", [16, 32], False) == ["input_size"]


def test_poolings_and_lengths_can_be_compared_on_bags(tmp_path, monkeypatch):
    monkeypatch.setattr(AttentionPooling, "version", 2)
    workspace, settings = bag_workspace(tmp_path / "bags"), bag_settings(["ERM", "IB_IRM"])
    assert refusals(workspace, settings, "train.pooling", ["mean", "attention"]) == []
    assert refusals(workspace, settings, "train.steps", [50, 100]) == []
