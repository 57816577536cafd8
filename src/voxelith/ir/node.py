"""Values, the nodes that compute them, and the `Op` base class that says what a node computes.

The three refer to each other, so they share this module. Nothing here looks beyond one node and its inputs. Only
parameters change once they are built, so several graphs can share the same nodes.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, ClassVar, Protocol, TypeAlias, TypeVar, cast, dataclass_transform

from voxelith.errors import ArgumentError
from voxelith.ir.footprint import Footprint, Reach, in_place
from voxelith.shapes import Operand, Solver, TensorType, format_shape
from voxelith.shapes.dtypes import Array, DType

REGISTRY: dict[str, type[Op]] = {}

_MOST_INFERRED = 2048
_inferred: dict[Hashable, list[TensorType]] = {}  # the types of outputs, by the op and the types of its inputs


def _operator(name: str, reflected: bool = False) -> Callable[[Value, Value | float], Value]:
    def method(*operands: Any) -> Value:
        return REGISTRY[name]()(*(operands[::-1] if reflected else operands))

    return method


@dataclass(frozen=True, eq=False)
class Scope:
    """A layer, after which its results and its parameters are named. Without a name, each graph numbers it."""

    stem: str
    name: str | None = None


@dataclass(frozen=True)
class InnerName:
    """What a value is called in a graph that was called on graph values.

    The outer graph keeps the names of a `group` if they are all free, and otherwise gives them all one suffix.
    """

    text: str
    group: Scope


class Initialiser(Protocol):
    def __call__(self, value: Value, types: Mapping[Value, TensorType], name: str, seed: int) -> Array | None:
        """Return a parameter's initial data, or None if `types` does not determine it yet."""


@dataclass(eq=False, repr=False)
class Value:
    """An input, a parameter (it has data, or an initialiser until its shape is known) or a node's output."""

    name: str | None
    type: TensorType
    node: Node | None = None
    data: Array | None = None
    initialiser: Initialiser | None = None
    scope: Scope | None = None
    role: str = ""  # a parameter's name within its layer, such as "weight"
    inner_name: InnerName | None = None
    is_frozen: bool = False  # A parameter that gets no gradient unless it is named, such as an exporter's constant.

    @property
    def is_parameter(self) -> bool:
        return self.data is not None or self.initialiser is not None

    # `shape` and `dtype` serve gradients and expansions, which see only values whose types are fully known.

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
        """Return a new node whose outputs' types are known already."""
        node = Node(op, tuple(inputs), name)
        node.outputs = tuple(Value(None, known, node) for known in types)
        return node

    @staticmethod
    def untyped(op: Op, inputs: Sequence[Value], name: str | None = None) -> Node:
        """Return a new node whose outputs' types are still to be inferred."""
        return Node.typed(op, inputs, [TensorType()] * op.output_count, name)


def constant(data: Array, name: str | None = None) -> Value:
    return Value(name, TensorType(data.shape, data.dtype), data=data)


Operands: TypeAlias = Sequence[Operand]
Values: TypeAlias = Sequence[Value]
# One gradient for each input or output. None stands for zero, as does an entry that is left off the end.
Gradients: TypeAlias = Sequence[Value | None]


@dataclass(frozen=True)
class Op(ABC):
    """What a node computes. An op is a hashable value, and its fields are the node's attributes.

    A primitive op has a gradient, and a kernel in each back end. Any other expands into primitive ones, and so gets
    both. `expand`, `gradient`, `footprints` and `multiply_adds` run once all shapes and dtypes are known.
    """

    name: ClassVar[str]

    @property
    def title(self) -> str:
        """The op's name in listings and messages."""
        return self.name

    @property
    def differentiated_whole(self) -> bool:
        """Whether the op has a gradient of its own, which is cheaper than that of its expansion."""
        return False

    @property
    def output_count(self) -> int:
        return 1

    @abstractmethod
    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        """State the relations between the operands' shapes and dtypes. This may run many times."""

    def with_computed_attributes(self, node: Node, s: Solver, operand_of: Callable[[Value], Operand]) -> tuple[Op, int]:
        """Return the op with computed attributes filled in, and how many inputs are its own. See `ops.sizes`."""
        return self, len(node.inputs)

    @abstractmethod
    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        """Compute the outputs in plain NumPy, as the oracle for kernels. Their dtypes may be wider than the op's."""

    def expand(self, node: Node) -> Values | None:
        """Return the node's outputs as computed by simpler ops, or None if this op is primitive."""
        return None

    def gradient(self, node: Node, dy: Value, *later: Value | None) -> Gradients:
        """Return the inputs' gradients, given the outputs'. The caller sums each to its input's shape, and casts it."""
        raise ArgumentError(f"{self.name} has no gradient.")

    def footprints(self, node: Node) -> Sequence[Footprint | None]:
        """Return the footprint in each input, or None for an input whose elements are not read.

        Inputs that are left off the end may be read anywhere.
        """
        return ()

    def multiply_adds(self, node: Node) -> int:
        """Count the multiply-adds in the sums of products that define the op."""
        return 0

    def __call__(self, *inputs: Any) -> Value:
        """Apply the op to the inputs, and return the new node's first output."""
        return infer_locally(Node.untyped(self, inputs)).outputs[0]

    def arguments(self, inputs: Sequence[str]) -> list[str]:
        """Return the op's arguments as a listing shows them: the inputs' names, then the attributes."""
        return [*inputs, *attributes(self)]


def attributes(value: Any) -> Iterator[str]:
    """Yield "name=value" for each field of a dataclass that differs from its default.

    A field whose value has an `attributes` method yields what that returns instead.
    """
    for attribute in (attribute for attribute in fields(value) if attribute.repr):
        if hasattr(item := getattr(value, attribute.name), "attributes"):
            yield from item.attributes()
        elif not _same(item, attribute.default):
            yield f"{attribute.name}={item}"


def _same(value: object, default: object) -> bool:
    return type(value) is type(default) and value == default  # NumPy's float64 dtype compares equal to None.


_OpT = TypeVar("_OpT", bound=Op)


@dataclass_transform(frozen_default=True)
def register(op: type[_OpT]) -> type[_OpT]:
    # A module runs twice if its first import was interrupted.
    assert str(REGISTRY.get(op.name, op)) == str(op), f"two ops are called {op.name}"
    REGISTRY[op.name] = op
    return dataclass(frozen=True)(op)


def pointwise_except(node: Node, mixed: Iterable[int] = ()) -> dict[int, Reach]:
    """Return the footprint in a first input that is read in place along all but the `mixed` axes."""
    rank = len(node.inputs[0].shape)
    return in_place(set(range(rank)) - {axis % rank for axis in mixed})


class LocalSolver(Solver):
    """A solver that knows of each value only what the value's own type says."""

    def __init__(self) -> None:
        super().__init__()
        self.operands: dict[Value, Operand] = {}

    def operand_of(self, value: Value) -> Operand:
        if value not in self.operands:
            self.operands[value] = Operand(value.name or "input")
            self.has_type(self.operands[value], value.type)
        return self.operands[value]


def relate(
    node: Node, s: Solver, inputs: list[Operand], outputs: list[Operand], operand_of: Callable[[Value], Operand]
) -> None:
    op, count = node.op.with_computed_attributes(node, s, operand_of)
    op.relate(s, inputs[:count], outputs)


def infer_locally(node: Node, roles: Sequence[str] = ()) -> Node:
    """Set the types of a new node's outputs from the types of its inputs alone, and return the node.

    An error message calls an input that has no name by its entry in `roles`.
    """
    # Passes build the same few nodes over and over. An op with computed attributes looks beyond its inputs' types.
    is_plain = type(node.op).with_computed_attributes is Op.with_computed_attributes and all(
        x.type.is_shape_known for x in node.inputs
    )
    key = (node.op, *(x.type for x in node.inputs)) if is_plain and node.inputs else None
    if (types := _inferred.get(key)) is None:
        types = _solve_locally(node, roles)
        if len(_inferred) > _MOST_INFERRED:
            _inferred.clear()
        if key:
            _inferred[key] = types
    for y, known in zip(node.outputs, types, strict=True):
        y.type = known
    return node


def _solve_locally(node: Node, roles: Sequence[str]) -> list[TensorType]:
    solver = LocalSolver()
    operands = [Operand(x.name or (roles[i] if roles else f"input {i}")) for i, x in enumerate(node.inputs)]
    results = [Operand("output") for _ in node.outputs]
    for operand, value in zip(operands, node.inputs, strict=True):
        solver.add(f"{operand}, shape {format_shape(value.type.shape)}", partial(solver.has_type, operand, value.type))
        solver.operands[value] = operand
    title = f"{node.op.title} {node.name!r}" if node.name else node.op.title
    solver.add(title, partial(relate, node, solver, operands, results, solver.operand_of))
    return list(map(solver.type_of, results))
