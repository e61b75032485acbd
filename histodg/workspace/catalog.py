"""data/datasets.yaml: the names that the data pipeline makes stages for."""

import json
import re

from histodg._util.files import write_text
from histodg._util.yaml_text import read_yaml
from histodg.dataset import SMALL_SUFFIX
from histodg.defaults import DEMO as DEMO
from histodg.errors import UserError, unknown
from histodg.workspace.paths import Workspace


def check_new_name(name: str) -> None:
    # Names reach DVC's stage commands, and so a shell.
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", name):
        raise UserError(
            f"{name!r} cannot name a dataset. Start with a letter, and use only letters, digits, "
            "_ and -."
        )
    if name == DEMO or name.endswith(SMALL_SUFFIX):
        raise UserError(f"{DEMO!r} and names that end in {SMALL_SUFFIX} are taken. Choose another.")


def registered(workspace: Workspace) -> list[str]:
    """Returns the datasets that `histodg add` registered."""
    return list(read_yaml(workspace.catalog)["registered"])


def staged_datasets(workspace: Workspace) -> list[str]:
    """Returns the datasets that the pipeline has stages for, the small ones included."""
    return list(read_yaml(workspace.catalog)["datasets"])


def dataset_names(workspace: Workspace) -> list[str]:
    """Returns the datasets that can be named. The demo always can: it gets stages when it is."""
    return _with_small([DEMO, *registered(workspace)])


def is_demo(dataset: str) -> bool:
    return dataset.removesuffix(SMALL_SUFFIX) == DEMO


def require_dataset(workspace: Workspace, name: str) -> None:
    if name not in (names := dataset_names(workspace)):
        raise UserError(f"{unknown('dataset', name, names)} `histodg add` registers another.")


def require_shards_or_stages(workspace: Workspace, name: str) -> None:
    """Refuses the demo where plain DVC has neither its shards nor a way to make them."""
    if name not in staged_datasets(workspace) and not workspace.index(name).is_dir():
        raise UserError(
            "The demo's stages left the pipeline when a dataset was added. "
            f"`histodg sweep -d {name}` brings them back."
        )


def write_catalog(workspace: Workspace, names: list[str], *, with_demo: bool = False) -> None:
    """Gives stages to these registered datasets.

    Beside them the demo has stages only while it is in use, so nobody builds or shares it unasked.
    """
    own, simulated = sorted(set(names)), []
    if with_demo or not own or is_demo(str(read_yaml(workspace.params).get("dataset") or DEMO)):
        simulated = [DEMO]
    lists = {
        "registered": own,
        "simulated": simulated,
        "full": simulated + own,
        "datasets": _with_small(simulated + own),
    }
    lines = [f"{key}: {json.dumps(values)}\n" for key, values in lists.items()]
    write_text(workspace.catalog, "# Written by `histodg add`.\n" + "".join(lines))


def stage_demo(workspace: Workspace) -> None:
    """Gives the demo its stages again, until the next dataset is added."""
    from filelock import FileLock

    with FileLock(workspace.local / "catalog.lock"):
        if DEMO not in staged_datasets(workspace):
            write_catalog(workspace, registered(workspace), with_demo=True)


def _with_small(names: list[str]) -> list[str]:
    return [name + suffix for name in names for suffix in ("", SMALL_SUFFIX)]
