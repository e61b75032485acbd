"""Stored runs are reused by version, so a rule whose results change must raise its `version`.

After raising one, record the new results with `python tests/test_algorithm_versions.py`.
"""

import json
import sys
from pathlib import Path

import pytest
import torch

from histodg._util.files import write_text
from histodg.algorithms import ALGORITHMS
from histodg.algorithms.contract import Toy, toy_settings
from histodg.plugins import version_of

RECORDED = Path(__file__).with_name("algorithm_versions.json")
NAMES = [name for name in ALGORITHMS if ALGORITHMS[name].__module__.startswith("histodg.")]


def result(name):
    """Unlike the conformance cases, this covers initialization and the rule's own draws."""
    rule = ALGORITHMS[name]
    hparams = toy_settings(rule, 0)
    hparams |= {key: 0.01 for key in hparams if key.split("_")[-1] == "lr"}
    toy = Toy(rule, hparams, dtype=torch.float64)
    learner = toy.learner()
    toy.train(learner, 6)
    logits = learner.predict(toy.unseen()[0][:3]).flatten().tolist()
    return {"version": version_of(rule), "logits": [round(logit, 6) for logit in logits]}


def forgot_to_bump(now, recorded):
    same = now["logits"] == pytest.approx(recorded["logits"], abs=1e-4)
    return now["version"] == recorded["version"] and not same


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_results_change_only_with_the_version(name):
    now, recorded = result(name), json.loads(RECORDED.read_text()).get(name, {})
    assert now["version"] == recorded.get("version"), f"Run `python {__file__}`."
    assert not forgot_to_bump(now, recorded), f"{name}'s results changed. Raise its `version`."


def test_a_changed_rule_is_noticed(monkeypatch):
    monkeypatch.setattr("histodg.algorithms.features.coral", lambda x, y: (x - y).square().mean())
    assert forgot_to_bump(result("CORAL"), json.loads(RECORDED.read_text())["CORAL"])


if __name__ == "__main__":
    before = json.loads(RECORDED.read_text())
    after = {name: result(name) for name in NAMES}
    if stale := [n for n in NAMES if n in before and forgot_to_bump(after[n], before[n])]:
        sys.exit(f"The results of {', '.join(stale)} changed. Raise each `version` first.")
    lines = ",\n".join(f" {json.dumps(name)}: {json.dumps(after[name])}" for name in NAMES)
    write_text(RECORDED, f"{{\n{lines}\n}}\n")
