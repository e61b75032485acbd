"""What `git add --all` stages in a workspace, and what DVC versions instead."""

import pytest
from small import use_tiny

from histodg._util.git import git, keep_out_of_git
from histodg.errors import UserError
from histodg.workspace.cache import version_with_dvc
from histodg.workspace.catalog import (
    require_shards_or_stages,
    stage_demo,
    staged_datasets,
    write_catalog,
)


def staged(workspace):
    git(workspace.root, "add", "--all")
    return set(git(workspace.root, "diff", "--cached", "--name-only", "-z").split("\0")) - {""}


def test_a_private_file_is_not_staged_and_neither_is_its_name(workspace):
    for name in ("TCGA-01 [a]*.csv", "#Zoë.csv ", "kept.csv", "TCGA-01 a.csv"):
        (workspace.root / name).write_text("patient")
    keep_out_of_git(workspace.root / "TCGA-01 [a]*.csv")
    keep_out_of_git(workspace.root / "#Zoë.csv ")
    assert staged(workspace) == {"kept.csv", "TCGA-01 a.csv"}


def test_files_outside_a_workspace_or_ignored_in_it_are_left_alone(workspace, tmp_path):
    (workspace.root / "dist").mkdir()
    files = [tmp_path / "model.safetensors", workspace.root / "dist" / "model.safetensors"]
    for file in files:
        file.write_text("weights")
    assert version_with_dvc(*files) == []
    assert staged(workspace) == set()


@pytest.mark.slow
def test_dvc_versions_a_model_that_git_had_and_restores_it_after_collecting(workspace, shell):
    (model := workspace.root / "modèle 1.safetensors").write_text("old")
    staged(workspace)
    model.write_text("weights")
    version_with_dvc(model)
    assert staged(workspace) == {".gitignore", "modèle 1.safetensors.dvc"}
    shell("dvc", "gc", "--workspace", "--force")
    model.unlink()
    shell("dvc", "checkout", model.name)
    assert model.read_text() == "weights"


def test_the_demo_has_stages_only_while_it_is_in_use(workspace):
    write_catalog(workspace, ["mine"])
    assert "demo" in staged_datasets(workspace)
    use_tiny(workspace.root, dataset="mine")
    write_catalog(workspace, ["mine"])
    assert staged_datasets(workspace) == ["mine", "mine_small"]
    with pytest.raises(UserError, match="histodg sweep -d demo"):
        require_shards_or_stages(workspace, "demo")
    stage_demo(workspace)
    assert staged_datasets(workspace) == ["demo", "demo_small", "mine", "mine_small"]


@pytest.mark.slow
def test_a_bare_pull_passes_when_only_some_shards_were_built(workspace, tmp_path, shell):
    use_tiny(workspace.root, **{"simulator.slides": 2, "simulator.patches": 2})
    shell("dvc", "remote", "add", "--default", "lab", tmp_path / "storage")
    shell("dvc", "repro", "data/dvc.yaml:simulate")
    shell("dvc", "push", "data/dvc.yaml")
    staged(workspace)
    git(workspace.root, "commit", "--message", "Share the shards")
    git(tmp_path, "clone", workspace.root, "clone")
    shell("dvc", "pull", cwd=tmp_path / "clone")
    assert len(list(tmp_path.glob("clone/data/shards/demo/original/*/*.tar"))) == 4
