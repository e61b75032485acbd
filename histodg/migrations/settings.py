"""Bringing an older params.yaml up to date, so that it asks for the runs that it always did.

`released/` has a folder for each release. That of 815560d holds only the files that have changed
since. The files end in .txt, or DVC and git would take them for their own.
"""

import json
import re
from pathlib import Path
from typing import Any

from ruamel.yaml.error import YAMLError

from histodg._util.files import digest
from histodg._util.yaml_text import dotted, edit_params, parse_yaml, yaml_value
from histodg.config import parse_settings
from histodg.defaults import NULLABLE
from histodg.workspace.paths import Workspace
from histodg.workspace.template import EDITIONS_FILE, Editions, template_files

_RELEASED = Path(__file__).parent / "released"


def released_files(release: str) -> dict[str, str]:
    folder = _RELEASED / release
    return {
        file.relative_to(folder).as_posix().removesuffix(".txt"): file.read_text("utf-8")
        for file in folder.rglob("*.txt")
    }


def released_edition(name: str, edition: str | None) -> str | None:
    """Returns the text that has this digest, if a release shipped it."""
    texts = (released_files(folder.name).get(name) for folder in _RELEASED.iterdir())
    return next((text for text in texts if text is not None and digest(text) == edition), None)


def held_editions(workspace: Workspace) -> Editions:
    """Returns what the workspace's files were made from. Release 0.1.0 kept no note of that."""
    path = workspace.root / EDITIONS_FILE
    if path.is_file():
        return Editions.read(path)
    files = released_files("0.1.0")
    del files["params.yaml"]  # the user's from the start
    return Editions.of(files)


HASHED_WHOLE = ("simulator",)
"""A data stage depends on every line of these sections, so a new one would rebuild its shards."""
ALWAYS_NULLABLE = ("train.input_size", "report.metric")
REPLACED_BY_ROBUST: dict[str, tuple[object, ...]] = {
    "train.backbone": ("tiny",),
    "train.standardize": ("backbone",),
    "train.steps": (160, 320),
    "train.balance_classes": (False,),
    "train.borders": ("black",),
    "train.zero_head": (False,),
}
"""The values that earlier releases wrote into a new params.yaml, and that `Robust` replaced."""
KEPT_VALUES = """
# An earlier release made this workspace, and these lines keep its runs as they were.
# Delete `defaults` for nulls to take values that suit the dataset.
preset_wins: true
defaults:
"""


def with_new_settings(params: str) -> str:
    """Return params.yaml with the settings that it lacks, and with the meaning that it had."""
    if not _predates_nulls(parse_yaml(params)):
        return _with_missing_settings(params)
    return with_values_kept(_with_missing_settings(params))


def _predates_nulls(held: dict[str, Any]) -> bool:
    nulls = {name for name, value in dotted(held).items() if value is None}
    return "defaults" not in held and nulls.isdisjoint({*NULLABLE} - {*ALWAYS_NULLABLE})


def with_values_kept(params: str) -> str:
    """Turn the values that nobody chose into nulls, which `defaults` resolves to those same values.

    `Robust` then still replaces them, and no other method's runs change.
    """
    held = dotted(parse_yaml(params))
    unchosen = {n: held[n] for n, old in REPLACED_BY_ROBUST.items() if held.get(n) in old}
    train = {name.removeprefix("train."): value for name, value in unchosen.items()}
    defaults = "  report:\n    metric: null  # F1\n"
    if train:
        defaults += "  train:\n" + "".join(f"    {k}: {yaml_value(v)}\n" for k, v in train.items())
    by_line = params
    for key in train:
        by_line = re.sub(rf"(?m)^( +{key}: +)\S+", r"\1null", by_line)
    by_line = by_line.rstrip("\n") + "\n" + KEPT_VALUES + defaults
    changes = dict.fromkeys(unchosen) | parse_yaml(KEPT_VALUES + defaults)
    return _in_the_users_layout(by_line, edit_params(params, changes))


def _with_missing_settings(params: str) -> str:
    held = parse_yaml(params)
    values = dotted(parse_settings(held).model_dump(mode="json"))
    offered = _names(parse_yaml(template_files(("params.yaml",))["params.yaml"]))
    # A released setting that is absent was taken out by the user, unless DVC cannot do without it.
    pipeline = template_files(("dvc.yaml",))["dvc.yaml"]
    released = _names(parse_yaml(released_files("0.1.0")["params.yaml"]))
    known = {*_names(held), *(name for name in released if name not in pipeline)}
    for name in offered:
        if name not in known and name.partition(".")[0] not in HASHED_WHOLE:
            params = _with_setting(params, name, values.get(name))
    if "models" not in held:  # DVC cannot do without it.
        params = _with_setting(params, "models", {})
    return params


def _names(document: dict[str, Any]) -> list[str]:
    return list(dotted(document))


def _with_setting(params: str, name: str, value: object) -> str:
    """Add the setting as one more line, since the YAML library would respell the user's own."""
    rewritten = edit_params(params, {name: value})
    section, _, key = name.rpartition(".")
    plain = isinstance(value, str) and value.isidentifier()
    line, text = f"{key}: {value if plain else json.dumps(value)}\n", params.rstrip("\n") + "\n"
    if block := section and re.search(rf"^{section}:.*\n(?:(?:(?:#.*)?\n)* +\S.*\n)*", text, re.M):
        indent = re.search(r"\n( +)[^#\s]", block[0])
        text = f"{text[: block.end()]}{indent[1] if indent else '  '}{line}{text[block.end() :]}"
    else:
        text += f"\n{section}:\n  {line}" if section else f"\n{line}"
    return _in_the_users_layout(text, rewritten)


def _in_the_users_layout(by_line: str, rewritten: str) -> str:
    """Prefer the text that was edited line by line, if it means what the library's does."""
    try:
        return by_line if parse_yaml(by_line) == parse_yaml(rewritten) else rewritten
    except YAMLError:  # a section on one line, in braces
        return rewritten
