"""Converters for MXNet's arithmetic, reductions and ways of moving data."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import Any

from voxelith.arguments import one_of, whole_number
from voxelith.errors import ModelError
from voxelith.formats.mxnet.layers import ACTIVATIONS
from voxelith.formats.mxnet.node import MxnetNode, reads
from voxelith.formats.values import as_sizes, flatten, rank, shape_of
from voxelith.functional import elementwise as each
from voxelith.functional import moving, reductions
from voxelith.functional.values import Value, build, elementwise
from voxelith.functional.widening import in_float32
from voxelith.ops import arithmetic
from voxelith.ops.elementwise import Elementwise
from voxelith.ops.slicing import Cut, Slice
from voxelith.ops.views import Expect, Reshape

_UNARY = ACTIVATIONS | {
    name: getattr(each, name) for name in ["abs", "ceil", "erf", "exp", "floor", "log", "negative", "sign", "sqrt"]
}
_UNARY |= {"square": lambda x: x * x, "Flatten": lambda x: flatten(x, 1), "_npx_relu": each.relu}
_UNARY |= dict.fromkeys(["_copy", "identity"], lambda x: build(Expect(), x=x))
_REDUCTIONS = {"sum": reductions.sum, "mean": reductions.mean, "max": reductions.amax, "min": reductions.amin}
# Each op, and the names of its forms: for equal shapes, for broadcasting, and with a number.
_BINARY: list[tuple[Elementwise, str, str, str]] = [
    (arithmetic.Add(), "elemwise_add _Plus _plus _add", "broadcast_add broadcast_plus _npi_add", "plus"),
    (arithmetic.Subtract(), "elemwise_sub _Minus _minus _sub", "broadcast_sub broadcast_minus _npi_subtract", "minus"),
    (arithmetic.Multiply(), "elemwise_mul _Mul _mul", "broadcast_mul _npi_multiply", "mul"),
    (arithmetic.Divide(), "elemwise_div _Div _div", "broadcast_div _npi_true_divide", "div"),
    (arithmetic.Power(), "_power", "broadcast_power", "power"),
    (arithmetic.Maximum(), "_maximum", "broadcast_maximum", "maximum"),
    (arithmetic.Minimum(), "_minimum", "broadcast_minimum", "minimum"),
]


def _register_binary(op: Elementwise, equal: str, broadcasting: str, stem: str) -> None:
    def binary(op: Elementwise, a: Any, b: Any) -> Value:
        return elementwise(op, a=a, b=b)

    def number(node: MxnetNode) -> float:
        node.ignore("is_int")
        return float(node.number("scalar"))

    reads(*equal.split())(lambda node: binary(replace(op, broadcasts=False), *node.operands(2)))
    reads(*broadcasting.split())(lambda node: binary(op, *node.operands(2)))
    reads(f"_{stem}_scalar")(lambda node: binary(op, node.x, number(node)))
    if stem in ("minus", "div", "power"):
        reads(f"_r{stem}_scalar")(lambda node: binary(op, number(node), node.x))


for _forms in _BINARY:
    _register_binary(*_forms)

reads(*_UNARY)(lambda node: _UNARY[node.op](node.x))
reads("Cast", "cast", "amp_cast")(lambda node: each.cast(node.x, node.text("dtype")))
reads("clip")(lambda node: each.clip(node.x, node.number("a_min"), node.number("a_max")))
reads("Concat", "concat")(lambda node: moving.concat(node.inputs, node.integer("dim", 1)))
reads("transpose")(lambda node: moving.transpose(node.x, node.integers("axes", None)))
reads("SwapAxis")(lambda node: moving.transpose(node.x, node.integer("dim1", 0), node.integer("dim2", 0)))
reads("expand_dims")(lambda node: moving.expand_dims(node.x, node.integer("axis")))
reads("squeeze")(lambda node: moving.squeeze(node.x, node.integers("axis", None)))
reads("repeat")(lambda node: moving.repeat(node.x, node.integer("repeats"), node.integer("axis", None)))
reads("tile")(lambda node: moving.tile(node.x, node.integers("reps")))
reads("depth_to_space", "space_to_depth")(
    lambda node: getattr(moving, node.op)(node.x, node.integer("block_size"), mode="DCR")
)
reads("slice_like")(lambda node: moving.slice_like(node.operands(2)[0], node.inputs[1], node.integers("axes", None)))
reads("slice")(
    lambda node: moving.slice(node.x, node.integers("begin"), node.integers("end"), node.integers("step", None))
)
reads("slice_axis")(
    lambda node: moving.slice(node.x, node.integer("begin"), node.integer("end", None), dim=node.integer("axis"))
)


@reads("add_n", "ElementWiseSum")
def _sum(node: MxnetNode) -> Any:
    def add(*terms: Value) -> Value:
        return reduce(lambda a, b: elementwise(arithmetic.Add(broadcasts=False), a=a, b=b), terms)

    return in_float32(add, node.inputs)


@reads(*_REDUCTIONS)
def _reduce(node: MxnetNode) -> Any:
    axes = node.integers("axis", None)
    if node.flag("exclude") and axes:
        if not all(-rank(node.x) <= axis < rank(node.x) for axis in axes):
            raise ModelError(f"it is given the axes {axes}, but its input has {rank(node.x)}.")
        axes = sorted(set(range(rank(node.x))) - {axis % rank(node.x) for axis in axes})
    y = _REDUCTIONS[node.op](node.x, axes, node.flag("keepdims"))
    return moving.reshape(y, 1) if y.shape == () and node.version < 20000 else y  # MXNet 1 has no rank 0.


@reads("SliceChannel", "split")
def _split(node: MxnetNode) -> Any:
    axis = node.integer("axis", 1)
    parts = moving.split(node.x, dim=axis, parts=node.integer("num_outputs"))
    return [moving.squeeze(part, axis) for part in parts] if node.flag("squeeze_axis") else parts


@reads("Pad", "pad")
def _pad(node: MxnetNode) -> Any:
    mode, widths = (
        one_of(node.op, "mode", node.text("mode"), ("constant", "edge", "reflect")),
        node.integers("pad_width"),
    )
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return moving.pad(node.x, pairs, mode, node.number("constant_value", 0), dim=range(len(pairs)))


@reads("Crop")
def _crop(node: MxnetNode) -> Any:
    """Crop the height and width to those of a second input, or else to `h_w`."""
    x, *like = node.operands(2 if len(node.inputs) == 2 else 1)
    x, *like = (build(Expect((None,) * 4), x=y) if y.shape is None else y for y in (x, *like))
    sizes, offsets, centred = node.integers("h_w", (0, 0)), node.integers("offset", (0, 0)), node.flag("center_crop")
    cuts, wanted = [], []
    for axis in (2, 3):
        zero = shape_of(x)[axis] * 0
        size = shape_of(like[0])[axis] if like else zero + whole_number(node.op, "h_w", sizes[axis - 2], 1)
        half = elementwise(arithmetic.Quotient(floors=True), a=shape_of(x)[axis] - size, b=2)
        start = half if centred else zero + whole_number(node.op, "offset", offsets[axis - 2], 0)
        cuts.append(Cut(axis, *as_sizes(start), *as_sizes(start + size)))
        wanted += as_sizes(size)
    return build(Expect((None, None, *wanted)), x=build(Slice(tuple(cuts)), x=x))


@reads("Reshape", "reshape")
def _reshape(node: MxnetNode) -> Any:
    x, codes = node.x, [whole_number(node.op, "a size", code, -4) for code in node.integers("shape")]
    order = -1 if node.flag("reverse") else 1
    if order == 1 and min(codes) >= -1:
        return moving.reshape(x, [code or None for code in codes])
    sizes = [shape_of(x)[axis] for axis in range(rank(x))]
    return build(Reshape(tuple(_decode_sizes(iter(codes[::order]), iter(sizes[::order])))[::order]), x=x)


def _decode_sizes(codes: Iterator[int], sizes: Iterator[Any]) -> Iterator[Any]:
    """Yield the sizes that MXNet's reshape codes give an input of these sizes.

    0 keeps a size, -1 takes what is left, -2 keeps all the rest, -3 joins two, and -4 splits one in two.
    """

    def following(items: Iterator[Any]) -> Any:
        if (item := next(items, None)) is None:
            raise ModelError("its shape runs past the axes of its input.")
        return item

    for code in codes:
        if code == -2:
            yield from (entry for size in sizes for entry in as_sizes(size))
        elif code == -3:
            yield from as_sizes(following(sizes) * following(sizes))
        elif code == -4:
            size, parts = following(sizes), [following(codes), following(codes)]
            rest = elementwise(arithmetic.Quotient(), a=size, b=whole_number("Reshape", "a part", max(parts), 1))
            yield from (
                as_sizes(rest)[0] if part == -1 else whole_number("Reshape", "a part", part, 1) for part in parts
            )
        elif code == 0:
            yield from as_sizes(following(sizes))
        else:
            next(sizes, None)
            yield code
