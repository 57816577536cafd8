"""Values and the nodes that compute them. Only parameters change once built, so graphs can share them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, cast

from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import Array, DType

if TYPE_CHECKING:
    from voxelith.ir.op import Op

REGISTRY: dict[str, type[Op]] = {}


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(*operands: Any) -> Value:
        return REGISTRY[name]()(*(operands[::-1] if reflected else operands))

    return method


@dataclass(frozen=True, eq=False)
class Scope:
    """A layer, after which its results and its parameters are named. Without a name, each graph numbers it."""

    stem: str
    name: str | None = None


class Initialiser(Protocol):
    def __call__(self, value: Value, types: Mapping[Value, TensorType], name: str, seed: int) -> Array | None:
        """A parameter's first data, or None while `types` leaves that open."""


@dataclass(eq=False, repr=False)
class Value:
    """An input, a parameter (it has data, or an initialiser until its shape is known) or a node's output."""

    name: str | None
    type: TensorType
    node: Node | None = None
    data: Array | None = None
    initialiser: Initialiser | None = None
    scope: Scope | None = None
    role: str = ""  # in its scope

    @property
    def is_parameter(self) -> bool:
        return self.data is not None or self.initialiser is not None

    # For gradients and expansions, which see only values whose types are fully known.

    @property
    def shape(self) -> tuple[int, ...]:
        return cast(tuple[int, ...], self.type.shape)

    @property
    def dtype(self) -> DType:
        return cast(DType, self.type.dtype)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")

    def __neg__(self) -> Value:
        return REGISTRY["negative"]()(self)


@dataclass(eq=False, repr=False)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    name: str | None = None
    outputs: tuple[Value, ...] = field(init=False)

    @staticmethod
    def typed(op: Op, inputs: Sequence[Value], types: Sequence[TensorType], name: str | None = None) -> Node:
        """A new node whose outputs' types are known already."""
        node = Node(op, tuple(inputs), name)
        node.outputs = tuple(Value(None, known, node) for known in types)
        return node


def constant(data: Array, name: str | None = None) -> Value:
    return Value(name, TensorType(data.shape, data.dtype), data=data)
