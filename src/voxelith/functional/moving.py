"""Operators that move data without changing it. They take any dtype."""

from collections.abc import Sequence
from typing import Any

from voxelith.arguments import (
    as_number,
    axis_number,
    axis_numbers,
    is_channels_last,
    is_sequence,
    listed,
    one_of,
    size_or_name,
    whole_number,
    whole_numbers,
)
from voxelith.errors import ArgumentError
from voxelith.functional.calling import Operand, Out, operator
from voxelith.functional.values import build, build_all, parse_cut
from voxelith.ops import blocks, joining, slicing, views
from voxelith.ops.elementwise import Scalar
from voxelith.ops.pad import MODES, Pad
from voxelith.ops.window import parse_pads
from voxelith.shapes import Dim

_MOST_PARTS = 1 << 16


@operator
def transpose(x: Operand, dims: int | Sequence[int] | None = None, other: int | None = None, *, out: Out = None) -> Any:
    """Put the axes in the order `dims`, by default reversed. `transpose(x, a, b)` swaps two."""
    if other is not None:
        return build(views.Transpose(axis_numbers("transpose", "dims", [dims, other]), swap=True), x=x)
    return build(views.Transpose(_optional_axes("transpose", "dims", dims)), x=x)


@operator
def reshape(x: Operand, shape: int | Sequence[int | Dim | None], *, out: Out = None) -> Any:
    """Give x a new shape, with its elements in row-major order.

    In `shape`, None keeps the size of the same axis, one -1 takes what is left, and 0 is a size of 0.
    """
    sizes = [None if n is None else size_or_name("reshape", -1, n) for n in listed(shape)]
    if sizes.count(-1) > 1:
        raise ArgumentError(f"reshape: shape can have only one -1, not {tuple(sizes)}.")
    return build(views.Reshape(tuple(sizes)), x=x)


@operator
def expand_dims(x: Operand, dim: int | Sequence[int], *, out: Out = None) -> Any:
    """Insert axes of size 1. `dim` gives their places in the result."""
    return build(views.ExpandDims(axis_numbers("expand_dims", "dim", dim)), x=x)


@operator
def squeeze(x: Operand, dim: int | Sequence[int] | None = None, *, out: Out = None) -> Any:
    """Remove the axes `dim`, which must be of size 1. By default, remove all axes of size 1."""
    return build(views.Squeeze(_optional_axes("squeeze", "dim", dim)), x=x)


@operator
def broadcast_to(x: Operand, shape: Sequence[int | Dim], *, out: Out = None) -> Any:
    """Broadcast x to `shape`, by stretching its axes of size 1 and adding leading axes."""
    return build(views.Broadcast(tuple(size_or_name("broadcast_to", 0, n) for n in listed(shape))), x=x)


@operator
def slice(
    x: Operand,
    start: int | Sequence[int | None] | None = None,
    stop: int | Sequence[int | None] | None = None,
    step: int | Sequence[int | None] | None = None,
    *,
    dim: int | Sequence[int] | None = None,
    out: Out = None,
) -> Any:
    """Take Python's start:stop:step along the axes `dim`, or else the leading ones. Each may be given per axis."""
    given = [start, stop, step, dim]
    count = max((len(listed(entries)) for entries in given if is_sequence(entries)), default=1)
    if any(is_sequence(entries) and len(listed(entries)) != count for entries in given):
        raise ArgumentError(
            f"slice: start, stop, step and dim must be equally long, not {start}, {stop}, {step} and {dim}."
        )
    axes = range(count) if dim is None else axis_numbers("slice", "dim", dim if is_sequence(dim) else [dim] * count)
    bounds = (listed(entries) if is_sequence(entries) else [entries] * count for entries in given[:3])
    return build(slicing.Slice(tuple(map(parse_cut, axes, *bounds))), x=x)


@operator
def slice_like(x: Operand, like: Operand, dim: int | Sequence[int] | None = None, *, out: Out = None) -> Any:
    """Return the beginning of x that is as large as `like` along the axes `dim`, by default along all."""
    return build(slicing.SliceLike(_optional_axes("slice_like", "dim", dim)), x=x, like=like)


@operator
def repeat(x: Operand, repeats: int, dim: int | None = None, *, out: Out = None) -> Any:
    """Repeat each element `repeats` times in a row, as NumPy's repeat does. Without `dim`, x is flattened first."""
    axis = None if dim is None else axis_number("repeat", "dim", dim)
    return build(joining.Repeat(whole_number("repeat", "repeats", repeats, 0), axis), x=x)


@operator
def tile(x: Operand, dims: int | Sequence[int], *, out: Out = None) -> Any:
    """Repeat the whole array along its last axes, as many times along each as `dims` says."""
    return build(joining.Tile(tuple(whole_number("tile", "dims", count, 0) for count in listed(dims))), x=x)


@operator
def concat(tensors: Sequence[Operand], dim: int = 0, *, out: Out = None) -> Any:
    """Join tensors along the axis `dim`. All their other sizes must agree."""
    named = {f"tensors[{index}]": x for index, x in enumerate(tensors)}
    return build(joining.Concat(axis_number("concat", "dim", dim)), **named)


@operator
def split(
    x: Operand, split_size_or_sections: int | Sequence[int] | None = None, dim: int = 0, *, parts: int | None = None
) -> Any:
    """Split x along the axis `dim`, and return a tuple of the pieces.

    Give the size of each piece, or one size for all but a shorter last piece, or the number of equal `parts`.
    """
    given, axis = split_size_or_sections, axis_number("split", "dim", dim)
    if (given is None) == (parts is None):
        raise ArgumentError(f"split takes either sizes or parts, but got {given} and {parts}.")
    if parts is not None:
        return build_all(joining.Split(_checked_count(whole_number("split", "parts", parts, 1)), axis), x=x)
    sizes = whole_numbers("split", "a size", given, 0 if is_sequence(given) else 1)
    if isinstance(sizes, int):
        shape = build(slicing.Slice((slicing.Cut(axis),)), x=x).shape
        if shape is None or not isinstance(length := shape[axis], int):
            raise ArgumentError(f"split: the length of axis {axis} is not known, so give every size, or parts.")
        sizes = (sizes,) * _checked_count(length // sizes) + (length % sizes,) * bool(length % sizes or not length)
    return build_all(joining.Split(sizes, axis), x=x)


@operator
def pad(
    x: Operand,
    padding: int | Sequence[int | Sequence[int]],
    mode: str = "constant",
    value: float = 0,
    *,
    dim: int | Sequence[int] | None = None,
    layout: str = "channels_first",
    out: Out = None,
) -> Any:
    """Pad the spatial axes, or the axes `dim`, by a number, or by a number or a (before, after) pair for each.

    A pair for every axis of x also works, as in NumPy. `mode` is "constant", "edge" (or "replicate"), "reflect",
    "symmetric" or "wrap" (or "circular"), and the padding may be longer than the axis.
    """
    if (number := as_number(value)) is None:
        raise ArgumentError(f"pad: value must be a number, not {value!r}.")
    op = Pad(
        parse_pads("pad", padding),
        MODES[one_of("pad", "mode", mode, MODES)],
        Scalar(number),
        _optional_axes("pad", "dim", dim),
        is_channels_last("pad", layout),
        may_be_all=dim is None and all(map(is_sequence, listed(padding))),
    )
    return build(op, x=x)


@operator
def depth_to_space(
    x: Operand, block_size: int, *, mode: str = "CRD", layout: str = "channels_first", out: Out = None
) -> Any:
    """Move channels into blocks of `block_size` cells along every spatial axis.

    Under "CRD", which is PyTorch's pixel shuffle, a block's cells are neighbouring channels. Under "DCR", the default
    of ONNX and MXNet, the place in the block varies slowest.
    """
    return build(blocks.DepthToSpace(**_block_options("depth_to_space", block_size, mode, layout)), x=x)


@operator
def space_to_depth(
    x: Operand, block_size: int, *, mode: str = "CRD", layout: str = "channels_first", out: Out = None
) -> Any:
    """Move blocks of `block_size` cells along every spatial axis into channels. This undoes `depth_to_space`."""
    return build(blocks.SpaceToDepth(**_block_options("space_to_depth", block_size, mode, layout)), x=x)


def _optional_axes(where: str, name: str, axes: object) -> tuple[int, ...] | None:
    return None if axes is None else axis_numbers(where, name, axes)


def _checked_count(parts: int) -> int:
    if parts > _MOST_PARTS:
        raise ArgumentError(f"split gives at most {_MOST_PARTS} pieces, not {parts}.")
    return parts


def _block_options(where: str, block_size: object, mode: object, layout: object) -> dict[str, Any]:
    return {
        "block": whole_number(where, "block_size", block_size, 1),
        "blocks_first": one_of(where, "mode", mode, ("CRD", "DCR")) == "DCR",
        "channels_last": is_channels_last(where, layout),
    }
