"""The checked options with which a source is read, and what the reading found."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from histodg._util.options import declared_options, flag
from histodg.errors import DamagedFile, UserError, unknown
from histodg.sources.archives import unpack_folder
from histodg.sources.columns import TARGET_ROLES, target_kind_of
from histodg.sources.entry import Entry
from histodg.sources.fingerprint import Allowed, Source
from histodg.sources.names import match_key, positive_class
from histodg.sources.options import FOR_SLIDES, AddOptions, Assignments
from histodg.workspace import Workspace


@dataclass(frozen=True)
class Scoring:
    """Says that samples are read for a model to score, and not to make a dataset."""

    domain: str
    """The domain of the samples for which the source names none."""
    classes: tuple[str, ...]
    command: tuple[str, ...]
    """The words before the source, for the commands that messages suggest."""
    labelled: bool = True
    """Whether every sample needs a label. Otherwise no label is read."""
    takes: Literal["patches", "slides", "features"] = "patches"
    """What the model was fitted on. That decides where a folder holds several kinds of file."""
    roles: tuple[str, ...] = ("label",)
    """The roles of the columns that hold the model's target."""


@dataclass(frozen=True, kw_only=True)
class ReadRequest:
    """How to read a source. It needs no workspace."""

    name: str
    unpack_into: Path
    """The folder in which archives are unpacked."""
    size: int | None = None
    positive: str | None = None
    order: tuple[str, ...] = ()
    """The grades from the lowest, as they were typed."""
    mpp: float | None = None
    group_pattern: str | None = None
    allowed: Allowed = field(default_factory=Allowed)
    columns: dict[str, str] = field(default_factory=dict)
    """This gives the column or template of each role that the user named."""
    files: tuple[Path, ...] = ()
    join: Path | None = None
    sheet: str | None = None
    join_sheet: str | None = None
    join_on: tuple[str, ...] = ()
    skip_unmatched: bool = False
    map: tuple[str, ...] = ()
    """Each as NAME=CLASS."""
    bits: dict[str, int] = field(default_factory=dict)
    """The bits in use in 16-bit images, by domain or folder. The key "" stands for all others."""
    synthetic: bool = False
    for_slides: dict[str, Any] = field(default_factory=dict)
    """The options that were given, of those that only slides take."""
    scoring: Scoring | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    """The rows and files that are left out on purpose, and why. The readers fill it."""

    @property
    def needs_labels(self) -> bool:
        return self.scoring is None or self.scoring.labelled

    @property
    def unreadable_list(self) -> Path | None:
        """The file that lists the unreadable samples, when they are too many for a message."""
        return None

    @property
    def target_kind(self) -> str:
        return "grades" if self.order else target_kind_of(self.columns)

    @property
    def has_classes(self) -> bool:
        return target_kind_of(self.columns) == "classes"

    def positive_among(self, classes: Sequence[str]) -> str | None:
        if self.scoring or self.target_kind != "classes":
            return None
        return positive_class(classes, self.positive)

    def was_in_turn(self, domains: list[str]) -> bool:
        """Tells whether the dataset is registered, and these domains are held out in turn there."""
        return False

    @staticmethod
    def to_score(
        scoring: Scoring, unpack_into: Path, options: Mapping[str, object]
    ) -> "ReadRequest":
        fields = _fields(options)
        if scoring.labelled:
            fields["columns"] = _columns_of_target(scoring.roles, fields["columns"])
        fields["allowed"] = fields["allowed"].model_copy(update={"any_design": True})
        return ReadRequest(name=scoring.domain, unpack_into=unpack_into, scoring=scoring, **fields)


@dataclass(frozen=True, kw_only=True)
class AddRequest(ReadRequest):
    """How to read a source that becomes a dataset of this workspace."""

    workspace: Workspace

    @property
    def unreadable_list(self) -> Path:
        return self.workspace.local / "sources" / self.name / "unreadable.txt"

    def was_in_turn(self, domains: list[str]) -> bool:
        """A dataset that is added again keeps its design, and so its runs."""
        try:
            info = Source.read(self.workspace.source(self.name)).info
        except (FileNotFoundError, DamagedFile):
            return False
        return (info.design, info.domains, info.target_kind) == (
            "in turn",
            domains,
            self.target_kind,
        )

    @classmethod
    def of(cls, workspace: Workspace, name: str, options: AddOptions) -> "AddRequest":
        unpack_into = unpack_folder(workspace)
        request = cls(workspace=workspace, name=name, unpack_into=unpack_into, **_fields(options))
        if request.order and not request.has_classes:
            raise UserError(
                "--order is for labels, and a value or a time has its own. Leave it out."
            )
        if request.positive is not None and request.target_kind != "classes":
            raise UserError(
                f"--positive is for two classes, not for {request.target_kind}. Leave it out."
            )
        return request


@dataclass(frozen=True)
class Found:
    source: Source
    root: Path
    entries: list[Entry]


def _fields(options: Mapping[str, object]) -> dict[str, Any]:
    """Turn the options of `add` into the fields of a request."""
    given = _checked(options)
    files = given.get("files", [])
    return {
        "size": given.get("size"),
        "positive": str(given["positive"]) if "positive" in given else None,
        "order": _grades(given.get("order", ())),
        "mpp": given.get("mpp"),
        "group_pattern": given.get("group_pattern"),
        "allowed": Allowed(
            skip_unreadable=given.get("skip_unreadable", False),
            skip_conflicts=given.get("skip_conflicts", False),
            missing_class=given.get("allow_missing_class", False),
            shared_groups=given.get("allow_shared_groups", False),
        ),
        "columns": _columns(_assignments(given.get("column", ()))),
        "files": tuple(map(Path, [files] if isinstance(files, str | Path) else files)),
        "join": Path(given["join"]).expanduser() if "join" in given else None,
        "sheet": given.get("sheet"),
        "join_sheet": given.get("join_sheet"),
        "join_on": _assignments(given.get("join_on", ())),
        "skip_unmatched": given.get("skip_unmatched", False),
        "map": _assignments(given.get("map", ())),
        "bits": parse_bits(given.get("bits")),
        "synthetic": given.get("synthetic", False),
        "for_slides": {option: given[option] for option in FOR_SLIDES if option in given},
    }


def _grades(given: Sequence[object] | str) -> tuple[str, ...]:
    texts = [given] if isinstance(given, str) else map(str, given)
    grades = tuple(filter(None, (name.strip() for text in texts for name in text.split(","))))
    if given and not 1 < len(set(map(match_key, grades))) == len(grades):
        raise UserError("--order takes two or more grades, each once, as in --order G1,G2,G3.")
    return grades


def _columns_of_target(roles: tuple[str, ...], named: dict[str, str]) -> dict[str, str]:
    """Makes sure that cases are read with the model's kind of target."""
    if others := [role for role in named if role in TARGET_ROLES and role not in roles]:
        raise UserError(
            f"--column names the {others[0]}, but the model's target is in {' and '.join(roles)}."
        )
    return {role: role for role in roles if role != "label"} | named


def parse_bits(given: int | Assignments | None) -> dict[str, int]:
    """Read `--bits`, which is a number for all images or NAME=N for a domain or folder."""
    if (given := _plain(given)) is None:
        return {}
    bits: dict[str, int] = {}
    for assignment in _assignments(str(given) if isinstance(given, int | float) else given):
        name, _, number = (part.strip() for part in assignment.rpartition("="))
        if not number.isdecimal() or not 8 <= int(number) <= 16:
            raise UserError(
                f"--bits cannot be {assignment}. It must be between 8 and 16, as in --bits 12 or "
                "--bits site_a=12."
            )
        if bits.setdefault(name, int(number)) != int(number):
            raise UserError(
                f"--bits gives {name or 'all images'} two depths. Give each domain or folder one, "
                "as in --bits site_a=12 --bits site_b=14."
            )
    return bits


def _checked(options: Mapping[str, object]) -> dict[str, Any]:
    """Returns the options that were given, and refuses any of a wrong name, type or size."""
    declared, given = declared_options(AddOptions), {}
    for option, value in options.items():
        if option not in declared:
            raise unknown("option", option, declared)
        if value is None or (option == "icc" and value is False):
            continue
        try:
            given[option] = TypeAdapter(declared[option].type).validate_python(_plain(value))
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            raise UserError(f"{flag(option)} cannot be {value!r}. {reason}.") from None
        least, most = declared[option].flag.least, declared[option].flag.most
        if least is not None and not least <= given[option] <= (most or math.inf):
            span = f"between {least} and {most}" if most else f"{least} or more"
            raise UserError(f"{flag(option)} cannot be {value!r}. It must be {span}.")
    return given


def _plain(value: Any) -> Any:
    """A label out of a DataFrame is a NumPy scalar, and True must not turn into 1."""
    if isinstance(value, Mapping):
        return {str(key): _plain(inner) for key, inner in value.items()}
    return value.item() if getattr(value, "shape", None) == () else value


def _assignments(given: Any) -> tuple[str, ...]:
    if isinstance(given, Mapping):
        return tuple(f"{name}={value}" for name, value in given.items())
    return (given,) if isinstance(given, str) else tuple(given)


def _columns(assignments: tuple[str, ...]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for assignment in assignments:
        role, _, value = (part.strip() for part in assignment.partition("="))
        if not role or not value:
            raise UserError(
                f"--column {assignment!r} is not ROLE=VALUE, as in --column label=diagnosis."
            )
        if columns.setdefault(role.lower(), value) != value:
            raise UserError(f"--column names the {role} twice. Keep one.")
    return columns
