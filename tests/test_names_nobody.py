"""What is handed on holds no patient's id or hash of one, no file's name and no absolute path."""

import hashlib
import io
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
from PIL import Image
from small import REPOSITORY, use_tiny

from histodg import Study, load_model

SITES = ("north", "south", "west")
MARK = "QZXJ"
"""Every patient's id, and every file's and folder's name, holds this."""


def write_cohort(folder, suffix):
    """Write twelve patients a site, with two files each, and one file that is broken."""
    random, rows = np.random.default_rng(0), ["path,domain,label,patient"]
    folder.mkdir(parents=True)
    for number in range(len(SITES) * 24):
        patient, label = f"{MARK}-{number // 2:03}", number // 2 % 2
        file = folder / f"{patient}-{number % 2}.{suffix}"
        if suffix == "png":
            pixels = random.integers(60, 160, (16, 16, 3)) + np.array([0, 50 * label, 40])
            Image.fromarray(pixels.astype(np.uint8)).save(file)
        else:
            np.save(file, random.normal(label, size=(4, 6)).astype(np.float32))
        rows.append(f"{file.name},{SITES[number // 24]},{('normal', 'tumor')[label]},{patient}")
    (folder / "local.csv").write_text("\n".join([rows[0], *rows[-24:]]))
    (folder / f"{MARK}-999.{suffix}").write_text("cut off")
    rows.append(f"{MARK}-999.{suffix},north,tumor,{MARK}-999")
    (folder / "labels.csv").write_text("\n".join(rows))
    return folder


def unpacked(name, content):
    """Yield a file's content and, as TorchScript compresses its parts, each member of a zip."""
    yield name, name.encode() + content
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            for member in archive.namelist():
                yield f"{name}/{member}", archive.read(member)


def git_objects(root):
    """Yield all that git holds: staged files, commits and experiments."""

    def git(*words):
        return subprocess.run(["git", *words], cwd=root, capture_output=True, check=True).stdout

    git("add", "--all")
    for line in git("ls-files").decode().splitlines():
        yield f"git: {line}", line.encode() + git("show", f":{line}")
    yield "git's objects", git("cat-file", "--batch-all-objects", "--batch")


@pytest.mark.slow
def test_models_exports_pages_and_git_name_nobody(tmp_path, monkeypatch, one_worker):
    home = tmp_path / f"home-{MARK}"
    study = Study.create(home / "study")
    root = study.workspace.root
    monkeypatch.chdir(root)
    # Raw files may lie inside the workspace or outside it, and so may weights.
    cohorts = {
        "patches": write_cohort(root / "raw", "png"),
        "bags": write_cohort(home / "features", "npy"),
    }
    weights = home / "weights" / "test_resnet"
    weights.mkdir(parents=True)
    network = timm.create_model("test_resnet")
    safetensors.torch.save_file(network.state_dict(), weights / "model.safetensors")
    config = {"architecture": "test_resnet", "pretrained_cfg": network.pretrained_cfg}
    (weights / "config.json").write_text(json.dumps(config))
    # The user typed that path, and keeps it out of git by giving it on the command line.
    use_tiny(root, algorithms=["ERM"], **{"train.frozen": True, "train.steps": 20})
    settings = {"train.backbone": str(weights)}

    handed_on = []
    for name, folder in cohorts.items():
        out = root / f"out-{name}"
        study.add(name, folder / "labels.csv", skip_unreadable=True, synthetic=True)
        study.inspect(name)
        study.sweep(datasets=[name], workers=1)
        study.report(datasets=name, out=out / "report")
        test_site = {"domains.test": ["west"]}
        model = study.fit(
            "ERM", dataset=name, settings=settings | test_site, out=out / "model.safetensors"
        )
        study.predict(
            model,
            folder / "local.csv",
            out=out / "scores.csv" if name == "patches" else out / "scores",
        )
        study.evaluate(model, folder / "local.csv", out=out / "evaluation")
        study.calibrate(model, folder / "local.csv", out=out / "local.safetensors")
        handed_on += [*out.glob("*.safetensors"), *(out / "report").rglob("*.*")]
        handed_on += [f for f in (out / "evaluation").rglob("*.*") if f.suffix != ".csv"]
    calibrated = load_model(root / "out-patches" / "local.safetensors")
    calibrated.export(to="onnx", out=root / "exports" / "local.onnx")
    calibrated.export(to="wsinfer", out=root / "exports" / "wsinfer", patch_mpp=0.5)
    handed_on += (root / "exports").rglob("*.*")

    found = [
        part
        for file in handed_on
        if file.is_file()
        for part in unpacked(str(file.relative_to(root)), file.read_bytes())
    ]
    found += git_objects(root)
    assert {".html", ".safetensors", ".onnx", ".pt"} <= {Path(name).suffix for name, _ in found}
    assert any(name.startswith("git: data/sources") for name, _ in found)

    words = [
        MARK + "-",
        "home-" + MARK,
        str(tmp_path),
        str(REPOSITORY),
        sys.prefix,
        "site-packages",
    ]
    for patient in (f"{MARK}-000", f"{MARK}-030"):
        for spelling in (patient, patient.lower(), patient.lower().replace("-", "")):
            for algorithm in ("md5", "sha1", "sha256"):
                words.append(hashlib.new(algorithm, spelling.encode()).hexdigest()[:12])
    pattern = re.compile("|".join(map(re.escape, words)).encode(), re.IGNORECASE)
    assert {name: hit[0] for name, content in found if (hit := pattern.search(content))} == {}

    # A keyed or binary hash would not be found as text, but it would change with the ids.
    for name, folder in cohorts.items():
        with safetensors.safe_open(root / f"out-{name}" / "local.safetensors", "pt") as file:
            tensors = [file.get_tensor(key) for key in file.keys()]  # noqa: SIM118
        assert all(tensor.is_floating_point() or tensor.numel() == 1 for tensor in tensors), folder
