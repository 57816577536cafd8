"""Sizes as values: the shape of a tensor, small arithmetic on that, and ops whose attributes come from it.

Models compute, say, the target of a reshape from a shape. Such values hold dimension expressions while shapes are
solved, and numbers once all are known. By then an attribute is a plain number, and the arithmetic is dead code.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from voxelith.ir import Footprint, LocalSolver, Node, Op, Operands, Value, Values, apply, register
from voxelith.ops.elementwise import Elementwise, Scalar
from voxelith.ops.joining import Concat, Split
from voxelith.ops.pad import Pad
from voxelith.ops.reduce import Product
from voxelith.ops.slicing import Cut
from voxelith.ops.views import Constant, Rearrangement
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import INT64, Array, Number

OperandOf: TypeAlias = Callable[[Value], Operand]
# An element of such a value: a number, an expression, or None if it is not known yet.
Entry: TypeAlias = Number | Dim | None

MOST_ENTRIES = 256
_MOST_NODES = 1000
_LONGEST_RANGE = 1 << 20  # Each number of a constant is a Python object.


@register
class ShapeOf(Op):
    name = "shape"

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.has_dtype(outputs[0], INT64)
        s.gives_shape(outputs[0], [s.rank(inputs[0])])
        if inputs[0].dims is None and (rank := s.known(outputs[0][0])) is not None and rank <= MOST_ENTRIES:
            s.has_rank(inputs[0], rank)

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (np.array(inputs[0].shape, INT64),)

    def expand(self, node: Node) -> Values:
        return (Constant.of(np.array(node.inputs[0].shape, INT64))(),)

    def footprints(self, node: Node) -> Sequence[Footprint | None]:
        return [None]


@register
class Arange(Op):
    """The whole numbers from 0 up to `count`, as int64. Models build coordinates from them."""

    name = "arange"

    count: int | Dim

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.has_dtype(outputs[0], INT64)
        s.gives_shape(outputs[0], [self.count])
        if (count := s.known(Dim.of(self.count)) or 0) > _LONGEST_RANGE:
            s.fail(f"would count to {count:,}, and the limit is {_LONGEST_RANGE:,}")

    def reference(self, *inputs: Array) -> tuple[Array]:
        count: Any = self.count
        return (np.arange(count, dtype=INT64),)

    def expand(self, node: Node) -> Values:
        return (Constant.of(np.arange(node.outputs[0].shape[0], dtype=INT64))(),)


@dataclass(frozen=True)
class Slot:
    """A placeholder for a number among an op's attributes: an element of a value, counted in row-major order."""

    source: Any  # the value or, inside `Sized`, its number among the values that fill slots
    index: int

    def __repr__(self) -> str:
        return f"{self.source}[{self.index}]"


def map_slots(attribute: Any, change: Callable[[Slot], Any]) -> Any:
    if isinstance(attribute, Slot):
        return change(attribute)
    if isinstance(attribute, tuple):
        return tuple(map_slots(item, change) for item in attribute)
    if isinstance(attribute, Op | Cut):
        return replace(attribute, **{name: map_slots(item, change) for name, item in vars(attribute).items()})
    return attribute


@register
class Sized(Op):
    """An op with slots. Its own inputs come first, and then the `sources` values that fill the slots."""

    name = "sized"

    op: Op
    sources: int

    @property
    def title(self) -> str:
        return self.op.title

    @property
    def output_count(self) -> int:
        return self.op.output_count

    def with_computed_attributes(self, node: Node, s: Solver, operand_of: OperandOf) -> tuple[Op, int]:
        sources = [entries(x, s, operand_of) for x in node.inputs[-self.sources :]]

        def fill(slot: Slot) -> Entry:
            entry: Entry = sources[slot.source].item(slot.index) if sources[slot.source].size else None
            return s.stand_in(slot) if entry is None else entry

        return map_slots(self.op, fill), len(node.inputs) - self.sources

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        raise AssertionError("its attributes are computed first")

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        op: Op = map_slots(self.op, lambda slot: inputs[slot.source - self.sources].item(slot.index))
        return op.reference(*inputs[: -self.sources])

    def arguments(self, inputs: Sequence[str]) -> list[str]:
        own, sources = inputs[: -self.sources], inputs[-self.sources :]
        return map_slots(self.op, lambda slot: Slot(sources[slot.source], slot.index)).arguments(own)


def apply_sized(op: Op, *inputs: Value, roles: Sequence[str]) -> Node:
    """Return a new node as `apply` does, for an op that may have slots."""
    sources: dict[Value, int] = {}
    numbered = map_slots(op, lambda slot: Slot(sources.setdefault(slot.source, len(sources)), slot.index))
    sized = Sized(numbered, len(sources)) if sources else op
    return apply(sized, *inputs, *sources, roles=[*roles, *["sizes"] * len(sources)])


def arithmetic_behind(value: Value) -> list[Node] | None:
    """Return the nodes that compute a value, in order, or None unless it is small and made of shapes and constants."""
    order: dict[Node, None] = {}
    stack, seen = [(value, False)], set[Value]()
    while stack:
        x, ready = stack.pop()
        if x.node is None or not is_small(x) or len(seen) > _MOST_NODES:
            return None
        if ready:
            order[x.node] = None
        elif x not in seen:
            seen.add(x)
            stack += [(x, True), *((y, False) for y in x.node.inputs if not isinstance(x.node.op, ShapeOf))]
    return list(order)


def is_small(value: Value) -> bool:
    return value.type.is_shape_known and value.type.dtype is not None and math.prod(value.shape) <= MOST_ENTRIES


def entries(value: Value, s: Solver, operand_of: OperandOf) -> Array:
    """Return a value's elements as an array of `Entry`, which is empty unless it has `arithmetic_behind` it."""
    found: dict[Value, Array] = {}
    for node in arithmetic_behind(value) or ():
        if isinstance(node.op, ShapeOf):
            x = operand_of(node.inputs[0])
            s.has_rank(x, node.outputs[0].shape[0])
            results = [np.array([_entry(s, size) for size in x.shape], object)]
        else:
            results = _evaluate(node, s, [found[x] for x in node.inputs])
        found.update(zip(node.outputs, results, strict=True))
    return found.get(value, np.empty(0))


def known_entries(value: Value) -> Array:
    """Return a value's `entries` as far as the values' own types determine them, without solving the graph."""
    solver, found = LocalSolver(), []
    solver.add("shape", lambda: found.append(entries(value, solver, solver.operand_of)))
    return found[-1]


def is_shape_of(value: Value, x: Value, axes: Sequence[int] | None = None) -> list[bool | None]:
    """Tell whether each element of a value is x's size on the matching one of `axes`. None means not known."""
    solver, count = LocalSolver(), math.prod(value.shape)
    found: list[bool | None] = [None] * count

    def compare() -> None:
        for index, entry in enumerate(entries(value, solver, solver.operand_of).flat):
            if isinstance(entry, int | Dim):
                size = solver.operand_of(x)[axes[index] if axes else index]
                found[index] = None if (gap := solver.known(size - entry)) is None else gap == 0

    if arithmetic_behind(value):
        solver.add("shape", compare)
    return found


def settle(node: Node, types: Mapping[Value, Any]) -> tuple[Op, int]:
    """Return the node's op with its slots filled, and how many of the inputs are its own. Every type must be known."""

    def operand_of(x: Value) -> Operand:
        return Operand("", tuple(map(Dim, types[x].shape)))

    solver, found = Solver(), []
    solver.add(node.op.title, lambda: found.append(node.op.with_computed_attributes(node, solver, operand_of)))
    return found[-1]


def _entry(s: Solver, size: Dim | Number | None) -> Entry:
    return size if not isinstance(size, Dim) or (number := s.known(size)) is None else number


def _is_number(entry: Entry) -> bool:
    return entry is not None and not isinstance(entry, Dim)


def _evaluate(node: Node, s: Solver, arrays: Sequence[Array]) -> list[Array]:
    op = node.op

    def on_numbers(*operands: Any) -> list[Array]:
        with np.errstate(all="ignore"):
            results = op.reference(*(np.array(a, x.dtype) for a, x in zip(operands, node.inputs, strict=True)))
            return [np.asarray(a).astype(y.dtype).astype(object) for a, y in zip(results, node.outputs, strict=True)]

    def on_entries(*operands: Entry) -> Entry:
        if all(map(_is_number, operands)):
            return on_numbers(*operands)[0].item()
        assert isinstance(op, Elementwise)
        return _entry(s, op.on_sizes(s, *op.operands(operands)))

    if all(_is_number(entry) for array in arrays for entry in array.flat):
        return on_numbers(*arrays)
    if isinstance(op, Rearrangement | Concat | Split):
        # The op's reference is applied to the entries' indices in a pool, not to the entries. Index 0 is the padding.
        pool = np.concatenate(
            [np.array([op.value.value if isinstance(op, Pad) else 0], object), *map(np.ravel, arrays)]
        )
        ends = 1 + np.cumsum([a.size for a in arrays])
        numbers = (np.arange(end - a.size, end).reshape(a.shape) for a, end in zip(arrays, ends, strict=True))
        moved = (replace(op, value=Scalar(0)) if isinstance(op, Pad) else op).reference(*numbers)
        return [pool[places.ravel()].reshape(places.shape) for places in moved]
    results = [np.full(y.shape, None, object) for y in node.outputs]
    if isinstance(op, Elementwise):
        results[0].flat[:] = [on_entries(*operands) for operands in np.broadcast(*arrays)]
    elif isinstance(op, Product) and results[0].size == 1 and all(isinstance(n, int | Dim) for n in arrays[0].flat):
        results[0].flat[:] = [_entry(s, s.product(map(Dim.of, arrays[0].flat)))]
    return results
