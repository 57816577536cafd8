"""NIfTI-1 and -2 files, through nibabel. Voxels are indexed (i, j, k), as nibabel indexes them."""

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel.openers import ImageOpener
from nibabel.spatialimages import HeaderDataError

from voxelith.errors import VolumeError
from voxelith.ir import Array
from voxelith.storage.boxes import Box
from voxelith.storage.pieces import Mapped, Sliceable, in_order
from voxelith.storage.scratch import Room
from voxelith.volumes.formats import file_order, payload, widened
from voxelith.volumes.geometry import Geometry
from voxelith.volumes.stored import Reading, Stored
from voxelith.volumes.volume import Volume

_LONGEST_NIFTI1_AXIS = 32767
_MILLIMETRES = {1: 1e3, 3: 1e-3}  # by the code of a unit. Files that name none are in millimetres.
_SPACE_BITS = 0b111

# nibabel mends small faults in a header, and would print each one.
_SILENT = logging.Logger(__name__, level=logging.CRITICAL + 1)

# What places a grid in the world. The rest of a header describes the input's values, and would be wrong for a result.
_GEOMETRY = (
    *("dim_info", "qform_code", "sform_code", "srow_x", "srow_y", "srow_z"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def read(path: Path, _: Reading, room: Room) -> Stored:
    with path.open("rb") as file, ImageOpener(str(path)) as stream:
        if (is_packed := path.suffix.lower() == ".gz") and file.read(2) != b"\x1f\x8b":
            raise VolumeError("is not a NIfTI file that gzip has compressed")
        header = _read_header(stream)
        voxels: Sliceable = read_voxels(path, stream if is_packed else None, header, room)
    slope, intercept = header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0) and voxels.dtype.kind in "uif":
        voxels = Mapped(voxels, partial(_rescaled, slope, intercept), float)
    # The standard has time fourth and channels fifth, but channels are often fourth.
    return Stored(voxels, "ijk?c??"[: len(voxels.shape)], replace(_geometry(header), header=header))


def read_voxels(path: Path, unpacked: ImageOpener | None, header: Any, room: Room) -> Array:
    dtype, offset, shape = header.get_data_dtype(), header.get_data_offset(), list(map(int, header.get_data_shape()))
    if min(shape, default=0) < 1:
        raise VolumeError(f"is not a grid of real numbers: it has the shape {tuple(shape)}")
    shape = (shape + [1] * (3 - len(shape)))[::-1]
    if unpacked is None:
        return payload.plain_voxels(path, offset, shape, dtype, room).T
    unpacked.seek(offset)
    return payload.streamed_voxels(payload.rest_of(unpacked), shape, dtype, room).T


def _rescaled(slope: float, intercept: float, piece: Array, _: Box) -> Array:
    return piece.astype(float) * slope + intercept


def _geometry(header: Any) -> Geometry:
    unit = _MILLIMETRES.get(int(header["xyzt_units"]) & _SPACE_BITS, 1)
    world = Geometry.of_world(header.get_best_affine(), unit)
    if world.is_anatomical and (header["sform_code"] or header["qform_code"]):
        return world
    return Geometry.of_spacing(header["pixdim"][1:4].astype(float) * unit)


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
    raise VolumeError("is not a NIfTI file")


def write(path: Path, volume: Volume) -> None:
    data, source = volume.data, volume.geometry.header
    shape = (*volume.grid, *(channels for channels in data.shape[:-3] if channels > 1))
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
        header["xyzt_units"] = source["xyzt_units"] & _SPACE_BITS  # The fourth axis is not time.
    if volume.label_names is not None:
        header.set_intent("label")
    with ImageOpener(str(path), "wb") as stream:
        header.write_to(stream.fobj)
        write_voxels(stream, header, data)


def write_voxels(stream: ImageOpener, header: Any, data: Sliceable) -> None:
    for piece in in_order(data, file_order(len(data.shape))):
        stream.write(piece.astype(header.get_data_dtype(), copy=False).tobytes())


def _place(header: Any, geometry: Geometry) -> None:
    """In millimetres always, since most programs pay no heed to the unit."""
    header["pixdim"][1:4] = geometry.spacing
    header.set_xyzt_units("mm" if geometry.has_spacing else None)
    if geometry.is_anatomical:
        header.set_sform(geometry.affine, "scanner")
        directions = geometry.affine[:3, :3] / geometry.spacing
        if np.allclose(directions.T @ directions, np.eye(3), atol=1e-4):  # A qform cannot shear.
            header.set_qform(geometry.affine, "scanner")
