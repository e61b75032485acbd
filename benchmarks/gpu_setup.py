"""What each row of benchmarks.gpu is given."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.bench_workspace import Bench
from histodg.algorithms.distributed import World


@dataclass(frozen=True)
class Size:
    backbone: str
    plain_network: str
    """timm's name for the peers' network."""
    small: int
    large: int
    """The sides of patches."""
    batch: int
    checkpoints: int
    every: int
    timed_steps: int
    embedded: int
    """The patches that embedding and prediction are timed on."""
    scale: int
    """A whole run is this many times as long, on this many times the patches, as a short one."""
    vit: str
    blends: tuple[tuple[str, ...], ...]
    checked_backbone: str
    checked_rules: tuple[str, ...] = ()
    """All of them, if empty."""


FULL = Size(
    *("resnet50", "resnet50", 96, 224, 32, 25, 20, 20, 200_000, 10),
    vit="vit_small_patch16_224",
    blends=(("Probe", "ERM"), ("Robust",)),
    checked_backbone="resnet18",
)
REHEARSAL = Size(
    *("tiny", "test_resnet", 16, 32, 16, 3, 2, 1, 200, 1),
    vit="test_vit",
    blends=(("Probe", "ERM"),),
    checked_backbone="tiny",
    checked_rules=("ERM", "DANN", "Mixup"),
)


@dataclass(frozen=True)
class Setup:
    folder: Path
    """Shared by all rows."""
    size: Size
    world: World

    def side(self, large: bool) -> int:
        return self.size.large if large else self.size.small

    def few_patches(self, side: int) -> Bench:
        """A workspace of this row's own."""
        folder = Path(tempfile.mkdtemp(dir=self.folder), "workspace")
        return Bench.make(folder, 80 if self.size == REHEARSAL else 400, side, self.world)
