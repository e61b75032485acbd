"""The time of one run on bags beside a plain loop, or the memory that large bags need.

python -m benchmarks.bags [--manifest FILE]
python -m benchmarks.bags --memory [--bags 1000]    (needs 15 GB of temporary space)
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks.bags_data import NAME, SyntheticBags, bags_of, settings_of, workspace_of
from benchmarks.bags_plain import Labelled, plain_run
from benchmarks.packing import measure
from histodg._util.yaml_text import edit_params
from histodg.algorithms.distributed import World
from histodg.planning.specs import plan_runs
from histodg.runs.predictions import score
from histodg.shards.bags import BagReader
from histodg.shards.index import FORMAT
from histodg.training.order import Rows
from histodg.training.runner import Runner
from histodg.workspace.template import create_workspace

ROWS, WIDTH, SITES = 5000, 768, 4


def time_one_run(manifest: Path | None, folder: Path) -> None:
    """With one thread, on the same split. histodg's time includes reading and storing."""
    torch.set_num_threads(1)
    workspace = workspace_of(bags_of(manifest) if manifest else SyntheticBags(), folder / "study")
    settings = settings_of()
    spec = plan_runs(settings, workspace)[0]
    trainer, index = Runner(settings, workspace, World()).prepare(spec)
    data, reader, (site,) = trainer.data, BagReader(index), spec.held_out

    def loaded(*parts: Rows) -> Labelled:
        return [
            (torch.from_numpy(reader.read(row).features).float(), torch.tensor(data.labels[row]))
            for row in np.concatenate(parts)
        ]

    started = time.process_time()
    record = Runner(settings, workspace, World()).train(spec)
    ours = time.process_time() - started
    best = record and record.best("auroc")
    assert best
    print(f"{manifest or 'Synthetic bags'}, with {site} held out. CPU seconds, and AUROC there.")
    print(f"{'histodg':32}{ours:7.1f}{best.held_out[site]['all'].auroc:7.3f}", flush=True)
    parts = (
        loaded(*map(data.training_rows, spec.training_domains)),
        loaded(*map(data.validation_rows, spec.training_domains)),
        loaded(data.rows[site]),
    )
    widths = {trainer.model.width: "at histodg's width", 512: "with CLAM's recipe"}
    for width, title in reversed(widths.items()):
        started = time.process_time()
        probabilities = plain_run(*parts, len(spec.data.classes), width).numpy()
        seconds = time.process_time() - started
        auroc = score(data.labels[data.rows[site]], probabilities, spec.data.positive_label).auroc
        print(f"plain loop {title:21}{seconds:7.1f}{auroc:7.3f}  {seconds / ours:.1f}× as long")


def measure_memory(count: int, folder: Path) -> None:
    """The run takes few steps, since its peak comes with the first step and the first scoring."""
    noise = np.random.default_rng(0).normal(size=(ROWS, WIDTH)).astype(np.float16)
    lines = ["path,domain,label,group"]
    for n in range(count):
        np.save(folder / f"{n}.npy", np.roll(noise, n))
        lines.append(f"{n}.npy,site{n % SITES},{('normal', 'tumor')[n // SITES % 2]},patient{n}")
    (manifest := folder / "manifest.csv").write_text("\n".join(lines))
    workspace = create_workspace(folder / "study")
    changes = {
        "dataset": NAME,
        "algorithms": ["ERM"],
        "sweep.trials": 1,
        "domains.test": ["site0"],
        "train.steps": 5,
        "train.eval_every": 5,
    }
    workspace.params.write_text(edit_params(workspace.params.read_text("utf-8"), changes), "utf-8")
    print(f"{count:,} synthetic bags of {ROWS:,} × {WIDTH} in float16. Peak memory:")
    for title, command in {
        "add": ["histodg", "add", NAME, str(manifest)],
        "packing": ["stages.pack", str(FORMAT), NAME],
        "one run": ["stages.train"],
    }.items():
        peak = measure(workspace.root, "-m", *command).memory
        print(f"{title:10}{peak / 1e9:5.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--manifest", type=Path, help="with the columns path,domain,label,group")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--bags", type=int, default=1000, help="with --memory")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.memory:
            measure_memory(arguments.bags, Path(folder))
        else:
            time_one_run(arguments.manifest, Path(folder))


if __name__ == "__main__":
    main()
