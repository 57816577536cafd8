"""What follows from constants alone is computed once, by the ops' references."""

import math
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from voxelith.backends.common.placement import as_view
from voxelith.ir import Graph, Node, Value
from voxelith.ops.fused import Chain
from voxelith.ops.slicing import Assemble
from voxelith.ops.views import Reshape
from voxelith.plan.tensor import Tensor

Packed: TypeAlias = MutableMapping[Hashable, Any]  # what follows from the constants alone, for programs of all shapes

_MOST_COMPUTED = 1 << 12  # elements. Kernels do larger arithmetic, and only they have the product's accuracy.


def place_constants(graph: Graph, placed: dict[Value, Tensor], packed: Packed) -> None:
    for node in graph.nodes:
        if all(x in placed and placed[x].is_constant for x in node.inputs) and (
            constant := _as_constant(packed, node, [placed[x] for x in node.inputs])
        ):
            placed[node.outputs[0]] = constant


def _as_constant(packed: Packed, node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """The output of a node whose inputs are constants, unless it is left to a kernel."""
    y, key = node.outputs[0], (node.op, *((x.place, x.dtype) for x in inputs))
    if key not in packed:
        folds = isinstance(node.op, Reshape) or (
            isinstance(node.op, Chain | Assemble) and math.prod(y.shape) <= _MOST_COMPUTED
        )
        if (result := as_view(node, inputs)) is None and folds:
            with np.errstate(all="ignore"):
                result = Tensor.of(node.op.reference(*(x.within() for x in inputs))[0], y.dtype)
        packed[key] = result
    return packed[key]
