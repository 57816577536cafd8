"""Reads shapes, dtypes, strides and aliasing from the example values that Dynamo attaches to its graph's nodes."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from voxelith.errors import ArgumentError
from voxelith.shapes.dtypes import DType, parse_dtype

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _storages(*nodes: fx.Node) -> set[int]:
    tensors = (x for node in nodes for x in tree_leaves(example(node)) if isinstance(x, torch.Tensor))
    return {x.untyped_storage()._cdata for x in tensors if x.layout == torch.strided}


def name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def is_idle_dropout(node: fx.Node) -> bool:
    if not node.op.startswith("call") or "dropout" not in name_of(node) or not node.all_input_nodes:
        return False
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | dict(node.kwargs)
    return bool(given.get("p") == 0) or not given.get("training", given.get("train", "alpha" not in name_of(node)))


def is_number(node: fx.Node) -> bool:
    return isinstance(example(node), (*_SYMBOLIC, torch.SymBool))


def symbols(graph: fx.Graph) -> Iterator[tuple[Any, int, int | None]]:
    """Yield each size that Dynamo left symbolic, with the index of the argument that gives it, and the axis.

    The axis is None if the argument is the size itself.
    """
    for index, node in enumerate(graph.find_nodes(op="placeholder")):
        known = example(node)
        sizes: Sequence[tuple[int | None, Any]] = (
            list(enumerate(known.shape)) if isinstance(known, torch.Tensor) else [(None, known)]
        )
        for axis, size in sizes:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                yield size.node.expr, index, axis


class Examples:
    """The example values at the sizes of one call.

    A method that has no answer raises an `ArgumentError`, whose message is the reason to leave the node in PyTorch.
    """

    def __init__(self, graph: fx.Graph, sizes: Mapping[Any, int]) -> None:
        self._sizes, self._aliases = sizes, dict[int, int]()
        # A dropout that is off gives its operand itself, though its example is a copy.
        for node in filter(is_idle_dropout, graph.nodes):
            self._aliases |= zip(_storages(node), self.storages(node.all_input_nodes[0]), strict=False)

    def storages(self, *nodes: fx.Node) -> set[int]:
        """Return the ids of the storages behind the nodes' results.

        Results that share one may be views of each other.
        """
        return {self._aliases.get(storage, storage) for storage in _storages(*nodes)}

    def number(self, value: Any) -> Any:
        """Return a number or a sequence of them, with each symbolic one replaced by its value."""
        if isinstance(value, tuple | list):
            return tuple(map(self.number, value))
        if isinstance(value, _SYMBOLIC) and (found := value.node.expr.subs(self._sizes)).is_number:
            return int(found) if isinstance(value, torch.SymInt) else float(found)
        if not isinstance(value, int | float):
            raise ArgumentError("an argument or a size is known only when it runs")
        return value

    def is_fixed(self, node: fx.Node) -> bool:
        """Tell whether the node's result is a number or a shape that the sizes determine."""
        try:
            return isinstance(example(node), (*_SYMBOLIC, torch.Size)) and self.number(example(node)) is not None
        except ArgumentError:
            return False

    def type(self, node: fx.Node) -> tuple[tuple[int, ...], DType]:
        x = example(node)
        if not isinstance(x, torch.Tensor):
            raise ArgumentError("it takes or gives something other than a tensor")
        if x.device.type != "cpu" or x.layout != torch.strided or x.dtype not in _FLOATS:
            raise ArgumentError(f"Voxelith takes dense floats on the CPU, and this has {x.dtype} on {x.device}")
        return self.number(x.shape), parse_dtype("A tensor", str(x.dtype).removeprefix("torch."))

    def order(self, node: fx.Node) -> list[int]:
        """Return the result's axes in memory order, slowest first. One of size 1 or stride 0 keeps its place."""
        shape, strides = self.number(example(node).shape), example(node).stride()
        hints = [stride.node.hint if isinstance(stride, torch.SymInt) else stride for stride in strides]
        moving = [axis for axis, size in enumerate(shape) if size > 1 and hints[axis]]
        by_stride = iter(sorted(moving, key=lambda axis: -hints[axis]))
        return [next(by_stride) if axis in moving else axis for axis in range(len(shape))]
