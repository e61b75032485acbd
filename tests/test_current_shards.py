"""Shards count as current only on evidence."""

import pytest
from released import released_workspace

from histodg._util.yaml_text import edit_params
from histodg.config import ShardSettings
from histodg.errors import UserError
from histodg.shards.current import current_index, require_current, resharding_warning, why_stale
from histodg.sources.add import add_dataset
from histodg.workspace.upgrade import upgrade_workspace


@pytest.fixture
def study(tmp_path):
    workspace = released_workspace(tmp_path)
    upgrade_workspace(workspace)
    return workspace


def test_released_shards_are_current(study):
    require_current(study, "synthetic")
    assert "not been built" in why_stale(study, "synthetic_small")


def test_a_changed_source_setting_or_index_is_named(study):
    description = study.index("synthetic") / "dataset.json"
    description.chmod(0o644)
    description.write_text(description.read_text() + " ")
    assert "not the one that data/dvc.lock records" in why_stale(study, "synthetic")
    study.params.write_text(edit_params(study.params.read_text(), {"shards.jpeg_quality": 90}))
    assert "shards.jpeg_quality has changed" in why_stale(study, "synthetic")
    study.source("synthetic").write_text(study.source("synthetic").read_text() + " ")
    with pytest.raises(UserError, match=r"synthetic.json has changed.*histodg inspect synthetic"):
        require_current(study, "synthetic")


@pytest.mark.slow
def test_no_part_of_a_lock_vouches_for_shards_of_other_labels(study):
    lock = study.root / "data" / "dvc.lock"
    whole = lock.read_text().partition("  normalize@")[0]
    study.source("synthetic").write_text(study.source("synthetic").read_text() + " ")
    for length in range(0, len(whole), 3):
        lock.write_text(whole[:length])
        with pytest.raises(UserError, match=r"histodg inspect|git restore"):
            require_current(study, "synthetic")
    lock.unlink()
    assert "does not say" in why_stale(study, "synthetic")


def test_only_a_shard_size_that_cuts_differently_is_warned_of(packed):
    # 70 patches a domain make five shards of 14 at sizes from 14 to 17.
    warnings = {
        n: resharding_warning(packed, "demo", ShardSettings(patches=n)) for n in range(13, 19)
    }
    assert [n for n, warning in warnings.items() if warning] == [13, 18]
    assert "12 shards instead of 15" in warnings[18]
    assert "14 gives the same shards" in warnings[18]


@pytest.mark.slow
def test_new_labels_are_packed_though_the_lock_is_empty(study):
    manifest = study.root / "patches" / "manifest.csv"
    labels = current_index(study, "synthetic").patches.set_index("origin")["label"]
    text = manifest.read_text().replace("normal", "@").replace("tumor", "normal")
    manifest.write_text(text.replace("@", "tumor"))
    (study.root / "data" / "dvc.lock").write_text("")
    add_dataset(study, "synthetic", manifest)
    swapped = current_index(study, "synthetic").patches.set_index("origin")["label"]
    assert swapped.to_dict() == (1 - labels).to_dict()
    require_current(study, "synthetic")
