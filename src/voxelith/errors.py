"""Every error that Voxelith raises on purpose."""


def printable(text: str) -> str:
    """With control characters spelled out: a name from someone else's file must not drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


class VoxelithError(Exception):
    """Base class: the message names the cause and is fit to show to a user."""

    def __str__(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class ArgumentError(VoxelithError, ValueError):
    """An argument has a value that can never work."""


class ShapeError(VoxelithError, ValueError):
    """Ranks or sizes disagree."""


class DTypeError(VoxelithError, TypeError):
    """Element types disagree, or one is not supported."""


class ModelError(VoxelithError):
    """A model file cannot be read, or uses what Voxelith lacks."""


class ModelShapeError(ModelError, ShapeError):
    """A model's sizes or geometry contradict each other."""


class VolumeError(VoxelithError):
    """A volume cannot be read or prepared."""


class OutputError(VoxelithError):
    """A result cannot be written."""


class OutOfMemoryError(VoxelithError, MemoryError):
    """The work needs more memory than the system grants."""
