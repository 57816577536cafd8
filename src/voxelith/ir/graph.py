"""A graph: the nodes that some outputs need, in order, with a unique name for every value."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import count

from voxelith.errors import ArgumentError
from voxelith.ir.node import Node, Value


class Graph:
    def __init__(self, outputs: Sequence[Value], inputs: Sequence[Value] | None = None) -> None:
        """`inputs` fixes their order, and may hold unused ones. The default is the order of first use."""
        needed = list(_in_order(outputs))
        # First, so that pickle meets each node after its inputs, and never recurses along the graph.
        self.nodes = tuple(dict.fromkeys(value.node for value in needed if value.node))
        self.outputs = tuple(outputs)
        self.parameters = tuple(value for value in needed if value.data is not None)
        used = [value for value in needed if value.node is None and value.data is None]
        self.inputs = tuple(used if inputs is None else inputs)
        if any(value.node or value.data is not None for value in self.inputs):
            raise ArgumentError("A graph's inputs must be made by vx.input.")
        if missing := set(used) - set(self.inputs):
            names = ", ".join(sorted(repr(value.name) for value in missing))
            raise ArgumentError(f"The outputs depend on {names}, missing from the graph's inputs.")
        self.names = _name([*self.inputs, *self.parameters, *(y for node in self.nodes for y in node.outputs)])

    def describe(self, node: Node) -> str:
        return f"{node.op.name} {node.name or self.names[node.outputs[0]]!r}"

    def uses(self) -> Counter[Value]:
        """How often each value is read, by a node or as an output."""
        return Counter([*(x for node in self.nodes for x in node.inputs), *self.outputs])

    def structure(self) -> Hashable:
        """Equal for two graphs that compute the same from their inputs and parameters."""
        numbers = {value: number for number, value in enumerate(self.names)}
        nodes = tuple((node.op, *map(numbers.get, node.inputs)) for node in self.nodes)
        types = tuple(x.type for x in self.inputs), tuple(x.type for x in self.parameters)
        return types, nodes, tuple(map(numbers.get, self.outputs))

    def __str__(self) -> str:
        lines = [f"input {self._label(x)}: {x.type}" for x in self.inputs]
        lines += [f"parameter {self._label(x)}: {x.type}" for x in self.parameters]
        for node in self.nodes:
            arguments = ", ".join(filter(None, [*map(self._label, node.inputs), node.op.attributes()]))
            outputs = ", ".join(f"{self._label(y)}: {y.type}" for y in node.outputs)
            lines.append(f"{outputs} = {node.op.name}({arguments})")
        return "\n".join([*lines, "return " + ", ".join(map(self._label, self.outputs))])

    def _label(self, value: Value) -> str:
        name = self.names[value]
        return name if name.isprintable() else repr(name)


def _in_order(outputs: Sequence[Value]) -> Iterator[Value]:
    """Each value after those it is computed from: depth first, with no recursion."""
    seen: set[Value] = set()
    stack = [(value, False) for value in reversed(outputs)]
    while stack:
        value, ready = stack.pop()
        if ready:
            yield value
        elif value not in seen:
            seen.add(value)
            stack.append((value, True))
            stack += [(x, False) for x in reversed(value.node.inputs if value.node else ())]


def _name(values: Sequence[Value]) -> dict[Value, str]:
    given = Counter(value.name for value in values if value.name is not None)
    if repeated := [name for name, times in given.items() if times > 1]:
        raise ArgumentError(f"Names in a graph must differ, but {repeated[0]!r} is used twice.")
    fresh: dict[str, Iterator[str]] = {}
    names = {}
    for value in values:
        stem = value.node.op.name if value.node else "parameter"
        if stem not in fresh:
            fresh[stem] = (name for name in map(f"{stem}_{{}}".format, count()) if name not in given)
        names[value] = next(fresh[stem]) if value.name is None else value.name
    return names
