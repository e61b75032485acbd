"""The pipeline files of earlier releases, which are the base for merging a user's edits.

`released/` has a folder for each release. That of 815560d holds only the files that have changed
since. The files end in .txt, or DVC and git would take them for their own.
"""

from pathlib import Path

from histodg._util.files import digest
from histodg.workspace.paths import Workspace
from histodg.workspace.template import EDITIONS_FILE, Editions

_RELEASED = Path(__file__).parent / "released"


def released_files(release: str) -> dict[str, str]:
    folder = _RELEASED / release
    return {
        file.relative_to(folder).as_posix().removesuffix(".txt"): file.read_text("utf-8")
        for file in folder.rglob("*.txt")
    }


def released_edition(name: str, edition: str | None) -> str | None:
    """Returns the text that has this digest, if a release shipped it."""
    texts = (released_files(folder.name).get(name) for folder in _RELEASED.iterdir())
    return next((text for text in texts if text is not None and digest(text) == edition), None)


def held_editions(workspace: Workspace) -> Editions:
    """Returns what the workspace's files were made from. Release 0.1.0 kept no note of that."""
    path = workspace.root / EDITIONS_FILE
    if path.is_file():
        return Editions.read(path)
    files = released_files("0.1.0")
    del files["params.yaml"]  # the user's from the start
    return Editions.of(files)
