"""NRRD and MetaImage files, through SimpleITK.

ITK takes the memory that a header asks for before it looks at the voxels, and reads a file whole. So the voxels are
found and counted here first, and mapped if memory does not hold them.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK

from voxelith.errors import OutputError, VolumeError
from voxelith.ir import Array
from voxelith.storage.scratch import Room
from voxelith.volumes.formats import extension_of, payload, widened
from voxelith.volumes.formats.itk_headers import meta_header, nrrd_header
from voxelith.volumes.geometry import Geometry, millimetres
from voxelith.volumes.labels import colour
from voxelith.volumes.stored import Reading, Stored
from voxelith.volumes.volume import Volume

itk: Any = SimpleITK
COPIES = 2  # of the voxels in memory, as they pass to or from ITK
_NRRD, _META = "NrrdImageIO", "MetaImageIO"


@contextmanager
def _quietly() -> Iterator[None]:
    """ITK prints its warnings, and puts its own source's line before an error."""
    shown = itk.ProcessObject.GetGlobalWarningDisplay()
    itk.ProcessObject.SetGlobalWarningDisplay(False)
    try:
        yield
    except RuntimeError as error:
        raise OSError(re.sub(r"^.*ERROR: (\w+\(0x\w+\): )?", "", str(error).strip().splitlines()[-1])) from error
    finally:
        itk.ProcessObject.SetGlobalWarningDisplay(shown)


def _name(path: Path) -> str:
    if any("\ud800" <= character <= "\udfff" for character in str(path)):
        raise OSError("ITK needs a path in UTF-8")
    return str(path)


def open_header(path: Path, io: str) -> Any:
    reader = itk.ImageFileReader()
    reader.SetImageIO(io)
    reader.SetFileName(_name(path))
    with _quietly():
        reader.ReadImageInformation()
    return reader


def read_voxels(reader: Any) -> Array:
    """Indexed (i, j, k), with any further axis and then the components after them."""
    with _quietly():
        voxels = itk.GetArrayFromImage(reader.Execute())
    return voxels.transpose(*reversed(range(rank := reader.GetDimension())), *range(rank, voxels.ndim))


def lps_affine(reader: Any) -> Array:
    rank, affine = min(reader.GetDimension(), 3), np.eye(4)
    steps = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1)) * reader.GetSpacing()
    affine[:rank, :rank], affine[:rank, 3] = steps[:rank, :rank], reader.GetOrigin()[:rank]
    return affine


def read(path: Path, _: Reading, room: Room) -> Stored:
    is_nrrd = path.suffix.lower() in (".nrrd", ".nhdr")
    fields, voxels = nrrd_header(path) if is_nrrd else meta_header(path)
    if not voxels.file.is_file():
        raise VolumeError(f"keeps its voxels in {str(voxels.file)!r}, which must be one file that exists")
    reader = open_header(path, _NRRD if is_nrrd else _META)
    rank, components = reader.GetDimension(), reader.GetNumberOfComponents()
    dtype = itk.GetArrayViewFromImage(itk.Image([1, 1], reader.GetPixelID())).dtype.newbyteorder(voxels.byte_order)
    shape = [*reader.GetSize()[::-1], *[components] * (components > 1)]
    size = math.prod(shape) * dtype.itemsize
    offset = voxels.offset if voxels.offset >= 0 else max(voxels.file.stat().st_size - size, 0)

    # Components come first in a MetaImage, and in an NRRD file if its sizes say so.
    is_in_order = fields.get("sizes", "").split() in ([], list(map(str, shape[::-1])))
    is_in_order &= components == 1 or fields.get("kinds", "").split()[:1] not in (["domain"], ["space"])
    is_mapped = is_in_order and voxels.encoding != "text" and not room.holds(COPIES * size)
    with voxels.file.open("rb") as file:
        file.seek(offset)
        if voxels.encoding == "text":
            payload.check_held(math.prod(shape), voxels.file.stat().st_size - offset)
        elif voxels.encoding == "plain":
            payload.check_held(size, voxels.file.stat().st_size - offset)
            array = payload.plain_voxels(voxels.file, offset, shape, dtype, room) if is_mapped else None
        elif is_mapped:
            array = payload.streamed_voxels(payload.inflated(file), shape, dtype, room)
        else:
            payload.check_streamed(size, payload.inflated(file))
    if is_mapped:
        assert array is not None
        array = array.transpose(*reversed(range(rank)), *range(rank, len(shape)))
    else:
        array = read_voxels(reader)

    kinds = [kind for kind in fields.get("kinds", "").split() if kind not in ("domain", "space")]
    axes = "ijk??"[:rank] + ("?" if kinds[:1] in (["list"], ["time"]) else "c") * (components > 1)
    geometry = _nrrd_geometry(reader, fields) if is_nrrd else Geometry.of_lps(lps_affine(reader))
    if rank < 3:
        array, axes = np.expand_dims(array, list(range(rank, 3))), "ijk" + axes[rank:]
    return Stored(array, axes, geometry, files=list(dict.fromkeys([path, voxels.file])))


def _nrrd_geometry(reader: Any, fields: dict[str, str]) -> Geometry:
    """ITK makes up whatever the file leaves out, and knows no units."""
    units = re.findall('"([^"]+)"', fields.get("spaceunits", fields.get("units", "")))
    unit = next(filter(None, map(millimetres, units)), 1)
    space, affine = fields.get("space", "").lower(), lps_affine(reader)
    if re.match("left|right|[lr][ap]s", space):
        if space.endswith(("time", "st")):  # ITK turns only the spaces without time to LPS.
            sides = "".join(word[0] for word in space.split("-")) if "-" in space else space
            affine = np.diag([1 if sides[0] == "l" else -1, 1 if sides[1] == "p" else -1, 1, 1]) @ affine
        return Geometry.of_lps(affine, unit)
    if "spacedirections" in fields:
        return replace(Geometry.of_world(affine, unit), is_anatomical=False)
    is_spaced = "spacings" in fields
    return Geometry.of_spacing([unit * step for step in (*reader.GetSpacing(), 1, 1)[:3]]) if is_spaced else Geometry()


def write(path: Path, volume: Volume) -> None:
    # ITK would transpose them while it holds the GIL, which keeps a signal waiting.
    voxels = np.ascontiguousarray(np.asarray(volume, widened(volume.data.dtype)).reshape(-1, *volume.grid).T)
    is_vector = voxels.shape[-1] > 1
    image = itk.GetImageFromArray(voxels if is_vector else voxels[..., 0], isVector=is_vector)
    geometry = volume.geometry
    image.SetSpacing(geometry.spacing.tolist())
    image.SetOrigin(geometry.lps[:3, 3].tolist())
    image.SetDirection((geometry.lps[:3, :3] / geometry.spacing).ravel().tolist())
    if extension_of(path) == ".seg.nrrd":
        for key, value in _segments(volume).items():
            image.SetMetaData(key, value)
    with _quietly():
        itk.WriteImage(image, _name(path), volume.label_names is not None)
    try:  # MetaIO says nothing of a full disk.
        _check_whole(path, voxels.nbytes)
    except (VolumeError, EOFError) as error:
        raise OutputError("ITK wrote only a part of it. The disk may be full.") from error


def _check_whole(path: Path, size: int) -> None:
    _, voxels = nrrd_header(path) if path.suffix == ".nrrd" else meta_header(path)
    with path.open("rb") as file:
        file.seek(voxels.offset)
        payload.check_streamed(size, (payload.rest_of if voxels.encoding == "plain" else payload.inflated)(file))


def _segments(volume: Volume) -> dict[str, str]:
    """As 3D Slicer keeps a segmentation of one layer."""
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
