"""Finding finished runs wherever they lie. Imports neither torch nor DVC."""

import gc
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from histodg._util.progress import say
from histodg.errors import DamagedFile
from histodg.runs.experiments import Experiments, RunInExperiment
from histodg.runs.record import Plan, RunRecord
from histodg.runs.store import StoredRun, parse_record, stored_keys
from histodg.workspace import Workspace

if TYPE_CHECKING:
    import pandas as pd

MANY_RECORDS = 2000
FORMAT_WITH_EVERY_MEASURE = 2


class _Versioned(Protocol):
    format: int


T = TypeVar("T", bound=_Versioned)


class RunFinder:
    """The three places that hold runs: the run store, metrics/ and the experiments."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        self.experiments = Experiments(workspace.main)
        self._origins: dict[str, Path | RunInExperiment] = {}

    @cached_property
    def plan(self) -> Plan:
        """The plan of the runs in metrics/, which is empty if there is none."""
        try:
            return Plan.read(self.workspace.metrics / "runs" / "plan.json")
        except FileNotFoundError:
            pass
        except DamagedFile as error:
            say(f"warning: {error}")
        return Plan(runs={})

    @cached_property
    def exported(self) -> dict[str, str]:
        """The names of the runs in metrics/, by key."""
        return {key: name for name, key in self.plan.runs.items()}

    def keys(self) -> list[str]:
        return sorted({*stored_keys(self.workspace), *self.exported, *self.experiments.sources})

    def load(
        self, keys: Iterable[str], parse: Callable[[str, bytes, str], T | None]
    ) -> dict[str, T]:
        """Load each finished run once. `parse` gets a key, a text and its origin, and may refuse.

        A run that was trained again for a later format's measures takes the place of the earlier.
        """
        found: dict[str, T] = {}
        rejected: dict[str, str] = {}

        def is_open(key: str) -> bool:
            return key not in found or found[key].format < FORMAT_WITH_EVERY_MEASURE

        def offer(key: str, content: bytes | None, origin: Path | RunInExperiment) -> None:
            if content is None:
                return
            if (parsed := parse(key, content, str(origin))) is None:
                rejected[key] = str(origin)
            elif key not in found or parsed.format > found[key].format:
                found[key], self._origins[key] = parsed, origin

        wanted = list(dict.fromkeys(keys))
        for key in wanted:
            stored = StoredRun.of(self.workspace, key)
            offer(key, stored.content(), stored.record)
        held = self.experiments.sources
        for attempt in range(max(map(len, held.values()), default=0)):
            sources = {
                key: held[key][attempt]
                for key in filter(is_open, wanted)
                if len(held.get(key, ())) > attempt
            }
            contents = self.experiments.read([source.path for source in sources.values()])
            for (key, source), content in zip(sources.items(), contents, strict=True):
                offer(key, content, source)
        for key in filter(is_open, self.exported.keys() & wanted):
            if (path := self.workspace.metrics / "runs" / f"{self.exported[key]}.json").is_file():
                offer(key, path.read_bytes(), path)
        for key in sorted(rejected.keys() - found.keys()):
            say(f"warning: {rejected[key]} is damaged, and counts as not finished.")
        return found

    def records(self, keys: Iterable[str]) -> list[RunRecord]:
        # A large sweep is a million objects that stay alive. Python would scan them for garbage
        # again and again, which takes longer than reading them and all that is done with them.
        collecting = gc.isenabled()
        gc.disable()
        try:
            found = self.load(keys, _record_with_key).values()
            if len(found) > MANY_RECORDS:
                gc.freeze()
        finally:
            if collecting:
                gc.enable()
        return sorted(found, key=lambda record: record.spec.name)

    def predictions(self, record: RunRecord) -> "pd.DataFrame | None":
        from histodg.runs.predictions import read_predictions

        key = record.spec.key
        stored = StoredRun.of(self.workspace, key)
        in_store = self._origins.get(key, stored.record) == stored.record
        if in_store and stored.predictions.is_file() and stored.content() is not None:
            return stored.read_predictions()
        path = next(filter(None, self._predictions_files(key)), None)
        return read_predictions(path) if path else None

    def _predictions_files(self, key: str) -> Iterator[Path | None]:
        """List the places of a run's predictions, starting beside the record that was found."""
        if isinstance(origin := self._origins.get(key), RunInExperiment):
            yield self.experiments.predictions_of(origin)
        if key in self.exported:
            path = self.workspace.metrics / "predictions" / f"{self.exported[key]}.parquet"
            yield path if path.is_file() else None
        yield from map(self.experiments.predictions_of, self.experiments.sources.get(key, ()))


def _record_with_key(key: str, content: bytes, origin: str) -> RunRecord | None:
    record = parse_record(content, origin)
    return record if record and record.spec.key == key else None
