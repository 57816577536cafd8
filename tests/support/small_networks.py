"""Networks from one channel to three classes, small enough to tile in a test."""

import numpy as np

import voxelith as vx


def _weight(rng, *shape):
    return (rng.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))).astype(np.float32)


def dilated(rng, dilations=(1, 2, 1), width=6):
    y = vx.input("x", (1, 1, None, None, None))
    for dilation in dilations:
        y = vx.relu(vx.conv(y, _weight(rng, width, y.shape[1], 3, 3, 3), padding=dilation, dilation=dilation))
    return vx.Graph(vx.conv(y, _weight(rng, 3, width, 1, 1, 1)))


def unet(rng, norm=False, width=4):
    """It takes multiples of 4."""

    def layer(x, stride=1):
        y = vx.conv(x, _weight(rng, width, x.shape[1], 3, 3, 3), stride=stride, padding=1)
        return vx.leaky_relu(vx.instance_norm(y) if norm else y)

    def level(x, depth):
        inner = layer(x, 2)
        up = vx.conv_transpose(
            level(inner, depth - 1) if depth else inner, _weight(rng, width, width, 2, 2, 2), stride=2
        )
        return layer(vx.concat([up, x], 1))

    return vx.Graph(vx.conv(level(layer(vx.input("x", (1, 1, None, None, None))), 1), _weight(rng, 3, width, 1, 1, 1)))
