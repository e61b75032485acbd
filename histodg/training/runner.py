"""Training a planned run, and storing what it leaves."""

import gc
from contextlib import closing
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING
from weakref import WeakSet

import torch
from safetensors.torch import save
from torch import Tensor

from histodg._util.files import write_bytes
from histodg._util.git import git
from histodg._util.parallel import available_cores
from histodg._util.progress import Tell, say
from histodg.algorithms.distributed import World
from histodg.config import Metric, Settings
from histodg.embedding.embedder import CompilerFailed
from histodg.embedding.store import parts_of_other_runs
from histodg.errors import UserError
from histodg.planning.recorded_settings import settings_of_run
from histodg.planning.resolved import ResolvedMethod, components_of
from histodg.planning.twins import announce
from histodg.runs.features import EmbeddingStats, FeaturePart
from histodg.runs.predictions import write_predictions
from histodg.runs.record import Environment, RunRecord
from histodg.runs.spec import RunSpec
from histodg.runs.store import StoredRun
from histodg.shards.index import Index, Location, read_index
from histodg.shards.streaming import open_or_stream
from histodg.targets import MEASURES
from histodg.training.bags.rows import BagCache, BagRows
from histodg.training.curves import CurveWriter
from histodg.training.frozen.features import PatchFeatures
from histodg.training.frozen.rows import FeatureRows
from histodg.training.history import Outcome
from histodg.training.loop import Trainer
from histodg.training.machine_use import MachineUse
from histodg.training.parts.combat import harmonized
from histodg.training.patches.cache import PatchCache
from histodg.training.patches.rows import PatchRows
from histodg.training.probe import ProbeTrainer
from histodg.training.rows import FrozenRows, RunRows
from histodg.workspace import Workspace

if TYPE_CHECKING:
    from histodg.embedding.slides import EmbeddedBags, SlideBags

RECORDED_PACKAGES = ("histodg", "torch", "timm", "numpy", "opencv-python")


@cache
def _package_versions() -> dict[str, str]:
    return {
        name: package.version
        for name in RECORDED_PACKAGES
        for package in metadata.distributions(name=name)
    }


class Runner:
    """Trains runs one after another, and keeps what each has opened for the next."""

    def __init__(
        self,
        settings: Settings,
        workspace: Workspace,
        world: World,
        cores: int | None = None,
        runs: int = 1,
    ) -> None:
        """`cores` is this runner's share of the machine, and `runs` about how many it trains."""
        self._runs, self._speeds_up = runs, True
        self.settings, self.workspace, self.world = settings, workspace, world
        self.machine_use = MachineUse.of(settings.train, world.device, cores or available_cores())
        self._features: PatchFeatures | None = None
        self._methods: dict[str, ResolvedMethod] = {}
        self._index: Index | None = None
        self._slides: SlideBags | None = None
        self._bags: BagCache | None = None
        self._networks: WeakSet[torch.nn.Module] = WeakSet()
        """The networks of its runs that still take memory."""
        self.patches = PatchCache(self.machine_use)

    def train(self, spec: RunSpec) -> RunRecord | None:
        """Train and store a run that the first rank has claimed. Only that rank gets the record."""
        try:
            record = self.patches.giving_way(lambda: self._train(spec), self.world)
        except (CompilerFailed, torch.OutOfMemoryError) as error:
            is_alone_in_it = isinstance(error, torch.OutOfMemoryError) and self.world.size > 1
            if self._machine_use_for(spec) == self.machine_use or is_alone_in_it:
                raise
            self._speeds_up, record = False, None
            cause = (
                "memory ran out"
                if isinstance(error, torch.OutOfMemoryError)
                else "compiling failed"
            )
        else:
            cause = ""
        if cause:  # Out of the handler, whose traceback holds the failed run's memory.
            say(f"note: As {cause}, runs go on without automatic capture and compilation.")
            gc.collect()
            return self.train(spec)
        if self._networks:
            # A library or a plug-in has left it in a cycle, where it would stay for many runs.
            gc.collect()
        return record

    def _machine_use_for(self, spec: RunSpec) -> MachineUse:
        if spec.protocol.frozen or not self._speeds_up:
            return self.machine_use
        train, steps = self.settings.train, spec.protocol.steps
        return self.machine_use.for_fine_tuning(train, self.world, steps, self._runs)

    def _train(self, spec: RunSpec) -> RunRecord | None:
        stored = StoredRun.of(self.workspace, spec.key)
        trainer, index = self.prepare(spec)
        self._networks.add(trainer.model.backbone)
        with closing(trainer.data):
            outcome = trainer.run(stored.checkpoint)
        return self._store(stored, trainer, index, outcome) if self.world.rank == 0 else None

    def prepare(self, spec: RunSpec) -> tuple[Trainer | ProbeTrainer, Index]:
        resolved, machine_use = self._resolve(spec.method), self._machine_use_for(spec)
        data: RunRows
        if spec.data.kind != "patches":
            index = self._index_at(Location.of(self.workspace, spec.dataset))
            data = self._bag_rows(spec, index)
        elif spec.protocol.frozen:
            # Every variant has the original's rows, and stored features need no shards.
            index = self._index_at(Location.of(self.workspace, spec.dataset))
            parts = self.embed(spec)
            if resolved.method.harmonizer:
                parts = harmonized(parts, spec)
            data = FeatureRows(spec, index, parts, self.world)
        else:
            index = self._index_at(resolved.shards_of(spec.dataset, self.workspace))
            reader = open_or_stream(index, self.workspace, self.settings.stream)
            loading = machine_use.loader_workers, machine_use.augment_on_device
            augmenter, scanner = resolved.new_augmenter(), resolved.new_scanner_aug(spec.hparams)
            data = PatchRows(
                spec, index, reader, augmenter, self.world, *loading, scanner, self.patches
            )
        if resolved.method.probe:
            assert isinstance(data, FrozenRows)
            return ProbeTrainer(data, resolved), index
        return Trainer(data, resolved, machine_use, CurveWriter(self.workspace, spec)), index

    def embed(self, spec: RunSpec, tell: Tell = say) -> dict[FeaturePart, Tensor]:
        """Return the features that a frozen run reads, and make those that are not stored.

        `tell` gets the lines that show the progress of that. Bags are stored, and not returned.
        """
        if spec.data.kind == "slides":
            self._embed_slides(spec, tell)
        if spec.data.kind != "patches":
            return {}
        resolved = self._resolve(spec.method)
        if self._features is None or self._features.resolved is not resolved:
            machine = self.world.device, self.machine_use, self.patches
            self._features = PatchFeatures(resolved, self.workspace, self.settings.stream, *machine)
        later = parts_of_other_runs(resolved, self.settings, spec)
        return self._features.features(resolved.feature_parts(spec), tell, later)

    def _bag_rows(self, spec: RunSpec, index: Index) -> BagRows:
        workers = self.machine_use.loader_workers
        if spec.data.kind == "bags":
            return BagRows(spec, index, self._cached(index), self.world, workers)
        made = self._embed_slides(spec, say)
        data = BagRows(spec, index, self._cached(made.index), self.world, workers, made.rows)
        data.warnings += made.warnings
        return data

    def _embed_slides(self, spec: RunSpec, tell: Tell) -> "EmbeddedBags":
        from histodg.embedding.slides import SlideBags  # slow: it brings the slide readers

        resolved = self._resolve(spec.method)
        if self._slides is None or self._slides.resolved is not resolved:
            self._slides = SlideBags(
                resolved,
                self.settings,
                self.workspace,
                self.world.device,
                self.machine_use.loader_workers,
            )
        return self._slides.open(spec, tell)

    def _cached(self, bags: Index) -> BagCache:
        reader = open_or_stream(bags, self.workspace, self.settings.stream)
        if self._bags is None or self._bags.fingerprint != bags.description.fingerprint:
            self._bags = BagCache(bags, reader, self.settings.train.cache_gb)
        self._bags.stored = reader
        return self._bags

    def _resolve(self, method: str) -> ResolvedMethod:
        if method not in self._methods:
            self._methods[method] = ResolvedMethod.of(method, self.settings, self.workspace)
        return self._methods[method]

    def _index_at(self, location: Location) -> Index:
        if self._index is None or self._index.location != location:
            self._index = read_index(location)
        return self._index

    def _store(
        self, stored: StoredRun, trainer: Trainer | ProbeTrainer, index: Index, outcome: Outcome
    ) -> RunRecord:
        spec, history = trainer.spec, outcome.history
        resolved = self._methods[spec.method]
        chosen = history.chosen(trainer.data.target)
        backbone = resolved.method.backbone or spec.protocol.backbone
        precision, embedding_seconds = str(trainer.model.precision), None
        if spec.protocol.frozen and spec.data.kind != "bags":
            precision, embedding_seconds = self._how_embedded(spec)
        warnings = [*trainer.data.warnings, *outcome.warnings]
        if resolved.backbone.pretrained_on_tcga and spec.data.from_tcga:
            warnings.append(
                f"{backbone} was pretrained on TCGA, so it may have seen the held-out slides."
            )
        record = RunRecord(
            spec=spec,
            components=components_of(resolved, spec),
            settings=settings_of_run(self.settings, spec, backbone),
            measures=[measure.name for measure in spec.data.target.measures],
            status="diverged" if outcome.diverged else "finished",
            checkpoints=history.checkpoints,
            chosen_step=chosen.step if chosen else None,
            held_out={d: parts["all"] for d, parts in chosen.held_out.items()} if chosen else {},
            learnt=trainer.data.learnt,
            averaging=outcome.averaging,
            uses_test_batches=resolved.method.uses_test_batches,
            warnings=warnings,
            timings=history.timings,
            environment=self._environment(precision.removeprefix("torch.")),
            resolved_backbone=backbone,
            embedding_seconds=embedding_seconds,
        )
        # Weights that an earlier training of this run kept must not outlive their record.
        if self.settings.train.keep_weights or stored.weights.is_file():
            for step, weights in history.weights.items():
                contiguous = {name: tensor.contiguous() for name, tensor in weights.items()}
                write_bytes(stored.weights_at(record, step), save(contiguous))
        predictions = trainer.evaluator.table(index.patches, history.predictions)
        write_predictions(stored.predictions, predictions)
        announce(self.workspace, spec)
        record.write(stored.record)
        stored.checkpoint.unlink(missing_ok=True)
        return record

    def _how_embedded(self, spec: RunSpec) -> tuple[str, float | None]:
        """Return the precision of a frozen run's features, and the seconds that they took."""
        parts = self._resolve(spec.method).feature_parts(spec)
        if stats := EmbeddingStats.total(
            [EmbeddingStats.of(self.workspace, part) for part in parts]
        ):
            return stats.precision, stats.seconds
        return "unknown" if spec.protocol.precision == "auto" else spec.protocol.precision, None

    def _environment(self, precision: str) -> Environment:
        try:
            commit = git(self.workspace.main, "rev-parse", "HEAD")
        except UserError:
            commit = None
        device = self.world.device
        return Environment(
            commit=commit,
            versions=_package_versions(),
            device=torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
            processes=self.world.size,
            threads=torch.get_num_threads(),
            precision=precision,
        )


def summary(record: RunRecord, metric: Metric = "f1") -> str:
    if record.status == "diverged":
        return f"{record.spec.name}: diverged"
    if record.spec.final_step:
        return f"{record.spec.name}: trained on all samples for {record.spec.final_step} steps"
    measure, best = MEASURES[metric], record.best(metric)
    if best is None or (value := best.mean_validation(metric)) is None:
        return f"{record.spec.name}: validation {measure.title} is undefined"
    score = f"{measure.title} {measure.unit.text(value)}"
    return f"{record.spec.name}: validation {score}" + (
        f" at step {best.step}" if best.step else ""
    )
