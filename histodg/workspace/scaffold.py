"""Making a new workspace from the template, or finding that there is none."""

from pathlib import Path

from histodg._util.files import write_text
from histodg._util.git import ensure_identity, git
from histodg.errors import UserError
from histodg.workspace.catalog import write_catalog
from histodg.workspace.paths import Workspace
from histodg.workspace.template import (
    EDITIONS_FILE,
    STARTING_FILES,
    Editions,
    maintained_files,
    template_files,
)


def create_workspace(directory: Path | str) -> Workspace:
    directory = Path(directory)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} exists and is not an empty folder. Choose another.")
    maintained = maintained_files()
    for name, text in (template_files(STARTING_FILES) | maintained).items():
        write_text(directory / name, text)
    Editions.of(maintained).write(directory / EDITIONS_FILE)
    write_text(directory / ".dvc" / ".gitignore", "/config.local\n/tmp\n/cache\n")
    workspace = Workspace.at(directory)
    write_catalog(workspace, [])
    git(directory, "init", "--quiet")
    ensure_identity(directory)
    git(directory, "add", "--all")
    git(directory, "commit", "--quiet", "--message", "Create a histodg workspace")
    return workspace


def workspace_if_any() -> Workspace | None:
    """Returns the workspace around the current folder, for commands that also work outside one."""
    try:
        return Workspace.find()
    except UserError:
        return None
