"""How time and memory grow with a synthetic cohort: `python -m benchmarks.cohort_size`.

Each cohort has 100 patients a site on average, one bag a patient, and survival as its target. The
smaller cohort is the larger one's peer.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from tabulate import tabulate

from histodg.runs.record import RunRecord

TILES, WIDTH = 16, 64
COMMANDS = {
    "add": "add cohort ../table.csv --column time=days --column event=died --synthetic",
    "sweep": "sweep -a ERM,CORAL --trials 1 --workers 1",
    "report": "report --out report",
    "fit": "fit ERM",
}


def write_cohort(folder: Path, sites: int) -> None:
    random, patients = np.random.default_rng(0), 100 * sites
    shares = random.lognormal(0, 1, sites)
    site = np.r_[np.arange(sites), random.choice(sites, patients - sites, p=shares / shares.sum())]
    looks, risk = random.normal(0, 0.5, (sites, WIDTH)), random.normal(size=patients)
    for patient in range(patients):
        bag = random.normal(looks[site[patient]], 1, (TILES, WIDTH))
        bag[:, :8] += risk[patient]
        np.save(folder / f"{patient}.npy", bag.astype(np.float16))
    lived, followed = random.exponential(1000 * np.exp(-risk)), random.uniform(0, 3000, patients)
    table = {
        "path": [f"{n}.npy" for n in range(patients)],
        "patient": range(patients),
        "site": site,
    }
    outcome = {"days": np.minimum(lived, followed).round(), "died": (lived < followed).astype(int)}
    pd.DataFrame(table | outcome).to_csv(folder / "table.csv", index=False)


def run(command: str, folder: Path) -> tuple[float, float]:
    """Returns a command's seconds, and the gigabytes of its largest process."""
    started, words = time.perf_counter(), [sys.executable, "-m", "histodg", *command.split()]
    with subprocess.Popen(
        words, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"`histodg {command}` failed in {folder}.")
    return time.perf_counter() - started, usage.ru_maxrss / 1e6


def measure(sites: int) -> dict[str, tuple[float, float]]:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_cohort(folder, sites)
        run("init study", folder)
        found = {name: run(command, folder / "study") for name, command in COMMANDS.items()}
        records = map(RunRecord.read, folder.glob("study/.histodg/runs/*/record.json"))
        training = median(r.timings.training for r in records if r.spec.method == "CORAL")
    return found | {"CORAL's 100 steps": (training, np.nan)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, nargs=2, default=[50, 200])
    sites = parser.parse_args().sites
    small, large = map(measure, sites)
    rows = [
        [name, seconds, large[name][0], large[name][0] / seconds, memory, large[name][1]]
        for name, (seconds, memory) in small.items()
    ]
    header = ["", *(f"s at {n} sites" for n in sites), "ratio", *(f"GB at {n}" for n in sites)]
    print(tabulate(rows, header, "pipe", floatfmt=".2f"))


if __name__ == "__main__":
    main()
