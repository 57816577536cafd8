"""Graph to graph. A pass keeps the graph's inputs and parameters, and the number and order of its outputs."""

from voxelith.passes.fusion import fuse_activations

__all__ = ["fuse_activations"]
