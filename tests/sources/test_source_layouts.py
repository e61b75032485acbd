"""Which level of folders is the domain, the class and the slide, and when that is asked."""

import shlex
from pathlib import Path

import pytest
from source_helpers import add, refusal, save, stained

from histodg.errors import UserError
from histodg.sources.checks import check_groups
from histodg.sources.fingerprint import Allowed, count_groups, tabulate
from histodg.sources.folders import walk
from histodg.sources.layouts import read_folders
from histodg.sources.manifest import Choices


def make_layout(root, layout, labels=("tumor", "normal"), slide="slide{n}"):
    for n, split in enumerate(["train", "Validation", "test"]):
        for domain in ("leeds", "graz"):
            for label in labels:
                parts = {"domain": domain, "label": label, "split": split, "n": n}
                folder = layout.replace("{slide}", slide).format(**parts)
                save(root / folder / f"{n}.png", stained((folder, n)))
    return root


@pytest.mark.parametrize(
    ("layout", "groups"),
    [
        ("{domain}/{split}/{label}", 0),
        ("{split}/{domain}/{label}", 0),
        ("{domain}/{label}/{split}", 0),
        ("{domain}/{slide}/{label}", 3),
        ("{domain}/{split}/{slide}/{label}", 3),
        ("{split}/{domain}/{domain}_{n}/{label}", 3),
        ("{domain}/{split}/{label}/{domain}_{n}", 3),
    ],
)
@pytest.mark.parametrize("labels", [("normal", "tumor"), ("msi", "mss")])
def test_split_and_slide_levels_are_not_classes(tmp_path, layout, groups, labels):
    entries = read_folders(tmp_path, walk(make_layout(tmp_path, layout, labels)), Choices())
    check_groups(entries, Allowed())
    counts = tabulate((entry.domain, entry.label) for entry in entries)
    assert counts == {domain: dict.fromkeys(labels, 3) for domain in ("graz", "leeds")}
    assert count_groups(entries) == {"graz": groups, "leeds": groups}


@pytest.mark.parametrize("layout", ["{split}/{label}", "{split}/{label}/{split}{n}"])
def test_splits_alone_are_the_domains(tmp_path, layout):
    entries = read_folders(tmp_path, walk(make_layout(tmp_path, layout)), Choices())
    assert {entry.domain for entry in entries} == {"Validation", "test", "train"}
    assert {entry.label for entry in entries} == {"normal", "tumor"}


def read_paths(*folders, **choices):
    return read_folders(Path("raw"), [f"{folder}/1.png" for folder in folders], Choices(**choices))


def test_slides_that_have_both_classes_are_not_the_classes():
    slides = {"train": ("17-01", "17-02"), "test": ("18-01", "18-02")}
    labels = ("fat", "stroma")
    found = read_paths(*(f"{s}/{c}/{n}" for s in slides for c in labels for n in slides[s]))
    assert {(e.domain, e.label) for e in found} == {(s, c) for s in slides for c in labels}


@pytest.mark.parametrize(
    ("names", "domains"),
    [
        (("Hospital 1", "Hospital 2"), None),
        (("TCGA-AG-4015", "TCGA-AG-4016"), {"train", "test"}),
        (("17-0412", "18-0007"), None),
    ],
)
def test_names_that_are_each_in_one_split(names, domains):
    folders = [f"{split}/{names[n]}/{c}" for n, split in enumerate(["train", "test"]) for c in "xy"]
    if domains:
        assert {entry.domain for entry in read_paths(*folders)} == domains
    else:
        with pytest.raises(UserError, match="could be a domain, a slide or a class"):
            read_paths(*folders)


def test_a_folder_named_for_a_missing_value(tmp_path):
    paths = list(walk(make_layout(tmp_path, "{domain}/{label}", ("tumor", "normal", "nan"))))
    with pytest.raises(UserError, match="class folder 'nan'"):
        read_folders(tmp_path, paths, Choices())
    assert len(read_folders(tmp_path, paths, Choices(map=["nan=exclude"]))) == 12


def test_levels_that_cannot_be_told_apart_are_asked_for(workspace, tmp_path):
    raw = make_layout(tmp_path / "raw", "{domain}/{slide}/{label}", ("x", "y"), "block{n}")
    message = refusal("mine", raw)
    assert "could be block0 or x" in message
    source = add(*shlex.split(message.splitlines()[-1])[2:], "--positive", "y")
    assert (source.info.classes, source.groups) == (["x", "y"], {"graz": 3, "leeds": 3})


@pytest.mark.parametrize("layout", ["{domain}/{block}/{label}", "{domain}/{label}/{block}"])
def test_a_word_such_as_benign_decides_nothing_but_a_named_class_does(layout):
    folders = [
        layout.format(domain=domain, block=block, label=label)
        for domain in ("graz", "leeds")
        for block in ("left", "right")
        for label in ("benign", "lesion")
    ]
    with pytest.raises(UserError, match="as both names recur"):
        read_paths(*folders)
    assert {e.label for e in read_paths(*folders, positive="Lesion")} == {"benign", "lesion"}


def test_classes_under_splits_do_not_become_domains():
    folders = [f"{s}/{c}/{n}" for s in ("train", "test") for c in ("tumor", "fat") for n in "12"]
    with pytest.raises(UserError, match="could be a domain, a slide or a class"):
        read_paths(*folders)
    assert {e.label for e in read_paths(*folders, positive="tumor")} == {"tumor", "fat"}


@pytest.mark.parametrize("columns", [{}, {"domain": "1", "label": "2"}])
def test_every_file_is_used_or_recorded(columns):
    used, dropped = ["a/x/1.png", "b/x/2.png"], ["a/fat/3.png", "a/x/notes.txt"]
    choices = Choices(columns, map=["fat=exclude"])
    assert [e.path for e in read_folders(Path("raw"), used + dropped, choices)] == used
    assert sorted(choices.left_out) == dropped


def test_the_advice_for_a_folder_with_a_quote_parses():
    with pytest.raises(UserError) as caught:
        read_paths("a/x", "a/'--")
    assert shlex.split(str(caught.value).rpartition(" with ")[2]) == ["--map", "'--=exclude"]
