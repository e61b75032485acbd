"""Run keys, shard checksums and scores that no change of the code's structure may move.

The values in golden.json are those of commit 815560d, whose shards of bags held labels. An index
still gives the checksums of those, and "bags without labels" has those of the files. The data is
synthetic.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from small import use_tiny

from histodg import Study
from histodg.shards.index import Location, read_description

GOLDEN = Path(__file__).with_name("golden.json")
SETTINGS = {
    "train.steps": 12,
    "train.eval_every": 6,
    "train.backbone": "tiny",
    "train.frozen": False,
    "train.balance_classes": True,
    "hparams.batch_size": 4,
    "report.metric": "auroc",
    "report.select_by": "auroc",
}
DESIGNS = {
    "each in turn": ({}, {}),
    "leave one domain out": (
        {"sweep.leave_one_domain_out": True},
        {"selection": "leave-one-domain-out"},
    ),
    "validate and test": (
        {"domains.validate": ["b"], "domains.test": ["c"]},
        {"where": "domains=a:b:c"},
    ),
}
"""The settings of each design's sweep, and the options of its report."""


def write_samples(folder, kind):
    """Write three sites of ten patients with two samples each, and return their manifest."""
    random, rows = np.random.default_rng(0), []
    folder.mkdir()
    for shift, site in enumerate("abc"):
        for number in range(20):
            tumor = number // 2 % 2
            if kind == "patches":
                path = folder / f"{site}{number}.png"
                pixels = random.integers(0, 160, (16, 16, 3)) + 10 * shift + 4 * tumor
                Image.fromarray(pixels.astype(np.uint8)).save(path, compress_level=0)
            else:
                path = folder / f"{site}{number}.npy"
                features = random.integers(-8, 8, (9, 8)) / 4 + shift / 4 + tumor / 2
                np.save(path, features.astype(np.float32))
            rows.append((path.name, site, ["normal", "tumor"][tumor], f"{site}-p{number // 2}"))
    manifest = folder / "manifest.csv"
    pd.DataFrame(rows, columns=["path", "domain", "label", "group"]).to_csv(manifest, index=False)
    return manifest


def results_of_every_design(folder):
    """Add, sweep and report on both kinds of sample, and return all that golden.json holds."""
    study, kinds = Study.create(folder / "study"), ["patches", "bags"]
    use_tiny(study.workspace.root, algorithms=["ERM"])
    for kind in kinds:
        study.add(kind, write_samples(folder / kind, kind), synthetic=True)
    reported = {}
    for design, (settings, options) in DESIGNS.items():
        runs = {"datasets": kinds, "algorithms": ["ERM"], "draws": 1, "trials": 1}
        study.sweep(**runs, settings=SETTINGS | settings, workers=1)
        for kind in kinds:
            table = study.report(datasets=kind, metric="auroc", select_by="auroc", **options).scores
            for row in table.query("domain not in ('overall', 'pooled')").itertuples():
                reported[f"{kind}, {design}, {row.domain}"] = row.auroc

    root, losses = study.workspace.root, {}
    for file in sorted(root.glob(".histodg/runs/*/record.json")):
        last = json.loads(file.read_text())["checkpoints"][-1]
        scored = last["validation"] | {d: parts["in"] for d, parts in last["held_out"].items()}
        losses[file.parent.name] = {domain: scores["loss"] for domain, scores in scored.items()}
    shards = {
        file.relative_to(root).as_posix(): hashlib.md5(file.read_bytes()).hexdigest()
        for file in sorted(root.glob("data/shards/**/*.tar"))
    }
    bags = {name: md5 for name, md5 in shards.items() if "/bags/" in name}
    labelled = read_description(Location.of(study.workspace, "bags")).labelled_md5s
    return {
        "shards": shards | dict(zip(bags, labelled, strict=True)),
        "bags without labels": bags,
        "losses by run key": losses,
        "reported": reported,
    }


@pytest.mark.slow
def test_every_design_keeps_its_keys_shards_and_scores(tmp_path):
    golden, found = json.loads(GOLDEN.read_text()), results_of_every_design(tmp_path)
    assert found["shards"] == golden["shards"]
    assert found["bags without labels"] == golden["bags without labels"]
    assert found["losses by run key"].keys() == golden["losses by run key"].keys()
    for key, losses in golden["losses by run key"].items():
        assert found["losses by run key"][key] == pytest.approx(losses, abs=2e-4)
    # Another CPU may put one or two of a site's 96 pairs of samples in the other order.
    assert found["reported"] == pytest.approx(golden["reported"], abs=0.025)
