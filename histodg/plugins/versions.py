"""Computes the version that stands for a component's code in the key of a run."""

import ast
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from importlib.util import resolve_name
from pathlib import Path

from histodg._util.files import digest, file_digest
from histodg._util.registry import registered_in
from histodg.plugins.packages import PACKAGES, PluginFolder, PluginPackage

_NO_CODE = ""
"""This stands for the package in `from . import helper`. Stored keys count it as an empty file."""


def version_of(component: object, registrar: str = "") -> str:
    """Returns what stands for a class's, function's or object's code in the key of a run.

    That is a built-in's `version`. For a plug-in it is a hash of the syntax of its file, of the
    files that it imports from its own package, and of the versions of the built-ins it extends.
    What a factory made also depends on `registrar`, the module that passed the arguments.
    """
    parts = list(_parts(component))
    foreign = [module for module in map(_foreign_module, parts) if module]
    registrar = registrar or registered_in(component)
    if registrar.partition(".")[0] in PACKAGES and not _is_plain_definition(component):
        foreign.append(registrar)
    if not foreign:
        return str(getattr(component, "version", 1))
    built_in = [vars(part).get("version") for part in parts if _package_of(part) == "histodg"]
    return digest([sorted(map(_syntax, with_imports(foreign))), built_in])


def _is_plain_definition(component: object) -> bool:
    """Returns whether a `class` or `def` statement at the top of its module made the component."""
    module, name = getattr(component, "__module__", ""), getattr(component, "__qualname__", "")
    return getattr(sys.modules.get(module), name, None) is component


def _parts(component: object) -> Iterator[object]:
    """Yields the classes and functions that make up a component."""
    if isinstance(component, type):
        yield from component.__mro__
    elif isinstance(component, functools.partial):
        yield from _parts(component.func)
    elif inspect.isroutine(component):
        yield inspect.unwrap(component)
    else:
        yield from type(component).__mro__
        for value in getattr(component, "__dict__", {}).values():
            if isinstance(value, type | functools.partial) or inspect.isroutine(value):
                yield from _parts(value)


def _package_of(part: object) -> str:
    return (getattr(part, "__module__", None) or "builtins").partition(".")[0]


def _foreign_module(part: object) -> str | None:
    """Returns the module that defines `part`, or None if histodg or one of its libraries does."""
    if _package_of(part) in {"histodg", "torch", "timm", "pydantic", *sys.stdlib_module_names}:
        return None
    return part.__module__ if part.__module__ in sys.modules else None


def with_imports(modules: Iterable[str]) -> set[str]:
    """Returns the modules, and all that they import from their own packages, at once or later."""
    found: set[str] = set()
    waiting = list(modules)
    while waiting:
        module = waiting.pop()
        if module not in found:
            found.add(module)
            waiting.extend(_imports(module))
    return found


def _imports(module: str) -> Iterator[str]:
    """Yields the modules of its own package that a module's source may import."""
    top = module.partition(".")[0]
    package, place = PACKAGES.get(top), _place(module)
    is_package = place is not None and place.stem == "__init__"
    parent = module if is_package else module.rpartition(".")[0]

    def absolute(name: str) -> str:
        if name.startswith("."):
            try:
                return resolve_name(name, parent)
            except ImportError:
                return ""
        return package.own_name(name) if package else name

    for node in ast.walk(_tree(module)):
        names = []
        if isinstance(node, ast.Import):
            names = [absolute(alias.name) for alias in node.names]
            if isinstance(package, PluginFolder):  # `import a.b` gives access to `a` too
                names = [prefix for name in names for prefix in _with_parents(name)]
        elif isinstance(node, ast.ImportFrom):
            source = absolute("." * node.level + (node.module or ""))
            names = [f"{source}.{alias.name}" for alias in node.names]
            if not (
                isinstance(package, PluginFolder) and source == top and all(map(_place, names))
            ):
                names.append(source)
            elif node.level:
                yield _NO_CODE
        elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "plugins":
            names = [absolute(f"plugins.{node.attr}")]
        elif isinstance(node, ast.Call) and package and _imports_by_name(node):
            literal = getattr(node.args[0], "value", None) if node.args else None
            # A name that is computed may be any.
            names = [absolute(literal)] if isinstance(literal, str) else _all_modules(package)
        yield from (name for name in names if name.partition(".")[0] == top and _place(name))


def _with_parents(module: str) -> list[str]:
    """Returns `a`, `a.b` and `a.b.c` for `a.b.c`."""
    steps = module.split(".")
    return [".".join(steps[:count]) for count in range(1, len(steps) + 1)]


def _all_modules(package: PluginPackage) -> list[str]:
    names = []
    for folder in package.folders:
        for file in folder.rglob("*.py"):
            steps = file.relative_to(folder).with_suffix("").parts
            names.append(".".join([package.name, *steps]).removesuffix(".__init__"))
    return names


def _imports_by_name(call: ast.Call) -> bool:
    function = getattr(call.func, "attr", getattr(call.func, "id", ""))
    return function in ("import_module", "__import__")


def _place(module: str) -> Path | None:
    """Returns a module's file or folder. In other libraries, only imported modules are found."""
    if package := PACKAGES.get(module.partition(".")[0]):
        return package.locate(module)
    if module not in sys.modules:
        return None
    return Path(getattr(sys.modules[module], "__file__", None) or "")


@functools.cache
def _tree(module: str) -> ast.AST:
    place, package = _place(module), PACKAGES.get(module.partition(".")[0])
    if place is None or place.is_dir():
        return ast.parse("")
    if place.suffix != ".py":
        return ast.Constant(file_digest(place))
    source = package.source(place) if package else place.read_bytes()
    try:
        return ast.parse(source)
    except SyntaxError:  # reported with its line if it is ever imported
        return ast.Constant(source)


def _syntax(module: str) -> str:
    return digest(_canonical(_tree(module)))


def _canonical(node: object) -> object:
    """Returns a syntax tree without docstrings, or the empty fields that vary between Pythons."""
    if isinstance(node, list):
        return [_canonical(item) for item in node if not _is_docstring(item)]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: _canonical(value) for name, value in ast.iter_fields(node) if value is not None}
    return [type(node).__name__, {name: value for name, value in fields.items() if value != []}]


def _is_docstring(node: object) -> bool:
    return (
        isinstance(node, ast.Expr)
        and isinstance(node.value, ast.Constant)
        and isinstance(node.value.value, str)
    )
