import json
import re

import pytest
from typer.testing import CliRunner

from histodg.analysis.domainbed import read_domainbed
from histodg.cli import app
from histodg.errors import UserError


def report(*arguments):
    done = CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def numbers(line):
    return re.findall(r"\d+\.\d", line)


def rows(text, method="ERM"):
    return [numbers(line) for line in text.splitlines() if line.startswith(f"{method} ")]


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("position", "rule"), list(enumerate(["training-domain", "leave-one-domain-out", "oracle"]))
)
def test_every_number_of_domainbeds_own_table(real_data, position, rule):
    folder = real_data / "domainbed-sweep"
    expected = (folder / "expected.txt").read_text()
    by_domain, averages = rows(expected)[2 * position : 2 * position + 2]
    (ours,) = rows(report("--domainbed", folder, "--selection", rule))
    assert ours[:9] == by_domain
    assert [*ours[8:10], ours[8]] == averages
    checkpoints = sum(len(run.checkpoints) for run in read_domainbed(folder).records)
    assert f"Total records: {checkpoints}\n" in expected


def write_run(root, test_envs, draw, steps, *, dataset="Toy", f1=False, done=True, **hparams):
    """Each step is (every domain's `in` accuracy, every domain's `out` accuracy)."""
    folder = root / f"run{len(list(root.iterdir()))}"
    folder.mkdir()
    arguments = {"algorithm": "ERM", "dataset": dataset, "test_envs": test_envs, "steps": 2}
    lines = []
    for step, accuracies in enumerate(steps):
        line = {"args": arguments | {"hparams_seed": draw, "trial_seed": 0}, "hparams": hparams}
        for part, values in zip(("in", "out"), accuracies, strict=True):
            for env, value in enumerate(values):
                line[f"env{env}_{part}_acc"] = value
                line |= {f"env{env}_{part}_f1": 1 - value} if f1 else {}
        lines.append(json.dumps(line | {"step": step, "step_time": 0.5}) + "\n")
    (folder / "results.jsonl").write_text("".join(lines))
    if done:
        (folder / "done").write_text("done")
    return folder / "results.jsonl"


@pytest.mark.parametrize(
    ("rule", "score"),
    [("training-domain", "11.0"), ("leave-one-domain-out", "13.0"), ("oracle", "14.0")],
)
def test_each_rule_on_a_small_sweep(tmp_path, rule, score):
    write_run(tmp_path, [0], 0, [([0.11, 0, 0], [1, 0.9, 0.9]), ([0.12, 0, 0], [0.2, 0.5, 0.5])])
    write_run(tmp_path, [0], 1, [([0.13, 0, 0], [0, 0.6, 0.6]), ([0.14, 0, 0], [0.3, 0.5, 0.5])])
    for other in (1, 2):
        for draw, first in ((0, 0.4), (1, 0.8)):
            steps = [([0, first, first], [0, 0, 0]), ([1, 0.5, 0.5], [1, 1, 1])]
            write_run(tmp_path, [0, other], draw, steps)
    printed = report("--domainbed", tmp_path, "--selection", rule)
    assert rows(printed) == [[score]]
    assert "F1" not in printed


def test_histodomainbed_has_f1_and_is_shown_beside_the_paper(tmp_path):
    steps = [([0.6] * 4, [0.9] * 4), ([0.3] * 4, [0.2] * 4)]
    for env in range(4):
        write_run(tmp_path, [env], 0, steps, dataset="HISTOPANTUM", f1=True)
        write_run(tmp_path, [env], 0, steps, dataset="HISTOPANTUM", f1=True, ssl=True)
    printed = report("--domainbed", tmp_path, "--statistics")
    assert ["60.0", "76.8", "0.1", "70.0", "77.6", "0.9"] in rows(printed)
    assert ["60.0", "91.2", "0.6", "70.0", "91.7", "0.5"] in rows(printed, "SSL")
    for words in ("ovarian", "arXiv 2409.17063", "saves no predictions", "SSL on histopantum: "):
        assert words in printed


def test_unfinished_restarted_and_damaged_runs(tmp_path):
    steps = [([0.5] * 3, [0.5] * 3)] * 2
    restarted = write_run(tmp_path, [0], 0, steps)
    restarted.write_text(restarted.read_text() * 2)
    killed = write_run(tmp_path, [1], 0, steps, done=False)
    killed.write_text(killed.read_text()[:-20])
    gathered = read_domainbed(tmp_path)
    assert [len(run.checkpoints) for run in gathered.records] == [2]
    assert gathered.missing == ["Toy/ERM/env1-draw0-trial0"]
    restarted.write_text('{"step": 0}\n')
    with pytest.raises(UserError, match=r"run0.*no field 'args'"):
        read_domainbed(tmp_path)
    with pytest.raises(UserError, match=r"holds no results\.jsonl"):
        read_domainbed(tmp_path / "elsewhere")


def test_a_repeated_run_is_refused_but_a_copy_counts_once(tmp_path):
    for accuracy in (0.6, 0.6):
        write_run(tmp_path, [0], 0, [([accuracy] * 3, [0.5] * 3)])
    assert len(read_domainbed(tmp_path).records) == 1
    write_run(tmp_path, [0], 0, [([0.9] * 3, [0.5] * 3)])
    with pytest.raises(UserError, match=r"run1 and .*run2 repeat one run.*--trial_seed"):
        read_domainbed(tmp_path)


@pytest.mark.parametrize("number", [3, -1])
def test_a_held_out_domain_that_was_not_scored_is_named(tmp_path, number):
    write_run(tmp_path, [number], 0, [([0.5] * 3, [0.5] * 3)])
    with pytest.raises(
        UserError, match=f"test_envs hold out domain {number}, but it scores only 3"
    ):
        read_domainbed(tmp_path)
