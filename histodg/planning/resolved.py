"""A method together with what the settings make of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NoReturn

from histodg import defaults
from histodg._util.files import digest
from histodg._util.private_paths import shortened
from histodg.algorithms import ALGORITHMS
from histodg.config import Settings, TrainSettings
from histodg.dataset import Recipe
from histodg.hyperparameters import LARGE_BATCHES, SHARED, Space, Value
from histodg.models import BackboneSource, resolve_backbone
from histodg.models.blocks import transformer_layers
from histodg.models.lora import LORA_SPACE
from histodg.models.pooling import POOLINGS
from histodg.planning.datasets import kind_of, known_target
from histodg.planning.frozen_space import (
    BAG_CHECKPOINTS,
    bag_space,
    frozen_space,
    with_warm_ups_that_end,
)
from histodg.planning.methods import Method
from histodg.planning.parts import HEAD_RATE, LORA, PARTS, SCANNER_AUG, SWAD
from histodg.planning.robust import ROBUST_SPACE, with_robust_settings
from histodg.plugins import load_plugins, version_of
from histodg.runs.features import FeaturePart
from histodg.runs.fold import Fold
from histodg.runs.obstacles import (
    NEEDS_BAGS,
    NEEDS_CLASSES,
    NEEDS_FEATURES,
    NEEDS_FINE_TUNING,
    NEEDS_IMAGES,
    NEEDS_PATCHES,
    NEEDS_PIXELS,
    NEEDS_TWO_DOMAINS,
)
from histodg.runs.record import BACKBONE, Components
from histodg.runs.spec import Protocol, RunSpec
from histodg.shards.index import Location
from histodg.shards.normalization import Normalization
from histodg.stain import STAINS, Augmenter, ScannerAug
from histodg.targets import Classes, Target
from histodg.workspace import Workspace

STORED_FEATURES = "stored features"
"""This stands for `train.backbone` in runs on features that were made elsewhere."""


def _no_network() -> NoReturn:
    raise RuntimeError("Stored features come without their backbone.")


NO_BACKBONE = BackboneSource(_no_network, STORED_FEATURES)


def bag_settings(train: TrainSettings, kind: str) -> TrainSettings:
    """Fix each setting that has no bearing on bags at one value, so that it changes no key."""
    fixed: dict[str, object] = {"frozen": True, "pooling": POOLINGS.spelling(train.pooling)}
    if kind == "bags":
        of_images = "ssl_weights", "input_size", "standardize", "borders", "precision"
        fixed |= {name: TrainSettings.model_fields[name].default for name in of_images}
        fixed |= {"backbone": STORED_FEATURES, "views": 0}
    return train.model_copy(update=fixed)


def bag_obstacle(method: Method, kind: str) -> str | None:
    """Return why the method cannot train on such bags, in words that follow its name."""
    needs_pixels = ALGORITHMS[method.rule].needs_pixels
    if kind == "slides":
        return NEEDS_PATCHES if needs_pixels or method.recipe else None
    treats_images = method.normalizer or method.augmenter or method.scanner
    needs_images = (
        needs_pixels or treats_images or method.backbone or method.size or method.standardize
    )
    return NEEDS_IMAGES if needs_images and kind == "bags" else None


def probe_protocol(protocol: Protocol) -> Protocol:
    """Fixes each field that has no bearing on a probe at one value, so that it changes no key."""
    fixed = {"steps": 0, "eval_every": 0, "balance_classes": False, "zero_head": False}
    return protocol.model_copy(update=fixed | {"pooling": None, "bag_size": None})


def bag_protocol(protocol: Protocol, train: TrainSettings) -> Protocol:
    return protocol.model_copy(
        update={
            "eval_every": train.eval_every or -(-train.steps // BAG_CHECKPOINTS),
            "split_by": "group",
            "pooling": train.pooling,
            "bag_size": train.bag_size,
        }
    )


_is_transformer: dict[str, bool] = {}
"""This caches the answer by a backbone's version, since finding out means building the network."""


def _takes_lora(name: str, source: BackboneSource) -> bool:
    """Tell whether `Robust` tunes this backbone by LoRA. It fine-tunes other networks whole."""
    if name == defaults.BACKBONE:
        return True
    if source.version not in _is_transformer:
        _is_transformer[source.version] = bool(transformer_layers(source.build().network))
    return _is_transformer[source.version]


@dataclass(frozen=True)
class ResolvedMethod:
    """A method with the backbone and the normalization that these settings give it."""

    method: Method
    workspace: Workspace
    backbone: BackboneSource
    normalization: Normalization | None
    frozen_steps: int | None = None
    """The length of a run on a frozen backbone's features. None where it is fine-tuned."""
    train: TrainSettings = field(default_factory=TrainSettings)
    """The `train` settings, with those that the method's recipe brings."""
    own_head_rate: bool = False
    """Whether the user has set or searches `head_lr`."""
    kind: str = "patches"
    """The dataset's kind of sample."""
    target: Target | None = None
    """The dataset's target. Where that is not known yet, it is taken to be classes."""

    @classmethod
    def of(cls, name: str, settings: Settings, workspace: Workspace) -> "ResolvedMethod":
        return replace(cls._of(name, settings, workspace), target=known_target(settings, workspace))

    @classmethod
    def _of(cls, name: str, settings: Settings, workspace: Workspace) -> "ResolvedMethod":
        load_plugins(workspace)
        method, train = Method.parse(name), settings.train
        own_head_rate = "head_lr" in {*settings.fixed_hparams, *settings.search}
        if (kind := kind_of(settings, workspace)) != "patches":
            train = bag_settings(train, kind)
            if kind == "bags" or bag_obstacle(method, kind):
                return cls(
                    method, workspace, NO_BACKBONE, None, train.steps, train, own_head_rate, kind
                )
        if method.recipe:
            train = with_robust_settings(settings, method.backbone)
        if method.probe:
            train = train.model_copy(update={"frozen": True})
        if method.standardize:
            train = train.model_copy(update={"standardize": "patch"})
        if method.size:
            train = train.model_copy(update={"input_size": method.input_size})
        backbone = method.backbone or train.backbone
        source = partial(resolve_backbone, backbone, workspace.main, train.ssl_weights)
        if method.recipe and (train.frozen or not _takes_lora(backbone, source())):
            method = replace(method, tuning=None)
        lora, normalizer = bool(method.tuning) and not train.frozen, method.normalizer
        return cls(
            method,
            workspace,
            source(input_size=train.input_size, standardize=train.standardize, lora=lora),
            Normalization.of(normalizer, settings.shards, workspace) if normalizer else None,
            train.steps if train.frozen else None,
            train,
            own_head_rate,
            kind,
        )

    @property
    def version(self) -> str:
        """A digest of the versions of the method's code and weights, for its runs' keys."""
        augmenter = self.method.augmenter and version_of(STAINS[self.method.augmenter])
        versions = [version_of(ALGORITHMS[self.method.rule]), augmenter, self.backbone.version]
        if self.kind != "patches" and not self.method.probe:
            versions.append(version_of(POOLINGS[self.train.pooling]))
        # By name too, since a recipe's name does not spell its parts out.
        parts = {n: p.version for n, p in PARTS.items() if n != SWAD and p in self.method.parts}
        return digest([*versions, self.method.augmenter, parts] if parts else versions)

    def version_in(self, fold: Fold) -> str:
        """Returns `version`, with the way in which this fold's frozen views are fitted."""
        name = self.method.augmenter
        if name and self.train.frozen and _folds_fitted_apart(fold, STAINS[name]):
            return digest([self.version, "a style for each fold"])
        return self.version

    def obstacle(self, training_domains: int | None) -> str | None:
        """Return why the method is not applicable, in words that follow its name, or None."""
        rule = ALGORITHMS[self.method.rule]
        if reason := bag_obstacle(self.method, self.kind):
            return reason
        lacks_logits = self.target and not self.target.has_class_logits
        if (rule.needs_classes or self.method.adaptation) and lacks_logits:
            return NEEDS_CLASSES
        if self.method.spread and self.kind == "patches":
            return NEEDS_BAGS
        if self.frozen_steps and rule.needs_pixels:
            return NEEDS_PIXELS
        if self.frozen_steps and (self.method.tuning or self.method.start):
            return NEEDS_FINE_TUNING
        if self.method.harmonizer and not self.frozen_steps:
            return NEEDS_FEATURES
        return NEEDS_TWO_DOMAINS if training_domains == 1 and rule.needs_two_domains else None

    def space(self, recipe: Recipe) -> Space:
        """Return the method's hyper-parameters, for a dataset with this recipe."""
        own = dict(HEAD_RATE if self.own_head_rate and not self.method.probe else {})
        for part in self.method.parts:
            # On a frozen backbone, each draw of ScannerAug's would have to be embedded.
            if not (self.frozen_steps and part is PARTS[SCANNER_AUG]):
                own |= part.hyperparameters
        if self.method.probe:
            return own
        own |= ALGORITHMS[self.method.rule].hyperparameters
        if self.kind != "patches":
            return bag_space(
                own, self.train.steps, self.target is None or isinstance(self.target, Classes)
            )
        if self.frozen_steps:
            return frozen_space({**SHARED, **own}, self.frozen_steps)
        batches = LARGE_BATCHES if recipe.large_batches else {}
        recommended = ROBUST_SPACE if self.method.recipe else {}
        space = {**SHARED, **batches, **recommended, **self.backbone.hyperparameters, **own}
        return with_warm_ups_that_end(space, self.train.steps)

    def shards_of(self, dataset: str, workspace: Workspace) -> Location:
        # A slide's tiles are normalized as they are embedded.
        if self.normalization is None or self.kind != "patches":
            return Location.of(workspace, dataset)
        return self.normalization.shards_of(dataset, workspace)

    def new_augmenter(self) -> Augmenter | None:
        if self.method.augmenter is None:
            return None
        treatment = STAINS[self.method.augmenter]
        assert issubclass(treatment, Augmenter)
        return treatment()

    def new_scanner_aug(self, hparams: Mapping[str, Value] | None = None) -> ScannerAug | None:
        mirror = self.train.borders == "mirror"
        return ScannerAug(hparams, mirror) if self.method.scanner else None

    def feature_parts(self, spec: RunSpec) -> list[FeaturePart]:
        """Return the files of stored features that a frozen run reads."""
        if (data := spec.data).kind == "bags":
            return []
        fingerprint, of_slides = data.samples or data.fingerprint, data.kind == "slides"
        stamp = fingerprint, data.variant, data.variant_version, self.backbone.version
        # An index of bags holds their labels, and so belongs to one dataset.
        shared = bool(data.samples) and not of_slides
        plain = [
            FeaturePart(
                spec.dataset,
                *stamp,
                domain,
                precision=spec.protocol.precision,
                of_slides=of_slides,
                shared=shared,
            )
            for domain in spec.used_domains
        ]
        name, versions = self.method.augmenter, {}
        if name:
            versions[name] = version_of(STAINS[name])
        if self.method.scanner:
            versions[SCANNER_AUG] = f"{ScannerAug.version} {spec.protocol.borders}"
        if not versions:
            return plain
        fits = _fits_of_views(spec, STAINS[name] if name else Augmenter)
        return plain + [
            replace(
                part,
                augmenter="+".join(versions),
                augmenter_version="+".join(versions.values()),
                view=view,
                fitted_on=fitted_on,
            )
            for part in plain
            if part.domain in spec.training_domains
            for view, fitted_on in fits.items()
        ]


def _fits_of_views(spec: RunSpec, augmenter: type) -> dict[int, tuple[str, ...]]:
    """Returns the domains that each of a run's augmented views is fitted on, by its number.

    Those are training domains only, or a held-out one would leak in.
    """
    assert issubclass(augmenter, Augmenter)
    training, views = spec.training_domains, range(1, spec.protocol.views + 1)
    if augmenter.fit is Augmenter.fit:
        return dict.fromkeys(views, ())
    if not (folds := _folds_fitted_apart(spec.fold, augmenter)):
        return dict.fromkeys(views, tuple(training))
    # Every fold lends its style to as many views, and a run leaves out those of its held-out fold.
    styles = enumerate(folds * -(-len(views) // (len(folds) - 1)), 1)
    return {view: tuple(sites) for view, sites in styles if {*sites} <= {*training}}


def _folds_fitted_apart(fold: Fold, augmenter: type) -> list[list[str]]:
    """Lists the sites of each fold that lends views its style, or none if all lend it together."""
    roles, dealing = fold.roles, fold.dealing
    if not getattr(augmenter, "fits_folds_apart", False) or roles.test:
        return []
    folds = list(dealing.folds.values()) if dealing else [[domain] for domain in roles.train]
    return [] if len(folds) < 3 or (dealing and dealing.straddles) else folds


def components_of(resolved: ResolvedMethod, spec: RunSpec) -> Components:
    method, source = resolved.method, resolved.backbone
    backbone = shortened(method.backbone or spec.protocol.backbone)
    rule = ALGORITHMS[method.rule]
    parts = {name: part for name, part in PARTS.items() if part in method.parts}

    versions = {
        method.rule: version_of(rule),
        f"{BACKBONE} {backbone}": source.version_without_options or source.version,
        **{name: str(part.version) for name, part in parts.items()},
    }
    if method.augmenter:
        versions[method.augmenter] = version_of(STAINS[method.augmenter])
    if pooling := spec.protocol.pooling:
        versions[f"pooling {pooling}"] = version_of(POOLINGS[pooling])

    # In the order of `ResolvedMethod.space`, where a later component overrides an earlier one.
    spaces: dict[str, Space] = {}
    if method.recipe:
        spaces[method.recipe] = ROBUST_SPACE
    if not spec.protocol.frozen:
        spaces[backbone] = source.hyperparameters
    spaces |= {name: part.hyperparameters for name, part in parts.items()}
    if source.lora:
        spaces[LORA] = LORA_SPACE
    spaces[method.rule] = rule.hyperparameters
    owners = {}
    for component, space in spaces.items():
        for name, parameter in space.items():
            # SSL has its own range of learning rates, but draw 0 takes the usual default.
            usual = spec.draw == 0 and name == "lr" and parameter.default == SHARED["lr"].default
            if name in spec.hparams and not usual:
                owners[name] = component
    return Components(versions=versions, owners=owners)
