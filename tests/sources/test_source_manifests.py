import csv
import unicodedata
import zipfile

import openpyxl
import pytest
from source_helpers import HEADER, add, make_patches, refusal, shard_hashes, write_table

from histodg.config import load_settings
from histodg.errors import UserError
from histodg.sources import limits
from histodg.sources.manifest import read_manifest
from histodg.sources.names import class_name, class_names, positive_class, unify_spelling
from histodg.sources.table import decode_text


def parsed(path):
    entries = read_manifest(path).entries
    unify_spelling(entries)
    return sorted([e.path, e.domain, e.label, e.group] for e in entries)


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_delimiters_and_encodings(tmp_path, delimiter, encoding):
    rows = make_patches(tmp_path)
    path = write_table(tmp_path / "m.csv", rows, encoding=encoding, delimiter=delimiter)
    assert parsed(path) == sorted(rows)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_unusual_letters_do_not_change_the_encoding(encoding):
    for name in ("≥2", "Œ€", "ОпухольŁódź", "\u200bÅÄÖ", "→암"):
        text = f"path,domain,label\na.png,{name},x\n"
        assert decode_text(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "header",
    [
        ["PATH", " Domain ", "Label", "GROUP"],
        ["File name", "Hospital", "Class", "Patient ID"],
        ["image_path", "centre", "target", "slide_id"],
    ],
)
def test_headers(tmp_path, header):
    rows = make_patches(tmp_path)
    assert parsed(write_table(tmp_path / "m.csv", rows, header)) == sorted(rows)


def test_the_patient_is_preferred_to_the_slide(tmp_path):
    header = ["path", "domain", "label", "slide", "patient"]
    path = write_table(tmp_path / "m.csv", [["a.png", "x", "tumor", "s1", "p1"]], header)
    assert parsed(path) == [["a.png", "x", "tumor", "p1"]]


def test_workbook_with_a_title_other_sheets_and_formatted_numbers(tmp_path):
    rows = make_patches(tmp_path)
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet()
    for row in [["Our cohort"], [], HEADER]:
        sheet.append(row)
    for *cells, group in rows:
        sheet.append([*cells, int(group)])
        sheet.cell(sheet.max_row, 4).number_format = "000"
    book.save(tmp_path / "m.xlsx")
    assert parsed(tmp_path / "m.xlsx") == sorted(rows)


@pytest.mark.slow
def test_an_untidy_manifest_gives_the_same_shards(workspace, tmp_path):
    rows = make_patches(tmp_path)
    tidy = add("tidy", write_table(tmp_path / "tidy.csv", rows))
    spellings = {"tumor": ["Tumour ", "TUMOR"], "non_tumor": ["Non-Tumour", "non  tumor"]}
    untidy = [
        [
            unicodedata.normalize("NFD", ".\\" + path.replace("/", "\\")),
            f"{domain}\xa0",
            spellings[label][number % 2],
            f'="{group}"',
        ]
        for number, (path, domain, label, group) in enumerate(reversed(rows))
    ]
    lines = [[], ["File", "Site", "Class", "Case"], *untidy, ["", "", "", ""], untidy[0], ["```"]]
    path = write_table(
        tmp_path / "u.csv", lines, ["Cohort, 2024"], "utf-16", delimiter=";", quoting=csv.QUOTE_ALL
    )
    assert add("untidy", path).digest == tidy.digest
    assert tidy.info.domains == ["NA", "Zürich"]
    assert shard_hashes("untidy") == shard_hashes("tidy")


def test_all_bad_rows_are_named_at_once(tmp_path):
    path = tmp_path / "m.csv"
    path.write_text(
        "Title\npath,domain,label,mpp\na.png,x,,1\nb,c.png,x,tumor,1\n\nd.png,x,tumor,40x\n"
        "e.png,x,NA,1\n"
    )
    with pytest.raises(UserError) as caught:
        read_manifest(path)
    for part in (str(path), "row 3: no label", "row 4: 5 cells", "row 6: mpp '40x'", "row 7"):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("path,domain\na,b\n", "row 1: no column for label"),
        ("a.png,x,tumor\n", "no header"),
        ("path,domain,label\n", "no rows"),
        ("path,site,hospital,label\na,b,c,d\ne,b,f,d\n", "could be in site or in hospital"),
        ('path,domain,label\n"a.png,x,tumor\nb.png,x,tumor\n', "row 2: a cell holds a line break"),
        ("", "empty file"),
    ],
)
def test_unusable_manifests(tmp_path, text, cause):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(UserError, match=cause):
        read_manifest(tmp_path / "m.csv")


def test_a_workbook_that_expands_too_far_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "m.xlsx", "w", zipfile.ZIP_DEFLATED) as book:
        book.writestr("xl/sharedStrings.xml", bytes(limits.ARCHIVE_ALLOWANCE + 1))
    with pytest.raises(UserError, match="past the limit"):
        read_manifest(tmp_path / "m.xlsx")


@pytest.mark.parametrize("cell", ["0.25", "0,25", " .25 µm", "2.5E-1", "０.２５"])
def test_mpp_spellings(tmp_path, cell):
    path = write_table(tmp_path / "m.csv", [["a", "b", "c", cell]], [*HEADER[:3], "µm/px"])
    assert read_manifest(path).entries[0].mpp == 0.25


def test_signs_keep_labels_apart():
    labels = ["HER2+", "HER2-", "-1", "1", "1 2", "12", "I-II", "III", "Stage I–II", "stage III"]
    labels += ["A-B", "AB"]
    assert len(set(class_names(labels).values())) == len(labels)
    assert len(set(class_names(["grade II", "GradeII", "grade-ii"]).values())) == 1
    assert class_name("1.0") == "1"


@pytest.mark.parametrize(
    ("classes", "named", "expected"),
    [
        (["tumor", "unremarkable"], None, "tumor"),
        (["mitosis", "other"], None, "mitosis"),
        (["0", "1"], None, "1"),
        (["non_tumor", "tumor"], "Non-Tumour", "non_tumor"),
        (["fat", "stroma", "tumor"], None, None),
    ],
)
def test_positive_class(classes, named, expected):
    assert positive_class(classes, named) == expected


def test_the_positive_class_is_never_guessed(workspace, tmp_path):
    make_patches(tmp_path / "raw", labels=("msi", "mss"))
    assert "--positive" in refusal("mine", tmp_path / "raw")
    assert "Did you mean 'msi'" in refusal("mine", tmp_path / "raw", "--positive", "msii")
    assert add("mine", tmp_path / "raw", "--positive", "MSI").info.positive == "msi"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train:\n\tsteps: 5\n", "line 2 has a tab"),
        ("dataset: demo\nalgorithms:\xa0[ERM]\nsweep: {}\n", "line 2 has a no-break space"),
        ("```yaml\ndataset: demo\n```\n", "line 1 is a Markdown fence"),
    ],
)
def test_pasted_params_are_explained(tmp_path, text, cause):
    (tmp_path / "params.yaml").write_text(text, "utf-8")
    with pytest.raises(UserError, match=cause):
        load_settings(tmp_path / "params.yaml")
