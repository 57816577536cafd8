"""Applies modality lookup tables and colour palettes, through pydicom."""

import struct
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut

from voxelith.shapes.dtypes import Array
from voxelith.volumes.formats.dicom.frames import DicomFrame
from voxelith.volumes.formats.dicom.header import without_pydicom_warnings
from voxelith.volumes.formats.dicom.tags import PALETTE, Tags


def looked_up(stored: Array, frame: DicomFrame) -> Array:
    """Map an array of (row, column, 1) through the frame's palette if it has one, or else its modality table."""
    table = Dataset()
    table.file_meta = FileMetaDataset()
    is_big_endian = frame.file.syntax == uid.ExplicitVRBigEndian
    table.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian if is_big_endian else uid.ExplicitVRLittleEndian
    try:
        with without_pydicom_warnings():
            if frame.has_palette:
                table.update(_palette_tags(frame.tags, is_big_endian))
                return _coloured(stored[..., 0], table)
            table.ModalityLUTSequence = frame.tags["ModalityLUTSequence"]
            return apply_modality_lut(stored.astype(np.int64), table)  # It subtracts in the type that it is given.
    except (ValueError, TypeError, AttributeError, LookupError, struct.error) as error:
        raise frame.file.error(f"has a lookup table that pydicom cannot apply: {error}") from error


def _palette_tags(tags: Tags, is_big_endian: bool) -> Any:
    """Return the palette with 16-bit entries in this machine's byte order, which is all that pydicom gets right."""
    palette = {keyword: tags[keyword] for keyword in PALETTE if keyword in tags}
    count = tags.integer("RedPaletteColorLookupTableDescriptor", 1 << 16)
    for keyword, data in palette.items():
        if isinstance(data, bytes) and not keyword.startswith("Segmented"):
            words = np.frombuffer(data, ">u2" if is_big_endian else "<u2").astype("<u2")
            entries = words if len(words) >= count else words.view(np.uint8)
            palette[keyword] = entries[:count].astype(np.uint16).tobytes()
    return palette


def _coloured(indices: Array, palette: Dataset) -> Array:
    """Return the indices' colours, with as many bits as the indices have."""
    count, first, _ = palette.RedPaletteColorLookupTableDescriptor
    colours = apply_color_lut(first + np.arange(count or 1 << 16), palette)
    if indices.itemsize == 1 and colours.max() > 255:  # Some files declare 16 bits and use only the lower 8.
        colours = colours >> 8
    return colours.astype(f"u{indices.itemsize}").take(indices.astype(np.int64) - first, axis=0, mode="clip")
