"""Per-patch predictions, and the scores that come from them.

A run's predictions are one Parquet table with a row for each held-out patch and scored checkpoint:
`step`, `domain`, `key`, `group` ("" if unknown), `part` ("in" or "out"), `label` (an index into the
record's classes) and one probability a class, `p0`, `p1`, ….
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
from histodg.errors import DamagedFile, require_format
from histodg.runs.integrity import CHECKSUM_KEY, UNSEALED, is_whole, sealed
from histodg.runs.measures import MEASURES, confusion_of, defined
from histodg.runs.record import Scores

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
    """Every measure, of the class `positive` or else averaged over the classes."""
    return score_each([(labels, probabilities)], positive)[0]


def score_without_each_fold(
    labels: NDArray[np.integer],
    probabilities: NDArray[np.floating],
    groups: NDArray[np.str_],
    positive: int | None,
) -> list[Scores]:
    """Deals the patients into five folds, and scores the samples with each fold left out.

    A sample of unknown group is a patient of its own. The list is empty if leaving out a fold
    would lose a class.
    """
    patients = np.unique(groups, return_inverse=True)[1]
    unknown = groups == ""
    patients[unknown] = len(groups) + np.arange(unknown.sum())
    names, patients = np.unique(patients, return_inverse=True)
    counts = np.zeros((len(names), probabilities.shape[1]))
    np.add.at(counts, (patients, labels), 1)
    # Dealing them in the order of their main class spreads each class over the folds.
    order = np.argsort((counts / np.maximum(counts.sum(0), 1)).argmax(1), kind="stable")
    folds = (order.argsort() % FOLDS)[patients]
    rests = [folds != fold for fold in np.unique(folds)]
    if any(len(np.unique(labels[rest])) < len(np.unique(labels)) for rest in rests):
        return []
    predicted = [(labels[rest], probabilities[rest]) for rest in rests]
    return score_each(predicted, positive, confusion=False)


def score_each(
    predicted: Sequence[tuple[NDArray[np.integer], NDArray[np.floating]]],
    positive: int | None,
    confusion: bool = True,
) -> list[Scores]:
    """`score` for each pair of labels and probabilities, at little more than the cost of one."""
    matrices = np.array([confusion_of(*pair) for pair in predicted])
    counted = {
        name: [*map(defined, measure.of_confusion(matrices, positive))]
        for name, measure in MEASURES.items()
        if not measure.needs_probabilities
    }
    scores = []
    for number, (labels, probabilities) in enumerate(predicted):
        fields: dict[str, object] = {
            name: counted[name][number]
            if name in counted
            else m.of(labels, probabilities, positive)
            for name, m in MEASURES.items()
        }
        likelihood = probabilities[np.arange(len(labels)), labels].astype(np.float64)
        fields |= {"loss": -np.log(np.maximum(likelihood, 1e-30)).mean(), "patches": len(labels)}
        fields["confusion"] = matrices[number].tolist() if confusion else None
        scores.append(Scores.model_validate(fields))
    return scores
