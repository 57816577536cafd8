"""NIfTI-1 and -2 files, through nibabel. Voxels are indexed (i, j, k), as nibabel indexes them."""

import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.filebasedimages import ImageFileError
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from voxelith.errors import OutputError, VolumeError
from voxelith.files import atomic_write, check_writable
from voxelith.ir import Array

_EXTENSIONS = (".nii", ".nii.gz")

# What places a grid in the world. The rest of a header describes the input's values, and would be wrong for a result.
_GEOMETRY = (
    *("dim_info", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


@dataclass(frozen=True)
class Volume:
    data: Array  # (channels, i, j, k), with slope and intercept applied
    image: Any  # nibabel's, for its geometry


def read_nifti(path: Path) -> Volume:
    where = repr(str(path))
    try:
        path.open("rb").close()
    except OSError as error:
        raise VolumeError(f"Cannot read the volume {where}: {error.strerror}.") from error
    if not path.name.lower().endswith(_EXTENSIONS):
        raise VolumeError(f"The volume {where} is not a NIfTI file (.nii or .nii.gz).")
    try:
        image: Any = nibabel.load(path)
        with ImageOpener(str(path)) as stream:
            data = np.asarray(type(image).from_stream(stream.fobj).dataobj)
            if path.suffix.lower() == ".gz":
                stream.read()  # Only reaching the end verifies the checksum.
    except (ImageFileError, HeaderDataError) as error:
        raise VolumeError(f"The volume {where} is not a NIfTI file, or its header is damaged.") from error
    except MemoryError as error:
        raise VolumeError(f"The volume {where} declares more voxels than memory can hold.") from error
    except (OSError, EOFError, ValueError, OverflowError, zlib.error) as error:
        raise VolumeError(f"The volume {where} is truncated or damaged.") from error

    if not isinstance(image, nibabel.Nifti1Image) or data.dtype.kind not in "uif" or data.size == 0:
        raise VolumeError(f"The volume {where} is not a grid of real numbers: it holds {data.dtype} {data.shape}.")
    if sum(size > 1 for size in data.shape[3:]) > 1:
        raise VolumeError(f"The volume {where} has shape {data.shape}: only one axis after the third can be channels.")
    grid = (*data.shape, 1, 1)[:3]
    return Volume(np.moveaxis(data.reshape(*grid, -1, order="F"), -1, 0), image)


def check_nifti_writable(path: Path) -> None:
    if not path.name.lower().endswith(_EXTENSIONS):
        raise OutputError(f"Cannot write {str(path)!r}: the name must end in .nii or .nii.gz.")
    check_writable(path)


def write_nifti(path: Path, data: Array, like: Volume) -> None:
    """Labels (i, j, k) or values (channels, i, j, k), on the grid of `like`. The sizes must be those of that grid."""
    source = like.image.header
    if data.ndim == 4:
        data = data[0] if len(data) == 1 else np.moveaxis(data, 0, -1)
    image = type(like.image)(data, affine=None, dtype=data.dtype)
    for field in _GEOMETRY:
        image.header[field] = source[field]
    image.header["pixdim"][:4] = source["pixdim"][:4]
    image.header["xyzt_units"] = source["xyzt_units"] & 0b111  # The fourth axis is not time.
    if data.dtype.kind == "u":
        image.header.set_intent("label")
    with atomic_write(path) as temporary, ImageOpener(str(temporary), "wb") as stream:
        image.to_stream(stream.fobj)
