import numpy as np
import pytest

import voxelith as vx
from tests.support.helpers import normal, reference_conv


def network(weight, last=lambda y: y):
    return vx.Graph(last(vx.conv(vx.input("x"), weight, padding="same")))


@pytest.mark.parametrize("last", [lambda y: y, lambda y: vx.softmax(y, 1), lambda y: vx.softmax(y, -4)])
def test_softmax_is_applied_once(rng, last):
    volume, w = normal(rng, 2, 5, 6, 7), normal(rng, 3, 2, 3, 3, 3)
    logits = reference_conv(volume[None], w, padding="same")[0]
    want = np.exp(logits) / np.exp(logits).sum(0)
    np.testing.assert_allclose(vx.predict(network(w, last), volume, "probabilities"), want, atol=1e-5)
    labels = vx.predict(network(w, last), volume, "labels")
    assert labels.dtype == np.uint8 and np.array_equal(labels, logits.argmax(0))


@pytest.mark.parametrize("last", [lambda y: y, vx.sigmoid])
def test_one_class_is_thresholded(rng, last):
    volume, w = normal(rng, 5, 6, 7), normal(rng, 1, 1, 3, 3, 3)
    logits = reference_conv(volume[None, None], w, padding="same")[0]
    np.testing.assert_allclose(
        vx.predict(network(w, last), volume, "probabilities"), 1 / (1 + np.exp(-logits)), atol=1e-5
    )
    assert np.array_equal(vx.predict(network(w, last), volume, "labels"), logits[0] > 0)


def test_a_volume_of_any_real_type_and_order_is_converted(rng):
    volume, w = rng.integers(0, 200, (5, 6, 19)), normal(rng, 2, 1, 3, 3, 3)
    want = vx.predict(network(w), volume.astype(np.float32))
    assert want.shape == (2, 5, 6, 19)
    for other in (volume.astype(np.uint8), volume.astype(">i2"), np.asfortranarray(volume, np.float64), volume[None]):
        assert np.array_equal(vx.predict(network(w), other), want)


def test_values_that_the_network_cannot_hold(rng):
    with pytest.raises(vx.VolumeError, match="too large for the network's float32"):
        vx.predict(network(normal(rng, 2, 1, 3, 3, 3)), np.full((3, 3, 3), 1e300))


def test_an_image_for_a_2d_network(rng):
    assert vx.predict(network(normal(rng, 3, 1, 3, 3)), normal(rng, 8, 9), "labels").shape == (8, 9)


def test_progress_rises_to_one(rng):
    seen = []
    vx.predict(
        network(normal(rng, 3, 1, 3, 3, 3), lambda y: vx.max_pool(y, 2)),
        normal(rng, 5, 6, 7),
        "labels",
        progress=seen.append,
    )
    assert len(seen) > 1 and seen == sorted(seen) and seen[0] > 0 and seen[-1] == pytest.approx(1)


@pytest.mark.parametrize(
    ("shape", "output", "words"),
    [
        ((5, 6, 7), "raw", r"takes 2 channel\(s\), but the volume has 1"),
        ((1, 2, 5, 6, 7), "raw", "needs 3 axes, or 4 with the channels first"),
        ((2, 5, 6, 7), "classes", "output must be"),
    ],
)
def test_misuse(rng, shape, output, words):
    with pytest.raises(vx.VoxelithError, match=words):
        vx.predict(network(normal(rng, 3, 2, 3, 3, 3)), normal(rng, *shape), output)


def test_a_profile_counts_each_layers_work(rng):
    profile, weight = vx.Profile(), normal(rng, 3, 2, 3, 3, 3)
    vx.predict(network(weight, lambda y: vx.max_pool(y, 2)), normal(rng, 2, 4, 6, 8), threads=1, profile=profile)
    (conv, pool), (operations, copied) = profile.layers, profile.ceilings
    assert (conv.name, conv.kernels, pool.name, pool.fma_share) == ("conv_0", ("direct",), "max_pool_0", 0)
    assert conv.fma_share * conv.seconds * operations == pytest.approx(2 * 192 * weight.size)
    tables = conv.copy_share * conv.seconds * copied - 4 * (5 * 192 + weight.size)
    assert 0 < tables < 128  # The kernel also reads a bias of zeros, and a flag.
