"""Room on a disk for what does not fit in memory.

An array is a map of a file that the system removes with the array's last view. Files that others open by name lie in a
private folder.
"""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from voxelith.errors import ArgumentError, OutputError
from voxelith.system.files import TEMPORARIES, new_folder, remove_temporary
from voxelith.system.mapped_files import grow, self_removing_file
from voxelith.volumes.arrays.pieces import Sliceable, View, copy_pieces, empty_in_order, size_in_bytes

PREFIX = "voxelith-"


class Scratch:
    """Scratch files in `parent`. Their folder is made when first needed, and removed on leaving the `with` block."""

    def __init__(self, parent: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(parent, str | os.PathLike | None):
            raise ArgumentError(f"scratch must be a folder's path, not {type(parent).__name__}.")
        self.parent = Path(tempfile.gettempdir() if parent is None else parent).absolute()
        if not self.parent.is_dir():
            raise OutputError(f"Cannot use {str(parent)!r} for scratch files: there is no such folder.")
        self.is_chosen = parent is not None
        self._folder: Path | None = None
        self._numbers = count()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._folder:
            remove_temporary(self._folder)

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self.parent).free

    def folder(self) -> Path:
        with writing_scratch(self.parent):
            self._folder = self._folder or new_folder(self.parent, PREFIX)
        TEMPORARIES.add(self._folder)
        return self._folder

    def new_file(self) -> Path:
        return self.folder() / f"array-{next(self._numbers)}"

    def write(self, content: bytes) -> Path:
        with writing_scratch(self.parent):
            (path := self.new_file()).write_bytes(content)
        return path

    def gathered(self, pieces: Iterable[bytes], shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return a read-only memory map of the bytes in these pieces."""
        with writing_scratch(self.parent):
            file = self_removing_file(self.parent, PREFIX)
        try:
            for piece in pieces:  # Their own errors are not the scratch folder's.
                with writing_scratch(self.parent):
                    file.write(piece)
                    file.flush()
            return np.memmap(file, dtype, "r", shape=tuple(shape))
        finally:
            with suppress(OSError):  # On a full disk, closing would try the failed write again.
                file.close()

    def array(self, shape: Sequence[int], dtype: np.dtype[Any], order: Sequence[int]) -> NDArray[Any]:
        """Return a new memory map, whose axes are in `order` from the slowest to the fastest."""
        with writing_scratch(self.parent), self_removing_file(self.parent, PREFIX) as file:
            grow(file, math.prod(shape) * dtype.itemsize, self.parent)
            flat = np.memmap(file, dtype, "w+", shape=math.prod(shape))
        return flat.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


@dataclass(frozen=True)
class MemoryOrScratch:
    """Where arrays go: to memory if that `holds` their bytes, or else to a scratch file."""

    scratch: Scratch
    holds: Callable[[int], bool]

    def array(self, shape: Sequence[int], dtype: np.dtype[Any], order: Sequence[int] | None = None) -> NDArray[Any]:
        order = range(len(shape)) if order is None else order
        if self.holds(math.prod(shape) * dtype.itemsize):
            return empty_in_order(shape, dtype, order)
        return self.scratch.array(shape, dtype, order)

    def computed(self, array: Sliceable, even_on_disk: bool = False) -> Sliceable:
        """Work a view out once, because it will be read several times. By default that is only if memory holds it."""
        if not isinstance(array, View) or not (even_on_disk or self.holds(size_in_bytes(array))):
            return array
        copy_pieces(array, whole := self.array(array.shape, array.dtype, array.order))
        return whole


def folder_bytes(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*/*"))


@contextmanager
def writing_scratch(parent: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(
            f"Cannot write scratch files in {str(parent)!r}: {error.strerror or error}. "
            "Make room there, or choose another scratch folder."
        ) from error
