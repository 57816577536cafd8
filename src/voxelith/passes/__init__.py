"""Graph to graph. A pass keeps the graph's inputs and parameters, and the number and order of its outputs."""

from voxelith.passes.differentiation import Pullback, differentiate, split_pullback
from voxelith.passes.expansion import expand, specialise
from voxelith.passes.fusion import fuse_activations, fuse_chains
from voxelith.passes.mode import set_mode
from voxelith.passes.rewriting import without_data

__all__ = [
    "Pullback",
    "differentiate",
    "expand",
    "fuse_activations",
    "fuse_chains",
    "set_mode",
    "specialise",
    "split_pullback",
    "without_data",
]
