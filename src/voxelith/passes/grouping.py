"""Sorts a graph's nodes into groups, each of which one kernel can compute.

What may be joined is decided here alone. A back end can still give a member a launch of its own, where its cost model
finds that cheaper.
"""

import math
from dataclasses import dataclass, fields

from voxelith.ir import Graph, Node, Value
from voxelith.ops.classes import Softmax
from voxelith.ops.conv import Conv, ConvTranspose, WeightGradient
from voxelith.ops.fused import Chain
from voxelith.ops.norm import Normalize
from voxelith.ops.reduce import ArgMax, Mean, Sum
from voxelith.shapes.dtypes import FLOAT32

CONVOLUTIONS = (Conv, ConvTranspose)

LEAST_TERMS = 1 << 14  # Fewer terms of a sum stay in the cache, and would not repay a kernel of their own.


@dataclass(frozen=True)
class FusionRules:
    """What a back end's kernels can take on. Every back end can apply a chain to a convolution's result."""

    products: bool = False  # The back end's convolutions also compute matrix products.
    attention: bool = False  # It has a kernel for `FusedAttention`.
    long_kernels: bool = False  # It gains from cutting a long kernel into short ones, for Winograd's method.
    prologues: bool = False  # Its convolutions, weight gradients and sums can apply a chain to what they load.
    moments: bool = False  # Its convolutions can give their result's moments, so that a norm becomes a chain.
    sums: bool = False  # It has a kernel for `Sums`.
    heads: bool = False  # Its convolutions can end in a softmax or an arg-max.


@dataclass
class Group:
    """A main node, and the nodes around it whose work its kernel can do. Most main nodes are alone.

    Nothing outside the group reads the result of the prologue, nor that of a node which an epilogue or a head follows.
    """

    main: Node
    prologue: Node | None = None  # A chain before `main`. But for a sum, its other operands are per channel.
    epilogue: Node | None = None  # A chain after `main`. Its other operands are per channel or shaped as the result.
    moments: Node | None = None  # Each channel's mean and variance, after the epilogue if there is one.
    head: Node | None = None  # A softmax or an arg-max over the channels.

    @property
    def nodes(self) -> list[Node]:
        """The members, in the order in which they compute."""
        return [node for node in (self.prologue, self.main, self.epilogue, self.moments, self.head) if node]


@dataclass(frozen=True)
class FusedGraph:
    """A graph whose every node is in exactly one group. The groups stand in the order in which they run."""

    graph: Graph
    groups: tuple[Group, ...]

    def __str__(self) -> str:
        lines = []
        for group in self.groups:
            roles = {getattr(group, field.name): field.name for field in fields(group)}
            members = (
                f"{self.graph.describe(node)} as {roles[node]}" for node in group.nodes if node is not group.main
            )
            lines.append(", with ".join([self.graph.describe(group.main), *filter(None, [" and ".join(members)])]))
        return "\n".join(lines)


def group_nodes(graph: Graph, rules: FusionRules) -> FusedGraph:
    """Group the nodes of a graph whose elementwise nodes are in chains."""
    readers = graph.readers()
    convolutions = [Group(n) for n in graph.nodes if isinstance(n.op, CONVOLUTIONS) and 0 not in n.outputs[0].shape]
    taken: set[Node] = set()
    for group in reversed(convolutions):  # A sum of two convolutions goes to the later one, which keeps the order.
        (y,) = group.main.outputs
        if (chain := _only(readers[y])) and chain not in taken and _can_follow(chain, y):
            group.epilogue, (y,) = chain, chain.outputs
            taken.add(chain)
        if rules.moments:
            norms = (n for n in readers[y] if n and _gives_moments(n, y) and not readers[n.outputs[0]])
            group.moments = next(norms, None)
        if rules.heads and (head := _only(readers[y])) and _is_head(head, y):
            group.head = head
    joined = [*convolutions, *(Group(node) for node in graph.nodes if isinstance(node.op, Sum | Mean | WeightGradient))]
    for group in joined if rules.prologues else ():
        x, can_precede = group.main.inputs[0], _gives_terms if isinstance(group.main.op, Sum | Mean) else _can_precede
        if x.node and x.node not in taken and _only(readers[x]) and can_precede(x.node, x):
            group.prologue = x.node

    # Once the graph has reached a group's epilogue, or else its main node, all operands of the group are known.
    due = {group.epilogue or group.main: group for group in joined}
    members = {node for group in joined for node in group.nodes}
    return FusedGraph(graph, tuple(due.get(n) or Group(n) for n in graph.nodes if n in due or n not in members))


def is_per_channel(x: Value, y: Value) -> bool:
    """Tell whether x, broadcast to y, is the same all over each volume."""
    return math.prod(x.shape[2 - len(y.shape) :]) == 1


def _only(readers: list[Node | None]) -> Node | None:
    return readers[0] if len(readers) == 1 else None


def _can_follow(node: Node, y: Value) -> bool:
    fits = all(x.shape == y.shape or is_per_channel(x, y) for x in node.inputs)
    return isinstance(node.op, Chain) and node.outputs[0].type == y.type and fits


def _can_precede(node: Node, x: Value) -> bool:
    volumes = [other.type for other in node.inputs if not is_per_channel(other, x)]
    return isinstance(node.op, Chain) and volumes == [x.type]


def _gives_terms(node: Node, x: Value) -> bool:
    is_large = x.dtype == FLOAT32 and math.prod(x.shape) >= LEAST_TERMS
    return isinstance(node.op, Chain) and is_large and any(operand.type == x.type for operand in node.inputs)


def _gives_moments(node: Node, y: Value) -> bool:
    return isinstance(node.op, Normalize) and node.inputs == (y,) and node.op.axes == tuple(range(2, len(y.shape)))


def _is_head(node: Node, y: Value) -> bool:
    if isinstance(node.op, Softmax):
        return not node.op.log and node.op.axis % len(y.shape) == 1
    return isinstance(node.op, ArgMax) and list(node.op.reduced(len(y.shape))) == [1]
