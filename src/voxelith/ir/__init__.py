"""Values, nodes, the `Op` base and graphs."""

from voxelith.ir.graph import Graph
from voxelith.ir.inference import infer_types
from voxelith.ir.node import REGISTRY, Array, Node, Value, apply, constant
from voxelith.ir.op import Gradients, Op, Operands, Values, register

__all__ = [
    "REGISTRY",
    "Array",
    "Gradients",
    "Graph",
    "Node",
    "Op",
    "Operands",
    "Value",
    "Values",
    "apply",
    "constant",
    "infer_types",
    "register",
]
