"""A report on a model, in plain data: its layers, the sizes that it accepts, what it sees and what it costs."""

import json
import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from voxelith import ir, passes
from voxelith.api.graph import Graph, check_graph
from voxelith.api.shapes import GivenShapes, ValidSizes, at_example, parse_shapes, receptive_fields
from voxelith.errors import ShapeError
from voxelith.formats.metadata import FOLDS
from voxelith.ir.inference import Types
from voxelith.ir.valid_sizes import AxisSizes
from voxelith.ops.sizes import arithmetic_behind
from voxelith.plan.data import Plan
from voxelith.plan.listing import listing
from voxelith.plan.tensor import Tensor
from voxelith.runtime.compiling import PlanRequest, compile_plan
from voxelith.runtime.options import CompileOptions, check_threads
from voxelith.shapes import Dim, Size, TensorType
from voxelith.system.cores import default_threads


def inspect(graph: Graph, shapes: GivenShapes | None = None, *, threads: int | None = None) -> dict[str, Any]:
    """Return what `voxelith inspect --json` prints.

    Nothing is compiled or run.

    Multiply-adds, kernels and memory need every size. Where `shapes` leaves some open, they are for the valid shapes
    under "planned_for", and None if no such shapes were found.
    """
    network = check_graph("inspect", graph)._ir
    given = parse_shapes(network, shapes)
    types, valid, example = ir.infer_types(network, given), graph.valid_sizes(), _example(graph, shapes)
    if None in valid.values():  # The given shapes may supply the ranks.
        ranks = {network.names[x]: types[x].shape and (None,) * len(types[x].shape or ()) for x in network.inputs}
        valid = graph.valid_sizes(ranks)
    shown = _short_names(network, given, types, valid)
    layers = _layers(network, shown)
    report = {
        "inputs": [_value(network.names[x], shown[x]) for x in network.inputs],
        "outputs": [_value(network.names[y], shown[y]) for y in network.outputs],
        "layers": list(layers.values()),
        "parameters": _count([types[x] for x in network.parameters if network.names[x] in graph.parameters]),
        "valid_sizes": {name: axes and [_axis(valid, name, axis) for axis in axes] for name, axes in valid.items()},
        "valid_sizes_exact": valid.exact,
        "settings": json.loads(json.dumps(graph.settings.as_dict())),
    } | dict.fromkeys(["planned_for", "multiply_adds", "peak_memory", "receptive_fields"])
    report |= {"folds": graph._metadata[FOLDS].split(",")} if FOLDS in graph._metadata else {}
    report |= {"earlier_stage": inspect(graph._earlier, threads=threads)} if graph._earlier else {}
    return report if example is None else report | _costs(network, example, layers, valid, threads)


def _example(graph: Graph, shapes: GivenShapes | None) -> ir.Graph | None:
    """Return the graph at valid sizes. If none are given, those are its window's, if it has one and takes that."""
    network, window = graph._ir, graph.settings.window
    if not shapes and isinstance(window, tuple) and len(network.inputs) == 1:
        with suppress(ShapeError):
            if found := at_example(
                network, parse_shapes(network, {network.names[network.inputs[0]]: (1, None, *window)})
            ):
                return found
    return at_example(network, parse_shapes(network, shapes))


def _short_names(graph: ir.Graph, given: Types, types: Types, valid: ValidSizes) -> Types:
    """Open sizes of the first input become n, d, h and w, so that later ones can be written in them.

    A depth that must be a multiple of 8 becomes 8 * D, which spares every later size its rounding.
    """
    taken = {s for x in graph.inputs for size in types[x].shape or () if isinstance(size, Dim) for s in size.symbols()}

    def shortened(size: Size, axis: AxisSizes, is_given: bool) -> Size:
        letter = {"batch": "n", "depth": "d", "height": "h", "width": "w"}.get(axis.label)
        if not letter or not axis.sizes or isinstance(size, int) or (size is not None and is_given):
            return size
        period = axis.sizes.period if axis.sizes.remainders == (0,) else 1
        is_nameless = size is None or re.fullmatch(r"s\d+", str(size))  # PyTorch numbers its sizes.
        letter = letter.upper() if period > 1 else letter
        return Dim.symbol(letter) * period if letter not in taken and (is_nameless or period > 1) else size

    for x in graph.inputs[:1]:
        if (shape := types[x].shape) and (axes := valid[graph.names[x]]):
            stated = (given[x].shape if x in given else None) or [None] * len(shape)
            sizes = (shortened(n, axis, own is not None) for n, axis, own in zip(shape, axes, stated, strict=True))
            with suppress(ShapeError):  # Another input may tie these sizes down.
                return ir.infer_types(graph, {**given, x: replace(types[x], shape=tuple(sizes))})
    return types


def _value(name: str, known: TensorType) -> dict[str, Any]:
    shape = known.shape and [str(size) if isinstance(size, Dim) else size for size in known.shape]
    return {"name": name, "dtype": None if known.dtype is None else known.dtype.name, "shape": _as_list(shape)}


def _as_list(items: Any) -> Any:
    return None if items is None else list(items)


def _count(types: list[TensorType]) -> int | None:
    return sum(math.prod(x.shape) for x in types) if all(x.is_shape_known for x in types) else None  # type: ignore[arg-type, misc]


def _layers(graph: ir.Graph, types: Types) -> dict[ir.Node, dict[str, Any]]:
    """Arithmetic on shapes and on weights makes no layer. A weight counts for the first layer that it reaches."""
    uncounted = {x: frozenset([x]) for x in set(graph.parameters) - set(passes.running_statistics(graph))}
    constants, counted, layers = set(graph.parameters), set[ir.Value](), {}
    for node in graph.nodes:
        weights = frozenset(w for x in node.inputs for w in uncounted.get(x, ()))
        if constants.issuperset(node.inputs) or arithmetic_behind(node.outputs[0]):
            constants.update(node.outputs)
            uncounted |= dict.fromkeys(node.outputs, weights)
            continue
        count = _count([types[w] for w in weights - counted])
        counted.update(weights)
        costs = {"op": node.op.title, "parameters": count, "multiply_adds": None, "kernels": None}
        layers[node] = _value(graph.name_of(node), types[node.outputs[0]]) | costs
    return layers


def _axis(valid: ValidSizes, name: str, axis: AxisSizes) -> dict[str, Any]:
    rule = (
        {key: _as_list(n) if isinstance(n, tuple) else n for key, n in vars(axis.sizes).items()} if axis.sizes else {}
    )
    return {"axis": axis.label, "description": valid.describe(name, axis)} | rule


def _plan(graph: ir.Graph, example: ir.Graph, threads: int | None) -> Plan:
    """Return the plan for an example of the graph, with the weights that it has as constants."""
    check_threads("inspect", threads)
    weights = [None] * len(graph.inputs) + [x.data for x in graph.parameters]
    example = passes.set_mode(example, False, ())
    tensors = [
        Tensor.dense(x.shape, x.dtype) if data is None else Tensor.given(data)
        for x, data in zip_longest(example.inputs, weights)
    ]
    return compile_plan(PlanRequest(example, tensors, CompileOptions(int(threads or default_threads()))), {})


def plan_listing(graph: Graph, shapes: GivenShapes | None = None, *, threads: int | None = None) -> str:
    """Return what `voxelith inspect --plan` prints: the kernels, buffers and launches of the graph's plan."""
    network = check_graph("inspect", graph)._ir
    if (example := _example(graph, shapes)) is None:
        raise ShapeError("A plan needs every size of the model's inputs, and no valid ones were found: give a shape.")
    return listing(_plan(network, example, threads))


def _costs(
    graph: ir.Graph, example: ir.Graph, layers: dict[ir.Node, dict[str, Any]], valid: ValidSizes, threads: int | None
) -> dict[str, Any]:
    plan, kernels = _plan(graph, example, threads), defaultdict(list)
    for launch in (launch for launch in plan.launches if not launch.is_repair):
        kernels[launch.layer].append(launch.description)
    products = {example.name_of(node): node.op.multiply_adds(node) for node in example.nodes}
    for layer in layers.values():
        layer |= {
            "multiply_adds": products.get(layer["name"], 0),
            "kernels": list(dict.fromkeys(kernels[layer["name"]])),
        }
    whole, local = (receptive_fields(graph, example, statistics) for statistics in (True, False))
    fields = [
        {"output": output, "input": name, "axis": axis.label}
        | _field(local[output][name][index])
        | {"through_norms": along is None and local[output][name][index] is not None}
        for output, by_input in whole.items()
        for name, alongs in by_input.items()
        for index, (axis, along) in enumerate(zip(valid[name] or (), alongs, strict=False))
        if axis.is_spatial
    ]
    return {
        "planned_for": {graph.names[x]: list(new.shape) for x, new in zip(graph.inputs, example.inputs, strict=False)},
        "multiply_adds": sum(products.values()),
        "peak_memory": sum(plan.region_bytes)
        + plan.threads * plan.scratch_bytes
        + sum(math.prod(x.shape) * x.dtype.itemsize for x in example.inputs),
        "receptive_fields": fields,
    }


def _field(field: passes.Field | None) -> dict[str, Any]:
    if field is None:
        return dict.fromkeys(["size", "stride", "offset", "halo"])
    stride = int(field.stride) if field.stride.denominator == 1 else float(field.stride)
    return {"size": field.size, "stride": stride, "offset": field.offset, "halo": list(field.halo)}
