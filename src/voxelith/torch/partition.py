"""Rewrites Dynamo's graph, for one set of sizes, into regions for Voxelith and the calls between them.

Translated nodes gather in a region, which is closed when PyTorch needs one of its values. A node that has nothing to do
with the open region runs before it. Aliasing and edits in place show in the storages of Dynamo's example values.
"""

import operator
import re
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from voxelith import ir
from voxelith.errors import ArgumentError, VoxelithError
from voxelith.functional.moving import transpose
from voxelith.functional.values import Value
from voxelith.ops.elementwise import Elementwise
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import DType
from voxelith.torch.coverage import CONVOLUTIONS, Coverage, LeftOut
from voxelith.torch.examples import Examples, example, is_number, name_of
from voxelith.torch.nodes import counts_batches, holds_convolution, may_edit, region_openers
from voxelith.torch.region import Region
from voxelith.torch.translations import TRANSLATIONS, CallContext

MakeRegion = Callable[[int, ir.Graph, Sequence[Sequence[int]], Sequence[int]], Region]


class Partition:
    """The rewritten graph for one set of sizes. `run` takes the arguments of the original graph.

    `make_region` is given each region's number, and then the graph, `orders` and `updated` that a `Region` takes.
    """

    def __init__(self, module: fx.GraphModule, examples: Examples, make_region: MakeRegion) -> None:
        self._examples, self._make_region, self.coverage = examples, make_region, Coverage()
        self._storages = examples.storages
        self._graph, self._remaining = fx.Graph(), set(module.graph.nodes)
        hooked = (node.all_input_nodes[0] for node in module.graph.nodes if name_of(node) == "register_hook")
        self._results = {*module.graph.output_node().all_input_nodes, *hooked}  # the nodes that the caller sees
        self._mutating = [node for node in module.graph.nodes if may_edit(node, examples)]
        self._records_gradients = any(getattr(example(node), "requires_grad", False) for node in self._results)
        self._openers = region_openers(module.graph, examples)
        self._rewritten: dict[fx.Node, Any] = {}  # for each node, one of the new graph or a constant
        # The state of the open region.
        self._computed: dict[fx.Node, Value] = {}  # what it computes
        self._read: dict[fx.Node, Value] = {}  # what it reads from outside, after any update
        self._sources: dict[ir.Value, Any] = {}  # for each input, a node of the new graph
        self._updates: dict[ir.Value, Value] = {}  # the new value of each input that it overwrites
        for node in module.graph.nodes:
            self._add(node)
            self._remaining.remove(node)
        self.run = fx.GraphModule(module, self._graph).forward

    def _add(self, node: fx.Node) -> None:
        if self._examples.is_fixed(node):
            if node.op == "placeholder":
                self._graph.node_copy(node)
            sizes = self._examples.number(example(node))
            self._rewritten[node] = torch.Size(sizes) if isinstance(sizes, tuple) else sizes
            return
        if node.op.startswith("call"):
            try:
                return self._translate(node)
            except (VoxelithError, TypeError) as error:
                reason = "Voxelith lacks one of its arguments" if type(error) is TypeError else str(error)
                self._record_left_out(node, reason)
        if node.op != "placeholder" and not self._can_run_before_region(node):
            self._close_region()
        self._rewritten[node] = self._graph.node_copy(node, self._rewritten.__getitem__)

    def _record_left_out(self, node: fx.Node, reason: str) -> None:
        """List a node that stays in PyTorch, unless it does no work to speak of, as a view of a weight does not."""
        if self._storages(node, *node.all_input_nodes) and not counts_batches(node) and not self._is_free(node):
            path = next((path for path, _ in reversed(node.meta.get("nn_module_stack", {}).values())), "")
            layer = ".".join(word for word in re.findall(r"\w+", path)[2:] if word != "_modules")
            self.coverage.left.append(left := LeftOut(name_of(node), layer, reason.rstrip(".")))
            if node.target in CONVOLUTIONS or holds_convolution(node):
                left._warn()

    def _is_free(self, node: fx.Node) -> bool:
        operands, translation = node.all_input_nodes, TRANSLATIONS.get(node.target)
        is_view = translation and translation.is_view and self._storages(node) & self._storages(*operands)
        return bool(is_view) and not any(x in self._computed for x in operands)

    def _can_run_before_region(self, node: fx.Node) -> bool:
        """Tell whether a node that stays in PyTorch can run before the open region, which then stays open.

        A node that touches no tensor and gives no number cannot, since it may change a mode such as autocast.
        """
        operands = node.all_input_nodes
        if node.op == "output" or any(x in self._computed for x in operands):
            return False
        guarded = [x for x, value in self._read.items() if node in self._mutating or value._value not in self._sources]
        is_plain = node.op == "get_attr" or is_number(node) or bool(self._storages(node, *operands))
        return is_plain and not self._storages(*operands) & self._storages(*guarded)

    def _translate(self, node: fx.Node) -> None:
        """Add the node to the open region, or raise an error that says why it must stay in PyTorch."""
        if (translation := TRANSLATIONS.get(node.target)) is None:
            raise ArgumentError("Voxelith has no translation of it")
        shape, dtype = self._examples.type(node)
        tensors = [x for x in node.all_input_nodes if not self._examples.is_fixed(x)]
        for x in tensors:
            self._examples.type(x)
        if self._needs_new_region(node, tensors):
            self._close_region()
        if node not in self._openers and not any(x in self._computed for x in tensors):
            raise ArgumentError("nothing that Voxelith runs comes right before or after it")
        aliased = [x for x in tensors if self._storages(x) & self._storages(node)]
        if any(x not in self._computed for x in aliased):
            raise ArgumentError("it edits or views a tensor that PyTorch holds")

        read: dict[fx.Node, Value] = {}
        sources: dict[ir.Value, Any] = {}
        known: ChainMap[fx.Node, Any] = ChainMap(read, self._read, self._computed, self._rewritten)

        def new_input(source: Any, shape: Sequence[int], dtype: DType) -> Value:
            sources[value := ir.Value(None, TensorType(tuple(shape), dtype))] = source
            return Value(value)

        def dropout_mask(dropout: Any, sizes: Sequence[int], p: float) -> Value:
            order, kind = self._examples.order(node), example(node).dtype
            return new_input(lambda: _draw_mask(dropout, sizes, order, kind, p), sizes, dtype)

        for x in (x for x in tensors if not isinstance(known[x], Value)):
            read[x] = new_input(self._rewritten[x], *self._examples.type(x))
        args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
        call = CallContext(shape, dtype, example(node).requires_grad, dropout_mask)
        options = {name: _without_fx_lists(x) for name, x in kwargs.items()}
        result = call.cast(translation.build(call, *_without_fx_lists(args), **options))
        if result.shape != shape:
            raise ArgumentError(f"Voxelith would give the shape {result.shape}, and PyTorch {shape}")
        if self._records_gradients and not translation.starts_region and self._computed.keys().isdisjoint(tensors):
            result = _as_copy(result)
        changes = any(self._computed[x] is not result for x in aliased)
        if changes and translation.is_view and not self._may_copy(node):
            raise ArgumentError("it is a view of what may be edited in place")
        if any(old is self._computed.get(x) for old, _ in call.updates for x in tensors):
            raise ArgumentError("its running statistics are computed")

        self._read |= read
        self._sources |= {x: self._graph.call_function(at) if callable(at) else at for x, at in sources.items()}
        for old, new in call.updates:
            self._read = {x: new if value is old else value for x, value in self._read.items()}
            first = next((x for x, value in self._updates.items() if value is old), old._value)
            self._updates[first] = new
        if changes and not translation.is_view:
            self._computed |= {x: result for x in self._computed if self._storages(x) & self._storages(node)}
        self._computed[node] = result
        self.coverage.operations += 1
        self.coverage.convolutions += node.target in CONVOLUTIONS

    def _needs_new_region(self, node: fx.Node, operands: Sequence[fx.Node]) -> bool:
        # The caller may ask autograd for the gradient with respect to a result, so its readers need another region.
        shown = [self._computed[x] for x in self._results if x in self._computed and example(x).requires_grad]
        edited = self._storages(node) if node in self._mutating else set()
        if any(self._computed.get(x) is y for x in operands if not self._storages(x) & edited for y in shown):
            return True
        # New running statistics reach memory, and so any view of them, when the region ends.
        updated = [x for x, value in self._read.items() if value._value not in self._sources]
        return bool(self._storages(*updated) & self._storages(*(x for x in operands if x not in updated)))

    def _may_copy(self, view: fx.Node) -> bool:
        """Tell whether a copy can stand in for a view: nothing edits its storage later, and no two results share it."""
        own = self._storages(view)
        is_edited = any(
            node in self._remaining and own & self._storages(*node.all_input_nodes) for node in self._mutating
        )
        return not is_edited and sum(bool(own & self._storages(x)) for x in self._results) < 2

    def _close_region(self) -> None:
        """Add a call of the open region to the new graph. Its outputs are the values that remaining nodes read."""
        live: dict[tuple[int, frozenset[int]], list[fx.Node]] = {}  # Nodes of one tensor share an output.
        for node, value in self._computed.items():
            if not self._remaining.isdisjoint(node.users):
                live.setdefault((id(value), frozenset(self._storages(node))), []).append(node)
        if live or self._updates:
            orders = [self._examples.order(first) for first, *_ in live.values()]
            values = (self._computed[first] for first, *_ in live.values())
            results = [
                y if order == sorted(order) else transpose(y, order) for y, order in zip(values, orders, strict=True)
            ]
            graph = ir.Graph([y._value for y in (*results, *self._updates.values())])
            region = self._make_region(
                self.coverage.regions, graph, orders, list(map(graph.inputs.index, self._updates))
            )
            call = self._graph.call_function(region, tuple(self._sources[x] for x in graph.inputs))
            for index, nodes in enumerate(live.values()):
                self._rewritten |= dict.fromkeys(nodes, self._graph.call_function(operator.getitem, (call, index)))
            self.coverage.regions += 1
        self._computed, self._read, self._sources, self._updates = {}, {}, {}, {}


def _as_copy(x: Value) -> Value:
    """Return x such that a backward pass keeps its values, and not the input that it pads or views.

    PyTorch would have kept a copy there, so the caller is free to edit that input.
    """
    return x if x._value.node and isinstance(x._value.node.op, Elementwise) else x * 1


def _draw_mask(dropout: Any, sizes: Sequence[int], order: list[int], dtype: torch.dtype, p: float) -> torch.Tensor:
    """Draw a dropout mask. It has the data's layout, since PyTorch draws random numbers in memory order."""
    return dropout(torch.empty_permuted(sizes, order, dtype=dtype, device="cpu").fill_(1), p, True)


def _without_fx_lists(value: Any) -> Any:
    """Replace the immutable lists of torch.fx by Python's own."""
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_without_fx_lists, value))
    return value
