"""Values, nodes, the `Op` base and graphs."""

from voxelith.ir.graph import Graph
from voxelith.ir.inference import infer_types
from voxelith.ir.node import Node, Value, apply, constant
from voxelith.ir.op import REGISTRY, Array, Op, register

__all__ = ["REGISTRY", "Array", "Graph", "Node", "Op", "Value", "apply", "constant", "infer_types", "register"]
