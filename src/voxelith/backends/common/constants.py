"""Computes what follows from constants alone once, while planning, by the ops' references."""

import math
from collections.abc import Sequence

import numpy as np

from voxelith.backends.common.placement import as_view
from voxelith.ir import Graph, Node, Value
from voxelith.ops.fused import Chain
from voxelith.ops.slicing import Assemble
from voxelith.ops.views import Constant, Reshape
from voxelith.plan.building import SharedConstants
from voxelith.plan.tensor import Tensor

_MOST_COMPUTED = 1 << 12  # in elements. Larger results are left to kernels, which alone have Voxelith's accuracy.
_MOST_ASSEMBLED = 1 << 20  # Moving elements is exact, and a table that is gathered would take a launch for each row.


def place_constants(graph: Graph, placed: dict[Value, Tensor], shared: SharedConstants) -> None:
    for node in graph.nodes:
        if all(x in placed and placed[x].is_constant for x in node.inputs) and (
            constant := _as_constant(shared, node, [placed[x] for x in node.inputs])
        ):
            placed[node.outputs[0]] = constant


def _as_constant(shared: SharedConstants, node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """Return the output of a node whose inputs are constants, unless it is left to a kernel."""
    if not isinstance(node.op, Constant) and (view := as_view(node, inputs)):
        return view
    y, key = node.outputs[0], (node.op, *((x.place, x.dtype) for x in inputs))
    is_small = math.prod(y.shape) <= {Chain: _MOST_COMPUTED, Assemble: _MOST_ASSEMBLED}.get(type(node.op), -1)
    if (result := shared.get(key)) is None and (is_small or isinstance(node.op, Constant | Reshape)):
        with np.errstate(all="ignore"):
            result = shared[key] = Tensor.of(node.op.reference(*(x.within() for x in inputs))[0], y.dtype)
    return result
