"""What tells whether a model or a volume is the one that an earlier run had. Users' records hold these digests."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from voxelith.errors import VolumeError
from voxelith.system.files import digest_file
from voxelith.volumes.arrays.pieces import in_order
from voxelith.volumes.litter import is_litter
from voxelith.volumes.volume import Volume

if TYPE_CHECKING:
    from voxelith.api.graph import Graph

_ZARR_METADATA = {".zarray", ".zattrs", ".zgroup", ".zmetadata"}  # Version 2 hides these, but they are no litter.


def digest_model(files: Sequence[Path], graph: Graph) -> str:
    """Digest a model's first file, or else its listing and ops; and then its weights, which may lie in other files."""
    digest = digest_file(files[0]) if files else hashlib.sha256(f"{graph}{[x.op for x in graph._ir.nodes]}".encode())
    for array in (value.data for value in graph._ir.parameters if value.data is not None):
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    if graph._earlier:
        digest.update(f"{graph._earlier.settings}{digest_model((), graph._earlier)}".encode())
    return digest.hexdigest()


def digest_volume(path: Path, with_litter: bool = False) -> str:
    """Digest a file's contents, or a folder's place and its files' names, sizes and times.

    Reading a folder's teravoxel would take hours.
    """
    try:
        if not path.is_dir():
            return digest_file(path).hexdigest()
        digest = hashlib.sha256(os.fsencode(path.resolve()))
        for file in _files_in(path, with_litter):
            status = file.stat()
            digest.update(os.fsencode(f"{file.relative_to(path)} {status.st_size} {status.st_mtime_ns}\n"))
    except OSError as error:
        raise VolumeError(f"Cannot read {error.filename!r} of the volume: {error.strerror}.") from error
    return digest.hexdigest()


def digest_mask(mask: Volume) -> str:
    """Digest a mask that is in no file."""
    digest = hashlib.sha256(repr(mask.data.shape).encode())
    for piece in in_order(mask.data, range(len(mask.data.shape))):
        digest.update(piece.tobytes())
    return digest.hexdigest()


def digest_contents(paths: Sequence[Path]) -> str:
    """Digest one file's contents, or else the digests of several files."""
    try:
        digests = [digest_file(file).hexdigest() for path in paths for file in _files_in(path)]
    except OSError as error:
        raise VolumeError(f"Cannot read {error.filename!r} of the volume: {error.strerror}.") from error
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def _files_in(path: Path, with_litter: bool = False) -> Iterator[Path]:
    if path.is_dir():
        for entry in sorted(path.iterdir()):
            if with_litter or entry.name in _ZARR_METADATA or not is_litter(entry):
                yield from _files_in(entry, with_litter)
    else:
        yield path
