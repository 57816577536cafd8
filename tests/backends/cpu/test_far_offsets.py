"""Offsets past 2^32 elements, cheaply: small views whose elements lie far apart in sparse memory."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import voxelith as vx
from tests.ops.test_ops import assert_close, listed, make, run_both_ways
from tests.support.helpers import sparse_zeros
from tests.support.samples import SAMPLES

FAR = 2**32 + 12345


def scattered(array, axis=0):
    """A copy that spans more than 2^32 elements along one axis."""
    if not array.size or array.ndim <= axis or array.shape[axis] == 1:
        return array.copy()
    strides = list(np.ascontiguousarray(array).strides)
    strides[axis] = -(-FAR // (array.shape[axis] - 1)) * array.itemsize
    view = as_strided(sparse_zeros([FAR + 2 * array.size], array.dtype), array.shape, strides)
    view[...] = array
    return view


@pytest.mark.parametrize("name", [name for name in SAMPLES if name != "labels"])
@pytest.mark.one_in(4)
def test_every_operator(name):
    sample = SAMPLES[name][0]
    arrays = make(sample, np.float32)
    for axis in (0, arrays[0].ndim - 1):
        want, *_ = run_both_ways(sample, arrays, np.float32, lambda x, axis=axis: scattered(x, axis))
    if hasattr(sample.ours, "func") and name != "split":
        assert_close(listed(sample.ours(*arrays, out=scattered(np.zeros_like(want[0])))), want, np.float32)


def test_boxes_at_the_far_end_of_a_long_axis():
    x = sparse_zeros((1, 1, 2, FAR), np.float32)
    x[0, 0, 1, -4:] = [1, 3, 2, 7]
    assert vx.roi_pool(x, [[0, FAR - 4, 0, FAR - 1, 1]], (1, 2)).ravel().tolist() == [3, 7]
    y = vx.roi_align(x, [[0, FAR - 3.25, 1, FAR - 1.25, 2]], (1, 2), sampling_ratio=1, aligned=True)
    assert y.ravel().tolist() == [2.5, 2.25]


def test_indices_and_slices_past_2_to_the_32():
    x = sparse_zeros((1, 1, 2, FAR), np.float32)
    x[0, 0, 1, -1] = 5
    y, indices = vx.max_pool(x, 2, stride=(1, FAR - 2), return_indices=True)
    assert (y.ravel().tolist(), indices.ravel().tolist()) == ([0, 5], [0, x.size - 1])
    assert vx.slice(x, FAR - 2, dim=3).ravel().tolist() == [0, 0, 0, 5]
    assert vx.conv(x, np.float32([[[[1, 2], [3, 4]]]]), dilation=(1, FAR - 1)).item() == 20
