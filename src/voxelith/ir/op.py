"""The base of every op."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeAlias, TypeVar, dataclass_transform

from voxelith.errors import ArgumentError
from voxelith.ir.building import apply
from voxelith.ir.footprint import Footprint
from voxelith.ir.node import REGISTRY, Node, Value
from voxelith.shapes import Operand, Solver
from voxelith.shapes.dtypes import Array

Operands: TypeAlias = Sequence[Operand]
Values: TypeAlias = Sequence[Value]
# One for each input or output. None is zero, and so are those left off the end.
Gradients: TypeAlias = Sequence[Value | None]


@dataclass(frozen=True)
class Op(ABC):
    """What a node computes. An op is a hashable value, and its fields are the node's attributes.

    A primitive op has a gradient, and a kernel in each back end. Any other expands into primitive ones, and so gets
    both. `expand` and the methods after it run once all shapes and dtypes are known.
    """

    name: ClassVar[str]

    @property
    def title(self) -> str:
        """Its name in listings and messages."""
        return self.name

    @property
    def differentiated_whole(self) -> bool:
        """It has a gradient of its own, which is cheaper than that of its expansion."""
        return False

    @property
    def output_count(self) -> int:
        return 1

    @abstractmethod
    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        """State the relations between the operands' shapes and dtypes. This may run many times."""

    def settled(self, node: Node, s: Solver, operand_of: Callable[[Value], Operand]) -> tuple["Op", int]:
        """The op whose relations hold, and how many of the inputs are its own. See `ops.sizes`."""
        return self, len(node.inputs)

    @abstractmethod
    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        """The outputs, in plain NumPy: the oracle for every kernel. Their dtypes may be wider than the op's."""

    def expand(self, node: Node) -> Values | None:
        """The node's outputs, computed by simpler ops. None if this one is primitive."""
        return None

    def gradient(self, node: Node, dy: Value, *later: Value | None) -> Gradients:
        """The inputs' gradients from the outputs'. The caller sums each to its input's shape, and casts it."""
        raise ArgumentError(f"{self.name} has no gradient.")

    def footprints(self, node: Node) -> Sequence[Footprint | None]:
        """For the leading inputs, or None for one whose elements are not read. Later ones may be read anywhere."""
        return ()

    def multiply_adds(self, node: Node) -> int:
        """Of the sums of products in its definition."""
        return 0

    def __call__(self, *inputs: Any) -> Value:
        """The first output of a new node."""
        return apply(self, *inputs).outputs[0]

    def arguments(self, inputs: Sequence[str]) -> list[str]:
        """For listings."""
        return [*inputs, *attributes(self)]


def attributes(value: Any) -> Iterator[str]:
    """The fields of a dataclass that differ from their defaults. One that has `attributes` itself gives those."""
    for field in (field for field in fields(value) if field.repr):
        if hasattr(item := getattr(value, field.name), "attributes"):
            yield from item.attributes()
        elif not _same(item, field.default):
            yield f"{field.name}={item}"


def _same(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default  # NumPy's float64 equals None.


_OpT = TypeVar("_OpT", bound=Op)


@dataclass_transform(frozen_default=True)
def register(op: type[_OpT]) -> type[_OpT]:
    assert op.name not in REGISTRY, f"two ops are called {op.name}"
    REGISTRY[op.name] = op
    return dataclass(frozen=True)(op)
