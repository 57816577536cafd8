"""Transformations of graphs. Unless it says otherwise, a pass keeps a graph's inputs and the order of its outputs."""

from voxelith.passes.differentiation import Pullback, differentiate, split_pullback
from voxelith.passes.expansion import expand, expand_to_differentiate, specialise
from voxelith.passes.fusion import fuse
from voxelith.passes.grouping import FusedGraph, FusionRules, Group
from voxelith.passes.mode import running_statistics, set_mode
from voxelith.passes.receptive_field import Field, Placement, placements, receptive_fields
from voxelith.passes.recomputing import differentiate_with_recomputing
from voxelith.passes.rewriting import snapshot, without_data

__all__ = [
    "Field",
    "FusedGraph",
    "FusionRules",
    "Group",
    "Placement",
    "Pullback",
    "differentiate",
    "differentiate_with_recomputing",
    "expand",
    "expand_to_differentiate",
    "fuse",
    "placements",
    "receptive_fields",
    "running_statistics",
    "set_mode",
    "snapshot",
    "specialise",
    "split_pullback",
    "without_data",
]
