"""The ops that fusion makes, each of which stands for several nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from voxelith.ir import Node, Op, Operands, register
from voxelith.ops.activation import Activation
from voxelith.ops.elementwise import Elementwise, relate_broadcast
from voxelith.shapes import Solver
from voxelith.shapes.dtypes import FLOAT32, Array, DType


@dataclass(frozen=True)
class MultiplyAdd(Elementwise):
    """a * b + c, in one instruction where the machine has it."""

    name = "multiply_add"
    domain = "numbers"

    def function(self, a: Array, b: Array, c: Array) -> Any:
        return a * b + c


@dataclass(frozen=True)
class Link:
    op: Elementwise
    sources: tuple[int, ...]  # the inputs' numbers, counting the chain's inputs and then the earlier links' results


@register
class Chain(Op):
    """Elementwise ops whose results stay in registers. 16-bit floats are rounded only at the end, and by casts."""

    name = "chain"

    links: tuple[Link, ...]

    def dtypes(self, inputs: Sequence[DType]) -> list[DType]:
        """Return the dtypes of the inputs, and then of each link's result."""
        found = list(inputs)
        for link in self.links:
            found.append(link.op.result_dtype(link.op.operands([found[i] for i in link.sources])))
        return found

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.gives_dtype(outputs[0], inputs, lambda dtypes: self.dtypes(dtypes)[-1])
        relate_broadcast(s, inputs, outputs[0])

    def reference(self, *inputs: Array) -> tuple[Array]:
        # A link follows its operands' own dtypes, as in a kernel, and not those that NumPy gave their values.
        values, dtypes = list(inputs), self.dtypes([x.dtype for x in inputs])
        for link in self.links:
            values.append(link.op.evaluate([values[i] for i in link.sources], [dtypes[i] for i in link.sources]))
        return (values[-1],)


@dataclass(frozen=True)
class Sums(Op):
    """Several sums along the same axes, which one pass over their operands computes. The axes stay, at size 1.

    The terms of each are a chain's results, or the elements of an input. `sources` numbers each one's inputs.
    """

    name = "sums"

    axes: tuple[int, ...]
    chains: tuple[Chain | None, ...]
    sources: tuple[tuple[int, ...], ...]

    @property
    def output_count(self) -> int:
        return len(self.chains)

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        for y in outputs:
            s.has_dtype(y, FLOAT32)

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        operands = ([inputs[i] for i in numbers] for numbers in self.sources)
        terms = (
            chain.reference(*own)[0] if chain else own[0] for chain, own in zip(self.chains, operands, strict=True)
        )
        return tuple(term.sum(self.axes, keepdims=True) for term in terms)


@register
class Fused(Op):
    """An op and the activation that follows its first output."""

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
