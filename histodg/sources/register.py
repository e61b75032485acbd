"""Making a dataset known to the pipeline."""

import re

from filelock import FileLock

from histodg._util.files import write_bytes
from histodg._util.git import git
from histodg._util.progress import say
from histodg._util.yaml_text import yaml_value
from histodg.errors import UserError
from histodg.sources.listing import write_fingerprint, write_listing
from histodg.sources.misread import warn_if_misread
from histodg.sources.request import Found
from histodg.workspace import Workspace
from histodg.workspace.catalog import registered, write_catalog
from histodg.workspace.unbuilt import mark_unbuilt

DEMO_LINE = re.compile(rb"""^(dataset: +)["']?demo["']?(?: +#[^\r\n]*| *)(?=\r?$)""", re.MULTILINE)


def check_name_is_free(workspace: Workspace, name: str) -> None:
    for other in registered(workspace):
        if other != name and other.lower() == name.lower():
            raise UserError(f"{other} exists, and some file systems ignore case. Rename {name}.")


def register(workspace: Workspace, found: Found) -> None:
    """The catalog is written last, so that an interruption leaves no stage without its source."""
    name = found.source.info.name
    workspace.local.mkdir(exist_ok=True)
    with FileLock(workspace.local / "catalog.lock"):
        warn_if_misread(workspace, found.source)
        write_listing(workspace, found.source, found.root, found.entries)
        write_fingerprint(workspace, found.source)
        earlier = registered(workspace)
        if not earlier:
            _replace_the_demo(workspace, name)
        write_catalog(workspace, [*earlier, name])
        mark_unbuilt(workspace)
        # A queued experiment sees only the files that git tracks.
        git(workspace.root, "add", "--", workspace.source(name), workspace.catalog)


def _replace_the_demo(workspace: Workspace, name: str) -> None:
    """Make this the dataset of params.yaml, unless the user has already named another there."""
    # Only this line is edited, since the YAML library would respell the user's others.
    params, replaced = DEMO_LINE.subn(
        rb"\g<1>" + yaml_value(name).encode(), workspace.params.read_bytes()
    )
    if replaced:
        write_bytes(workspace.params, params)
        say(f"{name} is now the dataset in params.yaml, which commands use unless you give -d.")
