"""Finds attention among primitive ops, however a model spells it, and makes it one op that never stores its scores.

The pattern is a product, any elementwise ops, a softmax along the rows, and another product, with reshapes of the
leading axes between them. Nothing else may read the values on that path, as a gradient would.
"""

import math
from collections import Counter
from typing import NamedTuple

from voxelith.ir import Graph, Node, Value, Values
from voxelith.ops.attention import FusedAttention
from voxelith.ops.classes import Softmax
from voxelith.ops.elementwise import Elementwise
from voxelith.ops.fused import Chain, Link
from voxelith.ops.matmul import RowProducts
from voxelith.ops.views import Reshape, broadcast
from voxelith.passes.rewriting import copy, name_parts
from voxelith.shapes.dtypes import FLOAT32

_LEAST_SIDE, _MOST_FEATURES = 8, 1024  # Fewer queries or keys would leave most of a register tile empty.
_LONGEST_PATH = 16


class _Match(NamedTuple):
    scores: Node  # the first product
    steps: list[Node]  # the reshapes and elementwise nodes from there to the softmax


def fuse_attention(graph: Graph) -> Graph:
    uses = graph.uses()
    matches = {node: match for node in graph.nodes if (match := _match(node, uses))}
    if not matches:
        return graph
    new: dict[Value, Value] = {x: x for x in graph.inputs}
    for node in graph.nodes:
        if match := matches.get(node):
            chain, others = _as_chain(match)
            sources = [new[x] for x in (*match.scores.inputs, node.inputs[1], *(x for x, _ in others))]
            inputs = [*sources[:3], *(broadcast(x, shape) for x, (_, shape) in zip(sources[3:], others, strict=True))]
            outputs: Values = name_parts(copy(node, inputs, FusedAttention(chain)), sources, node.name)
        else:
            outputs = copy(node, [new.get(x, x) for x in node.inputs])
        new.update(zip(node.outputs, outputs, strict=True))
    return Graph([new.get(y, y) for y in graph.outputs], graph.inputs)


def _match(node: Node, uses: Counter[Value]) -> _Match | None:
    """Return the attention that ends in this node, if there is one."""
    if not isinstance(node.op, RowProducts) or {x.dtype for x in node.inputs} != {FLOAT32}:
        return None
    x, v = node.inputs
    if not (x.shape[0] and min(x.shape[1:]) >= _LEAST_SIDE and 0 < v.shape[1] <= _MOST_FEATURES):
        return None
    while x.node and uses[x] == 1 and _regroups(x.node):
        (x,) = x.node.inputs
    is_softmax = x.node and x.node.op in (Softmax(-1), Softmax(len(x.shape) - 1))
    return _path_to(x.node.inputs[0], uses, _LONGEST_PATH) if x.node and is_softmax and uses[x] == 1 else None


def _path_to(x: Value, uses: Counter[Value], most_steps: int) -> _Match | None:
    node = x.node
    if not node or uses[x] > 1 or x.dtype != FLOAT32 or not most_steps:
        return None
    if isinstance(node.op, RowProducts):
        fits = all(y.dtype == FLOAT32 and 0 < y.shape[2] <= _MOST_FEATURES for y in node.inputs)
        return _Match(node, []) if fits else None
    is_elementwise = isinstance(node.op, Elementwise)
    for source in (y for y in node.inputs if _regroups(node) or (is_elementwise and y.shape == x.shape)):
        if match := _path_to(source, uses, most_steps - 1):
            return _Match(match.scores, [*match.steps, node])
    return None


def _regroups(node: Node) -> bool:
    """Tell whether a node reshapes only the axes before the last two."""
    return isinstance(node.op, Reshape) and node.inputs[0].shape[-2:] == node.outputs[0].shape[-2:]


def _as_chain(match: _Match) -> tuple[Chain | None, list[tuple[Value, tuple[int, ...]]]]:
    """Return the chain from the scores to the softmax, and its other operands, each with the shape where it enters."""
    others: list[tuple[Value, tuple[int, ...]]] = []
    links: list[tuple[Elementwise, list[int]]] = []  # Until all inputs are known, link i's result is numbered -1 - i.
    path = {match.scores.outputs[0]: 0}

    def link(node: Node, shape: tuple[int, ...]) -> int:
        assert isinstance(node.op, Elementwise)
        links.append((node.op, [path[x] if x in path else operand(x, shape) for x in node.inputs]))
        return -len(links)

    def operand(x: Value, shape: tuple[int, ...]) -> int:
        # A mask that compares a column with a row is made where it is needed.
        is_spread = x.node and isinstance(x.node.op, Elementwise) and all(map(_is_line, x.node.inputs))
        if x.node and is_spread and not _is_line(x):
            return link(x.node, shape)
        others.append((x, shape))
        return len(others)

    for node in match.steps:
        (y,) = node.outputs
        path[y] = path[node.inputs[0]] if _regroups(node) else link(node, y.shape)
    numbered = (Link(op, tuple(i if i >= 0 else len(others) - i for i in sources)) for op, sources in links)
    return Chain(tuple(numbered)) if links else None, others


def _is_line(x: Value) -> bool:
    """Tell whether a value, broadcast to the scores, varies along the queries or the keys but not both."""
    return math.prod(x.shape[-2:]) == max(x.shape[-2:], default=1)
