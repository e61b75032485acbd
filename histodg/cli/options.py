"""Gives a command the flags of the options that a TypedDict or a dataclass declares."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

from typer import Option

from histodg._util.options import DeclaredOption, declared_options, flag

Command = TypeVar("Command", bound=Callable[..., Any])
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON, for other programs.")]


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result, indent=1, allow_nan=False))


def with_options(*declarations: type, without: Iterable[str] = ()) -> Callable[[Command], Command]:
    """Puts the declared options, but for those `without`, in the place of a command's `**keywords`.

    A flag that is not given arrives as None, or as False if it is a switch. An option that takes a
    sequence or a mapping arrives as the list of the texts that were typed. A parameter that the
    command spells out itself is left as it is.
    """
    options = {k: option for each in declarations for k, option in declared_options(each).items()}

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        keywords = [name for name in options if name not in (*(p.name for p in own), *without)]
        added = [_parameter(keyword, options[keyword]) for keyword in keywords]
        command.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        return command

    return decorate


def _parameter(keyword: str, option: DeclaredOption) -> inspect.Parameter:
    kind, stated = _typed_as(option.type), option.flag
    described = Option(
        *(stated.spellings or [flag(keyword)]),
        metavar=stated.metavar,
        min=stated.least,
        max=stated.most,
        help=option.help,
    )
    return inspect.Parameter(
        keyword,
        inspect.Parameter.KEYWORD_ONLY,
        default=False if kind is bool else None,
        annotation=Annotated[kind if kind is bool else kind | None, described],
    )


def _typed_as(hint: Any) -> Any:
    """Returns the one type that the command line gives, of those that Python may give."""
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    kinds = [member for member in members if member is not NoneType]
    if any(get_origin(kind) in (Sequence, Mapping, list, tuple) for kind in kinds):
        return list[str]
    if len(kinds) == 1:
        return kinds[0]
    return Path if Path in kinds else str
