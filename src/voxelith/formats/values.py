"""Helpers with which converters inspect and extend the graph that is being read.

Models often compute sizes from shapes. A size that is not known yet is passed to an op as a `Slot`, which refers to the
element of the value that will hold it.
"""

import math
from typing import Any

import numpy as np

from voxelith import ir
from voxelith.errors import ModelError
from voxelith.functional import elementwise, moving, reductions
from voxelith.functional.values import Value, build
from voxelith.ops.sizes import Arange, ShapeOf, Slot, arithmetic_behind, known_entries
from voxelith.ops.views import Constant, Reshape
from voxelith.shapes import Dim, TensorType
from voxelith.shapes.dtypes import Array, DType, parse_dtype

MOST_FOLDED = 1 << 26  # the most elements of constants that may be computed while a model is read


def rank(x: Value) -> int:
    if x.shape is None:
        raise ModelError(f"it needs the rank of {x.name or 'its input'!r}, which the model does not declare.")
    return len(x.shape)


def fixed(array: Array) -> Value:
    """Return a constant that is part of the graph's structure, and so is not one of its parameters."""
    parse_dtype("a constant", array.dtype)
    return Value(ir.Node.typed(Constant.of(array), (), [TensorType(array.shape, array.dtype)]).outputs[0])


def with_dtype(x: Value, dtype: DType | None) -> Any:
    return x if dtype is None or (x.dtype is not None and x.dtype == dtype) else elementwise.cast(x, dtype)


def op_of(x: Value | None) -> ir.Op | None:
    return x._value.node.op if x is not None and x._value.node else None


def inputs_of(x: Value) -> list[Value]:
    return list(map(Value, x._value.node.inputs if x._value.node else ()))


def constant_value(x: Value) -> Array | None:
    """Compute x from constants and parameters. Return None if it needs an input, or too much work."""
    if x._value.node is None:
        return x._value.data
    graph = ir.Graph([x._value])
    results = [y for node in graph.nodes for y in node.outputs]
    if graph.inputs or not all(y.type.is_shape_known for y in results):
        return None
    if (
        sum(math.prod(y.shape) + node.op.multiply_adds(node) for node in graph.nodes for y in node.outputs)
        > MOST_FOLDED
    ):
        return None
    found = {parameter: np.asarray(parameter.data) for parameter in graph.parameters}
    for node in graph.nodes:
        with np.errstate(all="ignore"):
            arrays = zip(node.outputs, node.op.reference(*(found[y] for y in node.inputs)), strict=True)
            found |= {y: np.asarray(array).astype(y.dtype) for y, array in arrays}
    return found[x._value]


def as_sizes(x: Value) -> list[Any]:
    """Return x's elements, with a slot for each that is not known yet, or [] unless x is arithmetic on shapes."""
    if not arithmetic_behind(x._value):
        return []
    entries = known_entries(x._value).flat
    return [Slot(x._value, index) if n is None or isinstance(n, Dim) else n for index, n in enumerate(entries)]


def shape_of(x: Value) -> Any:
    rank(x)
    return build(ShapeOf(), x=x)


def counting(count: Value) -> Any:
    """Return the whole numbers from 0 up to a count that is a constant or follows from sizes."""
    if not (sizes := as_sizes(count)):
        raise ModelError("its length must be a constant, or follow from shapes.")
    return build(Arange(sizes[0]))


def flatten(x: Value, axis: int) -> Any:
    """Reshape x to a matrix. The axes before `axis` become its rows, and the others its columns."""
    if axis in (0, 1):
        return moving.reshape(x, (None if axis else 1, -1))
    if not -rank(x) <= axis <= rank(x):
        raise ModelError(f"it is given axis {axis}, but its input has {rank(x)} axes.")
    sides = (reductions.prod(part) for part in (shape_of(x)[:axis], shape_of(x)[axis:]))
    return build(Reshape(tuple(size for side in sides for size in as_sizes(side))), x=x)


def joint_softmax(x: Value, axis: int, log: bool = False) -> Any:
    """Return one softmax over all the axes from `axis` on."""
    softmax = reductions.log_softmax if log else reductions.softmax
    if axis == -1 or axis == rank(x) - 1:
        return softmax(x, axis)
    return build(Reshape(tuple(as_sizes(shape_of(x)))), x=softmax(flatten(x, axis), 1))
