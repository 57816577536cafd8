"""Every error that Voxelith raises on purpose."""


class VoxelithError(Exception):
    """Base class: the message names the cause and is fit to show to a user."""


class ArgumentError(VoxelithError, ValueError):
    """An argument has a value that can never work."""


class ShapeError(VoxelithError, ValueError):
    """Ranks or sizes disagree."""


class DTypeError(VoxelithError, TypeError):
    """Element types disagree, or one is not supported."""


class ModelError(VoxelithError):
    """A model file cannot be read, or uses what Voxelith lacks."""


class VolumeError(VoxelithError):
    """A volume cannot be read or prepared."""


class OutputError(VoxelithError):
    """A result cannot be written."""


class OutOfMemoryError(VoxelithError, MemoryError):
    """The work needs more memory than the system grants."""
