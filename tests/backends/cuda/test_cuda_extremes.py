"""The CUDA back end shares the formulas that keep norms in range, and rounds a biased product of halves once."""

from functools import partial

import numpy as np
import pytest

import voxelith as vx
from tests.backends.cuda.on_gpu import dense, fetch

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e37), ("f4", 1e-36), ("f8", 1e306), ("f8", 1e-300)])
@pytest.mark.parametrize(
    "function",
    [
        partial(vx.lp_pool, norm_type=2, kernel_size=2),
        partial(vx.lp_pool, norm_type=9.5, kernel_size=9),
        partial(vx.global_lp_pool, norm_type=12),
        partial(vx.instance_norm, eps=0),
    ],
)
def test_extreme_norms_as_on_the_cpu(rng, function, dtype, size):
    x = (rng.uniform(-2, 2, (1, 2, 9, 10)) * size).astype(dtype)
    (got, pullback), (want, on_cpu) = vx.vjp(function, dense(x)), vx.vjp(function, x)
    dy = rng.standard_normal(want.shape).astype(dtype)
    for ours, theirs in zip(fetch([got, *pullback(dense(dy))]), [want, *on_cpu(dy)], strict=True):
        assert np.isfinite(ours).all()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * abs(theirs).max())


@pytest.mark.parametrize("rows", [1, 9])
def test_a_bias_brings_a_product_back_into_range(rows):
    operands = np.full((rows, 2), 200, "f2"), np.full((8, 2), 200, "f2"), np.full(8, -60000, "f2")
    assert (fetch(vx.linear(*map(dense, operands)))[0] == 20000).all()
