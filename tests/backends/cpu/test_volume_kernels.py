"""The kernels of a recipe's steps, against NumPy, on every target and beside guard pages."""

import ml_dtypes
import numpy as np
import pytest

from tests.support.helpers import guarded_copy
from voxelith.backends.cpu.kernels.volumes import calling
from voxelith.backends.cpu.kernels.volumes.blending import blend
from voxelith.backends.cpu.kernels.volumes.intensities import IntensityMap, rescale
from voxelith.backends.cpu.kernels.volumes.interpolation import interpolate
from voxelith.volumes.statistics import value_range

pytestmark = pytest.mark.usefixtures("every_target")
each_dtype = pytest.mark.parametrize("dtype", ["bool", "u1", ">i2", "i8", "f2", ml_dtypes.bfloat16, "f4", "f8"])


@pytest.fixture
def x(rng, dtype, monkeypatch):
    monkeypatch.setattr(calling, "_WAKING_CYCLES", 1)
    return guarded_copy((rng.random((37, 41, 29)) * 100 * (rng.random((37, 41, 29)) > 0.3)).astype(dtype))


@each_dtype
def test_statistics_do_not_depend_on_the_threads(x):
    found, values = value_range(x, threads=3), x.astype(float)
    assert (found.low, found.high, found.not_finite) == (values.min(), values.max(), 0)
    np.testing.assert_allclose([found.mean, found.deviation], [values.mean(), values.std()], 1e-13)
    assert (found.mean, found.deviation) == ((alone := value_range(x)).mean, alone.deviation)


@pytest.mark.parametrize(("offset", "size"), [(1e9, 1), (0, 1e-300), (1e300, 1e300)])
def test_the_deviation_neither_cancels_nor_overflows(rng, offset, size):
    units = rng.integers(-99, 100, (30, 30, 30)).astype(float)
    found = value_range(offset + size * units)
    np.testing.assert_allclose([found.mean, found.deviation], [offset + size * units.mean(), size * units.std()], 1e-11)


def test_the_range_is_of_the_finite_values():
    found = value_range(np.array([[[np.nan, 3, -np.inf, -2, np.inf]]]))
    assert (found.low, found.high, found.not_finite) == (-2, 3, 3)


@each_dtype
def test_rescaling_rounds_once_in_any_layout(x):
    for source in (x, x[::-1, :, ::2], x.T):
        want = ((np.clip(source.astype(float), 0.5, 50) - 3) / 7).astype("f4")
        for y in (guarded_copy(want * 0), np.zeros(want.shape, "f4", "F"), np.zeros((*want.shape, 2), "f4")[..., 0]):
            rescale(source, IntensityMap(3, 7, 0.5, 50), y, 2)
            assert np.array_equal(y, want)


@each_dtype
@pytest.mark.parametrize("axis", range(3))
def test_interpolation(rng, x, axis):
    cells, weights, values = rng.integers(29, size=(3, 23)), rng.random((3, 23)), np.moveaxis(x.astype(float), axis, -1)
    first = values[..., cells[0]]
    want = first + (values[..., cells[1]] - first) * weights[1] + (values[..., cells[2]] - first) * weights[2]
    assert np.array_equal(interpolate(x, axis, cells, weights, np.dtype("f8"), 2), np.moveaxis(want, -1, axis))


@pytest.mark.parametrize(("stored", "summed"), [("f2", "f4"), ("f4", "f4"), ("f8", "f8")])
@pytest.mark.parametrize("shape", [(37,), (5, 1), (5, 6, 21)])
@pytest.mark.parametrize("at_end", [False, True])
def test_blending(rng, stored, summed, shape, at_end):
    scores, weights = (
        guarded_copy(a, at_end) for a in (rng.random((3, *shape)).astype(stored), rng.random(shape, "f4"))
    )
    for mirrored in (scores, scores[..., ::-1], scores[:, ::-1]):
        sums = guarded_copy(np.ones((4, *shape), summed), at_end)
        blend(sums[:3], sums[3], mirrored, weights)
        assert np.array_equal(sums, [*(1 + mirrored * weights), 1 + weights.astype(summed)])
