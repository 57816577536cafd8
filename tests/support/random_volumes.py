"""Random networks of one to three spatial axes, from every op that the tiler has a rule for, and some others."""

import numpy as np

import voxelith as vx


def random_volume_network(rng, sizes, steps=6, statistics=True):
    """Every value has three channels and about unit scale. It is built for one size, so its skips can be cropped."""
    rank, channels = len(sizes), 3
    spatial = tuple(range(2, 2 + rank))

    def pick(*options):
        return options[rng.integers(len(options))]

    def each(*options):
        return [pick(*options) for _ in sizes]

    def weight(*shape):
        return (rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))).astype(np.float32)

    def conv(x, stride=1, filters=channels):
        kernel = each(1, 2, 3, 3, 3, 4)
        padding = pick("same", "same", "same_lower", 0, [(pick(0, 1, 5), pick(0, 1, 5)) for _ in sizes])
        mode = pick(*["zeros"] * 5, "reflect", "replicate", "circular")
        w, b = weight(filters, x.shape[1], *kernel), weight(filters)
        return vx.conv(x, w, b, stride=stride, padding=padding, dilation=each(1, 1, 1, 2, 3), padding_mode=mode)

    def down(x, stride):
        pooling = {"stride": stride, "padding": pick(0, 1, "same"), "ceil_mode": pick(False, True)}
        return pick(
            lambda: conv(x, stride),
            lambda: conv(x, stride),
            lambda: vx.avg_pool(x, each(2, 3), count_include_pad=pick(False, True), **pooling),
            lambda: vx.max_pool(x, each(2, 3), **pooling),
            lambda: vx.lp_pool(x, 2, each(2, 3), stride=stride),
            lambda: x[..., *(slice(pick(0, 1), None, stride) for _ in sizes)],
            lambda: vx.resize(x, scale_factor=1 / stride, mode="linear"),
            lambda: vx.adaptive_avg_pool(x, [n // stride + 1 for n in x.shape[2:]]),
            lambda: conv(vx.space_to_depth(x[..., *(slice(n // stride * stride) for n in x.shape[2:])], stride)),
        )()

    def up(x, scale):
        geometry = {"stride": scale, "padding": pick(0, 1, 3), "output_padding": pick(0, 1), "dilation": pick(1, 1, 3)}
        return pick(
            lambda: vx.conv_transpose(x, weight(channels, channels, *each(1, 2, 3, 4)), weight(channels), **geometry),
            lambda: vx.conv_transpose(x, weight(channels, channels, *each(1, 2, 3, 4)), stride=scale, padding="same"),
            lambda: vx.resize(x, scale_factor=pick(scale, 1.7), mode=pick("nearest", "linear", "cubic")),
            lambda: vx.resize(x, scale_factor=scale, mode="linear", align_corners=True),
            lambda: vx.repeat(x, scale, pick(*spatial)),
            lambda: vx.depth_to_space(conv(x, filters=channels * scale**rank), scale),
        )()

    def join(a, b):
        common = [slice(min(m, n)) for m, n in zip(a.shape[2:], b.shape[2:], strict=True)]
        a, b = a[..., *common], b[..., *common]
        return pick(lambda: a + b, lambda: conv(vx.concat([a, b], 1)))()

    def block(x, depth):
        scale = pick(2, 2, 3)
        inner = down(x, scale)
        return join(up(block(inner, depth - 1) if depth else level(inner), scale), x)

    def channels_last(x):
        y = vx.layer_norm(vx.transpose(x, (0, *spatial, 1)), (channels,), eps=0.1)
        return vx.transpose(vx.linear(y, weight(channels, channels)), (0, rank + 1, *range(1, rank + 1)))

    def whole_volume(x):
        return pick(
            lambda: vx.instance_norm(x, weight(channels), weight(channels), eps=0.1),
            lambda: vx.group_norm(conv(x, filters=6), 2, weight(6), weight(6), eps=0.1)[:, ::2],
            lambda: vx.layer_norm(x, x.shape[2:], weight(1, *x.shape[2:])[0] + 1, eps=0.1),
            lambda: x * vx.sigmoid(vx.conv(vx.global_avg_pool(x), weight(channels, channels, *[1] * rank))),
            lambda: x - vx.global_max_pool(x) + vx.global_lp_pool(x, 3) / 30,
            lambda: x - pick(vx.mean, vx.amin, vx.var)(x, pick(*spatial), keepdim=True),
            lambda: x + vx.sum(x, spatial, keepdim=True) / int(np.prod(x.shape[2:])),
            lambda: conv(vx.concat([x, vx.resize(vx.adaptive_avg_pool(x, pick(1, 2)), x.shape[2:])], 1)),
            lambda: vx.softmax(x, pick(*spatial)) + x,
        )()

    def level(x):
        return pick(
            lambda: vx.relu(conv(x)),
            lambda: vx.tanh(conv(x)),
            lambda: join(conv(x), x),
            lambda: down(x, 1),
            lambda: vx.pad(x, [(pick(0, 1, 7), pick(0, 2, 7)) for _ in sizes], pick("constant", "edge", "reflect")),
            lambda: x[..., *(slice(pick(None, 1, 2), pick(None, -1)) for _ in sizes)],
            lambda: x + x[..., ::-1],
            lambda: join(vx.transpose(x, 2, -1), x),
            lambda: vx.concat([x, vx.tanh(x)], pick(*spatial)),
            lambda: x + weight(1, *x.shape[2:]),
            lambda: vx.softmax(x, 1) + x,
            lambda: channels_last(x),
            *[lambda: whole_volume(x)] * 5 * statistics,
        )()

    y = vx.input("x", (1, channels, *sizes), "float32")
    for _ in range(rng.integers(1, steps)):
        y = block(y, pick(0, 0, 1)) if rng.random() < 0.35 else level(y) if rng.random() < 0.9 else down(y, 2)
    return vx.Graph(vx.global_avg_pool(y) if statistics and rng.random() < 0.05 else y)


def volume_networks(rng, count, sides=((9, 200), (9, 60), (9, 28)), **options):
    """With a volume for each. `sides` has the range of its sizes for each rank."""
    while count:
        rank = int(rng.integers(1, 4))
        sizes = rng.integers(*sides[rank - 1], rank).tolist()
        try:
            graph = random_volume_network(rng, sizes, **options)
        except vx.ShapeError:
            continue
        if 0 < np.prod(graph.outputs[0].shape) < 300_000:
            count -= 1
            yield graph, rng.standard_normal((3, *sizes), np.float32)
