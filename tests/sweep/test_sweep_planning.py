"""What `histodg sweep` plans and refuses, before any work."""

import re

import pytest
from sweep_support import copy_of
from typer.testing import CliRunner

from histodg._util.yaml_text import parse_changes, parse_choices
from histodg.cli import app
from histodg.dataset import Recipe
from histodg.errors import UserError
from histodg.hyperparameters import draw_values
from histodg.planning.applicability import resolve_methods
from histodg.sweep.request import make_request
from histodg.sweep.slurm import parse_minutes


@pytest.fixture
def sweep(workspace, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda *words: CliRunner().invoke(app, ["sweep", *words], catch_exceptions=False).output


@pytest.mark.slow
def test_the_papers_plan_needs_no_data(sweep, workspace):
    assert "180 experiments, 7560 runs" in sweep("--preset", "paper", "--dry-run")
    assert not workspace.local.exists()


def test_options_narrow_and_widen_the_preset(sweep):
    narrow = ("--preset", "paper", "--dry-run", "-d", "histopantum", "-a", "ERM,erm,CORAL")
    assert "2 experiments, 72 runs" in sweep(*narrow)
    assert "2 experiments, 60 runs" in sweep(*narrow, "--trials", "1", "--leave-one-domain-out")


def test_a_preset_fills_what_params_and_changes_leave_open(workspace, capsys):
    workspace.params.write_text(
        workspace.params.read_text().replace(" dropout: null", " dropout: 0.1")
    )
    changes = parse_changes(["train.steps=10", "+hparams.weight_decay=1e-5"])
    settings = make_request(workspace, "paper", changes=changes).settings

    assert (settings.train.steps, settings.train.backbone) == (10, "resnet50.tv_in1k")
    assert (settings.split.by, settings.report.select_by, settings.report.part) == (
        "patch",
        "own",
        "in",
    )
    drawn = {
        resolved.method.name: draw_values(resolved.space(Recipe()), 0, 0, settings.fixed_hparams)
        for resolved in resolve_methods(settings, workspace)
    }
    assert len(drawn) == 30 and settings.report.metric is None
    assert drawn["ERM"]["dropout"] == 0.1 and "sets hparams.dropout," in capsys.readouterr().err
    assert (drawn["ERM"]["lr"], drawn["ERM"]["weight_decay"]) == (5e-5, 1e-5)
    assert drawn["ARM"]["train_context"] is drawn["SelfReg"]["train_projector"] is False


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-a ERM,CORL", "Did you mean 'CORAL'"),
        ("-d demo,demo_smal", "Did you mean 'demo_small'"),
        ("-d dmo --dry-run", "Did you mean 'demo'"),
        ("--preset paper", "`histodg add` registers another"),
        ("--preset papers", "Did you mean 'paper'"),
        ("-S train.step=3", "Did you mean 'train.steps'"),
        ("-S hparams.lrr=3", "Did you mean 'lr'"),
        ("-a ERM -S hparams.penalty_weight=3", "hparams.penalty_weight would change nothing"),
        ("-a ERM -S search.tau.uniform=[0,1] --dry-run", "search.tau would change nothing"),
        ("-S train.steps", "NAME=VALUE"),
        ("-S train.views.first=1", "not a section"),
        ("-S algorithms=[ERM", "not valid YAML"),
        ("-S simulator.sites=5", "in params.yaml, not with -S"),
        ("-S report.selection=leave-one-domain-out", "Add --leave-one-domain-out"),
        ("-S algorithms=ERM,CORAL", "-S 'algorithms=[ERM,CORAL]'"),
        ("-S domains.test=site_a,site_b", "-S 'domains.test=[site_a,site_b]'"),
        ("-S search.batch_size.choice=16,32", "-S 'search.batch_size.choice=[16,32]'"),
        ("-S train.processes=1,2", "does not change a result"),
        ("-S train.steps=10,none", "train.steps cannot be 'none'"),
        ("-S train.steps=10,20 --screen", "under one setting"),
        ("--queue --slurm", "not both"),
        ("--queue", "path has accents"),
        ("--partition gpu", "need --slurm"),
        ("--slurm --time soon", "--time takes minutes"),
    ],
)
def test_a_wrong_request_is_refused_before_any_work(sweep, workspace, arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        sweep(*arguments.split())
    assert not workspace.local.exists() and not (workspace.root / "data" / "shards").exists()


def test_a_comma_outside_brackets_and_quotes_sweeps(sweep):
    assert parse_choices(["a=x.pt,r50:b/c.pt", "b=[1,2],[3]", "c='p,q'", "d={u: [0, 1]}"]) == {
        "a": ["x.pt", "r50:b/c.pt"],
        "b": [[1, 2], [3]],
        "c": ["p,q"],
        "d": [{"u": [0, 1]}],
    }
    both = ("-S", "train.backbone=tiny,resnet18.a1_in1k", "-S", "train.steps=10,20,30")
    assert "6 experiments, 24 runs" in sweep("-a", "ERM", *both, "--dry-run")
    assert "2 experiments, 8 runs" in sweep("-S", "algorithms=[ERM],[CORAL]", "--dry-run")
    with pytest.raises(UserError, match="only a sweep takes several"):
        parse_changes(["train.backbone=a,b"])


def test_the_wilds_preset_trains_once_a_draw_and_trial(sweep, workspace):
    assert "2 experiments, 18 runs" in sweep("--preset", "wilds", "-a", "ERM,CORAL", "--dry-run")
    settings = make_request(workspace, "wilds").settings
    assert [[name[-1] for name in names] for names in settings.domains.by_role.values()] == [
        ["0", "3", "4"],
        ["1"],
        ["2"],
    ]
    assert settings.report.metric == settings.report.select_by == "accuracy"


def test_time_limits_are_read_as_slurm_writes_them():
    assert [parse_minutes(text) for text in ("90", "1:30:00", "2-00:05:00")] == [90, 90, 2885]


@pytest.mark.slow
def test_an_estimate_covers_what_is_missing_and_trains_nothing(undisturbed, tmp_path, shell):
    workspace = copy_of(undisturbed, tmp_path)
    before = sorted(workspace.local.rglob("*"))
    output = shell("histodg", "sweep", "-a", "ERM,VREx", "--estimate", cwd=workspace.root)

    assert "2 experiments, 6 runs: 3 finished, 3 to train" in output
    assert re.findall(r"^demo\s+(\w+)\s+\d+:\d\d:\d\d\s+[\d.]+ MB", output, re.MULTILINE) == [
        "VREx"
    ]
    assert sorted(workspace.local.rglob("*")) == before
