"""`histodg upgrade` on the workspaces of earlier releases. test_release.py runs what it leaves."""

import pytest
from released import RELEASES, released_workspace

from histodg._util.files import digest
from histodg._util.git import git
from histodg._util.yaml_text import parse_yaml, read_yaml
from histodg.config import load_settings
from histodg.errors import UserError
from histodg.migrations.settings import (
    REPLACED_BY_ROBUST,
    _names,
    _with_setting,
    released_edition,
    released_files,
)
from histodg.shards.current import why_stale
from histodg.workspace import upgrade
from histodg.workspace.template import (
    EDITIONS_FILE,
    PIPELINE_FILES,
    Editions,
    maintained_files,
    require_upgraded,
    template_files,
)
from histodg.workspace.upgrade import upgrade_workspace

OWN_STAGE = "stages:\n  mine:\n    cmd: echo mine\n\n"


@pytest.fixture
def study(tmp_path):
    return released_workspace(tmp_path)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


def contents(study):
    names = git(study.root, "ls-files", "--cached", "--others", "--exclude-standard").splitlines()
    return {
        name: (study.root / name).read_bytes() for name in names if (study.root / name).exists()
    }


def test_the_shipped_base_is_what_the_release_wrote(study):
    for name, text in released_files("0.1.0").items():
        assert name == "params.yaml" or (study.root / name).read_text() == text


@pytest.mark.slow
def test_an_upgrade_gives_the_template_and_the_same_settings_and_is_idempotent(study):
    before, settings = contents(study), load_settings(study.params)
    planned = upgrade_workspace(study, dry_run=True)
    assert contents(study) == before
    assert upgrade_workspace(study).changes == planned.changes
    for name, text in maintained_files().items():
        assert (study.root / name).read_text() == text
    settings.hparams["head_lr"] = None  # listed, so that DVC's -S takes it, and left unset
    added = {"resolution", "defaults", "preset_wins"}
    assert load_settings(study.params).model_dump(exclude=added) == settings.model_dump(
        exclude=added
    )
    assert not (study.root / "stages" / "common.py").exists()
    offered = _names(parse_yaml(template_files(("params.yaml",))["params.yaml"]))
    assert {n for n in offered if "simulator." not in n} <= set(_names(read_yaml(study.params)))
    lines = iter(study.params.read_bytes().splitlines())
    made_null = tuple(f"  {name.partition('.')[2]}:".encode() for name in REPLACED_BY_ROBUST)
    kept = [line for line in before["params.yaml"].splitlines() if not line.startswith(made_null)]
    assert all(line in lines for line in kept)
    assert why_stale(study, "synthetic") is None
    assert not git(study.root, "ls-files", "--others", "--exclude-standard")

    after = contents(study)
    assert str(upgrade_workspace(study)) == "The workspace is up to date."
    assert contents(study) == after


def test_each_file_that_changed_since_815560d_has_its_base_shipped(tmp_path):
    study = released_workspace(tmp_path, "815560d")
    held = Editions.read(study.root / EDITIONS_FILE).files
    for name, text in template_files(PIPELINE_FILES).items():
        if name in held and held[name] != digest(text):  # A new file has no base.
            assert released_edition(name, held[name]), name


@pytest.mark.slow
def test_a_stage_of_the_users_survives_with_the_module_that_it_imports(tmp_path):
    study = released_workspace(tmp_path, "815560d")
    edit(study.root / "dvc.yaml", "stages:\n", OWN_STAGE)
    (study.root / "stages" / "mine.py").write_text("from stages.common import stage\n")
    upgrade_workspace(study)
    template = maintained_files()["dvc.yaml"]
    assert (study.root / "dvc.yaml").read_text() == template.replace("stages:\n", OWN_STAGE, 1)
    assert (study.root / "stages" / "common.py").is_file()


@pytest.mark.slow
@pytest.mark.parametrize("release", RELEASES)
def test_an_old_stage_asks_for_the_upgrade(tmp_path, shell, release):
    study = released_workspace(tmp_path, release)
    for stage in ("check", "report"):
        output = shell("python", "-m", f"stages.{stage}", cwd=study.root, fails=True)
        assert "Run `histodg upgrade`" in output and "Traceback" not in output


def test_a_new_workspace_is_up_to_date_whatever_its_user_edits(workspace):
    edit(workspace.root / "dvc.yaml", "stages.train", "stages.mine")
    assert upgrade_workspace(workspace).changes == []
    require_upgraded(workspace)


def test_edits_are_merged_and_a_readme_is_left(study, monkeypatch):
    old = released_files("0.1.0")
    new = {name: old[name] + "# new\n" for name in ("dvc.yaml", ".gitignore")} | {"README.md": "x"}
    monkeypatch.setattr(upgrade, "maintained_files", lambda: new)
    own = old["dvc.yaml"].replace("stages:\n", OWN_STAGE)
    (study.root / "dvc.yaml").write_text(own, newline="\r\n")
    (study.root / ".gitignore").write_text(old[".gitignore"] + "/mine\n")
    (study.root / "README.md").write_bytes("Zürich".encode("cp1252"))
    assert "dvc.yaml, keeping your edits" in str(upgrade_workspace(study))
    found = contents(study)
    assert found["dvc.yaml"] == f"{own}# new\n".replace("\n", "\r\n").encode()
    assert found[".gitignore"].endswith(b"/mine\n# new\n") and found["README.md"] == b"Z\xfcrich"
    assert upgrade_workspace(study).changes == []


@pytest.mark.slow
def test_a_conflict_changes_nothing_until_forced_and_then_loses_nothing(study, monkeypatch):
    new = released_files("0.1.0")["dvc.yaml"].replace("stages.train", "stages.new")
    monkeypatch.setattr(upgrade, "maintained_files", lambda: {"dvc.yaml": new, "README.md": "x"})
    edit(study.root / "dvc.yaml", "stages.train", "stages.mine")
    (study.root / "dvc.yaml.orig").write_text("earlier")
    before = contents(study)
    assert "conflict  dvc.yaml" in str(upgrade_workspace(study, dry_run=True))
    with pytest.raises(UserError, match=r"(?s)stages.mine.*edits to dvc.yaml cannot be kept"):
        upgrade_workspace(study)
    assert contents(study) == before
    assert upgrade_workspace(study, force=True).backups == ["dvc.yaml.orig1"]
    assert contents(study)["dvc.yaml.orig1"] == before["dvc.yaml"]
    assert (study.root / "dvc.yaml").read_text() == new


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        (
            "a:\n    x: null  # mine\n\n# on b\nb: 1",
            "a:\n    x: null  # mine\n    y: f1\n\n# on b\nb: 1\n",
        ),
        ("a:\n  w: 1\n\n# x\n  x: 1\n", "a:\n  w: 1\n\n# x\n  x: 1\n  y: f1\n"),
        ("a:\nb: 1\n", "a:\n  y: f1\nb: 1\n"),
        ("b: 1\n", "b: 1\n\na:\n  y: f1\n"),
        ("a: {x: 1}  # mine\n", "a: {x: 1, y: f1} # mine\n"),
    ],
)
def test_a_setting_joins_its_section(params, expected):
    assert _with_setting(params, "a.y", "f1") == expected
