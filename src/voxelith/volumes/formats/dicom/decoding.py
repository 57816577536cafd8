"""Decodes the stored numbers of a file's frames, one frame at a time.

pydicom reads plain and run-length encoded pixels. The JPEG family goes to GDCM, which SimpleITK contains. GDCM gets
each frame in a file with no tag but its layout, so that ITK neither scales nor places anything.
"""

import struct
from collections.abc import Collection, Iterator
from functools import lru_cache
from io import BytesIO
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.fileutil import read_undefined_length_value
from pydicom.pixels.decoders.base import get_decoder
from pydicom.tag import SequenceDelimiterTag

from voxelith.errors import VolumeError, extra
from voxelith.shapes.dtypes import Array, DType
from voxelith.system.files import paths_in_utf8, remove
from voxelith.volumes.arrays.scratch import Scratch
from voxelith.volumes.formats.dicom.header import DAMAGED, DicomFile, without_pydicom_warnings

_FLOATS = {"FloatPixelData": np.float32, "DoubleFloatPixelData": np.float64}
_COLOUR_MODELS = ("RGB", "YBR_FULL", "YBR_FULL_422")  # that pydicom gives as RGB
_COMPRESSED = {
    *uid.JPEGTransferSyntaxes,
    *uid.JPEGLSTransferSyntaxes,
    *uid.JPEG2000TransferSyntaxes,
    *uid.RLETransferSyntaxes,
    *(f"1.2.840.10008.1.2.4.{process}" for process in (52, 53, 55)),  # retired kinds of JPEG
}
_PLAIN: dict[str, uid.UID] = {  # each with the syntax that pydicom knows for such pixels
    **{syntax: syntax for syntax in uid.UncompressedTransferSyntaxes},
    "1.2.840.10008.1.20": uid.ImplicitVRLittleEndian,  # Papyrus
    "1.3.46.670589.33.1.4.1": uid.ExplicitVRLittleEndian,  # Philips
    "1.2.840.113619.5.2": uid.ExplicitVRBigEndian,  # GE, with big-endian pixels under a little-endian header
}
_MOST_RUN_LENGTH_GAIN = 64  # Two bytes stand for at most 128.
_END_OF_FRAGMENTS = struct.pack("<HHI", 0xFFFE, 0xE0DD, 0)


class PixelLayout(NamedTuple):
    """How a frame's numbers are stored. The names are those of pydicom's options."""

    rows: int
    columns: int
    samples_per_pixel: int
    planar_configuration: int
    photometric_interpretation: str
    bits_allocated: int
    bits_stored: int
    pixel_representation: int  # 1 for signed numbers

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.rows, self.columns, self.samples_per_pixel


def layout_of(file: DicomFile) -> PixelLayout:
    """Return the layout. Old files leave out what is usual, and one sample is always read as plain grey."""
    tags = file.tags
    samples, bits = tags.integer("SamplesPerPixel", 1), tags.integer("BitsAllocated")
    return PixelLayout(
        tags.integer("Rows"),
        tags.integer("Columns"),
        samples,
        tags.integer("PlanarConfiguration"),
        "MONOCHROME2" if samples == 1 else tags.text("PhotometricInterpretation") or "RGB",
        bits,
        min(tags.integer("BitsStored", bits), bits),
        tags.integer("PixelRepresentation"),
    )


def stored_dtype(file: DicomFile) -> DType:
    assert file.pixels is not None
    if file.pixels.keyword in _FLOATS:
        return np.dtype(_FLOATS[file.pixels.keyword])
    layout = layout_of(file)
    if layout.bits_allocated not in (1, 8, 12, 16, 32, 64):
        raise file.error(f"has {layout.bits_allocated} bits to a number, which Voxelith cannot read")
    return np.dtype(f"{'i' if layout.pixel_representation else 'u'}{(layout.bits_allocated + 7) // 8}")


def decode(file: DicomFile, indices: Collection[int], scratch: Scratch) -> Iterator[tuple[int, Array]]:
    """Yield these frames in the file's order, as an index and an array of (row, column, sample). Colour is RGB."""
    assert file.pixels is not None
    with file.open_pixels() as stream:
        if file.pixels.is_compressed:
            for index, data in enumerate(_compressed_frames(file, stream)):
                if index in indices:
                    is_run_length = file.syntax == uid.RLELossless
                    yield index, _run_length_frame(file, data) if is_run_length else _by_gdcm(file, data, scratch)
        else:
            read = _bit_packed_frame if layout_of(file).bits_allocated in (1, 12) else _plain_frame
            yield from ((index, read(file, stream, index)) for index in sorted(indices))


def _plain_frame(file: DicomFile, stream: BinaryIO, index: int) -> Array:
    # Some converters decompress the pixels, and leave the name of the compression in the header.
    syntax = uid.ExplicitVRLittleEndian if file.syntax in _COMPRESSED else _PLAIN.get(file.syntax)
    if syntax is None:
        raise _unknown_syntax(file)
    return _by_pydicom(file, syntax, stream, index, file.frame_count)


def _run_length_frame(file: DicomFile, data: bytes) -> Array:
    if file.frame_bits > 8 * _MOST_RUN_LENGTH_GAIN * len(data):  # pydicom takes the memory before it looks.
        raise file.error(f"{DAMAGED}: a frame is too short for the size that it declares")
    with without_pydicom_warnings():
        return _by_pydicom(file, uid.RLELossless, encapsulate([data]), 0, 1)


def _by_pydicom(file: DicomFile, syntax: uid.UID, source: bytes | BinaryIO, index: int, count: int) -> Array:
    assert file.pixels is not None
    layout = layout_of(file)
    if layout.samples_per_pixel > 1 and layout.photometric_interpretation not in _COLOUR_MODELS:
        raise file.error(f"has its colours as {layout.photometric_interpretation}, which Voxelith cannot read")
    options: dict[str, Any] = layout._asdict() | {"number_of_frames": count}
    options |= {"pixel_keyword": file.pixels.keyword, "pixel_vr": file.pixels.vr}
    try:
        frame, _ = get_decoder(syntax).as_array(source, index=index, **options)
    except (ValueError, RuntimeError) as error:
        raise file.error(f"has pixels that pydicom cannot read: {' '.join(str(error).split())}") from error
    return frame.reshape(layout.shape)


def _bit_packed_frame(file: DicomFile, stream: BinaryIO, index: int) -> Array:
    """Read a frame whose numbers take 1 or 12 bits each. It may begin inside a byte, which pydicom gets wrong."""
    assert file.pixels is not None
    start, skipped = divmod(index * file.frame_bits, 8)
    stream.seek(file.pixels.offset + start)
    data = np.frombuffer(stream.read((skipped + file.frame_bits + 7) // 8), np.uint8)
    bits = np.unpackbits(data, bitorder="little")[skipped : skipped + file.frame_bits]
    layout = layout_of(file)
    weights = 1 << np.arange(layout.bits_allocated, dtype=np.int16)
    if layout.pixel_representation and layout.bits_allocated > 1:
        weights[-1] *= -1  # two's complement
    return (bits.reshape(*layout.shape, -1) @ weights).astype(stored_dtype(file))


def _compressed_frames(file: DicomFile, stream: BinaryIO) -> Iterator[bytes]:
    if file.syntax not in _COMPRESSED:
        raise _unknown_syntax(file)
    _check_fragments(file, stream)
    frames = generate_frames(stream, number_of_frames=file.frame_count)
    for index in range(file.frame_count):
        try:
            with without_pydicom_warnings():
                data = next(frames)
        except (StopIteration, ValueError, struct.error) as error:
            raise file.error(f"{DAMAGED}: it lacks frame {index + 1} of {file.frame_count}") from error
        yield data


def _unknown_syntax(file: DicomFile) -> VolumeError:
    return file.error(f"has pixels that Voxelith cannot decode, with the transfer syntax {file.syntax.name!r}")


def _check_fragments(file: DicomFile, stream: BinaryIO) -> None:
    """Refuse a file that ends inside its compressed pixels. Decoders would fill in the rest without a word."""
    assert file.pixels is not None
    try:
        read_undefined_length_value(stream, True, SequenceDelimiterTag, defer_size=0)
    except EOFError as error:
        raise file.error(f"{DAMAGED}: it ends inside its pixels") from error
    stream.seek(file.pixels.offset)


def _by_gdcm(file: DicomFile, data: bytes, scratch: Scratch) -> Array:
    with extra("itk"):
        import SimpleITK  # It is slow to import, and plain pixels do not need it.

    itk: Any = SimpleITK
    layout = layout_of(file)
    if any("\ud800" <= character <= "\udfff" for character in str(scratch.parent)):  # ITK would end the process.
        raise file.error("is compressed, and its decoder needs a scratch folder with a UTF-8 path. --scratch names one")
    path = scratch.write(_bare_header(layout, file.syntax) + encapsulate([data]) + _END_OF_FRAGMENTS)
    were_shown = itk.ProcessObject.GetGlobalWarningDisplay()
    itk.ProcessObject.SetGlobalWarningDisplay(False)
    try:
        with paths_in_utf8():
            frame = itk.GetArrayFromImage(itk.ReadImage(str(path), imageIO="GDCMImageIO"))
    except RuntimeError as error:
        raise file.error(
            f"has pixels in {file.syntax.name} that GDCM cannot decode. They are damaged, or of a kind that it lacks"
        ) from error
    finally:
        itk.ProcessObject.SetGlobalWarningDisplay(were_shown)
        remove(path)
    if frame.shape[1:] != layout.shape[: frame.ndim - 1] or frame.size != np.prod(layout.shape):
        raise file.error(f"{DAMAGED}: it declares pixels of the shape {layout.shape}, and holds {frame.shape[1:]}")
    return frame.reshape(layout.shape)


@lru_cache(8)
def _bare_header(layout: PixelLayout, syntax: uid.UID) -> bytes:
    """Return a file of one frame with this layout, up to where its compressed fragments begin."""
    header = Dataset()
    header.file_meta = FileMetaDataset()
    header.file_meta.TransferSyntaxUID = syntax
    header.SOPClassUID, header.SOPInstanceUID = uid.SecondaryCaptureImageStorage, "2.25.1"
    for name, value in layout._asdict().items():
        setattr(header, name.title().replace("_", ""), value)
    header.HighBit = layout.bits_stored - 1
    written = BytesIO()
    header.save_as(written, implicit_vr=False, little_endian=True, enforce_file_format=True)
    return written.getvalue() + struct.pack("<HH2sHI", 0x7FE0, 0x0010, b"OB", 0, 0xFFFFFFFF)
