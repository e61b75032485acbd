"""Clinical tables as registries and people write them, with a folder of features beside them."""

import numpy as np
import pandas as pd
import pytest
from cohorts import SURVIVAL, write_cohort

from histodg import Study, UserError


@pytest.fixture
def cohort(tmp_path):
    """Ids such as patient-large-1 and patient-large-10 begin alike, and each file has a suffix."""
    table = write_cohort(tmp_path / "features")
    for file in list((tmp_path / "features").iterdir()):
        file.rename(file.with_name(f"{file.stem}-01Z.DX1.npy"))
    return table.assign(path=table["path"].str.replace(".npy", "-01Z.DX1.npy"))


@pytest.fixture
def add(workspace, tmp_path):
    def add(table, name="mine", written=None, **options):
        table.to_csv(file := tmp_path / f"{name}.txt", index=False, **written or {"sep": "\t"})
        return Study(workspace.root).add(name, file, files=tmp_path / "features", **options)

    return add


def test_a_table_of_patients_gives_the_dataset_that_a_table_of_slides_does(add, cohort):
    expected = add(cohort, column=SURVIVAL).digest
    cbioportal = pd.DataFrame({"PATIENT_ID": cohort["patient"], "SITE": cohort["site"]}).assign(
        OS_DAYS=cohort["days"], OS_STATUS=cohort["died"].map({1: "1:DECEASED", 0: "0:LIVING"})
    )
    cbioportal.loc[len(cohort)] = "no-slide", "one", 5, "0:LIVING"
    source = add(cbioportal, column={"time": "OS_DAYS", "event": "OS_STATUS"})
    assert source.digest == expected
    assert list(source.skipped.values()) == ["this patient has no slide"]

    days, died = cohort["days"].astype(object), cohort["died"] == 1
    gdc = pd.DataFrame({"case_id": cohort.index, "case_submitter_id": cohort["patient"]}).assign(
        site=cohort["site"],
        vital_status=np.where(died, "Dead", "Alive"),
        days_to_death=days.where(died, "'--"),
        days_to_last_follow_up=days.where(~died, "'--"),
    )
    gdc = pd.concat([gdc.assign(treatment="radiation"), gdc.assign(treatment="drug")])
    with pytest.raises(UserError, match=r"'time=days_to_death\|days_to_last_follow_up'"):
        add(gdc, column={"time": "days_to_death", "event": "vital_status"})
    either = {"time": "days_to_death|days_to_last_follow_up", "event": "vital_status"}
    assert add(gdc, column=either).digest == expected

    # The last visit of a patient who died is not the time of death.
    first = gdc["case_id"] == cohort.index[died][0]
    gdc.loc[first, ["days_to_death", "days_to_last_follow_up"]] = "'--", 30
    with pytest.raises(UserError, match="the patient died, and the time"):
        add(gdc, column=either)
    without = add(cohort.drop(cohort.index[died][0]), column=SURVIVAL)
    assert add(gdc, column=either, map=["'--=exclude"]).digest == without.digest


@pytest.mark.parametrize("name", ["OS_CNSR", "pfs_cen", "os.censored"])
def test_a_column_of_censoring_is_not_taken_for_events(add, cohort, name):
    with pytest.raises(UserError, match="could mean that the event happened"):
        add(cohort.rename(columns={"died": name}), column={"time": "days", "event": name})


def test_a_table_of_samples_does_not_label_a_patients_other_slides(add, cohort, tmp_path):
    barcodes = [f"TCGA-AA-{number:04d}" for number in range(len(cohort))]
    for path, barcode in zip(cohort["path"], barcodes, strict=True):
        (tmp_path / "features" / path).rename(tmp_path / "features" / f"{barcode}-01Z-00-DX1.npy")
    table = cohort[["site", "label"]].assign(PATIENT_ID=barcodes)
    expected = add(table).digest
    np.save(tmp_path / "features" / f"{barcodes[0]}-06A-00-DX1.npy", np.ones((5, 6), np.float32))
    assert add(table.assign(SAMPLE_ID=table["PATIENT_ID"] + "-01")).digest == expected

    # One frozen section of the table's very vial does not push the diagnostic slides out.
    (tmp_path / "features" / f"{barcodes[0]}-06A-00-DX1.npy").rename(
        tmp_path / "features" / f"{barcodes[0]}-01A-01-TS1.npy"
    )
    assert add(table.assign(SAMPLE_ID=table["PATIENT_ID"] + "-01A")).digest == add(table).digest


def test_numbered_samples_are_not_taken_for_numbered_patients(add, cohort, tmp_path):
    for number, path in enumerate(cohort["path"]):
        (tmp_path / "features" / path).rename(tmp_path / "features" / f"{number}_he.npy")
    table = cohort[["site", "label"]].assign(patient=range(len(cohort)))
    samples = [0, *range(2, len(cohort)), 1]
    assert add(table.assign(sample_id=samples)).digest == add(table).digest


def test_slides_that_name_no_sample_are_asked_about_if_others_do(add, cohort):
    patients = cohort.drop(columns="path")
    samples = patients["patient"] + np.where(cohort.index == 0, "-02", "-01Z")
    with pytest.raises(UserError, match=f"name only the patient: {patients['patient'][0]}-01z"):
        add(patients.assign(sample_id=samples))


def test_a_slide_of_two_patients_or_of_normal_tissue_is_refused(add, cohort, tmp_path):
    patients = cohort.drop(columns="path")
    twice = pd.concat([patients, patients[:1].assign(patient=patients["patient"][0] + "-01Z")])
    with pytest.raises(UserError, match="could be of"):
        add(twice)
    np.save(tmp_path / "features" / "TCGA-AA-0001-11A.npy", np.ones((5, 6), np.float32))
    with pytest.raises(UserError, match="shows normal tissue"):
        add(pd.concat([patients, patients[:1].assign(patient="TCGA-AA-0001")]))


def test_decimal_commas_words_and_other_spellings_change_nothing(add, cohort):
    months = cohort.assign(days=(cohort["days"] / 30).round(1))
    typed = months.assign(died=months["died"].map({1: "Dead ", 0: "alive"}))
    untidy = add(typed, written={"sep": ";", "decimal": ","}, column=SURVIVAL)
    assert untidy.digest == add(months, column=SURVIVAL).digest

    options = {"column": {"label": "grade"}, "order": "low,mid,high"}
    spelt = cohort.copy()
    spelt.loc[::2, "grade"] = spelt["grade"][::2].replace({"low": "LOW", "high": "Grade 3"})
    with pytest.raises(UserError, match="--map grade_3=GRADE"):
        add(spelt, "grades", **options)
    mapped = add(spelt, "grades", map=["grade_3=high"], **options)
    assert mapped.digest == add(cohort, "grades", **options).digest


def test_auto_suggests_a_command_that_works_where_it_was_typed(cohort, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cohort.drop(columns="site").to_csv("cohort.csv", index=False)
    with pytest.raises(UserError, match=r"histodg auto --out study cohort\.csv --column"):
        Study.auto("cohort.csv", out="study")
