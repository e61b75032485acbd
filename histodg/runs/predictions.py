"""A run's predictions for each sample, and the scores that come from them.

They are one Parquet table with a row for each held-out sample and scored checkpoint: `step`,
`domain`, `key`, `group` ("" if unknown), the target's columns, `part` ("in" or "out") and the
target's prediction columns. For classes, those are `label` and the probabilities `p0`, `p1`, ….
"""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import parquet

from histodg._util.files import write_bytes
from histodg._util.patients import number_patients
from histodg.errors import DamagedFile, require_format
from histodg.runs.integrity import CHECKSUM_KEY, UNSEALED, is_whole, sealed
from histodg.runs.record import Scores
from histodg.targets import Classes, Target
from histodg.targets.base import Predictions, Truth

FORMAT = 1
FOLDS = 5


def write_predictions(path: Path, table: pd.DataFrame) -> None:
    table.attrs["format"] = FORMAT
    columns, buffer = pa.Table.from_pandas(table, preserve_index=False), io.BytesIO()
    with parquet.ParquetWriter(buffer, columns.schema, compression="zstd") as writer:
        writer.write_table(columns)
        writer.add_key_value_metadata({CHECKSUM_KEY: UNSEALED})
    write_bytes(path, sealed(buffer.getvalue()))


def read_predictions(path: Path) -> pd.DataFrame:
    damaged = DamagedFile(f"{path} is damaged. Run its sweep again, or fetch it with `dvc pull`.")
    if not is_whole(content := path.read_bytes()):
        raise damaged
    try:
        table = pd.read_parquet(pa.BufferReader(content))
    except (pa.ArrowException, OSError, ValueError):
        raise damaged from None
    require_format(str(path), table.attrs.get("format"), FORMAT)
    return table


def probabilities_of(table: pd.DataFrame) -> NDArray[np.float32]:
    return np.asarray(table.filter(regex=r"^p\d+$"), dtype=np.float32)


def score(
    labels: NDArray[np.integer], probabilities: NDArray[np.floating], positive: int | None
) -> Scores:
    """Scores a classifier, for the class `positive` or else averaged over the classes."""
    names = [str(label) for label in range(probabilities.shape[1])]
    return score_each(Classes(names, positive), [(labels, probabilities)])[0]


def score_each(
    target: Target, predicted: Sequence[tuple[Truth, Predictions]], detailed: bool = True
) -> list[Scores]:
    """Takes the target's measures on each set of samples, as a record holds them."""
    scores = []
    for (truth, _), fields in zip(predicted, target.score_each(predicted), strict=True):
        for name in () if detailed else ("confusion", "counts", "chance"):
            fields.pop(name, None)
        scores.append(Scores(**fields, patches=len(truth)))
    return scores


def score_without_each_fold(
    target: Target, truth: Truth, predictions: Predictions, groups: NDArray[np.str_]
) -> list[Scores]:
    """Deals the patients into five folds, and scores the samples with each fold left out.

    A sample of unknown group is a patient of its own. The list is empty if leaving out a fold
    would lose a stratum, such as a class.
    """
    strata = target.strata(truth)
    patients = number_patients(groups)
    counts = np.zeros((patients.max() + 1, strata.max() + 1))
    np.add.at(counts, (patients, strata), 1)
    # Dealing them in the order of their main stratum spreads each stratum over the folds.
    order = np.argsort((counts / np.maximum(counts.sum(0), 1)).argmax(1), kind="stable")
    folds = (order.argsort() % FOLDS)[patients]
    rests = [folds != fold for fold in np.unique(folds)]
    if any(len(np.unique(strata[rest])) < len(np.unique(strata)) for rest in rests):
        return []
    return score_each(target, [(truth[rest], predictions[rest]) for rest in rests], detailed=False)
