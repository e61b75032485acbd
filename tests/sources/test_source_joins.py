"""`--join` and workbooks: which rows and sheets belong together, and when that is asked."""

import shlex

import pandas as pd
import pytest
from feature_writers import features, write_stamp
from source_helpers import add, refusal, write_table

from histodg.errors import UserError
from histodg.sources.manifest import Choices, read_manifest

PATIENTS = [f"P{n}" for n in range(4)]
LABELS = ["tumor", "normal"] * 2
SLIDES = {"PATIENT": PATIENTS, "FILENAME": [f"s{n}.h5" for n in range(4)]}
CLINICAL = {"PATIENT": PATIENTS, "site": list("aabb"), "label": LABELS}
EXPECTED = [(f"s{n}.h5", "aabb"[n], LABELS[n], PATIENTS[n]) for n in range(4)]


def saved(path, columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def workbook(path, **sheets):
    with pd.ExcelWriter(path) as book:
        for name, columns in sheets.items():
            pd.DataFrame(columns).to_excel(book, sheet_name=name, index=False)
    return path


@pytest.fixture
def slides(tmp_path):
    return saved(tmp_path / "slides.csv", SLIDES)


def read(table, **choices):
    entries = read_manifest(table, Choices(**choices)).entries
    return sorted((e.path, e.domain, e.label, e.group) for e in entries)


def refused(table, **choices):
    with pytest.raises(UserError) as caught:
        read(table, **choices)
    return str(caught.value)


@pytest.mark.parametrize(
    "top",
    [
        "sep=;\n",
        "Patient\nExported;2024-01-01;by AB\n;;\n",
        "#Patient Identifier;Site;Label\n#Its id;Where;What\n#STRING;STRING;STRING\n#1;1;1\n",
    ],
)
def test_both_tables_are_read_below_their_titles(slides, tmp_path, top):
    clinical = tmp_path / "clinical.txt"
    clinical.write_text(top + pd.DataFrame(CLINICAL).to_csv(sep=";", index=False), "utf-16")
    assert read(slides, join=clinical) == read(clinical, join=slides) == EXPECTED


def test_comments_that_name_every_role_are_not_the_header(tmp_path):
    rows = [["#STRING"] * 4, ["PATH", "SITE", "LABEL", "PATIENT_ID"], *EXPECTED]
    assert read(write_table(tmp_path / "m.csv", rows, ["#Path", "Site", "Label", "Id"])) == EXPECTED


def test_parquet_and_another_name_for_the_patient(slides, tmp_path):
    clinical = pd.DataFrame(CLINICAL).rename(columns={"PATIENT": "Patient ID"})
    clinical.to_parquet(tmp_path / "c.parquet")
    assert read(slides, join=tmp_path / "c.parquet") == EXPECTED


def test_sheets_that_could_both_be_meant_are_asked_about(slides, tmp_path):
    old = CLINICAL | {"label": LABELS[::-1], "age": [60] * 4}
    book = workbook(tmp_path / "c.xlsx", **{"Crohn's": CLINICAL, "old": old})
    choices = [line.partition("  (")[0] for line in refused(slides, join=book).splitlines()[1:]]
    assert [shlex.split(line)[1] for line in choices] == ["Crohn's", "old"]
    assert read(slides, join=book, join_sheet="crohn's") == EXPECTED
    assert "Did you mean 'old'" in refused(slides, join=book, join_sheet="olde")

    book = workbook(tmp_path / "m.xlsx", new=CLINICAL | SLIDES, old=old | SLIDES)
    assert "--sheet new" in refused(book)
    assert read(book, sheet="new") == EXPECTED
    assert "is no workbook" in refused(slides, sheet="new")


def test_sheets_that_cannot_serve_are_passed_over(slides, tmp_path):
    wide = {f"p{n}": [0.5] for n in range(9)}
    drugs = {"PATIENT": PATIENTS, "drug": list("wxyz")}
    book = workbook(tmp_path / "c.xlsx", tests=wide, drugs=drugs, patients=CLINICAL, slides=SLIDES)
    assert read(slides, join=book) == read(book, sheet="slides", join=book) == EXPECTED


def test_a_file_without_a_row_is_refused_or_left_out_on_purpose(slides, tmp_path):
    clinical = saved(tmp_path / "c.csv", CLINICAL | {"PATIENT": [*PATIENTS[:3], "P9"]})
    for first, second in ((slides, clinical), (clinical, slides)):
        message = refused(first, join=second)
        assert "row 5: PATIENT 'P3'" in message and "--skip-unmatched" in message
        left_out = {}
        assert read(first, join=second, skip_unmatched=True, left_out=left_out) == EXPECTED[:3]
        assert set(left_out) == {f"{slides}, row 5", f"{clinical}, row 5"}


def test_patients_without_a_file_are_only_recorded(tmp_path):
    slides = saved(tmp_path / "s.csv", {name: cells[:3] for name, cells in SLIDES.items()})
    clinical, left_out = saved(tmp_path / "c.csv", CLINICAL), {}
    assert read(slides, join=clinical, left_out=left_out) == EXPECTED[:3]
    assert list(left_out) == [f"{clinical}, row 5"]


def test_ids_that_lost_their_zeros_are_never_skipped(tmp_path):
    slides = saved(tmp_path / "s.csv", SLIDES | {"PATIENT": ["001", "002", "099", "100"]})
    clinical = saved(tmp_path / "c.csv", CLINICAL | {"PATIENT": [1, 2, 99, 100]})
    message = refused(slides, join=clinical, skip_unmatched=True)
    assert "in 3 rows, PATIENT differs only in its leading zeros, as '001'" in message
    on = shlex.split(message.rpartition(" with ")[2])[1::2]
    found = read(slides, join=clinical, join_on=on)
    assert [row[:3] for row in found] == [row[:3] for row in EXPECTED]


@pytest.mark.parametrize("column", ["Sample ID", "Biopsie"])
def test_a_slide_does_not_get_the_label_of_its_patients_other_sample(tmp_path, column):
    own = {column: ["A1", "B1", "C1", "D2"]}
    slides = saved(tmp_path / "s.csv", SLIDES | own)
    clinical = saved(tmp_path / "c.csv", CLINICAL | {column: ["A1", "B1", "C1", "D1"]})
    message = refused(slides, join=clinical)
    assert column in message and "'D2'" in message
    on = ["PATIENT", column]
    assert read(slides, join=clinical, join_on=on, skip_unmatched=True) == EXPECTED[:3]


def test_a_label_in_both_tables_that_differs_is_asked_about(tmp_path):
    slides = saved(tmp_path / "s.csv", SLIDES | {"label": LABELS[::-1]})
    options = {"join": saved(tmp_path / "c.csv", CLINICAL), "join_on": ["PATIENT"]}
    assert "--column label=label_" in refused(slides, **options)
    assert read(slides, columns={"label": "label_"}, **options) == EXPECTED


@pytest.mark.parametrize(
    ("patient", "choices"),
    [
        ("TCGA-AA-000{}", {}),
        ("P{}", {"group_pattern": "^([^-]+)-"}),
        ("P{}", {"join_on": ["{FILENAME:.2}=PATIENT"]}),
    ],
)
def test_a_patient_that_only_the_slides_name_holds(tmp_path, patient, choices):
    patients = [patient.format(n) for n in range(4)]
    slides = saved(tmp_path / "s.csv", {"FILENAME": [f"{p}-01Z.h5" for p in patients[::-1]]})
    clinical = saved(tmp_path / "c.csv", CLINICAL | {"PATIENT": patients})
    found = read(slides, join=clinical, **choices)
    assert found == [(f"{p}-01Z.h5", *EXPECTED[n][1:3], p) for n, p in enumerate(patients)]
    if choices:
        assert "--join-on" in refused(slides, join=clinical)


@pytest.mark.parametrize(
    ("column", "values", "fault"),
    [
        ("Unnamed: 0", range(4), "only numbers the rows"),
        ("id", range(1, 5), "only numbers the rows"),
        ("cohort", list("aabb"), "repeats its values in both"),
    ],
)
def test_tables_are_not_joined_by_what_names_no_patient(tmp_path, column, values, fault):
    slides = saved(tmp_path / "s.csv", {column: values, "path": SLIDES["FILENAME"]})
    labels = saved(tmp_path / "c.csv", {column: values, "site": "a", "label": LABELS})
    assert fault in refused(slides, join=labels)


def test_tables_are_joined_by_the_patient_before_a_column_named_group(tmp_path):
    slides = saved(tmp_path / "s.csv", {"group": "treated"} | SLIDES)
    clinical = saved(tmp_path / "c.csv", {"group": "treated"} | CLINICAL)
    assert read(slides, join=clinical, columns={"group": "PATIENT"}) == EXPECTED


def test_a_second_table_without_rows(slides, tmp_path):
    assert "no rows" in refused(slides, join=write_table(tmp_path / "c.csv", [], list(CLINICAL)))


def test_add_joins_stamps_tables_and_lists_what_it_left_out(workspace, tmp_path):
    for n in range(4):
        write_stamp(tmp_path / f"s{n}.h5", features(n))
    tidy = add("tidy", write_table(tmp_path / "m.csv", EXPECTED))
    rows = [*zip(*SLIDES.values(), strict=True), ("P9", "s9.h5")]
    slides = write_table(tmp_path / "s.csv", rows, list(SLIDES), delimiter=";")
    assert "--join TABLE" in refusal("d", slides)
    workbook(tmp_path / "c.xlsx", new=CLINICAL, old=CLINICAL | {"label": LABELS[::-1]})
    options = "--join", "c.xlsx", "--join-sheet", "new", "--join-on", "PATIENT", "--skip-unmatched"
    assert add("d", slides, *options).digest == tidy.digest
    listed = pd.read_csv(workspace.local / "sources" / "d" / "left-out.csv")
    assert len(listed) == 1 and listed.reason[0].endswith("has no row for PATIENT 'P9'")
    assert "P9" not in workspace.source("d").read_text()
