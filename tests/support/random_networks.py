"""Random 1-D networks with skips, built from the ops that change sizes."""

import numpy as np

import voxelith as vx


def random_network(rng, shape, linear=False, steps=6):
    """If `linear`, no weight is negative and nothing cancels, so an impulse shows wherever it reaches."""
    channels = shape[1]

    def pick(*options):
        return options[rng.integers(len(options))]

    def weight(kernel):
        return rng.uniform(0.5, 1, (channels, channels, kernel)).astype(np.float32) / (channels * kernel)

    def down(x, stride):
        kernel, dilation = pick(1, 2, 3, 4), pick(1, 1, 2)
        padding = pick("same", "same_lower", 0, kernel // 2, [(0, kernel - 1)])
        pooling = {"stride": stride, "padding": padding, "ceil_mode": pick(False, True)}
        return pick(
            lambda: vx.conv(x, weight(kernel), stride=stride, padding=padding, dilation=dilation),
            lambda: vx.avg_pool(x, kernel, **pooling),
            lambda: vx.max_pool(x, kernel, **pooling),
            lambda: x[:, :, pick(0, 0, 1) :: stride],
        )()

    def up(x, scale):
        kernel = scale + pick(0, 0, 1, 2)
        return pick(
            lambda: vx.conv_transpose(x, weight(kernel), stride=scale, padding=pick("same", (kernel - scale) // 2)),
            lambda: vx.resize(x, scale_factor=scale, mode=pick("nearest", "linear")),
            lambda: vx.repeat(x, scale, -1),
            lambda: vx.depth_to_space(vx.concat([x] * scale, 1), scale),
        )()

    def block(x, depth):
        scale = pick(2, 2, 3)
        inner = down(x, scale)
        inner = up(block(inner, depth - 1) if depth else level(inner), scale)
        return pick(
            lambda: inner,
            lambda: inner + x,
            lambda: vx.concat([x, inner], 1)[:, ::2] + vx.concat([x, inner], 1)[:, 1::2],
            lambda: vx.slice_like(inner, x, 2) + x,
        )()

    def level(x):
        return pick(
            lambda: down(x, 1),
            lambda: vx.pad(x, [(pick(0, 1), pick(0, 2))], pick("constant", "edge")),
            lambda: x[..., pick(None, 1, 2) : pick(None, -1)],
            lambda: vx.transpose(vx.relu(vx.transpose(x, 1, 2)), 1, 2),
            lambda: vx.expand_dims(x, 2)[:, :, 0],
            lambda: x * 2 if linear else vx.softmax(x, 1),
            lambda: x + x if linear else vx.instance_norm(x, eps=0.1),
        )()

    y = vx.input("x", shape)
    for _ in range(rng.integers(1, steps)):
        y = block(y, pick(0, 0, 1)) if rng.random() < 0.4 else level(y) if rng.random() < 0.85 else down(y, 2)
    return vx.Graph(y)


def networks(rng, count, shape=("n", 2, "w"), **options):
    """With their valid sizes. Many a draw can run at no size, which shows while it is built or afterwards."""
    while count:
        try:
            graph = random_network(rng, shape, **options)
        except vx.ShapeError:
            continue
        count -= 1
        yield graph, graph.valid_sizes()
