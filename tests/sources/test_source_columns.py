"""Tables as their authors made them: --column, --files, --map and DataFrames."""

import shlex
import shutil

import numpy as np
import pandas as pd
import pytest
from source_helpers import HEADER, add, make_patches, refusal, save, stained, write_table

from histodg.errors import UserError
from histodg.sources import named_files
from histodg.sources.add import add_dataset
from histodg.sources.fingerprint import Tiling
from histodg.sources.manifest import Choices, read_manifest
from histodg.sources.slides.regions import parse_mapping, resolve_names

COLUMNS = ["path={origin}_{uid:03d}.png", "label=majority", "domain=origin", "group={origin}_{wsi}"]
NAMED = [word for column in COLUMNS for word in ("--column", column)]


@pytest.fixture
def authors(workspace, tmp_path):
    """A table without paths, and the tidy manifest of the same patches."""
    rows, tidy = [], []
    for uid in range(8):
        origin, atypical, slide = "AB"[uid % 2], uid % 4 > 1, f"{uid // 4}.tiff"
        path = f"patches/{'atypical' if atypical else 'normal'}/{origin}_{uid:03d}.png"
        save(tmp_path / path, stained(uid))
        rows.append([uid, slide, origin, uid, atypical])
        tidy.append([path, origin, atypical, f"{origin}_{slide}"])
    write_table(tmp_path / "tidy.csv", tidy)
    return write_table(tmp_path / "t.csv", rows, ["", "wsi", "origin", "uid", "majority"])


def entries(path, *columns, **choices):
    named = dict(column.split("=", 1) for column in columns)
    return read_manifest(path, Choices(named, **choices)).entries


def test_templates_and_files_give_the_tidy_manifests_dataset(authors, tmp_path):
    source = add("mine", authors, *NAMED, "--files", tmp_path / "patches", "--positive", "True")
    assert source.digest == add("tidy", tmp_path / "tidy.csv").digest
    assert (source.info.positive, source.groups) == ("true", {"A": 2, "B": 2})


def test_the_slide_that_patches_were_cut_from_is_not_taken_for_their_path(authors):
    message = refusal("mine", authors, "--column", "label=majority", "--column", "domain=origin")
    assert "no column for path" in message and "path=wsi" not in message


def test_when_no_file_is_found_a_few_are_listed(workspace, tmp_path):
    rows = [[f"{n}.png", "AB"[n % 2], ["tumor", "normal"][n // 15], ""] for n in range(30)]
    message = refusal("mine", write_table(tmp_path / "m.csv", rows))
    assert message.count("no such file") == 3 and "--files FOLDER" in message
    assert (workspace.local / "sources/mine/unreadable.txt").read_text().count("\n") == 30


@pytest.mark.slow
@pytest.mark.realdata
def test_the_authors_table_of_ami_br(workspace, real_data):
    command = (
        "--column 'path={dataset}_{uid}.png' --column label=majority_atypical --column "
        "domain=dataset --column 'group={dataset}_{slide}' --files patches --positive True"
    )
    source = add("amibr", real_data / "amibr" / "AMI-BR.csv", *shlex.split(command))
    assert source.counts == {
        "MIDOG21": {"false": 808, "true": 242},
        "TUPAC16": {"false": 268, "true": 82},
    }


def test_a_name_that_is_there_twice_is_refused_unless_its_folder_is_given(authors, tmp_path):
    shutil.copy(tmp_path / "patches/normal/A_000.png", tmp_path / "patches/atypical")
    message = refusal("mine", authors, *NAMED, "--files", "patches")
    assert "row 2: A_000.png is there 2 times, as patches/atypical/A_000.png and" in message
    table = write_table(tmp_path / "m.csv", [["D:\\old\\normal\\a_000.PNG", "A", "x", ""]])
    assert entries(table, files=[tmp_path])[0].path == "patches/normal/A_000.png"


def test_numbers_as_spreadsheets_write_them_still_name_their_files(tmp_path):
    files = ["12.png", "12345.png", "12345.png", "2.0.png"]
    for name in [*files, "2.png"]:
        (tmp_path / name).touch()
    rows = [[uid, "x", "tumor", ""] for uid in ("12.0", "12,345", "12\xa0345", "2.0")]
    table = write_table(tmp_path / "m.csv", rows)
    for searched in ([], [tmp_path]):
        assert [e.path for e in entries(table, "path={path}.png", files=searched)] == files


def test_slide_roles_by_name_without_a_suffix(tmp_path):
    for name in ("a/s1.svs", "b/s1.xml", "a/s2/level0.dcm", "b/s2.geojson.gz"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    table = write_table(tmp_path / "m.csv", [["s1", "x"], ["s2", "y"]], ["id", "provider"])
    found = entries(table, "slide=id", "annotation=id", "domain=provider", files=[tmp_path])
    assert [(e.path, e.annotation, e.domain) for e in found] == [
        ("a/s1.svs", "b/s1.xml", "x"),
        ("a/s2", "b/s2.geojson.gz", "y"),
    ]


def test_a_mask_makes_a_table_of_slides_only_without_labels(tmp_path):
    row, header = ["a.tif", "x", "a_mask.tif", "tumor"], ["path", "domain", "mask", "label"]
    assert not read_manifest(write_table(tmp_path / "m.csv", [row], header)).of_slides
    assert entries(write_table(tmp_path / "m.csv", [row[:3]], header[:3]))[0].annotation == row[2]


def test_a_missing_role_shows_the_columns_and_a_command_that_works(workspace, tmp_path):
    rows = [row[:3] for row in make_patches(tmp_path)]
    header = ["Datei", "Klinik (site)", "Tumorbefund"]
    table = write_table(tmp_path / "m.csv", [header, *rows], ["Kohorte"], delimiter=";")
    message = refusal("mine", table)
    assert "row 2: no column for path or domain or label" in message
    assert "Tumorbefund: 'tumor', 'non_tumor'" in message
    (command,) = [line for line in message.splitlines() if "histodg add" in line]
    words = [str(tmp_path) if word == "FOLDER" else word for word in shlex.split(command)]
    assert add(*words[2:]).counts["NA"] == {"non_tumor": 2, "tumor": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("column", "cause"),
    [
        ("label=majorty", "Did you mean 'majority'"),
        ("lable=majority", "Did you mean 'label'"),
        ("path={uid.png", "between { and }"),
        ("path={wsi:03d}", "row 2: '0.tiff' is not a whole number"),
        ("path={uid:>9}", "unknown format"),
        ("slide=wsi", "--column group=COLUMN"),
    ],
)
def test_mistyped_columns(authors, column, cause):
    with pytest.raises(UserError, match=cause):
        entries(authors, *COLUMNS, column)


def test_a_template_with_a_missing_part_is_missing(tmp_path):
    table = write_table(tmp_path / "m.csv", [["a.png", "NA", "t", g] for g in ("7", "", "#N/A")])
    assert [e.group for e in entries(table, "group={domain}_{group}")] == ["NA_7", "", ""]


def test_map_renames_merges_and_drops(workspace, tmp_path):
    rows = make_patches(tmp_path / "raw", labels=("DCIS", "invasive", "0", "fat"))
    pairs = {"dcis": "tumor", "Invasive": "tumor", 0: "normal", "fat": "exclude"}
    by_folder = add_dataset(workspace, "folders", tmp_path / "raw", map=pairs)
    assert by_folder.counts["NA"] == {"normal": 2, "tumor": 4}
    rows += [["absent.png", "NA", "?", ""], ["absent.png", "NA", "", ""]]
    table = write_table(tmp_path / "raw" / "m.csv", rows)
    flags = [f"--map={name}={to}" for name, to in {**pairs, "?": "ignore", "": "drop"}.items()]
    assert add("table", table, *flags).counts == by_folder.counts
    assert "Did you mean 'DCIS'" in refusal("typo", tmp_path / "raw", "--map", "dcs=tumor")


@pytest.mark.parametrize(
    ("role", "value"),
    [("label", v) for v in ("?", "#N/A", "NaN", "#REF!", "<NA>", "-")]
    + [("domain", v) for v in ("?", "#N/A", "nan", "None", "-")],
)
def test_missing_values_are_named_by_row(tmp_path, role, value):
    rows = [["a.png", "x", "tumor", ""], ["b.png", "x", "tumor", ""]]
    rows[1][HEADER.index(role)] = value
    with pytest.raises(UserError) as caught:
        entries(write_table(tmp_path / "m.csv", rows))
    assert "row 3" in str(caught.value) and f"the {role} {value!r} stands" in str(caught.value)


def test_minus_is_a_label_beside_plus(tmp_path):
    table = write_table(tmp_path / "m.csv", [["a.png", "NA", sign, ""] for sign in "+-"])
    assert [entry.label for entry in entries(table)] == ["+", "-"]


@pytest.mark.slow
@pytest.mark.parametrize("other", ["P17", "p-17", "p 17"])
def test_one_patient_in_two_spellings(workspace, tmp_path, other):
    rows = make_patches(tmp_path)
    rows[0][3], rows[-1][3] = "p17", other
    assert "p17 is in NA and Zürich" in refusal("mine", write_table(tmp_path / "m.csv", rows))
    rows = make_patches(tmp_path)
    for row, group in zip(rows, ["p17", other, "p017", "p017"], strict=False):
        row[3] = group
    assert add("mine", write_table(tmp_path / "m.csv", rows)).groups["NA"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("slide", ["patient_00{}_node_{}", "TCGA-AA-000{}-01Z-00-DX{}"])
def test_a_slide_column_does_not_hide_the_patient(workspace, tmp_path, slide):
    rows = make_patches(tmp_path)
    for number, row in enumerate(rows):
        row[3] = slide.format(number // 4, number % 4)
    table = write_table(tmp_path / "m.csv", rows, [*HEADER[:3], "slide_id"])
    assert add("mine", table).groups == {"NA": 1, "Zürich": 1}
    assert add("named", table, "--column", "group=slide_id").groups == {"NA": 1, "Zürich": 1}


def test_a_dataframe_and_parquet_are_manifests(workspace, authors, tmp_path):
    frame = pd.read_csv(authors).astype({"uid": float}).set_index("uid")
    options = {"column": dict(c.split("=") for c in COLUMNS), "files": tmp_path / "patches"}
    expected = add("tidy", tmp_path / "tidy.csv").digest
    source = add_dataset(workspace, "frame", frame, positive=np.False_, **options)
    assert (source.digest, source.info.positive) == (expected, "false")
    frame.to_parquet(tmp_path / "t.parquet")
    assert add_dataset(workspace, "file", tmp_path / "t.parquet", **options).digest == expected
    frame["majority"] = frame.majority.where(frame.index != 2)
    with pytest.raises(UserError, match=r"(?s)the DataFrame has 1 row.*row 3: no label"):
        add_dataset(workspace, "gap", frame, **options)


def test_python_callers_get_the_same_checks(workspace):
    for options, cause in [
        ({"size": 4}, "--size cannot be 4. It must be between 8 and 4096"),
        ({"size": "large"}, "--size cannot be 'large'"),
        ({"mpp": float("nan")}, "--mpp cannot be nan"),
        ({"origin": "corner"}, "--origin cannot be 'corner'"),
        ({"sise": 96}, "Did you mean 'size'"),
        ({"column": ["label"]}, "is not ROLE=VALUE"),
        ({"source": [1, 2]}, "a path or a pandas DataFrame"),
    ]:
        with pytest.raises(UserError, match=cause):
            add_dataset(workspace, "mine", **{"source": "patches", **options})


def test_a_file_that_is_no_table(tmp_path):
    with pytest.raises(UserError, match="not a table"):
        read_manifest(save(tmp_path / "a.png", stained(0)))


def test_a_missing_file_is_not_replaced_by_its_namesake(tmp_path):
    save(tmp_path / "leeds" / "1.png", stained(0))
    rows = [[f"{site}/1.png", site, "tumor", ""] for site in ("graz", "leeds")]
    with pytest.raises(UserError, match=r"leeds/1\.png and graz/1\.png both lead to"):
        entries(write_table(tmp_path / "m.csv", rows), files=[tmp_path])


def refusal_of(path, *columns, **choices):
    with pytest.raises(UserError) as caught:
        entries(path, *columns, **choices)
    return str(caught.value)


def cohort(tmp_path, **columns):
    """Write a table of 24 patches from two sites, with these further columns."""
    table = {"path": [f"{n}.png" for n in range(24)], "site": list("ab") * 12, **columns}
    pd.DataFrame(table).to_csv(tmp_path / "m.csv", index=False)
    return tmp_path / "m.csv"


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("age", [50, 60, 70, "90+", "", "NA"] * 4),
        ("OS.time", list(range(24))),
        ("Alter", list(range(40, 52)) * 2),
        ("purity", [n / 25 for n in range(24)]),
    ],
)
def test_a_measurement_is_no_class(workspace, tmp_path, name, values):
    options = "--column", f"label={name}", "--allow-missing-class"
    message = refusal("mine", cohort(tmp_path, **{name: values}), *options)
    assert "is a measurement or an id" in message and "--allow" not in message


@pytest.mark.parametrize(
    ("name", "values"),
    [("gleason", [6, 7, 8, 9] * 6), ("y", list(range(12)) * 2), ("age_group", [1, 2, 3] * 8)],
)
def test_numbered_classes_are_classes(tmp_path, name, values):
    found = entries(cohort(tmp_path, **{name: values}), f"label={name}")
    assert [entry.label for entry in found] == list(map(str, values))


@pytest.mark.parametrize("values", [[f"case {n}" for n in range(24)], ["x", "y"] * 12])
def test_labels_that_do_not_recur_between_domains_are_no_classes(workspace, tmp_path, values):
    message = refusal("mine", cohort(tmp_path, label=values), "--allow-missing-class")
    assert "are in only one domain" in message and "--allow" not in message


def test_an_outcome_an_age_or_an_id_is_never_advised_as_the_label(tmp_path):
    columns = {"censorship": [0, 1] * 12, "survival_months": [3, 9] * 12, "age": [50, 60] * 12}
    columns["type_id"] = [1, 2, 3] * 8
    message = refusal_of(cohort(tmp_path, **columns))
    assert "No column holds classes" in message and "--column label=COLUMN" in message
    message = refusal_of(cohort(tmp_path, **columns, **{"Crohn's type": list("xyz") * 8}))
    (command,) = (line for line in message.splitlines() if "histodg add" in line)
    assert shlex.split(command)[-2:] == ["--column", "label=Crohn's type"]


@pytest.mark.parametrize("name", ["patient", "Case ID", "Patient No."])
def test_a_group_of_study_arms_beside_the_patient_is_asked_about(tmp_path, name):
    patients = [f"P{n // 3}" for n in range(24)]
    table = cohort(tmp_path, label="x", group=["drug"] * 12 + ["placebo"] * 12, **{name: patients})
    choices = [line.partition("  (")[0] for line in refusal_of(table).splitlines()[1:3]]
    assert [shlex.split(line)[1] for line in choices] == ["group=group", f"group={name}"]
    assert [entry.group for entry in entries(table, f"group={name}")] == patients
    table = cohort(tmp_path, label="x", group=[f"a{p}" for p in patients], **{name: patients})
    assert entries(table)[0].group == "aP0"


def test_two_columns_that_could_be_the_domain_are_asked_about_if_they_differ(tmp_path):
    table = cohort(tmp_path, label="x", scanner=list("uvw") * 8)
    assert "could be in site or in scanner" in refusal_of(table)
    table = cohort(tmp_path, label="x", scanner=list("uv") * 12, dataset="ours")
    assert entries(table)[0].domain == "a"


def test_many_bad_rows_are_a_few_lines_for_each_kind(tmp_path):
    rows = [[f"{n}.png", "a", "[Not Available]", ""] for n in range(75)]
    rows += [["x.png", "", "tumor", ""], ["y.png", "a", "'--", ""], ["z.png", "a", "tumor", ""]]
    table = write_table(tmp_path / "m.csv", rows)
    lines = refusal_of(table).splitlines()
    assert len(lines) <= 9 and "  row 77: no domain in 'x.png, tumor'" in lines
    assert "  and 73 more of this kind" in lines
    choices = Choices(map=shlex.split(lines[-1])[1::2])
    found = read_manifest(write_table(table, rows[:75] + rows[76:]), choices).entries
    assert [entry.path for entry in found] == ["z.png"] and len(choices.left_out) == 76


def test_a_star_maps_every_other_label(tmp_path):
    table = cohort(tmp_path, label=["dcis", "tumor", "fat", "stroma", "muscle", ""] * 4)
    found = entries(table, map=["dcis=tumor", "fat=fat", "*=exclude"])
    assert [entry.label for entry in found] == ["tumor", "tumor", "fat"] * 4
    assert "4 rows that cannot be used" in refusal_of(table, map=["tumor=tumor", "*=other"])
    found = entries(table, map=["tumor=tumor", "*=other", "=exclude"])
    assert [entry.label for entry in found] == ["other", "tumor", "other", "other", "other"] * 4


def test_a_star_maps_every_other_annotation():
    tiling = Tiling(classes=parse_mapping(["Tumor=tumor", "*=other"]))
    expected = {"tumor": "tumor", "fat": "other", "0": "ignore", "2": "other"}
    assert resolve_names(["tumor", "fat", "0", "2"], tiling, ["0", "2"]) == expected


def test_unknown_is_a_class_only_on_request(tmp_path):
    table = cohort(tmp_path, label=["tumor", "Unknown"] * 12)
    assert "--map Unknown=exclude" in refusal_of(table)
    assert entries(table, map=["unknown=unknown"])[1].label == "unknown"


def test_a_mask_is_found_without_its_suffix(tmp_path):
    for name in ("slides/a.tiff", "masks/a_mask.tiff"):
        save(tmp_path / name, stained(0))
    table = write_table(tmp_path / "m.csv", [["a", "x"]], ["id", "site"])
    (found,) = entries(table, "slide=id", "mask={id}_mask", files=[tmp_path])
    assert (found.path, found.annotation) == ("slides/a.tiff", "masks/a_mask.tiff")
    assert "the slide itself" in refusal_of(table, "slide=id", "mask=id", files=[tmp_path])


def test_repeated_tile_names_take_work_in_proportion_to_the_rows(tmp_path, monkeypatch):
    paths = [f"s{n}/0_0.png" for n in range(200)]
    monkeypatch.setattr(named_files, "walk", lambda *_: paths)
    folded = []
    monkeypatch.setattr(named_files, "_folded", lambda name: folded.append(name) or name)
    table = write_table(tmp_path / "m.csv", [[f"D:/old/{p}", "a", "x", ""] for p in paths])
    assert [entry.path for entry in entries(table, files=[tmp_path])] == paths
    assert len(folded) < 10 * len(paths)
