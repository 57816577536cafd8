"""A graph for one volume, in the form that the tiler works on."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from voxelith import passes
from voxelith.inference.tiling.rules import HaloRule, rule_of
from voxelith.inference.tiling.totals import TOTALS, Total
from voxelith.ir import Graph, Node, Op, Value, Values
from voxelith.ops.axis_maps import Border, Sliding
from voxelith.ops.conv import Conv, ConvTranspose
from voxelith.ops.elementwise import cast
from voxelith.ops.linear import Linear
from voxelith.ops.lp_norm import LpNorm
from voxelith.ops.matmul import MatMul
from voxelith.ops.norm import Normalize
from voxelith.ops.pad import Pad
from voxelith.ops.reduce import Max, Mean, Sum
from voxelith.ops.resample import MaxResample, Resample
from voxelith.passes.norms import joining_reshapes, norm_in_parts
from voxelith.passes.rewriting import copy, name_parts, rewrite
from voxelith.shapes.dtypes import Array


class Network:
    """The graph is specialised. Its inputs are the volume, and then `constants`.

    `spatial` gives the axes along which each value can be tiled. `totals` lists, by the value that they reduce, the
    nodes that need all of such an axis and can be gathered tile by tile.
    """

    def __init__(self, graph: Graph, constants: Sequence[Array]) -> None:
        self.graph = graph  # First, for pickle's sake.
        self.input, (self.output,) = graph.inputs[0], graph.outputs
        self.constants = dict(zip(graph.inputs[1:], constants, strict=True))
        self.readers, self.order = graph.readers(), {node: index for index, node in enumerate(graph.nodes)}
        self.rules: dict[Node, HaloRule[Any]] = {n: rule_of(n, lambda y: bool(self.readers[y])) for n in graph.nodes}
        self.spatial: dict[Value, set[int]] = {x: set() for x in graph.inputs}
        self.spatial[self.input] = set(range(2, len(self.input.shape)))
        self.totals: dict[Value, list[Total]] = defaultdict(list)
        self.global_norms: set[Node] = set()
        for node in graph.nodes:
            self._follow(node)
        self.totalled = {y for totals in self.totals.values() for total in totals for y in total.values}

    def _follow(self, node: Node) -> None:
        rule = self.rules[node]
        pairs = zip(node.inputs, rule.links, strict=True)
        axes = {link.axis for x, links in pairs for axis, link in links.items() if axis in self.spatial[x]}
        if isinstance(node.op, Conv | ConvTranspose):
            axes = rule.free - ({0} - axes)  # The batch is cut only where it stands for the slices of a volume.
        self.spatial |= {y: {axis for axis in axes if y.shape[axis] > 1} for y in node.outputs}
        if isinstance(node.op, TOTALS) and self.spatial[x := node.inputs[0]] & {*Total(node).axes} and all(x.shape):
            if isinstance(node.op, Normalize) and (self.readers[node.outputs[0]] or node.inputs[1:]):
                self.global_norms.add(node)
                self.spatial[node.outputs[0]] = self.spatial[x]
            else:
                self.totals[x].append(Total(node))

    def name(self, value: Value) -> str:
        return self.graph.name_of(value.node) if value.node else self.graph.names[value]


def tileable(graph: Graph, constants: Sequence[Array]) -> Network:
    """Rewrite a graph in ops that have halo rules.

    Every norm over the volume is split into its moments and a rescaling.
    """
    graph = passes.expand(graph, keeps=_keeps)
    uses = graph.uses()

    def simplify(node: Node, inputs: Values) -> Values:
        if isinstance(op := node.op, Pad) and op.mode != "constant":
            axes = zip(inputs[0].shape, op.all_pads(len(inputs[0].shape)), strict=True)
            maps = tuple(Border(n, n + sum(pads), pads[0], op.mode) if any(pads) else None for n, pads in axes)
            return copy(node, inputs, Resample(maps, inputs[0].dtype))
        gives_positions = any(uses[y] for y in node.outputs[1:])
        if isinstance(op, Resample | MaxResample) and not gives_positions and (pooled := _global_pool(op, inputs[0])):
            return [*name_parts([pooled], inputs, node.name), *node.outputs[1:]]
        return copy(node, inputs)

    first = Network(Graph(rewrite(graph, simplify), graph.inputs), constants)
    if not first.global_norms:
        return first

    def split(node: Node, inputs: Values) -> Values:
        return norm_in_parts(node, inputs) if node in first.global_norms else copy(node, inputs)

    return Network(Graph(rewrite(first.graph, joining_reshapes(split)), graph.inputs), constants)


def _keeps(op: Op) -> bool:
    """These expand in ways that depend on sizes, that flatten the volume, or that would take further stages."""
    return isinstance(op, Linear | MatMul | LpNorm) or (isinstance(op, ConvTranspose) and not op.channels_last)


def _global_pool(op: Resample | MaxResample, x: Value) -> Value | None:
    """Return a pooling as a reduction if it takes each axis whole or leaves it alone, and otherwise None."""
    mapped = {axis: m for axis, m in enumerate(op.maps) if m and m != Sliding(m.inputs, m.inputs, counted=_counted(m))}
    if not mapped or not all(isinstance(m, Sliding) and m.takes_all for m in mapped.values()):
        return None
    if isinstance(op, MaxResample):
        return Max(tuple(mapped), True)(x)
    if not op.power:
        return cast((Mean if any(map(_counted, mapped.values())) else Sum)(tuple(mapped), True)(x), op.dtype)
    return LpNorm(tuple(mapped), True, p=op.power, dtype=op.dtype, signed=op.signed)(x)


def _counted(along: object) -> tuple[int, int] | None:
    return along.counted if isinstance(along, Sliding) else None
