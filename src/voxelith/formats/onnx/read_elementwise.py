"""Converters for elementwise operators and reductions."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import onnx

from voxelith.arguments import axis_numbers
from voxelith.errors import ModelError
from voxelith.formats.onnx.node import OnnxNode, reads, rounding_once
from voxelith.formats.onnx.read_norms import fold_into_group_norm
from voxelith.formats.values import inputs_of, op_of, rank, shape_of, with_dtype
from voxelith.functional import elementwise as each
from voxelith.functional import moving, reductions
from voxelith.functional.values import Value, build, elementwise
from voxelith.functional.widening import in_float32
from voxelith.ops import activation, arithmetic
from voxelith.ops.elementwise import Elementwise
from voxelith.ops.lp_norm import LpNorm
from voxelith.ops.views import Constant
from voxelith.shapes.dtypes import BOOL, FLOAT64, is_float

_UNARY: dict[str, Callable[[Value], Any]] = {
    "Abs": each.abs,
    "Ceil": each.ceil,
    "Erf": each.erf,
    "Exp": each.exp,
    "Floor": each.floor,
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
    "Sqrt": each.sqrt,
    "Tanh": each.tanh,
}
_PAIRWISE: dict[str, Elementwise] = {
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
    "ReduceL2": lambda x, *how: _euclidean_norm(x, *how),
    "ReduceLogSumExp": lambda x, *how: in_float32(lambda wide: _log_sum_exp(widen_integers(wide), *how), [x]),
    "ReduceMax": reductions.amax,
    "ReduceMean": lambda x, *how: reductions.mean(widen_integers(x), *how),
    "ReduceMin": reductions.amin,
    "ReduceProd": reductions.prod,
    "ReduceSum": reductions.sum,
    "ReduceSumSquare": lambda x, *how: in_float32(lambda wide: reductions.sum(wide * wide, *how), [x]),
}
# Each of these operators is built from several ops.
_FORMULAS: dict[str, Callable[[OnnxNode], Any]] = {
    "Celu": lambda node: each.elu(node.x / node["alpha"]) * node["alpha"],
    "HardSigmoid": lambda node: each.clip(node.x * node.number("alpha") + node.number("beta"), 0, 1),
    "HardSwish": lambda node: node.x * each.clip(node.x / 6 + 0.5, 0, 1),
    "Mean": lambda node: reduce(each.add, node.inputs) / len(node.inputs),
    "Selu": lambda node: each.elu(node.x, node["alpha"]) * node["gamma"],
    "Softsign": lambda node: node.x / (abs(node.x) + 1),
    "Swish": lambda node: node.x * each.sigmoid(node.x * node["alpha"]),
}

reads(*_UNARY)(lambda node: _UNARY[node.op_type](node.x))
reads(*_FORMULAS)(rounding_once(lambda node: _FORMULAS[node.op_type](node)))
reads("Elu")(lambda node: each.elu(node.x, node.number("alpha")))
reads("Gelu")(lambda node: each.gelu(node.x, node["approximate"]))
reads("LeakyRelu")(lambda node: each.leaky_relu(node.x, node.number("alpha")))
reads("Pow")(
    lambda node: with_dtype(_apply(arithmetic.Power(), _power_base(*node.inputs), node.inputs[1]), node.x.dtype)
)
reads("Where")(lambda node: each.where(*node.inputs))


def _apply(op: Elementwise, *operands: Any) -> Value:
    """Apply an elementwise op. A scalar constant beside a tensor of its dtype becomes a number in the op."""
    tensors = [x for x in operands if isinstance(x, Value) and not (isinstance(op_of(x), Constant) and x.shape == ())]

    def plain(x: Any) -> Any:
        is_lone = isinstance(x, Value) and isinstance(constant := op_of(x), Constant) and x.shape == ()
        return constant.values[0].value if is_lone and tensors and x.dtype == tensors[0].dtype != BOOL else x  # type: ignore[union-attr]

    return elementwise(op, **{role: plain(x) for role, x in zip("abc", operands, strict=False)})


def is_integer(x: Value) -> bool:
    return x.dtype is not None and not is_float(x.dtype)


def widen_integers(x: Value) -> Any:
    """Cast integers to float64. An op that works on floats would compute them in float32, and lose digits."""
    return each.cast(x, FLOAT64) if is_integer(x) else x


def _power_base(x: Value, exponent: Value) -> Any:
    return x if is_integer(exponent) else widen_integers(x)


@reads(*_PAIRWISE)
def _pairwise(node: OnnxNode) -> Any:
    def combine(*operands: Value) -> Value:
        return reduce(partial(_apply, _PAIRWISE[node.op_type]), operands)

    return in_float32(combine, node.inputs) if len(node.inputs) > 2 else combine(*node.inputs)


@reads("Add")
def _add(node: OnnxNode) -> Value:
    norm = fold_into_group_norm(node, "shifts")
    return _apply(arithmetic.Add(), *node.inputs) if norm is None else norm


@reads("Mul")
def _multiply(node: OnnxNode) -> Any:
    for x, gate in (node.inputs, node.inputs[::-1]):
        if op_of(gate) == activation.Sigmoid() and inputs_of(gate)[0]._value is x._value:
            return each.silu(x)
    norm = fold_into_group_norm(node, "scales")
    return _apply(arithmetic.Multiply(), *node.inputs) if norm is None else norm


@reads("Div")
def _divide(node: OnnxNode) -> Value:
    return _apply(arithmetic.Quotient() if is_integer(node.x) else arithmetic.Divide(), *node.inputs)


@reads("Mod")
def _remainder(node: OnnxNode) -> Value:
    if not is_integer(node.x):
        raise ModelError("Voxelith supports it for integers only.")
    a, b = node.inputs
    return _apply(arithmetic.Subtract(), a, _apply(arithmetic.Quotient(not node["fmod"]), a, b) * b)


@reads("Cast", "CastLike")
def _cast(node: OnnxNode) -> Any:
    node.ignore("saturate", "round_mode")  # They are for floats of 8 bits.
    if node.op_type == "Cast":
        return with_dtype(node.x, onnx.helper.tensor_dtype_to_np_dtype(node["to"]))
    if node.inputs[1].dtype is None:
        raise ModelError("it needs the dtype of its second input, which the model does not declare.")
    return with_dtype(node.x, node.inputs[1].dtype)


@reads("Clip")
def _clip(node: OnnxNode) -> Any:
    low, high = node.inputs[1:] or (node["min"], node["max"])
    bounds = [bound for bound in (low, high) if bound is not None]
    return _apply(arithmetic.Clip(low is not None, high is not None), node.x, *bounds) if bounds else node.x


@reads("PRelu")
def _prelu(node: OnnxNode) -> Any:
    x, slope = node.inputs
    if not is_integer(x) and slope._value.type.is_shape_known and len(slope.shape) <= len(x.shape or ()):
        count, flat = math.prod(slope.shape), slope if len(slope.shape) == 1 else moving.reshape(slope, -1)
        if count == 1 or (rank(x) > 1 and slope.shape[1 - rank(x) :] == (count, *[1] * (rank(x) - 2))):
            return each.prelu(x, flat)
    return each.where(x < 0, x * slope, x)


def _euclidean_norm(x: Value, axes: list[int] | None, keeps_axes: bool) -> Any:
    checked = None if axes is None else axis_numbers("ReduceL2", "axes", axes)
    return build(LpNorm(checked, keeps_axes, p=2, dtype=FLOAT64 if is_integer(x) else None), x=x)


def _log_sum_exp(x: Value, axes: list[int] | None, keeps_axes: bool) -> Any:
    """Return the largest element plus ln(1 + rest), where rest sums exp(x - largest) over all the other elements."""
    largest = reductions.amax(x, axes, True)
    is_largest = x == largest
    terms = each.exp(each.where(is_largest, -math.inf, x - largest))
    rest = reductions.sum(terms, axes, True) + (reductions.sum(is_largest, axes, True) - 1)
    # Added to 1, a small rest would lose its digits. The softplus of its logarithm keeps them.
    excess = each.where(rest == 0, 0, each.softplus(each.log(each.cast(each.where(rest == 0, 1, rest), FLOAT64))))
    y = with_dtype(largest + excess, x.dtype)
    return y if keeps_axes else reductions.sum(y, axes)


@reads(*_REDUCTIONS)
def _reduce(node: OnnxNode) -> Any:
    axes = node.axes(1) or (() if node["noop_with_empty_axes"] else None)
    node.ignore("noop_with_empty_axes")
    return with_dtype(_REDUCTIONS[node.op_type](node.x, axes, bool(node["keepdims"])), node.x.dtype)


@reads("ArgMax", "ArgMin")
def _arg_extreme(node: OnnxNode) -> Any:
    find, axis = reductions.argmax if node.op_type == "ArgMax" else reductions.argmin, node["axis"]
    if not node["select_last_index"]:
        return find(node.x, axis, bool(node["keepdims"]))
    return shape_of(node.x)[axis] - 1 - find(moving.slice(node.x, step=-1, dim=axis), axis, bool(node["keepdims"]))
