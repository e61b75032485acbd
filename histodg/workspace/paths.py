"""Where things lie in a workspace."""

import os
from dataclasses import dataclass
from pathlib import Path

from histodg._util.git import is_workspace, workspace_root
from histodg.errors import UserError

ORIGINAL = "original"
"""The variant that holds patches as they were packed."""


@dataclass(frozen=True)
class Workspace:
    """A checkout. In a queued experiment `root` is DVC's temporary copy and `main` the user's."""

    root: Path
    main: Path

    @classmethod
    def at(cls, root: Path) -> "Workspace":
        return cls(root.resolve(), root.resolve())

    @classmethod
    def open(cls, root: Path) -> "Workspace":
        if not is_workspace(root):
            raise UserError(
                f"{root} is not a histodg workspace: it lacks params.yaml or data/dvc.yaml. "
                "`Study.create` and `histodg init` make one."
            )
        return cls.at(root)

    @classmethod
    def around(cls, file: Path) -> "Workspace | None":
        """Returns the workspace that holds this file, if one does."""
        root = workspace_root(file.resolve().parent)
        return cls.at(root) if root else None

    @classmethod
    def find(cls) -> "Workspace":
        """The workspace around the current folder."""
        here = Path.cwd().resolve()
        if (root := workspace_root(here)) is None:
            raise UserError(
                f"{here} is not in a histodg workspace. Change to one, or run `histodg init DIR`."
            )
        return cls(root, Path(os.environ.get("DVC_ROOT", root)).resolve())

    @property
    def params(self) -> Path:
        return self.root / "params.yaml"

    @property
    def plugins(self) -> Path:
        return self.root / "plugins"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics"

    @property
    def features(self) -> Path:
        return self.root / "data" / "features"

    @property
    def catalog(self) -> Path:
        """The names that data/dvc.yaml makes stages for."""
        return self.root / "data" / "datasets.yaml"

    @property
    def data_lock(self) -> Path:
        """What DVC recorded of the stages of data/dvc.yaml."""
        return self.root / "data" / "dvc.lock"

    @property
    def local(self) -> Path:
        """Ignored by git, and shared by every experiment of this workspace."""
        return self.main / ".histodg"

    def source(self, dataset: str) -> Path:
        """The tracked fingerprint of a dataset's raw files."""
        return self.root / "data" / "sources" / f"{dataset}.json"

    def shards(self, dataset: str, variant: str = ORIGINAL) -> Path:
        return self.root / "data" / "shards" / dataset / variant

    def index(self, dataset: str, variant: str = ORIGINAL) -> Path:
        return self.root / "data" / "index" / dataset / variant
