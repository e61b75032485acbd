"""Holds the files of a new workspace, and makes a workspace from them."""

from pathlib import Path

from histodg._util.files import atomic_directory, digest, write_text
from histodg._util.git import ensure_identity, git
from histodg._util.stored import Stored
from histodg.errors import UserError
from histodg.workspace.catalog import write_catalog
from histodg.workspace.paths import Workspace
from histodg.workspace.requirements import write_requirements

PIPELINE_FILES = (
    "dvc.yaml",
    "data/dvc.yaml",
    "stages/*.py",
    "stages/*.json",
    ".dvcignore",
    ".gitignore",
)
"""The files that `histodg upgrade` keeps up to date."""
STARTING_FILES = (
    "params.yaml",
    "data/checked",
    "data/watched/*",
    "plugins/README.md",
    ".dvc/config",
)
"""The files that are written once, and then belong to the user or the pipeline."""
README = "README.md"
EDITIONS_FILE = ".histodg-template.json"


class Editions(Stored):
    """Holds, for each of a workspace's files, the digest of the template that it came from."""

    format: int = 1
    files: dict[str, str]

    @classmethod
    def of(cls, files: dict[str, str]) -> "Editions":
        return cls(files={name: digest(text) for name, text in files.items()})


def template_files(patterns: tuple[str, ...]) -> dict[str, str]:
    """Reads the template's files, from a wheel's copy or from an editable install's checkout."""
    package = Path(__file__).parents[1]
    root = package / "template" if (package / "template").is_dir() else package.parent
    files = sorted(file for pattern in patterns for file in root.glob(pattern))
    return {file.relative_to(root).as_posix(): file.read_text("utf-8") for file in files}


def maintained_files() -> dict[str, str]:
    readme = Path(__file__).with_name("README.template.md").read_text("utf-8")
    return template_files(PIPELINE_FILES) | {README: readme}


def require_upgraded(workspace: Workspace) -> None:
    """Refuses a workspace whose pipeline files come from another release."""
    path = workspace.root / EDITIONS_FILE
    held = Editions.read(path).files if path.is_file() else {}
    for name, text in template_files(PIPELINE_FILES).items():
        own = workspace.root / name
        if held.get(name) == digest(text) or (own.is_file() and own.read_bytes() == text.encode()):
            continue
        raise UserError(
            f"The pipeline in {workspace.main} comes from another release of histodg. Run "
            "`histodg upgrade` there. It keeps your edits, and nothing is packed or trained again."
        )


def create_workspace(directory: Path | str) -> Workspace:
    directory = Path(directory)
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise UserError(f"{directory} exists and is not an empty folder. Choose another.")
    if directory.exists():
        _write_workspace(directory)
    else:  # An interruption then leaves no half of one.
        with atomic_directory(directory) as folder:
            _write_workspace(folder)
    return Workspace.at(directory)


def _write_workspace(directory: Path) -> None:
    maintained = maintained_files()
    for name, text in (template_files(STARTING_FILES) | maintained).items():
        write_text(directory / name, text)
    Editions.of(maintained).write(directory / EDITIONS_FILE)
    write_text(directory / ".dvc" / ".gitignore", "/config.local\n/tmp\n/cache\n")
    workspace = Workspace.at(directory)
    write_catalog(workspace, [])
    write_requirements(workspace)
    git(directory, "init", "--quiet")
    ensure_identity(directory)
    git(directory, "add", "--all")
    git(directory, "commit", "--quiet", "--message", "Create a histodg workspace")


def workspace_if_any() -> Workspace | None:
    """Returns the workspace around the current folder, for commands that also work outside one."""
    try:
        return Workspace.find()
    except UserError:
        return None
