"""Finds the subgroup of each of a dataset's samples, in the table that it was added from."""

from histodg.analysis.subgroups import subgroups_of
from histodg.analysis.summaries import Subgroup
from histodg.dataset import SMALL_SUFFIX
from histodg.errors import UserError
from histodg.shards.index import Location, read_index
from histodg.sources.fingerprint import Source
from histodg.sources.listing import Listing
from histodg.sources.patch_files import patch_origin
from histodg.workspace import Workspace

OF_SITES = ("site", "domain")


def keys_by_subgroup(workspace: Workspace, dataset: str, column: str) -> dict[Subgroup, list[str]]:
    """Returns the keys of the samples in each subgroup."""
    samples = read_index(Location.of(workspace, dataset)).patches
    if column.lower() in OF_SITES:
        values = samples["domain"].tolist()
    else:
        others = _other_cells(workspace, dataset, column)
        # A tile is named after its slide, with its place after an @.
        files = samples["origin"].str.replace(r"@-?\d+,-?\d+$", "", regex=True)
        values = subgroups_of(
            list(map(others.get, zip(samples["domain"], files, strict=True))), column
        )
    by_value = samples["key"].groupby(values)
    return {Subgroup(column, str(value)): keys.tolist() for value, keys in by_value}


def _other_cells(
    workspace: Workspace, dataset: str, column: str
) -> dict[tuple[str, str], dict[str, str] | None]:
    """Reads the table's other columns. They may identify patients, so they are never shared."""
    name = dataset.removesuffix(SMALL_SUFFIX)
    try:
        listing = Listing.open(workspace, Source.read(workspace.source(name)), complete=False)
    except (FileNotFoundError, UserError):
        raise UserError(
            f"--subgroup {column} needs the table of {name}, which stays on the machine that added "
            f"it. Run `histodg add {name} TABLE` here, with the same options."
        ) from None
    return {(entry.domain, patch_origin(entry)): entry.other for entry in listing.entries()}
