"""What the runs of one table must agree on: everything but the exceptions that are listed here.

So a new field of `RunSpec`, or a new hyper-parameter, is compared until it is declared free.
"""

import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from histodg._util.files import digest
from histodg.analysis.compared import names_its_backbone, own_input, recipe_of, value_text
from histodg.hyperparameters import Value
from histodg.migrations.runs import guess_components
from histodg.runs.record import BACKBONE, Components, RunRecord
from histodg.runs.spec import RunSpec

MAY_DIFFER = ("dataset", "method", "data.variant", "held_out", "tunes_blend", "draw", "trial")
"""These say which cell of the table a run belongs to."""
CHANGE_NO_SCORE = ("score_every_checkpoint", "planned_key", "final_step")
RECIPE_MAY_CHANGE = (
    *("backbone", "frozen", "views", "input_size", "standardize"),
    *("steps", "eval_every", "balance_classes", "borders", "zero_head"),
)
"""The fields of the protocol that a recipe such as Robust brings. The report lists them."""


def _everywhere(run: RunRecord) -> None:
    return None


@dataclass(frozen=True)
class Facet:
    """Something that the runs on one dataset must agree on."""

    meaning: str
    value: Callable[[RunRecord], Value | None]
    """This is None where it has no bearing on the run."""
    scope: Callable[[RunRecord], Hashable] = _everywhere
    """Only runs with the same scope must agree."""
    is_digest: bool = False
    """A digest says nothing of runs in another scope, so filtering by one leaves those alone."""


def facets_of(records: Sequence[RunRecord]) -> dict[str, Facet]:
    """The facets of these runs, by the names that `--where` takes."""
    facets = dict(_field_facets())
    components = {id(run): run.components or guess_components(run) for run in records}

    def components_of(run: RunRecord) -> Components:
        return components[id(run)]

    facets["weights"] = Facet(
        "weights of one backbone",
        lambda run: components_of(run).versions.get(f"{BACKBONE} {run.backbone}"),
        scope=attrgetter("backbone"),
        is_digest=True,
    )
    for name in sorted({name for found in components.values() for name in found.versions}):
        if not name.startswith(f"{BACKBONE} "):
            facets[f"version.{name}"] = _version_facet(name, components_of)
    common = {n for run in records for n in run.spec.hparams if n not in components_of(run).owners}
    for name in sorted({name for run in records for name in run.spec.hparams}):
        facets[f"hparams.{name}"] = _hparam_facet(name, name in common, components_of)
    return facets


def _field_paths(model: type[BaseModel]) -> Iterator[str]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from (f"{name}.{inner}" for inner in _field_paths(field.annotation))
        else:
            yield name


def _field_facets() -> Iterator[tuple[str, Facet]]:
    for path in _field_paths(RunSpec):
        if path in (*MAY_DIFFER, *CHANGE_NO_SCORE, "hparams"):
            continue
        name = path.removeprefix("protocol.")
        meaning = path if name == path else f"protocols ({name})"
        facet = Facet(meaning, _field_reader(path))
        if name in RECIPE_MAY_CHANGE:
            facet = replace(facet, scope=_recipe)
        if name == "input_size":
            # A backbone that a method names may need another size than its neighbours'.
            facet = replace(
                facet, scope=lambda run: (_recipe(run), run.backbone, own_input(run.spec.method))
            )
        if name == "standardize":
            facet = replace(facet, scope=lambda run: (_recipe(run), own_input(run.spec.method)))
        if name == "views":  # A probe is frozen even beside methods that are fine-tuned.
            facet = replace(facet, scope=lambda run: (_recipe(run), run.spec.protocol.frozen))
        yield _SPECIAL_FIELDS.get(path, (name, facet))


def _field_reader(path: str) -> Callable[[RunRecord], Value | None]:
    read, field = attrgetter(f"spec.{path}"), path.removeprefix("protocol.")

    def value(run: RunRecord) -> Value | None:
        if run.spec.protocol.ignores(field):
            return None
        found = read(run)
        if found is None:
            return value_text(None)
        if isinstance(found, bool | int | float | str):
            return found
        return json.dumps(to_jsonable_python(found), sort_keys=True, separators=(",", ":"))

    return value


def _recipe(run: RunRecord) -> str | None:
    return recipe_of(run.spec.method)


def _backbone_scope(run: RunRecord) -> Hashable:
    """A method that names its backbone says in its name how it differs from the others."""
    return _recipe(run), run.backbone if names_its_backbone(run) else None


def _version_scope(run: RunRecord) -> Hashable:
    """These settings enter a method's version, and have facets of their own."""
    protocol = run.spec.protocol
    options = protocol.input_size, protocol.standardize, protocol.pooling
    # A frozen recipe lacks its LoRA.
    return run.spec.method, run.backbone, options, _recipe(run) and protocol.frozen, _tunes(run)


def _tunes(run: RunRecord) -> bool:
    """Tells whether a run tunes a blend. Such runs have folds of their own."""
    return run.spec.tunes_blend


def _roles(run: RunRecord) -> str:
    if run.spec.roles is None:
        return "all"
    return ":".join("+".join(names) for _, names in run.spec.roles)


def _folds(run: RunRecord) -> str:
    if (dealing := run.spec.dealing) is None:
        return "none"
    return f"{len(dealing.folds)}-{digest(dealing.model_dump())[:6]}"


_SPECIAL_FIELDS = {
    "dealing": ("folds", Facet("folds", _folds, _tunes, is_digest=True)),
    "protocol.backbone": (
        "backbone",
        Facet("protocols (backbone)", attrgetter("backbone"), _backbone_scope),
    ),
    "roles": (
        "domains",
        Facet("roles of domains (train:validate:test)", _roles, _tunes, is_digest=True),
    ),
    "data.fingerprint": (
        "data",
        Facet("data", attrgetter("spec.data.fingerprint"), is_digest=True),
    ),
    "data.variant_version": (
        "stain",
        Facet(
            "stain normalizations",
            attrgetter("spec.data.variant_version"),
            attrgetter("spec.data.variant"),
            is_digest=True,
        ),
    ),
    "code.training": (
        "training",
        Facet("versions of the training code", attrgetter("spec.code.training")),
    ),
    "code.method": (
        "version",
        Facet(
            "versions of one algorithm or its weights",
            attrgetter("spec.code.method"),
            _version_scope,
            is_digest=True,
        ),
    ),
}


def _version_facet(component: str, components_of: Callable[[RunRecord], Components]) -> Facet:
    return Facet(f"versions of {component}", lambda run: components_of(run).versions.get(component))


def _hparam_facet(
    name: str, is_common: bool, components_of: Callable[[RunRecord], Components]
) -> Facet:
    """Only the component that owns a hyper-parameter may give it a value of its own.

    If some run has it without an owner, as any method may have `head_lr`, lacking it is a value.
    """
    lacking = value_text(None) if is_common else None

    def scope(run: RunRecord) -> Hashable:
        spec, owner = run.spec, components_of(run).owners.get(name)
        # Draw 0 is the same in every trial.
        trial = spec.trial if spec.draw else None
        return spec.draw, trial, owner, owner and _recipe(run)

    return Facet(
        f"values of {name} for the same draw",
        lambda run: run.spec.hparams.get(name, None if run.spec.protocol.is_solved else lacking),
        scope,
    )
