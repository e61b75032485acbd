"""A run's record holds its resolved settings, and no absolute path."""

import pytest
from small import REPOSITORY, settings_with, train
from small_vits import write_vit

from histodg.errors import UserError
from histodg.planning.checks import check_settings
from histodg.planning.specs import plan_runs
from histodg.runs.record import RunRecord
from histodg.runs.store import StoredRun


def test_a_stored_record_of_format_3_opens_and_keeps_its_key():
    record = RunRecord.read(REPOSITORY / "tests" / "stored" / "format-3" / "record.json")
    assert (record.format, record.spec.key) == (3, "d6a16a7d1745281f")
    assert record.settings["train.steps"] == 6 and record.settings["hparams.batch_size"] == 5
    assert record.components.versions["backbone tiny"] == "1"


@pytest.mark.slow
def test_a_backbone_outside_the_workspace_keeps_its_key_and_not_its_path(packed, tmp_path):
    changes = {"train": {"backbone": str(write_vit(tmp_path / "phikon-copy", "timm")), "steps": 2}}
    planned = plan_runs(settings_with(**changes), packed)[0]
    record, _ = train(packed, **changes)
    assert str(tmp_path) in planned.protocol.backbone
    assert str(tmp_path) not in StoredRun.of(packed, planned.key).record.read_text()
    assert record.spec.key == planned.key and record.spec.trains_like(planned)
    assert record.backbone == record.settings["train.backbone"]
    assert record.backbone.startswith("phikon-copy#")


def test_a_methods_name_cannot_hold_an_absolute_path(packed):
    with pytest.raises(UserError, match="holds an absolute path"):
        check_settings(settings_with(algorithms=["ERM+resnet18:/home/ann/weights.pt"]), packed)
