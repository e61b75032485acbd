"""The tallies of selected runs, kept on disk so that a later report reads no predictions."""

import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from histodg._util.files import digest, write_bytes
from histodg.analysis.selection import Pick
from histodg.analysis.tallies import Tally, tally
from histodg.errors import UserError
from histodg.runs.collection import Gathered
from histodg.runs.record import RunRecord

if TYPE_CHECKING:
    import pandas as pd

VERSION = 5
"""Raise it with any change to what a tally holds or to how it is computed."""
TABLES_KEPT = 8
"""One run serves several domains and checkpoints in a row, and several ensembles."""


class TallyStore:
    """Computes each tally once. `cache` is an optional folder, which may be deleted at any time."""

    def __init__(self, gathered: Gathered, cache: Path | None = None) -> None:
        self._load, self._cache = gathered.predictions, cache
        self._tallies: dict[str, Tally | None] = {}
        self._tables: dict[int, pd.DataFrame | None] = {}
        self.absent: dict[str, None] = {}
        """The runs whose predictions were wanted and are not on this machine."""
        self.damaged: dict[str, str] = {}
        """By run, what is wrong with its predictions."""

    def of(self, pick: Pick, by_group: bool = False) -> Tally | None:
        """Gives the pick's tally, or None if it is not cached and its predictions are unusable."""
        name = f"{_name(pick)}-by-group" if by_group else _name(pick)
        if name not in self._tallies:
            self._tallies[name] = self._cached(name) or self._computed(name, pick, by_group)
        return self._tallies[name]

    def rows(self, pick: Pick) -> "pd.DataFrame | None":
        """Reads the predictions that the pick's scores came from, with a row for each sample."""
        import pyarrow

        run = pick.record.spec.name
        try:
            if pick.members:
                return self._of_ensemble(pick)
            if (table := self._table(pick.record)) is not None:
                return _checked_rows(table, pick)
            self.absent[run] = None
        except (UserError, OSError, ValueError, pyarrow.ArrowException) as error:
            self.damaged[run] = str(error).strip()
        return None

    def _of_ensemble(self, pick: Pick) -> "pd.DataFrame | None":
        from histodg.analysis.pooled_predictions import averaged

        # Whole, since each trial sets another part aside.
        wanted = [replace(pick, members=()), *(replace(m, part="all") for m in pick.members)]
        found = [rows for each in wanted if (rows := self.rows(each)) is not None]
        return averaged(found[0], found[1:]) if len(found) == len(wanted) else None

    def _table(self, record: RunRecord) -> "pd.DataFrame | None":
        if id(record) not in self._tables:
            if len(self._tables) == TABLES_KEPT:
                del self._tables[next(iter(self._tables))]
            self._tables[id(record)] = self._load(record)
        return self._tables[id(record)]

    def _cached(self, name: str) -> Tally | None:
        if self._cache is None:
            return None
        try:
            # zlib's checksum tells a damaged file.
            return _from_bytes(zlib.decompress((self._cache / name).read_bytes()))
        except (OSError, zlib.error):
            return None

    def _computed(self, name: str, pick: Pick, by_group: bool) -> Tally | None:
        if (rows := self.rows(pick)) is None:
            return None
        found = tally(rows, pick.record.spec.data.positive_label, by_group=by_group)
        if self._cache is not None:
            with suppress(OSError):  # a read-only or full disk costs only time
                write_bytes(self._cache / name, zlib.compress(_to_bytes(found), 1))
        return found


def _recorded(pick: Pick) -> tuple[float, float, int]:
    scores = pick.checkpoint.held_out[pick.domain][pick.part]
    return scores.accuracy, scores.loss, scores.patches


def _name(pick: Pick) -> str:
    """Names a tally by its scores too, because a run that is trained again keeps its key."""
    if pick.members:
        samples = pick.part if pick.part == "all" else _name(replace(pick, members=()))
        members = [_name(replace(member, part="all")) for member in pick.members]
        return f"v{VERSION}/ensemble-{digest([samples, members])}"
    which = digest([pick.checkpoint.step, pick.domain, pick.part, _recorded(pick)])
    return f"v{VERSION}/{pick.record.spec.key}-{which}"


def _checked_rows(table: "pd.DataFrame", pick: Pick) -> "pd.DataFrame":
    from histodg.runs.predictions import probabilities_of

    classes = len(pick.record.spec.data.classes)
    columns = ["step", "domain", "key", "group", "part", "label"]
    columns += [f"p{label}" for label in range(classes)]
    if lacking := [column for column in columns if column not in table]:
        raise UserError(f"The predictions have no column {lacking[0]}.")
    wanted = (table["step"] == pick.checkpoint.step) & (table["domain"] == pick.domain)
    if pick.part != "all":
        wanted &= table["part"] == pick.part
    rows = table.loc[wanted, columns]
    labels, probabilities = rows["label"].to_numpy(np.int64), probabilities_of(rows)
    accuracy, _, patches = _recorded(pick)
    if not (
        len(rows) == patches
        and ((labels >= 0) & (labels < classes)).all()
        and ((probabilities >= 0) & (probabilities <= 1)).all()
        and abs((probabilities.argmax(1) == labels).sum() - accuracy * patches) < 0.5
    ):
        raise UserError(
            f"The predictions do not match the run's record at step {pick.checkpoint.step}."
        )
    return rows


def _to_bytes(found: Tally) -> bytes:
    arrays = vars(found) | {"positive": -1 if found.positive is None else found.positive}
    return safetensors.numpy.save({name: np.array(value) for name, value in arrays.items()})


def _from_bytes(content: bytes) -> Tally:
    arrays = safetensors.numpy.load(content)
    positive = int(arrays.pop("positive"))
    return Tally(
        positive=None if positive < 0 else positive,
        patches=int(arrays.pop("patches")),
        ungrouped=int(arrays.pop("ungrouped")),
        mixed=int(arrays.pop("mixed")),
        **arrays,
    )
