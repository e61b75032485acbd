"""Whether labelled cases repeat the patients or samples that a model has learnt from.

Anyone can test guessed ids against a hash, so a model holds none. The workspace that fitted or
calibrated it keeps the names and hashes in its local folder, which is never shared.
"""

import hashlib
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pandas as pd
import PIL.Image
from numpy.typing import NDArray

from histodg._util.files import digest
from histodg._util.images import Image
from histodg._util.progress import counted, progress
from histodg._util.stored import Stored
from histodg.deploy.card import ModelCard
from histodg.errors import DamagedFile, UserError
from histodg.shards.bags import BagReader
from histodg.shards.index import Index, Location, read_index
from histodg.shards.reader import Reader, Rows, open_reader
from histodg.sources.names import match_key, recognized_group
from histodg.workspace import Workspace

NO_HASH = 0
"""The hash of a blank patch, which matches nothing."""

Purpose = Literal["training", "calibration"]


@dataclass(frozen=True)
class Overlap:
    """Which of some labelled samples a model has learnt from."""

    same_patient: NDArray[np.bool_]
    """This marks each sample whose patient's name is among those that the model learnt from."""
    same_sample: NDArray[np.bool_]
    """This marks each sample of which the model learnt from a copy."""
    complete: bool
    """Whether all was checked. If not, a sample that is not marked may still overlap."""
    warnings: list[str]
    """They name no patient and no file, so a page may show them."""


class KnownCases(Stored):
    """The patients and samples that one model was trained or calibrated on."""

    format: int = 1
    patients: list[str]
    samples: list[int] | None
    """Their hashes. None where the workspace has the index, but not the shards."""

    @classmethod
    def of(cls, table: pd.DataFrame, hashes: Iterable[int] | None) -> Self:
        patients = set().union(*map(_patient_names, table["group"], table["origin"]))
        samples = None if hashes is None else sorted(set(map(int, hashes)) - {NO_HASH})
        return cls(patients=sorted(patients), samples=samples)


def patch_hash(image: Image) -> int:
    """Hashes the counts of a patch's levels, which a mirrored or turned copy shares."""
    counts = np.array(PIL.Image.fromarray(image).histogram(), "<u4")
    return _hash(counts.tobytes()) if np.count_nonzero(counts) > 3 else NO_HASH


def bag_hash(features: NDArray[np.floating]) -> int:
    """Hashes a slide's features, the same in float16 as in float32."""
    with np.errstate(over="ignore"):
        return _hash(features.astype("<f2").tobytes())


def record_training(
    card: ModelCard, index: Index, stored: Reader, workspace: Workspace
) -> KnownCases:
    """Notes every patient and sample of the index that trained or validated the model."""
    rows = _used_rows(card, index)
    hashes = []
    bags = BagReader(index, stored) if card.bags else None
    with progress("Noting the training samples", len(rows)) as advance:
        for row in as_they_arrive(stored, rows):
            hashes.append(
                bag_hash(bags.read(row).features) if bags else patch_hash(stored.image(row))
            )
            advance(1)
    known = KnownCases.of(index.patches.iloc[rows], hashes)
    known.write(_file(card, "training", workspace))
    return known


def record_calibration(card: ModelCard, table: pd.DataFrame, workspace: Workspace | None) -> None:
    """Notes the cases of a newly calibrated model. `table` has `group`, `origin` and `hash`."""
    if workspace:
        KnownCases.of(table, table["hash"]).write(_file(card, "calibration", workspace))


def find_overlap(
    card: ModelCard,
    table: pd.DataFrame,
    workspace: Workspace | None,
    purposes: Sequence[Purpose] = ("training", "calibration"),
) -> Overlap:
    """Finds the cases that the model has learnt from, and says what could not be checked.

    `table` has a row for each sample, with its `group`, `origin` and `hash`.
    """
    noun, warnings = "slide" if card.bags else "patch", []
    names_of_rows = list(map(_patient_names, table["group"], table["origin"]))
    same_patient, same_sample = np.zeros(len(table), bool), np.zeros(len(table), bool)
    complete = True
    for purpose in purposes:
        if purpose == "calibration" and card.calibration is None:
            continue
        known = _known_cases(card, purpose, workspace) if workspace else None
        if known is None:
            complete = False
            done = "fitted" if purpose == "training" else "calibrated"
            warnings.append(
                f"It was not checked whether these cases are among the model's {purpose} data, "
                f"which only the workspace that {done} it knows. If any are, these scores are too "
                "good."
            )
            continue
        patients = set(known.patients)
        named = np.array([not patients.isdisjoint(names) for names in names_of_rows], bool)
        same_patient |= named
        if named.any():
            count = len({frozenset(names_of_rows[row]) & patients for row in np.flatnonzero(named)})
            warnings.append(
                f"Overlap: the model's {purpose} data has {counted(count, 'patient')} named as "
                "here. Unless the names only coincide, these scores are too good. Leave those "
                "patients out."
            )
        if known.samples is None:
            complete = False
            warnings.append(
                f"It was not checked whether a {noun} here is a copy of a training {noun}, as "
                "this workspace lacks those. Only the patients' names were compared."
            )
            continue
        repeated = table["hash"].isin(known.samples).to_numpy()
        same_sample |= repeated
        if repeated.any():
            warnings.append(
                f"Overlap: the model's {purpose} data has {repeated.sum():,} of these "
                f"{counted(len(table), noun)}, so these scores are too good. Leave them out."
            )
    return Overlap(same_patient, same_sample, complete, warnings)


def as_they_arrive(stored: Reader, rows: Rows) -> Iterable[int]:
    """Yields the rows shard by shard, each once its shard is here, as it may be streamed."""
    jobs = np.split(rows, 1 + np.flatnonzero(np.diff(stored.places[rows, 0])))
    with closing(stored.schedule(jobs, ahead=1)) as ready:
        for job, _ in zip(jobs, ready, strict=False):
            yield from job.tolist()


def _known_cases(card: ModelCard, purpose: Purpose, workspace: Workspace) -> KnownCases | None:
    try:
        return KnownCases.read(_file(card, purpose, workspace))
    except (FileNotFoundError, DamagedFile):
        return _from_the_dataset(card, workspace) if purpose == "training" else None


def _from_the_dataset(card: ModelCard, workspace: Workspace) -> KnownCases | None:
    """Serves a clone, or a model of an earlier release, if the dataset is still the same."""
    try:
        index = read_index(Location.of(workspace, card.spec.dataset))
    except UserError:
        return None
    if index.description.fingerprint != card.spec.data.fingerprint:
        return None
    names_only = KnownCases.of(index.patches.iloc[_used_rows(card, index)], None)
    if card.spec.data.kind == "slides":  # its shards hold no features to hash
        return names_only
    try:
        with closing(open_reader(index)) as stored:
            return record_training(card, index, stored, workspace)
    except UserError:
        return names_only


def _used_rows(card: ModelCard, index: Index) -> Rows:
    return np.flatnonzero(index.patches["domain"].isin(card.spec.used_domains))


def _file(card: ModelCard, purpose: Purpose, workspace: Workspace) -> Path:
    name = card.spec.key
    if purpose == "calibration" and (fitted := card.calibration):
        name += "-" + digest([fitted.temperature, fitted.threshold, fitted.domains])
    return workspace.local / "known-cases" / f"{name}.json"


def _patient_names(group: str, origin: str) -> set[str]:
    """Returns the group, and the patient that it or a TCGA or CAMELYON file's name shows."""
    names = {group, recognized_group(group), recognized_group(origin)} - {""}
    return set(map(match_key, names))


def _hash(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], signed=True)
