"""An op and the activation that follows its first output, as one node."""

from voxelith.ir import Array, Node, Op, Operands, register
from voxelith.ops.activation import Activation
from voxelith.shapes import Solver


@register
class Fused(Op):
    name = "fused"

    head: Op
    activation: Activation

    @property
    def output_count(self) -> int:
        return self.head.output_count

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        self.head.relate(s, inputs, outputs)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        first, *later = self.head.reference(*inputs)
        return *self.activation.reference(first), *later


def unfuse(node: Node) -> tuple[Op, Activation | None]:
    return (node.op.head, node.op.activation) if isinstance(node.op, Fused) else (node.op, None)
