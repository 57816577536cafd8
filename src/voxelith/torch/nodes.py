"""What the partition needs to know about the nodes of Dynamo's graph, beside their example values."""

import torch
from torch import fx

from voxelith.errors import ArgumentError
from voxelith.torch.coverage import CONVOLUTIONS
from voxelith.torch.examples import Examples, is_idle_dropout
from voxelith.torch.translations import TRANSLATIONS


def region_openers(graph: fx.Graph, examples: Examples) -> set[fx.Node]:
    """Return the nodes that may open a region: those that are worth one, and the translated nodes that lead into it.

    A node also leads into a region if it leads to a translated node that follows from one.
    """
    translated = [node for node in graph.nodes if _has_translation(node, examples)]
    openers = {node for node in translated if TRANSLATIONS[node.target].starts_region}
    following = set(openers)
    for node in translated:
        if not following.isdisjoint(node.all_input_nodes):
            following.add(node)
    for node in reversed(translated):
        if not openers.isdisjoint(node.users) or not following.isdisjoint(node.users):
            openers.add(node)
    return openers


def _has_translation(node: fx.Node, examples: Examples) -> bool:
    try:
        types = [examples.type(x) for x in (node, *node.all_input_nodes) if not examples.is_fixed(x)]
    except ArgumentError:
        return False
    return len(types) > 1 and node.op.startswith("call") and node.target in TRANSLATIONS


def may_edit(node: fx.Node, examples: Examples) -> bool:
    """Tell whether a node may edit a tensor in place.

    It may if it is an opaque operator, if it returns an operand's memory without being a view, or if it returns no
    tensor, as an assignment to a slice does.
    """
    translation = TRANSLATIONS.get(node.target)
    is_view = (translation and translation.is_view) or is_idle_dropout(node)
    if not node.op.startswith("call") or examples.is_fixed(node) or is_view:
        return False
    is_opaque = isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
    return (
        is_opaque
        or not examples.storages(node)
        or bool(examples.storages(node) & examples.storages(*node.all_input_nodes))
    )


def counts_batches(node: fx.Node) -> bool:
    return node.target == "add_" and "num_batches_tracked" in str(node.args[0])


def holds_convolution(node: fx.Node) -> bool:
    """Tell whether a subgraph of the node has a convolution. Checkpoints and custom autograd functions have those."""
    owner = node.graph.owning_module
    parts = (getattr(owner, str(x.target)) for x in node.all_input_nodes if x.op == "get_attr")
    graphs = (each.graph for part in parts if isinstance(part, fx.GraphModule) for each in part.modules())
    return any(inner.target in CONVOLUTIONS for graph in graphs for inner in graph.nodes)  # type: ignore[union-attr]
