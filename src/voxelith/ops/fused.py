"""An op and the activation that follows it, as one node."""

from collections.abc import Sequence

from voxelith.ir import Array, Op, register
from voxelith.ops.activation import Activation
from voxelith.shapes import Operand, Solver


@register
class Fused(Op):
    name = "fused"

    head: Op
    activation: Activation

    def relate(self, s: Solver, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
        self.head.relate(s, inputs, outputs)

    def reference(self, *inputs: Array) -> tuple[Array]:
        return self.activation.reference(*self.head.reference(*inputs))
