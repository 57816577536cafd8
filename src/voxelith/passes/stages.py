"""Finds the nodes around each convolution whose work its kernel could take on. The back end decides which it does."""

import math
from dataclasses import dataclass

from voxelith.ir import Graph, Node, Value
from voxelith.ops.classes import Softmax
from voxelith.ops.conv import Conv, ConvTranspose
from voxelith.ops.fused import Chain
from voxelith.ops.norm import Normalize
from voxelith.ops.reduce import ArgMax

CONVOLUTIONS = (Conv, ConvTranspose)


@dataclass
class Stages:
    """In order. Nothing else reads the results of `prologue` or of `convolution`, if another stage follows."""

    convolution: Node
    prologue: Node | None = None  # a chain, whose other operands are per channel
    epilogue: Node | None = None  # a chain, whose other operands are per channel or have the result's shape
    moments: Node | None = None  # each channel's mean and variance, of `epilogue` or else of the convolution
    head: Node | None = None  # a softmax or arg-max over the channels, which is then the only reader

    @property
    def last(self) -> Node:
        """Once the graph has reached it, all operands of the stages are known."""
        return self.epilogue or self.convolution


def is_per_channel(x: Value, y: Value) -> bool:
    """Whether x, broadcast to y, is the same all over each volume."""
    return math.prod(x.shape[2 - len(y.shape) :]) == 1


def find_stages(graph: Graph) -> list[Stages]:
    """Of a graph whose elementwise nodes are in chains. No node is in two of them."""
    readers = graph.readers()
    found = [Stages(n) for n in graph.nodes if isinstance(n.op, CONVOLUTIONS) and 0 not in n.outputs[0].shape]
    taken: set[Node] = set()
    for stages in reversed(found):  # A sum of two convolutions goes to the later one, which keeps the order.
        (y,) = stages.convolution.outputs
        if (chain := _only(readers[y])) and chain not in taken and _can_follow(chain, y):
            stages.epilogue, (y,) = chain, chain.outputs
            taken.add(chain)
        stages.moments = next((n for n in readers[y] if n and _gives_moments(n, y) and not readers[n.outputs[0]]), None)
        stages.head = head if (head := _only(readers[y])) and _is_head(head, y) else None
    for stages in found:
        x = stages.convolution.inputs[0]
        if x.node and x.node not in taken and _only(readers[x]) and _can_precede(x.node, x):
            stages.prologue = x.node
    return found


def _only(readers: list[Node | None]) -> Node | None:
    return readers[0] if len(readers) == 1 else None


def _can_follow(node: Node, y: Value) -> bool:
    fits = all(x.shape == y.shape or is_per_channel(x, y) for x in node.inputs)
    return isinstance(node.op, Chain) and node.outputs[0].type == y.type and fits


def _can_precede(node: Node, x: Value) -> bool:
    volumes = [other.type for other in node.inputs if not is_per_channel(other, x)]
    return isinstance(node.op, Chain) and volumes == [x.type]


def _gives_moments(node: Node, y: Value) -> bool:
    return isinstance(node.op, Normalize) and node.inputs == (y,) and node.op.axes == tuple(range(2, len(y.shape)))


def _is_head(node: Node, y: Value) -> bool:
    if isinstance(node.op, Softmax):
        return not node.op.log and node.op.axis % len(y.shape) == 1
    return isinstance(node.op, ArgMax) and list(node.op.reduced(len(y.shape))) == [1]
