"""Random 2-D and 3-D networks of the kinds whose memory a plan saves: chains, residual blocks and U-Nets."""

import math

import numpy as np

import voxelith as vx
from tests.support.helpers import normal


def conv(rng, x, filters, kernel=3, groups=1, **options):
    shape = (filters, x.shape[1] // groups, *[kernel] * len(x.shape[2:]))
    weight = normal(rng, *shape) / np.float32(math.prod(shape[1:]) ** 0.5)
    return vx.conv(x, weight, normal(rng, filters), groups=groups, **{"padding": "same"} | options)


def up(rng, x, filters, kernel=2, stride=2):
    weight = normal(rng, x.shape[1], filters, *[kernel] * len(x.shape[2:])) / np.float32(x.shape[1] ** 0.5)
    return vx.conv_transpose(x, weight, normal(rng, filters), stride=stride, padding="same")


def layered_network(rng, has_means=True):
    """Return a graph, and an input for it. Norms and average pools take means, whose rounding depends on the slabs."""

    def pick(*options):
        return options[rng.integers(len(options))]

    def width():
        return pick(3, 5, 8, 11, 16)

    def finished(x):
        return pick(vx.relu, vx.leaky_relu, vx.gelu)(vx.instance_norm(x) if has_means and rng.random() < 0.4 else x)

    def layer(x):
        channels = x.shape[1]
        return pick(
            lambda: finished(conv(rng, x, width(), pick(1, 2, 3, 3, 5))),
            lambda: finished(conv(rng, x, channels, dilation=pick(2, 3, 4, 8))),
            lambda: finished(conv(rng, x, channels, groups=channels, dilation=pick(1, 1, 4))),
            lambda: vx.relu(conv(rng, finished(conv(rng, x, pick(channels, 24), pick(1, 3))), channels) + x),
            lambda: x * vx.sigmoid(conv(rng, x, 1, 1)),
            lambda: conv(rng, vx.concat([x, finished(conv(rng, x, width()))], 1), width()),
        )()

    def level(x):
        if any(size % 2 for size in x.shape[2:]):
            return layer(x)
        low = pick(
            lambda: conv(rng, x, width(), stride=2),
            lambda: vx.max_pool(x, 2),
            lambda: (vx.avg_pool if has_means else vx.max_pool)(x, 3, stride=2, padding=1),
        )()
        low = pick(layer, layer, level)(low)
        high = pick(
            lambda: up(rng, low, width(), pick(2, 2, 3, 4)),
            lambda: vx.resize(low, scale_factor=2, mode=pick("nearest", "linear")),
        )()
        joined = high + x if high.shape == x.shape else vx.concat(pick([x, high], [high, x]), 1)
        return finished(conv(rng, joined, width()))

    inner = [int(size) * pick(1, 2, 2) for size in rng.integers(2, 10, pick(1, 2, 2))]
    shape = pick(1, 1, 1, 2, 7), pick(1, 1, 6), int(rng.integers(6, 14)) * pick(1, 2, 4, 4), *inner
    y = finished(conv(rng, vx.input("x", shape), width()))
    for _ in range(rng.integers(2, 4)):
        y = pick(layer, level)(y)
    return vx.Graph(conv(rng, y, pick(2, 3), 1)), normal(rng, *shape)
