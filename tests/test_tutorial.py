"""docs/tutorial.md, followed to the letter."""

import csv
import re
import shlex
from pathlib import Path

import h5py
import pytest
from small import use_tiny
from small_bags import INFO, samples

from histodg.config import SimulatorSettings
from histodg.sources.simulator import Simulator

TUTORIAL = Path(__file__).parent.parent / "docs" / "tutorial.md"
FIRST_PATH, SECOND_PATH = TUTORIAL.read_text("utf-8").split("## A second path")


def write_patches(home):
    simulator = Simulator(SimulatorSettings(sites=3, slides=4, patches=10, size=40))
    for domain in simulator.info.domains:
        for number, patch in enumerate(simulator.patches_of(domain)):
            for folder in (home / "patches" / domain / patch.label, home / "new_patches"):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / f"{number}.png").write_bytes(patch.image)


def write_features(home):
    (home / "features").mkdir()
    lines = ["slide_id,site,label,patient"]
    for slide in samples(largest=6):
        with h5py.File(home / "features" / f"{slide.key}.h5", "w") as file:
            file["features"] = slide.bag.features
        lines.append(f"{slide.key}.svs,{slide.domain},{INFO.classes[slide.label]},{slide.group}")
    (home / "labels.csv").write_text("\n".join(lines))


def follow(path, home, shell, downloads=False):
    """Returns the folder that it ends in, and what each command printed."""
    here, printed = home, {}
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```", path, re.M | re.S):
        file = here / text.splitlines()[0].removeprefix("# ")
        if language == "python":
            file.write_text(text)
        elif language:
            for line in text.splitlines():
                words = [re.sub("^~", str(home), word) for word in shlex.split(line)]
                if words[0] == "cd":
                    here = Path(words[1])
                    if downloads:
                        use_tiny(here, **{"train.steps": 40})
                else:
                    printed[line] = shell(*words, cwd=here)
    return here, printed


@pytest.mark.slow
def test_the_tutorial_leads_from_patches_to_a_ranking_and_scores(tmp_path, shell):
    write_patches(tmp_path)
    here, printed = follow(FIRST_PATH, tmp_path, shell, downloads=True)
    assert "9 runs: 9 finished" in printed["histodg status"]
    assert "3 runs: 0 finished, 3 to train" in printed["histodg sweep --algorithms WorstCase"]
    table = (
        printed["histodg report --out report"]
        .partition("held-out balanced accuracy")[2]
        .split("\n\n")[0]
    )
    ranked = re.findall(r"^(\w+) +\d+\.\d", table, re.M)
    assert set(ranked) == {"ERM", "CORAL", "StainAug", "WorstCase", "chance"}
    assert "WorstCase" in (here / "report" / "report.html").read_text("utf-8")
    scores = list(csv.DictReader((here / "scores.csv").read_text().splitlines()))
    assert len(scores) == 40 and all(0 <= float(row["p_tumor"]) <= 1 for row in scores)


@pytest.mark.slow
def test_the_second_path_leads_from_features_to_a_verdict(tmp_path, shell):
    write_features(tmp_path)
    here, printed = follow(SECOND_PATH, tmp_path, shell)
    report = printed["histodg report --out report"]
    verdict, _, table = report.partition("held-out AUROC")
    scores = dict(re.findall(r"^(ERM|CORAL) +(\d+\.\d)", table.split("\n\n")[0], re.M))
    assert scores.keys() == {"ERM", "CORAL"} and float(scores["ERM"]) > 80
    assert "Verdict" in verdict + table and (here / "report" / "report.html").is_file()
