"""The verdict's command must plan the very training that was judged."""

import shlex

import pytest
from fake_runs import record_of
from small_bags import bag_settings, bag_workspace

from histodg.analysis.results import Results
from histodg.config import load_settings
from histodg.planning.recorded_settings import settings_of_run
from histodg.planning.specs import plan_runs
from histodg.runs.collection import Batch, Gathered
from histodg.runs.finder import RunFinder
from histodg.sweep.fit_command import fit_command
from histodg.sweep.history import latest_batch
from histodg.sweep.plan import Sweep
from histodg.sweep.work_list import Experiment

CHANGES = [
    [],
    ["train.frozen=true", "train.steps=50", "split.validation=0.3"],
    ["train.eval_every=7", "hparams.lr=1e-05", "hparams.penalty_weight=3.0", "sweep.draws=2"],
    ["domains.train=[site_a,site_b]", "domains.test=[site_c]"],
]
SEARCH = ['search.lr={"pow10": [-3.0, -2.0]}', "sweep.draws=2"]
SOURCES = ["record", "saved sweep", "old record alone"]


def command_for(workspace, usual, changes, source, method="CORAL"):
    """The command's settings, its warnings, and whether it plans the runs that were judged."""
    swept = load_settings(workspace.params, [f"algorithms=[{method}]", *changes])
    specs = plan_runs(swept, workspace)
    records = [record_of(spec, []) for spec in specs]
    if source == "record":
        for record in records:
            record.settings = settings_of_run(swept, record.spec, record.backbone)
    experiments = [Experiment.of("demo", method, {spec.name: spec.key for spec in specs}, swept)]
    sweep = Sweep(params=swept.model_dump_json(), baseline="", snapshot="", experiments=experiments)
    saved = [sweep] if source == "saved sweep" else []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("histodg.migrations.records.read_sweeps", lambda plans: saved)
        settings = load_settings(workspace.params, usual)
        results = Results(Gathered(records), swept.report)
        command, warnings = fit_command(workspace, settings, results, "demo", method)
    words = shlex.split(command.replace(" -d ", " -S dataset="))
    assert words[:3] + words[3::2] == ["histodg", "fit", method, *["-S"] * len(words[4::2])]
    again = load_settings(workspace.params, [*usual, f"algorithms=[{method}]", *words[4::2]])
    return words[4::2], warnings, plan_runs(again, workspace) == specs


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("changes", CHANGES)
def test_the_command_names_just_what_differs_from_params(packed, changes, source):
    named, warnings, same_runs = command_for(packed, [], changes, source)
    assert (sorted(named), warnings, same_runs) == (sorted(changes), [], True)


@pytest.mark.parametrize("source", SOURCES)
def test_what_params_has_gained_since_is_undone(packed, source):
    since = ["dataset=other", "hparams.lr=0.1", "train.eval_every=9", "domains.test=[site_a]"]
    named, warnings, same_runs = command_for(packed, since, ["sweep.draws=2"], source)
    assert ("hparams.lr=null" in named, warnings, same_runs) == (True, [], True)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("changes", [[], ["train.steps=320", "train.borders=black"]])
def test_robust_needs_only_what_the_user_set(packed, changes, source):
    named, warnings, same_runs = command_for(packed, [], changes, source, "Robust")
    assert (sorted(named), warnings, same_runs) == (sorted(changes), [], True)


def test_search_ranges_are_recorded_or_saved_or_else_warned_of(packed):
    for source in SOURCES[:2]:
        assert command_for(packed, [], SEARCH, source) == (SEARCH, [], True)
    assert command_for(packed, SEARCH, [], "record") == (
        ["search.lr=null", "sweep.draws=1"],
        [],
        True,
    )
    _, (warning,), same_runs = command_for(packed, [], SEARCH, "old record alone")
    assert ("may not train CORAL just as it was judged" in warning, same_runs) == (True, False)


def test_settings_of_pixels_are_not_named_for_stored_features(tmp_path):
    workspace, swept = bag_workspace(tmp_path / "bags"), bag_settings(frozen=True, views=1)
    records = [record_of(spec, []) for spec in plan_runs(swept, workspace)]
    for record in records:
        record.settings = settings_of_run(swept, record.spec, record.backbone)
    usual = swept.changed({"train.frozen": False, "train.backbone": "tiny", "train.steps": 9})
    results = Results(Gathered(records), swept.report)
    command = fit_command(workspace, usual, results, "slides", "ERM")
    assert command == ("histodg fit ERM -S train.steps=4", [])


def test_only_the_datasets_own_records_are_read_for_its_latest_sweep(packed, monkeypatch):
    (spec, *_) = plan_runs(load_settings(packed.params), packed)
    batch = Batch(1, [{spec.name: spec.key}, {"demo_small/ERM/site_a-draw0-trial0": "other"}])
    read = []

    def records(finder, keys):
        read.extend(keys)
        return [record_of(spec, [])]

    monkeypatch.setattr("histodg.sweep.history.read_history", lambda *_: [batch])
    monkeypatch.setattr(RunFinder, "records", records)
    assert latest_batch(packed, "demo")[0] is batch and read == [spec.key]
