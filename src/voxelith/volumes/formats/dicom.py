"""DICOM series. SimpleITK reads each file, and slices or frames are ordered and placed by their own positions, so a
tilted gantry gives a sheared grid.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from voxelith.errors import VolumeError, extra
from voxelith.ir import Array
from voxelith.storage.pieces import write_box
from voxelith.storage.scratch import Room
from voxelith.volumes.formats import payload
from voxelith.volumes.formats.itk import itk, lps_affine, open_header, read_voxels
from voxelith.volumes.geometry import Geometry
from voxelith.volumes.stored import Reading, Stored, choose

_TAGS = {
    "characters": "0008|0005",
    "type": "0008|0008",
    "class": "0008|0016",
    "instance": "0008|0018",
    "description": "0008|103e",
    "series": "0020|000e",
    "number": "0020|0011",
    "order": "0020|0013",
    "position": "0020|0032",
    "directions": "0020|0037",
    "spacing": "0028|0030",
    "bits": "0028|0100",
}
_IO, _HEAD_BYTES = "GDCMImageIO", 1024
_PLAIN_SYNTAXES = (b"1.2.840.10008.1.2\0", b"1.2.840.10008.1.2.1\0", b"1.2.840.10008.1.2.2\0")
_SAME_PLACE = 1e-3  # mm
_EVEN = 0.15  # of a step. Positions are rounded, and a missing slice moves some slice by a third or more.
_MOST_FILLED = 32  # times as many slices as there are


@dataclass(frozen=True, eq=False)
class _Image:
    path: Path
    tags: dict[str, str]
    size: tuple[int, ...]
    components: int
    dtype: Any
    affine: Array
    frame: Array | None = None  # its voxels, if it is one of several in its file

    @property
    def directions(self) -> Array:
        return self.affine[:3, :2] / np.linalg.norm(self.affine[:3, :2], axis=0)

    def stacks_on(self, other: _Image) -> bool:
        is_alike = (self.size, self.components, self.tags["type"]) == (other.size, other.components, other.tags["type"])
        return is_alike and self.size[2] == 1 and np.allclose(self.affine[:3, :2], other.affine[:3, :2], atol=1e-3)

    def voxels(self) -> Array:
        """(i, j, k, components)"""
        if self.frame is not None:
            return self.frame
        try:
            if any(syntax in _head(self.path) for syntax in _PLAIN_SYNTAXES):
                size = int(np.prod(self.size, dtype=float)) * self.components * int(self.tags["bits"] or 8) // 8
                payload.check_held(size, self.path.stat().st_size)
            return read_voxels(open_header(self.path, _IO)).reshape(*self.size, -1)
        except (OSError, VolumeError) as error:
            raise VolumeError(f"has a file, {self.path.name!r}, that is truncated or damaged") from error


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _open(path: Path) -> _Image | None:
    try:
        reader = open_header(path, _IO)
    except OSError:
        return None
    found = {name: reader.GetMetaData(tag) if reader.HasMetaDataKey(tag) else "" for name, tag in _TAGS.items()}
    dtype = itk.GetArrayViewFromImage(itk.Image([1, 1], reader.GetPixelID())).dtype
    tags = {name: text.strip(" \0") for name, text in found.items()}
    if tags["characters"] == "ISO_IR 100":  # ITK passes the bytes on as if they were UTF-8.
        tags["description"] = tags["description"].encode(errors="surrogateescape").decode("latin-1")
    return _Image(path, tags, reader.GetSize(), reader.GetNumberOfComponents(), dtype, lps_affine(reader))


def read(path: Path, reading: Reading, room: Room) -> Stored:
    files = sorted(file for file in path.rglob("[!.]*") if file.is_file()) if path.is_dir() else [path]
    opened = {file: _open(file) for file in files}
    images = _without_copies([image for image in opened.values() if image])
    if not images:
        cause = (
            "is a folder, and not a Zarr array or a DICOM series. If each volume in it is a case, name it as the input "
            "of a batch, and name a folder as the output"
        )
        raise VolumeError(cause if path.is_dir() else "is not DICOM")
    stack = choose(list(_stacks(images)), reading.series, "series")
    first = stack[0]
    for file in (file for file, image in opened.items() if not image):  # Reports and indices are no images either.
        if first.tags["class"] and first.tags["class"].encode() in _head(file)[:256]:
            raise VolumeError(f"has a file, {file.name!r}, that is truncated or damaged")
    if "MOSAIC" in first.tags["type"]:
        raise VolumeError("is a series of mosaics. Convert it to NIfTI first, as with dcm2niix")
    if first.size[2] > 1:
        return _of_frames(first, reading.fill_gaps, room)
    if not path.is_dir():
        raise VolumeError("is one slice. Name the folder of its series")
    if not all(image.tags["position"] and image.tags["directions"] for image in stack):
        raise VolumeError("has slices that do not say where they lie, so they make no volume")
    if not (first.tags["spacing"] or reading.input_spacing):
        raise VolumeError("has slices that do not say how large a pixel is. --input-spacing gives the spacing")
    return _stacked(stack, reading.fill_gaps, room)


def _without_copies(images: Sequence[_Image]) -> list[_Image]:
    """Some anonymisers give all images one identifier, so that alone does not tell."""
    keys = ((x.tags["instance"] or x.path, *(x.tags[name] for name in ("series", "order", "position"))) for x in images)
    return list(dict(zip(keys, images, strict=True)).values())


def _of_frames(image: _Image, fills_gaps: bool, room: Room) -> Stored:
    with extra("itk"):
        from voxelith.volumes.formats.dicom_frames import frame_affines

    voxels = image.voxels()
    if (affines := frame_affines(image.path, image.affine, image.size[2])) is None:
        return Stored(voxels, "ijkc", Geometry(), files=[image.path])
    frames = [replace(image, affine=affine, frame=voxels[:, :, k : k + 1]) for k, affine in enumerate(affines)]
    return replace(_stacked(frames, fills_gaps, room), files=[image.path])


def _stacks(images: Sequence[_Image]) -> Iterator[tuple[list[str], str, list[_Image]]]:
    """A series may hold several, such as a localiser beside the scan."""
    by_number: dict[str, list[list[_Image]]] = defaultdict(list)
    for image in images:
        stacks = by_number[image.tags["number"] or "0"]
        fitting = (s for s in stacks if s[0].tags["series"] == image.tags["series"] and image.stacks_on(s[0]))
        if not (stack := next(fitting, [])):
            stacks.append(stack)
        stack.append(image)
    for number, stacks in sorted(by_number.items(), key=lambda item: item[0].zfill(12)):
        for index, stack in enumerate(sorted(stacks, key=len, reverse=True), start=1):
            tags, slices = stack[0].tags, sum(image.size[2] for image in stack)
            names = [f"{number}.{index}" if len(stacks) > 1 else number, number, tags["description"], tags["series"]]
            yield names, f"{tags['description'] or 'no description'}, {slices} slice(s)", stack


def _stacked(stack: Sequence[_Image], fills_gaps: bool, room: Room) -> Stored:
    first, normal = stack[0], np.cross(*stack[0].directions.T)
    planes: list[list[_Image]] = []  # each with its time points
    for image in sorted(stack, key=lambda image: float(normal @ image.affine[:3, 3])):
        if not planes or normal @ (image.affine - planes[-1][0].affine)[:3, 3] > _SAME_PLACE:
            planes.append([])
        planes[-1].append(image)
    if len(counts := {len(plane) for plane in planes}) > 1:
        raise VolumeError(f"has from {min(counts)} to {max(counts)} images at a position, so some are missing or extra")
    planes = [sorted(plane, key=lambda image: image.tags["order"].zfill(12)) for plane in planes]

    corners, affine = np.array([plane[0].affine[:3, 3] for plane in planes]), planes[0][0].affine.copy()
    places = _places(corners, normal, fills_gaps)
    if len(planes) > 1:
        affine[:3, 2] = (corners[-1] - corners[0]) / places[-1]
    is_even = np.array_equal(places, range(len(planes)))
    dtype = np.result_type(*(image.dtype for image in stack), *[np.float32] * (not is_even))

    first.voxels()  # A header that declares too much fails here, before the volume's memory is taken.
    shape = (counts.pop(), round(places[-1]) + 1, *first.size[1::-1], first.components)
    array = room.array(shape, dtype)
    for time in range(shape[0]):
        for k, plane in enumerate(_evenly([plane[time] for plane in planes], places)):
            write_box(array, (range(time, time + 1), range(k, k + 1), *map(range, shape[2:])), plane[None])
    return Stored(array.transpose(3, 2, 1, 0, 4), "ijk?c", Geometry.of_lps(affine), files=[x.path for x in stack])


def _places(corners: Array, normal: Array, fills_gaps: bool) -> Array:
    """Of the slices along k, on an even grid."""
    heights, count = (corners - corners[0]) @ normal, len(corners)
    if count < 3:
        return np.arange(count)
    steps = np.diff(heights)
    if abs(corners - corners[0] - np.outer(heights / heights[-1], corners[-1] - corners[0])).max() > steps.mean() / 2:
        raise VolumeError("has slices that do not lie along one line, so they make no volume")
    if abs(heights - np.linspace(0, heights[-1], count)).max() <= _EVEN * steps.mean():
        return np.arange(count)
    usual = steps[steps < (1 + 2 * _EVEN) * steps.min()].mean()
    cause = (
        f"has a missing slice or uneven spacing: slices lie {usual:.4g} mm apart, but {steps.max():.4g} mm after "
        f"slice {steps.argmax() + 1} of {count}"
    )
    if not fills_gaps or heights[-1] / usual > _MOST_FILLED * count:
        raise VolumeError(cause + ". --fill-gaps interpolates an even grid" * (not fills_gaps))
    places = heights * round(heights[-1] / usual) / heights[-1]
    return np.where(abs(places - places.round()) < _EVEN, places.round(), places)


def _evenly(images: Sequence[_Image], places: Array) -> Iterator[Array]:
    """The planes at each whole number, as (1, j, i, components). Between slices they are interpolated linearly."""
    k, earlier = 0, None
    for index, (image, place) in enumerate(zip(images, places, strict=True)):
        plane = image.voxels().transpose(2, 1, 0, 3)
        while k <= place:
            share = (place - k) / (place - places[index - 1]) if k < place else 0
            yield plane + share * (np.asarray(earlier, float) - plane) if share else plane
            k += 1
        earlier = plane
