"""Reading a model's file, and wording the errors about it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from voxelith.errors import ModelError, ModelShapeError, OutOfMemoryError, ShapeError, VoxelithError


@contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turn an error in the block into a ModelError whose message begins with `culprit`.

    That includes Python's own errors, such as a KeyError, since a well-formed file can hold anything.
    """
    try:
        yield
    except ModelError as error:
        error.args = (f"{culprit}: {error}",)
        raise
    except VoxelithError as error:
        raise (ModelShapeError if isinstance(error, ShapeError) else ModelError)(f"{culprit}: {error}") from error
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise ModelError(f"{culprit}: it is damaged ({error}).") from error
    except MemoryError as error:
        raise ModelError(f"{culprit}: there is not enough memory to read it.") from error


def read_bytes(path: Path, most: float = math.inf) -> bytes:
    """Return the contents of a model file, which may have at most `most` bytes."""
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):  # A device or a pipe may never end.
            raise OSError(0, "It is not a regular file")
        if (size := path.stat().st_size) > most:
            raise OSError(0, f"It has {size:,} bytes, and the limit is {most:,}")
        return path.read_bytes()
    except MemoryError as error:
        raise OutOfMemoryError(f"There is not enough memory to read the model {str(path)!r}.") from error
    except OSError as error:
        raise ModelError(f"Cannot read the model {str(path)!r}: {error.strerror}.") from error
    except ValueError as error:  # A name with a null character.
        raise ModelError(f"Cannot read the model {str(path)!r}: {error}.") from error
