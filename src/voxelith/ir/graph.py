"""A graph: the nodes that some outputs need, in order, with a unique name for every value."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from itertools import chain, count

from voxelith.errors import ArgumentError, printable
from voxelith.ir.node import InnerName, Node, Scope, Value
from voxelith.shapes import TensorType
from voxelith.shapes.limits import MOST_NODES


def check_node_count(count: int) -> None:
    if count > MOST_NODES:
        raise ArgumentError(f"The graph has {count:,} nodes, and the limit is {MOST_NODES:,}.")


class Graph:
    def __init__(
        self, outputs: Sequence[Value], inputs: Sequence[Value] | None = None, computing_order: Sequence[Value] = ()
    ) -> None:
        """Collect the nodes that the outputs need.

        `inputs` fixes the order of the inputs, and may hold unused ones. The default is the order of first use.
        `computing_order` lists the outputs in the order in which they are computed, if that is not their own.
        """
        needed = list(_in_order(computing_order or outputs))
        # The nodes are set first, so that pickle meets each after its inputs, and never recurses along the graph.
        self.nodes = tuple(dict.fromkeys(value.node for value in needed if value.node))
        self.outputs = tuple(outputs)
        self.parameters = tuple(value for value in needed if value.is_parameter)
        used = [value for value in needed if value.node is None and not value.is_parameter]
        self.inputs = tuple(used if inputs is None else inputs)
        if any(value.node or value.is_parameter for value in self.inputs):
            raise ArgumentError("A graph's inputs must be made by vx.input.")
        if missing := set(used) - set(self.inputs):
            names = ", ".join(sorted(repr(value.name) for value in missing))
            raise ArgumentError(f"The outputs depend on {names}, missing from the graph's inputs.")
        self.names = _name([*self.inputs, *self.parameters, *(y for node in self.nodes for y in node.outputs)])

    def describe(self, node: Node) -> str:
        return f"{node.op.title} {self.name_of(node)!r}"

    def name_of(self, node: Node) -> str:
        return node.name or self.names[node.outputs[0]]

    def uses(self) -> Counter[Value]:
        """Count how often each value is read, by a node or as an output."""
        return Counter([*(x for node in self.nodes for x in node.inputs), *self.outputs])

    def readers(self) -> dict[Value, list[Node | None]]:
        """Return the nodes that read each value, once for each use. None stands for the graph's caller."""
        found: dict[Value, list[Node | None]] = {value: [] for value in self.names}
        for reader, values in [*((node, node.inputs) for node in self.nodes), (None, self.outputs)]:
            for value in values:
                found[value].append(reader)
        return found

    def structure(self) -> Hashable:
        """Return a key that is equal for two graphs that compute the same from their inputs and parameters."""
        numbers = {value: number for number, value in enumerate(self.names)}
        nodes = tuple((node.op, *map(numbers.get, node.inputs)) for node in self.nodes)
        types = tuple(x.type for x in self.inputs), tuple(x.type for x in self.parameters)
        return types, nodes, tuple(map(numbers.get, self.outputs))

    def __str__(self) -> str:
        return self.listing({value: value.type for value in self.names})

    def listing(self, types: Mapping[Value, TensorType], state: Collection[Value] = ()) -> str:
        lines = [f"input {self.names[x]}: {types[x]}" for x in self.inputs]
        lines += [f"{'state' if x in state else 'parameter'} {self.names[x]}: {types[x]}" for x in self.parameters]
        for node in self.nodes:
            arguments = ", ".join(node.op.arguments([self.names[x] for x in node.inputs]))
            outputs = ", ".join(f"{self.names[y]}: {types[y]}" for y in node.outputs)
            lines.append(f"{outputs} = {node.op.title}({arguments})")
        return "\n".join(map(printable, [*lines, "return " + ", ".join(self.names[y] for y in self.outputs)]))


def _in_order(outputs: Sequence[Value]) -> Iterator[Value]:
    """Yield each value after those that it is computed from: depth first, with no recursion."""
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
    """Return a unique name for each value.

    Values without a name are numbered by their kind. A layer that is applied again gives 'name', then 'name:2'.
    So does an inner graph whose names are taken.
    """
    inner = {value: value.inner_name for value in values if value.inner_name and _keeps_inner_name(value)}
    own = [value for value in values if value not in inner]
    layers = {value.scope for value in own if value.scope}
    given = {value.name for value in own} | {layer.name for layer in layers}
    given |= {part for name in inner.values() for part in (name.text, name.text.rpartition(".")[0])}
    fresh: dict[str, Iterator[str]] = {}

    def number(stem: str) -> str:
        if stem not in fresh:
            fresh[stem] = (name for name in map(f"{stem}_{{}}".format, count()) if name not in given)
        return next(fresh[stem])

    # Layers are numbered in the order in which they run, and their parameters share their numbers.
    names: dict[Value | Scope, str] = {}
    results: Counter[Scope] = Counter()
    for value in sorted(own, key=lambda value: value.node is None):
        if (layer := value.scope) and layer not in names:
            names[layer] = layer.name or number(layer.stem)
        if value.name is not None:
            names[value] = value.name
        elif layer is None:
            names[value] = number(value.node.op.title if value.node else "parameter")
        elif value.role:
            names[value] = f"{names[layer]}.{value.role}"
        else:
            results[layer] += 1
            names[value] = names[layer] + f":{results[layer]}" * (results[layer] > 1)
    if inner:
        names |= _name_inner(values, inner, {names[value] for value in own})
    if repeated := [name for name, times in Counter(names[value] for value in values).items() if times > 1]:
        raise ArgumentError(f"Names in a graph must differ, but {repeated[0]!r} is used twice.")
    return {value: names[value] for value in values}


def _keeps_inner_name(value: Value) -> bool:
    """Tell whether a value has been given no other name since. A parameter's own name is that in the inner graph."""
    return value.is_parameter or (value.name is None and value.scope is None)


def _name_inner(values: Sequence[Value], inner: Mapping[Value, InnerName], taken: set[str]) -> dict[Value | Scope, str]:
    """Name the values of inner graphs. Of two groups with a name in common, the one that runs later gets a suffix."""
    groups = defaultdict[Scope, dict[Value, str]](dict)
    for value in chain((x for y in values if y.node for x in (*y.node.inputs, y)), inner):
        if name := inner.get(value):
            groups[name.group][value] = name.text
    names: dict[Value | Scope, str] = {}
    for texts in groups.values():
        suffixes = chain([""], map(":{}".format, count(2)))
        suffix = next(each for each in suffixes if taken.isdisjoint(text + each for text in texts.values()))
        names |= {value: text + suffix for value, text in texts.items()}
        taken.update(text + suffix for text in texts.values())
    return names
