"""Reading YAML, and changing it as `dvc exp run -S` does."""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq
from ruamel.yaml.error import YAMLError

from histodg._util.files import write_text
from histodg.errors import UserError

# ruamel lets the others through for an impossible date, a wrong tag or a list as a key.
_INVALID = (YAMLError, ValueError, TypeError)


def parse_yaml(text: str | bytes) -> Any:
    """Parse YAML 1.2, in which the `1e-5` that `dvc exp run -S` writes is a number."""
    return YAML(typ="safe", pure=True).load(text)


def read_yaml(path: Path) -> Any:
    try:
        return parse_yaml(path.read_bytes())
    except _INVALID as error:
        raise UserError(f"{path} is not valid YAML: {_invisible_cause(path) or error}") from None


def _invisible_cause(path: Path) -> str | None:
    """Name what pasting left behind. DVC reads the file too, so the user must mend it."""
    for number, line in enumerate(path.read_bytes().decode(errors="replace").splitlines(), 1):
        setting = line.partition("#")[0]
        if "\t" in setting or "\xa0" in setting:
            found = "a tab" if "\t" in setting else "a no-break space"
            return f"line {number} has {found}. Replace it with ordinary spaces."
        if setting.startswith("```"):
            return f"line {number} is a Markdown fence. Delete it."
    return None


def parse_choices(assignments: Sequence[str]) -> dict[str, list[object]]:
    """Parse each `NAME=VALUE` of `-S`. A comma outside brackets and quotes parts its values."""
    choices = {}
    for assignment in assignments:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise UserError(f"-S takes NAME=VALUE, like -S train.steps=500, not {assignment!r}.")
        try:
            values = parse_yaml(f"[{text}]") if "," in text else [parse_yaml(text)]
        except _INVALID:
            raise UserError(f"The value in -S {assignment} is not valid YAML.") from None
        choices[name.strip().lstrip("+")] = values
    return choices


def parse_changes(assignments: Sequence[str]) -> dict[str, object]:
    """Parse the assignments of `-S`, and refuse several values for one name."""
    choices = parse_choices(assignments)
    for name, values in choices.items():
        if len(values) > 1:
            raise UserError(
                f"-S {name} has {len(values)} values, and only a sweep takes several. Give one, "
                f"or write a list as {name}=[{','.join(map(str, values))}]."
            )
    return {name: value for name, (value,) in choices.items()}


def apply_changes(document: dict[str, Any], changes: Mapping[str, object]) -> None:
    """Set values by their dotted names."""
    for name, value in changes.items():
        *sections, last = name.split(".")
        place = document
        for section in sections:
            if place.get(section) is None:
                place[section] = {}
            place = place[section]
            if not isinstance(place, dict):
                raise UserError(f"{name} cannot be set: {section} is a value, not a section.")
        try:
            place[last] = plain(value)
        except RecursionError:
            raise UserError(f"The value of {name} contains itself.") from None


def dotted(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of each section by their dotted names, such as `train.steps`."""
    values: dict[str, Any] = {}
    for top, value in document.items():
        if isinstance(value, Mapping):
            values |= {f"{top}.{name}": inner for name, inner in value.items()}
        else:
            values[top] = value
    return values


def yaml_value(value: object) -> str:
    """Spell a value as `-S NAME=VALUE` takes it, with quotes only where they are needed."""
    if isinstance(value, list):
        return f"[{','.join(map(yaml_value, value))}]"
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./+-]*", value)
    if is_word and parse_yaml(str(value)) == value:
        return str(value)
    return json.dumps(value, ensure_ascii=False)


def plain(value: Any) -> Any:
    """Turn a program's tuples, paths and NumPy numbers into values that YAML has a form for."""
    if isinstance(value, Mapping):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, Path):
        return str(value)
    return value.tolist() if hasattr(value, "tolist") else value


def edit_params(params: str, changes: Mapping[str, object]) -> str:
    """Return the text of params.yaml with these changes, and with its comments."""
    yaml = YAML()
    try:
        document = yaml.load(params)
    except _INVALID as error:
        raise UserError(f"params.yaml is not valid YAML: {error}") from None
    for name, value in changes.items():
        *sections, last = name.split(".")
        earlier = dotted(document).get(name)
        apply_changes(document, {name: value})
        place = reduce(getitem, sections, document)
        is_block = isinstance(earlier, CommentedSeq) and not earlier.fa.flow_style()
        if is_block and not (isinstance(place[last], list) and place[last]):
            place.ca.items.pop(last, None)  # Comments above the items would now break the line.
        elif isinstance(place[last], list) and not is_block:
            # On lines of their own, its items would come after the next setting's comment.
            place[last] = CommentedSeq(place[last])
            place[last].fa.set_flow_style()
    text = io.StringIO()
    yaml.dump(document, text)
    return text.getvalue()


@contextmanager
def edit_yaml(path: Path) -> Iterator[Any]:
    """Yield the file's document, and write it back as it was laid out."""
    yaml, text = YAML(), io.StringIO()
    yield (document := yaml.load(path.read_bytes()))
    yaml.dump(document, text)
    write_text(path, text.getvalue())
