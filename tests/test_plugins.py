import json
import re
import sys
import tomllib
from pathlib import Path

import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

from histodg._util.git import git
from histodg.algorithms import ALGORITHMS, contract
from histodg.cli import app
from histodg.errors import UserError
from histodg.models import BACKBONES
from histodg.models.pooling import POOLINGS
from histodg.plugins import load_plugins, loading, reload_plugins, untracked_plugins, version_of
from histodg.stain import STAINS
from histodg.workspace import Workspace

DOCS = Path(__file__).parent.parent / "docs"
GUIDE = "".join((DOCS / page).read_text("utf-8") for page in ("tutorial.md", "guides/plugins.md"))
EXAMPLES = dict(re.findall(r"```python\n# plugins/(\S+)\n(.*?)```", GUIDE, re.DOTALL))
WORST_CASE = EXAMPLES["worst_case.py"]
EDITED = WORST_CASE.replace("out.risks.max() - out.risk", "out.risks.max() - out.risks.min()")
COMMENTED = "# A note.\n\n" + WORST_CASE.replace("Penalizes the lead", "Punishes the lead")


@pytest.fixture(autouse=True)
def forget():
    """Unregisters what the test's plug-ins added: on request, and at the end."""
    load_plugins(None)
    before = [(registry, set(registry)) for registry in (ALGORITHMS, STAINS, BACKBONES, POOLINGS)]

    def unregister():
        for registry, names in before:
            for name in set(registry) - names:
                registry.remove(name)

    yield unregister
    unregister()


def with_plugins(folder, files):
    """Just enough of a workspace."""
    for name in ("params.yaml", "data/dvc.yaml", *(f"plugins/{file}" for file in files)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(files.get(name.removeprefix("plugins/"), ""), "utf-8")
    return Workspace.at(folder)


@pytest.fixture
def version_with(tmp_path, forget):
    def version(files):
        forget()
        load_plugins(with_plugins(tmp_path / str(len(list(tmp_path.iterdir()))), files))
        return version_of(ALGORITHMS["WorstCase"])

    return version


def test_every_python_block_of_the_guide_is_an_example():
    assert len(EXAMPLES) == GUIDE.count("```python") == 5


@pytest.mark.slow
@pytest.mark.parametrize("name", ["WorstCase", "NoisyTeacher"])
def test_the_guides_rules_meet_the_contract(tmp_path, name):
    load_plugins(with_plugins(tmp_path, EXAMPLES))
    for clause in contract.CLAUSES.values():
        clause(ALGORITHMS[name])  # raises Breach


def test_loading_twice_is_harmless_and_leaves_no_files(tmp_path):
    workspace = with_plugins(tmp_path, {**EXAMPLES, ".#shallow.py": "not Python"})
    before = set(workspace.plugins.iterdir())
    load_plugins(workspace)
    load_plugins(workspace)
    assert "worstcase" in ALGORITHMS and "gamma" in STAINS and "shallow" in BACKBONES
    assert set(workspace.plugins.iterdir()) == before


def test_only_a_change_of_its_own_code_changes_a_version(version_with):
    original = version_with({"rule.py": WORST_CASE})
    assert version_with({"rule.py": COMMENTED}) == original
    assert version_with({"renamed.py": WORST_CASE, "other.py": "x = 1"}) == original
    assert version_with({"rule.py": EDITED}) != original


@pytest.mark.parametrize("statement", ["from . import shared", "from .shared import x"])
def test_a_version_covers_imported_files(version_with, statement):
    rule = f"{statement}\n{WORST_CASE}"
    assert len({version_with({"rule.py": rule, "shared.py": f"x = {x}"}) for x in (1, 2)}) == 2


RELEASED_VERSIONS = {
    "import json": "489281cc9a9e5085",
    "from . import shared": "b2a45097ded1ff6d",
    "from .shared import x": "2e29db47eb1f082f",
    "from .lib import deep": "006f0a8dd4e9d462",
    "def f():\n    from . import shared": "e511bb62e8347de5",
}
IMPORTS = [
    ("from plugins.shared import x", "shared.py"),
    ("from plugins import shared; x = shared.x", "shared.py"),
    ("from plugins import x", "__init__.py"),
    ("import plugins.shared; x = plugins.shared.x", "shared.py"),
    ("import plugins.lib.deep as deep; x = deep.x", "lib/deep.py"),
    ("import shared; x = shared.x", "shared.py"),
    ("from .lib import x", "lib/__init__.py"),
    ("from .lib.deep import x", "lib/deep.py"),
    ("import importlib; x = importlib.import_module('.lib.deep', __package__).x", "lib/deep.py"),
    ("import importlib; x = importlib.import_module(__package__ + '.lib.deep').x", "lib/deep.py"),
]
NETWORK = (
    "from histodg.models import backbone\n@backbone('late')\ndef late():\n    {}\n    return x"
)


@pytest.mark.slow
@pytest.mark.parametrize(("statement", "helper"), IMPORTS)
def test_a_helper_is_in_the_key_however_and_whenever_it_is_imported(tmp_path, statement, helper):
    method = f"\n    def value():\n        {statement}\n        return x\n"
    files = {"a.py": NETWORK.format(statement), "rule.py": WORST_CASE + method, helper: "x = 1"}
    workspace = with_plugins(tmp_path, files)

    def seen():
        versions = version_of(ALGORITHMS["WorstCase"]), BACKBONES["late"].version
        assert BACKBONES["late"].build() == ALGORITHMS["WorstCase"].value()
        assert version_of(ALGORITHMS["WorstCase"]) == versions[0]
        return *versions, BACKBONES["late"].build()

    load_plugins(workspace)
    (workspace.plugins / helper).write_text("x = 2")
    load_plugins(workspace)  # as work that is under way does
    before = seen()
    reload_plugins(workspace)
    after = seen()
    assert (before[2], after[2]) == (1, 2) and before[0] != after[0] and before[1] != after[1]
    assert not list(workspace.plugins.rglob("__pycache__"))


FACTORIES = """
from histodg.algorithms import Algorithm

class Plain(Algorithm):
    pass

def rule(weight):
    return type("Made", (Algorithm,), {"weight": weight, "__module__": __name__})

def network(width):
    return lambda: width
"""
MADE = """
from functools import partial
from histodg.algorithms import ALGORITHMS, register
from histodg.models import backbone
from .factories import Plain, network, rule

register("Made")(rule({0}))
backbone("closure")(network({0}))
backbone("partial")(partial(network, {0}))
register("Plain")(Plain)
register("Again")(ALGORITHMS["ERM"])
"""


def test_the_arguments_of_a_factory_in_a_helper_are_in_the_key(tmp_path):
    erm, seen = version_of(ALGORITHMS["ERM"]), []
    for value in (1, 2):
        files = {"factories.py": FACTORIES, "made.py": MADE.format(value)}
        load_plugins(with_plugins(tmp_path / str(value), files))
        assert version_of(ALGORITHMS["ERM"]) == erm
        rules = [version_of(ALGORITHMS[name]) for name in ("Plain", "Made")]
        seen.append([*rules, BACKBONES["closure"].version, BACKBONES["partial"].version])
    assert [a != b for a, b in zip(*seen, strict=True)] == [False, True, True, True]


@pytest.mark.parametrize(("statement", "released"), RELEASED_VERSIONS.items())
def test_versions_that_were_right_are_those_of_the_release(version_with, statement, released):
    files = {"shared.py": "x = 1", "lib/deep.py": "x = 2", "__init__.py": "y = 3", "json.py": ""}
    assert version_with({"rule.py": f"{statement}\n{WORST_CASE}", **files}) == released


def test_two_workspaces_keep_plugins_of_the_same_name_apart(tmp_path):
    late = NETWORK.format("from plugins.shared import x")
    first = with_plugins(
        tmp_path / "a", {"late.py": late, "shared.py": "x = 1", "r.py": WORST_CASE}
    )
    second = with_plugins(tmp_path / "b", {"late.py": late, "shared.py": "x = 2"})
    load_plugins(first)
    held = BACKBONES["late"]
    load_plugins(second)
    assert (held.build(), BACKBONES["late"].build(), "WorstCase" in ALGORITHMS) == (1, 2, False)
    load_plugins(first)
    assert BACKBONES["late"] is held and "WorstCase" in ALGORITHMS
    load_plugins(None)
    assert "late" not in BACKBONES and "tiny" in BACKBONES


def test_a_mended_or_deleted_plugin_needs_no_restart(tmp_path):
    workspace = with_plugins(tmp_path, {"rule.py": WORST_CASE + "1 / 0"})
    with pytest.raises(UserError, match="ZeroDivisionError"):
        reload_plugins(workspace)
    (workspace.plugins / "rule.py").write_text(WORST_CASE)
    reload_plugins(workspace)
    assert "WorstCase" in ALGORITHMS
    (workspace.plugins / "rule.py").unlink()
    reload_plugins(workspace)
    assert "WorstCase" not in ALGORITHMS


def test_a_version_covers_built_in_base_classes(version_with, monkeypatch):
    rule = "from histodg.algorithms.features import CORAL\n" + WORST_CASE.replace(
        "(Algorithm)", "(CORAL)"
    )
    before = version_with({"rule.py": rule})
    monkeypatch.setattr(ALGORITHMS["CORAL"], "version", 99)
    assert version_of(ALGORITHMS["WorstCase"]) != before
    assert version_of(ALGORITHMS["CORAL"]) == "99"


def test_a_version_is_that_of_the_code_as_it_was_loaded(version_with, tmp_path, forget):
    original = version_with({"rule.py": WORST_CASE})
    forget()
    workspace = with_plugins(tmp_path / "running", {"rule.py": WORST_CASE})
    load_plugins(workspace)
    (workspace.plugins / "rule.py").write_text(EDITED)
    assert version_of(ALGORITHMS["WorstCase"]) == original


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\ndef broken(:\n", "line 2: SyntaxError"),
        ("\n\nimport not_installed\n", "line 3: ModuleNotFoundError"),
        ("import json\njson.loads('{')\n", "line 2: JSONDecodeError"),
        (WORST_CASE.replace('"WorstCase"', '"erm"'), "line 5: The algorithm 'erm' exists already"),
        (WORST_CASE.replace('("WorstCase")', ""), "line 5: An algorithm needs a name"),
    ],
)
def test_a_broken_plugin_is_named_with_its_line(tmp_path, source, message):
    with pytest.raises(UserError, match=re.escape(f"{tmp_path}/plugins/bad.py, {message}")):
        load_plugins(with_plugins(tmp_path, {"bad.py": source}))


def test_an_experiment_that_lacks_an_untracked_plugin_gives_the_git_command(tmp_path):
    main = with_plugins(tmp_path / "main", {"old.py": "", "my rule.py": WORST_CASE})
    git(main.root, "init")
    git(main.root, "add", "plugins/old.py")
    queued = Workspace(with_plugins(tmp_path / "queued", {"old.py": ""}).root, main.root)
    assert untracked_plugins(main) == [Path("plugins/my rule.py")]
    with pytest.raises(UserError, match=re.escape("`git add 'plugins/my rule.py'`")):
        load_plugins(queued)

    # A plug-in that was added after the experiment was queued is none of its business.
    git(main.root, "add", "plugins/my rule.py")
    load_plugins(queued)
    assert untracked_plugins(main) == []
    assert "WorstCase" not in ALGORITHMS


def test_the_guides_entry_point_loads(tmp_path, monkeypatch, request):
    project = tomllib.loads(re.search(r"```toml\n(.*?)```", GUIDE, re.DOTALL)[1])["project"]
    ((group, entries),) = project["entry-points"].items()
    ((name, module),) = entries.items()
    installed = {
        "my_rules-1.0.dist-info/METADATA": f"Name: {project['name']}\nVersion: 1.0\n",
        "my_rules-1.0.dist-info/entry_points.txt": f"[{group}]\n{name} = {module}\n",
        "my_rules/__init__.py": "",
        "my_rules/worst_case.py": WORST_CASE,
    }
    for path, text in installed.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    loading._load_entry_points.cache_clear()
    request.addfinalizer(loading._load_entry_points.cache_clear)
    load_plugins(None)
    assert ALGORITHMS["WorstCase"].__module__ == module
    assert len(version_of(ALGORITHMS["WorstCase"])) == 16
    request.addfinalizer(lambda: loading.PACKAGES.pop("my_rules"))
    (tmp_path / "my_rules" / "worst_case.py").write_text(EDITED)
    with pytest.raises(UserError, match="Restart Python"):
        reload_plugins(None)


def test_loading_plugins_does_not_import_torch(shell):
    code = "import sys, histodg.plugins; print('torch' in sys.modules)"
    assert shell(sys.executable, "-c", code).strip() == "False"


def test_the_listing_has_every_rule_and_plugin(tmp_path, monkeypatch):
    monkeypatch.chdir(with_plugins(tmp_path, EXAMPLES).root)
    listing = CliRunner().invoke(app, ["algorithms"]).output
    headings = set(re.findall(r"^(\S+)  \(", listing, re.MULTILINE))
    parts = {"SSL", "SWAD", "ScannerAug", "LoRA", "HeadFirst", "Averaged", "ComBat†", "T3A†"}
    parts |= {"Probe", "Spread", "SiteIntercepts", "PerPatch", "Balanced"}
    assert headings == {*ALGORITHMS, *STAINS, *parts, "Robust"} > {"WorstCase", "Gamma"}
    assert "shallow" in listing


def test_one_rule_is_listed_outside_a_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    listing = CliRunner().invoke(app, ["algorithms", "vrex"]).output
    assert listing.startswith("VREx  (risks; Krueger 2021)")
    assert re.search(r"warmup_steps +500 ~ ⌊10\^U\(0,4\)⌋", listing)
    assert "Did you mean 'VREx'" in str(CliRunner().invoke(app, ["algorithms", "vrx"]).exception)


def test_the_docs_describe_every_rule_with_its_paper():
    table = (DOCS / "reference" / "methods.md").read_text("utf-8").replace("†", "")
    assert [n for n in ALGORITHMS if f"| {n} | {ALGORITHMS[n].paper} |" not in table] == []


@pytest.mark.slow
def test_check_algorithm_passes_the_guides_rule(tmp_path, monkeypatch):
    monkeypatch.chdir(with_plugins(tmp_path, EXAMPLES).root)
    result = CliRunner().invoke(app, ["check-algorithm", "noisyteacher"])
    assert result.exit_code == 0, result.output
    assert "ok      two processes" in result.output


def test_check_algorithm_names_the_line_that_fails(tmp_path, monkeypatch):
    broken = WORST_CASE.replace("hp.penalty_weight", "hp.penalty")
    monkeypatch.chdir(with_plugins(tmp_path, {"rule.py": broken}).root)
    monkeypatch.setattr(contract, "on_cpu_ranks", lambda size, work: [work(contract.World())])
    result = CliRunner().invoke(app, ["check-algorithm", "WorstCase"])
    assert "rule.py, line 12: AttributeError" in result.output
    assert "WorstCase fails 7" in str(result.exception)


@pytest.mark.slow
def test_editing_a_plugin_reruns_its_own_results_only(workspace, shell):
    for name, source in EXAMPLES.items():
        (workspace.plugins / name).write_text(source, "utf-8")
    params = YAML().load(workspace.params)
    params["algorithms"] = ["ERM", "WorstCase", "CORAL+shallow+MeanColour+Gamma"]
    params["simulator"].update(sites=3, slides=3, patches=10)
    params["train"].update(steps=2, eval_every=2, loader_workers=0)
    YAML().dump(params, workspace.params)

    def reproduce(*arguments):
        output = shell("dvc", "repro", *arguments)
        keys = json.loads((workspace.metrics / "runs" / "plan.json").read_text())["runs"]
        return int(re.search(r"(\d+) to train", output)[1]), keys

    trained, first = reproduce()
    assert trained == 9
    table = (workspace.metrics / "table.csv").read_text()
    assert all(f",{method}," in table for method in params["algorithms"])

    (workspace.plugins / "worst_case.py").write_text(COMMENTED)
    assert reproduce("--single-item", "train") == (0, first)

    (workspace.plugins / "worst_case.py").write_text(EDITED)
    trained, edited = reproduce("--single-item", "train")
    changed = [run for run in first if first[run] != edited[run]]
    assert trained == len(changed) == 3
    assert all("worstcase" in run.lower() for run in changed)
