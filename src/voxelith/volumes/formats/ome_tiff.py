"""Parses OME-TIFF's XML, to find which images it describes and which files hold their planes, and fills it in.

The planes of one image may lie in several files. Each of those has the whole XML, or only the name of a file that has.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.sax.saxutils import quoteattr

import tifffile

from voxelith.errors import VolumeError
from voxelith.volumes.geometry import millimetres
from voxelith.volumes.stored import choose_image
from voxelith.volumes.time_steps import in_seconds
from voxelith.volumes.volume import Volume

_XML_SUFFIXES = (".ome", ".xml")  # of a file that holds only the metadata
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


@dataclass(frozen=True)
class OmeImage:
    """One image of a `OmeDataset`. `files` has the file of each of its TiffData elements."""

    element: Element
    pixels: Element
    files: list[Path]

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: int(self.pixels.attrib[f"Size{axis}"]) for axis in "TCZYX"}

    @property
    def time_step(self) -> float | None:
        return in_seconds(self.pixels.get("TimeIncrement"), self.pixels.get("TimeIncrementUnit", "s"))

    @property
    def channel_names(self) -> list[str]:
        return [channel.get("Name", "") for channel in self.pixels.findall("{*}Channel")]

    @property
    def first_position(self) -> list[float]:
        """The z, y and x of the first plane, in millimetres unless they are in pixels."""
        plane = next((each.attrib for each in self.pixels.iterfind("{*}Plane")), {})
        keys = [f"Position{axis}" for axis in "ZYX"]
        return [float(plane.get(key, 0)) * (millimetres(plane.get(f"{key}Unit")) or 1) for key in keys]

    @property
    def first_file(self) -> Path | None:
        """The file that stands for the image in a batch. If some are missing, another must, so that the case fails."""
        return next((file for file in sorted(set(self.files)) if file.is_file()), None)

    def __str__(self) -> str:
        shape = tuple(size for axis, size in self.sizes.items() if size > 1 or axis in "YX")
        return f"{self.pixels.get('Type')} {shape}"


class OmeDataset:
    """The images that the XML in the file `path` describes. Those without planes are left out."""

    def __init__(self, path: Path, root: Element) -> None:
        self.path, self.root = path, root
        self._own_name = self._name_in_xml()
        self.images = [
            OmeImage(image, pixels, [self._file_of(planes) for planes in pixels.findall("{*}TiffData")])
            for image in root.findall("{*}Image")
            if (pixels := image.find("{*}Pixels")) is not None and pixels.find("{*}TiffData") is not None
        ]

    def _name_in_xml(self) -> str | None:
        """Return what the XML calls the file that it is in, which may have been renamed since."""
        references, uuid = self.root.findall(".//{*}TiffData/{*}UUID"), self.root.get("UUID")
        names = {each.get("FileName") for each in references}
        if self.path.name in names or self.path.suffix.lower() in _XML_SUFFIXES:
            return self.path.name
        for each in references:
            if each.text == uuid:
                return each.get("FileName")
        # Without a UUID that says otherwise, XML that names a single file is about its own.
        is_single = len(names) == 1 and not (uuid and (self.path.parent / str(*names)).is_file())
        return names.pop() if is_single else self.path.name

    def _file_of(self, planes: Element) -> Path:
        if (reference := planes.find("{*}UUID")) is None or (name := reference.get("FileName")) == self._own_name:
            return self.path
        if name is None:
            raise VolumeError(f"has planes in the file with the UUID {reference.text}, and does not give its name")
        return self.path.parent / name

    def choose(self, path: Path, series: object) -> OmeImage:
        """Return the image that `series` names. By default it is the one volume that has planes in the file `path`."""
        numbered = list(enumerate(self.images))
        if series is None:
            numbered = [(n, image) for n, image in numbered if path in image.files] or numbered
            numbered = [(n, image) for n, image in numbered if max(map(image.sizes.__getitem__, "TCZ")) > 1] or numbered
        choices = [((str(n), image.element.get("Name", "")), str(image), image) for n, image in numbered]
        image = choose_image(choices, series, "images")
        if missing := [file for file in dict.fromkeys(image.files) if not file.is_file()]:
            others = f", nor {len(missing) - 1} more that it names" * (len(missing) > 1)
            raise VolumeError(f"has planes in {str(missing[0])!r}, and there is no such file{others}")
        return image

    def is_companion(self, path: Path) -> bool:
        """Tell whether the file holds planes only of images that other files stand for."""
        own = [image for image in self.images if path in image.files]
        return bool(own) and all(image.first_file != path for image in own)

    def xml_of(self, image: OmeImage) -> str:
        """Return XML with which tifffile, given the image's first file, reads that image and opens no other's files."""
        for planes, file in zip(image.pixels.findall("{*}TiffData"), image.files, strict=True):
            planes[:] = []
            if file != image.files[0]:
                ElementTree.SubElement(planes, "UUID", FileName=str(file.absolute())).text = str(file)
        root = Element("OME", UUID="")
        root.extend([image.element, *self.root.findall("{*}StructuredAnnotations")])
        return ElementTree.tostring(root, "unicode")


def find_dataset(path: Path) -> OmeDataset | None:
    """Return the dataset that a file belongs to, or None if it is no OME-TIFF file."""
    if (root := _xml_in(path)) is not None and (link := root.find("{*}BinaryOnly")) is not None:
        path = path.parent / link.get("MetadataFile", "")
        if not path.is_file():
            raise VolumeError(f"has its OME metadata in {str(path)!r}, and there is no such file")
        root = _xml_in(path)
    return None if root is None else OmeDataset(path, root)


def steps(element: Element) -> dict[str, float]:
    """Return the spacing of the first image within an element, in millimetres and by axis letter."""
    pixels = next((each.attrib for each in element.iterfind(".//{*}Pixels")), {})
    sizes = {axis: pixels.get(f"PhysicalSize{axis}") for axis in "XYZ"}
    units = {axis: millimetres(pixels.get(f"PhysicalSize{axis}Unit", "um")) for axis in "XYZ"}
    return {axis.lower(): float(size) * unit for axis, size in sizes.items() if size and (unit := units[axis])}


def metadata_for(volume: Volume) -> dict[str, Any]:
    """Return what tifffile puts into the XML of a volume with the axes z, y and x."""
    geometry, metadata = volume.geometry, dict[str, Any](axes="TCZYX")
    unit = geometry.unit if geometry.has_spacing else "pixel"
    spacing, origin = (geometry.units_per_millimetre * lengths for lengths in (geometry.spacing, geometry.origin))
    if geometry.has_spacing or geometry.is_moved:
        for axis, step in zip("ZYX", spacing.tolist(), strict=True):
            metadata |= {f"PhysicalSize{axis}": step, f"PhysicalSize{axis}Unit": unit}
    if geometry.is_moved and origin.any():
        (z, y, x), units = origin.tolist(), {f"Position{axis}Unit": unit for axis in "ZYX"}
        heights = (z + k * spacing.item(0) for k in range(volume.grid[0]))
        stack = [{"PositionZ": height, "PositionY": y, "PositionX": x, **units} for height in heights]
        metadata["Plane"] = stack * math.prod(volume.data.shape[:-3])
    if volume.time_step:
        metadata |= {"TimeIncrement": volume.time_step, "TimeIncrementUnit": "s"}
    return metadata


def name_channels(path: Path, names: Sequence[str]) -> None:
    """Add channel names to a written file. Not every version of tifffile would escape them."""
    texts = (f" Name={quoteattr(_NOT_IN_XML.sub(' ', name))}" * bool(name) for name in names)
    xml = re.sub(r'<Channel ID="[^"]*"', lambda tag: tag[0] + next(texts), str(tifffile.tiffcomment(path)))
    tifffile.tiffcomment(path, xml.encode())


def _xml_in(path: Path) -> Element | None:
    if path.suffix.lower() in _XML_SUFFIXES:
        text: str | bytes | None = path.read_bytes()
    else:
        with tifffile.TiffFile(path) as file:
            text = file.ome_metadata
    try:
        return None if text is None else ElementTree.fromstring(text)
    except ElementTree.ParseError as error:
        raise VolumeError(f"has OME metadata that is not valid XML: {error}") from error
