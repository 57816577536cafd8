"""The name under which pickles from release 0.1 look for `Value`."""

from voxelith.functional.values import Value

__all__ = ["Value"]
