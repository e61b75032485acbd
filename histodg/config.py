"""params.yaml, typed and validated, with each null replaced by a value that suits the dataset."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from operator import attrgetter
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import ErrorDetails

from histodg._util.yaml_text import apply_changes, dotted, parse_changes, read_yaml, yaml_value
from histodg.dataset import SMALL_SUFFIX, unset
from histodg.defaults import DEMO, MEASURE_SETTINGS, NULLABLE, SUITED, suited_values
from histodg.errors import UserError, unknown
from histodg.hyperparameters import Search, Value


def _no_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("expected a number")
    return value


def _as_list(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str | int | float) else value


def _without_nulls(value: object) -> object:
    return {k: v for k, v in value.items() if v is not None} if isinstance(value, dict) else value


Whole = Annotated[int, BeforeValidator(_no_boolean), Field(ge=0)]
Count = Annotated[Whole, Field(ge=1)]
Dial = Annotated[float, Field(ge=0, le=1)]
Gigabytes = Annotated[float, BeforeValidator(_no_boolean), Field(ge=0, allow_inf_nan=False)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Selection = Literal["training-domain", "leave-one-domain-out", "oracle"]
Standardize = Literal["backbone", "patch"]
Borders = Literal["black", "mirror"]
Metric = str
"""The name of a measure. histodg.targets defines them."""


class SettingsGroup(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class SweepSettings(SettingsGroup):
    draws: Count = 3
    """Hyper-parameter draws of each method. The first is the defaults. Later ones depend on the
    draw, the trial and the name, so all methods meet the same learning rates. Null is 3 with a
    `search` range, or on patches where `train.frozen` is true, and otherwise 1. All methods of a
    sweep get the same number, even `Robust`, which fine-tunes."""
    trials: Count = 3
    """Repeats, each with another split, seed and draws."""
    leave_one_domain_out: bool = False
    """Add the runs that the selection rule of this name needs: one for each pair of held-out
    domains. Runs made without it are trained again. It cannot go with `domains.validate` or
    `domains.test`."""


with warnings.catch_warnings():
    # pydantic has a deprecated method named `validate`.
    warnings.filterwarnings("ignore", 'Field name "validate"')

    class DomainSettings(SettingsGroup):
        train: Names = Field(default=[])
        """The domains that train. If it is empty, all train that have no other role. Otherwise a
        domain in no list is unused."""
        validate: Names = Field(default=[])  # type: ignore[assignment]
        """The domains whose samples choose the checkpoint and the draw. If it is empty, the parts
        set aside of the training domains choose."""
        test: Names = Field(default=[])
        """The domains that are only scored, so that one training serves them all. `fit` leaves them
        unused. If it is empty, the training domains are held out in turn or in folds."""
        folds: Annotated[Count, Field(ge=2)] | None = Field(default=None, exclude_if=unset)
        """The number of folds into which whole sites are dealt, or the patients of a single site.
        Null holds a few large sites out in turn, takes the folds that the table gave, and
        otherwise deals five."""

        @property
        def by_role(self) -> dict[str, list[str]]:
            return {"train": self.train, "validate": self.validate, "test": self.test}


class SplitSettings(SettingsGroup):
    by: Literal["group", "patch"] = "group"
    """What stays on one side of a validation split. A group is a patient or a slide. Slides with
    one label each are always split by group."""
    validation: Annotated[float, Field(gt=0, lt=1)] = 0.2
    """The share of each domain that is set aside."""


class TrainSettings(SettingsGroup):
    backbone: str = "resnet50.tv_in1k"
    """The pretrained network: a timm or Hugging Face name, a folder, or a weights file."""
    input_size: Count | None = None
    """The side in pixels that patches are resized to. For a backbone that you name, null is the
    stored size for a convolutional network, and its own for a ViT. A ViT needs a multiple of its
    patch size, and does a quarter of the work at 112 that it does at 224."""
    standardize: Standardize = "backbone"
    """Whose channel means and deviations standardize a patch: the backbone's, or its own."""
    frozen: bool = False
    """Embed each patch once, and train on the stored features. False fine-tunes the backbone."""
    views: Count = 3
    """With a frozen backbone, how many augmented views of each patch or slide are embedded. A
    training sample is the original or one of its views."""
    pooling: str = "attention"
    """How a slide's bag of features becomes one vector: `attention`, `mean` or a plug-in's."""
    bag_size: Count = 512
    """The most rows that training samples of a bag. Scoring takes whole bags."""
    steps: Count = 5000
    """Updates in a run. Null is 250 on a frozen backbone's patches, 100 on slides, 5000 in
    fine-tuning, and 320 for `tiny`."""
    eval_every: Count | None = None
    """Steps between checkpoints. Null is the paper's for its datasets, and otherwise a quarter of
    the run, at most 200. A frozen run then has 25 checkpoints, and a run on bags 10."""
    balance_classes: bool = False
    """Draw the classes of each domain equally often."""
    borders: Borders = "black"
    """What fills the corners of a rotated patch."""
    zero_head: bool = False
    """Start the head at zero. `hparams.head_lr` gives it a learning rate of its own."""
    ssl_weights: str | None = None
    """A file or an address for the method SSL. Null downloads Lunit's own release, since a hub
    mirror's BatchNorm statistics are reported to differ."""
    processes: Count = 1
    """Processes, one a GPU, that train each run together. `batch_size` stays the size of the whole
    batch."""
    runs_per_gpu: Count = 1
    """Runs that share one GPU. Raise it for small runs while `nvidia-smi` shows room. It changes no
    score, but reported times compare only at the same value. A run on several processes never
    shares."""
    loader_workers: Whole | None = None
    """Loading processes for each training process. Null is 0 on a CPU, and up to 12 on a GPU."""
    cache_gb: Gigabytes | None = None
    """Memory for decoded patches or bags, which a worker reuses across its runs. 0 keeps none. Null
    is up to 30% of a GPU, or 0.5 for each loading process, or 0.5 for bags."""
    keep_weights: bool = False
    """Keep the weights of each measure's best checkpoint: up to four files a run. A run that
    finished without them is trained again."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """What the backbone computes in; all else stays in float32. Auto is bfloat16 from the A100 on
    and on a CPU that has instructions for it, float16 on the V100 and T4, and otherwise float32. It
    is checked against float32 on the first images, and falls back if they disagree. Any other value
    has its own runs and features."""
    augment_on: Literal["auto", "host", "device"] = "auto"
    """Where patches are augmented. Auto is the device if it is a GPU."""
    compile: bool | Literal["auto"] = "auto"
    """Pass the backbone through `torch.compile`, once for a worker's runs. It needs a C++ compiler.
    Auto does so where a GPU has 20,000 steps of fine-tuning to do, and goes on without if it
    fails."""
    capture: bool | Literal["auto"] = "auto"
    """Replay each step as a CUDA graph: the whole step where the rule allows it, and otherwise the
    backbone's passes. The first replays are checked against ordinary steps, and the run falls back
    if they differ. It does nothing for bags. Auto captures where one GPU fine-tunes for 100 steps
    or more, and goes on without if that takes too much memory."""
    checkpoint_activations: bool = False
    """Compute each block of the backbone again in the backward pass. That saves memory, costs a
    second forward pass, and gives the same weights."""


class ReportSettings(SettingsGroup):
    selection: Selection = "training-domain"
    """Which scores choose the draw and the checkpoint. `training-domain` takes the validation
    scores. `leave-one-domain-out` takes each other domain's score when it too is held out. `oracle`
    takes the held-out domain's own 20% at the last checkpoint, so it is no valid estimate."""
    metric: Metric | None = None
    """The measure that methods are judged by. Null is `balanced_accuracy` for classes of patches,
    `auroc` for classes of slides, `kappa` for grades, `spearman` for a number and `c_index` for
    survival. Classes also have `f1` and `accuracy`, and a number has `mae`."""
    summary: Literal["overall", "average"] | None = None
    """The mean over sites that methods are judged by. `overall` weighs each site by its precision,
    and `average` weighs all alike. Null is `overall`, or `average` where `part` is the paper's."""
    select_by: Metric = "f1"
    """The measure that picks the draw and the checkpoint. `own` is each column's own measure, and
    null is `report.metric`."""
    part: Literal["all", "in"] = "all"
    """Score the whole held-out domain, or the 80% that the paper scores."""
    by: Literal["sample", "group"] = "sample"
    """Score each sample, or each patient or other group by the mean of its samples' probabilities.
    Selection and the domain gap stay by sample."""
    ensemble: Literal["draws", "trials", "methods"] | None = None
    """Average the predictions of each trial's draws, or of the runs that the trials selected.
    Reports get a row for that ensemble, and `fit` saves it. `methods` gives the row `Blend`, of all
    trials of the methods that hold up at held-out sites, which `histodg fit Blend` saves."""

    @property
    def main_metric(self) -> Metric:
        """What methods are ranked and judged by."""
        return self.metric or "f1"

    @property
    def judged_summary(self) -> str:
        return self.summary or ("average" if self.part == "in" else "overall")

    @property
    def selection_metric(self) -> Metric:
        """What picks the draw and the checkpoint whose `main_metric` is reported."""
        return self.main_metric if self.select_by == "own" else self.select_by

    def identity(self) -> dict[str, str]:
        """What experiments' names are made of. A setting that is left out does not rename them."""
        return self.model_dump(exclude_none=True, exclude={"by"} if self.by == "sample" else None)


class ShardSettings(SettingsGroup):
    patches: Count = 1000
    """The most patches in a shard. A value that cuts a domain into another number of shards changes
    the order of samples, so every run is trained again."""
    jpeg_quality: Annotated[Count, Field(le=100)] | None = None
    """Store what must be encoded as JPEG. Null is lossless PNG. An RGB JPEG or PNG of the right
    size keeps its own bytes in either case."""
    reference: str | None = None
    """The image that stains are normalized to. Null is TIAToolbox's `stain_norm_target()`."""
    variants: Names = Field(default=["macenko"])
    """The normalized variants that DVC builds, versions and pushes. Any other that a method needs
    is derived once, under `.histodg/`."""


class StreamSettings(SettingsGroup):
    cache_gb: Gigabytes = 20
    """The size of the cache for shards that are streamed from the remote. Any size works, but give
    each worker room for the validation patches and four shards of each training domain, or for all
    of a dataset of bags."""
    folder: str | None = None
    """The place of that cache. Null is `.histodg/stream`. On a cluster, name each node's own disk,
    as in `$TMPDIR/histodg`."""


class SimulatorSettings(SettingsGroup):
    seed: Whole = 0
    """The simulator draws the synthetic dataset `demo`. Another seed gives other patches."""
    sites: Annotated[Count, Field(ge=2, le=26)] = 4
    """The number of domains, each with its own stain and scanner."""
    slides: Count = 10
    """The number of slides at each site."""
    patches: Count = 60
    """The number of patches on each slide."""
    size: Annotated[Count, Field(ge=16, le=512)] = 32
    """A patch's side in pixels."""
    covariate: Dial = 1
    """From 0 to 1: how much stains and scanners differ."""
    prior: Dial = 0
    """How much the share of tumor differs."""
    posterior: Dial = 0
    """How much the threshold for tumor differs, so that one picture gets different labels."""
    class_conditional: Dial = 0
    """How much the shape of tumor nuclei differs."""


class Resolution(SettingsGroup):
    """What resolving the nulls took and gave, so that it can be done again after a change."""

    kinds: dict[str, str] = Field(default={})
    """Each dataset's kind of sample and, after a space, of target, unless they are the usual
    patches and classes."""
    unset: dict[str, Any] = Field(default={})
    """This holds the value of each setting that the user left null, by dotted name."""


class Settings(SettingsGroup):
    dataset: str = DEMO
    """A name from `histodg add`, or that name with `_small`. The first `add` sets it."""
    algorithms: Annotated[Names, Field(min_length=1)] = Field(default=["ERM"])
    """The methods, each a row of the table."""
    domains: DomainSettings = DomainSettings()
    sweep: SweepSettings = SweepSettings()
    split: SplitSettings = SplitSettings()
    train: TrainSettings = TrainSettings()
    hparams: dict[str, Value | None] = Field(default={})
    """`hparams.NAME` fixes a hyper-parameter, in every method that has it."""
    search: Annotated[dict[str, Search], BeforeValidator(_without_nulls)] = Field(default={})
    """`search.NAME` gives another range, such as `{pow10: [-2, 1]}`; or `pow2`, `uniform` or
    `choice`. If the default lies outside that range, the first draw takes its middle."""
    report: ReportSettings = ReportSettings()
    models: dict[Annotated[str, Field(pattern=r"^[A-Za-z][\w-]*$")], str] = Field(default={})
    """`models.NAME` names a method, or `Blend`, that `dvc repro` fits and keeps as the output
    `NAME.safetensors`."""
    shards: ShardSettings = ShardSettings()
    stream: StreamSettings = StreamSettings()
    simulator: SimulatorSettings = SimulatorSettings()
    defaults: dict[str, dict[str, Any]] = Field(default={})
    """What nulls stand for in this workspace, whatever the dataset, as in `{train: {steps: 320}}`.
    `Robust` and presets come before them. `histodg upgrade` keeps an older workspace's here."""
    preset_wins: bool = False
    """Let `--preset` replace the values in params.yaml, and not only fill its nulls.
    `histodg upgrade` sets it in an older workspace, whose sweeps so keep their runs."""
    resolution: Resolution = Resolution()

    @property
    def fixed_hparams(self) -> dict[str, Value]:
        return {name: value for name, value in self.hparams.items() if value is not None}

    @property
    def kind(self) -> str:
        """The dataset's kind of sample: `patches`, `bags` or `slides`."""
        return self._kinds.partition(" ")[0]

    @property
    def target_kind(self) -> str:
        return self._kinds.partition(" ")[2] or "classes"

    @property
    def _kinds(self) -> str:
        return self.resolution.kinds.get(self.dataset.removesuffix(SMALL_SUFFIX), "patches")

    def value_of(self, name: str) -> Any:
        """Return a setting by its dotted name."""
        return attrgetter(name)(self)

    def is_unset(self, name: str) -> bool:
        """Tell whether histodg chose this setting's value, and not the user."""
        return name in self.resolution.unset and self.resolution.unset[name] == self.value_of(name)

    def changed(self, changes: Mapping[str, object]) -> "Settings":
        """Return these settings with changes by dotted name. The nulls are resolved again."""
        fields = self.model_dump(mode="json", exclude_unset=True)
        apply_changes(fields, {n: None for n in dotted(fields) if self.is_unset(n)})
        apply_changes(fields, changes)
        return parse_settings(fields, "The settings", self.resolution.kinds)


def load_settings(path: Path, overrides: Sequence[str] = ()) -> Settings:
    """Read params.yaml, and give each null the value that suits its dataset.

    `overrides` are like those of `dvc exp run -S`: `train.steps=500`.
    """
    fields = read_yaml(path)
    if isinstance(fields, dict):
        apply_changes(fields, parse_changes(overrides))
    return parse_settings(fields, path.name, _kinds_of_datasets(path.parent))


def _kinds_of_datasets(root: Path) -> dict[str, str]:
    """Read them from the files that git tracks, so that every clone resolves nulls alike."""
    kinds = {}
    for source in sorted(root.glob("data/sources/*.json")):
        # A damaged file is refused where its own dataset is used, and must not stop the others.
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            info = json.loads(source.read_bytes())["info"]
            kinds[source.stem] = f"{info.get('kind', 'patches')} {info.get('target_kind', '')}"
    return {name: kind.strip() for name, kind in kinds.items() if kind != "patches "}


def parse_settings(
    fields: object, origin: str = "params.yaml", kinds: Mapping[str, str] | None = None
) -> Settings:
    """Validate the fields of a params.yaml, and resolve its nulls.

    `kinds` are those of `Resolution`.
    """
    if not isinstance(fields, dict):
        raise UserError(f"{origin} must hold settings as `name: value` lines.")
    resolution: dict[str, object] = {"kinds": kinds or {}}
    fields = deepcopy(fields) | {"resolution": resolution}
    written = dotted(fields)
    nulls = [name for name in NULLABLE if name in written and written[name] is None]
    for name in nulls:
        section, _, key = name.rpartition(".")
        place = fields.get(section, fields)
        if isinstance(place, dict):
            place.pop(key, None)
    values = _values_for(nulls, _validated(fields, origin), origin)
    apply_changes(fields, {name: values[name] for name in nulls})
    resolution["unset"] = {n: values[n] for n in NULLABLE if written.get(n) is None}
    return _validated(fields, origin)


def _values_for(nulls: Sequence[str], rest: Settings, origin: str) -> dict[str, object]:
    """Return the value of every setting that may be null, given the `rest` of the settings."""
    given = {name: rest.value_of(name) for name in NULLABLE if name not in nulls}
    for name, value in dotted(rest.defaults).items():
        if name not in NULLABLE:
            raise UserError(f"{origin}: {unknown('setting in defaults,', name, NULLABLE)}")
        # An upgraded workspace keeps its measure here, and that is one of classes.
        if name not in MEASURE_SETTINGS or rest.target_kind == "classes":
            given.setdefault(name, value)
    if rest.target_kind != "classes":
        from histodg.targets.base import TARGETS  # slow: it brings numpy

        given.setdefault("report.metric", TARGETS[rest.target_kind].default_measures[0])
    kind = DEMO if rest.dataset.removesuffix(SMALL_SUFFIX) == DEMO else rest.kind
    return suited_values(kind, given, searches=bool(rest.search))


def describe_defaults(settings: Settings, without: Sequence[str] = ()) -> str:
    """Return a line that tells what the nulls came to, or "" if the user has set everything."""
    if settings.kind == "bags":
        without = [*without, "train.backbone", "train.frozen"]
    chosen = [
        f"{name}={yaml_value(settings.value_of(name))}"
        for name in SUITED
        if name not in without and settings.is_unset(name) and settings.value_of(name) is not None
    ]
    return f"Defaults for {settings.dataset}: {', '.join(chosen)}." if chosen else ""


def _validated(fields: Mapping[str, object], origin: str) -> Settings:
    # A section whose lines are all commented out reads as null.
    sections: dict[str, object] = {
        name: {} if value is None and name not in ("dataset", "preset_wins") else value
        for name, value in fields.items()
    }
    try:
        return Settings.model_validate(sections)
    except ValidationError as error:
        problems = dict.fromkeys(_explain(problem) for problem in error.errors())
        raise UserError(f"{origin}: " + "\n".join(problems)) from None


def _explain(problem: ErrorDetails) -> str:
    path = [str(part) for part in problem["loc"]]
    if path[0] == "hparams" and len(path) > 1:
        return f"hparams.{path[1]} must be one value. To search a range, use search.{path[1]}."
    if path[:2] in (["train", "compile"], ["train", "capture"]):
        return f"train.{path[1]} cannot be {problem['input']!r}. Give true, false or auto."
    name = ".".join(path)
    section = Search if path[0] == "search" and len(path) > 1 else Settings
    if len(path) == 2 and section is Settings:
        section = Settings.model_fields[path[0]].annotation  # type: ignore[assignment]
    if problem["type"] == "extra_forbidden":
        siblings = [".".join([*path[:-1], field]) for field in section.model_fields]
        return str(unknown("setting", name, siblings))
    if problem["type"] == "literal_error":
        options = re.findall(r"'([^']+)'", problem["ctx"]["expected"])
        return str(unknown(f"value of {name},", str(problem["input"]), options))
    return f"{name} cannot be {problem['input']!r}: {problem['msg']}."
