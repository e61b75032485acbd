"""False alarms and hits of the check that `predict` makes of its input.

Without arguments, models are fitted on the simulator, whose patches are synthetic. With a workspace
and a dataset, each domain is held out in turn, and a fifth of the others' patients are kept from
the check altogether. That needs no training: on a frozen backbone or on bags, the check does not
depend on the head.
"""

import argparse
import tempfile
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from histodg._util.images import decode
from histodg.algorithms.distributed import World
from histodg.config import load_settings, parse_settings
from histodg.deploy import fit
from histodg.deploy.familiarity import (
    Descriptions,
    Distances,
    DomainSample,
    Limit,
    ShiftDetector,
    appearance,
)
from histodg.deploy.fitting.training_data import check_parts
from histodg.deploy.model import describe_bag
from histodg.planning.resolved import ResolvedMethod
from histodg.planning.specs import final_runs_of
from histodg.shards.bags import BagReader
from histodg.shards.index import Location, read_index
from histodg.shards.pack import pack_dataset
from histodg.shards.reader import Rows, open_reader
from histodg.shards.splits import split_domain
from histodg.sources.simulator import Simulator
from histodg.training.runner import Runner
from histodg.workspace import Workspace
from histodg.workspace.template import create_workspace

SEEDS = (2, 3)
"""The check was designed on 0 and 1."""
SHIFTS = [
    *(("covariate", 0.1), ("covariate", 1.0)),
    *((dial, 1.0) for dial in ("class_conditional", "prior", "posterior")),
]
SLIDES, NEW_SLIDES, PATCHES = 15, 20, 16
TRIALS = 5

Flags = defaultdict[tuple[str, bool], list[tuple[float, bool]]]
"""By row and by whether the domain is new: each batch's share of flagged slides, and its flag."""


def flagged(limit: Limit, slides: list[Distances]) -> tuple[float, bool]:
    share = np.mean([limit.judge([slide]).unlike for slide in slides])
    return float(share), limit.judge(slides).unlike


def on_the_simulator() -> Flags:
    flags: Flags = defaultdict(list)
    for (dial, position), seed in product(SHIFTS, SEEDS):
        dials = {"covariate": 0, dial: position, "seed": seed, "slides": SLIDES, "patches": PATCHES}
        settings = parse_settings(
            {
                "simulator": dials,
                "sweep": {"draws": 1},
                "train": {"backbone": "tiny", "steps": 80},
                "domains": {"test": ["site_d"]},
            }
        )
        known = Simulator(settings.simulator)
        with tempfile.TemporaryDirectory() as folder:
            workspace = create_workspace(Path(folder, "workspace"))
            location = Location.of(workspace, known.info.name)
            pack_dataset(known.info, known.patches_of, location, settings.shards)
            model = fit("ERM", settings, workspace)
        more = Simulator(settings.simulator.model_copy(update={"slides": SLIDES + NEW_SLIDES}))
        for domain in known.info.domains:
            patches = list(more.patches_of(domain))[SLIDES * PATCHES :]
            distances = model.score(decode(patch.image) for patch in patches).distances
            assert model.card.limit and distances is not None
            found = flagged(model.card.limit, np.split(distances, NEW_SLIDES))
            flags[f"{dial} {position:g}", domain == "site_d"].append(found)
    return flags


def on_a_dataset(workspace: Workspace, changes: list[str]) -> Flags:
    settings = load_settings(workspace.params, ["train.frozen=true", *changes])
    index = read_index(Location.of(workspace, settings.dataset))
    # This run holds nothing out, so it gives the parts of every domain.
    erm = ResolvedMethod.of("ERM", settings, workspace)
    spec = next(final_runs_of(erm, index.description, settings))
    table, domains = index.patches, spec.data.domains
    if spec.data.kind == "bags":
        bags = BagReader(index)
        means = [describe_bag(bags.read(row).features)["features"] for row in table.index]
        described = {"features": torch.cat(means)}
    else:
        parts = Runner(settings, workspace, World()).embed(spec)
        by_domain = {part.domain: features for part, features in parts.items()}
        images = map(open_reader(index).image, table.index)
        described = {
            "features": torch.cat([by_domain[domain] for domain in table["domain"].unique()]),
            "appearance": torch.cat([appearance(torch.from_numpy(i)[None]) for i in images]),
        }

    def of(rows: Rows) -> Descriptions:
        return {way: values[rows] for way, values in described.items()}

    flags: Flags = defaultdict(list)
    for trial in range(TRIALS):
        new = {domain: _new_patients(table, domain, trial) for domain in domains}
        rest = table.drop(np.concatenate(list(new.values())))
        samples, places = {}, rest.index.to_numpy()
        splits = check_parts(spec.model_copy(update={"trial": trial}), rest)
        for domain, split in zip(spec.training_domains, splits, strict=True):
            training, validation, patients = (places[rows] for rows in split)
            samples[domain] = DomainSample(of(training), of(validation), patients)
        for held_out in domains:
            detector, limit = ShiftDetector.fit([samples[d] for d in domains if d != held_out])
            whole = np.flatnonzero(table["domain"] == held_out)
            for domain, rows in (new | {held_out: whole}).items():
                distances = pd.Series(detector.distances(of(rows)))
                slides = [s.to_numpy() for _, s in distances.groupby(table["group"].values[rows])]
                flags[domain, domain == held_out].append(flagged(limit, slides))
    return flags


def _new_patients(table: pd.DataFrame, domain: str, trial: int) -> Rows:
    own = table[table["domain"] == domain]
    labels, groups = own["label"].to_numpy(), own["group"].to_numpy(str)
    split = split_domain(f"new to {domain}", labels, groups, "group", 0.2, trial)
    assert split.warning is None, split.warning
    return np.asarray(own.index[split.aside])


def show(flags: Flags) -> None:
    print(
        "| | Known: slides | Known: batches | New: slides | New: batches |"
        + "\n"
        + "| --- " * 5
        + "|"
    )
    rows = sorted({row for row, _ in flags})
    for is_new in (False, True):
        flags["all", is_new] = [batch for row in rows for batch in flags[row, is_new]]
    for row in [*rows, "all"]:
        cells = []
        for shares, batches in (zip(*flags[row, is_new], strict=True) for is_new in (False, True)):
            cells += [f"{np.mean(shares):.1%}", f"{sum(batches)} of {len(batches)}"]
        print(f"| {row} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", nargs="?", type=Path)
    parser.add_argument("-S", dest="changes", action="append", default=[], metavar="NAME=VALUE")
    asked = parser.parse_args()
    if asked.workspace:
        show(on_a_dataset(Workspace.open(asked.workspace), asked.changes))
    else:
        show(on_the_simulator())


if __name__ == "__main__":
    main()
