"""What tables show under each measure, for each design, and of runs of the first release."""

import io
import re
from dataclasses import replace

import pandas as pd
import pytest
from fake_runs import DOMAINS, as_released, make_run, synthetic_sweep, together, with_predictions
from released import STORED, released_workspace
from sklearn import metrics

from histodg.analysis.filters import narrow
from histodg.analysis.results import Results
from histodg.config import ReportSettings
from histodg.errors import UserError
from histodg.render.context import version_table
from histodg.render.entries import STANDARD_ERROR
from histodg.render.formats import csv_table
from histodg.render.report import Report
from histodg.reporting.command import make_report
from histodg.runs.collection import Gathered
from histodg.runs.fold import Roles
from histodg.sweep.history import gather_runs
from histodg.workspace import Workspace


def report_of(gathered, **settings):
    return Report(Results(gathered, ReportSettings(**settings)))


def texts(report, metric="f1"):
    rows = report.chapters[0].scores[metric].printed_rows
    return {row[0].text: [entry.text for entry in row[1:]] for row in rows}


def test_the_measure_governs_the_tables_and_their_order():
    skills = {"ERM": (0.9, 0.6), "CORAL": (0.7, 0.8)}
    runs = Gathered([make_run(m, d, [(0.9, s)]) for m, s in skills.items() for d in DOMAINS])
    assert list(report_of(runs).chapters[0].scores) == ["accuracy", "f1"]
    assert list(texts(report_of(runs))) == ["CORAL", "ERM", "chance"]
    report = report_of(runs, metric="auroc")
    assert list(texts(report, "auroc")) == ["ERM", "CORAL", "chance"]
    assert "F1" not in report.verdict
    assert "split by group; the positive class is tumor." in report.text()
    assert "split by group; F1 of tumor." in report_of(runs).text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "level"),
    [("f1", "33.3"), ("accuracy", "80.0"), ("balanced_accuracy", "50.0"), ("auroc", "50.0")],
)
def test_every_printed_table_has_the_best_constant_answer(metric, level):
    gathered = synthetic_sweep({"ERM": 1, "CORAL": 1}, label_of=lambda _, index: index % 5 == 0)
    report = report_of(gathered, metric=metric)
    assert texts(report, metric)["chance"][:4] == [level] * 4
    assert all(table.chance for table in [*report.overview, *report.chapters[0].tables])


@pytest.mark.parametrize("released", [False, True])
def test_a_domain_without_positives_has_no_f1_and_is_left_out(released):
    gathered = synthetic_sweep({"ERM": 1}, trials=1, label_of=lambda d, i: i % 2 * (d != "c"))
    for record in gathered.records:
        for domain, scores in list(record.checkpoints[0].validation.items()):
            f1 = None if domain == "c" else 0.9
            record.checkpoints[0].validation[domain] = scores.model_copy(update={"f1": f1})
    report = report_of(as_released(gathered) if released else gathered)
    a, b, c, average, overall, _, validation = texts(report)["ERM"]
    assert min(a, b) <= overall <= max(a, b)
    assert (c, validation) == ("undefined", "90.0")
    assert float(average) == pytest.approx((float(a) + float(b)) / 2, abs=0.1)
    assert "Left out, as F1 is undefined there: c." in report.verdict
    assert report.scores["f1"].isna().tolist() == [False, False, True, False, False, False]
    assert set(report.scores["complete"]) == {"yes"}


def test_a_run_that_predicts_one_class_is_marked():
    runs = [make_run(held_out=domain) for domain in DOMAINS]
    runs[1].checkpoints[0].held_out["b"]["all"].confusion = [[0, 50], [0, 50]]
    # A domain of one class, answered rightly, is no such case.
    runs[2].checkpoints[0].held_out["c"]["all"].confusion = [[0, 0], [0, 100]]
    report = report_of(Gathered(runs))
    assert texts(report)["ERM"][:3] == ["70.0", "70.0‡", "70.0"]
    assert "‡ In at least one trial, it gave a whole domain the same class." in report.text()


def test_every_table_names_its_standard_errors_and_one_trial_has_none():
    report = report_of(synthetic_sweep({"ERM": 1}, trials=2, patches=4))
    for table in [*report.overview, *report.chapters[0].tables]:
        has_errors = any("±" in entry.text for row in table.rows for entry in row)
        assert has_errors == (STANDARD_ERROR in table.notes)
    single = report_of(synthetic_sweep({"ERM": 1}, trials=1, patches=4))
    assert single.scores.filter(like="_se").isna().all(axis=None)
    by_domain = pd.read_csv(io.StringIO(csv_table(single.chapters[0].scores["f1"])))
    assert by_domain["a se"].isna().all() and by_domain["a"].notna().all()


def test_missing_runs_are_counted_by_method():
    missing = [f"toy/{m}/{d}-draw0-trial1" for m in ("ERM", "IRM") for d in DOMAINS][1:]
    report = report_of(Gathered([make_run(held_out=domain) for domain in DOMAINS], missing))
    assert "No record of 5 planned runs: 2 of ERM, 3 of IRM." in report.warnings()
    runs = synthetic_sweep({"ERM": 1}, trials=1)
    assert (
        "6. Finish the sweep first"
        in report_of(replace(runs, missing=["toy/IRM/a-draw0-trial0"])).verdict
    )


def test_a_rule_that_had_one_training_domain_is_not_applicable():
    runs = [make_run(m, d, domains="ab") for m in ("ERM", "CORAL+StainAug") for d in "ab"]
    report = report_of(Gathered(runs, reasons={"toy": {"ARM": "needs pixels"}}))
    assert list(texts(report)) == ["ERM", "chance"]
    assert "CORAL+StainAug: not applicable, as it needs two training domains" in report.text()
    assert "ARM: not applicable, as it needs pixels." in report.text()
    with pytest.raises(UserError, match="needs two training domains"):
        report_of(Gathered(runs[2:]))


def test_one_run_serves_every_test_domain():
    roles = Roles(train=["a"], validation=["b"], test=["c", "d"])
    run = make_run(held_out=roles.test, domains="abcde", roles=roles)
    run.checkpoints[0].held_out["d"]["all"].f1 = 0.5
    report = report_of(Gathered([run]))
    assert texts(report)["ERM"] == ["70.0", "50.0", "60.0", "60.0", "n/a", "90.0"]
    assert "Domains: trained on a; selected on b; tested on c, d." in report.text()
    assert report.results.runs("toy", "ERM") == [run]
    with pytest.raises(UserError, match="would choose by the test domains"):
        report_of(Gathered([run]), selection="oracle")


def test_the_true_backbone_is_listed_and_filtered_by():
    runs = [make_run(), make_run("ERM+facebook/dinov2-small")]
    for run in runs:
        assert narrow(Gathered(runs), conditions=[f"backbone={run.backbone}"]).records == [run]
    rows = version_table(Results(Gathered(runs), ReportSettings())).rows
    assert [(row[0].text, row[1].text) for row in rows[:2]] == [
        ("backbone", "tiny"),
        ("backbone of ERM+facebook/dinov2-small", "facebook/dinov2-small"),
    ]


@pytest.mark.slow
def test_compared_settings_get_rows_paired_intervals_and_a_verdict(workspace):
    usual = synthetic_sweep({"ERM": 0.5, "CORAL": 0.5})
    other = synthetic_sweep({"ERM": 1.5, "CORAL": 0.5}, backbone="big", hparams={"lr": 1e-3})
    gathered = together(usual, other)
    with pytest.raises(UserError, match=r"--compare train\.backbone"):
        make_report(workspace, gathered)
    report = make_report(workspace, gathered, compare="train.backbone")
    assert len(set(report.scores["algorithm"])) == 4
    assert re.search(
        r"ERM \[backbone=big\] scores \S+ points above ERM \[backbone=tiny\]", repr(report)
    )
    assert re.search(
        r"changing train.backbone helps ERM \[backbone=big\] \([^)]*\)\.", repr(report)
    )
    pairs = report.chapters[0].verdict.by_setting.differences
    assert pairs["CORAL [backbone=big]"].baseline == "CORAL [backbone=tiny]"
    assert re.search(r"histodg fit ERM .*-S train.backbone=big", report.verdict)

    unfinished = together(usual, replace(other, records=other.records[:-1]))
    unfinished = replace(unfinished, records=unfinished.records[1:])
    assert "Within each" not in make_report(workspace, unfinished, compare="train.backbone").verdict

    longer = together(usual, synthetic_sweep({"ERM": 1}, backbone="big", steps=900))
    with pytest.raises(UserError, match="--where steps=900"):
        make_report(workspace, longer, compare="train.backbone")
    both = make_report(workspace, longer, compare=["train.backbone", "train.steps"])
    assert "ERM [backbone=big, steps=900]" in set(both.scores["algorithm"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compare": "train.steps"}, "but 200, so there is nothing to compare"),
        ({"compare": "backbone"}, "Did you mean 'train.backbone'"),
        ({"metric": "auc"}, "Did you mean 'auroc'"),
        ({"dataset": "toy"}, "Did you mean 'datasets'"),
        ({"baseline": "EMR"}, "Did you mean 'ERM'"),
    ],
)
def test_wrong_options(tmp_path, options, message):
    (tmp_path / "params.yaml").write_text("dataset: toy")
    with pytest.raises(UserError, match=message):
        make_report(Workspace.at(tmp_path), Gathered([make_run()]), **options)


def test_runs_that_drew_the_compared_hyperparameter_are_left_out(tmp_path):
    (tmp_path / "params.yaml").write_text("dataset: toy")
    runs = [make_run(hparams={"lr": lr}) for lr in (0.1, 0.2)]
    runs.append(make_run(hparams={"lr": 0.0123}, draw=1))
    report = make_report(Workspace.at(tmp_path), Gathered(runs), compare="hparams.lr")
    assert set(report.scores["algorithm"]) == {"ERM [lr=0.1]", "ERM [lr=0.2]"}
    assert "Left out: 1 run that drew hparams.lr at random." in report.warnings()


@pytest.mark.slow
def test_the_released_workspace_keeps_its_scores_and_gains_the_new_measures(tmp_path):
    workspace = released_workspace(tmp_path)
    gathered = gather_runs(workspace)
    for name, frozen in (("fine-tuned", "false"), ("frozen", "true")):
        stored = pd.read_csv(STORED / f"scores-{name}.csv")
        found = make_report(workspace, gathered, where=f"frozen={frozen}").scores
        found = found.query("domain not in ('overall', 'pooled')").reset_index(drop=True)
        # That release gave a single trial a standard error of 0.
        stored.loc[stored["trials"] == 1, ["accuracy_se", "f1_se"]] = None
        pd.testing.assert_frame_equal(found.iloc[:, :-6], stored)
        added = ("balanced_accuracy", "auroc", "score")
        assert list(found)[-6:] == [name + end for name in added for end in ("", "_se")]

    options = {"where": "frozen=true", "metric": "auroc", "select_by": "own"}
    report = make_report(workspace, gathered, **options)
    assert "can be selected only by F1 or accuracy" in report.text()
    assert "Selection: training-domain, by F1." in report.text()
    row = report.scores.query("algorithm == 'ERM' and domain == 'site_a'").iloc[0]
    runs = [r for r in report.results.runs("synthetic", "ERM") if r.spec.held_out == ["site_a"]]
    tables = [gathered.predictions(r).query(f"step == {r.chosen_step}") for r in runs]
    positive = runs[0].spec.data.positive_label
    areas = [metrics.roc_auc_score(t["label"] == positive, t[f"p{positive}"]) for t in tables]
    assert row["auroc"] == pytest.approx(sum(areas) / len(areas), abs=1e-6)


AWKWARD = {
    "every run diverged": lambda: Gathered([make_run(held_out=d, curve=[]) for d in DOMAINS]),
    "one run of a sweep": lambda: replace(
        with_predictions([make_run()]), missing=["later/ERM/x-draw0-trial0"]
    ),
    "no positive anywhere": lambda: synthetic_sweep(
        {"ERM": 1, "IRM": 1}, trials=1, patches=4, label_of=lambda _, index: 0 * index
    ),
    "released, without predictions": lambda: as_released(
        Gathered([make_run(m, d) for m in ("ERM", "IRM") for d in DOMAINS])
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("every run diverged", "No method has a score"),
        ("one run of a sweep", "No method has a score"),
        ("no positive anywhere", "Every held-out domain lacks a class that AUROC needs"),
        ("released, without predictions", "only --metric f1 and accuracy have scores"),
    ],
)
def test_with_nothing_to_judge_the_page_says_why(tmp_path, case, words):
    report = report_of(AWKWARD[case](), metric="auroc")
    assert words in report.text(statistics=True)
    assert words in report.save(tmp_path).read_text()
