"""What follows from constants alone is computed once, by the ops' references."""

import math
from collections.abc import Sequence

import numpy as np

from voxelith.cpu.kernel import Frame
from voxelith.cpu.placement import as_view
from voxelith.cpu.program import Program
from voxelith.cpu.tensor import Tensor
from voxelith.ir import Node
from voxelith.ops.elementwise import Chain
from voxelith.ops.slicing import Assemble
from voxelith.ops.views import Reshape

_MOST_COMPUTED = 1 << 12  # elements. Kernels do larger arithmetic, and only they have the product's accuracy.


def as_constant(program: Program, node: Node, inputs: Sequence[Tensor]) -> Tensor | None:
    """The output of a node whose inputs are constants, unless it is left to a kernel."""
    y, key = node.outputs[0], (node.op, *((x.place, x.dtype) for x in inputs))
    if key not in program.packed:
        folds = isinstance(node.op, Reshape) or (
            isinstance(node.op, Chain | Assemble) and math.prod(y.shape) <= _MOST_COMPUTED
        )
        if (result := as_view(node, inputs)) is None and folds:
            with np.errstate(all="ignore"):
                result = Tensor.of(node.op.reference(*map(Frame({}, ()).array, inputs))[0], y.dtype)
        program.packed[key] = result
    return program.packed[key]
