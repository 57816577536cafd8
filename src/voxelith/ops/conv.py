"""Convolution (cross-correlation, as in every deep-learning library) along one to three spatial axes.

It is bilinear, and its two adjoints are the transposed convolution and the weight gradient. Each of the three has the
other two as its gradients.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product

import numpy as np

from voxelith.arguments import ALGORITHMS, is_channels_last, listed, one_of, whole_number, whole_numbers
from voxelith.errors import ArgumentError
from voxelith.ir import Gradients, Node, Op, Operands, Reach, Value, register
from voxelith.ops.columns import OverlapAdd, Patches
from voxelith.ops.elementwise import cast
from voxelith.ops.layout import Spatial
from voxelith.ops.matmul import MatMul
from voxelith.ops.pad import MODES, pad_spatial
from voxelith.ops.phases import phases
from voxelith.ops.reduce import Sum
from voxelith.ops.slicing import Assemble, Cut, take
from voxelith.ops.views import broadcast, full, reshape, transpose
from voxelith.ops.window import Window, along, kernel_size, trailing
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import Array, arithmetic

_MOST_COLUMNS = 1 << 12  # the most elements in the columns of a transposed convolution that counts as tiny
_MOST_PHASES = 64
_LONGEST_PRIMITIVE_STRIDE = 4


@dataclass(frozen=True)
class _Convolution(Spatial):
    """The base of convolutions, whose inputs are x, the weight and an optional bias.

    The weight's axes are the same under either layout. A layer or a model may declare `filters` and `kernel`, from
    which the shape of its weight follows. The `algorithm` "direct" rules out the algorithms that round differently, and
    "tf32" lets a GPU cut float32 factors to 10 bits.
    """

    window: Window = Window()  # noqa: RUF009
    groups: int = 1
    algorithm: str = "auto"
    filters: int | None = field(default=None, kw_only=True, repr=False)
    kernel: int | tuple[int, ...] | None = field(default=None, kw_only=True, repr=False)

    def relate_operands(self, s: Solver, inputs: Operands, y: Operand, **arguments: object) -> Sequence[str]:
        x, w, *bias = inputs
        s.gives_floats(y, *inputs)
        for b in bias:
            s.has_rank(b, 1)
        names = self.spatial_names(s, [x, w, y], {"kernel_size": self.kernel} | vars(self.window) | arguments)
        for index in range(len(names) if self.kernel else 0):
            size = along(self.kernel, index) or 0
            s.equal(size, w[2 + index], lambda *_: f"declares a kernel of {self.kernel}, but {w} is {s.type_of(w)}")
        return names

    def weight_gradient(self, w: Value) -> WeightGradient:
        return WeightGradient(self.window, self.groups, w.shape[2:], self.algorithm)

    def relate_channels(self, s: Solver, inputs: Operands, y: Operand, channels: Dim, filters: Dim) -> None:
        x, w, *bias = inputs
        batch, given, *sizes = self.sizes(x)
        if self.filters is not None:
            s.equal(self.filters, filters, lambda a, b: f"declares {a} filters, but {w} has {b}")
        groups = f" ({self.groups} groups)" if self.groups > 1 else ""
        s.divides(given, self.groups, f"channels of {x}, for its groups,")
        s.equal(given, channels, lambda has, takes: f"takes {takes} input channel(s){groups}, but {x} has {has}")
        s.equal(
            w[0],
            w[0] // self.groups * self.groups,
            lambda filters, _: f"cannot split the {filters} filters of {w} into {self.groups} groups",
        )
        self.gives(s, y, [batch, filters, *[None] * len(sizes)])
        for b in bias:
            s.equal(b[0], filters, lambda has, filters: f"has {filters} filters, but its bias has {has} values")


def _bias_gradient(node: Node, dy: Value) -> list[Value]:
    return [Sum((0, *range(2, len(dy.shape))))(dy) for _ in node.inputs[2:]]


def _by_group(x: Array, groups: int, axis: int) -> Array:
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


@register
class Conv(_Convolution):
    """y[n, f, p] = bias[f] + the sum over channels c of f's group and taps t of w[f, c, t] x[n, c, p s + t d - pad]."""

    name = "conv"

    padding_mode: str = "constant"

    @staticmethod
    def parse(
        stride: object,
        padding: object,
        dilation: object,
        groups: object,
        layout: object,
        algorithm: object,
        padding_mode: object = "zeros",
    ) -> Conv:
        return Conv(
            Window.parse("conv", stride, padding, dilation),
            whole_number("conv", "groups", groups, 1),
            one_of("conv", "algorithm", algorithm, ALGORITHMS),
            MODES[one_of("conv", "padding_mode", padding_mode, MODES)],
            channels_last=is_channels_last("conv", layout),
        )

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x, w, *_), (y,) = inputs, outputs
        if names := self.relate_operands(s, inputs, y):
            self.relate_channels(s, inputs, y, w[1] * self.groups, w[0])
            sizes = self.sizes(x)[2:]
            counts = [self.window.axis(i).windows(s, name, x, sizes[i], w[2 + i]) for i, name in enumerate(names)]
            self.gives(s, y, [None, None, *counts])

    def reach(self, node: Node, index: int, size: int) -> Reach | None:
        axis, kernel = self.window.axis(index), node.inputs[1].shape[2 + index]
        return None if self.padding_mode == "wrap" and any(axis.pads(size, kernel)) else axis.reach(size, kernel)

    def multiply_adds(self, node: Node) -> int:
        return math.prod(node.outputs[0].shape) * math.prod(node.inputs[1].shape[1:])

    def compute(self, *inputs: Array) -> tuple[Array]:
        x, w, *bias = inputs
        kernel = w.shape[2:]
        sizes = [self.window.axis(index).output_size(size, kernel[index]) for index, size in enumerate(x.shape[2:])]
        x = np.pad(x, [(0, 0), (0, 0), *self.window.pads(x.shape[2:], kernel)], self.padding_mode)  # type: ignore[call-overload]
        y = np.zeros((len(x), len(w), *sizes), np.result_type(*inputs, np.float32))
        for tap, view in self.window.taps(_by_group(x, self.groups, 1), kernel, sizes):
            y += np.einsum("gfc,ngc...->ngf...", _by_group(w, self.groups, 0)[trailing(tap)], view).reshape(y.shape)
        for b in bias:
            y += b.reshape(-1, *[1] * len(sizes))
        return (y,)

    def simplify(self, node: Node) -> list[Value] | None:
        if self.padding_mode == "constant":
            return None
        x, w, *bias = node.inputs
        padded = pad_spatial(x, self.window.pads(x.shape[2:], w.shape[2:]), self.padding_mode)
        return [replace(self, window=replace(self.window, padding=0), padding_mode="constant")(padded, w, *bias)]

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        x, w = node.inputs[:2]
        dx = ConvTranspose(self.window, self.groups, self.algorithm, output_size=x.shape[2:])(dy, w)
        return dx, self.weight_gradient(w)(x, dy), *_bias_gradient(node, dy)


@register
class ConvTranspose(_Convolution):
    """The adjoint of `Conv` in x, plus a bias. The weight is (channels, filters / groups, *kernel).

    Several sizes give one size under a strided convolution. `output_size` or `output_padding` picks among them.
    """

    name = "conv_transpose"

    output_padding: int | tuple[int, ...] = 0
    output_size: tuple[int, ...] | None = None

    @staticmethod
    def parse(
        stride: object,
        padding: object,
        dilation: object,
        groups: object,
        layout: object,
        algorithm: object,
        output_padding: object,
        output_size: object,
    ) -> ConvTranspose:
        name = ConvTranspose.name
        extra = whole_numbers(name, "output_padding", output_padding, 0)
        if output_size is not None and any(listed(extra)):
            raise ArgumentError(f"{name} takes output_size or output_padding, but got {output_size} and {extra}.")
        return ConvTranspose(
            Window.parse(name, stride, padding, dilation),
            whole_number(name, "groups", groups, 1),
            one_of(name, "algorithm", algorithm, ALGORITHMS),
            extra,
            None
            if output_size is None
            else tuple(whole_number(name, "output_size", n, 0) for n in listed(output_size)),
            channels_last=is_channels_last(name, layout),
        )

    @property
    def differentiated_whole(self) -> bool:
        return not self.channels_last

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x, w, *_), (y,) = inputs, outputs
        names = self.relate_operands(s, inputs, y, output_padding=self.output_padding, output_size=self.output_size)
        if names:
            self.relate_channels(s, inputs, y, w[0], w[1] * self.groups)
            sizes = self.sizes(x)[2:]
            self.gives(
                s, y, [None, None, *(self._size(s, i, name, x, sizes[i], w[2 + i]) for i, name in enumerate(names))]
            )

    def reach(self, node: Node, index: int, size: int) -> Reach:
        """Invert the convolution's reach: input i feeds a span of outputs that begins at i × stride - padding."""
        axis, outputs = self.window.axis(index), node.outputs[0].shape[index + 2 - self.channels_last]
        forward = axis.reach(outputs, node.inputs[1].shape[2 + index])
        return Reach(0, min(axis.stride - 1 - forward.last, -forward.first), -forward.first, 1, axis.stride)

    def multiply_adds(self, node: Node) -> int:
        return math.prod(node.inputs[0].shape) * math.prod(node.inputs[1].shape[1:])

    def _size(self, s: Solver, index: int, name: str, x: Operand, size: Dim, kernel: Dim) -> Dim:
        axis, extra, kernel = self.window.axis(index), along(self.output_padding, index), kernel_size(s, name, kernel)
        if self.output_size is not None:
            wanted = Dim(self.output_size[index])
            s.equal(axis.output_size(wanted, kernel), size, partial(self._unreachable, s, index, name, x, size, kernel))
            return wanted
        if extra >= (limit := 1 if isinstance(axis.padding, str) else max(axis.stride, axis.dilation)):
            s.fail(f"needs an output_padding below {limit}, by its stride, dilation and padding, but has {extra}")
        result = axis.transposed_size(size, kernel) + extra
        s.at_least(size, 1, lambda size, _: f"needs a {name} of at least 1, but {x} has {size}")
        s.at_least(result, 1, lambda size, _: f"has so much padding, {axis.padding}, that a {name} of {size} is left")
        return result

    def _unreachable(self, s: Solver, index: int, name: str, x: Operand, size: Dim, kernel: Dim, *_: Dim) -> str:
        axis = self.window.axis(index)
        least = axis.transposed_size(size, kernel) - (axis.stride - 1) * isinstance(axis.padding, str)
        sizes = f"{s.known(least)} to {s.known(least + (axis.stride - 1))}"
        return f"can make a {name} of {sizes} from {x} with stride {axis.stride}, but output_size is {self.output_size}"

    def compute(self, *inputs: Array) -> tuple[Array]:
        x, w, *bias = inputs
        kernel, axes = w.shape[2:], [self.window.axis(index) for index in range(x.ndim - 2)]
        sizes = self.output_size or [
            axis.transposed_size(x.shape[2 + i], kernel[i]) + along(self.output_padding, i)
            for i, axis in enumerate(axes)
        ]
        pads = self.window.pads(sizes, kernel)
        padded = [size + sum(pair) for size, pair in zip(sizes, pads, strict=True)]
        y = np.zeros((len(x), w.shape[1] * self.groups, *padded), np.result_type(*inputs, np.float32))
        for tap, view in self.window.taps(_by_group(y, self.groups, 1), kernel, x.shape[2:]):
            view += np.einsum(
                "gcf,ngc...->ngf...", _by_group(w, self.groups, 0)[trailing(tap)], _by_group(x, self.groups, 1)
            )
        for b in bias:
            y += b.reshape(-1, *[1] * len(sizes))
        return (y[trailing(slice(before, before + size) for size, (before, _) in zip(sizes, pads, strict=True))],)

    def simplify(self, node: Node) -> list[Value] | None:
        if self._prefers_columns(node):
            return [self._by_columns(node)]
        return None if self._is_primitive(node) else [self._by_phases(node)]

    def _by_phases(self, node: Node) -> Value:
        """Compute the result by a plain convolution for each phase. Outputs that no input reaches get only the bias."""
        (x, w, *bias), (y,) = node.inputs, node.outputs
        channels, filters, *kernel = w.shape
        grouped = reshape(w, [self.groups, channels // self.groups, filters, *kernel])
        w = transpose(grouped, [0, 2, 1, *range(3, len(grouped.shape))])
        w = reshape(w, [self.groups * filters, channels // self.groups, *kernel])

        axes = (phases(a, self.window.axis(a - 2), x.shape[a], w.shape[a], y.shape[a]) for a in range(2, len(y.shape)))
        places, pieces = [], []
        for phase in product(*axes):
            window = Window(1, tuple(p.dilation for p in phase), tuple(p.padding for p in phase))
            operands = take(x, *(p.inputs for p in phase)), take(w, *(p.taps for p in phase)), *bias
            pieces.append(Conv(window, self.groups, self.algorithm)(*operands))
            places.append(tuple(p.outputs for p in phase))
        if len(pieces) == 1 and pieces[0].shape == y.shape:
            return pieces[0]
        rest = cast(reshape(bias[0], [y.shape[1], *[1] * len(kernel)]), y.dtype) if bias else full((), 0, y.dtype)
        return Assemble(tuple(places))(broadcast(rest, y.shape), *pieces)

    def _is_primitive(self, node: Node) -> bool:
        """Tell whether this is a usual upsampling layer, whose few phases all have taps and can share one window."""
        x, w = node.inputs[:2]
        axes = [(self.window.axis(index), size) for index, size in enumerate(w.shape[2:])]
        fits = all(axis.dilation == 1 and axis.stride <= min(size, _LONGEST_PRIMITIVE_STRIDE) for axis, size in axes)
        return fits and any(axis.stride > 1 for axis, _ in axes) and 0 not in x.shape + w.shape

    def _prefers_columns(self, node: Node) -> bool:
        """Tell whether the input is so tiny, or the phases so many, that preparing each phase would not pay."""
        (x, w, *_), (y,) = node.inputs, node.outputs
        count = math.prod(min(self.window.axis(index).stride, size) for index, size in enumerate(w.shape[2:]))
        per_channel = max(math.prod(w.shape[2:] + x.shape[2:]), math.prod(self._uncropped_size(node)))
        elements = math.prod(y.shape[:2]) * per_channel
        limit = _MOST_COLUMNS if count <= _MOST_PHASES else 8 * math.prod(y.shape)
        return count > 1 and 0 not in x.shape and 0 < elements <= limit

    def _uncropped_size(self, node: Node) -> tuple[int, ...]:
        """Return the spatial size that the inputs reach, before the padding is cut off."""
        (x, w, *_), window = node.inputs, replace(self.window, padding=0)
        return tuple(window.axis(i).transposed_size(size, w.shape[2 + i]) for i, size in enumerate(x.shape[2:]))

    def _by_columns(self, node: Node) -> Value:
        """Compute the result as a matrix product of the weights and the voxels, and then an overlap-add (col2im)."""
        (x, w, *bias), (y,) = node.inputs, node.outputs
        (batch, channels, *sizes), kernel, groups = x.shape, w.shape[2:], self.groups
        rows = reshape(w, [groups, channels // groups, math.prod(w.shape[1:])])
        voxels = reshape(cast(x, arithmetic(y.dtype)), [batch, groups, channels // groups, math.prod(sizes)])
        columns = reshape(MatMul()(transpose(rows, [0, 2, 1]), voxels), [batch, y.shape[1], *kernel, *sizes])
        uncropped = self._uncropped_size(node)
        summed = OverlapAdd(Patches(kernel, replace(self.window, padding=0)), uncropped)(columns)
        kept = [
            (before, before + y.shape[2 + i]) for i, (before, _) in enumerate(self.window.pads(y.shape[2:], kernel))
        ]
        unreached = [(0, max(stop - size, 0)) for (_, stop), size in zip(kept, uncropped, strict=True)]
        result = take(pad_spatial(summed, unreached), *(Cut(axis, *ends) for axis, ends in enumerate(kept, 2)))
        return cast(result + reshape(bias[0], [y.shape[1], *[1] * len(kernel)]) if bias else result, y.dtype)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        x, w = node.inputs[:2]
        # A dilation allows more output_padding than the stride does. That adds windows which belong to no input, so
        # they are cut off.
        conv = Conv(self.window, self.groups, self.algorithm)
        dx = take(conv(dy, w), *(Cut(axis, 0, size) for axis, size in enumerate(x.shape)))
        return dx, self.weight_gradient(w)(dy, x), *_bias_gradient(node, dy)


@register
class WeightGradient(Op):
    """The adjoint of `Conv` in the weight, from x and the result's gradient, which may lack the last windows."""

    name = "conv_weight_gradient"

    window: Window
    groups: int
    kernel: tuple[int, ...]
    algorithm: str = "auto"

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        x, dy = inputs
        s.gives_floats(outputs[0], x, dy)
        for operand in inputs:
            s.has_rank(operand, 2 + len(self.kernel))
        s.gives_shape(outputs[0], [dy[1], x[1] // self.groups, *self.kernel])

    def reference(self, *inputs: Array) -> tuple[Array]:
        x, dy = inputs
        x = _by_group(np.pad(x, [(0, 0), (0, 0), *self.window.pads(x.shape[2:], self.kernel)]), self.groups, 1)
        dw = np.zeros((dy.shape[1], x.shape[2], *self.kernel), np.result_type(*inputs, np.float32))
        flat = math.prod(dy.shape[2:])
        for tap, view in self.window.taps(x, self.kernel, dy.shape[2:]):
            rows, columns = (a.reshape(*a.shape[:3], flat) for a in (_by_group(dy, self.groups, 1), view))
            dw[trailing(tap)] = np.einsum("ngfp,ngcp->gfc", rows, columns).reshape(dw.shape[:2])
        return (dw,)
