"""Every way in which an NRRD or MetaImage file may keep its voxels, and what their headers say of them."""

import bz2
import gzip
import textwrap
import zlib
from pathlib import Path

import nrrd
import numpy as np
import pytest
import SimpleITK

import voxelith as vx
from tests.support.scans import LPS, OBLIQUE, affine_of, distinct, save_nrrd
from tests.support.scans import held_or_mapped as held_or_mapped
from voxelith.volumes.formats import data_files, payload

pytestmark = pytest.mark.usefixtures("here", "held_or_mapped")

SCAN = distinct((4, 5, 6), ">i2") * np.int16(7) - np.int16(300)
RAW = SCAN.astype(">i2").tobytes("F")


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """Pieces end within numbers, pairs of digits and gzip members."""
    monkeypatch.setattr(data_files, "_TEXT_BYTES", 7)
    monkeypatch.setattr(payload, "_PIECE_BYTES", 33)
    monkeypatch.setattr(payload, "_PACKED_BYTES", 5)


def as_text(raw, between=" "):
    return between.join(map(str, np.frombuffer(raw, ">i2"))).encode()


ENCODERS = {
    "raw": bytes,
    "ascii": as_text,
    "text": lambda raw: as_text(raw, ",\r\n") + b"\n",
    "hex": lambda raw: "\n".join(textwrap.wrap(raw.hex().upper(), 15)).encode(),
    "gzip": lambda raw: gzip.compress(raw) + b"\n",
    "gz": lambda raw: b"".join(map(gzip.compress, (raw[:7], b"", raw[7:19], raw[19:], b""))),
    "bzip2": bz2.compress,
    "BZ2": lambda raw: bz2.compress(raw[:7]) + bz2.compress(raw[7:]),
}


def write_nrrd(name, *lines, data=b""):
    usual = ["NRRD0005", "# type: float", "type: short", "dimension: 3", "sizes: 4 5 6", "endian: big", "type:=float"]
    Path(name).write_bytes("\n".join([*usual, *lines, "", ""]).encode() + data)
    return name


def write_meta(name, *lines, data=b""):
    usual = ["ObjectType = Image", "NDims = 3", "DimSize = 4 5 6", "ElementType = MET_SHORT"]
    Path(name).write_bytes("\n".join([*usual, "ElementByteOrderMSB = True", *lines, ""]).encode() + data)
    return name


def write_parts(names, encode=bytes):
    for name, part in zip(names, np.split(np.frombuffer(RAW, "u1"), len(names)), strict=True):
        Path(name).write_bytes(encode(part.tobytes()))


@pytest.mark.parametrize("encoding", ENCODERS)
def test_each_nrrd_encoding(encoding):
    encode, field = ENCODERS[encoding], f"encoding: {encoding}"
    assert np.array_equal(vx.read_volume(write_nrrd("a.nrrd", field, data=encode(RAW))), SCAN)

    # Bytes are skipped after decompression, but before text is parsed.
    skipping = encode(b"abc" + RAW) if "z" in encoding.lower() else b"abc" + encode(RAW)
    Path("té te.dat").write_bytes(b"two\nlines\n" + skipping)
    volume = vx.read_volume(write_nrrd("a.nhdr", field, "line skip: 2", "byte skip: 3", "data file: ./té te.dat"))
    assert np.array_equal(volume, SCAN) and volume.files == [Path("a.nhdr"), Path("té te.dat")]

    write_parts([f"s{n:02}" for n in range(6)], encode)
    assert np.array_equal(vx.read_volume(write_nrrd("a.nhdr", field, "data file: s%02d 0 5 1")), SCAN)

    with pytest.raises(vx.VolumeError, match="truncated or damaged"):
        vx.read_volume(write_nrrd("a.nrrd", field, data=encode(RAW)[: len(encode(RAW)) // 2]))


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2"])
def test_nrrd_voxels_at_the_end_of_the_file(encoding):
    data = ENCODERS[encoding](b"another header" + RAW)
    assert np.array_equal(
        vx.read_volume(write_nrrd("a.nrrd", f"encoding: {encoding}", "byteskip: -1", data=data)), SCAN
    )


@pytest.mark.parametrize(
    ("field", "names"),
    [
        ("LIST", list("fedcba")),
        ("LIST 1", [f"row {n}" for n in range(30)]),
        ("LIST 3", ["front", "back"]),
        ("s%d.raw 11 1 -2", [f"s{n}.raw" for n in range(11, 0, -2)]),
        ("s%03d 1 3 1 3", ["s001", "s002", "s003"]),
    ],
)
def test_nrrd_voxels_in_several_files(field, names):
    write_parts(names)
    write_nrrd("a.nhdr", "encoding: raw", f"data file: {field}", *names * field.startswith("LIST"))
    assert np.array_equal(vx.read_volume("a.nhdr"), SCAN)
    Path(names[1]).write_bytes(b"a")
    with pytest.raises(vx.VolumeError, match=f"truncated or damaged.*{names[1]!r} holds 1"):
        vx.read_volume("a.nhdr")
    Path(names[1]).unlink()
    with pytest.raises(vx.VolumeError, match=f"{names[1]!r}, and there is no such file"):
        vx.read_volume("a.nhdr")


@pytest.mark.parametrize(
    ("lines", "data", "words"),
    [
        (["encoding: zrl"], RAW, "has the encoding 'zrl'"),
        (["encoding: raw", "type: block"], RAW, "not a grid of real numbers"),
        (["encoding: raw", "data file: LIST", "a.nrrd", "a.nrrd"], b"", "names 2 data file.*call for 6"),
        (["encoding: raw", "kinds: domain domain"], RAW, "3 axes, and 2 entries"),
        ([], RAW, "damaged: its header lacks the field 'encoding'"),
        (["encoding: text"], b"1 x 3", "damaged: not all its text is numbers"),
        (["encoding: text"], b"1 40000 3", "damaged: not all its text is numbers of the type int16.*40000"),
        (["encoding: text"], b"1.0 2.5 3", "damaged: .*some are fractions"),
        (["encoding: hex"], b"0g", "damaged: not all its voxels are hexadecimal"),
        (["encoding: bzip2"], RAW, "damaged: bzip2"),
        (["encoding: gzip"], gzip.compress(RAW)[:-8] + bytes(8), "damaged: .*incorrect data check"),
    ],
)
def test_a_bad_nrrd_file_is_told_its_fault(lines, data, words):
    with pytest.raises(vx.VolumeError, match=words):
        vx.read_volume(write_nrrd("a.nrrd", *lines, data=data))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"])
@pytest.mark.parametrize("encoding", ["ascii", "bzip2"])
def test_each_nrrd_type_keeps_its_extremes(dtype, encoding):
    limits = np.finfo(dtype) if "f" in dtype else np.iinfo(dtype)
    data = np.array([limits.min, limits.max, 0, *([np.nan, -np.inf, 0.1] if "f" in dtype else [1, 2, 3])], dtype)
    save_nrrd("a.nrrd", data.reshape(1, 1, 6), encoding=encoding)
    if encoding == "ascii":  # pynrrd writes every number as a float.
        header, _ = Path("a.nrrd").read_text().split("\n\n")
        Path("a.nrrd").write_text(f"{header}\n\n{' '.join(map(str, data))}")
    volume = vx.read_volume("a.nrrd")
    assert volume.data.dtype == dtype and np.array_equal(np.ravel(volume), data, equal_nan=True)


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("kind", ["vector", "list", "time", None])
def test_an_nrrd_axis_beside_the_spatial_ones(place, kind):
    both, directions = np.stack([SCAN, -SCAN]), np.insert(OBLIQUE[:3, :3].T, place, np.nan, 0)
    kinds = {"kinds": ["space"] * place + [kind] + ["space"] * (3 - place)} if kind else {}
    save_nrrd("a.nrrd", np.moveaxis(both, 0, place), **kinds, **{"space directions": directions})
    volume = vx.read_volume("a.nrrd", **{"channel" if kind == "vector" else "frame": 1})
    assert np.array_equal(volume, -SCAN) and np.allclose(volume.affine, OBLIQUE)
    assert np.array_equal(vx.read_volume("a.nrrd", input_axes="ijkc"), both)


@pytest.mark.parametrize("space", ["RAS", "left-anterior-superior", "LPS"])
def test_nrrd_geometry_is_that_of_itk(space):
    save_nrrd("a.nrrd", SCAN, space=space)
    assert np.allclose(vx.read_volume("a.nrrd").affine, affine_of(SimpleITK.ReadImage("a.nrrd")))


def test_nrrd_units_and_single_slices():
    nrrd.write("a.nrrd", SCAN, {"spacings": [2, -3, 4], "units": ["nm", "um", "cm"]})
    assert np.allclose(vx.read_volume("a.nrrd").spacing, [2e-6, 3e-3, 40], atol=0)
    nrrd.write("a.nrrd", SCAN, {"spacings": [2, np.nan, 4]})
    assert vx.read_volume("a.nrrd").spacing is None
    save_nrrd("a.nrrd", SCAN[..., 0], **{"space directions": OBLIQUE[:3, :2].T, "space units": ["cm"] * 3})
    volume = vx.read_volume("a.nrrd")
    assert np.array_equal(volume, SCAN[..., :1]) and np.allclose(volume.affine[:3, :2], 10 * OBLIQUE[:3, :2])


LOCAL = "ElementDataFile = LOCAL"
SLICES = [f"s {n}.raw" for n in range(1, 7)]


@pytest.mark.parametrize(
    ("lines", "data", "parts", "encode"),
    [
        (["BinaryData = False", LOCAL], as_text(RAW), [], None),
        (["CompressedData = True", LOCAL], zlib.compress(RAW), [], None),
        (["CompressedData = True", LOCAL], ENCODERS["gz"](RAW), [], None),
        (["HeaderSize = -1", LOCAL], b"padding" + RAW, [], None),
        (["HeaderSize = 3", "ElementDataFile = 100%.raw"], b"", ["100%.raw"], lambda raw: b"abc" + raw),
        (["CompressedData = True", "ElementDataFile = a.zraw"], b"", ["a.zraw"], zlib.compress),
        (["ElementDataFile = a.raw"], b"", ["a.raw.gz"], gzip.compress),
        (["ElementDataFile = LIST", *SLICES], b"", SLICES, bytes),
        (["HeaderSize = -1", "ElementDataFile = LIST 2D", *SLICES], b"", SLICES, lambda raw: b"abc" + raw),
        (["ElementDataFile = LIST 3D", "a.raw"], b"", ["a.raw"], bytes),
        (["ElementDataFile = s %d.raw 1 6 1"], b"", SLICES, bytes),
        (["ElementDataFile = s%02d"], b"", [f"s0{n}" for n in range(1, 7)], bytes),
        (
            ["CompressedData = True", "ElementDataFile = s%d 0 10 2"],
            b"",
            [f"s{n}" for n in range(0, 11, 2)],
            zlib.compress,
        ),
    ],
)
def test_each_metaimage_layout(lines, data, parts, encode):
    if parts:
        write_parts(parts, encode)
    volume = vx.read_volume(write_meta("a.mhd", "ElementSpacing = 1 2 3", *lines, data=data))
    assert np.array_equal(volume, SCAN) and np.array_equal(volume.affine, LPS @ np.diag([1, 2, 3, 1]))
    assert volume.files == list(map(Path, ["a.mhd", *parts]))


def test_what_else_a_metaimage_says():
    assert vx.read_volume(write_meta("a.mha", "DistanceUnits = um", LOCAL, data=RAW)).spacing == (1e-3,) * 3
    with pytest.warns(vx.VolumeWarning, match="ElementToIntensityFunction"):
        vx.read_volume(write_meta("a.mha", "ElementToIntensityFunctionOffset = -1024", LOCAL, data=RAW))
