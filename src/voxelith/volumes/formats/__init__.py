"""The volume file formats, and the table that finds one by a file's extension.

Each format's module has `read(path, reading, room)`, where `room` decides whether an array goes into memory or a
scratch file. If the format is written, it also has `write(path, volume)`, and `writing_bytes(shape, dtype)` for the
memory that this takes beside reading the volume.

The modules import their libraries, so each is imported only when a file needs it.
"""

from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voxelith.errors import extra
from voxelith.shapes.dtypes import DType
from voxelith.volumes.formats.pairs import header_of


class Format(NamedTuple):
    """A format's module in this package, and the extra that installs its library."""

    module: str
    extra: str | None = None
    is_written: bool = True

    def load(self) -> Any:
        with extra(self.extra or "formats"):
            return import_module(f"{__name__}.{self.module}")


_NIFTI, MGH, _TIFF = Format("nifti"), Format("mgh"), Format("tiff", "tiff")
DICOM, ITK, ZARR = Format("dicom", "itk", False), Format("itk", "itk"), Format("zarr_arrays", "zarr")
FORMATS = {
    extension: format_
    for extensions, format_ in {
        ".nii .nii.gz": _NIFTI,
        ".hdr .hdr.gz": _NIFTI._replace(is_written=False),
        ".mgz .mgh": MGH,
        ".mgh.gz": MGH._replace(is_written=False),
        ".nrrd .seg.nrrd .mha": ITK,
        ".nhdr .mhd": ITK._replace(is_written=False),
        ".tif .tiff .ome.tif .ome.tiff .btf .ome.btf": _TIFF,
        ".zarr .ome.zarr": ZARR,
        ".npy": Format("npy"),
        ".h5 .hdf5 .hdf": Format("hdf5", "hdf5", False),
    }.items()
    for extension in extensions.split()
}
# A user may name a volume by one of these parts of it, but they are no cases of a batch. DICOM slices end in .img too.
COMPANIONS = {".img": _NIFTI, ".img.gz": _NIFTI, ".companion.ome": _TIFF}
WRITTEN = ".nii, .nii.gz, .mgz, .nrrd, .seg.nrrd, .mha, .tif, .ome.tif, .zarr, .ome.zarr or .npy"
_WIDENED = {"bool": "uint8", "float16": "float32", "bfloat16": "float32"}


def extension_of(path: Path) -> str | None:
    return max((known for known in FORMATS if path.name.lower().endswith(known)), key=len, default=None)


def is_companion(path: Path) -> bool:
    """Tell whether a file only holds data of a volume that another file stands for, as an .img does for its .hdr.

    A batch passes over such a file. This never raises: a file that cannot be read is a case, and fails as one.
    """
    if FORMATS.get(extension_of(path) or "") == _TIFF:
        with suppress(Exception):
            return path.is_file() and _TIFF.load().is_companion(path)
    return header_of(path) is not None


def is_zarr_name(path: Path) -> bool:
    return path.suffix.lower() == ".zarr"


def file_order(rank: int) -> tuple[int, ...]:
    """Return a volume's axes from the slowest in a NIfTI file to the fastest: channels, time, k, j and i."""
    return (*reversed(range(rank - 3)), *reversed(range(rank - 3, rank)))


def widened(dtype: DType) -> DType:
    """Return the dtype to write. Most formats lack bool and the 16-bit floats, so those become uint8 and float32."""
    return np.dtype(_WIDENED.get(dtype.name, dtype.name))
