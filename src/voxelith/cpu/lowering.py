"""From one node to the steps that compute it."""

from collections.abc import Sequence

from voxelith.cpu.classes import add_class_pass
from voxelith.cpu.conv import add_conv
from voxelith.cpu.elementwise import add_map
from voxelith.cpu.program import Program
from voxelith.cpu.tensor import Tensor
from voxelith.ir import Op
from voxelith.ops import Activation, Conv, Fused, Labels, Softmax

# Ops whose kernels can apply an activation before they store.
FUSION_HEADS = (Conv,)


def lower(program: Program, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], fixed: bool) -> list[Tensor]:
    """Add the steps, and return where the results lie: in `outputs`, or unless `fixed` in a better layout."""
    (y,) = outputs
    if y.size == 0:
        return [y]
    match op:
        case Conv():
            y = add_conv(program, op, None, inputs, y, fixed)
        case Fused(Conv() as conv, activation):
            y = add_conv(program, conv, activation, inputs, y, fixed)
        case Activation():
            add_map(program, inputs[0], y, op)
        case Softmax() | Labels():
            add_class_pass(program, op, inputs[0], y)
        case _:
            raise NotImplementedError(f"the CPU back end has no kernel for {op.name}")
    return [y]
