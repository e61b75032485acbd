"""Markdown, and the prose that the code holds."""

import ast
import inspect
import textwrap
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import is_typeddict


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def line(cells: Sequence[str]) -> str:
        return "| " + " | ".join(" ".join(c.split()).replace("|", "&#124;") for c in cells) + " |"

    body = [*map(line, rows)]
    return "\n".join([line(header), line(["---"] * len(header)), *body]) if body else ""


def own_doc(component: object) -> str:
    """Not an inherited one, nor the signature that Python gives a dataclass without any."""
    text = inspect.cleandoc(getattr(component, "__doc__", None) or "")
    return "" if isinstance(component, type) and text.startswith(f"{component.__name__}(") else text


def attributes(kind: type) -> list[tuple[str, str, str]]:
    """Returns the name, the type and the docstring of each attribute that a class declares.

    A TypedDict's include those of its bases.
    """
    (definition,) = ast.parse(textwrap.dedent(inspect.getsource(kind))).body
    assert isinstance(definition, ast.ClassDef)
    bases = (vars(inspect.getmodule(kind)).get(ast.unparse(base)) for base in definition.bases)
    inherited = [each for base in bases if base and is_typeddict(base) for each in attributes(base)]
    return inherited + [
        (ast.unparse(line.target), _type_in(line.annotation), _string_in(following))
        for line, following in pairwise([*definition.body, ast.Pass()])
        if isinstance(line, ast.AnnAssign)
    ]


def _type_in(annotation: ast.expr) -> str:
    match annotation:
        case ast.Subscript(value=ast.Name(id="Annotated"), slice=ast.Tuple(elts=[kind, *_])):
            return ast.unparse(kind)
    return ast.unparse(annotation)


def _string_in(line: ast.stmt) -> str:
    is_string = isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
    return str(ast.literal_eval(ast.unparse(line))) if is_string else ""
