"""What decides a normalized variant."""

from dataclasses import dataclass
from pathlib import Path

from histodg._util.files import digest, file_digest
from histodg.config import ShardSettings
from histodg.errors import UserError, unknown
from histodg.plugins import version_of
from histodg.shards.index import Location
from histodg.stain import STAINS, Normalizer
from histodg.stain.normalizers import read_reference
from histodg.workspace import Workspace


@dataclass(frozen=True)
class Normalization:
    name: str
    normalizer: type[Normalizer]
    reference: Path | None
    jpeg_quality: int | None

    @classmethod
    def of(cls, name: str, settings: ShardSettings, workspace: Workspace) -> "Normalization":
        if name not in STAINS or not issubclass(treatment := STAINS[name], Normalizer):
            known = [
                n.lower() for n, kind in STAINS.items().items() if issubclass(kind, Normalizer)
            ]
            raise unknown("stain normalization", name, known)
        reference = workspace.main / settings.reference if settings.reference else None
        if reference is not None and not reference.is_file():
            raise UserError(f"shards.reference names {reference}, which is not a file.")
        return cls(STAINS.spelling(name), treatment, reference, settings.jpeg_quality)

    @property
    def variant(self) -> str:
        return self.name.lower()

    @property
    def version(self) -> str:
        reference = file_digest(self.reference) if self.reference else None
        return digest([version_of(self.normalizer), reference, self.jpeg_quality])

    def build(self) -> Normalizer:
        return self.normalizer(read_reference(self.reference))

    def shards_of(self, dataset: str, workspace: Workspace) -> Location:
        from histodg.shards.variants import normalized_shards  # slow, and not needed to plan

        return normalized_shards(self, dataset, workspace)
