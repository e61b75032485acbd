"""`histodg.Study`, and the examples of docs/guides/python.md."""

import html
import importlib.metadata
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import webdataset
from small import REPOSITORY, use_tiny
from test_tutorial import write_patches
from torch.utils.data import DataLoader

import histodg
from histodg.cli import app
from histodg.shards.index import Location, read_index
from histodg.shards.loader import web_dataset
from histodg.shards.reader import open_reader


def test_importing_histodg_and_naming_a_study_loads_nothing_heavy():
    script = "import sys, histodg; histodg.Study; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "numpy", "pandas", "pydantic", "dvc"} & set(loaded)


def test_every_name_at_the_root_can_be_imported():
    assert all(getattr(histodg, name).__name__ == name for name in histodg.__all__)
    assert histodg.__version__ == importlib.metadata.version("histodg")


def test_a_dataset_is_named_once(tmp_path):
    study = histodg.Study.create(tmp_path / "study")
    with pytest.raises(histodg.UserError, match="Did you mean 'demo'"):
        study.fit("ERM", dataset="dmo")
    with pytest.raises(histodg.UserError, match="named twice"):
        study.fit("ERM", dataset="demo", settings={"dataset": "demo_small"})


def test_every_command_is_a_method():
    names = {command.callback.__name__ for command in app.registered_commands}
    assert {name for name in names if not hasattr(histodg.Study, name)} == {"init"}


def test_wrong_input_raises_a_user_error(tmp_path):
    with pytest.raises(histodg.UserError, match="not a histodg workspace"):
        histodg.Study(tmp_path)
    study = histodg.Study.create(tmp_path / "study")
    for options, message in [
        ({"algorithms": "CORL"}, "Did you mean 'CORAL'"),
        ({"algorithm": ["ERM"]}, "Did you mean 'algorithms'"),
        ({"settings": {"train.step": 3}}, "Did you mean 'train.steps'"),
        ({"compare": {"train.backbone": "tiny"}}, "Give a list"),
        ({"trials": 0}, "sweep.trials cannot be 0"),
        ({"workers": 0}, "workers must be"),
    ]:
        with pytest.raises(histodg.UserError, match=message):
            study.sweep(**options)
    with pytest.raises(histodg.UserError, match="Did you mean 'demo'"):
        study.shards("dmo")


def test_settings_may_be_any_plain_python_values(tmp_path):
    study = histodg.Study.create(tmp_path / "study")
    settings = {
        "train.steps": np.int64(7),
        "domains.test": ("site_a",),
        "train.ssl_weights": tmp_path,
    }
    assert "Steps: 7." in study.plan(algorithms="ERM", settings=settings)
    assert "3 experiments" in study.plan(
        algorithms="ERM", compare={"hparams.lr": np.logspace(-4, -2, 3)}
    )


def pairs_of(dataset):
    return [(np.asarray(image).tobytes(), int(label)) for image, label in dataset]


@pytest.fixture
def index(packed):
    return read_index(Location.of(packed, "demo"))


def test_shards_give_each_patch_of_a_domain_with_its_label(packed, index):
    dataset, reader = web_dataset(index, packed, ["site_b"]), open_reader(index)
    rows = index.patches[index.patches.domain == "site_b"]
    assert type(dataset) is webdataset.WebDataset
    assert pairs_of(dataset) == [
        (reader.image(n).tobytes(), row.label) for n, row in rows.iterrows()
    ]
    with pytest.raises(histodg.UserError, match="Did you mean 'site_b'"):
        web_dataset(index, packed, ["sit_b"])


def test_shards_open_under_any_folder_name_and_no_domain_is_not_all(packed, index, tmp_path):
    (tmp_path / "study #2?").symlink_to(index.location.shards)
    moved = replace(index, location=replace(index.location, shards=tmp_path / "study #2?"))
    assert pairs_of(web_dataset(moved, packed, ["site_a"])) == pairs_of(
        web_dataset(index, packed, ["site_a"])
    )
    with pytest.raises(histodg.UserError, match="at least one domain"):
        web_dataset(index, packed, [])


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "loaders"), [(2, 0), (3, 2), (8, 0)])
def test_ranks_get_equal_and_separate_shares(packed, index, monkeypatch, ranks, loaders):
    whole, shares = pairs_of(web_dataset(index, packed, ["site_a"], np.array)), []
    for rank in range(ranks):
        dataset = web_dataset(index, packed, ["site_a"], np.array)
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(ranks))
        shares.append(pairs_of(DataLoader(dataset, batch_size=None, num_workers=loaders)))
    assert {len(share) for share in shares} == {len(whole) // ranks}
    assert sorted(pair for share in shares for pair in share) == sorted(
        whole[: len(whole) // ranks * ranks]
    )


@pytest.mark.slow
def test_the_examples_run_from_outside_the_workspace(tmp_path, monkeypatch):
    write_patches(tmp_path)
    for domain, name in [("site_a", "graz"), ("site_b", "leeds")]:
        (tmp_path / "patches" / domain).rename(tmp_path / "patches" / name)
    monkeypatch.chdir(tmp_path)
    text, names = (REPOSITORY / "docs" / "guides" / "python.md").read_text("utf-8"), {}
    names |= {"use_tiny": use_tiny, "short": {"train.steps": 40}}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        # The default backbone would be a download.
        example = example.replace(
            "study.add(", "use_tiny(study.workspace.root, **short)\nstudy.add("
        )
        exec(example, names)

    study, report = names["study"], names["report"]
    assert set(report.scores.algorithm) >= {"ERM", "CORAL"}
    assert "chance" in report.verdict and "<table" in html.unescape(report._repr_html_())
    assert names["images"].shape[1:] == (3, 40, 40)
    assert [each.recorded for each in study.status().experiments] == [True, True]
    assert list(names["evaluation"].scores.domain) == [
        *("graz", "leeds", "site_c"),
        *("average", "overall", "pooled"),
    ]
    scored = study.predict(histodg.load_model("model.safetensors"), "new_patches").table
    assert len(scored) == 40 and scored.p_tumor.between(0, 1).all()
