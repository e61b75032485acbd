import itertools
import re
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from fake_runs import (
    DOMAINS,
    make_run,
    make_spec,
    record_of,
    scores,
    sweep_with_scores,
    synthetic_sweep,
    together,
    with_predictions,
    write_metrics,
)
from scipy import stats

from histodg.analysis.results import Results
from histodg.analysis.verdict import choose
from histodg.config import ReportSettings
from histodg.diagnosis.presentation import advice
from histodg.diagnosis.shifts import Shift
from histodg.diagnosis.survey import observed_gap
from histodg.render.figures import verdict_plot
from histodg.render.paper import rank_correlation
from histodg.render.report import Report
from histodg.runs.collection import Gathered
from histodg.runs.fold import Roles
from histodg.runs.predictions import score
from histodg.runs.record import Checkpoint
from histodg.workspace import Workspace


def report_of(gathered, baseline=None, **settings):
    def command(results, dataset, method):
        return f"histodg fit {method}", []

    return Report(Results(gathered, ReportSettings(**settings)), baseline, fit_command=command)


def verdict_of(gathered, **options):
    """Gives the verdict without its first sentence, which says that `tiny` is untrained."""
    title, untrained, *lines = report_of(gathered, **options).verdict.splitlines()
    assert untrained.startswith("The backbone is untrained.") and len(lines) < 10
    return "\n".join([title, *lines])


def validated_as_held_out(gathered, **changes):
    for record in gathered.records:
        (checkpoint,) = record.checkpoints
        for domain in checkpoint.validation:
            twins = (r for r in gathered.records if r.spec.held_out == [domain])
            found = next(r for r in twins if r.spec.method == record.spec.method)
            held_out = found.checkpoints[0].held_out[domain]["all"]
            checkpoint.validation[domain] = held_out.model_copy(update=changes)
    return gathered


@pytest.mark.slow
@pytest.mark.parametrize("metric", ["f1", "balanced_accuracy", "auroc"])
def test_the_six_answers_come_in_order_and_find_what_was_planted(metric):
    skills = {"ERM": 0.9, "CORAL": 0.9, "IGA": -0.1, "StainAug": 1.7, "SSL": 1.71}
    lines = verdict_of(synthetic_sweep(skills, groups=20), metric=metric).splitlines()
    assert lines[1].startswith("1. Of 5 methods, 4 are shown to beat chance in ")
    assert lines[2].startswith("2. There is a domain gap of ")
    assert re.match(r"3\. (SSL|StainAug) scores \S+ points above ERM \(95% interval ", lines[3])
    assert lines[3].endswith("Worse than ERM: IGA.")
    assert set(re.match(r"4\. Could be the best: (.*?)\.", lines[4])[1].split(", ")) == {
        "SSL",
        "StainAug",
    }
    assert "at these sites, with these training patients, and is corrected for 4 " in lines[3]
    assert lines[5].startswith(f"5. At one new site, expect {lines[3].split()[1]}'s ")
    assert lines[7] == f"   histodg fit {lines[3].split()[1]}"


def test_a_model_that_a_constant_answer_beats_is_never_recommended():
    gathered = synthetic_sweep({"ERM": 0.3, "CORAL": 0.5}, label_of=lambda _, index: index % 5 == 0)
    verdict = verdict_of(gathered, metric="accuracy")
    assert "1. Nothing beats chance in accuracy." in verdict
    assert "a constant answer 80.0" in verdict
    assert "Train no model yet. Try -S train.balance_classes=true" in verdict
    assert "histodg fit" not in verdict
    assert "histodg fit CORAL" in verdict_of(gathered, metric="balanced_accuracy")


@pytest.mark.parametrize("skill", [0, 0.3])
def test_guessing_among_many_classes_is_not_recommended_under_macro_f1(skill):
    random, labels, records, tables = np.random.default_rng(0), np.arange(800) % 8, [], {}
    for domain, trial in itertools.product(DOMAINS, range(3)):
        spec = make_spec("ERM", domain, trial=trial)
        spec.data.classes, spec.data.positive = list("stuvwxyz"), None
        p = (1 - skill) * random.dirichlet([1] * 8, 800) + skill * np.eye(8)[labels]
        held_out = {domain: {"all": score(labels, p.astype(np.float32), None)}}
        last = Checkpoint(step=1, losses={}, validation={"x": scores(0.5)}, held_out=held_out)
        records.append(record_of(spec, [last]))
        tables[spec.name] = (
            pd.DataFrame(p)
            .add_prefix("p")
            .assign(
                step=1,
                domain=domain,
                key=range(800),
                part="in",
                label=labels,
                group=np.arange(800) // 40,
            )
        )
    report = report_of(Gathered(records, [], lambda record: tables[record.spec.name]))
    assert report.chapters[0].verdict.comparison.over_chance["ERM"].sign > 0
    assert ("histodg fit" in report.verdict) == bool(skill)
    assert bool(re.search("1. Nothing .* even a random guess", report.verdict)) != bool(skill)


def test_one_method_is_not_said_to_have_won():
    lines = verdict_of(synthetic_sweep({"ERM": 1})).splitlines()
    assert lines[1].startswith("1. ERM is shown to beat chance in F1. ERM reaches ")
    assert lines[3].startswith("3. Only ERM was run.")
    assert lines[4].startswith("4. ERM is the only method judged.")


def test_runs_that_diverged_are_not_said_to_be_awaited():
    runs = [make_run(held_out=domain, curve=[], status="diverged") for domain in DOMAINS]
    assert "as runs diverged. Try a lower hparams.lr." in verdict_of(Gathered(runs))


def test_an_unfinished_method_does_not_squeeze_the_opening_figure():
    gathered = sweep_with_scores(
        {"ERM": (0.7, 0.71, 0.72), "CORAL": (0.72, 0.74, 0.74), "IRM": (0.7, 0.8)}
    )
    table = report_of(gathered).chapters[0].differences
    assert max(row[2].interval[1] for row in table.rows) > 0.2
    left, right = verdict_plot("toy", table).figure.axes[0].get_xlim()
    assert -10 < left < right < 10


def test_oracle_selection_recommends_nothing():
    verdict = verdict_of(synthetic_sweep({"ERM": 1, "CORAL": 2}), selection="oracle")
    assert "no basis for a choice" in verdict
    assert "histodg fit" not in verdict


def test_no_gap_a_shifted_threshold_and_lost_signal():
    def gap(**changes):
        return verdict_of(validated_as_held_out(synthetic_sweep({"ERM": 0.6}), **changes))

    assert "2. There is no measurable domain gap" in gap()
    accurate = {"f1": 0.9, "balanced_accuracy": 0.9}
    assert "so the threshold has shifted. " in gap(**accurate)
    assert "signal is lost and no calibration restores it" in gap(auroc=0.97, **accurate)


def test_a_shifted_threshold_is_told_although_auroc_shows_no_gap():
    gathered = validated_as_held_out(synthetic_sweep({"ERM": 0.6}), balanced_accuracy=0.9)
    line = verdict_of(gathered, metric="auroc").splitlines()[2]
    held_out = report_of(gathered).scores.query("domain == 'average'")["balanced_accuracy"].item()
    assert line.startswith("2. There is no measurable domain gap in this measure")
    assert f"But AUROC holds while accuracy falls by {90 - 100 * held_out:.1f} points" in line


@pytest.mark.slow
@pytest.mark.parametrize("has_gap", [False, True, None])
def test_diagnose_advises_stain_treatments_only_where_runs_show_a_gap(tmp_path, has_gap):
    gathered, workspace = synthetic_sweep({"ERM": 0.6}), Workspace.at(tmp_path)
    write_metrics(workspace.metrics, gathered if has_gap else validated_as_held_out(gathered))
    info = SimpleNamespace(name="toy", kind="patches")
    shards = SimpleNamespace(info=info, fingerprint="other" if has_gap is None else "f" * 16)
    gap = observed_gap(workspace, shards, ReportSettings())
    said = advice(
        SimpleNamespace(info=info, observed=gap, shifts={"covariate": Shift(1, 0.9, True)})
    )
    assert ("stain treatments" in said) == bool(has_gap)
    assert ("no measurable domain gap" in said) == (has_gap is False)
    assert ("histodg sweep -d toy -a ERM" in said) == (has_gap is None)


def test_more_trials_come_with_their_odds_and_their_time():
    scores = {"ERM": (0.70, 0.72, 0.71), "CORAL": (0.75, 0.74, 0.77), "IGA": (0.5,)}
    report = report_of(replace(sweep_with_scores(scores), screened_out={"toy": ["IGA"]}))
    study = report.chapters[0].verdict.comparison.outlook.study
    assert study.patient_factor == 1 and study.probability >= 0.5
    # A trial is six runs of ten seconds.
    more, odds = study.trials - 3, round(study.probability, 1)
    assert (
        f"would settle whether CORAL beats ERM with a probability of about {odds:.0%}"
        f" (sweep again with --trials {study.trials} --screen, about {60 if more == 1 else more} "
    ) in report.verdict


def test_where_slides_leave_the_doubt_more_trials_are_not_advised():
    report = report_of(synthetic_sweep({"ERM": 0.1}, groups=6), metric="accuracy")
    assert report.chapters[0].verdict.comparison.outlook.study.patient_factor > 1
    assert not re.search("--trials|histodg fit", report.verdict)


def test_a_method_that_collapsed_is_counted_and_not_chosen():
    scores = {"ERM": (0.8, 0.81, 0.805), "IRM": (0.99, 0.6, 0.99)}
    verdict = verdict_of(sweep_with_scores(scores, "ab"))
    assert "Collapsed towards chance: IRM (1 of 3 trials)." in verdict
    assert "train ERM, as the trials of IRM are unsteady" in verdict


def test_a_winner_is_told_how_often_it_could_still_collapse():
    scores = {"ERM": (0.8, 0.805, 0.795), "IRM": (0.85, 0.85, 0.85)}
    verdict = verdict_of(sweep_with_scores(scores, "ab"), metric="accuracy")
    # 0.37³ is 5%, and the lead of 5 points is a seventh of the 35 above chance.
    assert "none of 3 trials did, which allows a rate of up to 63%, and 14% would undo" in verdict


@pytest.mark.parametrize(
    ("scores", "winners", "unsteady", "choice"),
    [
        ({"RandStainNA": 0.63, "ANDMask": 0.604, "ERM": 0.592}, ["ANDMask"], [], "RandStainNA"),
        ({"ANDMask": 0.906, "ERM": 0.9}, [], [], "ERM"),
        ({"ANDMask": 0.906, "ERM": 0.9}, ["ANDMask"], [], "ANDMask"),
        ({"IRM": 0.9, "CORAL": 0.85, "ERM": 0.8}, [], ["IRM"], "CORAL"),
        ({"ERM": 0.8, "CORAL": 0.7}, [], ["ERM"], "ERM"),
        ({"IRM": 0.9}, ["IRM"], ["IRM"], "IRM"),
        ({}, [], [], None),
    ],
)
def test_the_choice_is_the_best_steady_mean_or_erm_on_a_near_tie(scores, winners, unsteady, choice):
    assert choose(scores, "ERM", winners, unsteady) == choice


@pytest.mark.parametrize("slowdown", [0.1, 10])
@pytest.mark.parametrize(("skill", "choice"), [(1, "ERM"), (1.15, "StainAug")])
def test_no_clock_decides_the_choice(slowdown, skill, choice):
    gathered = synthetic_sweep({"ERM": 1, "StainAug": skill}, slowdown=slowdown, domains="ab")
    assert report_of(gathered).chapters[0].verdict.choice == choice


def test_embedding_counts_in_the_cost():
    dino = "ERM+facebook/dinov2-small"
    gathered = synthetic_sweep({dino: 1.5, "ERM": 1})
    for record in gathered.records:
        record.spec.protocol.frozen = True
    assert "takes 10.0 s a run after embedding, which was not timed" in verdict_of(gathered)
    for record in gathered.records:
        record.embedding_seconds = 360 if record.spec.method == dino else 20
    report = report_of(gathered)
    assert "The backbone is untrained. The runs of ERM use `tiny`" in report.verdict
    assert f"{dino} takes 10.0 s a run after 6.0 min to embed" in report.verdict
    costs = {row[0].text: [e.text for e in row[2:]] for row in report.chapters[0].cost.rows}
    assert costs[dino] == ["10.0 s", "12.01×", "6.0 min"]


@pytest.mark.parametrize("changes", [{"backbone": "resnet18.a1_in1k"}, {"kind": "bags"}])
def test_pretrained_backbones_and_stored_features_are_not_called_untrained(changes):
    assert "untrained" not in report_of(synthetic_sweep({"ERM": 1}, trials=1, **changes)).verdict


@pytest.mark.slow
def test_the_untrained_backbone_comes_first_in_every_format(tmp_path):
    report_of(synthetic_sweep({"ERM": 1}, trials=1)).save(tmp_path)
    for name in ("report.html", "report.md", "report.tex"):
        text = (tmp_path / name).read_text()
        assert text.index("The backbone is untrained.") < text.index("to beat chance")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sweep", "words"),
    [
        ({"trials": 1}, "one trial cannot show"),
        ({"named_groups": False}, "no known slide or patient"),
        ({"groups": 1}, "one group in a, b, c"),
    ],
)
def test_too_little_evidence_is_said_and_no_win_is_declared(sweep, words):
    verdict = verdict_of(synthetic_sweep({"ERM": 0.5, "StainAug": 2}, **sweep))
    assert re.search(f"^Provisional, .*{words}", verdict, re.MULTILINE)
    assert "3. StainAug scores" not in verdict
    assert "There is a domain gap" not in verdict


def test_few_groups_and_an_absent_baseline():
    gathered = synthetic_sweep({"CORAL": 1, "ARM": 1}, groups=3)
    assert "ERM has no complete runs" in verdict_of(gathered)
    verdict = verdict_of(gathered, baseline="CORAL")
    assert "Only CORAL was run without unlabelled data" in verdict
    assert "only 3 groups in a" in verdict
    assert "† Ranked apart, for using the new site's unlabelled data: ARM reaches " in verdict


@pytest.mark.parametrize("lacking", ["/ERM/", "/IRM/", "/IRM/a-draw0-trial1", "toy/"])
def test_without_some_predictions_nothing_is_claimed_and_the_remedy_is_to_pull(lacking):
    whole = synthetic_sweep({"ERM": 1, "IRM": 2}, domains="ab", trials=2, patches=4)

    def predictions(record):
        return None if lacking in record.spec.name else whole.predictions(record)

    report = report_of(replace(whole, predictions=predictions))
    verdict = report.chapters[0].verdict
    assert (verdict.winners, verdict.choice, verdict.comparison.outlook) == ([], None, None)
    assert not any(entry.interval for row in report.chapters[0].differences.rows for entry in row)
    assert "`dvc pull`" in report.verdict
    assert not re.search("95%|histodg fit|check the labels", report.text(statistics=True))
    recorded = report.scores["domain"] != "pooled"
    pd.testing.assert_frame_equal(report.scores[recorded], report_of(whole).scores[recorded])
    for row in report.scores[~recorded].itertuples():
        assert np.isnan(row.score) == (lacking in f"toy/{row.algorithm}/a-draw0-trial1")


def test_the_winner_is_picked_without_its_own_score():
    by_domain = {"ERM": (0.8, 0.8, 0.8), "Lucky": (0.99, 0.72, 0.72)}
    runs = [
        make_run(method, domain, [(0.9, value)], trial=trial)
        for method, values in by_domain.items()
        for domain, value in zip(DOMAINS, values, strict=True)
        for trial in (0, 1)
    ]
    report = report_of(with_predictions([*runs, make_run("Half", "a", [(0.9, 1.0)])]))
    assert [p.method for p in report.chapters[0].verdict.fair_picks] == ["ERM", "Lucky", "Lucky"]
    assert re.search(r"Lucky is flattered .* gives 74\.7\.", report.verdict)
    assert "Not judged, being incomplete: Half." in report.verdict
    assert "corrected for 2 comparisons" in report.chapters[0].differences.notes[0]


@pytest.mark.parametrize(("validation", "agrees"), [(0.8, False), (0.95, True)])
def test_a_choice_made_on_the_test_domains_is_said_to_be_one(validation, agrees):
    design = {"domains": "abc", "roles": Roles(train=["a"], validation=["b"], test=["c"])}
    runs = [
        make_run(method, "c", [(seen, tested + trial / 200)], trial=trial, **design)
        for method, seen, tested in (("ERM", 0.9, 0.75), ("StainAug", validation, 0.85))
        for trial in range(3)
    ]
    verdict = verdict_of(with_predictions(runs))
    assert "histodg fit StainAug" in verdict
    assert ("flatters" in verdict) != agrees
    assert ("train ERM: validation alone picks it, and it scores 75.5." in verdict) != agrees


def test_what_the_method_to_train_misses_is_said():
    gathered = synthetic_sweep({"ERM": 1})
    assert not re.search("finds only|one class", verdict_of(gathered))
    for record in gathered.records:
        table, (domain,) = gathered.predictions(record), record.spec.held_out
        found = table["label"] * (table["key"].astype(int) % 10 < 6) * (domain != "c")
        table.loc[:, "p1"] = found.astype(np.float32)
        table.loc[:, "p0"] = 1 - table["p1"]
        whole = score(table["label"].to_numpy(), table[["p0", "p1"]].to_numpy(), 1)
        record.checkpoints[0].held_out[domain]["all"] = whole
    assert (
        "ERM finds only 40% of the tumor patches. In at least one trial, ERM gave every patch of c"
    ) in verdict_of(gathered, metric="balanced_accuracy")


def test_chance_gives_one_answer_at_every_site_although_some_have_one_class():
    def label_of(domain, index):
        return {"a": index % 2, "b": 0 * index, "c": 0 * index + 1}[domain]

    gathered = synthetic_sweep({"ERM": 1}, trials=1, label_of=label_of)
    report = report_of(gathered, metric="balanced_accuracy")
    levels = report.chapters[0].scores["balanced_accuracy"].chance[1:5]
    assert [entry.value for entry in levels] == [0.5, 1, 0, 0.5]
    assert "a constant answer 50.0" in report.verdict
    assert "Left out, as they have one class: b, c." in report.verdict
    averaged = report_of(gathered, metric="balanced_accuracy", summary="average")
    assert "a constant answer 50.0" in averaged.verdict
    assert "Only one class is in b, c" in averaged.verdict


def test_a_screened_out_method_is_neither_worse_nor_unfinished():
    dropped = synthetic_sweep({"IGA": -1}, trials=1)
    gathered = together(synthetic_sweep({"ERM": 1, "CORAL": 1}), dropped)
    report = report_of(replace(gathered, screened_out={"toy": ["IGA"]}))
    text = report.text(statistics=True)
    assert "1. Every judged method is shown to beat chance" in report.verdict
    assert "4. Could be the best of the methods judged: " in report.verdict
    assert "Screened out, and not shown to be worse: IGA." in report.verdict
    assert re.search(r"IGA \(screened out\)( +\d+\.\d){7}\n", text)
    assert re.search(r"IGA \(screened out\) +-\d+\.\d +n/a +n/a", text)
    assert not re.search(r"\*|ncomplete|Worse than", text)
    assert set(report.scores.query("algorithm == 'IGA'")["complete"]) == {"screened out"}


def test_rank_correlation_agrees_with_scipy_on_ties():
    pairs = [(1, 2), (2, 2), (2, 5), (4, 3), (5, 9)]
    expected = stats.spearmanr(*zip(*pairs, strict=True)).statistic
    assert rank_correlation(pairs) == f"{expected:.2f} over 5 algorithms"
    assert "needs three" in rank_correlation(pairs[:2])
