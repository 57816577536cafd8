"""The base of every op, and the registry of them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, TypeAlias, TypeVar, dataclass_transform

from numpy.typing import NDArray

from voxelith.shapes import Operand, Solver

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Op(ABC):
    """What a node computes. An op is a hashable value, and its fields are the node's attributes."""

    name: ClassVar[str]
    output_count: ClassVar[int] = 1

    @abstractmethod
    def relate(self, s: Solver, inputs: Sequence[Operand], outputs: Sequence[Operand]) -> None:
        """State the relations between the operands' shapes and dtypes. This may run many times."""

    @abstractmethod
    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        """The outputs, in plain NumPy: the oracle for every kernel."""

    def attributes(self) -> str:
        """The attributes that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return ", ".join(f"{field.name}={value}" for field, value in values if value != field.default)


REGISTRY: dict[str, type[Op]] = {}

_OpT = TypeVar("_OpT", bound=Op)


@dataclass_transform(frozen_default=True)
def register(op: type[_OpT]) -> type[_OpT]:
    assert op.name not in REGISTRY, f"two ops are called {op.name}"
    REGISTRY[op.name] = op
    return dataclass(frozen=True)(op)
