"""What tells whether a model or a volume is the one that an earlier run had. Users' records hold these digests."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from voxelith.api.graph import Graph
from voxelith.errors import VolumeError


def digest_model(model: Any, graph: Graph) -> str:
    """Of the file, or else of the listing and the ops; and of the weights, which may lie in other files."""
    if isinstance(model, str | os.PathLike):
        digest = digest_file(Path(model))
    else:
        digest = hashlib.sha256(f"{graph}{[node.op for node in graph._ir.nodes]}".encode())
    for array in (value.data for value in graph._ir.parameters if value.data is not None):
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def digest_volume(path: Path) -> str:
    """Of a file; or of a folder's place and its files' names, sizes and times. Reading a teravoxel would take hours."""
    try:
        if not path.is_dir():
            return digest_file(path).hexdigest()
        digest = hashlib.sha256(os.fsencode(path.resolve()))
        for file in files_in(path):
            status = file.stat()
            digest.update(os.fsencode(f"{file.relative_to(path)} {status.st_size} {status.st_mtime_ns}\n"))
    except OSError as error:
        raise VolumeError(f"Cannot read {error.filename!r} of the volume: {error.strerror}.") from error
    return digest.hexdigest()


def digest_file(path: Path) -> Any:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256")


def files_in(path: Path) -> Iterator[Path]:
    if path.is_dir():
        for entry in sorted(path.iterdir()):
            yield from files_in(entry)
    else:
        yield path
