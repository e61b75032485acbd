"""The stages of data/dvc.yaml, which make shards."""

from histodg._util.files import file_digest
from histodg._util.progress import say
from histodg.config import Settings
from histodg.dataset import SMALL_SUFFIX
from histodg.shards.current import build_once
from histodg.shards.index import Location, read_index
from histodg.stages.start import as_stage, data_stage_arguments
from histodg.workspace import Workspace


@as_stage
def simulate(workspace: Workspace, settings: Settings) -> None:
    """Draw the synthetic demo dataset and pack it."""
    from histodg.shards.pack import pack_dataset
    from histodg.sources.simulator import Simulator

    data_stage_arguments()
    simulator = Simulator(settings.simulator)
    info, shards = simulator.info, settings.shards
    location = Location.of(workspace, info.name)

    def build() -> None:
        pack_dataset(info, simulator.patches_of, location, shards, simulator.total)
        say(f"Drew {simulator.total:,} synthetic patches at {len(info.domains)} sites.")

    inputs = settings.simulator.model_dump(), shards.patches, shards.jpeg_quality
    build_once(workspace, location, inputs, build)


@as_stage
def pack(workspace: Workspace, settings: Settings) -> None:
    """Pack a registered dataset's raw files, cutting its slides first if it has any."""
    from histodg.shards.pack import pack_dataset
    from histodg.sources.reading import open_source, read_source

    (name,) = data_stage_arguments()
    location, shards = Location.of(workspace, name), settings.shards
    read_source(workspace, name)

    def build() -> None:
        source = open_source(workspace, name)
        packed = pack_dataset(source.info, source.patches_of, location, shards, source.total)
        samples = f"{source.total:,} {source.info.kind} of {name}"
        if source.info.kind == "slides":
            say(f"Indexed {samples}. The embed stage makes their bags.")
        else:
            say(f"Packed {samples} into {len(packed.shards):,} shards.")

    inputs = file_digest(workspace.source(name)), shards.patches, shards.jpeg_quality
    build_once(workspace, location, inputs, build)


@as_stage
def subsample(workspace: Workspace, settings: Settings) -> None:
    """Derive NAME_small from NAME."""
    from histodg.shards import variants

    (dataset,) = data_stage_arguments()
    source = read_index(Location.of(workspace, dataset))
    target = Location.of(workspace, dataset + SMALL_SUFFIX)

    def build() -> None:
        small = variants.subsample(source, target, settings.shards.patches)
        kept = sum(shard.patches for shard in small.shards)
        say(f"{small.info.name} keeps {kept:,} of {len(source.patches):,} {small.info.kind}.")

    inputs = source.description.model_dump(), settings.shards.patches
    build_once(workspace, target, inputs, build)


@as_stage
def normalize(workspace: Workspace, settings: Settings) -> None:
    """Derive a stain-normalized variant of a dataset."""
    from histodg.plugins import load_plugins
    from histodg.shards import variants
    from histodg.shards.normalization import Normalization

    dataset, variant = data_stage_arguments()
    load_plugins(workspace)
    normalization = Normalization.of(variant, settings.shards, workspace)
    source = read_index(Location.of(workspace, dataset))
    target = Location.of(workspace, dataset, variant)
    if source.description.info.kind != "patches":
        variants.normalize(source, target, normalization)
        say(f"{dataset} {variants.NO_VARIANT}")
        return

    def build() -> None:
        written = variants.normalize(source, target, normalization)
        say(
            f"{normalization.name}: {sum(written.passed_through.values()):,} of "
            f"{len(source.patches):,} patches could not be normalized and are unchanged."
        )

    build_once(workspace, target, (source.description.model_dump(), normalization.version), build)
