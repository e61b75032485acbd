"""The tallies of selected runs, kept on disk so that a later report reads no predictions."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import safetensors.numpy

from histodg._util.files import digest, write_bytes
from histodg.analysis.recalibration import share_columns
from histodg.analysis.selection import Pick
from histodg.analysis.tallies import ClassTally, Tally, ValueTally, tally_of
from histodg.errors import UserError
from histodg.runs.collection import Gathered
from histodg.runs.record import RunRecord
from histodg.targets import Classes

if TYPE_CHECKING:
    import pandas as pd

VERSION = 8
"""Raise it with any change to what a tally holds or to how it is computed."""
TABLES_KEPT = 8
"""One run serves several domains and checkpoints in a row, and several ensembles."""
ROWS_KEPT = 1_000_000


class TallyStore:
    """Computes each tally once. `cache` is an optional folder, which may be deleted at any time."""

    def __init__(self, gathered: Gathered, cache: Path | None = None) -> None:
        self._load, self._cache = gathered.predictions, cache
        self._tallies: dict[str, Tally | None] = {}
        self._tables: dict[int, _RunTable | None] = {}
        self._tables_kept = TABLES_KEPT
        self._members: dict[str, pd.DataFrame] = {}
        self._rows_kept = 0
        self._names: dict[int, str] = {}
        self.absent: dict[str, None] = {}
        """The runs whose predictions were wanted and are not on this machine."""
        self.damaged: dict[str, str] = {}
        """This says what is wrong with each run's predictions."""

    def of(self, pick: Pick, by_group: bool = False) -> Tally | None:
        """Gives the pick's tally, or None if it is not cached and its predictions are unusable."""
        return self._tally(self._name(pick), pick, by_group, lambda: self.rows(pick))

    def pooled(
        self, picks: Sequence[Pick], by_group: bool = False, among: Sequence[str] | None = None
    ) -> Tally | None:
        """Gives the tally of several picks' samples together, or of those with the keys `among`."""

        def rows() -> "pd.DataFrame | None":
            table = self.pooled_rows(picks)
            return table if table is None or among is None else table[table["key"].isin(among)]

        name = f"v{VERSION}/pooled-{digest([[self._name(pick) for pick in picks], among])}"
        return self._tally(name, picks[0], by_group, rows)

    def pooled_rows(self, picks: Sequence[Pick]) -> "pd.DataFrame | None":
        import pandas as pd

        # Domains that one run was scored on then follow each other, and it is read once.
        ordered = sorted(picks, key=lambda pick: pick.record.spec.held_out[0])
        found = [rows for pick in ordered if (rows := self.rows(pick)) is not None]
        return pd.concat(found, ignore_index=True) if len(found) == len(picks) else None

    def rows(self, pick: Pick) -> "pd.DataFrame | None":
        """Reads the predictions that the pick's scores came from, with a row for each sample."""
        import pyarrow

        try:
            if pick.members:
                return self._of_ensemble(pick)
            if (table := self._table(pick.record)) is not None:
                return table.rows(pick)
            self.absent[pick.record.spec.name] = None
        except (UserError, OSError, ValueError, pyarrow.ArrowException) as error:
            self.damaged[pick.record.spec.name] = str(error).strip()
        return None

    def _of_ensemble(self, pick: Pick) -> "pd.DataFrame | None":
        from histodg.analysis.pooled_predictions import averaged

        self._tables_kept = max(self._tables_kept, len(pick.members))
        # Whole, since each trial sets another part aside.
        wanted = [replace(pick, members=()), *(replace(m, part="all") for m in pick.members)]
        found = [rows for each in wanted if (rows := self._member_rows(each)) is not None]
        if len(found) < len(wanted):
            return None
        rows, target = averaged(found[0], found[1:], pick.record.target), pick.record.target
        if pick.recalibration:
            rows[target.prediction_columns] = pick.recalibration.apply(target.predictions(rows))
            rows[share_columns(target)] = pick.recalibration.shares
        return rows

    def _member_rows(self, pick: Pick) -> "pd.DataFrame | None":
        """Keeps the rows while they are few, as the jackknife asks for each member many times."""
        if (name := self._name(pick)) not in self._members:
            if (rows := self.rows(pick)) is None:
                return None
            if self._rows_kept > ROWS_KEPT:
                self._members, self._rows_kept = {}, 0
            self._members[name], self._rows_kept = rows, self._rows_kept + len(rows)
        return self._members[name]

    def _table(self, record: RunRecord) -> "_RunTable | None":
        if id(record) not in self._tables:
            if len(self._tables) == self._tables_kept:
                del self._tables[next(iter(self._tables))]
            table = self._load(record)
            self._tables[id(record)] = None if table is None else _RunTable(table, record)
        return self._tables[id(record)]

    def _tally(
        self, name: str, pick: Pick, by_group: bool, read: Callable[[], "pd.DataFrame | None"]
    ) -> Tally | None:
        if by_group:
            name += "-by-group"
        if name not in self._tallies:
            found = self._cached(name, pick)
            if found is None and (rows := read()) is not None and len(rows):
                found = tally_of(rows, pick.record.target, by_group=by_group)
                if self._cache is not None:
                    with suppress(OSError):  # a read-only or full disk costs only time
                        write_bytes(self._cache / name, zlib.compress(_to_bytes(found), 1))
            self._tallies[name] = found
        return self._tallies[name]

    def _cached(self, name: str, pick: Pick) -> Tally | None:
        if self._cache is None:
            return None
        try:
            # zlib's checksum tells a damaged file.
            return _from_bytes(zlib.decompress((self._cache / name).read_bytes()), pick)
        except (OSError, zlib.error):
            return None

    def _name(self, pick: Pick) -> str:
        """Names a tally by its scores too, because a run that is trained again keeps its key."""
        if pick.members:
            samples = pick.part if pick.part == "all" else self._name(replace(pick, members=()))
            members = [self._name(replace(member, part="all")) for member in pick.members]
            adjusted = [pick.recalibration.model_dump()] if pick.recalibration else []
            return f"v{VERSION}/ensemble-{digest([samples, members, *adjusted])}"
        if id(pick.record) not in self._names:
            self._names[id(pick.record)] = pick.record.spec.key
        scores = pick.scores
        which = [pick.checkpoint.step, pick.domain, pick.part, scores.accuracy, scores.loss]
        return f"v{VERSION}/{self._names[id(pick.record)]}-{digest([*which, scores.patches])}"


class _RunTable:
    """One run's predictions, from which the rows of a checkpoint and a domain are taken."""

    def __init__(self, table: "pd.DataFrame", record: RunRecord) -> None:
        self._target = target = record.target
        columns = ["step", "domain", "key", "group", "part", *target.columns]
        columns += target.prediction_columns
        if lacking := [column for column in columns if column not in table]:
            raise UserError(f"The predictions have no column {lacking[0]}.")
        self._table = table[columns]
        self._places = table.groupby(["step", "domain"], observed=True).indices

    def rows(self, pick: Pick) -> "pd.DataFrame":
        rows = self._table.take(self._places.get((pick.checkpoint.step, pick.domain), []))
        if pick.part != "all":
            rows = rows[rows["part"] == pick.part]
        if len(rows) != pick.scores.patches or not self._give(pick, rows):
            raise UserError(
                f"The predictions do not match the run's record at step {pick.checkpoint.step}."
            )
        return rows

    def _give(self, pick: Pick, rows: "pd.DataFrame") -> bool:
        """Tells whether these rows give the score that the record has."""
        target, scores = self._target, pick.scores
        truth, predictions = target.truth(rows), target.predictions(rows)
        if not isinstance(target, Classes):
            return bool(np.isclose(target.mean_loss(truth, predictions), scores.loss, rtol=1e-3))
        return bool(
            ((truth >= 0) & (truth < len(target.names))).all()
            and ((predictions >= 0) & (predictions <= 1)).all()
            and abs((predictions.argmax(1) == truth).sum() - (scores.accuracy or 0) * len(rows))
            < 0.5
        )


def _to_bytes(found: Tally) -> bytes:
    """Stores the numbers. What else a tally has comes from its run's target."""
    arrays = {n: np.array(v) for n, v in vars(found).items() if n not in ("positive", "names")}
    return safetensors.numpy.save(arrays)


def _from_bytes(content: bytes, pick: Pick) -> Tally:
    fields: dict[str, Any] = safetensors.numpy.load(content)
    fields |= {name: int(fields[name]) for name in ("checksum", "ungrouped", "mixed")}
    if isinstance(target := pick.record.spec.data.target, Classes):
        return ClassTally(positive=target.positive, **fields)
    return ValueTally(names=tuple(measure.name for measure in target.measures), **fields)
