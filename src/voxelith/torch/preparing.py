"""Prepares Dynamo and its graphs, so that the habits of a model's code do not cut it into several regions."""

import operator
from typing import Any

import torch
from torch import fx
from torch._dynamo.trace_rules import get_torch_obj_rule_map
from torch._dynamo.variables import SkipFunctionVariable

from voxelith.torch.examples import name_of
from voxelith.torch.translations.moving import piece_of

_SPLITS = ("chunk", "split", "unbind")


def _is_instance(obj: Any, target_type: Any) -> bool:
    """Stand in for `torch.jit.isinstance`, at which Dynamo would end its graph. MONAI's BasicUNet calls it."""
    if isinstance(target_type, type) and not issubclass(target_type, list | tuple | dict):
        return isinstance(obj, target_type)
    return bool(torch._jit_internal._isinstance(obj, target_type))


# Dynamo has a rule to skip the function, and takes no second rule.
if get_torch_obj_rule_map().get(torch.jit.isinstance) is SkipFunctionVariable:
    del get_torch_obj_rule_map()[torch.jit.isinstance]
    torch.compiler.substitute_in_graph(torch.jit.isinstance)(_is_instance)


def separate_pieces(module: fx.GraphModule) -> None:
    """Replace each split of a tensor by a call for each of its pieces."""
    graph = module.graph
    for split in list(graph.nodes):
        name, pieces = name_of(split), list(split.users)
        is_split = name in _SPLITS and split.target in (name, getattr(torch, name)) and len(split.args) > 0
        is_indexed = all(piece.target is operator.getitem and isinstance(piece.args[1], int) for piece in pieces)
        if is_split and is_indexed and set(split.kwargs) <= {"chunks", "dim"}:
            for piece in pieces:
                piece.target, piece.kwargs, piece.args = piece_of, split.kwargs, (piece.args[1], name, *split.args)
            graph.erase_node(split)
