"""The robustness index, telling the site, and slides, on synthetic features."""

import json

import numpy as np
import pandas as pd
import pytest
from generated_slides import add_slides, generate_slides
from scipy.spatial.distance import cosine

from histodg.config import ShardSettings
from histodg.diagnosis.command import diagnose_dataset
from histodg.diagnosis.presentation import print_diagnosis
from histodg.diagnosis.shifts import label_from_site, rate_encoder, robustness_index
from histodg.errors import UserError
from histodg.shards.index import Location, read_index
from histodg.shards.pack import pack_dataset
from histodg.sources.add import add_dataset
from histodg.sources.reading import open_source


def cohort(patients=60, slides=2, label_of=lambda patient: patient // 3 % 2):
    patient = np.arange(patients).repeat(slides)
    return pd.DataFrame(
        {"domain": np.array([*"abc"])[patient % 3], "label": label_of(patient), "group": patient}
    )


def features_of(sample, site=0, label=0, patient=0):
    random = np.random.default_rng(0)
    features = random.normal(size=(len(sample), 24))
    for column, strength in (("domain", site), ("label", label), ("group", patient)):
        codes = pd.factorize(sample[column])[0]
        features += strength * random.normal(size=(codes.max() + 1, 24))[codes]
    return features


def test_the_robustness_index_is_that_of_its_formula(monkeypatch):
    monkeypatch.setattr("histodg.diagnosis.shifts.QUERIES_AT_ONCE", 25)
    sample = cohort(30)
    features = features_of(sample, site=0.4, label=0.4, patient=1)
    sites, labels, groups = (pd.factorize(sample[c])[0] for c in ("domain", "label", "group"))
    so = os = 0
    for i, own in enumerate(features):
        others = [j for j in range(len(sample)) if groups[j] != groups[i]]
        for j in sorted(others, key=lambda j: cosine(own, features[j]))[:7]:
            so += labels[j] == labels[i] and sites[j] != sites[i]
            os += labels[j] != labels[i] and sites[j] == sites[i]
    assert robustness_index(features, sites, labels, groups, 7) == so / (so + os)


def test_features_are_rated_by_what_they_follow_on_unseen_patients():
    sample = cohort()
    of_site, of_class, of_patient = (
        rate_encoder("", sample, features_of(sample, **{what: 3}))
        for what in ("site", "label", "patient")
    )
    assert (of_site.robustness, of_site.site_accuracy) == (0, pytest.approx(1))
    assert (of_class.robustness, of_class.class_accuracy) == (1, pytest.approx(1))
    assert of_site.robustness_by_chance == pytest.approx(2 / 3)
    assert of_patient.site_accuracy < 0.5 and of_patient.class_accuracy < 0.65


def test_a_class_that_goes_with_the_site_does_not_give_the_site_away():
    sample = cohort(120, label_of=lambda p: ((p % 3 == 0) ^ (p // 3 % 5 == 0)).astype(int))
    assert rate_encoder("", sample, features_of(sample, label=3)).site_accuracy < 0.45
    assert label_from_site(sample) == pytest.approx((32 / 48 + 64 / 72) / 2)
    assert label_from_site(cohort()) == 0.5
    assert label_from_site(cohort().assign(domain=lambda table: table["group"])) == 0.5


@pytest.fixture
def without_dvc(monkeypatch):
    def index(workspace, name):
        return read_index(Location.of(workspace, name))

    monkeypatch.setattr("histodg.diagnosis.command.current_index", index)


def add_bags(workspace, folder, name, sample, features):
    (folder := folder / name).mkdir()
    paths = [f"slide{number}.npy" for number in range(len(sample))]
    for path, mean in zip(paths, features.astype(np.float32), strict=True):
        np.save(folder / path, np.stack([mean - 1, mean + 1]))
    labels = np.array(["normal", "tumor"])[sample["label"]]
    sample.assign(path=paths, label=labels).to_csv(folder / "manifest.csv", index=False)
    add_dataset(workspace, name, folder / "manifest.csv", synthetic=True, allow_missing_class=True)
    source = open_source(workspace, name)
    pack_dataset(source.info, source.patches_of, Location.of(workspace, name), ShardSettings())


@pytest.mark.slow
def test_stored_features_are_diagnosed_by_encoder(workspace, tmp_path, without_dvc, capsys):
    sample = cohort()
    add_bags(workspace, tmp_path, "biased", sample, features_of(sample, site=3))
    add_bags(workspace, tmp_path, "fair", sample, features_of(sample, label=3))
    diagnosis, (figures, _) = diagnose_dataset(workspace, ["biased", "fair"])
    found = json.loads(figures.read_text())
    assert [(e["name"], e["robustness"]) for e in found["encoders"]] == [("biased", 0), ("fair", 1)]
    assert found["shifts"]["covariate"]["found"] and not found["warnings"]
    capsys.readouterr()
    print_diagnosis(diagnosis)
    assert "patch" not in capsys.readouterr().out
    with pytest.raises(UserError, match="holds stored features"):
        diagnose_dataset(workspace, "fair", backbone="tiny")


@pytest.mark.slow
def test_sites_of_one_class_each_are_warned_of_and_not_refused(workspace, tmp_path, without_dvc):
    sample = cohort(30, label_of=lambda patient: (patient % 3 == 0).astype(int))
    add_bags(workspace, tmp_path, "mine", sample, features_of(sample, site=1))
    diagnosis, _ = diagnose_dataset(workspace, "mine")
    assert list(diagnosis.shifts) == ["prior"] and diagnosis.label_from_site == 1
    assert "Site alone predicts the label" in diagnosis.warnings[-1]


@pytest.mark.slow
def test_slides_are_embedded_by_each_backbone(workspace, tmp_path, without_dvc):
    generate_slides(tmp_path / "slides", slides=6, sites=2, across=2)
    add_slides(workspace, tmp_path / "slides")
    diagnosis, _ = diagnose_dataset(workspace, "mine", backbone="tiny")
    (scores,) = diagnosis.encoders
    assert scores.name == "tiny" and scores.site_accuracy > 0.8 and len(diagnosis.features) == 12
