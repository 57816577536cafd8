"""NIfTI-1, NIfTI-2 and Analyze files, through nibabel. Voxels are indexed (i, j, k), as nibabel indexes them."""

import gzip
import logging
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from io import BufferedIOBase
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.nifti1 import unit_codes
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from voxelith.errors import VolumeError, VolumeWarning
from voxelith.shapes.dtypes import Array, DType
from voxelith.volumes.arrays.boxes import Box
from voxelith.volumes.arrays.pieces import Mapped, Sliceable, in_order
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.formats import file_order, pairs, payload, widened
from voxelith.volumes.geometry import Geometry, millimetres, nifti_unit
from voxelith.volumes.stored import Reading, Stored
from voxelith.volumes.time_steps import in_seconds
from voxelith.volumes.volume import Volume, frames_and_channels

_LONGEST_NIFTI1_AXIS = 32767
_TIME_UNITS = {0: None, 8: "s", 16: "ms", 24: "us"}  # The other codes are for spectra.
_SPACE_BITS, _TIME_BITS = 0b111, 0b111000
# Only a matrix can state an origin, and it implies an orientation. This description says that the file has none.
_UNORIENTED = b"Voxelith: the orientation is not known"
_QUATERNION = ("quatern_b", "quatern_c", "quatern_d")
_LONGEST_QUATERNION = 1.01  # Rounding a unit quaternion to two digits makes it no longer than this.

# nibabel mends small faults in a header, and would print each one.
_SILENT = logging.Logger(__name__, level=logging.CRITICAL + 1)

# What places a grid in the world. The rest of a header describes the input's values, and would be wrong for a result.
_GEOMETRY = (
    *("dim_info", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *(*_QUATERNION, "qoffset_x", "qoffset_y", "qoffset_z"),
)


def read(path: Path, _: Reading, room: MemoryOrScratch) -> Stored:
    header_file, voxel_file = pairs.files_of(path)
    is_pair = header_file != voxel_file
    with open_unpacked(header_file) as stream:
        header = _read_header(stream, is_pair)
    # The first voxels of an .img file may happen to be gzip's magic number.
    with voxel_file.open("rb") if voxel_file.suffix.lower() == ".img" else open_unpacked(voxel_file) as stream:
        array = read_voxels(voxel_file, stream, header, room)
    if isinstance(header, nibabel.Nifti1Header):
        geometry, time_step = replace(_geometry(header), header=header), _time_step(header)
    else:
        geometry, time_step = _analyze_geometry(header, header_file), None
    # The standard has time fourth and channels fifth, but channels are often fourth.
    axes, files = "ijk?c??"[: array.ndim], list(dict.fromkeys([header_file, voxel_file]))
    if colours := array.dtype.names:  # RGB or RGBA, to which no slope applies
        return Stored(array.view((np.uint8, len(colours))), axes + "c", geometry, files=files, time_step=time_step)
    voxels: Sliceable = array
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0) and array.dtype.kind in "uif":
        voxels = Mapped(array, partial(_rescaled, slope, intercept), float)
    return Stored(voxels, axes, geometry, files=files, time_step=time_step)


def open_unpacked(path: Path) -> BufferedIOBase:
    """Open a file that starts with a header, through gzip if it is compressed, whatever its name says."""
    with path.open("rb") as file:
        is_packed = file.read(len(payload.GZIP_MAGIC)) == payload.GZIP_MAGIC
    return gzip.open(path) if is_packed else path.open("rb")


def read_voxels(path: Path, stream: BufferedIOBase, header: Any, room: MemoryOrScratch) -> Array:
    dtype, offset, shape = header.get_data_dtype(), header.get_data_offset(), list(map(int, header.get_data_shape()))
    if min(shape, default=0) < 1:
        raise VolumeError(f"is not a grid of real numbers: it has the shape {tuple(shape)}")
    shape = (shape + [1] * (3 - len(shape)))[::-1]
    if not isinstance(stream, gzip.GzipFile):
        return payload.plain_voxels(path, offset, shape, dtype, room).T
    stream.seek(offset)
    return payload.streamed_voxels(payload.rest_of(stream), shape, dtype, room).T


def _rescaled(slope: float, intercept: float, piece: Array, _: Box) -> Array:
    return piece.astype(float) * slope + intercept


def _geometry(header: Any) -> Geometry:
    """Take the sform, or else the qform, or else only the spacing."""
    unit = nifti_unit(header)
    if header["sform_code"] and (world := Geometry.of_world(header.get_sform(), unit)).is_anatomical:
        if header["descrip"] == _UNORIENTED:
            return replace(world, is_anatomical=False).with_origin(world.affine[:3, 3].tolist())
        return world
    if header["qform_code"]:
        if (length := _quaternion_length(header)) > _LONGEST_QUATERNION:
            raise VolumeError(f"has a qform that is not a rotation: its quaternion has length {length:.4g}, not 1")
        if (world := Geometry.of_world(header.get_qform(), unit)).is_anatomical:
            return world
    return Geometry.of_spacing(header["pixdim"][1:4].astype(float) * unit)


def _time_step(header: Any) -> float | None:
    code = int(header["xyzt_units"]) & _TIME_BITS
    # The field's shortest text gives 0.8, and not the nearest float32.
    return in_seconds(str(header["pixdim"][4]), _TIME_UNITS[code]) if code in _TIME_UNITS else None


def _analyze_geometry(header: Any, path: Path) -> Geometry:
    """Take only the spacing, since programs disagree on which side of an Analyze image is left."""
    if (matrix_file := path.with_name(path.name.removesuffix(".gz")).with_suffix(".mat")).is_file():
        message = f"SPM's orientation in {str(matrix_file)!r} is not read. --input-orient gives the volume one."
        warnings.warn(message, VolumeWarning, stacklevel=2)
    unit = millimetres(header["vox_units"].item().decode("latin-1").rstrip(". ")) or 1
    return Geometry.of_spacing(header["pixdim"][1:4].astype(float) * unit)


def _read_header(stream: BufferedIOBase, is_pair: bool) -> Any:
    start = stream.read(nibabel.Nifti2Header.sizeof_hdr + 4)
    kinds: list[Any] = [nibabel.Nifti1Header, nibabel.Nifti2Header, *[nibabel.Spm2AnalyzeHeader] * is_pair]
    if (kind := next((kind for kind in kinds if kind.may_contain_header(start)), None)) is None:
        raise VolumeError("is not a NIfTI or Analyze file" if is_pair else "is not a NIfTI file")
    header = kind(start[: kind.sizeof_hdr], check=False)
    # The standard reads an offset that points into the header as its end. nibabel would read 0 as it is.
    if not is_pair and header["vox_offset"] < kind.single_vox_offset:
        if any(start[kind.sizeof_hdr :][:1]):
            raise payload.damaged("extensions follow its header, which does not say where the voxels start")
        header["vox_offset"] = kind.single_vox_offset
    try:
        header.check_fix(logger=_SILENT)
    except HeaderDataError as error:
        raise VolumeError(f"has a header that nibabel refuses: {error}") from error
    if isinstance(header, nibabel.Nifti1Header):
        _mend(header)
    return header


def _mend(header: Any) -> None:
    """Read two fields as the standard's own library does, where nibabel would raise."""
    if not np.isfinite(header["scl_inter"]):
        header["scl_inter"] = 0
    if 1 < (length := _quaternion_length(header)) <= _LONGEST_QUATERNION:
        for field in _QUATERNION:
            header[field] = float(header[field]) / length


def _quaternion_length(header: Any) -> float:
    return float(np.linalg.norm([float(header[field]) for field in _QUATERNION]))


def writing_bytes(shape: Sequence[int], dtype: DType) -> int:
    return payload.streaming_bytes(shape, dtype)


def write(path: Path, volume: Volume) -> None:
    data, source = volume.data, volume.geometry.header
    shape = _file_shape(volume)
    is_nifti2 = isinstance(source, nibabel.Nifti2Header) or max(shape) > _LONGEST_NIFTI1_AXIS
    header: Any = nibabel.Nifti2Header() if is_nifti2 else nibabel.Nifti1Header()
    header.set_data_shape(shape)
    header.set_data_dtype(widened(data.dtype))
    header.set_slope_inter(1, 0)
    if source is None:
        _place(header, volume.geometry)
    else:
        for field in _GEOMETRY:
            header[field] = source[field]
        header["pixdim"][:4] = source["pixdim"][:4]
        header["xyzt_units"] = source["xyzt_units"] & _SPACE_BITS
        header["descrip"] = _UNORIENTED if source["descrip"] == _UNORIENTED else b""
    if volume.time_step:
        _set_time_step(header, volume.time_step, source)
    if volume.label_names is not None:
        header.set_intent("label")
    with ImageOpener(str(path), "wb") as stream:
        header.write_to(stream.fobj)
        write_voxels(stream, header, data)


def _file_shape(volume: Volume) -> tuple[int, ...]:
    """Return the shape to write. Any channels come fourth, but fifth in a series, which has time fourth."""
    frames, channels = frames_and_channels(volume.data.shape)
    return (*volume.grid, *[frames] * volume.is_series, *[channels] * (channels > 1))


def _set_time_step(header: Any, seconds: float, source: Any) -> None:
    """Write the time step. One that the input's header has stays in that header's unit, with its offset."""
    if source is not None and _time_step(source) == seconds:
        header["pixdim"][4], header["toffset"] = source["pixdim"][4], source["toffset"]
        header["xyzt_units"] |= source["xyzt_units"] & _TIME_BITS
    else:
        header["pixdim"][4] = seconds
        header["xyzt_units"] |= unit_codes["sec"]


def write_voxels(stream: ImageOpener, header: Any, data: Sliceable) -> None:
    for piece in in_order(data, file_order(len(data.shape))):
        stream.write(piece.astype(header.get_data_dtype(), copy=False).tobytes())


def _place(header: Any, geometry: Geometry) -> None:
    """Write the geometry into a header, always in millimetres, since most programs pay no heed to the unit."""
    header["pixdim"][1:4] = geometry.spacing
    header.set_xyzt_units("mm" if geometry.has_spacing else None)
    if geometry.is_anatomical:
        header.set_sform(geometry.affine, "scanner")
        directions = geometry.affine[:3, :3] / geometry.spacing
        if np.allclose(directions.T @ directions, np.eye(3), atol=1e-4):  # A qform cannot shear.
            header.set_qform(geometry.affine, "scanner")
    elif geometry.is_moved and geometry.origin.any():
        affine = Geometry.of_spacing(geometry.spacing.tolist(), geometry.origin.tolist()).affine
        header.set_sform(affine, "aligned")
        header.set_qform(affine, "aligned")
        header["descrip"] = _UNORIENTED
