"""What other programs read: curves, a fold's samples, JSON, completions and requirements."""

import json
from importlib import metadata

import pytest
from small import settings_with, train, use_tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.data import DataLoader

from histodg import Study, UserError
from histodg.algorithms.distributed import World
from histodg.planning.specs import plan_runs
from histodg.shards.index import Location, read_index
from histodg.shards.loader import web_dataset
from histodg.training.fold_rows import rows_of_part
from histodg.training.runner import Runner
from histodg.workspace import requirements


@pytest.mark.slow
def test_tensorboard_reads_the_curves_and_finds_no_held_out_score(packed):
    record, _ = train(packed)
    (file,) = (packed.local / "curves").rglob("events.*")
    events = EventAccumulator(str(file.parent)).Reload()
    losses = events.Scalars("training/loss")
    assert [event.step for event in losses] == [2, 4, 6]
    assert [e.value for e in losses] == pytest.approx(
        [c.losses["loss"] for c in record.checkpoints]
    )
    assert {tag.split("/")[0] for tag in events.Tags()["scalars"]} == {"training", "validation"}


def about(dataset):
    return [sample[2] for sample in dataset]


@pytest.mark.slow
def test_a_fold_s_parts_are_those_that_its_runs_have(packed):
    settings, index = settings_with(), read_index(Location.of(packed, "demo"))
    data = Runner(settings, packed, World()).prepare(plan_runs(settings, packed)[0])[0].data
    sites, parts = index.description.info.domains, {}
    for part in ("training", "validation", "test"):
        rows = rows_of_part(packed, index, sites[0], part, 0)
        dataset = web_dataset(index, packed, sites, rows=rows, metadata=True, length=True)
        parts[part] = about(dataset)
        assert len(dataset) == len(parts[part])
    validated = {
        key for site in sites[1:] for key in index.patches["key"][data.validation_rows(site)]
    }
    assert {sample["key"] for sample in parts["validation"]} == validated
    assert {sample["site"] for sample in parts["test"]} == {sites[0]}
    patients = [{sample["patient"] for sample in part} for part in parts.values()]
    assert sum(map(len, patients)) == len(set.union(*patients)) == index.patches["group"].nunique()
    with pytest.raises(UserError, match="site_a"):
        rows_of_part(packed, index, "site_z", "test", 0)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
def test_ranks_share_the_samples_otherwise_in_each_epoch(packed, monkeypatch, workers):
    index, epochs = read_index(Location.of(packed, "demo")), []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        dataset = web_dataset(index, packed, ["site_a", "site_b"], bool, metadata=True)
        loader = DataLoader(dataset, batch_size=None, num_workers=workers)
        epochs.append([{sample["key"] for sample in about(loader)} for _ in range(2)])
    assert epochs[0][0] != epochs[0][1]
    for first, second in zip(*epochs, strict=True):
        assert len(first) == len(second) == 70 and not first & second


@pytest.mark.slow
def test_status_prints_json_and_the_shell_completes_commands(workspace, shell):
    use_tiny(workspace.root)
    printed = shell("sh", "-c", "histodg status --json 2> /dev/null")
    assert json.loads(printed) == Study(workspace.root).status().to_dict()
    typed = {"_HISTODG_COMPLETE": "complete_bash", "COMP_WORDS": "histodg au", "COMP_CWORD": "1"}
    assert shell("histodg", env=typed).split() == ["auto"]


def test_a_workspace_records_its_versions_unless_the_file_is_the_user_s(workspace):
    file = workspace.root / "requirements.txt"
    assert f"timm=={metadata.version('timm')}" in file.read_text().splitlines()
    file.write_text("mine\n")
    assert not requirements.write_requirements(workspace) and file.read_text() == "mine\n"


def test_the_requirements_name_the_commit_and_no_token():
    class Installed:
        def read_text(self, name):
            url = "https://secret@example.org/lab/histodg"
            return json.dumps({"url": url, "vcs_info": {"commit_id": "abc"}})

    line = requirements._own_line(Installed())
    assert line == "histodg @ git+https://example.org/lab/histodg@abc\n"
