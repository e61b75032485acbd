import csv
import json
import re
import sys

import pytest
from fake_runs import DOMAINS, make_run, write_metrics

from histodg.config import ReportSettings
from histodg.errors import UserError
from histodg.render.experiment import report_experiment
from histodg.runs.collection import Gathered, read_metrics_folder


def two_methods():
    """Validation prefers ERM, and the held-out domains prefer CORAL."""
    held_out = dict(zip(DOMAINS, (0.5, 0.6, 0.7), strict=True))
    runs = [make_run("ERM", d, [(0.8, 0.1), (0.95, (0.75, f1))]) for d, f1 in held_out.items()]
    return Gathered(runs + [make_run("CORAL", d, [(0.7, 0.1), (0.9, 0.8)]) for d in DOMAINS])


def rows(path):
    return list(csv.reader(path.read_text().splitlines()))


def test_the_files_of_an_experiment(tmp_path, capsys):
    write_metrics(tmp_path, two_methods())
    report_experiment(tmp_path, ReportSettings())
    table = rows(tmp_path / "table.csv")
    assert ",".join(table[0]) == (
        "dataset,algorithm,domain,accuracy,accuracy_se,f1,f1_se,"
        "balanced_accuracy,balanced_accuracy_se,auroc,auroc_se,score,score_se"
    )
    accuracy, f1 = ["0.75", ""], ["0.6", ""]  # one trial has no standard error
    for row, summary in zip(table[-2:], ["average", "overall"], strict=True):
        assert row == ["toy", "ERM", summary, *accuracy, *f1, *accuracy * 2, *f1]
    assert [row[1] for row in table[1:]] == ["CORAL"] * 5 + ["ERM"] * 5
    assert json.loads((tmp_path / "summary.json").read_text()) == {
        "accuracy": 0.75,
        "f1": 0.6,
        "worst_domain_f1": 0.5,
        "validation_accuracy": 0.95,
        "validation_f1": 0.95,
        "diverged_runs": 0,
        "balanced_accuracy": 0.75,
        "auroc": 0.75,
        "score": 0.6,
        "held_out": {"a": 0.5, "b": 0.6, "c": 0.7},
        "method": "ERM",
        "methods": {
            "CORAL": {"score": 0.8, "held_out": {"a": 0.8, "b": 0.8, "c": 0.8}},
            "ERM": {"score": 0.6, "held_out": {"a": 0.5, "b": 0.6, "c": 0.7}},
        },
    }
    assert [row[:3] for row in rows(tmp_path / "curves.csv")[1:]] == [
        ["CORAL", "100", "0.7"],
        ["CORAL", "200", "0.9"],
        ["ERM", "100", "0.8"],
        ["ERM", "200", "0.95"],
    ]
    for text in (capsys.readouterr().out, (tmp_path / "table.md").read_text()):
        assert "toy (synthetic): backbone tiny, 200 steps" in text
        assert "±" not in text


def test_the_main_measure_is_the_score_of_the_summary_and_of_the_curves(tmp_path):
    runs = [make_run("ERM", d, [((0.9, 0.2), (0.75, 0.4))]) for d in DOMAINS]
    write_metrics(tmp_path, Gathered(runs))
    report_experiment(tmp_path, ReportSettings(metric="auroc"))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["score"], summary["held_out"]["b"], summary["f1"]) == (0.75, 0.75, 0.4)
    curve = dict(zip(*rows(tmp_path / "curves.csv"), strict=True))
    assert (curve["validation_score"], curve["validation_f1"]) == ("0.9", "0.2")
    assert re.search(r"\| chance +(\| +50.0 ){4}", (tmp_path / "table.md").read_text())


def test_only_the_planned_runs_count(tmp_path):
    write_metrics(tmp_path, two_methods())
    write_metrics(tmp_path, Gathered(two_methods().records[:3]))
    stale = make_run("ERM", "a", steps=999)
    stale.write(tmp_path / "runs" / f"{stale.spec.name}.json")
    gathered = read_metrics_folder(tmp_path)
    assert [run.spec.name for run in gathered.records] == [
        f"toy/ERM/{domain}-draw0-trial0" for domain in "bc"
    ]
    assert gathered.missing == [stale.spec.name]
    assert gathered.predictions(gathered.records[0]) is None


def test_the_summary_keeps_its_keys_when_every_run_diverged(tmp_path, capsys):
    write_metrics(tmp_path, Gathered([make_run("IRM", d, [], status="diverged") for d in DOMAINS]))
    report_experiment(tmp_path, ReportSettings())
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["f1"], summary["worst_domain_f1"], summary["diverged_runs"]) == (None, None, 3)
    assert rows(tmp_path / "table.csv")[-1] == ["toy", "IRM", "overall", *[""] * 10]
    assert "Warning: 3 runs diverged" in capsys.readouterr().out


def test_before_any_run(tmp_path):
    with pytest.raises(UserError, match="dvc repro"):
        read_metrics_folder(tmp_path)


def test_the_stage_obeys_params_and_imports_nothing_heavy(workspace, shell):
    write_metrics(workspace.metrics, two_methods())
    params = workspace.params.read_text().replace("selection: training-domain", "selection: oracle")
    workspace.params.write_text(params)
    printed = shell(sys.executable, "-X", "importtime", "-m", "stages.report")
    assert "oracle-selected held-out balanced accuracy" in printed
    assert not re.search(r"\| +(pandas|scipy|matplotlib|torch|sklearn)\n", printed)


@pytest.mark.slow
def test_dvc_plots_draws_the_curves_and_the_held_out_scores(workspace, shell):
    write_metrics(workspace.metrics, two_methods())
    report_experiment(workspace.metrics, ReportSettings())
    printed = shell("dvc", "plots", "show", "--json")
    plots = json.JSONDecoder().raw_decode(printed[printed.index("{") :])[0]["data"]

    def points(name):
        plot = plots[name][0]["content"]
        x, y, colour = (plot["encoding"][channel]["field"] for channel in ("x", "y", "color"))
        return {(point[colour], point[x], point[y]) for point in plot["data"]["values"]}

    assert {("ERM", "200", "0.95"), ("CORAL", "200", "0.9")} < points("validation_score")
    assert {("ERM", "0.6", "average")} < points("held_out")


@pytest.mark.slow
def test_dvc_metrics_diff_compares_the_tables_method_by_method(workspace, shell):
    erm, coral = two_methods().records[:3], two_methods().records[3:]
    better = [make_run("ERM", "a", [(0.95, 0.55)]), *erm[1:]]
    for runs in (erm, better + coral):
        write_metrics(workspace.metrics, Gathered(runs))
        report_experiment(workspace.metrics, ReportSettings())
        shell("git", "add", "metrics/summary.json")
        shell("git", "commit", "--message", "Scores")
    printed = shell("dvc", "metrics", "diff", "HEAD^", "HEAD", "--json")
    changes = json.JSONDecoder().raw_decode(printed[printed.index("{") :])[0]
    changes = changes["metrics/summary.json"]
    assert changes["methods.CORAL.held_out.b"] == {"old": None, "new": 0.8}
    assert changes["methods.ERM.held_out.a"]["diff"] == pytest.approx(0.05)
    assert "methods.ERM.held_out.b" not in changes
