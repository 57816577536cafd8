"""NIfTI-1 and -2 files, through nibabel. Voxels are indexed (i, j, k), as nibabel indexes them."""

import logging
import zlib
from dataclasses import dataclass
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.arrayproxy import ArrayProxy
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from voxelith.errors import OutputError, VolumeError
from voxelith.files import atomic_write, check_writable
from voxelith.ir import Array

_EXTENSIONS = (".nii", ".nii.gz")
_LONGEST_NIFTI1_AXIS = 32767

# nibabel mends small faults in a header, and would print each one.
_SILENT = logging.Logger(__name__, level=logging.CRITICAL + 1)

# What places a grid in the world. The rest of a header describes the input's values, and would be wrong for a result.
_GEOMETRY = (
    *("dim_info", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


@dataclass(frozen=True)
class Volume:
    data: Array  # (channels, i, j, k), with slope and intercept applied
    header: Any  # nibabel's, for the geometry


def read_nifti(path: Path) -> Volume:
    where = repr(str(path))
    try:
        path.open("rb").close()
    except OSError as error:
        raise VolumeError(f"Cannot read the volume {where}: {error.strerror}.") from error
    if not path.name.lower().endswith(_EXTENSIONS):
        raise VolumeError(f"The volume {where} is not a NIfTI file (.nii or .nii.gz).")
    try:
        with ImageOpener(str(path)) as stream:
            header = _read_header(stream)
            dtype, shape = header.get_data_dtype(), header.get_data_shape()
            if dtype.kind not in "uif" or min(shape) < 1:
                raise VolumeError(f"The volume {where} is not a grid of real numbers: it holds {dtype} {shape}.")
            data = np.asarray(ArrayProxy(stream.fobj, header, mmap=False))
            if path.suffix.lower() == ".gz":
                stream.read()  # Only reaching the end verifies the checksum.
    except (HeaderDataError, BadGzipFile) as error:
        raise VolumeError(f"The volume {where} is not a NIfTI file, or is damaged.") from error
    except MemoryError as error:
        raise VolumeError(f"The volume {where} declares more voxels than memory can hold.") from error
    except (OSError, EOFError, ValueError, OverflowError, zlib.error) as error:
        raise VolumeError(f"The volume {where} is truncated or damaged.") from error

    if sum(size > 1 for size in data.shape[3:]) > 1:
        raise VolumeError(f"The volume {where} has shape {data.shape}: only one axis after the third can be channels.")
    grid = (*data.shape, 1, 1)[:3]
    return Volume(np.moveaxis(data.reshape(*grid, -1, order="F"), -1, 0), header)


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
        raise OutputError(f"Cannot write {str(path)!r}: the name must end in .nii or .nii.gz.")
    check_writable(path)


def write_nifti(path: Path, data: Array, like: Volume) -> None:
    """Labels (i, j, k) or values (channels, i, j, k), on the grid of `like`. The sizes must be those of that grid."""
    source = like.header
    if data.ndim == 4:
        data = data[0] if len(data) == 1 else np.moveaxis(data, 0, -1)
    is_nifti2 = isinstance(source, nibabel.Nifti2Header) or max(data.shape) > _LONGEST_NIFTI1_AXIS
    kind: Any = nibabel.Nifti2Image if is_nifti2 else nibabel.Nifti1Image
    image = kind(data, affine=None, dtype=data.dtype)
    for field in _GEOMETRY:
        image.header[field] = source[field]
    image.header["pixdim"][:4] = source["pixdim"][:4]
    image.header["xyzt_units"] = source["xyzt_units"] & 0b111  # The fourth axis is not time.
    if data.dtype.kind == "u":
        image.header.set_intent("label")
    with atomic_write(path) as temporary, ImageOpener(str(temporary), "wb") as stream:
        image.to_stream(stream.fobj)
