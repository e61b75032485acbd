"""Reading the runs that DVC experiments hold, straight from git: DVC opens each one far slower."""

import io
import json
import re
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, Any

from ruamel.yaml import YAML

from histodg._util.git import git
from histodg._util.progress import say
from histodg.errors import DamagedFile, UserError
from histodg.runs.record import Plan
from histodg.workspace.dvc import cache_folder
from histodg.workspace.remote import address

_REFERENCE = re.compile(r"(\w+) refs/exps/[0-9a-f]{2}/[0-9a-f]{38,}/([^/]+)")
_HEADER = re.compile(rb"[0-9a-f]+ \w+ (\d+)\n")


@dataclass(frozen=True)
class RunInExperiment:
    """One run in one experiment."""

    experiment: str
    commit: str
    name: str

    @property
    def path(self) -> str:
        return f"{self.commit}:metrics/runs/{self.name}.json"

    def __str__(self) -> str:
        return f"The run {self.name} of {self.experiment}"


def experiment_commits(root: Path) -> list[tuple[str, str]]:
    """Returns the name and commit of each experiment, whichever commit it started from."""
    try:
        lines = git(root, "for-each-ref", "--format=%(objectname) %(refname)", "refs/exps")
    except UserError:  # training needs neither git nor a repository
        return []
    return [(m[2], m[1]) for line in lines.splitlines() if (m := _REFERENCE.fullmatch(line))]


def experiment_names(root: Path) -> set[str]:
    return {name for name, _ in experiment_commits(root)}


class Experiments:
    """The plans and runs in a repository's DVC experiments, and in its latest commit."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.sources: dict[str, list[RunInExperiment]] = {}
        """The experiments that hold each run, by the run's key."""
        self.plans: list[tuple[str, Plan]] = []
        self._predictions: dict[str, dict[str, str]] = {}
        commits = experiment_commits(root)
        if (root / ".git").exists():
            # A promoted experiment reaches a clone as an ordinary commit.
            with suppress(UserError):
                commits.append(("HEAD", git(root, "rev-parse", "HEAD")))
        texts = self.read([f"{commit}:metrics/runs/plan.json" for _, commit in commits])
        for (experiment, commit), text in zip(commits, texts, strict=True):
            try:
                plan = Plan.parse(text, f"The plan of {experiment}") if text else Plan(runs={})
            except DamagedFile as error:
                say(f"warning: {error}")
                continue
            self.plans.append((experiment, plan))
            for name, key in plan.runs.items():
                self.sources.setdefault(key, []).append(RunInExperiment(experiment, commit, name))

    def read(self, objects: Sequence[str]) -> Iterator[bytes | None]:
        """Yields the content of each `COMMIT:PATH`, or None, from one git process."""
        if not objects:
            return
        command, pipe = ["git", "cat-file", "--batch", "--buffer"], subprocess.PIPE
        with subprocess.Popen(command, cwd=self.root, stdin=pipe, stdout=pipe) as process:
            assert process.stdout is not None
            # From a thread, so that git unpacks the next objects while these are parsed.
            feeder = threading.Thread(target=_feed, args=(process.stdin, objects), daemon=True)
            feeder.start()
            try:
                for name in objects:
                    if not (line := process.stdout.readline()):
                        raise UserError(f"git cannot read {name}. Check it with `git fsck`.")
                    header = _HEADER.fullmatch(line)
                    yield process.stdout.read(int(header[1]) + 1)[:-1] if header else None
            finally:
                process.kill()
                feeder.join()

    def predictions_of(self, run: RunInExperiment) -> Path | None:
        """Returns the run's file in DVC's cache, if it was pulled."""
        if run.commit not in self._predictions:
            self._predictions[run.commit] = self._listing(run.commit)
        md5 = self._predictions[run.commit].get(f"{run.name}.parquet")
        return path if md5 and (path := self._cache / address(md5)).is_file() else None

    @cached_property
    def _cache(self) -> Path:
        return cache_folder(self.root)

    def _listing(self, commit: str) -> dict[str, str]:
        (lock,) = self.read([f"{commit}:dvc.lock"])
        if output := locked_outputs(lock).get("metrics/predictions"):
            with suppress(FileNotFoundError, ValueError):
                files = json.loads((self._cache / address(output["md5"])).read_bytes())
                return {file["relpath"]: file["md5"] for file in files}
        return {}


def locked_outputs(lock: bytes | None) -> dict[str, dict[str, Any]]:
    """Returns what the text of a dvc.lock says of each output, by its path."""
    stages = YAML(typ="safe").load(io.BytesIO(lock))["stages"] if lock else {}
    return {out["path"]: out for stage in stages.values() for out in stage.get("outs", ())}


def _feed(pipe: IO[bytes], objects: Sequence[str]) -> None:
    with suppress(BrokenPipeError), pipe:
        pipe.write("".join(f"{name}\n" for name in objects).encode())
