"""Reading and writing any sliceable array a piece at a time, so that little of it is ever resident."""

from __future__ import annotations

import math
import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from voxelith.errors import VolumeError, VoxelithError
from voxelith.system.mapped_files import release_pages, reserve
from voxelith.volumes.arrays.boxes import Box, cut, shape_of, slices, whole

PIECE_ELEMENTS = 1 << 20


class Sliceable(Protocol):
    """Such as a NumPy array, a memory map, a Zarr array or an HDF5 dataset."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> Any: ...

    def __getitem__(self, index: Any, /) -> Any: ...


class View(ABC):
    """An array that is computed from others as it is read. By default it is read as the first of them is."""

    def __init__(self, sources: Sequence[Sliceable], shape: Sequence[int], dtype: Any) -> None:
        self.sources, self.shape, self.dtype = sources, tuple(shape), np.dtype(dtype)
        self.order, self.chunks = axis_order(sources[0]), chunks_of(sources[0])
        # What reading it takes beside a piece of its own. However little is asked, a stored chunk is decoded whole.
        self.working_bytes: int = max(x.working_bytes if isinstance(x, View) else piece_bytes(x) for x in sources)

    @abstractmethod
    def read(self, box: Box) -> NDArray[Any]: ...

    def read_into(self, box: Box, into: NDArray[Any]) -> None:
        """Read a box into an array. A view whose kernel can write there spares the copy."""
        into[...] = self.read(box)

    def __getitem__(self, index: Any) -> NDArray[Any]:
        """Read a box, by NumPy's basic indexing."""
        given = list(index) if isinstance(index, tuple) else [index]
        at = given.index(...) if ... in given else len(given)
        given[at : at + 1] = [slice(None)] * (len(self.shape) - len(given) + (at < len(given)))
        taken = [range(size)[item] for size, item in zip(self.shape, given, strict=True)]
        cells = [item if isinstance(item, range) else range(item, item + 1) for item in taken]
        if not all(cells):
            return np.empty([len(item) for item in taken if isinstance(item, range)], self.dtype)
        hull = self.read(tuple(range(min(along[0], along[-1]), max(along[0], along[-1]) + 1) for along in cells))
        return hull[tuple(slice(None, None, item.step) if isinstance(item, range) else 0 for item in taken)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(read_box(self, whole(self.shape)), dtype)


class Mapped(View):
    """A view that applies a function to whatever is read of an array. The function gets the piece and its box."""

    def __init__(self, array: Sliceable, function: Callable[[NDArray[Any], Box], NDArray[Any]], dtype: Any) -> None:
        super().__init__([array], array.shape, dtype)
        self._function = function

    def read(self, box: Box) -> NDArray[Any]:
        return self._function(read_piece(self.sources[0], box), box)


def axis_order(array: Sliceable) -> tuple[int, ...]:
    """Return an array's axes from the slowest in storage to the fastest."""
    if isinstance(array, View):
        return array.order
    if not isinstance(array, np.ndarray):
        return tuple(range(len(array.shape)))
    strides = [abs(stride) if size > 1 else 0 for size, stride in zip(array.shape, array.strides, strict=True)]
    return tuple(sorted(range(array.ndim), key=lambda axis: -strides[axis] or -math.inf))


def chunks_of(array: Sliceable, writing: bool = False) -> tuple[int, ...]:
    """Return the shape of the least that an array's library decodes, or encodes, at once."""
    chunks = (writing and getattr(array, "shards", None)) or getattr(array, "chunks", None)
    if not isinstance(chunks, tuple):
        return (1,) * len(array.shape)
    return tuple(max(sizes) if isinstance(sizes, tuple) else int(sizes) for sizes in chunks)  # Dask lists them all.


def empty_in_order(shape: Sequence[int], dtype: Any, order: Sequence[int]) -> NDArray[Any]:
    """Return a new array whose axes lie in this order, from the slowest to the fastest."""
    return np.empty([shape[axis] for axis in order], dtype).transpose(np.argsort(order))


def size_in_bytes(array: Sliceable) -> int:
    return math.prod(array.shape) * int(array.dtype.itemsize)


def fill_block(shape: Sequence[int], chunks: Sequence[int], order: Sequence[int], elements: int) -> tuple[int, ...]:
    """Return a block of as many whole chunks as make up so many elements, taken along the fastest axes first."""
    block = [max(min(chunk, size), 1) for chunk, size in zip(chunks, shape, strict=True)]
    for axis in reversed(order):
        block[axis] = max(min(block[axis] * max(elements // math.prod(block), 1), shape[axis]), 1)
    return tuple(block)


def block_of(array: Sliceable, writing: bool = False) -> tuple[int, ...]:
    return fill_block(array.shape, chunks_of(array, writing), axis_order(array), PIECE_ELEMENTS)


def piece_bytes(array: Sliceable, writing: bool = False) -> int:
    """Return what touching an array takes: a piece as it is stored, decoded, gathered and converted."""
    if isinstance(array, np.ndarray) and _file_map(array) is None:
        return 0
    return math.prod(block_of(array, writing)) * (3 * int(array.dtype.itemsize) + 4) + getattr(
        array, "working_bytes", 0
    )


def growth_bytes(array: Sliceable, writing: bool = False) -> int:
    """Return the bytes that may become resident for good: a private map's when read, or a new array's when filled."""
    if isinstance(array, View):
        return sum(map(growth_bytes, array.sources))
    if not isinstance(array, np.ndarray) or is_mapped(array):
        return 0
    return array.nbytes if writing or _any_map(array) is not None else 0


def works_on_any_thread(array: Sliceable) -> bool:
    """Tell whether any thread may read and write an array. A caller's own class may be tied to its thread."""
    if isinstance(array, View):
        return all(map(works_on_any_thread, array.sources))
    return type(array).__module__.partition(".")[0] in ("numpy", "zarr", "h5py")


def pieces(array: Sliceable) -> Iterator[tuple[Box, NDArray[Any]]]:
    return ((box, read_piece(array, box)) for box in cut(whole(array.shape), block_of(array)))


def in_order(array: Sliceable, order: Sequence[int]) -> Iterator[NDArray[Any]]:
    """Pieces with their axes in this order, which follow each other as in a file."""
    block = fill_block(array.shape, [1] * len(order), order, PIECE_ELEMENTS)
    for turned in cut(whole([array.shape[axis] for axis in order]), [block[axis] for axis in order]):
        yield read_piece(array, tuple(turned[order.index(axis)] for axis in range(len(order)))).transpose(order)


def copy_pieces(source: Sliceable, target: Any) -> None:
    """Copy an array a piece at a time, in whole chunks of the target."""
    chunks = chunks_of(target, writing=True)
    block = block_of(source) if math.prod(chunks) == 1 else block_of(target, writing=True)
    for box in cut(whole(source.shape), block):
        write_box(target, box, read_box(source, box))


def read_piece(array: Sliceable, box: Box) -> NDArray[Any]:
    piece = _get(array, box)
    if _file_map(array) is not None:
        piece = piece.copy("K")
        _release_pages(array)
    return piece


def read_box(array: Sliceable, box: Box, into: NDArray[Any] | None = None) -> NDArray[Any]:
    into = np.empty(shape_of(box), array.dtype) if into is None else into
    for piece in cut(box, block_of(array)):
        if isinstance(array, View):
            with _naming_box(piece):
                array.read_into(piece, into[slices(piece, box)])
        else:
            into[slices(piece, box)] = _get(array, piece)
            _release_pages(array)
    return into


def _get(array: Sliceable, box: Box) -> NDArray[Any]:
    with _naming_box(box):
        return np.asarray(array[slices(box)])


@contextmanager
def _naming_box(box: Box) -> Iterator[None]:
    try:
        yield
    except (VoxelithError, MemoryError, FloatingPointError):
        raise
    except Exception as error:  # Each library and codec has its own.
        place = ", ".join(f"{cells.start}:{cells.stop}" for cells in box)
        raise VolumeError(f"Cannot read the volume at [{place}]: {error}") from error


def write_box(array: Any, box: Box, data: NDArray[Any]) -> None:
    for piece in cut(box, block_of(array, writing=True)):
        array[slices(piece)] = data[slices(piece, box)]
        _release_pages(array)


def reserve_space(array: Sliceable) -> None:
    """Writing through a memory map to a full disk would kill the process. This raises OSError instead."""
    if (mapped := _file_map(array)) is not None and mapped.filename:
        with suppress(FileNotFoundError):
            reserve(Path(mapped.filename), mapped.offset, mapped.nbytes)


def may_overlap(a: Any, b: Any) -> bool:
    if isinstance(b, View):
        return any(may_overlap(a, source) for source in b.sources)
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        first, second = _any_map(a), _any_map(b)
        if first is not None and second is not None and first.filename and first.filename == second.filename:
            return first.offset < second.offset + second.nbytes and second.offset < first.offset + first.nbytes
        return bool(np.may_share_memory(a, b))
    if layers := getattr(getattr(b, "dask", None), "layers", None):
        wrapped = (layer[name] for name, layer in layers.items() if str(name).startswith("original-"))
        return any(may_overlap(a, getattr(array, "value", array)) for array in wrapped)
    return a is b or (type(a) is type(b) and _location(a) == _location(b))


def _location(array: Any) -> object:
    """Return what identifies the storage of a Zarr array, an HDF5 dataset, or anything else."""
    if (place := getattr(array, "store_path", None)) is None:
        return getattr(array, "id", id(array))
    return Path(root, place.path).resolve() if (root := getattr(place.store, "root", None)) else str(place)


def is_mapped(array: Sliceable) -> bool:
    return _file_map(array) is not None


def _any_map(array: Any) -> np.memmap[Any, Any] | None:
    """Return the memory map that an array is a view of, or None."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def _file_map(array: Any) -> np.memmap[Any, Any] | None:
    """Not a private one, which may hold changes of its own."""
    return mapped if (mapped := _any_map(array)) is not None and mapped.mode != "c" else None


def _release_pages(array: Any) -> None:
    if (mapped := _file_map(array)) is not None and isinstance(mapped.base, mmap.mmap):
        release_pages(mapped.base)
