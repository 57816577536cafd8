"""NRRD and MetaImage files. SimpleITK writes both, and interprets a MetaImage's header.

It does not read the voxels: it would take the memory that a header asks for before it looks at them, cannot read them
in pieces, and lacks bzip2. `data_files` does that for both formats.
"""

import math
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK

from voxelith.errors import OutputError, VolumeError, VolumeWarning
from voxelith.shapes.dtypes import Array, DType
from voxelith.system.files import paths_in_utf8
from voxelith.volumes.arrays.scratch import MemoryOrScratch
from voxelith.volumes.formats import extension_of, metaimage, nrrd, payload, widened
from voxelith.volumes.geometry import Geometry, millimetres
from voxelith.volumes.labels import colour
from voxelith.volumes.stored import Reading, Stored
from voxelith.volumes.time_steps import in_seconds
from voxelith.volumes.volume import Volume, frames_and_channels

itk: Any = SimpleITK


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence ITK's warnings. Raise its errors as OSError, without the source location that it puts before them."""
    shown = itk.ProcessObject.GetGlobalWarningDisplay()
    itk.ProcessObject.SetGlobalWarningDisplay(False)
    try:
        yield
    except RuntimeError as error:
        raise OSError(re.sub(r"^.*ERROR: (\w+\(0x\w+\): )?", "", str(error).strip().splitlines()[-1])) from error
    finally:
        itk.ProcessObject.SetGlobalWarningDisplay(shown)


def _utf8_path(path: Path) -> str:
    if any("\ud800" <= character <= "\udfff" for character in str(path)):
        raise OSError("ITK needs a path in UTF-8")
    return str(path)


def open_header(path: Path, io: str) -> Any:
    reader = itk.ImageFileReader()
    reader.SetImageIO(io)
    reader.SetFileName(_utf8_path(path))
    with _quietly(), paths_in_utf8():
        reader.ReadImageInformation()
    return reader


def lps_affine(reader: Any) -> Array:
    rank, affine = min(reader.GetDimension(), 3), np.eye(4)
    steps = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1)) * reader.GetSpacing()
    affine[:rank, :rank], affine[:rank, 3] = steps[:rank, :rank], reader.GetOrigin()[:rank]
    return affine


def read(path: Path, _: Reading, room: MemoryOrScratch) -> Stored:
    return nrrd.read(path, room) if path.suffix.lower() in (".nrrd", ".nhdr") else _read_metaimage(path, room)


def _read_metaimage(path: Path, room: MemoryOrScratch) -> Stored:
    header, reader = metaimage.read_header(path), open_header(path, "MetaImageIO")
    rank, components = reader.GetDimension(), reader.GetNumberOfComponents()
    dtype = itk.GetArrayViewFromImage(itk.Image([1, 1], reader.GetPixelID())).dtype.newbyteorder(header.byte_order)
    data = header.data_files(reader.GetSize())
    array = data.read([*reader.GetSize()[::-1], *[components] * (components > 1)], dtype, room)
    array = np.expand_dims(array.transpose(*reversed(range(rank)), *range(rank, array.ndim)), list(range(rank, 3)))
    if header.has_intensity_function:
        message = f"{str(path)!r} has an ElementToIntensityFunction. As in ITK, it is not applied to the values."
        warnings.warn(message, VolumeWarning, stacklevel=2)
    geometry = Geometry.of_lps(lps_affine(reader), millimetres(header.fields.get("DistanceUnits")) or 1)
    axes = "ijk".ljust(rank, "?") + "c" * (components > 1)
    time_step = in_seconds(reader.GetSpacing()[3], header.fields.get(nrrd.TIME_UNIT_KEY)) if rank > 3 else None
    return Stored(array, axes, geometry, files=list(dict.fromkeys([path, *data.paths])), time_step=time_step)


def writing_bytes(shape: Sequence[int], dtype: DType) -> int:
    """Return the memory that writing takes: the whole volume is gathered, transposed and copied into an image.

    The file is then read back in pieces, to check it.
    """
    return 3 * math.prod(shape) * widened(dtype).itemsize + payload.READING_BYTES


def write(path: Path, volume: Volume) -> None:
    if extension_of(path) == ".seg.nrrd":  # It has three axes, even for a series of one frame.
        (volume,) = volume.frames
    voxels = np.asarray(volume, widened(volume.data.dtype))
    voxels = voxels.reshape(*frames_and_channels(voxels.shape), *volume.grid).transpose(0, 4, 3, 2, 1)
    # ITK would transpose the voxels while it holds the GIL, which keeps a signal waiting.
    voxels = np.ascontiguousarray(voxels if volume.is_series else voxels[0])
    is_vector = voxels.shape[-1] > 1
    image = itk.GetImageFromArray(voxels if is_vector else voxels[..., 0], isVector=is_vector)
    _place(image, volume)
    for key, value in _metadata(volume, extension_of(path)).items():
        image.SetMetaData(key, value)
    with _quietly(), paths_in_utf8():
        itk.WriteImage(image, _utf8_path(path), volume.label_names is not None)
    try:  # MetaIO says nothing of a full disk.
        _check_whole(path, voxels)
    except (VolumeError, EOFError) as error:
        raise OutputError("ITK wrote only a part of it. The disk may be full.") from error


def _place(image: Any, volume: Volume) -> None:
    """Give an image the volume's geometry. Time is the fourth axis of a series, with a step of 1 if that is unknown."""
    geometry, rank, directions = volume.geometry, image.GetDimension(), np.eye(image.GetDimension())
    directions[:3, :3] = geometry.lps[:3, :3] / geometry.spacing
    image.SetSpacing([*geometry.spacing.tolist(), volume.time_step or 1][:rank])
    image.SetOrigin([*geometry.lps[:3, 3].tolist(), 0][:rank])
    image.SetDirection(directions.ravel().tolist())


def _metadata(volume: Volume, extension: str | None) -> dict[str, str]:
    keys = _segments(volume) if extension == ".seg.nrrd" else {}
    if volume.time_step:
        keys[nrrd.TIME_UNIT_KEY] = "s"
    if volume.is_series and extension == ".nrrd":  # ITK would call four axes spatial, and drop the orientation.
        keys |= {"NRRD_space": "left-posterior-superior-time", "NRRD_kinds[3]": "time"}
    return keys


def _check_whole(path: Path, voxels: Array) -> None:
    header = nrrd.read_header(path) if path.suffix == ".nrrd" else metaimage.read_header(path)
    data = header.data_files(voxels.shape[::-1])
    payload.check_streamed(voxels.nbytes, data.pieces(voxels.nbytes, voxels.dtype))


def _segments(volume: Volume) -> dict[str, str]:
    """Return the metadata with which 3D Slicer describes a segmentation of one layer."""
    keys = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    named = ((value, name) for value, name in (volume.label_names or {}).items() if value)
    for index, (value, name) in enumerate(named):
        segment = {
            "ID": f"Segment_{value}",
            "Name": name or f"Label {value}",
            "NameAutoGenerated": "0",
            "LabelValue": str(value),
            "Layer": "0",
            "Color": " ".join(f"{part / 255:.4f}" for part in colour(value)),
            "Extent": " ".join(f"0 {size - 1}" for size in volume.grid),
        }
        keys |= {f"Segment{index}_{key}": text for key, text in segment.items()}
    return keys
