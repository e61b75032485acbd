"""Which of a table's columns has which role: by its name, or as `--column` says."""

import re
import shlex
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from histodg._util.wording import listing
from histodg.errors import UserError, unknown
from histodg.sources.labels import is_missing
from histodg.sources.table import Rows, possible_headers
from histodg.targets.base import TARGETS

# The names of each column, without case and punctuation. The first line that matches is used,
# unless another column fits as well and holds something else.
_DOMAIN = (
    "domain",
    "domainname domainid environment env",
    "site siteid sitename center centre centerid centreid hospital institution lab laboratory",
    "cohort scanner organ source dataset",
    "medicalcenter medicalcentre dataprovider",
)
_PATIENT_LINES = (
    "patient patientid",
    "case caseid subject subjectid",
    "patientno patientnr patientnumber patientcode patientbarcode patientidentifier patientname",
    "bcrpatientbarcode casesubmitterid caseno casenumber participant participantid donor donorid",
)
PATIENT_NAMES = " ".join(_PATIENT_LINES).split()
"""Columns that surely name a patient. One called `group` may hold the arms of a study."""
SAMPLE_NAMES = (
    *("sample", "sampleid", "samplename", "samplebarcode", "bcrsamplebarcode"),
    *("specimen", "specimenid", "block", "blockid", "accession", "accessionnumber"),
)
_PATIENT = ("group", "groupid", *_PATIENT_LINES)
_SLIDE_AS_GROUP = "slide slideid slidename wsi wsiid"
SLIDE_NAMES = (
    *("features", "featurepath", "featurefile", "featurespath", "h5path", "ptpath"),
    *("slidepath", "slidefile", "wsipath", "wsifile", "imageid", *_SLIDE_AS_GROUP.split()),
)
"""Columns that can stand for the path, where each row is a slide with one label."""
_MPP = ("mpp", "umpx μmpx umperpx umperpixel micronsperpixel pixelsize spacing")
PATCH_COLUMNS = {
    "path": (
        "path",
        "filepath imagepath imgpath patchpath tilepath relativepath",
        "file filename imagefile imagename",
        "image img patch tile",
    ),
    "domain": _DOMAIN,
    "label": (
        "label",
        "class classname classlabel labels",
        "category target diagnosis",
        "biologicalclass cls",
    ),
    "group": (*_PATIENT, _SLIDE_AS_GROUP),
    "mpp": _MPP,
}
SLIDE_COLUMNS = {
    "slide": (
        "slide",
        "slidepath slidefile wsipath wsifile",
        "wsi path filepath imagepath",
        "file filename image",
    ),
    "annotation": (
        "annotation",
        "annotations annotationpath annotationfile xml xmlpath geojson geojsonpath",
        "mask maskpath maskfile labelmask",
    ),
    "domain": _DOMAIN,
    "group": _PATIENT,
    "mpp": _MPP,
}
FILE_COLUMNS = {
    "path": (
        *PATCH_COLUMNS["path"],
        "features featurepath featurefile featurespath h5path ptpath",
        "slidepath slidefile wsipath wsifile",
        "slide wsi",
        "slideid slidename wsiid imageid",
    ),
    "domain": _DOMAIN,
    "group": PATCH_COLUMNS["group"],
    "mpp": _MPP,
}
"""The roles in a table of files that need no labels."""
OPTIONAL = ("group", "mpp")
_KINDS = {target.columns: kind for kind, target in reversed(TARGETS.items())}
TARGET_ROLES = [role for roles in _KINDS for role in roles]
"""Of these only `label` is found by a column's name. The others, like `fold`, must be named."""
ONLY_SITE = "site"
"""The domain of all samples, under `--column domain=none`."""
_IN_SLIDE_TABLES = {"path": "slide", "mask": "annotation"}
_FIELD = re.compile(r"\{([^{}:]+)(?::([^{}]*))?\}")


def column_key(cell: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", cell).casefold())


def target_kind_of(roles: Collection[str]) -> str:
    """Return the kind of target that columns of these roles hold."""
    named = {role for role in roles if role in TARGET_ROLES} or {"label"}
    for columns, kind in _KINDS.items():
        if named == set(columns):
            return kind
    choices = "; ".join(" and ".join(columns) for columns in reversed(_KINDS))
    raise UserError(f"--column names {' and '.join(sorted(named))}. A target is one of: {choices}.")


def column_option(role: str, value: str) -> str:
    """Spell a `--column` so that a shell passes it on unchanged."""
    return f"--column {shlex.quote(f'{role}={value}')}"


def is_derived(column: str) -> bool:
    """Tell whether histodg added this column to a bundle's, as it does __split__."""
    return column.startswith("__") and column.endswith("__")


@dataclass(frozen=True)
class Template:
    """A role's value in a row: one column's, or text with several, as in {site}_{id:03d}.png.

    With A|B it is that of the first of those columns that has one.
    """

    fields: tuple[tuple[int, str], ...]
    """Each column's place and format."""
    around: tuple[str, ...] = ("", "")
    """The text around the columns. There is none between alternatives."""

    @property
    def is_column(self) -> bool:
        return self.around == ("", "") and not self.fields[0][1]

    @classmethod
    def parse(cls, value: str, cells: list[str]) -> "Template":
        """Read a column's name or a template. Raise KeyError for a column that is not there."""
        if value not in cells and "|" in value and "{" not in value:
            return cls(tuple((_place(name.strip(), cells), "") for name in value.split("|")), ())
        if value in cells or "{" not in value:
            return cls(((_place(value, cells), ""),))
        pieces = _FIELD.split(value)
        around, names, forms = pieces[::3], pieces[1::3], pieces[2::3]
        if not names or re.search("[{}]", "".join(around)):
            raise UserError(f"In {value}, put each column's name between {{ and }}.")
        places = [_place(name.strip(), cells) for name in names]
        fields = tuple((place, form or "") for place, form in zip(places, forms, strict=True))
        return cls(fields, tuple(around))

    def fill(self, cells: Sequence[str]) -> str:
        """Return a row's value. It is empty where a part is, so that none is made up."""
        if self.is_column:
            return cells[self.fields[0][0]]
        if not self.around:
            return next((cells[at] for at, _ in self.fields if not is_missing(cells[at])), "")
        text = self.around[0]
        for (place, form), after in zip(self.fields, self.around[1:], strict=True):
            if is_missing(cells[place], "part"):
                return ""
            text += _formatted(cells[place], form) + after
        return text


def _formatted(cell: str, form: str) -> str:
    try:
        if re.fullmatch(r"0?\d{0,2}d|0\d{1,2}", form):
            return format(int(re.sub(r"\.0+$", "", cell)), form)
        if re.fullmatch(r"(\.\d+)?", form):
            return format(cell, form)
    except ValueError:
        raise ValueError(f"{cell!r} is not a whole number, which the format {form} needs") from None
    raise UserError(f"--column: unknown format {form!r}. {{id:03d}} pads, and {{id:.12}} cuts.")


@dataclass(frozen=True)
class Header:
    """The row that names a table's columns, and the role of each."""

    row: int
    cells: list[str]
    of_slides: bool
    given: dict[str, Template]
    matches: dict[str, list[int]]
    """These are the places of the columns whose names fit each of the other roles."""
    absent: list[str]
    """Columns that `--column` names, and that are not here."""
    missing: list[str]
    """Roles that are needed, and have no column."""
    rivals: dict[str, list[int]] = field(default_factory=dict)
    """Columns whose names fit a role less well, though they could be the ones that are meant."""
    labelled: bool = True
    default_domain: str = ""
    """The rows of an unlabelled table get this domain if they name none."""

    @property
    def complete(self) -> bool:
        return not self.missing and not self.absent

    @property
    def found(self) -> int:
        return len(self.given) + len(self.matches)

    @property
    def groups_are_slides(self) -> bool:
        names = [column_key(self.cells[place]) for place in self.matches.get("group", ())]
        return any(name in _SLIDE_AS_GROUP.split() for name in names)

    def with_domain(self, name: str) -> "Header":
        """Give every row this domain, if no column holds one."""
        if "domain" not in self.missing:
            return self
        given = {**self.given, "domain": Template((), (name,))}
        return replace(self, given=given, missing=[r for r in self.missing if r != "domain"])

    def roles(self) -> dict[str, Template]:
        return {role: Template(((at[0], ""),)) for role, at in self.matches.items()} | self.given

    def unused(self) -> list[int]:
        """Return the places of the table's own columns that have no role."""
        used = {place for template in self.roles().values() for place, _ in template.fields}
        return [at for at, c in enumerate(self.cells) if c and at not in used and not is_derived(c)]

    def notes(self) -> list[str]:
        notes = [
            f"Read the column {self.cells[places[0]]!r} as {role}."
            for role, places in self.matches.items()
            if column_key(self.cells[places[0]]) != role
        ]
        unused = [self.cells[place] for place in self.unused()]
        # An unknown name for the group would otherwise lose the groups without a word.
        if unused and self.labelled:
            notes.append(f"Columns that have no role: {listing(unused, 30)}.")
        return notes


def find_header(rows: Rows, columns: Mapping[str, str], labelled: bool = True) -> Header | None:
    """Find the first row that has every required role or, failing that, the nearest to it."""
    best = None
    for number, cells in possible_headers(rows):
        if labelled:
            headers = [as_header(number, cells, columns, kind) for kind in table_kinds(columns)]
        else:
            headers = [unlabelled_header(number, cells, columns)]
        if complete := [header for header in headers if header.complete]:
            return complete[0]
        # Many a table of patches has a column "slide", so only annotations show one of slides.
        header = headers[0 if "annotation" in headers[-1].missing else -1]
        if number == 0 or header.found > (best.found if best else 0):
            best = header
    return best


def table_kinds(columns: Mapping[str, str]) -> list[bool]:
    """Tell from the named roles whether the table may be of patches (False) or slides (True)."""
    _require_known_roles(columns)
    kinds = []
    if set(columns) <= {*PATCH_COLUMNS, *TARGET_ROLES, "fold"}:
        kinds.append(False)
    if set(columns).isdisjoint(TARGET_ROLES):
        kinds.append(True)
    if not kinds:
        raise UserError(
            "--column names a label, which is for patches, and a slide or annotation, which is for "
            "slides. For the slide that a patch was cut from, use --column group=COLUMN."
        )
    return kinds


def _require_known_roles(columns: Mapping[str, str]) -> None:
    roles = list(dict.fromkeys([*PATCH_COLUMNS, *SLIDE_COLUMNS, *TARGET_ROLES, "mask", "fold"]))
    for role in columns:
        if role not in roles:
            raise UserError(f"--column: {unknown('role', role, roles)}")


def as_header(number: int, cells: list[str], columns: Mapping[str, str], of_slides: bool) -> Header:
    """Read a row as the header of a table of labels, or of one of annotated slides."""
    if not of_slides:
        has_labels = target_kind_of(columns) == "classes"
        known = {
            role: names for role, names in PATCH_COLUMNS.items() if has_labels or role != "label"
        }
        return _match_roles(number, cells, columns, known)
    named = {_IN_SLIDE_TABLES.get(role, role): value for role, value in columns.items()}
    return _match_roles(number, cells, named, SLIDE_COLUMNS)


def unlabelled_header(number: int, cells: list[str], columns: Mapping[str, str]) -> Header:
    """Read a row as the header of a table that only has to name files."""
    _require_known_roles(columns)
    named = {role: value for role, value in columns.items() if role in FILE_COLUMNS}
    if "slide" in columns:
        named.setdefault("path", columns["slide"])
    header = _match_roles(number, cells, named, FILE_COLUMNS)
    missing = [role for role in header.missing if role == "path"]
    return replace(header, missing=missing, labelled=False)


def _match_roles(
    number: int, cells: list[str], named: Mapping[str, str], known: Mapping[str, Sequence[str]]
) -> Header:
    given, absent = {}, []
    for role, value in named.items():
        if role in (*OPTIONAL, "domain") and value.lower() == "none" and value not in cells:
            if role == "domain":
                given[role] = Template((), (ONLY_SITE,))
            continue
        try:
            given[role] = Template.parse(value, cells)
        except KeyError as error:
            absent.append(error.args[0])
    keys = ["" if is_derived(cell) else column_key(cell) for cell in cells]
    taken = {template.fields[0][0] for template in given.values() if template.is_column}
    matches, rivals = {}, {}
    for role in (role for role in known if role not in named):
        # One name can lead both to a slide and to its annotation.
        free = [at for at in range(len(cells)) if at not in taken or role == "slide"]
        lines = ([at for at in free if keys[at] in line.split()] for line in known[role])
        if fits := [places for places in lines if places]:
            matches[role] = fits[0]
            later = [at for places in fits[1:] for at in places]
            rivals[role] = [at for at in later if _is_rival(role, keys[fits[0][0]], keys[at])]
            if role == "path":
                taken.update(fits[0])
    missing = [role for role in known if role not in (*matches, *named, *OPTIONAL)]
    return Header(number, cells, "slide" in known, given, matches, absent, missing, rivals)


def _is_rival(role: str, best: str, other: str) -> bool:
    """Tell whether a column could be meant for a role, though another's name fits it better."""
    if role == "group":
        return best in ("group", "groupid") and other in PATIENT_NAMES
    return role in ("domain", "label") and best != role


def _place(name: str, cells: list[str]) -> int:
    """Find the column of this name or, failing that, the only one that is spelled much like it."""
    if cells.count(name) == 1:
        return cells.index(name)
    key, keys = column_key(name), [column_key(cell) for cell in cells]
    if not key or keys.count(key) != 1:
        raise KeyError(name)
    return keys.index(key)
