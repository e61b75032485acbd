import csv
import html
import io
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from fake_runs import make_run, record_of, synthetic_sweep, write_metrics
from PIL import Image
from sklearn import metrics
from small import use_tiny
from typer.testing import CliRunner

from histodg._util.images import encode
from histodg._util.outputs import write_output
from histodg.analysis.comparability import check_comparable
from histodg.analysis.results import Results
from histodg.cli import app
from histodg.config import ReportSettings, ShardSettings, load_settings
from histodg.dataset import DatasetInfo, Patch
from histodg.errors import UserError
from histodg.render.mistakes import gallery
from histodg.render.report import Report
from histodg.runs.collection import Gathered
from histodg.runs.predictions import probabilities_of
from histodg.shards.index import Location, read_index
from histodg.shards.pack import pack_dataset
from histodg.workspace.template import create_workspace

SCRIPT = '<script>document.title="x"</script>'
TEX = r"\input{x} $_^&#%~ [Köln]|乳腺"
FORMULA = "=1+1"
DOMAINS = (SCRIPT, TEX, FORMULA)
SIZE = 40


def report(*arguments):
    done = CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def patches_of(domain):
    """A patch's grey level is its number, which its origin also holds."""
    for number in range(SIZE):
        image = encode(np.full((16, 16, 3), 5 * number, np.uint8))
        yield Patch(image, "png", ["normal", "tumor"][number % 2], "", f"case-{number}")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Runs on real shards, under names that are markup in every format."""
    workspace = create_workspace(tmp_path_factory.mktemp("study") / "workspace")
    classes = ["normal", "tumor"]
    info = DatasetInfo(name="toy", domains=DOMAINS, classes=classes, positive="tumor", size=16)
    location = Location.of(workspace, "toy")
    description = pack_dataset(info, patches_of, location, ShardSettings())
    index = read_index(location).patches.set_index(["domain", "origin"])["key"]
    skills = {"ERM": 0.6, "MTL": 0, "StainAug": 1.4}
    sweep = synthetic_sweep(skills, domains=DOMAINS, trials=2, groups=5, patches=SIZE // 5)
    for record in sweep.records:
        record.spec.data.fingerprint = description.fingerprint
        record.warnings = [
            "<b>Split</b> by patch.",
            "Left out 2 unreadable tiles of 1 slide, such as Jane Doe.svs.",
            "/home/ann/weights/w.pt is not pretrained.",
        ]
    sweep.records[0].status = "diverged"

    def predictions(record):
        table = sweep.predictions(record)
        numbers = "case-" + table["key"].astype(int).astype(str)
        return table.assign(key=[index[record.spec.held_out[0], number] for number in numbers])

    gathered = Gathered(sweep.records, [], predictions)
    write_metrics(workspace.metrics, gathered)
    return workspace, gathered


@pytest.fixture(scope="module")
def folder(study):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(study[0].root)
        assert "Verdict on toy (synthetic)" in report("--out", "report")
    return study[0].root / "report"


@pytest.mark.slow
def test_names_stay_text(folder):
    page = (folder / "report.html").read_text()
    assert SCRIPT not in page
    assert SCRIPT in html.unescape(page)
    assert "<b>Split" not in page
    assert r"\<script\>" in (folder / "report.md").read_text()
    for name in ("scores.csv", "tables/toy-f1.csv", "tables/toy-winner.csv"):
        fields = {f for row in csv.reader((folder / name).read_text().splitlines()) for f in row}
        assert {f"'{FORMULA}", SCRIPT, TEX} <= fields
    figure = ElementTree.parse(folder / "figures" / "toy-domains.svg")
    assert FORMULA in set(figure.getroot().itertext())


@pytest.mark.slow
def test_the_page_holds_everything_and_fetches_nothing(folder, study):
    page = html.unescape((folder / "report.html").read_text())
    fingerprint = study[1].records[0].spec.data.fingerprint
    for words in (fingerprint, "1 run diverged", "by patch.", "MTL†", "StainAug gets most wrong"):
        assert words in page
    assert page.index("Verdict on") < page.index("<img") < page.index("Warnings</h2>")
    assert all(
        link.startswith(("data:", "#")) for link in re.findall(r'(?:src|href)="(.*?)"', page)
    )


@pytest.mark.slow
def test_the_files_name_nobody_and_the_workspace_resolves_their_keys(folder, study, shell):
    workspace, gathered = study
    keys = "|".join(gathered.predictions(gathered.records[0])["key"])
    private = re.compile(
        rf"case-\d|slide\d|Jane|/home|/ann|{re.escape(str(workspace.root))}|{keys}"
    )
    for file in filter(Path.is_file, folder.rglob("*")):
        assert not private.search(re.sub(r"base64,[^\"]*", "", file.read_text())), file

    page = (folder / "report.html").read_text()
    table = re.search(r"\.histodg/row-keys/\S+\.csv", page)[0]
    rows = pd.read_csv(workspace.root / table, index_col="key")
    shown = re.findall(r"<b>(\w+)</b><br>called.*<br>(S\d+), patient (P\d+)", page)
    assert len(shown) > 3
    for label, sample, patient in shown:
        number = int(rows.at[sample, "sample"].removeprefix("case-"))
        assert label == ["normal", "tumor"][number % 2]
        assert rows.at[patient, "patient"] == f"slide{number // (SIZE // 5)}"
    staged = shell("git", "add", "--all", "--dry-run", cwd=workspace.root)
    assert "report/scores.csv" in staged
    assert not any(name in staged for name in ("report.html", "predictions.csv", "row-keys"))


@pytest.mark.slow
def test_weights_that_a_method_names_by_their_path_lose_it(tmp_path):
    method = "ERM+resnet18:/home/ann/my weights/w.pt"
    sweep = synthetic_sweep({"ERM": 0.2, method: 2}, trials=2, groups=5, patches=8)
    assert not check_comparable(sweep.records, mix=False)
    Report(Results(sweep, ReportSettings())).save(tmp_path)
    assert "ERM+resnet18:w.pt#" in (tmp_path / "scores.csv").read_text()
    for file in filter(Path.is_file, tmp_path.rglob("*")):
        assert not re.search(
            "/home|/ann|my weights", re.sub(r"base64,[^\"]*", "", file.read_text())
        ), file


@pytest.mark.slow
def test_the_latex_compiles(folder, shell):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    log = shell("pdflatex", "-interaction=nonstopmode", "-halt-on-error", "report.tex", cwd=folder)
    assert "Output written on report.pdf" in log
    assert "Overfull" not in log


PROBE = """<script>addEventListener("load", () => {
  const table = document.getElementById("toy-f1"), headings = table.querySelectorAll("th button");
  const order = (column) => {
    headings[column].click();
    return [...table.tBodies[0].rows].map((row) => row.cells[0].textContent);
  };
  document.body.textContent = JSON.stringify({
    title: document.title,
    heading: headings[1].textContent,
    orders: [order(4), order(4), order(0)],
    drawn: [...document.images].map((image) => image.naturalWidth > 0),
  });
})</script>"""


@pytest.mark.slow
def test_the_page_in_a_browser(folder, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    page = tmp_path / "page.html"
    page.write_text((folder / "report.html").read_text().replace("</body>", f"{PROBE}</body>"))
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --dump-dom"
    )
    command = [chromium, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.insert(1, "--no-sandbox")
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (seen["title"], seen["heading"]) == ("Domain generalization report", SCRIPT)
    best_first = ["StainAug", "ERM", "MTL†"]
    assert seen["orders"] == [best_first, best_first[::-1], sorted(best_first)]
    assert len(seen["drawn"]) > 3
    assert all(seen["drawn"])


def test_the_gallery_shows_the_worst_mistakes_with_their_own_images(study, tmp_path):
    workspace, gathered = study
    results = Results(gathered, ReportSettings())
    shown = gallery(results, "toy", "ERM", workspace)
    for mistake in shown.mistakes:
        grey = np.asarray(Image.open(io.BytesIO(mistake.jpeg))).mean()
        assert grey == pytest.approx(5 * int(mistake.origin.removeprefix("case-")), abs=1)
        assert (
            mistake.label
            == ["normal", "tumor"][int(mistake.origin.removeprefix("case-")) % 2]
            != mistake.predicted
        )
    runs = [r for r in results.runs("toy", "ERM") if r.spec.held_out == [SCRIPT]]
    tables = [gathered.predictions(run).sort_values("key") for run in runs]
    mean = np.mean([probabilities_of(table) for table in tables], 0)
    worst = mean[np.arange(SIZE), tables[0]["label"]].argmin()
    assert shown.mistakes[0].key == tables[0]["key"].iloc[worst]

    without = gallery(results, "toy", "ERM", create_workspace(tmp_path / "clone"))
    assert "dvc pull" in without.note
    assert [(m.key, m.jpeg) for m in without.mistakes] == [(m.key, None) for m in shown.mistakes]


@pytest.mark.slow
def test_full_and_small_datasets_with_gaps_as_png(tmp_path):
    skills = {"midog22": (0.9, 0.8, 0.7), "midog22_small": (0.5, 0.6, 0.7)}
    runs = [
        make_run(method, domain, [(0.9, value)], dataset=dataset)
        for dataset, values in skills.items()
        for method, value in zip(("ERM", "IRM", "SSL"), values, strict=True)
        for domain in "abc"
    ]
    runs.append(make_run("IGA", "a", [], dataset="midog22", status="diverged"))
    Report(Results(Gathered(runs), ReportSettings())).save(tmp_path, figures="png")
    markdown = (tmp_path / "report.md").read_text()
    assert "Spearman's rank correlation: -1.00 over 3 algorithms" in markdown
    assert "no exact replication" in markdown
    links = re.findall(r"\]\((figures/.*?)\)", markdown)
    assert "figures/ranks.png" in links
    assert {Image.open(tmp_path / link).format for link in links} == {"PNG"}
    small = (tmp_path / "tables" / "datasets-small.csv").read_text().splitlines()
    assert [line.split(",")[0] for line in small] == ["algorithm", "SSL", "IRM", "ERM"]


@pytest.mark.slow
def test_a_second_report_reads_no_predictions(study, folder, shell):
    command = sys.executable, "-X", "importtime", "-m", "histodg", "report", "--algorithm", "MTL"
    printed = shell(*command, cwd=study[0].root)
    assert "Verdict on toy" in printed
    assert not re.search(r"\| +(pandas|matplotlib|torch|sklearn)\n", printed)


@pytest.mark.slow
def test_a_changed_file_is_kept_unless_forced_and_outdated_tables_go(study, tmp_path):
    made = Report(Results(study[1], ReportSettings()))
    write_output(tmp_path / "tables" / "earlier.csv", "ours")
    (tmp_path / "tables" / "mine.csv").write_text("mine")
    (tmp_path / "scores.csv").write_text("mine")
    with pytest.raises(UserError, match=r"(?s)scores\.csv.*--force"):
        made.save(tmp_path)
    assert not (tmp_path / "report.html").exists()
    assert (tmp_path / "scores.csv").read_text() == "mine"
    made.save(tmp_path, force=True)
    assert made.save(str(tmp_path)) == tmp_path / "report.html"
    assert [(tmp_path / "tables" / f"{n}.csv").exists() for n in ("earlier", "mine")] == [0, 1]
    assert made.scores.equals(pd.read_csv(tmp_path / "scores.csv"))
    frame = re.fullmatch(r'<iframe [^<>]* srcdoc="([^"]*)"></iframe>', made._repr_html_())
    assert html.unescape(frame[1]) == (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_confusion_and_recall_by_domain_agree_with_scikit_learn(study, folder):
    gathered = study[1]
    runs = [r for r in gathered.records if (r.spec.method, *r.spec.held_out) == ("ERM", TEX)]
    table = pd.concat(map(gathered.predictions, runs))
    answers = table["label"], probabilities_of(table).argmax(1)
    found = pd.read_csv(folder / "tables" / "toy-confusion.csv")
    found = found[(found["algorithm"] == "ERM") & (found["domain"] == TEX)]
    assert found["recall"].tolist() == pytest.approx(metrics.recall_score(*answers, average=None))
    counts = found[["called normal", "called tumor"]].to_numpy()
    assert (counts * len(runs) == metrics.confusion_matrix(*answers)).all()
    for name in ("verdict", "confusion", "roc", "calibration"):
        assert (folder / "figures" / f"toy-{name}.svg").is_file()


@pytest.mark.slow
def test_current_keeps_the_runs_that_params_would_give(study, monkeypatch):
    from histodg.planning.specs import plan_runs

    workspace = study[0]
    use_tiny(workspace.root)
    changes = {"dataset": "toy", "algorithms": ["ERM", "CORAL"]}
    settings = load_settings(workspace.params).changed(changes)
    fixed = settings.changed({"hparams.lr": 0.123})
    runs = [
        record_of(spec, make_run("ERM", spec.held_out, [(0.9, f1)], domains=DOMAINS).checkpoints)
        for wanted, f1 in ((settings, 0.611), (fixed, 0.877))
        for spec in plan_runs(wanted, workspace)
    ]
    monkeypatch.chdir(workspace.root)
    monkeypatch.setattr("histodg.sweep.history.gather_runs", lambda workspace: Gathered(runs))
    with pytest.raises(UserError, match="shards of toy are not up to date"):
        report("--current")
    monkeypatch.setattr("histodg.shards.current.why_stale", lambda workspace, name: None)
    with pytest.raises(UserError, match=r"--where hparams\.lr=0\.123"):
        report()
    printed = report("--current")
    assert ("61.1" in printed, "87.7" in printed) == (True, False)
    assert "87.7" in report("--where", "hparams.lr=0.123")
    assert "Warning: Mixed on request" in report("--mix")
    printed = report("--compare", "hparams.lr")
    assert re.search(r"ERM \[lr=0.123\] +\+26.6", printed)
