"""Splits, sample order and augmentation."""

from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from small import settings_with
from torchvision.transforms.v2 import functional

from histodg.algorithms.distributed import World
from histodg.errors import UserError
from histodg.planning.specs import plan_runs
from histodg.shards.index import Location, read_index
from histodg.shards.reader import open_reader
from histodg.shards.splits import split_domain
from histodg.stain.augmenters import RandStainNA, StainAug
from histodg.training.augmentation.protocol import jitter_colour
from histodg.training.order import WINDOW_SHARDS, DomainOrder
from histodg.training.patches.rows import PatchRows

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)


@pytest.mark.slow
@seeded
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 7)), min_size=6), st.integers(0, 5))
def test_a_split_keeps_known_patients_whole_and_trains_on_every_class(patches, trial):
    labels, numbers = np.array(patches).T
    groups = np.where(numbers == 0, "", numbers.astype(str))
    assume((groups != "").any())
    try:
        split = split_domain("d", labels, groups, "group", 0.2, trial)
    except UserError:
        # Only where every patient is the sole known one of some class.
        known = groups != ""
        of_class = [set(groups[known & (labels == label)]) for label in set(labels)]
        assert all({patient} in of_class for patient in set(groups[known]))
        return
    assert set(labels[~split.aside]) == set(labels)
    assert "" not in groups[split.aside]
    assert not set(groups[split.aside]) & set(groups[~split.aside])
    assert bool(split.warning) == (set(labels[split.aside]) != set(labels))


@pytest.mark.parametrize("by", ["group", "patch"])
def test_each_trial_sets_another_fifth_aside(by):
    labels, groups = np.arange(1000) % 2, (np.arange(1000) // 20).astype(str)
    splits = [split_domain("d", labels, groups, by, 0.2, trial) for trial in (0, 1, 0)]
    assert [split.aside.sum() for split in splits] == [200] * 3
    assert np.array_equal(splits[0].aside, splits[2].aside)
    assert not np.array_equal(splits[0].aside, splits[1].aside)
    assert (splits[0].warning is None) == (by == "group")


def test_only_a_domain_without_any_known_patient_is_split_by_patch():
    labels = np.array([0, 0, 1, 1])
    assert "not known" in split_domain("d", labels, np.array([""] * 4), "group", 0.2, 0).warning
    with pytest.raises(UserError, match="too few patients"):
        split_domain("d", labels, np.array([*"aabb"]), "group", 0.2, 0)


@seeded
@given(st.integers(1, 60), st.integers(2, 17), st.integers(1, 9))
def test_each_epoch_takes_each_patch_once_whichever_step_comes_first(count, size, per_shard):
    rows = 100 + np.arange(count)
    forward, backward = (DomainOrder(rows, rows % 2, rows // per_shard, size, 7) for _ in "12")
    steps = range(-(-2 * count // size))
    taken = np.concatenate([forward.batch(step) for step in steps])
    assert np.array_equal(taken, np.concatenate([backward.batch(s) for s in steps[::-1]][::-1]))
    assert sorted(taken[:count]) == sorted(taken[count : 2 * count]) == rows.tolist()


def test_reads_stay_within_a_window_of_shards():
    rows = np.arange(400)
    shards = DomainOrder(rows, rows % 2, rows // 20, 400, 0).batch(0) // 20
    assert all(len(set(part)) == WINDOW_SHARDS for part in shards.reshape(-1, 20 * WINDOW_SHARDS))


def test_balanced_batches_hold_the_classes_equally_and_in_no_fixed_position():
    rows = np.arange(100)
    labels = (rows < 10).astype(int)
    order = DomainOrder(rows, labels, rows // 25, 7, 0, balance=True)
    taken = np.array([order.batch(step) for step in range(40)])
    assert set(labels[taken].sum(axis=1)) == {3, 4}
    assert labels[taken].mean() == 0.5
    assert set(taken.ravel()) == set(rows)
    assert labels[taken].std(axis=0).min() > 0.4


def run_data(workspace, augmenter, world=None, workers=0):
    index = read_index(Location.of(workspace, "demo"))
    spec = plan_runs(settings_with(), workspace)[0]
    return PatchRows(spec, index, open_reader(index), augmenter, world or World(), workers)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "workers"), [(2, 0), (3, 2), (7, 0)])
def test_batches_are_the_same_for_any_ranks_and_workers(packed, ranks, workers):
    whole = list(run_data(packed, StainAug()).batches(range(4)))[2:]
    shares = [
        list(run_data(packed, StainAug(), World(rank, ranks), workers).batches(range(2, 4)))
        for rank in range(ranks)
    ]
    for step, (pixels, labels) in enumerate(whole):
        assert torch.equal(pixels, torch.cat([share[step][0] for share in shares], dim=1))
        assert all(torch.equal(labels, share[step][1]) for share in shares)


def test_training_reads_neither_validation_nor_held_out_patches(packed, monkeypatch):
    rows = []
    reader = type(open_reader(read_index(Location.of(packed, "demo"))))
    read = reader.read
    monkeypatch.setattr(reader, "read", lambda self, row: rows.append(row) or read(self, row))
    data = run_data(packed, RandStainNA())
    list(data.batches(range(15)))
    assert set(rows) == {row for d in ("site_b", "site_c") for row in data.training_rows(d)}
    assert not data.aside[rows].any()


@pytest.mark.parametrize("hue", [-0.2, 0, 0.15])
def test_colour_jitter_is_torchvision_s(packed, hue):
    """Its ColorJitter takes the steps in any order, and clips after each. Ours clips once, which
    is the order that takes first whichever of brightness and saturation cannot overflow."""
    image = run_data(packed, None).reader.image(0)
    for brightness, saturation in product((0.5, 1, 1.3), (0.2, 0.3, 1, 1.5)):
        steps = [
            partial(functional.adjust_brightness, brightness_factor=brightness),
            partial(functional.adjust_saturation, saturation_factor=saturation),
        ]
        first, second = steps[::-1] if brightness > 1 else steps
        expected = functional.adjust_hue(
            second(first(torch.tensor(image).permute(2, 0, 1) / 255)), hue
        )
        found = jitter_colour(image, brightness, saturation, hue)
        assert np.abs(found - 255 * expected.permute(1, 2, 0).numpy()).mean() < 1.5
