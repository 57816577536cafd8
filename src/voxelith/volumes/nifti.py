"""NIfTI-1 and -2 files, through nibabel. Voxels are indexed (i, j, k), as nibabel indexes them."""

import logging
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from voxelith.errors import OutputError, VolumeError
from voxelith.files import atomic_write, check_writable
from voxelith.ir import Array
from voxelith.storage.boxes import cut, whole
from voxelith.storage.pieces import Mapped, Sliceable, fill_block, read_piece
from voxelith.storage.scratch import Scratch

_EXTENSIONS = (".nii", ".nii.gz")
_LONGEST_NIFTI1_AXIS = 32767
_PIECE_BYTES = 4 << 20
_STORED_AS = {"bool": "uint8", "float16": "float32", "bfloat16": "float32"}  # NIfTI lacks these.

# nibabel mends small faults in a header, and would print each one.
_SILENT = logging.Logger(__name__, level=logging.CRITICAL + 1)

# What places a grid in the world. The rest of a header describes the input's values, and would be wrong for a result.
_GEOMETRY = (
    *("dim_info", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


@dataclass(frozen=True)
class Volume:
    data: Sliceable  # (channels, i, j, k) or (i, j, k), with slope and intercept applied
    header: Any  # nibabel's, for the geometry; or None

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(self.data.shape[-3:])


def file_order(rank: int) -> tuple[int, ...]:
    """Of the axes of (channels, i, j, k) or (i, j, k), from the slowest in a file to the fastest."""
    return (0, 3, 2, 1) if rank == 4 else (2, 1, 0)


def read_nifti(path: Path, scratch: Scratch, holds: Callable[[int], bool]) -> Volume:
    """Voxels whose bytes memory does not hold are mapped: from the file, or from an unpacked copy in `scratch`."""
    where, is_packed = repr(str(path)), path.suffix.lower() == ".gz"
    try:
        path.open("rb").close()
    except OSError as error:
        raise VolumeError(f"Cannot read the volume {where}: {error.strerror}.") from error
    if not path.name.lower().endswith(_EXTENSIONS):
        raise VolumeError(f"The volume {where} is not a NIfTI file (.nii or .nii.gz) or a Zarr array.")
    try:
        with ImageOpener(str(path)) as stream:
            header = _read_header(stream)
            dtype, shape = header.get_data_dtype(), header.get_data_shape()
            if dtype.kind not in "uif" or min(shape) < 1:
                raise VolumeError(f"The volume {where} is not a grid of real numbers: it holds {dtype} {shape}.")
            size, offset = math.prod(shape) * dtype.itemsize, header.get_data_offset()
            data: Array
            if holds(size):
                stream.seek(offset)
                data = np.empty(math.prod(shape), dtype)
                for start, piece in _stream(stream, size):
                    data.view(np.uint8)[start : start + len(piece)] = np.frombuffer(piece, np.uint8)
            elif is_packed:
                stream.seek(offset)
                data = np.memmap(scratch.write(piece for _, piece in _stream(stream, size)), dtype, "r")
            else:
                data = np.memmap(path, dtype, "r", offset, math.prod(shape))
            slope, intercept = header.get_slope_inter()
            if is_packed:
                stream.read()  # Only reaching the end verifies the checksum.
    except (HeaderDataError, BadGzipFile) as error:
        raise VolumeError(f"The volume {where} is not a NIfTI file, or is damaged.") from error
    except MemoryError as error:
        raise VolumeError(f"The volume {where} declares more voxels than memory can hold.") from error
    except (OSError, EOFError, ValueError, OverflowError, zlib.error) as error:
        raise VolumeError(f"The volume {where} is truncated or damaged.") from error

    if sum(size > 1 for size in shape[3:]) > 1:
        raise VolumeError(f"The volume {where} has shape {shape}: only one axis after the third can be channels.")
    data = np.moveaxis(data.reshape(*(*shape, 1, 1)[:3], -1, order="F"), -1, 0)
    if slope is None or (slope, intercept) == (1, 0):
        return Volume(data, header)
    return Volume(Mapped(data, lambda piece, _: piece.astype(float) * slope + intercept, float), header)


def _stream(stream: ImageOpener, size: int) -> Iterator[tuple[int, bytes]]:
    for start in range(0, size, _PIECE_BYTES):
        if len(piece := stream.read(wanted := min(_PIECE_BYTES, size - start))) < wanted:
            raise EOFError
        yield start, piece


def _read_header(stream: ImageOpener) -> Any:
    start = stream.read(nibabel.Nifti2Header.sizeof_hdr + 4)
    kind: Any
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        header = kind(start[: kind.sizeof_hdr], check=False) if kind.may_contain_header(start) else None
        if header is not None and header["magic"] == kind.single_magic:
            # The standard reads an offset that points into the header as its end. nibabel would read 0 as it is.
            if header["vox_offset"] < kind.single_vox_offset:
                if any(start[kind.sizeof_hdr :][:1]):
                    raise HeaderDataError("extensions follow, but not where the voxels start")
                header["vox_offset"] = kind.single_vox_offset
            header.check_fix(logger=_SILENT)
            header.get_best_affine()  # It raises if the quaternion is no rotation.
            return header
    raise HeaderDataError("no NIfTI header")


def check_nifti_writable(path: Path) -> None:
    if not path.name.lower().endswith(_EXTENSIONS):
        raise OutputError(f"Cannot write {str(path)!r}: the name must end in .nii, .nii.gz or .zarr.")
    check_writable(path)


def write_nifti(path: Path, data: Sliceable, like: Volume) -> None:
    """Labels (i, j, k) or values (channels, i, j, k), on the grid of `like`. The sizes must be those of that grid."""
    source, order = like.header, file_order(len(data.shape))
    shape = (*data.shape[-3:], *(channels for channels in data.shape[:-3] if channels > 1))
    is_nifti2 = isinstance(source, nibabel.Nifti2Header) or max(shape) > _LONGEST_NIFTI1_AXIS
    header: Any = nibabel.Nifti2Header() if is_nifti2 else nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(dtype := _STORED_AS.get(data.dtype.name, data.dtype))
    header.set_slope_inter(1, 0)
    if source is not None:
        for field in _GEOMETRY:
            header[field] = source[field]
        header["pixdim"][:4] = source["pixdim"][:4]
        header["xyzt_units"] = source["xyzt_units"] & 0b111  # The fourth axis is not time.
    if data.dtype.kind == "u":
        header.set_intent("label")
    block = fill_block(data.shape, [1] * len(order), order, _PIECE_BYTES // 4)
    with atomic_write(path) as temporary, ImageOpener(str(temporary), "wb") as stream:
        header.write_to(stream.fobj)
        for turned in cut(whole([data.shape[axis] for axis in order]), [block[axis] for axis in order]):
            box = tuple(turned[order.index(axis)] for axis in range(len(order)))
            stream.write(read_piece(data, box).transpose(order).astype(dtype, copy=False).tobytes())
