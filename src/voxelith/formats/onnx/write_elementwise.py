"""Writers for elementwise ops and reductions."""

from typing import Any

import numpy as np

from voxelith.formats.onnx.emitter import NodeEmitter, NotStandard, OnnxTensor, writes
from voxelith.ops import activation, arithmetic, reduce
from voxelith.ops.classes import Softmax, TemperedSoftmax
from voxelith.ops.elementwise import Cast, Elementwise
from voxelith.ops.lp_norm import LpNorm
from voxelith.shapes.dtypes import BOOL, FLOAT32, INT32, DType, is_float, is_half

_ELEMENTWISE: dict[type[Elementwise], str] = {
    activation.Elu: "Elu",
    activation.Gelu: "Gelu",
    activation.LeakyRelu: "LeakyRelu",
    activation.Mish: "Mish",
    activation.Relu: "Relu",
    activation.Sigmoid: "Sigmoid",
    activation.Silu: "Sigmoid",
    activation.Softplus: "Softplus",
    activation.Tanh: "Tanh",
    arithmetic.Abs: "Abs",
    arithmetic.Add: "Add",
    arithmetic.Clip: "Clip",
    arithmetic.Divide: "Div",
    arithmetic.Equal: "Equal",
    arithmetic.Erf: "Erf",
    arithmetic.Exp: "Exp",
    arithmetic.Greater: "Greater",
    arithmetic.GreaterEqual: "GreaterOrEqual",
    arithmetic.Less: "Less",
    arithmetic.LessEqual: "LessOrEqual",
    arithmetic.Log: "Log",
    arithmetic.Maximum: "Max",
    arithmetic.Minimum: "Min",
    arithmetic.Multiply: "Mul",
    arithmetic.Negative: "Neg",
    arithmetic.NotEqual: "Equal",
    arithmetic.Power: "Pow",
    arithmetic.Quotient: "Div",
    arithmetic.Round: "Round",
    arithmetic.Sign: "Sign",
    arithmetic.Sqrt: "Sqrt",
    arithmetic.Subtract: "Sub",
    arithmetic.Where: "Where",
}
_REDUCTIONS: dict[type[reduce.Reduction], str] = {
    reduce.Max: "ReduceMax",
    reduce.Mean: "ReduceMean",
    reduce.Min: "ReduceMin",
    reduce.Product: "ReduceProd",
    reduce.Sum: "ReduceSum",
}

writes(Cast)(lambda emit, _, x: emit.cast(x))
writes(Softmax)(lambda emit, op, x: _softmax(emit, op, emit.cast(x)))


def _softmax(emit: NodeEmitter, op: Softmax, x: OnnxTensor) -> OnnxTensor:
    return emit("LogSoftmax" if op.log else "Softmax", x, axis=op.axis)


@writes(TemperedSoftmax)
def _tempered_softmax(emit: NodeEmitter, op: TemperedSoftmax, x: OnnxTensor) -> OnnxTensor:
    dtype = FLOAT32 if is_half(emit.dtype) else emit.dtype
    y = _softmax(emit, op.softmax, emit("Div", emit.cast(x, dtype), emit.constant(op.temperature, dtype)))
    return y if dtype == emit.dtype else emit.cast(y)


@writes(*_ELEMENTWISE)
def _elementwise(emit: NodeEmitter, op: Elementwise, *inputs: OnnxTensor) -> OnnxTensor:
    dtypes = op.operand_dtypes(op.operands([np.dtype(x.type.dtype) for x in inputs]))
    compares = isinstance(op, arithmetic.Comparison)
    common = dtypes[-1] if compares else emit.dtype
    common = INT32 if common == BOOL else common  # ONNX has no arithmetic on bools.
    dtypes = [BOOL if isinstance(op, arithmetic.Where) and not index else common for index in range(len(dtypes))]
    pairs = zip(op.operands(inputs), dtypes, strict=True)
    y = _formula(
        emit, op, common, [emit.cast(x, t) if isinstance(x, OnnxTensor) else emit.constant(x, t) for x, t in pairs]
    )
    return y if compares or common == emit.dtype else emit.cast(y)


def _formula(emit: NodeEmitter, op: Elementwise, dtype: DType, operands: list[OnnxTensor]) -> OnnxTensor:
    name, x = _ELEMENTWISE[type(op)], operands[0]
    attributes: dict[str, Any] = {}
    match op:
        case activation.Elu(alpha) | activation.LeakyRelu(alpha):
            attributes = {"alpha": float(alpha)}
        case activation.Gelu(approximate=True):
            attributes = {"approximate": "tanh"}
        case activation.Relu() if not is_float(dtype):
            return emit("Max", x, emit.constant(0, dtype))
        case activation.Silu():
            return emit("Mul", x, emit(name, x))
        case arithmetic.Clip() if all(scalar for scalar in op.scalars[1:] or [None]):
            return emit(name, x, operands[1] if op.has_min else None, operands[-1] if op.has_max else None)
        case arithmetic.Clip():  # ONNX's Clip takes only scalars as bounds.
            x = emit("Max", x, operands[1]) if op.has_min else x
            return emit("Min", x, operands[-1]) if op.has_max else x
        case arithmetic.Negative() if dtype.kind == "u":
            return emit("Sub", emit.constant(0, dtype), x)
        case arithmetic.NotEqual():
            return emit("Not", emit(name, *operands))
        case arithmetic.Quotient(floors=True):
            return emit(name, emit("Sub", x, emit("Mod", *operands)), operands[1])
        case arithmetic.Round():
            return emit({"floor": "Floor", "ceil": "Ceil"}.get(op.to, name), x) if is_float(dtype) else x
    return emit(name, *operands, **attributes)


@writes(activation.Prelu)
def _prelu(emit: NodeEmitter, op: activation.Prelu, x: OnnxTensor, slope: OnnxTensor) -> OnnxTensor:
    slope = emit.cast(slope)
    if slope.rank and not x.rank:
        slope = emit("Squeeze", slope)
    elif slope.rank and not op.channels_last and x.rank > 2:
        slope = emit("Unsqueeze", slope, emit.constant(range(1, x.rank - 1)))
    return emit("PRelu", emit.cast(x), slope)


@writes(*_REDUCTIONS)
def _reduce(emit: NodeEmitter, op: reduce.Reduction, x: OnnxTensor) -> OnnxTensor:
    if op.axes == ():
        return emit.cast(x)
    axes = None if op.axes is None else emit.constant(op.axes)
    return emit(_REDUCTIONS[type(op)], emit.cast(x), axes, keepdims=int(op.keep_axes))


@writes(LpNorm)
def _lp_norm(emit: NodeEmitter, op: LpNorm, x: OnnxTensor) -> OnnxTensor:
    """Write an L1 or L2 norm. Other orders appear only once a graph is expanded, so they are never saved."""
    if op.axes == ():
        return emit("Abs", emit.cast(x))
    axes = None if op.axes is None else emit.constant(op.axes)
    return emit({1: "ReduceL1", 2: "ReduceL2"}[int(op.p)], emit.cast(x), axes, keepdims=int(op.keep_axes))


@writes(reduce.ArgMax, reduce.ArgMin)
def _arg_extreme(emit: NodeEmitter, op: reduce.ArgExtreme, x: OnnxTensor) -> OnnxTensor:
    name, x = "ArgMax" if op.largest else "ArgMin", emit.cast(x, INT32) if x.type.dtype == BOOL else x
    if op.axes is None and not op.keep_axes:
        return emit(name, emit("Reshape", x, emit.constant([-1])), keepdims=0)
    if op.axes is None or len(op.axes) != 1:
        raise NotStandard
    return emit(name, x, axis=op.axes[0], keepdims=int(op.keep_axes))
