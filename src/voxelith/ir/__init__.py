"""Values, nodes, the `Op` base and graphs."""

from voxelith.ir.advice import infer_types
from voxelith.ir.building import LocalSolver, apply
from voxelith.ir.footprint import Footprint, Reach, all_but, in_place
from voxelith.ir.graph import Graph
from voxelith.ir.node import REGISTRY, Node, Scope, Value, constant
from voxelith.ir.op import Gradients, Op, Operands, Values, register

__all__ = [
    "REGISTRY",
    "Footprint",
    "Gradients",
    "Graph",
    "LocalSolver",
    "Node",
    "Op",
    "Operands",
    "Reach",
    "Scope",
    "Value",
    "Values",
    "all_but",
    "apply",
    "constant",
    "in_place",
    "infer_types",
    "register",
]
