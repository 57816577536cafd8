"""The operators. Given arrays they compute; given graph values they extend the graph."""

from functools import lru_cache
from typing import Any, TypeAlias

from numpy.typing import ArrayLike

from voxelith import ir, ops
from voxelith.api.values import Value
from voxelith.ops.arguments import finite_number, whole_number
from voxelith.ops.window import PaddingArgument, PerAxis
from voxelith.runtime import Executable, as_array
from voxelith.shapes import TensorType

Operand: TypeAlias = Value | ArrayLike


def conv(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: PerAxis = 1,
    padding: PaddingArgument = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    layout: str = "channels_first",
    algorithm: str = "auto",
) -> Any:
    """Convolution along 1, 2 or 3 spatial axes, as in PyTorch: the kernel is not flipped.

    x is (batch, channels, *spatial), or (batch, *spatial, channels) with `layout="channels_last"`. weight is
    (filters, channels / groups, *kernel) either way, and bias is (filters,).

    `padding` is a number, one number for each axis, a (before, after) pair for each axis, "valid", "same" or
    "same_lower". The last two give ceil(size / stride) outputs, and put an odd cell after or before.

    `algorithm="direct"` rules out Winograd's convolution, which is faster but keeps neither whole numbers nor zeros
    exact. "auto" is direct anyway for at most four channels a group, for whole-number weights and for float64.
    """
    op = ops.Conv.parse(stride, padding, dilation, groups, layout, algorithm)
    return _call(op, x=x, weight=weight, **({} if bias is None else {"bias": bias}))


def relu(x: Operand) -> Any:
    """max(x, 0)"""
    return _call(ops.Relu(), x=x)


def leaky_relu(x: Operand, negative_slope: float = 0.01) -> Any:
    """x, or negative_slope * x where x is negative."""
    return _call(ops.LeakyRelu(finite_number("leaky_relu", "negative_slope", negative_slope)), x=x)


def elu(x: Operand, alpha: float = 1.0) -> Any:
    """x, or alpha * (exp(x) - 1) where x is negative."""
    return _call(ops.Elu(finite_number("elu", "alpha", alpha)), x=x)


def sigmoid(x: Operand) -> Any:
    """1 / (1 + exp(-x))"""
    return _call(ops.Sigmoid(), x=x)


def softmax(x: Operand, dim: int) -> Any:
    """exp(x), scaled so that it sums to one along axis `dim`."""
    return _call(ops.Softmax(whole_number("softmax", "dim", dim, -64)), x=x)


def _call(op: ir.Op, **operands: Operand) -> Any:
    given = {name: x if isinstance(x, Value) else as_array(x, f"{op.name}: {name}") for name, x in operands.items()}
    arrays = [x for x in given.values() if not isinstance(x, Value)]
    if len(arrays) == len(given):
        return _eager(op, tuple(given)).run(arrays)[0]
    inputs = [x._value if isinstance(x, Value) else ir.constant(x) for x in given.values()]
    return Value(ir.apply(op, *inputs).outputs[0])


@lru_cache(maxsize=256)
def _eager(op: ir.Op, names: tuple[str, ...]) -> Executable:
    inputs = [ir.Value(name, TensorType()) for name in names]
    return Executable(ir.Graph(ir.apply(op, *inputs, output_names=("result",)).outputs, inputs), None)
