"""What `add` makes of times, events, values, grades and folds, and how it holds sites out."""

import pytest
from cohorts import SURVIVAL, write_cohort

from histodg import Study, UserError
from histodg.config import load_settings
from histodg.planning.folds import plan_folds
from histodg.sources.listing import Listing


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return write_cohort(tmp_path_factory.mktemp("cohort"))


@pytest.fixture
def add(workspace):
    return lambda table, name="mine", **options: Study(workspace.root).add(name, table, **options)


def folds_of(workspace, source, **changes):
    settings = load_settings(workspace.params).changed(
        {f"domains.{n}": v for n, v in changes.items()}
    )
    return [fold.held_out for fold in plan_folds(settings, source.info)]


def test_uneven_sites_are_dealt_whole_into_balanced_folds(add, workspace, cohort):
    source = add(cohort)
    folds = folds_of(workspace, source)
    assert sorted(site for fold in folds for site in fold) == sorted(set(cohort["site"]))
    sizes = [cohort["site"].isin(fold).sum() for fold in folds]
    assert len(folds) == 5 and max(sizes) == 44 and min(sizes) >= 20
    assert len(folds_of(workspace, source, folds=3)) == 3
    assert folds_of(workspace, source, test=["one", "two"]) == [["one", "two"]]
    with pytest.raises(UserError, match="only 10 sites to deal"):
        folds_of(workspace, source, folds=11)


def test_a_few_large_sites_are_held_out_in_turn_and_one_site_by_patient(add, workspace, cohort):
    large = add(cohort[cohort["site"].isin(["large", "second", "third"])])
    assert folds_of(workspace, large) == [["large"], ["second"], ["third"]]
    single = add(cohort, column={"domain": "none"})
    assert folds_of(workspace, single) == [[f"fold {n}"] for n in range(1, 6)]


def test_the_tables_own_folds_serve_only_when_named(add, workspace, cohort):
    by_site = cohort.assign(fold=(cohort["site"] == "large").map({True: "2.0", False: "Fold 10"}))
    assert add(by_site).info.design == "site folds"
    source = add(by_site, column={"fold": "fold"})
    assert list(source.info.folds) == ["fold 2", "fold 10"]
    assert folds_of(workspace, source)[0] == ["large"]
    across = add(cohort.assign(fold=cohort.index % 3), column={"fold": "fold"})
    assert folds_of(workspace, across) == [["fold 0"], ["fold 1"], ["fold 2"]]


def test_every_spelling_of_the_outcomes_gives_one_dataset(add, cohort):
    plain = add(cohort, column=SURVIVAL).digest
    words = cohort.assign(state=cohort["died"].map({1: "1:DECEASED", 0: "0:LIVING"}))
    assert add(words, column={"time": "days", "event": "state"}).digest == plain
    clam = cohort.assign(censorship=1 - cohort["died"], days=cohort["days"].map("{},0".format))
    columns, codes = {"time": "days", "event": "censorship"}, {0: "event", 1: "censored"}
    assert add(clam, column=columns, map=codes).digest == plain


def test_values_keep_their_signs_and_exponents(add, workspace, cohort):
    table = cohort.assign(purity=["-1e-05", "3", *cohort["purity"].astype(str)[2:]])
    entries = Listing.open(workspace, add(table, column={"value": "purity"})).entries("large")
    assert [float(entry.label) for entry in entries][:2] == [-1e-05, 3]


def test_grades_keep_the_order_that_was_given(add, cohort):
    info = add(cohort, column={"label": "grade"}, order="Low, MID,high").info
    assert (info.target_kind, info.classes) == ("grades", ["low", "mid", "high"])


def first(value):
    return lambda column: column.astype(object).mask(column.index == 0, value)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"days": first(-3)}, {"column": SURVIVAL}, "row 1: the time '-3' is negative"),
        ({"days": first("[Not Available]")}, {"column": SURVIVAL}, r"Not Available\]=exclude"),
        (
            {"died": lambda died: died + 1},
            {"column": SURVIVAL},
            "--map 2=event or --map 2=censored",
        ),
        ({"died": lambda died: 0 * died}, {"column": SURVIVAL}, "No sample has an event"),
        ({}, {"column": {"time": "days", "event": "censorship"}}, "--map 0=event --map 1=censored"),
        ({}, {"column": {"time": "days", "event": "status"}}, "1 could mean that the event"),
        ({}, {"column": {"time": "days"}}, "A target is one of"),
        ({}, {"column": SURVIVAL | {"fold": "died"}}, "no event in fold 0"),
        ({}, {"column": SURVIVAL, "positive": "1"}, "--positive is for two classes"),
        ({"purity": first("1,250")}, {"column": {"value": "purity"}}, "decimals or thousands"),
        ({"purity": first(">90")}, {"column": {"value": "purity"}}, "'>90' is not a number"),
        ({}, {"column": {"label": "purity"}}, "--column value=COLUMN"),
        ({}, {"column": {"label": "grade"}, "order": "low,high"}, "--order lacks mid"),
        ({}, {"column": {"label": "grade"}, "order": "low,mid,high,top"}, "names top, which no"),
        ({"patient": first("patient-large-1")}, {"column": {"fold": "sex"}}, "more than one fold"),
    ],
)
def test_outcomes_that_cannot_be_trusted_are_refused(add, cohort, changes, options, message):
    table = cohort.assign(censorship=1 - cohort["died"], status=cohort["died"])
    table = table.assign(**{name: change(table[name]) for name, change in changes.items()})
    with pytest.raises(UserError, match=message):
        add(table, **options)


def test_no_dealt_fold_lacks_an_event(add, workspace, cohort):
    rare = cohort.assign(died=cohort["died"] * cohort["site"].isin(["large", "few", "sixth"]))
    source = add(rare, column=SURVIVAL)
    events = [rare["died"][rare["site"].isin(fold)].sum() for fold in folds_of(workspace, source)]
    assert len(events) == 3 and all(events)
    with pytest.raises(UserError, match="would have no event"):
        folds_of(workspace, source, folds=4)
