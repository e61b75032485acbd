"""The page of settings: params.yaml's values, the presets', and what each means."""

import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from docs.generate.text import attributes, table
from histodg._util.yaml_text import parse_yaml
from histodg.config import Settings, parse_settings
from histodg.defaults import DEMO, NULLABLE
from histodg.sweep.request import PRESETS
from histodg.workspace.template import template_files

HEADER = ["Setting", "New workspace", "Without the line", "Meaning"]
KINDS = {"Patches": "patches", "Slides and their features": "slides", "The demo": DEMO}


def blocks() -> Iterator[str]:
    yield "# Settings"
    yield (
        "`params.yaml` holds every setting. Edit it, or change one for an experiment with "
        "`-S NAME=VALUE`. For a name that is not in the file, DVC needs `-S +NAME=VALUE`. "
        "Relative paths start at the workspace."
    )
    yield "## Defaults"
    yield (
        "A setting that is null takes a value that suits the dataset, and a value that you set "
        "always wins. Some nulls follow what you set: the tables below say how."
    )
    yield table(["Setting", *KINDS], _default_rows())
    yield "## Every setting"
    shipped = parse_settings(_template())
    yield table(HEADER, _rows("", shipped))
    for name, section in shipped:
        if isinstance(section, BaseModel) and name != "resolution":
            yield f"## {name}"
            yield table(HEADER, _rows(f"{name}.", section))
    yield "## Presets"
    yield "`histodg sweep --preset NAME` sets these wherever `params.yaml` and `-S` set nothing."
    for name, preset in PRESETS.items():
        yield f"### {name}"
        yield table(["Setting", "Value"], ((f"`{k}`", _typed(v)) for k, v in preset.items()))


def _template() -> dict[str, Any]:
    return dict(parse_yaml(template_files(("params.yaml",))["params.yaml"]))


def _default_rows() -> Iterator[list[str]]:
    columns = [
        parse_settings(_template() | {"dataset": kind}, kinds={kind: kind})
        for kind in KINDS.values()
    ]
    for name in NULLABLE:
        yield [f"`{name}`", *(_typed(settings.value_of(name)) for settings in columns)]


def _rows(prefix: str, section: BaseModel) -> Iterator[list[str]]:
    for name, _, meaning in attributes(type(section)):
        field, value = type(section).model_fields[name], getattr(section, name)
        if isinstance(value, BaseModel):
            continue
        assert meaning, f"{prefix}{name} needs a docstring in {Settings.__module__}"
        if choices := _choices(field.annotation):
            choices = [True, False, *choices] if bool in get_args(field.annotation) else choices
            meaning += f" One of {', '.join(map(_typed, choices))}."
        value = None if prefix + name in NULLABLE else value
        values = ["", ""] if isinstance(value, dict) else [_typed(value), _typed(field.default)]
        yield [f"`{prefix}{name}`", *values, meaning]


def _choices(annotation: object) -> list[object]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for member in get_args(annotation) for choice in _choices(member)]


def _typed(value: object) -> str:
    return "`" + json.dumps(value).replace('"', "") + "`"
