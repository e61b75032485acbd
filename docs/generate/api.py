"""The page of the Python API: the names at the package's root, and what they take and give."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator
from functools import cached_property

import histodg
from docs.generate.text import attributes, own_doc
from histodg import (
    AddOptions,
    Calibrated,
    Evaluation,
    Export,
    Model,
    ModelCard,
    Prediction,
    ReadingOptions,
    Report,
    ReportOptions,
    SlidePrediction,
    SweepOptions,
)
from histodg.algorithms import Adam, Algorithm, Outputs, sample_losses
from histodg.algorithms.randomness import RandomSource
from histodg.config import load_settings
from histodg.deploy import fit, predict_folder, predict_slide
from histodg.hyperparameters import Hyperparameter
from histodg.models import Backbone
from histodg.models.pooling import Pooled, Pooling
from histodg.stain import Augmenter, Normalizer

Component = Callable[..., object]

PLAIN_RESULTS = (
    *(histodg.Source, histodg.Diagnosis, histodg.Status),
    *(histodg.Upgrade, histodg.Examination),
)
OPTIONS = (
    *(AddOptions, SweepOptions, histodg.RunFilters, ReportOptions),
    *(histodg.ExportOptions, histodg.PredictOptions, ReadingOptions),
    *(histodg.EvaluateOptions, histodg.CalibrateOptions),
)
SECTIONS: dict[str, tuple[Component, ...]] = {
    "Studies": (histodg.Study, histodg.Slurm, histodg.UserError),
    "Options": OPTIONS,
    "Results": (
        histodg.AutoResult,
        Report,
        Prediction,
        Evaluation,
        Calibrated,
        Export,
        *PLAIN_RESULTS,
    ),
    "Models": (
        *(histodg.load_model, Model, ModelCard, predict_folder, predict_slide, SlidePrediction),
        *(fit, load_settings),
    ),
    "Plug-ins": (
        *(histodg.register, Algorithm, Outputs, Adam, RandomSource, sample_losses, Hyperparameter),
        *(histodg.stain_treatment, Normalizer, Augmenter, histodg.backbone, Backbone),
        *(histodg.pooling, Pooling, Pooled),
    ),
}
SHOWN: dict[Component, tuple[str, ...]] = {
    Report: ("verdict", "scores", "text", "to_dict", "save"),
    Model: (
        "classes",
        "predict",
        "score",
        "embed",
        "score_bag",
        "answers",
        "evaluate",
        "calibrate",
        "export",
        "save",
    ),
    ModelCard: ("caveats", "facts"),
    **dict.fromkeys((Calibrated, *PLAIN_RESULTS), ()),
    histodg.Status: ("to_dict",),
    Hyperparameter: ("__init__",),
    Backbone: ("__init__", "train"),
    Pooling: ("build", "pool", "pool_joined"),
}
"""The methods to show of those classes whose others are for histodg's own use."""


def blocks() -> Iterator[str]:
    yield "# Python API"
    yield "Start with `histodg.Study`. [Work from Python](../guides/python.md) has examples."
    for title, components in SECTIONS.items():
        yield f"## {title}"
        for component in components:
            yield from _described(component)


def _described(component: Component) -> Iterator[str]:
    yield f"### {component.__name__}"
    yield f"`from {_home(component)} import {component.__name__}`"
    if not isinstance(component, type):
        yield from (_signature(component), own_doc(component))
        return
    yield own_doc(component)
    if component in OPTIONS:
        yield from _options(component)
        return
    yield "\n".join(
        _attribute(name, kind, meaning)
        for name, kind, meaning in attributes(component)
        if not name.startswith("_")
    )
    public = [n for n in vars(component) if n in ("__init__", "__call__") or not n.startswith("_")]
    for name in SHOWN.get(component, public):
        yield from _member(f"{component.__name__}.{name}", vars(component)[name])


def _options(declaration: type) -> Iterator[str]:
    """Lists a type's options, but only names those that an earlier type has explained."""
    own, earlier = attributes(declaration), list[str]()
    for other in OPTIONS[: OPTIONS.index(declaration)]:
        if shared := [option for option in own if option in attributes(other)]:
            earlier.append(f"{', '.join(f'`{name}`' for name, *_ in shared)} of `{other.__name__}`")
            own = [option for option in own if option not in shared]
    yield "\n".join(_attribute(*option) for option in own)
    if earlier:
        yield f"It has {'; and '.join(earlier)}."


def _attribute(name: str, kind: str, meaning: str) -> str:
    line = f"- `{name}: {kind}`"
    return f"{line}. {' '.join(meaning.split())}" if meaning else line


def _member(title: str, member: Component) -> Iterator[str]:
    if isinstance(member, property | cached_property):
        yield from (f"#### `{title}`", own_doc(member))
    elif inspect.isfunction(function := inspect.unwrap(member)) and _is_ours(function):
        yield from (f"#### `{title}`", _signature(function), own_doc(function))


def _is_ours(function: Component) -> bool:
    """Tells a written method from one that a dataclass or a named tuple was given."""
    return not inspect.getfile(function).startswith("<")


def _home(component: Component) -> str:
    """Returns the shortest path from which it can be imported."""
    steps = component.__module__.split(".")
    paths = (".".join(steps[:count]) for count in range(1, len(steps) + 1))
    return next(p for p in paths if getattr(sys.modules[p], component.__name__, None) is component)


def _signature(function: Component) -> str:
    """Returns the signature as the source spells it."""
    source = textwrap.dedent(inspect.getsource(function))
    (definition,) = ast.parse(source).body
    assert isinstance(definition, ast.FunctionDef)
    last = max(definition.body[0].lineno - 1, definition.lineno)
    lines = (
        line.partition("  # ")[0] for line in source.splitlines()[definition.lineno - 1 : last]
    )
    code = "\n".join(line for line in lines if line.strip())
    return f"```python\n{code.removesuffix(':').removesuffix(': ...')}\n```"
