"""The graphs of ONNX files that have been read, kept on disk so that a later process need not import the onnx package.

A model's name is a digest of its file's contents and of its external data. No file's size or time enters it, so a
changed model never meets what was kept of an earlier one. The cache is the user's own, and holds machine code too.
"""

import json
import math
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

from blake3 import blake3

from voxelith.system.cores import usable_cpus
from voxelith.system.disk_cache import CONSTANTS, LEAST_SEPARATE_BYTES, PLANS
from voxelith.system.files import digest_file
from voxelith.system.thread_pool import map_in_parallel

# It reads the file, and returns the model and the names of the files that hold its external data.
Reader: TypeAlias = Callable[[], tuple[Any, list[str]]]

MOST_ONNX_BYTES = 1 << 31  # as in any protobuf. Weights may lie in other files.


def model_name(path: Path, any_size: bool) -> str | None:
    """Return the name of a model that has been read before. Only reading it tells where its external data is."""
    return _name(path, digest_files([path], MOST_ONNX_BYTES), any_size)


def read_through_cache(path: Path, any_size: bool, read: Reader) -> tuple[Any, str | None]:
    """Return a model, and its name if it has one. That is sure only if it was read between two equal digests."""
    name = _name(path, own := digest_files([path], MOST_ONNX_BYTES), any_size)
    if name and (model := _restore(name)) is not None:
        return model, name
    model, data_files = read()
    if own is None or digest_files([path], MOST_ONNX_BYTES) != own:
        return model, None
    if name is None:
        PLANS.write(f"data files of {own}", json.dumps(data_files).encode())
        name = _name(path, own, any_size)
        if name and data_files:  # They had no digest before they were read, so they are read again.
            del model
            return read_through_cache(path, any_size, read)
    if name is None or _name(path, own, any_size) != name:
        return model, None
    _store(name, model)
    return model, name


def _name(path: Path, own: str | None, any_size: bool) -> str | None:
    """Return the name of the model whose file has the digest `own`, or None if its external data is unknown."""
    if own is None or (entry := PLANS.read(f"data files of {own}")) is None:
        return None
    if (data := digest_files(files := [path.parent / name for name in json.loads(entry)])) is None:
        return None
    # Whether external data may be read depends on the links that lead to it, so those are part of the name.
    links = [(file.absolute(), file.resolve(), file.stat().st_nlink) for file in [path, *files] if files]
    return f"{own} {data} {links} {any_size}"


def digest_files(files: Sequence[Path], most_bytes: float = math.inf) -> str | None:
    """Return a digest of regular files, or None. A pipe can be read only once, and the reader explains any error."""
    with suppress(OSError, ValueError):
        if all(file.is_file() and file.stat().st_size < most_bytes for file in files):
            digests = map_in_parallel(partial(digest_file, algorithm=blake3), files, usable_cpus())
            return blake3(b"".join(each.digest() for each in digests)).hexdigest()
    return None


def _store(name: str, model: object) -> None:
    """Large weights are entries of their own, which spares copying them."""
    checksums: list[str | None] = []

    def keep_inside(buffer: pickle.PickleBuffer) -> bool:
        if len(buffer.raw()) < LEAST_SEPARATE_BYTES:
            return True
        checksums.append(CONSTANTS.store(buffer.raw()))
        return False

    pickled = pickle.dumps(model, protocol=5, buffer_callback=keep_inside)
    if all(checksums):
        PLANS.write(f"graph of {name}", json.dumps(checksums).encode() + b"\n" + pickled)


def _restore(name: str) -> Any:
    if (entry := PLANS.read(f"graph of {name}")) is None:
        return None
    checksums, pickled = entry.split(b"\n", 1)
    buffers = map_in_parallel(partial(CONSTANTS.load, may_map=False), json.loads(checksums), usable_cpus())
    return None if any(buffer is None for buffer in buffers) else pickle.loads(pickled, buffers=buffers)
