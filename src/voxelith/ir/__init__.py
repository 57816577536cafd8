"""Values, nodes, the `Op` base and graphs."""

from voxelith.ir.advice import infer_types
from voxelith.ir.building import apply
from voxelith.ir.footprint import Footprint, Reach, in_place
from voxelith.ir.graph import Graph
from voxelith.ir.node import (
    REGISTRY,
    Gradients,
    LocalSolver,
    Node,
    Op,
    Operands,
    Scope,
    Value,
    Values,
    constant,
    pointwise_except,
    register,
)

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
    "apply",
    "constant",
    "in_place",
    "infer_types",
    "pointwise_except",
    "register",
]
