"""The watch stage notes installed code, so that `dvc repro` trains a mended plug-in again."""

import sys
import tomllib

import pytest
from small import REPOSITORY

from histodg.config import load_settings
from histodg.workspace.watched import write_digests


def noted(workspace):
    write_digests(workspace, load_settings(workspace.params))
    return (workspace.root / "data" / "watched" / "code").read_text()


@pytest.mark.parametrize("way", ["entry point", "import"])
def test_an_edit_to_a_package_is_noted_without_importing_it(workspace, tmp_path, monkeypatch, way):
    site = tmp_path / "site"
    (package := site / "lab_rules").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "helper.py").write_text("SCALE = -1")
    if way == "entry point":
        (metadata := site / "lab_rules-1.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: lab_rules\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[histodg.plugins]\nlab = lab_rules.rule\n")
    else:
        (workspace.plugins / "mine.py").write_text("from lab_rules.rule import Mine")
    monkeypatch.syspath_prepend(site)

    before = noted(workspace)
    assert noted(workspace) == before
    (package / "helper.py").write_text("SCALE = +1")
    assert noted(workspace) != before
    assert "lab_rules" not in sys.modules and str(tmp_path) not in before


def test_the_template_notes_this_release():
    release = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["version"]
    assert (REPOSITORY / "data/watched/code").read_text().endswith(f"\nhistodg {release}\n")
