"""Reads what `torch.save` writes, without PyTorch.

The file is a zip archive. Its pickle describes each tensor as a view of a storage, and each storage is an entry of its
own, so a tensor that nobody asks for, such as the optimiser's, is never unpacked.
"""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from voxelith.errors import ModelError
from voxelith.formats.pytorch.unpickling import Call, Name, Reference, unpickle
from voxelith.shapes.dtypes import Array, parse_dtype

_MOST_PICKLE_BYTES = 1 << 26
_FLOATS = {
    "torch.FloatStorage": "float32",
    "torch.HalfStorage": "float16",
    "torch.DoubleStorage": "float64",
    "torch.BFloat16Storage": "bfloat16",
}


class Checkpoint:
    """An open checkpoint. `contents` is what was saved, with a record in place of each tensor."""

    def __init__(self, archive: zipfile.ZipFile, size: int) -> None:
        self._archive, self._size = archive, size
        pickles = [name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"]
        if len(pickles) != 1:
            raise ModelError("it is a zip archive, but not one of PyTorch's.")
        self._folder = pickles[0].removesuffix("data.pkl")
        if f"{self._folder}byteorder" in archive.namelist() and self._read("byteorder", 16) != b"little":
            raise ModelError("it was saved on a big-endian machine.")
        self.contents = unpickle(self._read("data.pkl", _MOST_PICKLE_BYTES))

    def array(self, record: Any) -> Array:
        """Return a tensor of floats as a new float32 array."""
        match record:
            case Call("torch._utils._rebuild_parameter", (inner, *_)):
                record = inner
        match record:
            case Call(
                "torch._utils._rebuild_tensor_v2",
                (Reference((_, Name(kind), str(key), *_)), int(offset), tuple(shape), tuple(strides), *_),
            ) if kind in _FLOATS:
                storage = np.frombuffer(self._read(f"data/{key}", self._size), parse_dtype(kind, _FLOATS[kind]))
                return _view(storage, offset, shape, strides).astype(np.float32, order="C")
        raise ModelError("it is not a tensor of floats.")

    def _read(self, name: str, most: int) -> bytes:
        """Return an entry, whose checksum is verified. PyTorch compresses none, so none can outgrow the file."""
        entry = self._archive.getinfo(self._folder + name)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ModelError(f"its entry {name!r} is compressed, as PyTorch's never are.")
        if (size := max(entry.file_size, entry.compress_size)) > most:
            raise ModelError(f"its entry {name!r} has {size:,} bytes, and the limit is {most:,}.")
        return self._archive.read(entry)


def _view(storage: Array, offset: int, shape: tuple[Any, ...], strides: tuple[Any, ...]) -> Array:
    numbers = (offset, *shape, *strides)
    is_sound = len(shape) == len(strides) <= 8 and all(type(n) is int and 0 <= n < 1 << 48 for n in numbers)
    if not is_sound or not 0 < math.prod(shape) <= len(storage):
        raise ModelError("its shape does not fit its data.")
    if offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) >= len(storage):
        raise ModelError("it reaches beyond its data.")
    return np.ndarray(
        shape, storage.dtype, storage[offset:].view(np.uint8), strides=[n * storage.itemsize for n in strides]
    )


@contextmanager
def open_checkpoint(path: Path) -> Iterator[Checkpoint]:
    """Yield the checkpoint. An error's message is the end of a sentence about the file."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield Checkpoint(archive, path.stat().st_size)
    except (zipfile.BadZipFile, EOFError, NotImplementedError, RuntimeError) as error:
        raise ModelError(
            f"it is truncated or damaged, or not a checkpoint of PyTorch 1.6 or later ({error})."
        ) from error
    except OSError as error:
        raise ModelError(f"{error.strerror or error}.") from error
