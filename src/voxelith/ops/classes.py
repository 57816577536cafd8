"""From class scores to probabilities and labels."""

from collections.abc import Sequence

import numpy as np

from voxelith.ir import Footprint, Gradients, Node, Op, Operands, Value, Values, pointwise_except, register
from voxelith.ops.arithmetic import Exp
from voxelith.ops.elementwise import cast, widen
from voxelith.ops.reduce import ArgMax, Sum
from voxelith.shapes import Solver
from voxelith.shapes.dtypes import Array


@register
class Softmax(Op):
    name = "softmax"

    axis: int
    log: bool = False

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x,), (y,) = inputs, outputs
        s.gives_floats(y, x)
        s.same_shape(x, y)
        if x.dims is not None:
            s.axes(x, [self.axis])

    def reference(self, *inputs: Array) -> tuple[Array]:
        x = inputs[0].astype(float)
        below = x - x.max(self.axis, keepdims=True, initial=-np.inf)
        total = np.exp(below).sum(self.axis, keepdims=True)
        return (below - np.log(total) if self.log else np.exp(below) / total,)

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        (y,), dy, total = node.outputs, widen(dy), Sum((self.axis,), keep_axes=True)
        return (dy - Exp()(y) * total(dy) if self.log else y * (dy - total(dy * y)),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return [pointwise_except(node, [self.axis])]


@register
class TemperedSoftmax(Op):
    """The softmax of x / temperature. It is one op so that the quotient is never rounded to a 16-bit float."""

    name = "tempered_softmax"

    softmax: Softmax
    temperature: float

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        self.softmax.relate(s, inputs, outputs)

    def reference(self, *inputs: Array) -> tuple[Array]:
        return self.softmax.reference(inputs[0].astype(float) / self.temperature)

    def expand(self, node: Node) -> Values:
        return (self.softmax(node.inputs[0] / self.temperature),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return self.softmax.footprints(node)


@register
class Labels(Op):
    """The channel with the highest score, as one channel of the smallest unsigned type that holds every label.

    The first wins a tie and NaN beats any number, as in NumPy. A single channel is compared with `threshold`.
    """

    name = "labels"

    threshold: float = 0.0

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        (x,), (y,) = inputs, outputs
        if (rank := s.same_rank(x, y)) is None:
            return
        if rank < 2:
            s.fail(f"needs a batch and a channel axis, but {x} has {rank} axes")
        s.gives_shape(y, [x[0], 1, *x.shape[2:]])
        s.at_least(x[1], 1, lambda classes, _: f"needs a class, but {x} has {classes} channels")
        if classes := s.known(x[1]):
            s.has_dtype(y, np.min_scalar_type(classes - 1))

    def reference(self, *inputs: Array) -> tuple[Array]:
        (x,) = inputs
        labels = x > self.threshold if x.shape[1] == 1 else x.argmax(1, keepdims=True)
        return (labels.astype(np.min_scalar_type(x.shape[1] - 1)),)

    def expand(self, node: Node) -> Values:
        (x,), dtype = node.inputs, node.outputs[0].dtype
        return (cast(x > self.threshold, dtype) if x.shape[1] == 1 else ArgMax((1,), True, dtype=dtype)(x),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return [pointwise_except(node, [1])]
