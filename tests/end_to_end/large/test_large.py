"""Tensors past 2^31 and 2^32 elements, with marked values at the far end. `make test-large` runs these.

Every result is checked whole: at its marks, and for the number of elements that differ from the background.
"""

import numpy as np
import pytest

import voxelith as vx
from tests.support.helpers import reference_conv, sparse_zeros

LONG = 2**31 + 1000


def count(array, background=0):
    """Of the elements that are not the background."""
    bits = array.reshape(-1).view(f"u{array.itemsize}")
    plain = np.array(background, array.dtype).view(bits.dtype)
    return sum(np.count_nonzero(bits[start : start + 2**24] != plain) for start in range(0, bits.size, 2**24))


def ones_like(y):
    return np.broadcast_to(np.ones((), y.dtype), y.shape)


def test_max_pool_of_a_volume_of_2_to_the_32():
    x = sparse_zeros((1, 1, 4096, 1024, 1024), np.float16)
    x[0, 0, -1, -1, -1] = 9
    x[0, 0, -1, -2, -3] = x[0, 0, -1, -1, -4] = 5  # a tie
    y = vx.max_pool(x, 2)
    assert y.shape == (1, 1, 2048, 512, 512) and y[0, 0, -1, -1, -2:].tolist() == [5, 9] and count(y) == 2
    del y
    y, pullback = vx.vjp(lambda x: vx.max_pool(x, 2), x)
    assert count(y) == 2
    y += 1
    (dx,) = pullback(y)
    assert dx[0, 0, -1, -2:, -4:].tolist() == [[0, 6, 0, 0], [0, 0, 0, 10]] and not dx[0, 0, -2, -2:, -4:].any()
    assert count(dx) == y.size and count(np.ascontiguousarray(dx[..., ::2, ::2, ::2]), 1) == 2


def test_indices_past_2_to_the_32():
    x = sparse_zeros((1, 1, 4100, 1024, 1024), np.uint8)
    x[0, 0, -1, -1, -2] = 7
    assert vx.max_pool(x, 4, return_indices=True)[1][0, 0, -1, -1, -1] == x.size - 2
    assert vx.global_max_pool(x, return_indices=True)[1].item() == vx.argmax(x).item() == x.size - 2
    assert vx.sum(x).item() == 7


def test_roi_pool_of_an_image_of_2_to_the_32():
    x = sparse_zeros((1, 1, 65536, 65536), np.float16)
    x[0, 0, -1, -1], x[0, 0, -2, -5], x[0, 0, -1, -6] = 9, 5, 5
    boxes = np.array([[0, 65530, 65530, 65535, 65535], [0, 0, 0, 65535, 65535]], np.float32)
    y, pullback = vx.vjp(lambda x: vx.roi_pool(x, boxes, 2), x)
    assert y[:, 0].tolist() == [[[0, 0], [5, 9]], [[0, 0], [0, 9]]]
    (dx,) = pullback(np.arange(1, 9, dtype=np.float16).reshape(y.shape))
    marks = {(-6, -6): 1, (-6, -3): 2, (-2, -5): 3, (-1, -1): 4 + 8, (0, 0): 5, (0, 32768): 6, (32768, 0): 7}
    assert {at: dx[0, 0, *at] for at in marks} == marks and count(dx) == len(marks)


@pytest.mark.parametrize("shape", [(1, 1, LONG), (1, 1, LONG, 1)])
def test_pooling_along_one_long_axis(shape):
    x, kernel = sparse_zeros(shape, np.float16), (4, 1)[: len(shape) - 2]
    x[0, 0, -3] = x[0, 0, -2] = 8
    for pool, top, gradient, background in [(vx.max_pool, 8, [0, 1, 0, 0], None), (vx.avg_pool, 4, [0.25] * 4, 0.25)]:
        y, pullback = vx.vjp(lambda x, pool=pool: pool(x, kernel), x)
        assert y.shape[2] == LONG // 4 and y[0, 0, -1] == top and count(y) == 1
        (dx,) = pullback(ones_like(y))
        assert dx[0, 0, -4:].ravel().tolist() == gradient
        assert count(dx, background) == 0 if background else count(dx) == y.size
        del y, pullback, dx


def test_regions_along_one_long_axis():
    x = sparse_zeros((1, 1, 1, LONG), np.float16)
    x[..., -4:] = [1, 3, 2, 7]
    boxes = np.array([[0, LONG - 4, 0, LONG - 1, 0], [0, 0, 0, LONG - 1, 0]])
    y, pullback = vx.vjp(lambda x: vx.roi_pool(x, boxes, (1, 2)), x)
    assert y.reshape(2, 2).tolist() == [[3, 7], [0, 7]]
    (dx,) = pullback(ones_like(y))
    assert dx[0, 0, 0, -4:].tolist() == [0, 1, 0, 2] and count(dx) == 3
    del dx
    box = np.array([[0, LONG - 3.25, 0, LONG - 1.25, 1]])
    y, pullback = vx.vjp(lambda x: vx.roi_align(x, box, (1, 2), sampling_ratio=1, aligned=True), x)
    assert y.ravel().tolist() == [2.5, 2.25]
    (dx,) = pullback(ones_like(y))
    assert dx[0, 0, 0, -4:].tolist() == [0.25, 1, 0.75, 0] and count(dx) == 3


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 1, 2052, 1024, 1024), np.float16), ((1, 8, 130, 1024, 1024), np.float32)],
    ids=["past 2^31 elements", "past 2^32 bytes"],
)
def test_a_dilated_convolution(rng, tmp_path, shape, dtype):
    x, channels = sparse_zeros(shape, dtype), shape[1]
    assert x.nbytes > 2**32 and (x.size > 2**31) == (dtype == np.float16)
    x[..., -3:, -3:, -3:] = rng.uniform(1, 2, (channels, 3, 3, 3))
    w, options = rng.uniform(1, 2, (channels, channels, 3, 3, 3)).astype(dtype), {"padding": 2, "dilation": 2}
    want = reference_conv(x[..., -16:, -16:, -16:], w, **options)
    for algorithm in ("direct", "auto"):
        y = np.memmap(tmp_path / "y", dtype, "w+", shape=shape)
        (tmp_path / "y").unlink()
        vx.conv(x, w, algorithm=algorithm, out=y, **options)
        np.testing.assert_allclose(y[..., -16:, -16:, -16:], want, rtol=2 * np.finfo(np.float16).eps, atol=1e-3)
        y[..., -16:, -16:, -16:] = 0
        if algorithm == "auto" and channels > 4:
            # A Winograd tile may join the end of one sub-grid to the start of the next, where its rounding then shows.
            assert max(y.max(), -y.min()) <= 1e-6 * want.max()
        else:
            assert not count(y)
        del y
    dw = vx.grad(lambda w, x: vx.sum(vx.conv(x, w, **options)))(w, x)
    corner = x[0, :, -3:, -3:, -3:].astype(float)
    np.testing.assert_allclose(dw[0, :, 1, 1, 1], corner.sum((1, 2, 3)), rtol=1e-3)
    np.testing.assert_allclose(dw[-1, :, 0, 0, 0], corner[:, 0, 0, 0], rtol=1e-3)


def test_a_norm_of_2_to_the_32():
    x = sparse_zeros((1, 1, 4096, 1024, 1024), np.float16)
    x[0, 0, -1] = 64
    y = vx.instance_norm(x, eps=0)
    background, peak = np.float16(-(4095**-0.5)), np.float16(4095**0.5)
    assert count(y, background) == 2**20 and count(y[0, 0, -1], peak) == 0
