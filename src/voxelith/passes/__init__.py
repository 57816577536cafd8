"""Graph to graph. A pass keeps the graph's inputs and parameters, and the number and order of its outputs."""

from voxelith.passes.differentiation import Pullback, differentiate, split_pullback
from voxelith.passes.expansion import expand, expand_to_differentiate, specialise
from voxelith.passes.fusion import fuse
from voxelith.passes.mode import running_statistics, set_mode
from voxelith.passes.ordering import shallowest_first
from voxelith.passes.receptive_field import Field, receptive_fields
from voxelith.passes.recomputing import differentiate_leanly
from voxelith.passes.rewriting import snapshot, without_data
from voxelith.passes.stages import Stages, find_stages

__all__ = [
    "Field",
    "Pullback",
    "Stages",
    "differentiate",
    "differentiate_leanly",
    "expand",
    "expand_to_differentiate",
    "find_stages",
    "fuse",
    "receptive_fields",
    "running_statistics",
    "set_mode",
    "shallowest_first",
    "snapshot",
    "specialise",
    "split_pullback",
    "without_data",
]
