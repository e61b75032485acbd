"""Decoding each patch once, loader processes, and the size of scoring batches."""

import multiprocessing
import os
import pickle
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from small import result_of, settings_with, train, with_own_store

from histodg.algorithms.distributed import World
from histodg.errors import UserError
from histodg.planning.specs import plan_runs
from histodg.shards.index import Location, read_index
from histodg.shards.reader import Reader, open_reader
from histodg.stain.augmenters import StainAug
from histodg.training import evaluation
from histodg.training.frozen import features as patch_features
from histodg.training.loop import Trainer
from histodg.training.machine_use import MachineUse
from histodg.training.patches import feed as patch_feed
from histodg.training.patches.cache import PatchCache
from histodg.training.patches.rows import PatchRows
from histodg.training.runner import Runner

PATCHES, PATCH_GB = 210, 24 * 24 * 3 / 1e9


@pytest.fixture
def decodes(monkeypatch, tmp_path):
    """Gives the process and the row of each decode so far, in forked loaders too."""
    log, image = tmp_path / "decodes", Reader.image
    log.touch()

    def noting(self, row):
        with log.open("a") as file:
            file.write(f"{os.getpid()} {row}\n")
        return image(self, row)

    monkeypatch.setattr(Reader, "image", noting)
    return lambda: [tuple(map(int, line.split())) for line in log.read_text().splitlines()]


def run_data(workspace, cache=None, on_device=True, workers=0, number=0, world=None):
    index = read_index(Location.of(workspace, "demo"))
    spec, reader = plan_runs(settings_with(), workspace)[number], open_reader(index)
    world = world or World()
    return PatchRows(spec, index, reader, StainAug(), world, workers, on_device, cache=cache)


def cache_of(patches):
    return PatchCache(MachineUse(cache_gb=(patches + 0.5) * PATCH_GB))


def assert_same(found, expected):
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("where", "workers"), [("host", 0), ("device", 0), ("device", 2)])
def test_a_worker_decodes_each_patch_once_for_all_its_runs(packed, decodes, where, workers):
    loading = {"augment_on": where, "loader_workers": workers, "steps": 14, "eval_every": 7}
    settings = settings_with(algorithms=["RandStainNA"], train=loading)
    runner = Runner(settings, packed, World())
    for spec in plan_runs(settings, packed)[:2]:
        runner.train(spec)
    assert sorted(row for _, row in decodes()) == list(range(PATCHES))


@pytest.mark.slow
@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("room", "workers"), [(1, 0), (60, 2), (PATCHES, 0)])
def test_the_budget_changes_no_sample(packed, on_device, room, workers):
    cache, steps = cache_of(room), range(25)
    for number in (0, 1):
        plain = run_data(packed, None, on_device, number=number)
        with closing(run_data(packed, cache, on_device, workers, number)) as data:
            assert_same(data.batches(steps), map(plain.batch, steps))
            groups = list(plain.rows.values())
            expected = [torch.tensor(np.stack([*map(plain.reader.image, g)])) for g in groups]
            assert_same(data.unaugmented(groups), expected)


@pytest.mark.slow
@pytest.mark.parametrize("on_device", [False, True])
def test_runs_that_take_turns_on_one_cache_get_their_own_samples(packed, on_device):
    cache, steps = cache_of(100), range(20)
    with closing(run_data(packed, cache, on_device, 1)) as first:
        list(first.batches(steps))
        batches = first.batches(steps)
        found = [next(batches)]
        list(run_data(packed, cache, on_device, number=1).batches(steps))
        assert_same([*found, *batches], map(run_data(packed, None, on_device).batch, steps))


@pytest.mark.slow
@pytest.mark.parametrize("where", ["host", "device"])
def test_validation_comes_first_within_the_budget(packed, decodes, where):
    data = run_data(packed)
    validation = np.concatenate([*map(data.validation_rows, data.spec.training_domains)])
    room = {"cache_gb": (len(validation) + 0.5) * PATCH_GB, "steps": 24, "eval_every": 8}
    train(packed, train={"augment_on": where, **room})
    counts = Counter(row for _, row in decodes())
    assert {counts[row] for row in validation} == {1}
    assert min(counts[row] for row in data.training_rows("site_b")) >= 2


def test_loaders_last_for_the_run_and_end_with_it(packed, decodes, tmp_path):
    before = set(multiprocessing.active_children())
    record, _ = train(packed, train={"loader_workers": 1, "cache_gb": 0})
    assert len({process for process, _ in decodes()}) == 2  # One trains, and one scores.
    assert set(multiprocessing.active_children()) == before
    assert result_of(record) == result_of(train(with_own_store(packed, tmp_path / "kept"))[0])


def test_loaders_that_nobody_refers_to_end_without_a_search_for_garbage(packed):
    before, data = set(multiprocessing.active_children()), run_data(packed, workers=1)
    list(data.batches(range(3)))
    assert set(multiprocessing.active_children()) > before
    del data
    assert set(multiprocessing.active_children()) == before


def test_closing_ends_the_loaders_of_an_unfinished_run(packed):
    before, data = set(multiprocessing.active_children()), run_data(packed, workers=1)
    batches = data.batches(range(50))
    next(batches)
    data.close()
    assert set(multiprocessing.active_children()) == before


@pytest.mark.slow
def test_an_automatic_budget_gives_way_to_a_run_that_needs_the_memory(
    packed, tmp_path, monkeypatch, capsys
):
    on_device, validate = {"augment_on": "device"}, Trainer._validate
    expected, _ = train(with_own_store(packed, tmp_path / "roomy"), train=on_device)

    def crowded(self, step, *rest):
        if step == 4 and self.data._feed.kept.capacity:
            raise torch.OutOfMemoryError
        return validate(self, step, *rest)

    monkeypatch.setattr(Trainer, "_validate", crowded)
    with pytest.raises((torch.OutOfMemoryError, UserError)):
        train(packed, train={**on_device, "cache_gb": 1})
    assert result_of(train(packed, train=on_device)[0]) == result_of(expected)
    assert "no longer kept" in capsys.readouterr().err


def test_a_rank_without_samples_gets_an_empty_batch(packed):
    shares = [run_data(packed, cache_of(9), world=World(rank, 7)) for rank in range(7)]
    batches = [data.batch(0) for data in shares]
    found = [
        d.augmented(b[0].flatten(0, 1), b[2].flatten(0, 1))
        for d, b in zip(shares, batches, strict=True)
    ]
    assert sorted(map(len, found)) == [0, 0, 2, 2, 2, 2, 2]
    assert torch.cat([b[2] for b in batches], 1).equal(run_data(packed).batch(0)[2])


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
def test_loading_can_be_sent_to_a_process_that_is_not_forked(packed, tmp_path, monkeypatch, frozen):
    changes = {"algorithms": ["StainAug+ScannerAug"], "train": {"frozen": frozen, "views": 1}}
    expected, _ = train(with_own_store(packed, tmp_path / "forked"), **changes)
    loaders = patch_feed.Loaders
    monkeypatch.setattr(
        patch_feed, "Loaders", lambda load, *rest: loaders(pickle.loads(pickle.dumps(load)), *rest)
    )
    assert result_of(train(packed, **changes)[0]) == result_of(expected)


@pytest.mark.parametrize(("method", "cache_gb"), [("StainAug", 0), ("RandStainNA", None)])
def test_embedding_decodes_a_patch_once_for_all_views(packed, decodes, method, cache_gb):
    settings = settings_with(algorithms=[method], train={"frozen": True, "cache_gb": cache_gb})
    runner = Runner(settings, packed, World())
    for spec in plan_runs(settings, packed):
        # RandStainNA has two views in the colours of each of the two training domains.
        assert len(runner.embed(spec)) == 3 + 2 * (4 if method == "RandStainNA" else 3)
    assert sorted(row for _, row in decodes()) == list(range(PATCHES))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["ERM", "RandStainNA", "ScannerAug"])
def test_views_made_on_the_device_in_large_batches_are_the_host_s(
    packed, tmp_path, monkeypatch, method
):
    def embedded(where):
        changes = {"frozen": True, "views": 2, "augment_on": where}
        settings = settings_with(algorithms=[method], train=changes)
        runner = Runner(settings, with_own_store(packed, tmp_path / where), World())
        return runner.embed(plan_runs(settings, packed)[0])

    expected = embedded("host")
    monkeypatch.setattr("histodg.embedding.embedder.batch_size_on", lambda device, side: 128)
    monkeypatch.setattr(patch_features, "ROWS_ON_DEVICE", 1)
    for part, features in embedded("device").items():
        plain = next(f for p, f in expected.items() if p.domain == part.domain and not p.view)
        change = (expected[part] - plain).norm()
        assert (features - expected[part]).norm() <= 0.1 * change + 1e-4
        assert (change > 0) == (part.view > 0)


@pytest.mark.parametrize(("rule", "sizes"), [("ERM", [64, 6]), ("MTL", [16, 16, 16, 16, 6])])
def test_scoring_joins_groups_unless_the_rule_s_predictions_depend_on_them(
    packed, monkeypatch, rule, sizes
):
    monkeypatch.setattr(evaluation, "GROUP_SIZE", 16)
    settings = settings_with(algorithms=[rule], train={"frozen": True})
    trainer, _ = Runner(settings, packed, World()).prepare(plan_runs(settings, packed)[0])
    evaluator, predict, seen = trainer.evaluator, trainer.evaluator.predict, []
    evaluator.predict = lambda samples: seen.append(len(samples)) or predict(samples)
    joined = evaluator.held_out()["site_a"]
    assert seen == sizes
    trainer.data.scored_at_once = 0
    np.testing.assert_allclose(joined, evaluator.held_out()["site_a"], atol=1e-6)
