"""Wraps a model's graph so that it has one input and one output, both with the channels first.

Several inputs become parts of the one input's channels. A model says where its channels are through its convolutions:
the axis that they take for channels is followed back to each input, and on to the output.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from voxelith import ir
from voxelith.api.graph import Graph
from voxelith.api.shapes import list_inputs
from voxelith.errors import ArgumentError
from voxelith.functional import elementwise, moving, values
from voxelith.ops.conv import Conv, ConvTranspose
from voxelith.ops.elementwise import Elementwise
from voxelith.ops.joining import Concat
from voxelith.ops.views import Reshape, Transpose
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import FLOAT32, FLOAT64

_Types = Mapping[ir.Value, TensorType]
_FEW_CHANNELS = 4  # An axis that is declared no longer than this is hardly a spatial one.


class Adapted(NamedTuple):
    """The wrapped graph, and the channels of each of the model's inputs as far as they are known."""

    graph: Graph
    channels: tuple[int | None, ...]
    takes_last: bool  # whether the model has a single input, with the channels last
    gives_last: bool
    is_layout_known: bool


def adapt(graph: Graph, output_name: str | int | None, layout: str | None) -> Adapted:
    graph = _with_one_output(graph, output_name)
    types, (y,) = ir.infer_types(graph._ir, {}), graph._ir.outputs
    found, inputs = _channel_axes(graph._ir, types), [types[x] for x in graph._ir.inputs]
    rank = _common_rank(graph, inputs)

    def is_last(x: ir.Value, otherwise: bool) -> bool:
        return found[x] == -1 if x in found else otherwise

    are_last = [is_last(x, len(inputs) > 1 and _looks_last(types[x])) for x in graph._ir.inputs]
    gives_last = is_last(y, are_last[0])
    if layout and [layout == "channels_last"] * len(inputs) != are_last:
        gives_last = layout == "channels_last"
        are_last = [gives_last] * len(inputs)
    result_rank = len(types[y].shape or range(rank))
    is_squeezed = are_last[0] and result_rank == rank - 1 > 2  # It has lost its axis of channels, as after an arg-max.
    gives_last &= layout != "channels_first" and result_rank == rank
    channels = [_size(known, -1 if last else 1) for known, last in zip(inputs, are_last, strict=True)]
    channels = [count or 1 for count in channels] if channels.count(None) > 1 else channels
    has_convolutions = any(isinstance(node.op, Conv | ConvTranspose) for node in graph._ir.nodes)
    is_known = bool(layout) or all(
        x in found or not (has_convolutions or _may_be_last(types[x])) for x in graph._ir.inputs
    )
    if len(inputs) > 1 or are_last[0] or gives_last:
        graph = _wrapped(graph, inputs, rank, channels, are_last, gives_last, is_squeezed)
    return Adapted(graph, tuple(channels), are_last == [True], gives_last, is_known)


def _wrapped(
    graph: Graph,
    inputs: Sequence[TensorType],
    rank: int,
    channels: Sequence[int | None],
    are_last: Sequence[bool],
    gives_last: bool,
    is_squeezed: bool,
) -> Graph:
    dtypes = {known.dtype for known in inputs}
    dtype = inputs[0].dtype if len(dtypes) == 1 else FLOAT64 if FLOAT64 in dtypes else FLOAT32
    total = None if None in channels else sum(filter(None, channels))
    x, parts = values.input("volume", (None, total, *[None] * (rank - 2)), dtype), []

    def edge(index: int) -> int | None:
        """Return where an input's channels begin. After one whose count is open, that is counted from the end."""
        if None not in channels[:index]:
            return sum(filter(None, channels[:index]))
        return -sum(filter(None, channels[index:])) or None

    for index, (known, is_last) in enumerate(zip(inputs, are_last, strict=True)):
        part = x[:, edge(index) : edge(index + 1)] if len(inputs) > 1 else x
        part = moving.transpose(part, (0, *range(2, rank), 1)) if is_last else part
        parts.append(part if known.dtype is None or known.dtype == dtype else elementwise.cast(part, known.dtype))
    y = graph(*parts)
    y = moving.transpose(y, (0, rank - 1, *range(1, rank - 1))) if gives_last else y
    y = moving.expand_dims(y, 1) if is_squeezed else y
    return Graph(y, [x], seed=graph._seed)


def _common_rank(graph: Graph, inputs: Sequence[TensorType]) -> int:
    ranks = {len(known.shape) for known in inputs if known.shape is not None} or {5}
    if not inputs or len(ranks) > 1 or (len(inputs) > 1 and min(ranks) < 3):
        raise ArgumentError(
            f"Each input of the network must be a volume, and all with as many axes, but it takes "
            f"{list_inputs(graph._ir)}. In Python, call the graph on values to wrap it in one that does."
        )
    return min(ranks)


def _size(known: TensorType, axis: int) -> int | None:
    size = known.shape[axis] if known.shape and len(known.shape) > 1 else None
    return size if isinstance(size, int) else None


def _may_be_last(known: TensorType) -> bool:
    """Tell whether a declared shape leaves it open that the channels are last: their number is nearly always fixed."""
    return _size(known, -1) is not None and (_size(known, 1) or math.inf) > min(_size(known, -1) or 0, _FEW_CHANNELS)


def _looks_last(known: TensorType) -> bool:
    return (_size(known, -1) or _FEW_CHANNELS + 1) <= _FEW_CHANNELS < (_size(known, 1) or _FEW_CHANNELS + 1)


def _channel_axes(graph: ir.Graph, types: _Types) -> dict[ir.Value, int]:
    """Return 1 or -1 for each value whose channels the convolutions show to be first or last."""
    ranks = {x: len(known.shape) for x, known in types.items() if known.shape and not x.is_parameter}
    links: list[tuple[ir.Value, ir.Value, Sequence[int]]] = []  # An input, an output, and the old place of each axis.
    taken: dict[ir.Value, int] = {}
    given: dict[ir.Value, int] = {}
    for node in (node for node in graph.nodes if node.outputs[0] in ranks):
        y, rank = node.outputs[0], ranks[node.outputs[0]]
        if isinstance(node.op, Conv | ConvTranspose):
            taken[node.inputs[0]] = given[y] = rank - 1 if node.op.channels_last else 1
        else:
            alike = node.inputs if isinstance(node.op, Elementwise | Concat) else node.inputs[:1]
            operands = (x for x in alike if ranks.get(x) == rank)
            links += [(x, y, order) for x in operands if (order := _order(node, types[x], types[y]))]
    for x, y, order in reversed(links):
        if y in taken:
            taken.setdefault(x, order[taken[y]])
    for x, y, order in links:
        if x in given:
            given.setdefault(y, order.index(given[x]))
    found = {x: taken[x] for x in graph.inputs if x in taken} | {y: given[y] for y in graph.outputs if y in given}
    return {x: 1 if axis == 1 else -1 for x, axis in found.items() if axis in (1, ranks.get(x, 0) - 1)}


def _order(node: ir.Node, x: TensorType, y: TensorType) -> Sequence[int] | None:
    rank = len(y.shape or ())
    if isinstance(node.op, Transpose):
        return list(node.op.order(rank))
    if not isinstance(node.op, Reshape):
        return range(rank)
    # tf2onnx moves a single channel by a reshape.
    if _size(y, 1) == 1 != _size(x, 1) and _size(x, -1) in (1, None) and _size(y, -1) != 1:
        return [0, rank - 1, *range(1, rank - 1)]
    if _size(x, 1) == 1 != _size(y, 1) and _size(y, -1) == 1 != _size(x, -1):
        return [0, *range(2, rank), 1]
    return None


def _with_one_output(graph: Graph, wanted: str | int | None) -> Graph:
    names = [y.name for y in graph.outputs]
    outputs = {str(index): y for index, y in enumerate(graph.outputs)}
    if isinstance(wanted, str):
        outputs |= dict(zip(map(str, names), graph.outputs, strict=True))
    if str(wanted) not in outputs and (wanted is not None or len(names) > 1):
        cause = f"has {len(names)} outputs" if wanted is None else f"has no output {wanted!r}"
        raise ArgumentError(
            f"The network {cause}. --output-name, or output_name, picks one by its index or its name: "
            f"{', '.join(map(repr, names))}."
        )
    return graph if len(names) == 1 else Graph(outputs[str(wanted)], graph.inputs)
