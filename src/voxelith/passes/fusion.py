"""Joins nodes, so that what passes between them never reaches memory. Every type must be known."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial

from voxelith.ir import Graph, Node, Op, Value, Values
from voxelith.ops.activation import Activation
from voxelith.ops.arithmetic import Add
from voxelith.ops.elementwise import Elementwise
from voxelith.ops.fused import Chain, Fused, Link
from voxelith.ops.norm import Normalize
from voxelith.ops.views import Reshape, Transpose
from voxelith.passes.attention import fuse_attention
from voxelith.passes.grouping import CONVOLUTIONS, FusedGraph, FusionRules, group_nodes
from voxelith.passes.long_kernels import split_long_kernels
from voxelith.passes.norms import split_norms
from voxelith.passes.ordering import shallowest_first
from voxelith.passes.padding import absorb_padding
from voxelith.passes.products import products_as_convolutions
from voxelith.passes.recomputing import recompute_norms
from voxelith.passes.rewriting import copy, rewrite
from voxelith.passes.sums import join_sums
from voxelith.passes.verification import run_passes, verified_groups

_LONGEST_CHAIN = 32  # Beyond this, a kernel's operands no longer fit in registers.


def fuse(graph: Graph, rules: FusionRules, leading: int = 1, constants: Collection[Value] = ()) -> FusedGraph:
    """Take an expanded graph through all the passes on its way to a back end.

    The first `leading` outputs are whole before any other is begun. `constants` are the inputs that never vary.
    """
    optional: dict[Callable[[Graph], Graph], bool] = {
        fuse_attention: rules.attention,
        partial(products_as_convolutions, constants=constants): rules.products,
        split_long_kernels: rules.long_kernels,
        split_norms: rules.moments,
        partial(recompute_norms, leading=leading): rules.moments and rules.prologues,
    }
    chosen = (each for each, is_wanted in optional.items() if is_wanted)
    ordering = partial(shallowest_first, leading=leading)
    joining = [partial(join_sums, leading=leading)] * rules.sums
    graph = run_passes(graph, [absorb_padding, *chosen, fuse_activations, fuse_chains, *joining, ordering])
    return verified_groups(group_nodes(graph, rules))


def fuse_activations(graph: Graph) -> Graph:
    """Move an activation, past views, into the norm or next to the convolution whose result only it reads."""
    uses, absorbed = graph.uses(), {}
    for node in (node for node in graph.nodes if isinstance(node.op, Activation)):
        (x,) = node.inputs
        while x.node and isinstance(x.node.op, Reshape | Transpose) and uses[x] == 1:
            (x,) = x.node.inputs
        if x.node and isinstance(x.node.op, (Normalize, *CONVOLUTIONS)) and x is x.node.outputs[0] and uses[x] == 1:
            absorbed[x.node] = node
    gone = set(absorbed.values())

    def move(node: Node, inputs: Values) -> Values:
        if node in absorbed and isinstance(activation := absorbed[node].op, Activation):
            if isinstance(node.op, Normalize):
                return copy(node, inputs, Fused(node.op, activation))
            return Node.typed(activation, copy(node, inputs), [node.outputs[0].type], absorbed[node].name).outputs
        return inputs if node in gone else copy(node, inputs)

    return Graph(rewrite(graph, move), graph.inputs)


def fuse_chains(graph: Graph) -> Graph:
    """Put every elementwise node in a chain, which takes in the nodes of its own shape that only it reads."""
    readers: dict[Value, set[Node | None]] = defaultdict(set, {y: {None} for y in graph.outputs})
    chains: dict[Node, list[Node]] = {}  # each chain's nodes, last first, under its last node
    for node in reversed(graph.nodes):
        last = node
        if isinstance(node.op, Elementwise):
            reader, *others = readers[node.outputs[0]]
            if reader in chains and not others and len(chains[reader]) < _LONGEST_CHAIN:
                # A sum of many convolutions gets a chain for each term, so that each convolution adds the sum so far to
                # its result as it stores.
                ends = _adds_convolution(node) and any(map(_adds_convolution, chains[reader]))
                last = reader if reader.outputs[0].shape == node.outputs[0].shape and not ends else node
            chains.setdefault(last, []).append(node)
        for x in node.inputs:
            readers[x].add(last)

    new: dict[Value, Value] = {}
    for node in graph.nodes:
        op, inputs = _as_chain(chains[node][::-1]) if node in chains else (node.op, node.inputs)
        new.update(zip(node.outputs, copy(node, [new.get(x, x) for x in inputs], op), strict=True))
    return Graph([new.get(y, y) for y in graph.outputs], graph.inputs)


def _adds_convolution(node: Node) -> bool:
    return isinstance(node.op, Add) and any(x.node and isinstance(x.node.op, CONVOLUTIONS) for x in node.inputs)


def _as_chain(nodes: list[Node]) -> tuple[Op, Values]:
    results = [node.outputs[0] for node in nodes]
    inputs = list(dict.fromkeys(x for node in nodes for x in node.inputs if x not in results))
    values = [*inputs, *results]
    links = (Link(n.op, tuple(map(values.index, n.inputs))) for n in nodes if isinstance(n.op, Elementwise))
    return Chain(tuple(links)), inputs
