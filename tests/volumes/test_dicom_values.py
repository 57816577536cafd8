"""From DICOM's stored pixels to values: scaling, tables, colour, and every way of storing them."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.pixels.encoders import RLELosslessEncoder

import voxelith as vx
from tests.support.dicom_files import STRICT, check, distinct_pixels, item, placed, save, save_enhanced, save_slices
from voxelith.runtime.budget import Budget
from voxelith.volumes.arrays.pieces import is_mapped

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings(STRICT)]
PIXELS = distinct_pixels(4, 5, 7)
COLOURS = distinct_pixels(2, 5, 6, 3, dtype=np.uint8)
TWELVE_BITS = {"BitsStored": 12}
RGB = {"SamplesPerPixel": 3, "PhotometricInterpretation": "RGB", "PlanarConfiguration": 0}


def save_stack(pixels, **tags):
    return save("a.dcm", pixels, **placed(0), SpacingBetweenSlices=3, **tags)


def test_each_frame_has_its_own_slope_and_intercept():
    order, slopes, intercepts = [2, 0, 3, 1], np.array([1, 0.125, 300, -2]), np.array([0, -1000, 0.5, 7])
    own = [{"PixelValueTransformation": {"RescaleSlope": slopes[k], "RescaleIntercept": intercepts[k]}} for k in order]
    save_enhanced("a.dcm", PIXELS[order], order, own, kind=uid.EnhancedPETImageStorage, RescaleSlope=9)
    check("a.dcm", PIXELS * slopes[:, None, None] + intercepts[:, None, None])


@pytest.mark.parametrize(
    ("bits", "slope", "intercept", "dtype"),
    [
        (12, 1, -1024, "int16"),
        (16, 1, -1024, "int32"),
        (16, 1, -32768, "int16"),
        (16, -1, 65535, "uint16"),
        (16, 100000, 0, "float64"),
        (16, 0.1, 0, "float64"),
    ],
)
def test_the_type_holds_the_extremes(bits, slope, intercept, dtype):
    pixels = np.where(PIXELS % 2, 2**bits - 1, PIXELS).astype(np.uint16)
    save_stack(pixels, BitsStored=bits, RescaleSlope=slope, RescaleIntercept=intercept)
    assert check("a.dcm", pixels * float(slope) + intercept).data.dtype == dtype


def test_a_slope_that_is_no_number():
    path = save_stack(PIXELS, RescaleSlope="1.75")
    path.write_bytes(path.read_bytes().replace(b"1.75", b"1,75"))
    with pytest.raises(vx.VolumeError, match="'1,75' as its RescaleSlope"):
        vx.read_volume(path)


def test_real_world_values():
    half, double = (item(RealWorldValueSlope=slope, RealWorldValueIntercept=1.0) for slope in (0.5, 2.0))
    check(save_stack(PIXELS, RealWorldValueMappingSequence=[half]), PIXELS / 2 + 1)
    check(save_stack(PIXELS, RealWorldValueMappingSequence=[half], RescaleSlope=3), PIXELS * 3)
    with pytest.warns(vx.VolumeWarning, match="keeps its stored numbers"):
        check(save_stack(PIXELS, RealWorldValueMappingSequence=[half, double]), PIXELS)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_a_modality_lookup_table(syntax):
    pixels, entries = np.where(PIXELS == 5, 32767, PIXELS.astype(np.int16) - 70), 60000 - 7 * np.arange(100)
    table = item()
    table.add_new("LUTDescriptor", "SS", [100, -50, 16])
    table.add_new("LUTData", "OW", entries.astype("<u2" if syntax.is_little_endian else ">u2").tobytes())
    save_stack(pixels, syntax=syntax, ModalityLUTSequence=[table])
    check("a.dcm", entries[np.clip(pixels.astype(int) + 50, 0, 99)])


def test_monochrome1_is_inverted():
    tags = {"PhotometricInterpretation": "MONOCHROME1", **TWELVE_BITS}
    check(save_stack(PIXELS, **tags), 4095 - PIXELS)
    check(save_stack(PIXELS.astype(np.int16), **tags), -1.0 - PIXELS)
    with pytest.warns(vx.VolumeWarning, match="inverted before it is scaled"):
        check(save_stack(PIXELS, **tags, RescaleSlope=2), 2 * (4095 - PIXELS))


def test_unused_bits_are_dropped():
    values = PIXELS.astype(np.int16) - 70
    check(save_stack(values & 0x0FFF | 0x5000, **TWELVE_BITS), values)


def test_floats():
    values = PIXELS.astype(np.float32) / 3
    tags = {"PixelData": None, "BitsStored": None, "HighBit": None, "PixelRepresentation": None}
    check(save_stack(values, kind=uid.ParametricMapStorage, FloatPixelData=values.tobytes(), **tags), values)


@pytest.mark.parametrize("bits", [1, 12])
def test_numbers_that_do_not_fill_bytes(bits):
    values = PIXELS * 29 % 2**bits
    packed = np.packbits((values[..., None] >> np.arange(bits) & 1).astype(bool), bitorder="little").tobytes()
    check(save_stack(values, BitsAllocated=bits, BitsStored=bits, PixelData=packed), values)


def test_more_pixels_than_are_declared():
    with pytest.warns(vx.VolumeWarning, match="more pixels in 'a.dcm'"):
        check(save_stack(PIXELS, NumberOfFrames=3), PIXELS[:3])


@pytest.mark.parametrize(
    ("index_type", "entry_type", "factor", "shift"),
    [("u1", "u1", 1, 0), ("u1", "u2", 1, 0), ("u1", "u2", 250, 8), ("u2", "u2", 250, 0), ("u2", "u1", 1, 0)],
)
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_a_palette(index_type, entry_type, factor, shift, syntax):
    indices = distinct_pixels(4, 10, 8, dtype=index_type)
    palette, tags = distinct_pixels(3, 80) * factor, {"PhotometricInterpretation": "PALETTE COLOR"}
    swapped = np.uint16 if syntax.is_little_endian else ">u2"
    for colour, entries in zip(("Red", "Green", "Blue"), palette.astype(entry_type), strict=True):
        tags[f"{colour}PaletteColorLookupTableDescriptor"] = [80, 10, 8 * entries.itemsize]
        tags[f"{colour}PaletteColorLookupTableData"] = entries.view(np.uint16).astype(swapped).tobytes()
    save_stack(indices, syntax=syntax, **tags)
    check("a.dcm", palette.T[np.clip(indices, 10, 89) - 10] >> shift)


def test_a_palette_that_is_missing():
    with pytest.raises(vx.VolumeError, match=r"'a.dcm', that has a lookup table"):
        vx.read_volume(save_stack(PIXELS, PhotometricInterpretation="PALETTE COLOR"))


def test_colour_by_pixel_or_by_plane():
    check(save_stack(COLOURS, **RGB), COLOURS)
    planes = np.moveaxis(COLOURS, 3, 1).tobytes()
    check(save_stack(COLOURS, **RGB | {"PlanarConfiguration": 1, "PixelData": planes}), COLOURS)


def test_luminance_and_chrominance_become_rgb():
    red, blue = [76, 85, 255], [29, 255, 107]
    pixels = np.uint8([[[red, red, blue, blue]]] * 2)
    wanted = np.uint8([[[[254, 0, 0]] * 2 + [[0, 0, 254]] * 2]] * 2)
    check(save_stack(pixels, **RGB | {"PhotometricInterpretation": "YBR_FULL"}), wanted)
    halved = {"PhotometricInterpretation": "YBR_FULL_422", "PixelData": bytes([76, *red, 29, *blue] * 2)}
    check(save_stack(pixels, **RGB | halved), wanted)


def test_jpeg_colour():
    colours = np.uint8([[200, 30, 90], [10, 220, 140]])[:, None, None] * np.ones((16, 16, 1), np.uint8)
    encode = partial(imagecodecs.jpeg8_encode, level=100, subsampling="422")
    tags = RGB | {"PhotometricInterpretation": "YBR_FULL_422"}
    volume = vx.read_volume(save_stack(colours, syntax=uid.JPEGBaseline8Bit, encode=encode, **tags))
    np.testing.assert_allclose(np.asarray(volume, float), colours.T, atol=2)  # JPEG rounds each change of colour space.


def run_length(frame):
    sizes = {"rows": 5, "columns": 7, "samples_per_pixel": 1, "number_of_frames": 1}
    bits = {"bits_allocated": 16, "bits_stored": 16, "pixel_representation": 1}
    return RLELosslessEncoder.encode(frame, photometric_interpretation="MONOCHROME2", **sizes, **bits)


ENCODERS = {
    uid.ImplicitVRLittleEndian: None,
    uid.ExplicitVRBigEndian: None,
    uid.DeflatedExplicitVRLittleEndian: None,
    uid.RLELossless: run_length,
    uid.JPEGLosslessSV1: lambda x: imagecodecs.jpeg8_encode(x.view("u2"), lossless=True, bitspersample=16),
    uid.JPEGLSLossless: lambda x: imagecodecs.jpegls_encode(x.view("u2")),
    uid.JPEG2000Lossless: partial(imagecodecs.jpeg2k_encode, codecformat="j2k"),
}


@pytest.mark.parametrize("syntax", ENCODERS, ids=lambda syntax: syntax.keyword)
def test_transfer_syntaxes(syntax, monkeypatch, capfd):
    monkeypatch.setattr(Budget, "holds", lambda *_: False)
    pixels = (PIXELS.astype(np.int16) - 70) * 400
    tags = {"syntax": syntax, "encode": ENCODERS[syntax], "RescaleSlope": 0.5, "RescaleIntercept": 3}
    save_slices("a", pixels, **tags)
    save_enhanced("a.dcm", pixels[::-1], [3, 2, 1, 0], **tags)
    for name in ("a", "a.dcm"):
        assert is_mapped(check(name, pixels / 2 + 3).data)
    assert capfd.readouterr() == ("", "")


def test_a_codestream_with_more_bits_than_are_declared():
    pixels = PIXELS * np.uint16([1, 1, 450, 1])[:, None, None]
    syntax = uid.JPEG2000Lossless
    check(save_stack(pixels, syntax=syntax, encode=ENCODERS[syntax], RescaleIntercept=-9, **TWELVE_BITS), pixels - 9.0)


def test_the_decoder_takes_any_letters_in_the_scratch_folder(monkeypatch):
    Path("Müller 患者").mkdir()
    monkeypatch.setattr("tempfile.tempdir", "Müller 患者")
    check(save_stack(PIXELS, syntax=uid.JPEG2000Lossless, encode=ENCODERS[uid.JPEG2000Lossless]), PIXELS)


def test_compressed_pixels_that_cannot_be_decoded():
    with pytest.raises(vx.VolumeError, match=r"'a.dcm', that has pixels in JPEG 2000.*cannot decode"):
        vx.read_volume(save_stack(PIXELS, syntax=uid.JPEG2000Lossless, encode=lambda _: bytes(range(40))))
    with pytest.raises(vx.VolumeError, match=r"cannot decode, with the transfer syntax 'MPEG2"):
        vx.read_volume(save_stack(PIXELS, syntax=uid.MPEG2MPML, encode=lambda _: bytes(40)))
    encode = ENCODERS[uid.JPEG2000Lossless]
    with pytest.raises(vx.VolumeError, match="lacks frame 5 of 5"):
        vx.read_volume(save_stack(PIXELS, syntax=uid.JPEG2000Lossless, encode=encode, NumberOfFrames=5))


def test_big_endian_pixels_under_a_little_endian_header():
    dataset = pydicom.dcmread(save_stack(PIXELS.byteswap()))
    dataset.file_meta.TransferSyntaxUID = "1.2.840.113619.5.2"
    pydicom.dcmwrite("ge.dcm", dataset, implicit_vr=True, little_endian=True, force_encoding=True)
    check("ge.dcm", PIXELS)


def test_a_large_file_passes_through_memory_frame_by_frame():
    save_stack(np.ones((256, 512, 512), np.uint16), RescaleSlope=2, **TWELVE_BITS)
    code = """
import tracemalloc, voxelith as vx, voxelith.volumes.formats.dicom
from voxelith.runtime.budget import Budget
Budget.holds = lambda *_: False
tracemalloc.start()
assert vx.read_volume("a.dcm").data[-1, -1, -1] == 2
assert tracemalloc.get_traced_memory()[1] < 16e6
"""
    subprocess.run([sys.executable, "-c", code], check=True)
