"""What is known of the settings' dataset, also before its shards are built, or built again."""

from histodg.config import Settings
from histodg.dataset import SMALL_SUFFIX, DatasetInfo
from histodg.shards.index import DESCRIPTION_FILE, Location, read_description
from histodg.sources.fingerprint import Source
from histodg.sources.simulator import Simulator
from histodg.targets import Target
from histodg.workspace import Workspace
from histodg.workspace.catalog import DEMO


def registered_source(settings: Settings, workspace: Workspace) -> Source | None:
    path = workspace.source(settings.dataset.removesuffix(SMALL_SUFFIX))
    return Source.read(path) if path.is_file() else None


def known_target(settings: Settings, workspace: Workspace) -> Target | None:
    """Return the dataset's target, or None if it has not been added."""
    return info.target if (info := known_info(settings, workspace)) else None


def kind_of(settings: Settings, workspace: Workspace) -> str:
    """Return the dataset's kind of sample: `patches`, `bags` or `slides`."""
    return info.kind if (info := known_info(settings, workspace)) else "patches"


def known_info(settings: Settings, workspace: Workspace) -> DatasetInfo | None:
    """Return the dataset's description, or None if it has not been added."""
    if settings.dataset.removesuffix(SMALL_SUFFIX) == DEMO:
        return Simulator(settings.simulator).info
    if source := registered_source(settings, workspace):
        return source.info
    location = Location.of(workspace, settings.dataset)
    packed = (location.index / DESCRIPTION_FILE).is_file()
    return read_description(location).info if packed else None
