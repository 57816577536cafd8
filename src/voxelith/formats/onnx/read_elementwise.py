"""Converters for elementwise operators and reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import onnx

from voxelith.errors import ModelError
from voxelith.formats.onnx.node import Node, reads
from voxelith.formats.onnx.read_norms import with_affine
from voxelith.formats.values import inputs_of, op_of, rank, shape_of
from voxelith.operators import elementwise as each
from voxelith.operators import moving, reductions
from voxelith.operators.values import Value, elementwise
from voxelith.ops import activation, arithmetic
from voxelith.ops.elementwise import Elementwise
from voxelith.ops.views import Constant
from voxelith.shapes.dtypes import BOOL, FLOAT64, DType, is_float

_UNARY: dict[str, Callable[[Value], Any]] = {
    "Abs": each.abs,
    "Ceil": each.ceil,
    "Erf": each.erf,
    "Exp": each.exp,
    "Floor": each.floor,
    "HardSwish": lambda x: x * each.clip(x / 6 + 0.5, 0, 1),
    "Identity": lambda x: x,
    "Log": each.log,
    "Mish": each.mish,
    "Neg": each.negative,
    "Not": lambda x: each.equal(x, False),
    "Reciprocal": lambda x: 1 / x,
    "Relu": each.relu,
    "Round": each.round,
    "Sigmoid": each.sigmoid,
    "Sign": each.sign,
    "Softplus": each.softplus,
    "Softsign": lambda x: x / (abs(x) + 1),
    "Sqrt": each.sqrt,
    "Tanh": each.tanh,
}
_FOLDS: dict[str, Elementwise] = {
    "And": arithmetic.Multiply(),
    "Equal": arithmetic.Equal(),
    "Greater": arithmetic.Greater(),
    "GreaterOrEqual": arithmetic.GreaterEqual(),
    "Less": arithmetic.Less(),
    "LessOrEqual": arithmetic.LessEqual(),
    "Max": arithmetic.Maximum(),
    "Min": arithmetic.Minimum(),
    "Or": arithmetic.Add(),
    "Sub": arithmetic.Subtract(),
    "Sum": arithmetic.Add(),
    "Xor": arithmetic.NotEqual(),
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "ReduceL1": lambda x, *how: reductions.sum(abs(x), *how),
    "ReduceL2": lambda x, *how: each.sqrt(reductions.sum(x * x, *how)),
    "ReduceMax": reductions.amax,
    "ReduceMean": lambda x, *how: reductions.mean(exactly(x), *how),
    "ReduceMin": reductions.amin,
    "ReduceProd": reductions.prod,
    "ReduceSum": reductions.sum,
    "ReduceSumSquare": lambda x, *how: reductions.sum(x * x, *how),
}

reads(*_UNARY)(lambda node: _UNARY[node.op_type](node.x))
reads(*_FOLDS)(lambda node: reduce(partial(_apply, _FOLDS[node.op_type]), node.inputs))
reads("Mean")(lambda node: reduce(each.add, node.inputs) / len(node.inputs))
reads("Elu")(lambda node: each.elu(node.x, node.number("alpha")))
reads("Gelu")(lambda node: each.gelu(node.x, node["approximate"]))
reads("HardSigmoid")(lambda node: each.clip(node.x * node.number("alpha") + node.number("beta"), 0, 1))
reads("LeakyRelu")(lambda node: each.leaky_relu(node.x, node.number("alpha")))
reads("Selu")(lambda node: each.elu(node.x, node["alpha"]) * node["gamma"])
reads("Celu")(lambda node: each.elu(node.x / node["alpha"]) * node["alpha"])
reads("Swish")(lambda node: node.x * each.sigmoid(node.x * node["alpha"]))
reads("Pow")(lambda node: with_dtype(_apply(arithmetic.Power(), _base(*node.inputs), node.inputs[1]), node.x.dtype))
reads("Where")(lambda node: each.where(*node.inputs))


def _apply(op: Elementwise, *operands: Any) -> Value:
    """A lone constant beside a tensor of its dtype becomes a number in the op."""
    tensors = [x for x in operands if isinstance(x, Value) and not (isinstance(op_of(x), Constant) and x.shape == ())]

    def plain(x: Any) -> Any:
        is_lone = isinstance(x, Value) and isinstance(constant := op_of(x), Constant) and x.shape == ()
        return constant.values[0].value if is_lone and tensors and x.dtype == tensors[0].dtype != BOOL else x  # type: ignore[union-attr]

    return elementwise(op, **{role: plain(x) for role, x in zip("abc", operands, strict=False)})


def with_dtype(x: Value, dtype: DType | None) -> Any:
    return x if dtype is None or (x.dtype is not None and x.dtype == dtype) else each.cast(x, dtype)


def is_integer(x: Value) -> bool:
    return x.dtype is not None and not is_float(x.dtype)


def exactly(x: Value) -> Any:
    """Integers would be computed in float32."""
    return each.cast(x, FLOAT64) if is_integer(x) else x


def _base(x: Value, exponent: Value) -> Any:
    return x if is_integer(exponent) else exactly(x)


@reads("Add")
def _add(node: Node) -> Value:
    norm = with_affine(node, "shifts")
    return _apply(arithmetic.Add(), *node.inputs) if norm is None else norm


@reads("Mul")
def _multiply(node: Node) -> Any:
    for x, gate in (node.inputs, node.inputs[::-1]):
        if op_of(gate) == activation.Sigmoid() and inputs_of(gate)[0]._value is x._value:
            return each.silu(x)
    norm = with_affine(node, "scales")
    return _apply(arithmetic.Multiply(), *node.inputs) if norm is None else norm


@reads("Div")
def _divide(node: Node) -> Value:
    return _apply(arithmetic.Quotient() if is_integer(node.x) else arithmetic.Divide(), *node.inputs)


@reads("Mod")
def _remainder(node: Node) -> Value:
    if not is_integer(node.x):
        raise ModelError("Voxelith has it for integers only.")
    a, b = node.inputs
    return _apply(arithmetic.Subtract(), a, _apply(arithmetic.Quotient(not node["fmod"]), a, b) * b)


@reads("Cast", "CastLike")
def _cast(node: Node) -> Any:
    node.ignore("saturate", "round_mode")  # They are for floats of 8 bits.
    if node.op_type == "Cast":
        return with_dtype(node.x, onnx.helper.tensor_dtype_to_np_dtype(node["to"]))
    if node.inputs[1].dtype is None:
        raise ModelError("it needs the dtype of its second input, which the model does not declare.")
    return with_dtype(node.x, node.inputs[1].dtype)


@reads("Clip")
def _clip(node: Node) -> Any:
    low, high = node.inputs[1:] or (node["min"], node["max"])
    bounds = [bound for bound in (low, high) if bound is not None]
    return _apply(arithmetic.Clip(low is not None, high is not None), node.x, *bounds) if bounds else node.x


@reads("PRelu")
def _prelu(node: Node) -> Any:
    x, slope = node.inputs
    if not is_integer(x) and slope._value.type.is_shape_known and len(slope.shape) <= len(x.shape or ()):
        count, flat = math.prod(slope.shape), slope if len(slope.shape) == 1 else moving.reshape(slope, -1)
        if count == 1 or (rank(x) > 1 and slope.shape[1 - rank(x) :] == (count, *[1] * (rank(x) - 2))):
            return each.prelu(x, flat)
    return each.where(x < 0, x * slope, x)


@reads(*_REDUCTIONS)
def _reduce(node: Node) -> Any:
    axes = node.axes(1) or (() if node["noop_with_empty_axes"] else None)
    node.ignore("noop_with_empty_axes")
    return with_dtype(_REDUCTIONS[node.op_type](node.x, axes, bool(node["keepdims"])), node.x.dtype)


@reads("ArgMax", "ArgMin")
def _position(node: Node) -> Any:
    find, axis = reductions.argmax if node.op_type == "ArgMax" else reductions.argmin, node["axis"]
    if not node["select_last_index"]:
        return find(node.x, axis, bool(node["keepdims"]))
    return shape_of(node.x)[axis] - 1 - find(moving.slice(node.x, step=-1, dim=axis), axis, bool(node["keepdims"]))
