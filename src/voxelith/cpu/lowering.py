"""From a graph to the steps that compute it.

A tensor's layout is, in short, which axis is contiguous. A first pass runs from the outputs to the inputs, and works
out for each value what each layout would cost all that comes after it. So the second pass, which adds the steps, pays
for a change of layout where a chain of layers gains from it, and never for a gain that the next layer loses.
"""

from collections.abc import Mapping

import numpy as np

from voxelith.cpu.classes import add_class_pass
from voxelith.cpu.conv import ConvLowering
from voxelith.cpu.elementwise import add_map, copy_cycles
from voxelith.cpu.program import Program
from voxelith.cpu.tensor import Tensor
from voxelith.ir import Array, Graph, Node, Value
from voxelith.ops import Activation, Conv, Fused, Labels, Softmax

# Ops whose kernels can apply an activation before they store.
FUSION_HEADS = (Conv,)


def lower(program: Program, graph: Graph, tensors: Mapping[Value, Tensor]) -> list[Tensor]:
    """Add the steps. `tensors` has the inputs and parameters as they are, and every other value in C order.

    Returns a tensor for each output, in C order, which aliases neither an input nor another output.
    """
    placed = dict(tensors)
    nodes = [node for node in graph.nodes if any(tensors[y].size for y in node.outputs)]
    convolutions = {node: conv for node in nodes if (conv := _as_convolution(program, node, tensors))}

    def in_c_order(value: Value) -> Array:
        x = tensors[value]
        return np.array(
            [0 if x.is_contiguous_along(a) else copy_cycles(program.target, x) for a in range(len(x.shape))]
        )

    # For each value and axis: the extra cycles that its readers take if that axis is the contiguous one.
    regrets = {value: in_c_order(value) * (value in graph.outputs) for value in tensors}
    for node in reversed(nodes):
        x, y = node.inputs[0], node.outputs[0]
        regrets[x] = regrets[x] + (convolutions[node].regrets(regrets[y]) if node in convolutions else in_c_order(x))

    for node in nodes:
        inputs, (y,) = [placed[x] for x in node.inputs], node.outputs
        match node.op:
            case _ if node in convolutions:
                placed[y] = convolutions[node].add_steps(inputs, regrets[y], keep_layout=y in graph.outputs)
            case Activation():
                add_map(program, inputs[0], placed[y], node.op)
            case Softmax() | Labels():
                add_class_pass(program, node.op, inputs[0], placed[y])
            case _:
                raise NotImplementedError(f"the CPU back end has no kernel for {node.op.name}")

    results: list[Tensor] = []
    for y in graph.outputs:
        result = tensors[y]
        if y.node is None or result in results:
            result = Tensor.dense(result.shape, result.dtype)
            add_map(program, tensors[y], result)
        results.append(result)
    return results


def _as_convolution(program: Program, node: Node, tensors: Mapping[Value, Tensor]) -> ConvLowering | None:
    op, activation = (node.op.head, node.op.activation) if isinstance(node.op, Fused) else (node.op, None)
    if not isinstance(op, Conv):
        return None
    return ConvLowering(program, op, activation, *(tensors[value] for value in (*node.inputs[:2], *node.outputs)))
