"""Converters for the operators that exporters make of indexing: ranges, and reading and assigning by index.

No kernel takes indices from data. An assignment such as `flow[:, 0] = ...` is read because its indices describe a
box: the result is then a concatenation of the new part with the slices around it.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from voxelith import ir
from voxelith.arguments import one_of
from voxelith.errors import ModelError
from voxelith.formats.onnx.node import NotConstant, OnnxNode, reads
from voxelith.formats.onnx.read_elementwise import is_integer
from voxelith.formats.onnx.tensors import as_value
from voxelith.formats.values import as_sizes, constant_value, counting, inputs_of, op_of, rank, shape_of, with_dtype
from voxelith.functional import elementwise as each
from voxelith.functional import moving
from voxelith.functional.values import Value, build, elementwise
from voxelith.ops.arithmetic import Quotient
from voxelith.ops.elementwise import Cast
from voxelith.ops.joining import Concat, Gather
from voxelith.ops.sizes import Arange, Sized
from voxelith.ops.slicing import Cut, Slice
from voxelith.ops.views import Broadcast, ExpandDims, Expect, Reshape
from voxelith.shapes.dtypes import INT64, Array

_MOST_INDICES = 4096  # Each may become a copy of its own.
_SCATTERS: dict[str, Any] = {
    "none": operator.setitem,
    "add": np.add.at,
    "mul": np.multiply.at,
    "max": np.maximum.at,
    "min": np.minimum.at,
}


@reads("Range")
def _range(node: OnnxNode) -> Any:
    node.ignore("stash_type")
    start, step = (np.asarray(node.array(index)).item() for index in (0, 2))
    if step and as_sizes(node.inputs[1]) and constant_value(node.inputs[1]) is None:
        numbers = with_dtype(counting(_steps_to(node.inputs[1], start, step)), node.x.dtype)
        numbers = numbers if step == 1 else numbers * step
        return numbers + start if start else numbers
    limit = np.asarray(node.array(1)).item()
    if not step or not math.isfinite(steps := (limit - start) / step):
        raise ModelError(f"it cannot count from {start} to {limit} in steps of {step}.")
    node.source.count_computed(count := max(math.ceil(steps), 0))
    return as_value((start + np.arange(count) * step).astype(node.x.dtype), node.outputs[0], True)


def _steps_to(limit: Any, start: float, step: float) -> Any:
    """Return the length of a range whose limit follows from sizes. The solver can follow it only in integers."""
    if isinstance(op_of(limit), Cast) and not is_integer(limit) and is_integer(size := inputs_of(limit)[0]):
        limit = size if limit.dtype.itemsize > 2 else limit  # A half does not hold every size.
    if is_integer(limit) and start % 1 == step % 1 == 0:
        distance = limit - int(start) if step > 0 else int(start) - limit
        steps: Any = elementwise(Quotient(True), a=distance + (abs(int(step)) - 1), b=abs(int(step)))
    else:
        steps = each.cast(each.ceil((each.cast(limit, "float64") - start) / step), INT64)
    return each.maximum(steps, 0)


@reads("Gather")
def _gather(node: OnnxNode) -> Any:
    x, axis, shape = node.x, node["axis"], node.inputs[1].shape
    indices: Any = as_sizes(node.inputs[1]) or np.asarray(node.array(1)).ravel()
    if node.inputs[1].dtype.kind != "i":
        raise ModelError("its indices must be integers.")
    if len(indices) <= _MOST_INDICES:
        return build(Gather(axis, tuple(node.sizes(1)), shape), x=x)
    if (table := constant_value(x)) is None:
        raise ModelError(f"Voxelith gathers at most {_MOST_INDICES} indices, except from a constant.")
    node.source.count_computed(table.size // table.shape[axis] * len(indices))
    return as_value(table.take(np.reshape(indices, shape), axis), node.outputs[0])


@reads("GatherND")
def _gather_tuples(node: OnnxNode) -> Any:
    """Join the axes that the indices address, and gather along that one. Exporters write `x[..., [2, 1, 0]]` so."""
    x, indices, shared = node.x, _integers(node.array(1)), node["batch_dims"]
    if not 0 <= shared < indices.ndim or not 0 < (count := shared + indices.shape[-1]) <= rank(x):
        raise ModelError(f"indices of shape {indices.shape} do not suit data of {rank(x)} axes.")
    if math.prod(shape := indices.shape[:-1]) > _MOST_INDICES:
        raise ModelError(f"Voxelith gathers at most {_MOST_INDICES} indices.")
    if count > 1 or shared:
        if not all(isinstance(size, int) for size in x.shape[:count]):
            raise ModelError(f"it needs the model to fix the first {count} sizes of its data.")
        places = np.concatenate([np.moveaxis(np.indices(shape), 0, -1)[..., :shared], indices], -1)
        _check_within(places, x.shape)
        indices = np.asarray(np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), x.shape[:count], "wrap"))
        x = build(Reshape((math.prod(x.shape[:count]), *as_sizes(shape_of(x))[count:])), x=x)
    return build(Gather(0, tuple(indices.ravel().tolist()), shape), x=x)


def _check_within(indices: Array, shape: tuple[int, ...]) -> None:
    if ((indices < -(sizes := np.array(shape[: indices.shape[-1]]))) | (indices >= sizes)).any():
        raise ModelError(f"it has an index outside the shape {shape}.")


def _integers(indices: Array | None) -> Array:
    if indices is None or indices.dtype.kind != "i":
        raise ModelError("its indices must be integers.")
    return indices


class _Run(NamedTuple):
    """The consecutive cells that an assignment writes along one axis of its data."""

    cells: range | None  # None stands for the whole axis.
    index_axis: int | None  # the axis of the indices along which they count up, unless there is only one cell


@reads("ScatterND")
def _scatter(node: OnnxNode) -> Any:
    data, indices, updates = node.inputs
    runs = [_run_of(column, rank(indices) - 1) for column in _columns(indices)] if _assigns_to_data(node) else []
    found = [run for run in runs if run]
    axes = [run.index_axis for run in found if run.index_axis is not None]
    if not runs or found != runs or axes != sorted(set(axes)):
        return _scatter_constants(node, _integers(node.array(1)))
    # The updates get one axis for each run, in place of those of the indices.
    updates = moving.squeeze(updates, [axis for axis in range(rank(indices) - 1) if axis not in axes])
    updates = moving.expand_dims(updates, [axis for axis, run in enumerate(found) if run.index_axis is None])
    return _overwritten(data, updates, [(axis, run.cells) for axis, run in enumerate(found) if run.cells])


@reads("ScatterElements")
def _scatter_elements(node: OnnxNode) -> Any:
    data, indices, updates = node.inputs
    if not -rank(data) <= node["axis"] < rank(data) or rank(indices) != rank(data):
        raise ModelError(f"its indices need the {rank(data)} axes of its data, and its axis must be one of them.")
    axis = node["axis"] % rank(data)
    run = _run_of(_unstretched(indices), rank(data)) if _assigns_to_data(node) else None
    if run and run.cells and run.index_axis in (None, axis) and not _is_smaller(updates, data, axis):
        return _overwritten(data, updates, [(axis, run.cells)])
    along_axis = _integers(node.array(1))
    node.source.count_computed(along_axis.size * along_axis.ndim)
    places = np.indices(along_axis.shape)
    places[axis] = along_axis
    return _scatter_constants(node, np.moveaxis(places, 0, -1))


def _assigns_to_data(node: OnnxNode) -> bool:
    """Tell whether a scatter overwrites, and has data or updates that are not known until the model runs."""
    varies = any(constant_value(node.inputs[index]) is None for index in (0, 2))
    return varies and node.get("reduction", "none") == "none"


def _is_smaller(updates: Any, data: Any, axis: int) -> bool:
    """Tell whether the updates are known to leave out a part of some other axis than this one."""
    sizes = enumerate(zip(updates.shape or (), data.shape, strict=False))
    return any(isinstance(a, int) and isinstance(b, int) and a < b for other, (a, b) in sizes if other != axis)


def _plain_op(x: Value) -> ir.Op | None:
    return op.op if isinstance(op := op_of(x), Sized) else op


def _unstretched(x: Value) -> Value:
    return inputs_of(x)[0] if isinstance(_plain_op(x), Broadcast) else x


def _columns(indices: Value) -> Sequence[Value | Array]:
    """Return ScatterND's indices for each axis of the data, as they were before any stretching, or else nothing."""
    if (table := constant_value(indices)) is not None:
        return list(np.moveaxis(table, -1, 0)) if table.ndim else []
    last = (-1, rank(indices) - 1)
    if isinstance(op := op_of(indices), Concat) and op.axis in last:
        columns = inputs_of(indices)
        if all(isinstance(op := op_of(x), ExpandDims) and len(op.axes) == 1 and op.axes[0] in last for x in columns):
            return [_unstretched(inputs_of(x)[0]) for x in columns]
    return []


def _run_of(indices: Value | Array, axes: int) -> _Run | None:
    """Return the run that indices describe once they are stretched to so many axes, or None if they are no run."""
    table = constant_value(indices) if isinstance(indices, Value) else indices
    if table is None:
        assert isinstance(indices, Value)
        source, long = indices, [axis for axis, size in enumerate(indices.shape or ()) if size != 1]
        while isinstance(_plain_op(source), Reshape | ExpandDims):
            source = inputs_of(source)[0]
        is_count = isinstance(_plain_op(source), Arange) and len(long) == 1
        return _Run(None, long[0] + axes - rank(indices)) if is_count else None
    if not _integers(table).size:
        return None
    first = int(table.flat[0])
    if (table == first).all():
        return _Run(range(first, first + 1), None)
    for axis, size in enumerate(table.shape):
        if not first < 0 < first + size and (np.moveaxis(table, axis, -1) == first + np.arange(size)).all():
            return _Run(range(first, first + size), axis + axes - table.ndim)
    return None


def _overwritten(data: Value, updates: Value, box: Sequence[tuple[int, range]]) -> Any:
    """Return the data with the updates in a box, which has these cells along some axes and all along the others."""

    def cut(x: Value, axis: int, start: int | None, stop: int | None) -> Any:
        return build(Slice((Cut(axis, start, stop),)), x=x)

    if not box:
        return build(Expect(tuple(as_sizes(shape_of(data)))), x=updates)
    (axis, cells), *others = box
    inner = _overwritten(cut(data, axis, cells.start, cells.stop or None), updates, others)
    parts = [cut(data, axis, None, cells.start), inner, *[cut(data, axis, cells.stop, None)] * (cells.stop != 0)]
    return moving.concat([x for x in parts if x is inner or x.shape[axis] != 0], axis)


def _scatter_constants(node: OnnxNode, indices: Array) -> Value:
    """Evaluate a scatter on constants, which is how exporters write a mask, as in a Swin transformer."""
    try:
        data, updates = (np.asarray(node.array(index)) for index in (0, 2))
    except NotConstant as error:
        error.args = (f"{error.args[0]} Otherwise it can only overwrite a box of consecutive cells.",)
        raise
    combine = _SCATTERS[one_of(node.op_type, "reduction", node.get("reduction", "none"), _SCATTERS)]
    is_index = indices.ndim and 0 < indices.shape[-1] <= data.ndim
    if not is_index or updates.shape != indices.shape[:-1] + data.shape[indices.shape[-1] :]:
        raise ModelError(f"indices of shape {indices.shape} cannot put {updates.shape} into {data.shape}.")
    _check_within(indices, data.shape)
    node.source.count_computed(data.size)
    with np.errstate(all="ignore"):
        combine(result := data.copy(), tuple(np.moveaxis(indices, -1, 0)), updates)
    return as_value(result, node.outputs[0])
