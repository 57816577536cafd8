"""Every error that Voxelith raises on purpose."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def printable(text: str) -> str:
    """Spell out control characters, because a name from someone else's file must not drive a terminal."""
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


class BatchError(VoxelithError):
    """Some cases of a batch failed, and the others are done. `outcomes` tells of each."""

    outcomes: list[Any]


class ClusterError(VoxelithError):
    """Dask's scheduler or workers cannot do the work."""


class DeviceError(VoxelithError):
    """A GPU is missing or unfit, or an array is not where the work is."""


class CancelledError(VoxelithError):
    """A progress callback asked to stop."""


class PaddingWarning(UserWarning):
    """A volume was padded to a size that the network accepts, and the result cropped back."""


class VolumeWarning(UserWarning):
    """A volume was read or prepared, but something about it deserves a look, such as a file that was left out."""


class FallbackWarning(UserWarning):
    """A convolution of an accelerated PyTorch model runs in PyTorch."""


class PrecisionWarning(UserWarning):
    """Values did not suit half precision, so the work was done again in exact precision."""


class OutOfMemoryError(VoxelithError, MemoryError):
    """The work needs more memory than the system grants, or than its budget."""

    _least = 0  # the smallest budget that would do, if that is known


class HalfRangeError(VoxelithError):
    """Values do not suit half precision, so a plan has given up. Whatever ran it computes exactly instead."""


class MissingExtraError(VoxelithError, ImportError):
    """An optional library is not installed."""


def warn_caller(message: str, category: type[Warning]) -> None:
    """Give a warning that points at the first line outside Voxelith, however deep inside it arises."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] == "voxelith":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Around the imports that it brings."""
    try:
        yield
    except ImportError as error:
        advice = f'In its checkout, run: pip install ".[{name}]"'
        if packages := _packages_of(name):  # Voxelith's own name would fetch whatever an index has under it.
            python = f'"{sys.executable}"' if " " in sys.executable else sys.executable
            advice += f" or, from anywhere: {python} -m pip install {packages}"
        raise MissingExtraError(f"This needs Voxelith's extra {name!r} ({error}). {advice}") from error


def _packages_of(extra: str) -> str:
    """Return an extra's packages as pip's arguments, or none if Voxelith runs without being installed."""
    from importlib import metadata  # It is slow to import.

    try:
        listed = [line.partition(";") for line in metadata.requires("voxelith") or ()]
    except metadata.PackageNotFoundError:
        return ""
    return " ".join(f'"{package.strip()}"' for package, _, marker in listed if marker.strip() == f"extra == '{extra}'")
