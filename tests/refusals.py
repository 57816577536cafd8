"""Calls that each operator must refuse, with words that its message must hold."""

import numpy as np

REFUSALS = {}


def refuses(name, *arguments, says, **options):
    """A tuple that begins with `...` stands for an array of that shape."""
    arrays = [np.ones(x[1:], np.float32) if isinstance(x, tuple) and x[:1] == (...,) else x for x in arguments]
    REFUSALS.setdefault(name, []).append((arrays, options, says.split("|")))


X, W = (..., 1, 4, 5, 6, 7), (..., 2, 4, 3, 3, 3)

refuses("conv", X, W, stride=0, says="conv|stride|0")
refuses("conv", X, W, dilation=3, says="conv|depth|7|5")
refuses("conv", X, W, groups=3, says="conv|4 channels|groups|3")
refuses("conv", X, W, padding=2**62, says="conv|padding|4611686018427387904")
refuses("conv", X, W, padding=2**40, says="conv|2199023255555")
refuses("conv", X, W, padding=20000, says="conv|40003|GB")
refuses("conv", X, W, padding_mode="mirror", says="conv|padding_mode|mirror")
refuses("conv", X, None, says="conv|weight|None")
refuses("conv", X, W, 0.5, says="conv|bias|rank")
refuses("conv_transpose", X, W, says="conv_transpose|2 input channel|has 4")
W = (..., 4, 2, 3, 3, 3)
refuses("conv_transpose", X, W, stride=2, output_padding=2, says="conv_transpose|output_padding|2")
refuses("conv_transpose", X, W, stride=2, output_size=(11, 13, 17), says="conv_transpose|width|15 to 16|17")
refuses("conv_transpose", X, W, padding=4, says="conv_transpose|padding|4")
refuses("conv_transpose", X, W, stride=2**48, says="conv_transpose|no memory")
refuses("unfold", X, 6, says="unfold|depth|6|5")
refuses("fold", (..., 1, 9, 10), (4, 4), 2, says="fold|9 rows|4")
refuses("fold", (..., 1, 8, 10), (4, 4), 2, says="fold|3 × 3 = 9 windows|10 columns")
refuses("matmul", (..., 2, 3), (..., 4, 5), says="matmul|3|4")
refuses("matmul", (..., 2, 1, 3), (..., 4, 3, 5), says="matmul|2|4")
for name, first in [("max_pool", ()), ("avg_pool", ()), ("sum_pool", ()), ("lp_pool", (2,))]:
    refuses(name, X, *first, 2, stride=0, says=f"{name}|stride|0")
    refuses(name, X, *first, 8, padding=1, says=f"{name}|depth|kernel_size 8|5")
    refuses(name, X, *first, (2, 2), says=f"{name}|kernel_size|3 spatial|2")
    refuses(name, X, *first, 2, padding=2, says=f"{name}|padding|2")
    refuses(name, X, *first, 2, ceil_mode="up", says=f"{name}|ceil_mode|up")
refuses("lp_pool", X, 0, 2, says="lp_pool|norm_type|0")
for name in ("adaptive_max_pool", "adaptive_avg_pool"):
    refuses(name, X, 0, says=f"{name}|output_size|0")
    refuses(name, X, 2**30, says="pool|1073741824|no memory")
for name, more in [("global_max_pool", ()), ("global_avg_pool", ()), ("global_sum_pool", ()), ("global_lp_pool", (2,))]:
    refuses(name, (..., 2, 3), *more, says="pool|2 axes")
    refuses(name, (..., 2, 3, 0), *more, says="pool|width|0")
for name in ("roi_pool", "roi_align"):
    image = (..., 2, 3, 5, 5)
    refuses(name, image, [[0, 0, 0, 1, 1], [2, 0, 0, 1, 1]], 2, says=f"{name}|boxes[1]|batch size, 2")
    refuses(name, image, [[-1, 0, 0, 1, 1]], 2, says=f"{name}|boxes[0]|-1")
    refuses(name, image, [[0.5, 0, 0, 1, 1]], 2, bad_batch="zeros", says=f"{name}|boxes[0]|0.5")
    refuses(name, image, [[np.nan, 0, 0, 1, 1]], 2, says=f"{name}|boxes[0]|nan")
    refuses(name, image, [[0, 0, np.nan, 1, 1]], 2, says=f"{name}|boxes[0]|nan")
    refuses(name, image, [[0, 0, 0, 1e30, 1]], 2, says=f"{name}|boxes[0]|1e+30")
    refuses(name, X, [[0, 0, 0, 1, 1]], 2, says=f"{name}|7 numbers|5")
    refuses(name, image, [[0, 0, 0, 1, 1]], 2, spatial_scale=0, says=f"{name}|spatial_scale|0")
refuses("roi_align", image, [[0, 0, 0, 1, 1]], 2, position_sensitive=True, says="roi_align|3 channels|4")
refuses("resize", X, says="resize|size|scale_factor")
refuses("resize", X, (1, 2, 2, 1), says="resize|size|3 spatial|4")
refuses("resize", X, scale_factor=0.1, says="resize|depth|0")
refuses("resize", X, 10**5, says="resize|100000|GB")
refuses("resize", X, 2, mode="cubic", says="resize|mode|cubic")
refuses("batch_norm", X, (..., 3), (..., 4), says="batch_norm|4 channels|running_mean|3")
refuses("batch_norm", X, (..., 4), says="batch_norm|running_var")
refuses("batch_norm", (..., 1, 4), (..., 4), (..., 4), training=True, says="batch_norm|2 or more|1")
refuses("batch_norm", X, momentum=2, says="batch_norm|momentum|2")
refuses("group_norm", X, 3, says="group_norm|4 channels|3")
refuses("group_norm", X, 2, (..., 2), says="group_norm|4 channels|weight|2")
refuses("instance_norm", X, eps=-1, says="instance_norm|eps|-1")
refuses("layer_norm", X, (6, 8), says="layer_norm|normalized_shape|7|8")
refuses("dropout", X, 1.5, says="dropout|p|1.5")
refuses("dropout", X, seed=-1, says="dropout|seed|-1")
refuses("transpose", X, (0, 1, 2, 3, 3), says="transpose|twice")
refuses("transpose", X, (1, 0), says="transpose|2|5")
refuses("reshape", X, (9, -1), says="reshape|(1, 4, 5, 6, 7)|(9, -1)")
refuses("reshape", X, (8, 100), says="reshape|800|840")
refuses("reshape", (..., 0, 3), (0, -1), says="reshape|(0, -1)")
refuses("expand_dims", X, 6, says="expand_dims|6")
refuses("squeeze", X, 1, says="squeeze|axis 1|4")
refuses("broadcast_to", X, (2, 4, 5, 6, 8), says="broadcast_to|7|8")
refuses("slice", X, 0, 1, 0, says="slice|step|0")
refuses("slice", X, 0.5, says="slice|0.5")
refuses("slice_like", (..., 2, 3), (..., 2, 4), says="slice_like|axis 1|3|4")
refuses("repeat", X, -1, says="repeat|repeats|-1")
refuses("tile", X, (2**40, 2**40), says="tile|no memory")
refuses("concat", [np.ones((2, 3)), np.ones((2, 4))], says="concat|axis 1|tensors[0]|3|tensors[1]|4")
refuses("concat", [], says="concat|tensors")
refuses("concat", [np.ones(1, np.uint64), np.ones(1, np.int8)], says="concat|int8|uint64")
refuses("split", X, [2, 3], 1, says="split|5|4")
refuses("split", X, dim=1, parts=3, says="split|4|3")
refuses("pad", X, (1, 1), says="pad|padding|3 axes|2")
refuses("pad", X, -1, says="pad|padding|-1")
refuses("pad", (..., 1, 1, 0), 1, "edge", says="pad|edge|0")
refuses("pad", np.ones(3, np.uint8), 1, value=-1, says="pad|uint8|-1")
refuses("depth_to_space", X, 2, says="depth_to_space|4 channels|8")
refuses("space_to_depth", X, 2, says="space_to_depth|depth|block_size 2|5")
for name in ("add", "subtract", "multiply", "divide", "power", "maximum", "minimum", "equal", "not_equal"):
    refuses(name, (..., 2, 3), (..., 4), says=f"{name}|3|4")
for name in ("less", "less_equal", "greater", "greater_equal"):
    refuses(name, (..., 2, 3), (..., 4), says=f"{name}|3|4")
refuses("add", np.ones(3, np.uint8), 300, says="add|uint8|300")
refuses("subtract", np.ones(3, bool), np.ones(3, bool), says="subtract|bool")
refuses("where", X, 1, 0, says="where|bool|float32")
refuses("clip", X, says="clip|min|max")
refuses("cast", X, "complex64", says="cast|complex64")
for name in ("negative", "abs", "sign", "round", "floor", "ceil", "sqrt", "exp", "log", "erf"):
    refuses(name, np.ones(3, complex), says=f"{name}|x|complex128")
for name in ("relu", "sigmoid", "tanh", "softplus", "silu", "mish"):
    refuses(name, "text", says=f"{name}|x|str")
refuses("leaky_relu", X, np.nan, says="leaky_relu|negative_slope|nan")
refuses("prelu", X, (..., 3), says="prelu|4|weight|3")
refuses("elu", X, "1", says="elu|alpha")
refuses("gelu", X, "fast", says="gelu|approximate|fast")
for name in ("sum", "mean", "prod", "var", "amax", "amin", "argmax", "argmin", "softmax", "log_softmax"):
    refuses(name, X, 5, says=f"{name.removeprefix('log_')}|axis 5|5 axes")
for name in ("amax", "amin", "argmax", "argmin"):
    refuses(name, (..., 2, 0), 1, says=f"{name}|0 on axis 1")
