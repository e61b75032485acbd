"""Writing a table of results."""

from pathlib import Path

import pandas as pd

from histodg._util.outputs import write_output
from histodg.render.formats import csv_text


def write_csv(table: pd.DataFrame, path: Path, *, force: bool = False) -> None:
    """Writes the table as CSV, with an empty cell for whatever is undefined."""
    rows = table.astype(object).where(table.notna(), None).itertuples(index=False)
    write_output(path, csv_text(list(table), rows), force=force)
