"""Values and the nodes that compute them. Only a parameter's data changes once built, so graphs can share them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from numpy.typing import NDArray

from voxelith.shapes import Operand, Solver, TensorType, format_shape
from voxelith.shapes.dtypes import DType

if TYPE_CHECKING:
    from voxelith.ir.op import Op

Array: TypeAlias = NDArray[Any]

REGISTRY: dict[str, type[Op]] = {}


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(*operands: Any) -> Value:
        return REGISTRY[name]()(*(operands[::-1] if reflected else operands))

    return method


@dataclass(eq=False, repr=False)
class Value:
    """An input (no node, no data), a parameter (data) or a node's output."""

    name: str | None
    type: TensorType
    node: Node | None = None
    data: Array | None = None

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


def apply(
    op: Op, *inputs: Value, name: str | None = None, output_names: Sequence[str | None] = (), roles: Sequence[str] = ()
) -> Node:
    """A new node. What its inputs' types already rule out is refused here, where the caller can see the cause.

    Errors call an input that has no name by its role.
    """
    node = Node(op, inputs, name)
    names = output_names or (None,) * op.output_count
    solver = Solver()
    operands = [Operand(x.name or (roles[i] if roles else f"input {i}")) for i, x in enumerate(inputs)]
    results = [Operand(output or "output") for output in names]
    for operand, value in zip(operands, inputs, strict=True):
        solver.add(f"{operand}, shape {format_shape(value.type.shape)}", partial(solver.has_type, operand, value.type))
    solver.add(f"{op.name} {name!r}" if name else op.name, partial(op.relate, solver, operands, results))
    node.outputs = tuple(Value(output, solver.type_of(y), node) for output, y in zip(names, results, strict=True))
    return node
