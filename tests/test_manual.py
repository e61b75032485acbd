"""The manual: its reference is current, its links hold, and its notebook runs."""

import re
import shlex
import sys
from pathlib import Path

import pytest
from typer.main import get_group

import histodg
from histodg._util.git import git
from histodg.cli import app

REPOSITORY = Path(__file__).parent.parent
DOCS = REPOSITORY / "docs"
AT_THE_ROOT = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
PAGES = [*(REPOSITORY / name for name in AT_THE_ROOT), *sorted(DOCS.rglob("*.md"))]
TEXTS = {page: page.read_text("utf-8") for page in PAGES}
WRITTEN = {page: text for page, text in TEXTS.items() if not text.startswith("<!-- Generated")}


@pytest.mark.slow
def test_the_generated_reference_is_current(tmp_path, shell):
    shell(sys.executable, "-m", "docs.generate", tmp_path, cwd=REPOSITORY)
    fresh = {DOCS / "reference" / page.name: page.read_text("utf-8") for page in tmp_path.iterdir()}
    assert fresh.keys() == TEXTS.keys() - WRITTEN.keys()
    stale = [page.name for page, text in fresh.items() if text != TEXTS[page]]
    assert not stale, "Run `make reference`."


def test_the_reference_has_every_name_of_the_package_root():
    text = TEXTS[DOCS / "reference" / "api.md"]
    assert [name for name in histodg.__all__ if f"from histodg import {name}`" not in text] == []


def test_the_site_builds_with_every_page_and_no_broken_link(tmp_path, shell):
    shell(sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path, cwd=REPOSITORY)
    assert len(list(tmp_path.rglob("index.html"))) == len(PAGES)
    assert "Your own study" in (tmp_path / "index.html").read_text("utf-8")


def test_the_readme_leads_to_every_page():
    linked = re.findall(r"\]\(([^)#]+\.md)", TEXTS[PAGES[0]])
    assert {REPOSITORY / path for path in linked} == set(PAGES[1:])


def test_the_examples_use_commands_and_options_that_exist():
    commands = get_group(app).commands
    text = "\n".join(WRITTEN.values()).replace("\\\n", " ")
    lines = re.findall(r"^histodg .*", "".join(re.findall(r"```sh\n(.*?)```", text, re.S)), re.M)
    assert len(lines) > 50
    for line in lines:
        _, name, *words = shlex.split(line.partition("&&")[0], comments=True)
        known = {option for parameter in commands[name].params for option in parameter.opts}
        assert {word for word in words if word.startswith("-")} <= known, line


def test_the_code_names_only_pages_that_exist():
    if not (REPOSITORY / ".git").exists():
        pytest.skip("not a git checkout")
    released = ":!histodg/migrations/released"
    named = git(REPOSITORY, "grep", "-ohE", r"docs/[a-z/-]+\.md", "--", ".", released).split()
    assert named and [path for path in named if not (REPOSITORY / path).is_file()] == []


@pytest.mark.slow
def test_the_notebook_leads_from_features_to_a_verdict_and_a_model(tmp_path, monkeypatch):
    import nbformat
    from nbclient import execute

    for name in ("TMPDIR", "IPYTHONDIR", "JUPYTER_RUNTIME_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    notebook = nbformat.read(DOCS / "example.ipynb", as_version=4)
    nbformat.validate(notebook)
    notebook.cells.append(nbformat.v4.new_code_cell("assert evaluation.scores.auroc[0] > 0.8"))
    execute(notebook, cwd=str(tmp_path))
    printed = [out.get("text", "") for cell in notebook.cells for out in cell.get("outputs", [])]
    assert re.search(r"Verdict on example.*synthetic.*histodg fit", "".join(printed), re.S)
    (saved,) = tmp_path.glob("*/model.safetensors")
    assert histodg.load_model(saved).classes == ["normal", "tumor"]
