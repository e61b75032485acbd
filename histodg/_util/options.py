"""Declares an option once, for its keyword, its flag and the reference.

An option is an attribute of a TypedDict or a dataclass. The first paragraph of its docstring is the
flag's help, and the reference shows all of it.
"""

import ast
import inspect
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, get_args, get_origin, get_type_hints

from histodg.errors import unknown

Names = str | Sequence[str]
"""An option of this type takes one name or several."""


@dataclass(frozen=True)
class Flag:
    """Says how an option is typed and bounded, as in `Annotated[int | None, Flag("N", 1)]`."""

    metavar: str | None = None
    least: float | None = None
    most: float | None = None
    spellings: tuple[str, ...] = ()
    """The flags, such as `-d` and `--dataset`, if they are not the keyword with dashes."""


@dataclass(frozen=True)
class DeclaredOption:
    """Holds what a class says of one of its options."""

    type: Any
    flag: Flag
    doc: str

    @property
    def help(self) -> str:
        """The docstring's first paragraph, as plain text on one line."""
        return " ".join(self.doc.partition("\n\n")[0].replace("`", "").split())


def flag(keyword: str) -> str:
    """Spells a keyword as the command line does."""
    return "--" + keyword.replace("_", "-")


@cache
def declared_options(declaration: type) -> dict[str, DeclaredOption]:
    """Returns the options of a TypedDict or a dataclass by keyword, with those that it inherits."""
    docs, options = _docstrings(declaration), {}
    for keyword, hint in get_type_hints(declaration, include_extras=True).items():
        kind, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
        stated = next((note for note in notes if isinstance(note, Flag)), Flag())
        options[keyword] = DeclaredOption(kind, stated, docs.get(keyword, ""))
    return options


def require_declared(options: Mapping[str, object], declaration: type) -> None:
    """Refuses a keyword that the class does not declare."""
    for keyword in options:
        if keyword not in declared_options(declaration):
            raise unknown("option", keyword, declared_options(declaration))


def _docstrings(declaration: type) -> dict[str, str]:
    """Reads the attributes' docstrings from the source, since Python does not keep them."""
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(declaration))).body
    assert isinstance(definition, ast.ClassDef)
    docs: dict[str, str] = {}
    # A TypedDict does not keep its bases either, so they are looked up by their names.
    names = vars(inspect.getmodule(declaration))
    for base in (names.get(ast.unparse(base)) for base in definition.bases):
        if inspect.isclass(base) and inspect.get_annotations(base):
            docs |= _docstrings(base)
    for line, following in pairwise(definition.body):
        match line, following:
            case ast.AnnAssign(target=ast.Name(id=keyword)), ast.Expr(ast.Constant(str(text))):
                docs[keyword] = inspect.cleandoc(text)
    return docs
