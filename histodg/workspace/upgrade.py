"""Bringing a workspace's pipeline files and settings up to date, around the user's edits."""

import difflib
import re
import subprocess
import tempfile
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ruamel.yaml.error import YAMLError

from histodg._util.files import digest, write_bytes, write_text
from histodg._util.git import git
from histodg._util.yaml_text import parse_yaml
from histodg.config import load_settings
from histodg.errors import UserError
from histodg.migrations.pipeline import mark_outputs, migrate_pipeline
from histodg.migrations.settings import held_editions, released_edition, with_new_settings
from histodg.workspace.dvc import locked_stages
from histodg.workspace.paths import Workspace
from histodg.workspace.requirements import REQUIREMENTS_FILE, write_requirements
from histodg.workspace.template import (
    EDITIONS_FILE,
    README,
    STARTING_FILES,
    Editions,
    maintained_files,
    template_files,
)
from histodg.workspace.unbuilt import mark_unbuilt


@dataclass(frozen=True)
class FileChange:
    name: str
    old: str | None
    """None for a file that is added."""
    new: str | None
    """None for a file that is removed."""
    merged: bool = False
    """Whether `new` holds edits of the user's."""
    conflict: bool = False
    """Whether the user's edits cannot be kept. `new` is then the template's text."""

    def diff(self) -> str:
        old, new = (self.old or "").splitlines(), (self.new or "").splitlines()
        return "\n".join(difflib.unified_diff(old, new, self.name, self.name, n=2, lineterm=""))

    def __str__(self) -> str:
        if self.conflict:
            return f"conflict  {self.name}: you edited lines that this release changes"
        if self.old is None:
            return f"add       {self.name}"
        if self.new is None:
            return f"remove    {self.name}"
        if self.merged:
            return f"update    {self.name}, keeping your edits"
        return f"update    {self.name}"


@dataclass(frozen=True)
class Upgrade:
    """What `histodg upgrade` changed, or would change."""

    changes: list[FileChange]
    applied: bool
    backups: list[str]
    """Where the files went whose edits could not be kept."""

    def __str__(self) -> str:
        if not self.changes:
            return "The workspace is up to date."
        edited = [change.diff() for change in self.changes if change.old and change.new]
        lines = [*edited, "", *map(str, self.changes)]
        lines += [f"Your version is kept as {name}." for name in self.backups]
        if self.applied:
            return "\n".join([*lines, "Upgraded. Review the changes and commit them."])
        return "\n".join([*lines, "Nothing was changed."])


def upgrade_workspace(
    workspace: Workspace, *, dry_run: bool = False, force: bool = False
) -> Upgrade:
    """Changes all files or none, since they only work together. `force` overrides conflicts."""
    settings = load_settings(workspace.params)
    template = maintained_files()
    changes = _changes(workspace, template)
    if dry_run:
        return Upgrade(changes, False, [])
    conflicts = [change for change in changes if change.conflict]
    if conflicts and not force:
        raise UserError(
            "\n".join(change.diff() for change in conflicts)
            + f"\n\nYour edits to {', '.join(change.name for change in conflicts)} cannot be kept: "
            "this release changes the same lines, as above. Nothing was changed. "
            "`histodg upgrade --force` takes the new files and keeps yours beside them as "
            "NAME.orig."
        )
    locked_stages(workspace)  # refuses a damaged lock before anything is written
    backups = [_back_up(workspace.root, change.name) for change in conflicts]
    for change in changes:
        _write(workspace.root / change.name, change.new)
    migrate_pipeline(workspace, settings)
    mark_outputs(workspace)
    added = [change.name for change in changes if change.old is None]
    if changes:
        added += mark_unbuilt(workspace)
    if held_editions(workspace) != (editions := Editions.of(template)):
        editions.write(workspace.root / EDITIONS_FILE)
        added.append(EDITIONS_FILE)
    if write_requirements(workspace):
        added.append(REQUIREMENTS_FILE)
    if added:  # queued experiments see only what git tracks
        git(workspace.root, "add", "--force", *added)
    return Upgrade(changes, True, backups)


def _changes(workspace: Workspace, template: dict[str, str]) -> list[FileChange]:
    held = held_editions(workspace).files
    found = [
        _change(name, _read(workspace.root / name), text, held.get(name))
        for name, text in template.items()
    ]
    for name, text in template_files(STARTING_FILES).items():
        if name.startswith("data/") and not (workspace.root / name).exists():
            found.append(FileChange(name, None, text))
    params = _read(workspace.params) or ""
    found.append(FileChange("params.yaml", params, with_new_settings(params)))
    changes = [change for change in found if change and change.old != change.new]
    for name in sorted(held.keys() - template.keys()):
        own = _read(workspace.root / name)
        if own is not None and digest(own) == held[name] and not _is_used(workspace, name, changes):
            changes.append(FileChange(name, own, None))
    return changes


def _is_used(workspace: Workspace, name: str, changes: list[FileChange]) -> bool:
    """Whether a stage of the user's, as it will be after the changes, names this module."""
    texts = {
        path.relative_to(workspace.root).as_posix(): path.read_text("utf-8", "replace")
        for path in workspace.root.glob("stages/**/*.py")
    }
    for change in changes:
        if change.name in texts:
            texts[change.name] = change.new or ""
    module = re.compile(rf"^\s*(from|import) .*\b{Path(name).stem}\b", re.MULTILINE)
    return any(module.search(text) for other, text in texts.items() if other != name)


def _change(name: str, own: str | None, new: str, edition: str | None) -> FileChange | None:
    if edition == digest(new):
        return None
    if own is None or own == new or digest(own) == edition:
        return FileChange(name, own, new)
    if name == README:
        return None
    base = released_edition(name, edition)
    if base is None or (merged := _merge(name, own, base, new)) is None:
        return FileChange(name, own, new, conflict=True)
    return FileChange(name, own, merged, merged=True)


def _merge(name: str, own: str, base: str, new: str) -> str | None:
    # Lines of an ignore file cannot contradict each other, and both sides add theirs at the end.
    options = ["--union"] if name.endswith("ignore") else []
    with tempfile.TemporaryDirectory() as folder:
        for file, text in {"own": own, "base": base, "new": new}.items():
            Path(folder, file).write_bytes(text.encode())
        command = ["git", "merge-file", "--stdout", *options, "own", "base", "new"]
        done = subprocess.run(command, cwd=folder, capture_output=True)
    if done.returncode:
        return None
    try:
        if name.endswith(".yaml"):
            parse_yaml(done.stdout)
    except YAMLError:  # both sides added a stage of one name
        return None
    return done.stdout.decode()


def _read(path: Path) -> str | None:
    if not path.is_file():
        return None
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        if path.name == README:
            return ""  # the user's own, whatever it says
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _write(path: Path, text: str | None) -> None:
    if text is None:
        path.unlink()
        return
    windows = path.is_file() and b"\r\n" in path.read_bytes()
    write_text(path, text.replace("\n", "\r\n") if windows else text)


def _back_up(root: Path, name: str) -> str:
    names = (f"{name}.orig{number or ''}" for number in count())
    free = next(backup for backup in names if not (root / backup).exists())
    write_bytes(root / free, (root / name).read_bytes())
    return free
