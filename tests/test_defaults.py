"""Nulls in params.yaml take values that suit the dataset, and what the user sets wins."""

import numpy as np
import pytest
from PIL import Image

from histodg import Study, UserError
from histodg._util.yaml_text import edit_params, parse_yaml
from histodg.config import describe_defaults, load_settings, parse_settings
from histodg.migrations.settings import with_new_settings
from histodg.planning.resolved import ResolvedMethod
from histodg.sweep.plan import Sweep
from histodg.sweep.request import make_request
from histodg.workspace.template import create_workspace

DINO = "facebook/dinov2-small"
TRAINING = "train.backbone train.frozen train.input_size train.steps sweep.draws sweep.trials"
OLD_PARAMS = """\
dataset: mine
algorithms: [ERM, Robust]
sweep:
  draws: 1
  trials: 2
train:
  backbone: tiny  # paper: resnet50.tv_in1k
  frozen: false
  steps: {steps}
  borders: black
report:
  metric: null
  select_by: accuracy
"""


@pytest.fixture(scope="module")
def added(tmp_path_factory):
    """A new workspace to which the patches `mine` and then the features `bags` were added."""
    folder, random = tmp_path_factory.mktemp("added"), np.random.default_rng(0)
    tables = {"mine": ["path,domain,label,group"], "bags": ["path,domain,label,group"]}
    for number in range(18):
        row = f"{'abc'[number % 3]},{('normal', 'tumor')[number % 2]},p{number}"
        Image.fromarray(random.integers(256, size=(16, 16, 3), dtype="u1")).save(
            folder / f"{number}.png"
        )
        np.save(folder / f"{number}.npy", random.normal(size=(3, 8)).astype("f4"))
        tables["mine"].append(f"{number}.png,{row}")
        tables["bags"].append(f"{number}.npy,{row}")
    study = Study.create(folder / "study")
    for name, rows in tables.items():
        (folder / f"{name}.csv").write_text("\n".join(rows))
        study.add(name, folder / f"{name}.csv", synthetic=True)
    return study.workspace


def values(settings, names=TRAINING):
    return tuple(map(settings.value_of, names.split()))


def test_the_first_dataset_becomes_the_workspaces(added):
    settings = load_settings(added.params)
    assert settings.dataset == "mine"
    assert "Defaults for mine: algorithms=[ERM,Probe,CORAL," in describe_defaults(settings)
    assert f"Backbone: {DINO} at 112 px, frozen" in Study(added.root).plan()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, (DINO, True, 112, 250, 3, 3)),
        ({"dataset": "mine_small"}, (DINO, True, 112, 250, 3, 3)),
        ({"dataset": "demo"}, ("tiny", False, None, 320, 1, 1)),
        ({"dataset": "bags"}, (DINO, True, None, 100, 1, 3)),
        ({"train.backbone": "resnet18.a1_in1k"}, ("resnet18.a1_in1k", True, None, 250, 3, 3)),
        ({"train.backbone": "tiny"}, ("tiny", False, None, 320, 1, 3)),
        ({"train.frozen": False}, (DINO, False, 112, 5000, 1, 3)),
        ({"train.steps": 7, "sweep.trials": 1}, (DINO, True, 112, 7, 3, 1)),
        ({"dataset": "bags", "search.lr.pow10": [-3, -2]}, (DINO, True, None, 100, 3, 3)),
    ],
)
def test_nulls_follow_the_dataset_and_what_is_set(added, changes, expected):
    changed = load_settings(added.params).changed(changes)
    assert values(changed) == expected
    overrides = [f"{name}={value}" for name, value in changes.items()]
    assert load_settings(added.params, overrides) == changed


def test_the_measure_suits_the_data_and_selects(added):
    def measures(*overrides):
        report = load_settings(added.params, overrides).report
        return report.main_metric, report.selection_metric

    assert measures() == ("balanced_accuracy", "balanced_accuracy")
    assert measures("dataset=bags") == ("auroc", "auroc")
    assert measures("report.metric=f1") == ("f1", "f1")
    assert measures("dataset=bags", "report.select_by=f1") == ("auroc", "f1")


def test_a_stored_plan_resolves_each_dataset_as_its_request_did(added):
    request = make_request(added, datasets=["bags,mine"])
    kinds = request.settings.resolution.kinds
    sweep = Sweep(params=request.params, kinds=kinds, baseline="", snapshot="", experiments=[])
    stored = Sweep.model_validate_json(sweep.model_dump_json()).settings
    assert values(stored, "dataset train.steps") == ("bags", 100)
    assert stored.changed({"dataset": "mine"}) == request.on("mine")


@pytest.mark.parametrize("dataset", ["mine", "demo"])
def test_a_preset_never_trains_the_untrained_network_unasked(added, dataset):
    assert values(make_request(added, "frozen", [dataset]).settings) == (DINO, True, 112, 250, 3, 3)
    named = make_request(added, "frozen", [dataset], changes={"train.backbone": "tiny"})
    assert values(named.settings) == ("tiny", True, None, 250, 3, 3)


def test_robust_fine_tunes_unless_told_otherwise(added):
    def robust(*overrides):
        resolved = ResolvedMethod.of("Robust", load_settings(added.params, overrides), added)
        return resolved.train.frozen, resolved.train.steps, resolved.train.borders

    assert robust() == (False, 150, "mirror")
    assert robust("train.steps=160", "train.borders=black") == (False, 160, "black")
    assert robust("train.frozen=true") == (True, 150, "mirror")


@pytest.mark.parametrize(("steps", "of_robust"), [(160, 150), (320, 150), (1000, 1000)])
def test_an_upgraded_params_file_asks_for_the_runs_that_it_did(tmp_path, steps, of_robust):
    workspace = create_workspace(tmp_path / "study")
    upgraded = with_new_settings(OLD_PARAMS.format(steps=steps))
    assert with_new_settings(upgraded) == upgraded and "# paper: resnet50" in upgraded
    workspace.params.write_text(upgraded)
    settings = load_settings(workspace.params)
    assert values(settings) == ("tiny", False, None, steps, 1, 2)
    assert settings.report.metric is None
    robust = ResolvedMethod.of("Robust", settings, workspace).train
    assert (robust.backbone, robust.input_size, robust.steps) == (DINO, 112, of_robust)
    assert (robust.borders, robust.zero_head) == ("mirror", True)
    assert values(make_request(workspace, "frozen").settings) == ("tiny", True, None, 250, 3, 3)

    mine = settings.changed({"train.steps": 160, "train.borders": "black"})
    robust = ResolvedMethod.of("Robust", mine, workspace).train
    assert (robust.steps, robust.borders) == (160, "black")


def test_an_upgrade_leaves_a_new_params_file_alone(added):
    params = edit_params(added.params.read_text(), {"train.backbone": "tiny"})
    assert with_new_settings(params) == params


def test_a_wrong_name_in_defaults_is_refused():
    with pytest.raises(UserError, match=r"Did you mean 'train\.steps'"):
        parse_settings(parse_yaml("defaults: {train: {step: 3}}"))
