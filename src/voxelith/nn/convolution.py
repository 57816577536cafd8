"""The convolution, transposed convolution and linear layers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from voxelith.arguments import flag, one_of, whole_number, whole_numbers
from voxelith.errors import ArgumentError
from voxelith.functional.values import Value, build
from voxelith.functional.widening import in_float32
from voxelith.nn.initialisers import Uniform
from voxelith.nn.layer import Layer
from voxelith.ops import conv
from voxelith.ops.arithmetic import Add
from voxelith.ops.dropout import parse_seed
from voxelith.ops.linear import Linear as LinearOp
from voxelith.ops.views import Expect
from voxelith.ops.window import PaddingArgument, PerAxis
from voxelith.shapes.dtypes import is_half


class _ConvolutionLayer(Layer):
    """The base of both convolution layers.

    Given several inputs, it sums their convolutions, whose weights are 'weight', 'weight_1' and so on.
    """

    def __init__(
        self,
        op: conv.Conv | conv.ConvTranspose,
        out_channels: object,
        kernel_size: object,
        bias: object,
        name: str | None,
        seed: int | None,
    ) -> None:
        super().__init__(op.name, name)
        where = type(self).__name__
        filters = whole_number(where, "out_channels", out_channels, 1)
        if filters % op.groups:
            raise ArgumentError(f"{where}: {filters} out_channels cannot be split into {op.groups} groups.")
        self._op = replace(op, filters=filters, kernel=whole_numbers(where, "kernel_size", kernel_size, 1))
        self._bias = bias if isinstance(bias, bool) else one_of(where, "bias", bias, ("channel", "position"))
        self._seed = parse_seed(where, seed)
        self._inputs = 0

    def forward(self, *inputs: Value) -> Any:
        if self._inputs not in (0, len(inputs)):
            raise ArgumentError(f"This {type(self).__name__} has weights for {self._inputs} inputs, not {len(inputs)}.")
        roles = ("weight" + f"_{index}" * bool(index) for index in range(len(inputs)))
        weights = [self.parameter(role, Uniform(self._seed)) for role in roles]
        bias = self.parameter("bias", Uniform(self._seed, weights[0]._value)) if self._bias else None
        if len(inputs) == 1 and self._bias != "position":
            y = self._sum(bias, *inputs, *weights)
        else:
            # The parameters are about to be cast to float32, which would hide the input's dtype from them.
            if (dtype := inputs[0].dtype) is not None and is_half(dtype):
                for parameter in (x._value for x in (*weights, bias) if x is not None and x.dtype is None):
                    parameter.type = replace(parameter.type, dtype=dtype)
            y = in_float32(self._sum, [bias, *inputs, *weights])
        self._inputs = len(inputs)
        return y

    def _sum(self, bias: Value | None, *operands: Value) -> Any:
        """Return the layer's result. The operands are its inputs, and then a weight for each."""
        inputs, weights = operands[: len(operands) // 2], operands[len(operands) // 2 :]
        biases = [None if self._bias == "position" else bias, *[None] * len(inputs[1:])]
        terms = (build(self._op, x=x, weight=w, bias=b) for x, w, b in zip(inputs, weights, biases, strict=True))
        y = reduce(lambda total, term: build(Add(broadcasts=False), a=total, b=term), terms)
        return build(Expect(leading=1), x=y, bias=bias) + bias if self._bias == "position" else y


class Conv(_ConvolutionLayer):
    """A layer that applies `vx.conv` with weights of its own.

    `bias` is True or "channel" for one value a channel, "position" for one at every voxel of every channel, or False
    for none. Given several inputs, the layer sums their convolutions.
    """

    def __init__(
        self,
        out_channels: int,
        kernel_size: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: PaddingArgument = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool | str = True,
        padding_mode: str = "zeros",
        layout: str = "channels_first",
        algorithm: str = "auto",
        name: str | None = None,
        seed: int | None = None,
    ) -> None:
        op = conv.Conv.parse(stride, padding, dilation, groups, layout, algorithm, padding_mode)
        super().__init__(op, out_channels, kernel_size, bias, name, seed)


class ConvTranspose(_ConvolutionLayer):
    """A layer that applies `vx.conv_transpose` with weights of its own. `bias` is as for `Conv`."""

    def __init__(
        self,
        out_channels: int,
        kernel_size: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: PaddingArgument = 0,
        output_padding: PerAxis = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        bias: bool | str = True,
        output_size: Sequence[int] | None = None,
        layout: str = "channels_first",
        algorithm: str = "auto",
        name: str | None = None,
        seed: int | None = None,
    ) -> None:
        op = conv.ConvTranspose.parse(stride, padding, dilation, groups, layout, algorithm, output_padding, output_size)
        super().__init__(op, out_channels, kernel_size, bias, name, seed)


class Linear(Layer):
    """A fully connected layer, which applies `vx.linear` along the last axis."""

    def __init__(
        self, out_features: int, *, bias: bool = True, name: str | None = None, seed: int | None = None
    ) -> None:
        super().__init__("linear", name)
        self._op = LinearOp(whole_number("Linear", "out_features", out_features, 1))
        self._bias, self._seed = flag("Linear", "bias", bias), parse_seed("Linear", seed)

    def forward(self, *inputs: Value) -> Any:
        weight = self.parameter("weight", Uniform(self._seed))
        bias = self.parameter("bias", Uniform(self._seed, weight._value)) if self._bias else None
        return build(self._op, x=self._single_input(inputs), weight=weight, bias=bias)
