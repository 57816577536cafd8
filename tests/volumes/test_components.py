"""Cleaning up labels, against SciPy on whole arrays."""

import tracemalloc
from itertools import permutations

import numpy as np
import pytest
from scipy import ndimage

from voxelith.volumes import components, connectivity
from voxelith.volumes.arrays.pieces import Mapped
from voxelith.volumes.arrays.scratch import MemoryOrScratch, Scratch
from voxelith.volumes.components import cleaning_bytes, filled_holes, largest_components


@pytest.fixture
def room(tmp_path):
    with Scratch(tmp_path) as scratch:
        yield MemoryOrScratch(scratch, lambda size: size <= 2000)


def expected_largest(labels, background):
    result = labels.copy()
    for label in set(np.unique(labels)) - {background}:
        numbers, _ = ndimage.label(np.ascontiguousarray(labels == label), np.ones((3, 3, 3)))
        result[(numbers > 0) & (numbers != 1 + np.bincount(numbers.ravel())[1:].argmax())] = background
    return result


def expected_filled(labels, background):
    plane = labels.squeeze() if labels.shape.count(1) == 1 else labels
    result, smallest = plane.copy(), np.full(plane.shape, np.inf)
    for label in sorted(set(np.unique(plane)) - {background}):
        numbers, _ = ndimage.label(ndimage.binary_fill_holes(plane == label) & (plane != label))
        sizes = np.bincount(numbers.ravel())[numbers]
        wins = (numbers > 0) & (plane == background) & (sizes < smallest)
        result[wins], smallest[wins] = label, sizes[wins]
    return result.reshape(labels.shape)


def random_labels(rng):
    """Noise, with hollow boxes that nest and cut each other."""
    shape = rng.permutation([rng.choice([1, 2, 9, 12]), *rng.integers(1, 20, 2)])
    values = rng.permutation(np.array([0, 1, 2, 7, 2**32 - 1], np.uint32))
    labels = rng.choice(values, shape, p=rng.dirichlet([2, 1, 0.5, 0.3, 0.3]))
    for margin in range(rng.integers(5)):
        box = labels[tuple(slice(margin + rng.integers(2), n - margin) if n > 1 else slice(1) for n in shape)]
        inside = box[tuple(slice(1, -1) if n > 1 else slice(1) for n in shape)]
        kept = inside.copy()
        box[...], inside[...] = rng.choice(values[1:]), kept
    return labels, int(values[0])


@pytest.mark.parametrize("slab", [1, 60, 500, 1 << 18])
@pytest.mark.parametrize(
    ("clean", "expected"), [(largest_components, expected_largest), (filled_holes, expected_filled)]
)
@pytest.mark.one_in(4)
def test_random_volumes_agree_with_scipy(clean, expected, slab, room, monkeypatch):
    monkeypatch.setattr(connectivity, "SLAB_VOXELS", slab)
    monkeypatch.setattr(connectivity, "_KEPT_BYTES", 5000)
    rng, changed = np.random.default_rng(slab), 0
    for _ in range(30):
        monkeypatch.setattr(components, "_MOST_LABELS", rng.choice([1, 2, 100]))
        labels, background = random_labels(rng)
        order = rng.permutation(3)
        stored = labels[::-1].transpose(order).copy().transpose(np.argsort(order))[::-1]
        stored.flags.writeable = False
        given = Mapped(stored, lambda piece, _: piece, stored.dtype) if rng.integers(2) else stored
        result = clean(given, background, room)
        np.testing.assert_array_equal(result, expected(labels, background), strict=True)
        changed += (result != labels).any()
    assert changed > 5


@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_a_tie_goes_to_the_first_in_index_order(order, room):
    labels = np.zeros((5, 5, 5), np.uint8).transpose(order)
    labels[0, 4, 4] = labels[2, 0, 4] = labels[4, 4, 0] = 3
    assert np.argwhere(largest_components(labels, 0, room)).tolist() == [[0, 4, 4]]


@pytest.mark.parametrize(("outer", "inner"), [(1, 2), (2, 1)])
def test_the_innermost_label_fills_a_nested_hole(outer, inner, room):
    def shells(*values):
        labels = np.full((1, 1, 1), values[0], np.uint8)
        for value in values[1:]:
            labels = np.pad(labels, 1, constant_values=value)
        return labels

    filled = filled_holes(shells(9, 0, inner, 0, outer, 0), 0, room)
    np.testing.assert_array_equal(filled, shells(9, inner, inner, outer, outer, 0))


@pytest.mark.parametrize("clean", [largest_components, filled_holes])
@pytest.mark.parametrize("shape", [(0, 3, 3), (1, 1, 1), (4, 4, 4)])
def test_a_volume_without_labels_stays_so(clean, shape, room):
    np.testing.assert_array_equal(clean(np.zeros(shape, np.uint8), 0, room), np.zeros(shape, np.uint8), strict=True)


@pytest.mark.parametrize("clean", [largest_components, filled_holes])
@pytest.mark.parametrize("shape", [(12, 256, 256), (24, 60, 60)])
@pytest.mark.parametrize("pattern", ["noise", "chequered", "striped", "apart"])
@pytest.mark.one_in(4)
def test_memory_stays_within_the_bound(clean, shape, pattern, room, rng, monkeypatch):
    if shape[0] == 24:  # A plane is then larger than a slab, as in a huge volume.
        monkeypatch.setattr(connectivity, "SLAB_VOXELS", 1000)
        monkeypatch.setattr(connectivity, "_KEPT_BYTES", 50_000)
    i, j, k = np.indices(shape)
    patterns = {"noise": rng.integers(0, 3, shape), "chequered": (i + j + k) % 2, "striped": k % 2}
    labels = (1 + patterns.get(pattern, i % 2 * 4 + j % 2 * 2 + k % 2)).astype(np.uint32)
    tracemalloc.start()
    try:
        clean(labels, 0, MemoryOrScratch(room.scratch, lambda _: True))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < cleaning_bytes(shape, labels.dtype)


def test_the_bound_follows_the_cross_section():
    assert cleaning_bytes((256, 256, 256), np.uint8) < 80e6
    assert cleaning_bytes((512, 1_000_000, 512), np.uint8) == cleaning_bytes((512, 100_000, 512), np.uint8) < 100e6
