"""Reads a model's training data, to fit its checks of shift and overlap."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from histodg._util.progress import progress, say
from histodg.config import Settings
from histodg.deploy.familiarity import Descriptions, DomainSample, ShiftDetector, appearance
from histodg.deploy.model import Model, describe_bag
from histodg.deploy.overlap import as_they_arrive, record_training
from histodg.embedding.embedder import precision_name
from histodg.embedding.slides import SlideBags
from histodg.embedding.store import read_features
from histodg.errors import UserError
from histodg.planning.resolved import ResolvedMethod
from histodg.runs.features import find_features
from histodg.runs.record import RunRecord
from histodg.runs.spec import RunSpec
from histodg.shards.bags import BagReader
from histodg.shards.index import Index, Location, read_index
from histodg.shards.reader import Reader, Rows
from histodg.shards.streaming import open_or_stream
from histodg.training.fold_samples import FoldSamples
from histodg.workspace import Workspace

SAMPLES_PER_PART = 512
"""The most samples of a domain's training part, and of its validation part, that are described."""
MOST_SITES_APART, FEWEST_TRAINING_APART = 8, 32
"""The largest of dealt sites are described apart, and all others as one."""


def learn_checks(
    model: Model,
    record: RunRecord,
    resolved: ResolvedMethod,
    settings: Settings,
    workspace: Workspace,
) -> None:
    """Gives the model its shift detector, and notes its training cases in the workspace."""
    spec = record.spec
    index = read_index(Location.of(workspace, spec.dataset))
    try:
        if resolved.kind == "slides":
            bags = SlideBags(resolved, settings, workspace, model.device).open(spec)
            plain = bags.index.patches.iloc[bags.rows[0][bags.rows[0] >= 0]]
            index = replace(bags.index, patches=plain.reset_index(drop=True))
        stored = open_or_stream(index, workspace, settings.stream)
    except UserError as error:  # runs that are stored needed no shards
        say(
            f"warning: {error} Without it, the model cannot tell whether an input is unlike its "
            "training data."
        )
        return
    with closing(stored):
        features = _stored_features(model, record, resolved, index, workspace)
        _fit_detector(model, spec, index, stored, features)
        record_training(model.card, index, stored, workspace)


def _stored_features(
    model: Model, record: RunRecord, resolved: ResolvedMethod, index: Index, workspace: Workspace
) -> Callable[[int], Tensor] | None:
    """Looks up the features that a frozen run read for a row, so that no patch is embedded twice.

    None if the backbone was fine-tuned, or if this clone lacks features that the model would give.
    """
    spec = record.spec
    if resolved.kind != "patches" or not spec.protocol.frozen:
        return None
    if record.environment.precision != precision_name(model.precision):
        return None
    by_domain = {}
    for part in resolved.feature_parts(spec):
        if part.view == 0 and part.domain in spec.training_domains:
            copies = map(read_features, find_features(workspace, part.name))
            if (features := next((copy for copy in copies if copy is not None), None)) is None:
                return None
            by_domain[part.domain] = features
    domains = index.patches["domain"].to_numpy()
    places = index.patches.groupby("domain").cumcount().to_numpy()
    return lambda row: by_domain[domains[row]][places[row]]


def _fit_detector(
    model: Model,
    spec: RunSpec,
    index: Index,
    stored: Reader,
    features_of: Callable[[int], Tensor] | None,
) -> None:
    parts = check_parts(spec, index.patches)
    total = sum(len(training) + len(validation) for training, validation, _ in parts)

    def batches(rows: Rows) -> Iterator[Descriptions]:
        arriving = as_they_arrive(stored, rows)
        if model.card.bags:
            reader = BagReader(index, stored)
            yield from (describe_bag(reader.read(row).features) for row in arriving)
        elif features_of is None:
            yield from (described for _, described in model.passes(map(stored.image, arriving)))
        else:
            features = map(features_of, rows.tolist())
            for pixels in model.batches(map(stored.image, arriving)):
                own = torch.stack(list(islice(features, len(pixels)))).float()
                yield {"features": own, "appearance": appearance(pixels)}

    with progress("Describing the training data", total) as advance:

        def described(rows: Rows) -> Descriptions:
            done = []
            for batch in batches(rows):
                done.append(batch)
                advance(len(batch["features"]))
            return {way: torch.cat([batch[way].cpu() for batch in done]) for way in done[0]}

        domains = [DomainSample(described(t), described(v), patients) for t, v, patients in parts]
    model.detector, model.card.limit = ShiftDetector.fit(domains)


def check_parts(spec: RunSpec, table: pd.DataFrame) -> list[tuple[Rows, Rows, Rows]]:
    """Picks some training and validation rows of each site, and numbers the latter's patients."""
    samples, groups = FoldSamples.of(spec, table), table["group"].to_numpy(str)
    sites = [samples.rows[domain] for domain in spec.training_domains]
    if spec.dealing:
        sites = _large_sites_and_the_rest(sites, samples.aside)
    return [_some_rows(rows, samples.aside[rows], groups[rows]) for rows in sites]


def _large_sites_and_the_rest(sites: list[Rows], aside: NDArray[np.bool_]) -> list[Rows]:
    def stands_alone(rows: Rows) -> bool:
        return bool(aside[rows].sum() >= 2 and (~aside[rows]).sum() >= FEWEST_TRAINING_APART)

    large = sorted(filter(stands_alone, sites), key=len, reverse=True)[:MOST_SITES_APART]
    rest = np.setdiff1d(np.concatenate(sites), np.concatenate([sites[0][:0], *large]))
    if large and not stands_alone(rest):
        rest = np.union1d(rest, large.pop())
    return [*large, rest]


def _some_rows(
    rows: Rows, aside: NDArray[np.bool_], groups: NDArray[np.str_]
) -> tuple[Rows, Rows, Rows]:
    training, validation = (
        np.sort(np.random.default_rng(0).permutation(np.flatnonzero(side))[:SAMPLES_PER_PART])
        for side in (~aside, aside)
    )
    _, first, patient = np.unique(groups[validation], return_index=True, return_inverse=True)
    # Patients who also trained say nothing of new ones, so then each sample counts as a patient.
    parted = (groups == "").any() or np.isin(groups[aside], groups[~aside]).any()
    patients = validation if parted else validation[first][patient]
    return rows[training], rows[validation], rows[patients]
