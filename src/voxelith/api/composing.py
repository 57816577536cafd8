"""Calls a graph on graph values, so that it becomes a part of another graph.

The inner graph's nodes are built again on the arguments. Its parameters are not copied, so training either graph trains
both. Its named sizes belong to the call: 'd' in the inner graph has nothing to do with 'd' in the outer one.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from typing import Any

from voxelith import ir
from voxelith.errors import DTypeError, ShapeError
from voxelith.functional.values import Value, elementwise
from voxelith.ir.node import InnerName
from voxelith.ops.arithmetic import Quotient
from voxelith.ops.sizes import ShapeOf, Sized, Slot, apply_sized, map_slots
from voxelith.ops.views import Expect
from voxelith.passes.rewriting import rewrite
from voxelith.runtime.arrays import as_array
from voxelith.shapes import Dim, Shape, format_shape
from voxelith.shapes.dims import Symbol

_CALL_NUMBERS = count(1)


def call_on_values(graph: ir.Graph, arguments: Mapping[str, Any]) -> list[Value]:
    """Return the graph's outputs for an argument to each input. An array becomes a parameter, as for an operator."""
    given = {
        x: argument._value if isinstance(argument, Value) else ir.constant(as_array(argument, f"Input {name!r}"))
        for x, (name, argument) in zip(graph.inputs, arguments.items(), strict=True)
    }
    shapes = _wanted_shapes(given)
    leaves = {x: _checked(graph.names[x], x, argument, shapes[x]) for x, argument in given.items()}
    weights, results = ir.Scope("parameters"), ir.Scope("results")
    for x in graph.parameters:
        x.inner_name = InnerName(graph.names[x], weights)

    @cache
    def measured(name: Symbol) -> _Size:
        for x, axis in _axes_named(name, graph.inputs):
            return _Size(Value(ShapeOf()(leaves[x]))[axis])
        raise ShapeError(f"The graph cannot be called on values, because none of its inputs has an axis {name!r}.")

    def as_slot(size: Dim) -> Slot | int:
        """Compute an attribute in named sizes, such as the target of a reshape, from the arguments' shapes."""
        return Slot(size.evaluate(measured).value._value, 0) if size.terms else size.constant

    def rebuild(node: ir.Node, inputs: ir.Values) -> ir.Values:
        op = node.op
        if isinstance(op, Sized):
            sources, inputs = inputs[-op.sources :], inputs[: -op.sources]
            op = map_slots(op.op, lambda slot: Slot(sources[slot.source], slot.index))
        built = apply_sized(
            _map_sizes(op, as_slot), *inputs, roles=[graph.names[x] for x in node.inputs[: len(inputs)]]
        )
        built.name = node.name
        for new, old in zip(built.outputs, node.outputs, strict=True):
            new.inner_name = InnerName(graph.names[old], results)
        return built.outputs

    return list(map(Value, rewrite(graph, rebuild, leaves)))


@dataclass(frozen=True)
class _Size:
    """A size as a graph value, with the arithmetic that `Dim.evaluate` needs."""

    value: Value

    def __add__(self, other: "_Size | int") -> "_Size":
        return _Size(self.value + (other.value if isinstance(other, _Size) else other)) if other else self

    __radd__ = __add__

    def __mul__(self, factor: int) -> "_Size":
        return self if factor == 1 else _Size(self.value * factor)

    def __floordiv__(self, divisor: int) -> "_Size":
        return _Size(elementwise(Quotient(floors=True), a=self.value, b=divisor))


def _axes_named(name: Symbol, inputs: Iterable[ir.Value]) -> list[tuple[ir.Value, int]]:
    return [(x, axis) for x in inputs for axis, size in enumerate(x.type.shape or ()) if size == Dim.symbol(name)]


def _wanted_shapes(given: Mapping[ir.Value, ir.Value]) -> dict[ir.Value, Shape]:
    """Return the shape that each input declares, in the outer graph's terms.

    A name on one axis alone asks nothing. One that ties axes together stands for an argument's size if that is known,
    and otherwise becomes a name of the call's own.
    """
    declared = [size for x in given for size in x.type.shape or () if isinstance(size, Dim)]
    mentions, call = Counter(name for size in declared for name in size.symbols()), next(_CALL_NUMBERS)
    sizes: dict[Symbol, Dim] = {}
    for name, times in mentions.items():
        axes = _axes_named(name, given)
        if times > 1 or not axes:
            actual = (shape[axis] for x, axis in axes if len(shape := given[x].type.shape or ()) == len(x.shape))
            sizes[name] = next((Dim.of(size) for size in actual if size is not None), Dim.symbol(f"{name}#{call}"))

    def outer(size: Dim) -> Dim | int | None:
        if not size.symbols() <= sizes.keys():
            return None
        return found if (found := size.substitute(sizes)).value is None else found.value

    return {x: _map_sizes(x.type.shape, outer) for x in given}


def _map_sizes(item: Any, change: Callable[[Dim], object]) -> Any:
    """Return a shape, an op or one of its attributes with `change` applied to each expression in named sizes."""
    if isinstance(item, Dim):
        return change(item)
    if isinstance(item, tuple):
        return tuple(_map_sizes(part, change) for part in item)
    if isinstance(item, ir.Op):
        return replace(item, **{name: _map_sizes(part, change) for name, part in vars(item).items()})
    return item


def _checked(name: str, declared: ir.Value, argument: ir.Value, shape: Shape) -> ir.Value:
    """Return the argument for an input, which must have this shape. What is not known yet is checked when it is."""
    if (dtype := declared.type.dtype) is not None:
        if (actual := argument.type.dtype) is None:
            actual = ir.infer_types(ir.Graph([argument]), {}, is_whole=False)[argument].dtype
        if actual is None or actual != dtype:
            got = "a value whose dtype is not known" if actual is None else actual
            raise DTypeError(f"The graph's input {name!r} is {dtype}, but it got {got}. vx.cast converts a value.")
    if _has_shape(argument, shape) and (dtype is None or argument.type.dtype is not None):
        return argument
    try:
        (checked,) = ir.apply(Expect(shape), argument, name=f"input {name}", roles=["the argument"]).outputs
    except ShapeError as error:
        raise ShapeError(
            f"The graph's input {name!r} has the shape {format_shape(declared.type.shape)}, but it got "
            f"{format_shape(argument.type.shape)}.{_advice(declared.type.shape, argument.type.shape)}\n{error}"
        ) from None
    checked.type = checked.type if dtype is None else replace(checked.type, dtype=dtype)
    return checked


def _has_shape(x: ir.Value, wanted: Shape) -> bool:
    if wanted is None or x.type.shape is None:
        return wanted is None
    return len(wanted) == len(x.type.shape) and all(n in (None, m) for n, m in zip(wanted, x.type.shape, strict=True))


def _advice(declared: Shape, actual: Shape) -> str:
    pairs = zip(declared or (), actual or (), strict=False)
    differs = [isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs]
    if len(declared or ()) == len(actual or ()) > 2 and any(differs) and not differs[1]:
        return " A model from a file may take other sizes if it is opened with any_size=True."
    return ""
