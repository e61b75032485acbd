"""`add`, `evaluate`, `calibrate` and `predict` take the same samples from the same files."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from small import settings_with, with_own_store
from small_bags import WIDTH, bag_settings, bag_workspace

from histodg import Study, UserError
from histodg.deploy import fit
from histodg.deploy.local import commands
from histodg.sources.archives import temporary_unpack_folder
from histodg.sources.listing import Listing
from histodg.workspace.catalog import write_catalog
from histodg.workspace.template import create_workspace

NAMES = ["a", "H20.1040", "süb b", "Crohn's", "007", "x_1-2"]
FORMS = {
    "png": ["folder", "zip", "csv", "xlsx", "parquet", "frame", "by name", "embedded"],
    "npy": ["folder", "zip", "csv", "parquet", "frame", "by name", "clam"],
}


@pytest.fixture(scope="module")
def models(_packed_once, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_catalog(bags := bag_workspace(folder / "bags"), ["slides"])
    return {
        "png": fit("ERM", settings_with(), with_own_store(_packed_once, folder)),
        "npy": fit("ERM", bag_settings(), bags),
    }


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return Study(create_workspace(tmp_path_factory.mktemp("study") / "workspace").root)


def write_samples(folder, suffix, names):
    """Write <domain>/<class>/<patient>/NAME files, and return a row for each."""
    random, rows = np.random.default_rng(0), []
    for domain in ("east", "west"):
        for label in ("normal", "tumor"):
            for number, name in enumerate(names):
                patient = f"{domain}_{label}_{number}"
                path = f"{domain}/{label}/{patient}/{name}-{len(rows)}.{suffix}"
                (folder / path).parent.mkdir(parents=True)
                if suffix == "npy":
                    np.save(folder / path, random.random((3, WIDTH), np.float32))
                else:
                    pixels = random.integers(256, size=(24, 24, 3), dtype=np.uint8)
                    PIL.Image.fromarray(pixels).save(folder / path)
                rows.append({"path": path, "domain": domain, "label": label, "group": patient})
    return pd.DataFrame(rows)


def as_source(folder, table, form):
    """Return the samples in one of the forms that labs keep them in, with the options it needs."""
    stems = table["path"].map(lambda path: Path(path).stem)
    file = folder / f"list.{form}"
    if form == "folder":
        return folder, {}
    if form == "zip":
        return shutil.make_archive(folder.with_name("all"), "zip", folder), {}
    if form == "frame":
        return table.assign(path=[folder / path for path in table["path"]]), {}
    if form == "by name":
        return table.assign(path=stems), {"files": folder}
    if form == "clam":
        clam = table.assign(slide_id=stems).rename(columns={"group": "case_id"})
        clam.drop(columns="path").to_csv(file := folder / "clam.csv", index=False)
        return file, {"files": folder}
    if form == "embedded":
        images = [{"bytes": (folder / path).read_bytes(), "path": path} for path in table["path"]]
        table.drop(columns="path").assign(image=images).to_parquet(file := folder / "all.parquet")
        return file, {}
    {"csv": table.to_csv, "xlsx": table.to_excel, "parquet": table.to_parquet}[form](
        file, index=False
    )
    return file, {}


def file_name(path):
    return Path(path).name.removesuffix(".png").removesuffix(".npy")


class Reached(Exception):
    """Carries the cases that `calibrate` would fit to."""


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "form"), [(s, form) for s in FORMS for form in FORMS[s]])
@settings(derandomize=True, deadline=None, database=None, max_examples=2)
@given(names=st.lists(st.sampled_from(NAMES), min_size=1, max_size=3), seed=st.integers(0, 9))
def test_every_command_reads_the_same_samples(models, study, suffix, form, names, seed):
    def stop(model, cases, *_, **__):
        raise Reached(cases.table)

    model = models[suffix]
    with tempfile.TemporaryDirectory() as top, pytest.MonkeyPatch.context() as patch:
        table = write_samples(Path(top, "in"), suffix, names).sample(frac=1, random_state=seed)
        source, options = as_source(Path(top, "in"), table, form)
        added = list(Listing.open(study.workspace, study.add("mine", source, **options)).entries())
        evaluated = model.evaluate(source, **options).predictions
        patch.setattr(commands, "calibrate_on", stop)
        with pytest.raises(Reached) as reached:
            model.calibrate(source, **options)
        predicted = study.predict(model, source, **options).table

    def samples(rows):
        return sorted((file_name(path), *rest) for path, *rest in rows)

    expected = samples(table.to_numpy())
    assert samples((e.name, e.domain, e.label, e.group) for e in added) == expected
    assert samples(evaluated[["path", "domain", "label", "group"]].to_numpy()) == expected
    (cases,) = reached.value.args
    cases = cases.assign(label=np.array(model.classes)[cases["label"]])
    assert samples(cases[["origin", "domain", "label", "group"]].to_numpy()) == expected
    answers = dict(zip(map(file_name, predicted.iloc[:, 0]), predicted["p_tumor"], strict=True))
    scores = dict(zip(map(file_name, evaluated["path"]), evaluated["p_tumor"], strict=True))
    assert len(predicted) == len(table) and answers == pytest.approx(scores, abs=1e-6)


@pytest.mark.slow
def test_small_pyramids_are_slides_for_every_command(models, study, tmp_path):
    random = np.random.default_rng(0)
    scale = {"resolution": (2e4, 2e4), "resolutionunit": "centimeter", "tile": (32, 32)}
    for name in ("east/normal/a", "east/tumor/b", "west/normal/c", "west/tumor/d"):
        (tmp_path / name).parent.mkdir(parents=True)
        pixels = random.integers(200, size=(48, 48, 3), dtype=np.uint8)
        with tifffile.TiffWriter(tmp_path / f"{name}.tif") as tiff:
            tiff.write(pixels, metadata=None, **scale)
            tiff.write(pixels[::2, ::2], metadata=None, subfiletype=1, **scale)
    assert study.add("pyramids", tmp_path).info.kind == "slides"
    assert study.predict(models["png"], tmp_path, patch_mpp=0.5).slides["tiles"].tolist() == [4] * 4
    with pytest.raises(UserError, match="has one label a slide"):
        models["png"].evaluate(tmp_path)


@pytest.mark.slow
def test_a_folder_s_own_manifest_names_its_patients(models, study, tmp_path):
    table = write_samples(tmp_path, "png", NAMES[:2])
    table = table.assign(group=table["domain"] + table["label"], mpp=0.25)
    table.drop(columns="mpp").to_csv(manifest := tmp_path / "manifest.csv", index=False)
    assert study.add("own", tmp_path).groups == {"east": 2, "west": 2}
    assert set(models["png"].evaluate(tmp_path).predictions["group"]) == set(table["group"])
    table.to_csv(manifest, index=False)
    with pytest.raises(UserError, match=r"24 px at 0\.25 µm/px"):
        study.predict(models["png"], tmp_path, patch_mpp=0.5)

    for changed, why in [
        (table[1:], "lacks east/normal"),
        (table.assign(label="tumor"), "lies in"),
    ]:
        changed.to_csv(manifest, index=False)
        with pytest.raises(UserError, match=rf"(?s)disagree.*{why}.*manifest.csv\n.*label=2"):
            study.add("own", tmp_path)
    assert (
        study.add("own", tmp_path, column={"domain": 1, "label": 2}).counts["east"]["normal"] == 2
    )


@pytest.mark.parametrize("suffix", FORMS)
def test_unknown_patients_stay_unknown(models, tmp_path, suffix):
    table = write_samples(tmp_path, suffix, NAMES[:2])
    table.drop(columns="group").to_csv(tmp_path / "list.csv", index=False)
    assert set(models[suffix].evaluate(tmp_path / "list.csv").predictions["group"]) == {""}


def test_evaluate_writes_no_image(models, tmp_path, monkeypatch):
    write_samples(tmp_path / "in", "png", NAMES[:2])
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    findings_of, held = commands.findings_of, []

    def looking(*arguments, **options):
        held.extend(file.stat().st_size for file in (tmp_path / "tmp").rglob("*") if file.is_file())
        return findings_of(*arguments, **options)

    monkeypatch.setattr(commands, "findings_of", looking)
    models["png"].evaluate(tmp_path / "in")
    assert held == [0] and not any((tmp_path / "tmp").iterdir())


def test_what_a_killed_command_unpacked_is_cleared_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with temporary_unpack_folder() as running:
        if not (child := os.fork()):
            with temporary_unpack_folder() as folder:
                (folder / "patient.png").write_bytes(b"pixels")
                os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(child, 0)
        assert len(list(tmp_path.rglob("patient.png"))) == 1
        with temporary_unpack_folder():
            assert running.is_dir() and not list(tmp_path.rglob("patient.png"))
    assert not any(tmp_path.iterdir())


def test_raw_data_inside_the_workspace_stays_out_of_git(study, shell):
    root = study.workspace.root
    write_samples(root / "data", "png", NAMES[:1]).to_csv(root / "data" / "list.csv", index=False)
    study.add("inside", root / "data" / "list.csv")
    staged = shell("git", "add", "--all", "--dry-run", cwd=root)
    assert ".png" not in staged and "list.csv" not in staged
    assert "inside.json" in shell("git", "ls-files", cwd=root)
