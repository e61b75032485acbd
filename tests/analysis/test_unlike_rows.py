"""Rows that are not like the others: other encoders, own settings, or the new site's data."""

import re
from dataclasses import replace

import pytest
from fake_runs import make_run, synthetic_sweep, together

from histodg.analysis.comparability import check_comparable
from histodg.analysis.compared import for_comparing
from histodg.analysis.filters import narrow
from histodg.analysis.results import Results
from histodg.config import ReportSettings
from histodg.errors import UserError
from histodg.render.report import Report
from histodg.runs.collection import Gathered

BAGS = {"kind": "bags", "frozen": True, "pooling": "attention", "groups": 60, "patches": 2}
ROBUST = {"backbone": "vit", "steps": 900, "zero_head": True, "hparams": {"lr": 1e-3}}


def report_of(*sweeps, compared=(), **settings):
    gathered = together(*sweeps)
    check_comparable(gathered.records, mix=False, compared=compared)
    return Report(Results(gathered, ReportSettings(**settings), compared=compared))


def encoder(name, skill, **changes):
    options = BAGS | {"backbone": "stored features", "cohort": "lung"} | changes
    return synthetic_sweep({"ERM": skill}, dataset=name, **options)


def test_encoders_on_the_same_slides_get_the_interval_of_two_methods_on_one_dataset():
    uni, conch = encoder("uni", 0.9), encoder("conch", 0.5)
    report = report_of(uni, conch, metric="auroc")
    assert re.search(r"With ERM, uni leads in AUROC, at \S+\nBehind: conch \(-", report.verdict)
    (found,) = (table for table in report.overview if table.name == "conch-encoders")

    for run in conch.records:
        table = conch.predictions(run)
        run.spec.dataset, run.spec.method = "uni", "CORAL"
        run.__dict__["table"] = table
    as_methods = report_of(uni, replace(conch, predictions=lambda r: r.table), metric="auroc")
    expected = as_methods.chapters[0].verdict.comparison.differences["CORAL"].estimate
    assert found.rows[1][4].interval == pytest.approx(expected.on_these_domains)


def test_slides_that_histodg_embeds_join_with_each_backbone_and_other_settings_are_named():
    slides = [
        encoder("wsi", skill, kind="slides", backbone=name, steps=300)
        for name, skill in (("vit", 1.2), ("resnet", 0.3))
    ]
    verdict = report_of(encoder("uni", 1.19), *slides, compared=["train.backbone"]).verdict
    assert re.search(r"\nBehind: wsi \[backbone=resnet\] \(-.*\nNot shown to be behind: ", verdict)
    assert verdict.endswith("the runs differ in steps too.")


def test_other_labels_or_other_slides_are_no_other_encoder():
    uni = encoder("uni", 1)
    other_task = report_of(uni, encoder("braf", 1, label_of=lambda domain, index: index // 2 % 2))
    assert "encoder" not in other_task.text()
    fewer = report_of(uni, encoder("conch", 1, groups=59))
    assert "Which encoder" not in fewer.verdict and "nearly the same slides" in fewer.text()


@pytest.mark.slow
def test_a_report_of_slides_never_speaks_of_patches(tmp_path, workspace):
    sweep = together(
        encoder("uni", 0.1, named_groups=False), encoder("conch", 0, named_groups=False)
    )
    report = Report(Results(sweep, ReportSettings()), workspace=workspace)
    page = report.save(tmp_path / "report").read_text().partition("</style>")[2]
    texts = report.text(statistics=True), (tmp_path / "report" / "report.md").read_text()
    for text in (*texts, re.sub(r"<[^>]*>", "", page)):
        assert "Which encoder" in text and "pooling attention" in text and "patch" not in text
    assert "The slides that ERM gets most wrong" in page


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [
        ("input_size", None, 112),
        ("standardize", "backbone", "patch"),
        ("borders", "black", "mirror"),
        ("zero_head", False, True),
        ("pooling", "attention", "mean"),
        ("bag_size", 512, 64),
    ],
)
def test_runs_that_differ_in_a_setting_are_refused_filtered_or_compared(name, usual, other):
    runs = Gathered([make_run(**{name: usual}), make_run(**{name: other})])
    with pytest.raises(UserError, match=f"--compare train.{name} ") as refusal:
        check_comparable(runs.records, mix=False)
    conditions = re.findall(r"--where (\S+=\S+)  ", str(refusal.value))
    assert [narrow(runs, conditions=[c]).records for c in conditions] == [[r] for r in runs.records]
    compared = [f"train.{name}"]
    kept, _ = for_comparing(runs, compared)
    assert not check_comparable(kept.records, mix=False, compared=compared)
    rows = Results(kept, ReportSettings(), compared=compared).rows("toy")
    assert list(rows) == [f"ERM [{condition}]" for condition in conditions]


def test_a_recipe_may_bring_its_settings_but_not_its_split_and_the_report_says_which():
    plain, robust = synthetic_sweep({"ERM": 0.5}), synthetic_sweep({"Robust": 1.5}, **ROBUST)
    text = report_of(plain, robust).text()
    assert "Robust§" in text and "backbone tiny, 200 steps" in text
    assert "§ Robust on toy has its own backbone vit, steps 900, zero_head true." in text
    assert "sweep ERM with -S train.backbone=vit" in text
    with pytest.raises(UserError, match=r"protocols \(split_by\)"):
        check_comparable([make_run(), make_run("Robust", split_by="patch")], mix=False)
    with pytest.raises(UserError, match=r"protocols \(steps\)"):
        check_comparable([make_run("Robust"), make_run("CORAL+Robust", steps=9)], mix=False)

    same_backbone = synthetic_sweep({"ERM": 1.2}, backbone="vit")
    report = report_of(plain, robust, same_backbone, compared=["train.backbone"])
    (found,) = report.chapters[0].verdict.recipes.values()
    assert found.baseline == "ERM [backbone=vit]" and found.sign > 0
    assert "points above ERM [backbone=vit] on the same backbone" in report.verdict


def test_methods_that_use_the_new_sites_data_are_ranked_apart():
    report = report_of(synthetic_sweep({"ERM": 0.5, "CORAL": 1, "ERM+T3A": 2, "ARM": 1.5}))
    verdict = report.chapters[0].verdict
    assert (verdict.choice, verdict.winners) == ("CORAL", ["CORAL"])
    assert (verdict.comparison.shortlist, verdict.comparison.unjudged) == (["CORAL"], [])
    assert re.search(
        r"† Ranked apart.*ERM\+T3A reaches \S+ \S+ points above CORAL.* Then come ARM ",
        report.verdict,
    )
    assert "ERM+T3A†" in report.text()
    alone = report_of(synthetic_sweep({"ERM+T3A": 2}))
    assert alone.chapters[0].verdict.choice is None and "No saved model holds" in alone.verdict
