"""Passing each patch through a frozen backbone, once for all runs and all workers."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache

import torch
from filelock import FileLock, Timeout
from torch import Tensor

from histodg._util.progress import Tell, counted, progress, say
from histodg.config import Settings, StreamSettings
from histodg.errors import UserError
from histodg.planning.roles import Design
from histodg.planning.specs import ResolvedMethod
from histodg.runs.features import FeaturePart, Making, find_features, store_of
from histodg.runs.record import RunSpec
from histodg.shards.index import read_index
from histodg.shards.streaming import open_or_stream
from histodg.training.frozen.encoder import FrozenEncoder
from histodg.training.frozen.files import read_features, write_features
from histodg.training.frozen.views import Views
from histodg.training.machine_use import MachineUse
from histodg.training.patches.cache import PatchCache
from histodg.workspace import Workspace


def parts_of_other_runs(
    resolved: ResolvedMethod, settings: Settings, spec: RunSpec
) -> Iterator[FeaturePart]:
    """What the runs read that hold out other domains."""
    for domains in Design.of(settings, spec.data.domains).held_out if spec.held_out else ():
        yield from resolved.feature_parts(spec.model_copy(update={"held_out": domains}))


class Embedder:
    """The features of one method's patches."""

    def __init__(
        self,
        resolved: ResolvedMethod,
        workspace: Workspace,
        stream: StreamSettings,
        device: torch.device,
        machine_use: MachineUse,
        patches: PatchCache | None = None,
    ) -> None:
        self.resolved, self.workspace, self.stream = resolved, workspace, stream
        self.device, self.machine_use, self.patches = device, machine_use, patches
        self._opened: dict[FeaturePart, Tensor] = {}
        self._encoders: dict[int, FrozenEncoder] = {}

    def features(
        self, parts: Sequence[FeaturePart], tell: Tell = say, later: Iterable[FeaturePart] = ()
    ) -> dict[FeaturePart, Tensor]:
        """Embeds the domains that nobody has claimed, and then waits for the others.

        While a domain's patches are decoded, its parts that are needed `later` are made too.
        """
        if domains := dict.fromkeys(part.domain for part in self._missing(parts)):
            wanted = self._missing(
                p for p in dict.fromkeys([*parts, *later]) if p.domain in domains
            )
            with ExitStack() as stack, self.machine_use.explaining_the_compiler():
                views = cache(lambda: stack.enter_context(closing(self._views(wanted))))
                for wait in (False, True):
                    for domain in domains:
                        own = self._missing(part for part in wanted if part.domain == domain)
                        with suppress(Timeout), self._claimed(own, wait):
                            if own := self._missing(own):
                                self._make(own, views(), tell)
        return {part: self._opened[part] for part in parts}

    def encoder(self, side: int) -> FrozenEncoder:
        if side not in self._encoders:
            self._encoders[side] = FrozenEncoder(self.resolved, self.device, self.machine_use, side)
        return self._encoders[side]

    def _missing(self, parts: Iterable[FeaturePart]) -> list[FeaturePart]:
        return [part for part in parts if not self._open(part)]

    def _open(self, part: FeaturePart) -> bool:
        if part not in self._opened:
            for path in find_features(self.workspace, part.name):
                if (features := read_features(path)) is not None:
                    self._opened[part] = features
                    break
        return part in self._opened

    @contextmanager
    def _claimed(self, parts: Sequence[FeaturePart], wait: bool) -> Iterator[None]:
        (store := store_of(self.workspace)).mkdir(parents=True, exist_ok=True)
        with ExitStack() as locks:
            # In one order, or two workers could each wait for the other.
            for name in sorted(part.name for part in parts):
                locks.enter_context(FileLock((store / name).with_suffix(".lock"), blocking=wait))
            yield

    def _views(self, parts: Sequence[FeaturePart]) -> Views:
        index = read_index(self.resolved.shards_of(parts[0].dataset, self.workspace))
        encoder = self.encoder(index.description.info.size)
        reader = open_or_stream(index, self.workspace, self.stream)
        return Views(parts, self.resolved, index, reader, encoder, self.patches)

    def _make(self, parts: Sequence[FeaturePart], views: Views, tell: Tell) -> None:
        for part in parts:
            for leftover in store_of(self.workspace).glob(f".{part.name}.*.partial"):
                leftover.unlink()
            if find_features(self.workspace, part.name):
                tell(f"The features of {part.title} are damaged, so they are made again.")
        title, patches = parts[0].title, len(views.rows[parts[0].domain])
        if len(parts) > 1:
            title += f" and {counted(len(parts) - 1, 'more view')}"
        started = time.perf_counter()
        with progress(f"Embedding {title}", patches, tell=tell) as advance:
            made = views.features(parts, advance)
        making = Making(
            seconds=(time.perf_counter() - started) / len(parts),
            precision=str(self.machine_use.precision).removeprefix("torch."),
        )
        for part, features in zip(parts, made, strict=True):
            self._store(part, features, making)
            tell(f"Embedded {part.title}: {patches:,} patches.")

    def _store(self, part: FeaturePart, features: Tensor, making: Making) -> None:
        if not features.isfinite().all():
            raise UserError(
                f"The backbone's features of {part.title} are not finite. Check its weights, or "
                "set train.precision to float32."
            )
        making.write(Making.path(self.workspace, part))
        write_features(path := store_of(self.workspace) / part.name, features)
        if not self._open(part):
            raise UserError(f"{path} cannot be read back. Check the disk that it is on.")
