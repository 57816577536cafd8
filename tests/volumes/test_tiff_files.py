"""ImageJ's calibration, and OME-TIFF over several files."""

import math
from pathlib import Path

import numpy as np
import pytest
import tifffile

import voxelith as vx
from tests.support.scans import distinct
from tests.support.scans import held_or_mapped as held_or_mapped
from voxelith.volumes.formats import is_companion

pytestmark = pytest.mark.usefixtures("here", "held_or_mapped")


def save_imagej(data, number=None, coefficients=(), notes=None, **options):
    calibration = {} if number is None else {"cf": number, "vunit": "Gray Value"}
    calibration |= {f"c{n}": value for n, value in enumerate(coefficients)}
    tifffile.imwrite("a.tif", data, imagej=True, metadata={"axes": "ZYX", **calibration, **(notes or {})}, **options)
    return "a.tif"


# The number, the coefficients, and the values for the stored 0, 4 and 16.
FUNCTIONS = {
    "straight line": (0, [1, 0.5], [1, 3, 9]),
    "with the residual of the fit": (0, [1, 0.5, 99], [1, 3, 9]),
    "quadratic": (1, [1, 0, 2], [1, 33, 513]),
    "cubic": (2, [0, 1, 0, -1], [0, -60, -4080]),
    "quartic": (3, [2, 0, 0, 0, 1], [2, 258, 65538]),
    "exponential": (4, [3, 0.25], [3, 3 * math.e, 3 * math.e**4]),
    "power": (5, [3, 0.5], [0, 6, 12]),
    "logarithm": (6, [2, 0.25], [-2000, 0, 2 * math.log(4)]),
    "Rodbard": (7, [18, 2, 4, 1], [18, 9.5, 2]),
    "gamma variate": (8, [2, 3, 2, 2], [0, 12 / math.e, 588 / math.e**7]),
    "shifted logarithm": (9, [1, 2, 3], [math.nan, 1, 1 + 2 * math.log(13)]),
    "Rodbard of NIH Image": (10, [0, 0.5, 3, 6], [0, 12, 0]),
    "exponential with offset": (11, [2, 0.25, 1], [3, 1 + 2 / math.e, 1 + 2 / math.e**4]),
    "Gaussian": (12, [1, 3, 4, 4], [1 + 2 / math.e**0.5, 3, 1 + 2 / math.e**4.5]),
    "exponential recovery": (13, [2, 0.25, 1], [1, 3 - 2 / math.e, 3 - 2 / math.e**4]),
    "none": (20, [], [0, 4, 16]),
}


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_each_calibration_function(name, dtype):
    number, coefficients, want = FUNCTIONS[name]
    data = np.resize(np.array([0, 4, 16], dtype), (2, 5, 6))
    np.testing.assert_allclose(vx.read_volume(save_imagej(data, number, coefficients)), np.resize(want, data.shape))


@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"compression": "zlib"}])
def test_signed_values_are_stored_unsigned(options):
    want = np.resize(np.int16([-32768, -1000, 0, 32767]), (2, 5, 6))
    for stored in ((want.astype(int) + 32768).astype("u2"), want):
        volume = vx.read_volume(save_imagej(stored, 0, [-32768.0, 1.0], **options))
        assert volume.data.dtype == np.int16 and np.array_equal(volume, want)


def test_optical_density_and_clipping():
    data = np.resize(np.uint8([0, 51, 255]), (2, 5, 6))
    density = np.resize(np.log10([510, 5, 1]), data.shape)
    np.testing.assert_allclose(vx.read_volume(save_imagej(data, 21)), density)
    inverted = np.tile(np.arange(255, -1, -1, dtype="u2") * 257, (3, 1))
    np.testing.assert_allclose(vx.read_volume(save_imagej(255 - data, 21, colormap=inverted)), density)
    clipped = vx.read_volume(save_imagej(data, 0, [-60, 1], {"zeroclip": True}))
    assert np.array_equal(clipped, np.resize([0, 0, 195], data.shape))


def test_floats_are_calibrated_already():
    data = distinct((2, 5, 6), "f4")
    assert np.array_equal(vx.read_volume(save_imagej(data, 0, [5, 2])), data)


@pytest.mark.parametrize(
    ("number", "coefficients", "words"),
    [(22, [], "function 22, which is unknown.*32 bits"), (21, [], "unknown for uint16"), (7, [1, 2], "its 4 coeff")],
)
def test_a_calibration_that_cannot_be_applied_is_refused(number, coefficients, words):
    with pytest.raises(vx.VolumeError, match=words):
        vx.read_volume(save_imagej(distinct((2, 5, 6), "u2"), number, coefficients))


def test_imagej_units_and_origin():
    notes = {"unit": "\\u00C5", "zunit": "nm", "spacing": 3, "xorigin": 4}
    volume = vx.read_volume(save_imagej(distinct((2, 5, 6), "u2"), notes=notes, resolution=(0.5, 0.25)))
    assert np.allclose(volume.spacing, [3e-6, 4e-7, 2e-7], atol=0)
    assert np.allclose(volume.geometry.affine[:3, 3], [0, 0, -8e-7], atol=0)


DATA = distinct((2, 3, 5, 6), "u2")  # channels, or else images
OME = '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" {}>{}</OME>'


def image_xml(planes, channels=1, step=2):
    """`planes` has the attributes of each TiffData element, by the name of its file."""
    data = "".join(
        f'<TiffData {at}><UUID FileName="{name}">urn:{name}</UUID></TiffData>' for name, at in planes.items()
    )
    sizes = f'SizeX="6" SizeY="5" SizeZ="3" SizeC="{channels}" SizeT="1"'
    steps = f'PhysicalSizeX="1" PhysicalSizeY="1" PhysicalSizeZ="{step}"'
    return (
        f'<Image Name="at {step}"><Pixels DimensionOrder="XYZCT" Type="uint16" {sizes} {steps}>{data}</Pixels></Image>'
    )


def save_part(name, pages, content, uuid=None, **options):
    xml = OME.format("" if uuid == "" else f'UUID="urn:{uuid or name}"', content)
    tifffile.imwrite(name, pages, description=xml, metadata=None, photometric="minisblack", **options)


CHANNELS = image_xml({f"c{c}.ome.tif": f'FirstC="{c}" PlaneCount="3"' for c in range(2)}, 2)


@pytest.mark.parametrize("uuid", [None, "", "c0.ome.tif"], ids=["own UUID", "no UUID", "one UUID"])
@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"compression": "zlib"}])
def test_a_file_for_each_channel(uuid, options):
    save_part("c0.ome.tif", DATA[0], CHANNELS, uuid)
    save_part("c1.ome.tif", DATA[1], CHANNELS, uuid, **options)
    for path in (files := sorted(Path().iterdir())):
        volume = vx.read_volume(path)
        assert np.array_equal(volume, DATA) and volume.spacing == (2e-3, 1e-3, 1e-3) and volume.files == files
    assert list(map(is_companion, files)) == [False, True]


@pytest.mark.parametrize("holder", ["z0.tif", "all.companion.ome"])
def test_a_file_for_each_slice_and_the_metadata_in_one(holder):
    content = image_xml({f"z{z}.tif": f'FirstZ="{z}" IFD="0"' for z in range(3)})
    for z, page in enumerate(DATA[0]):
        save_part(f"z{z}.tif", page, content if holder == f"z{z}.tif" else f'<BinaryOnly MetadataFile="{holder}"/>')
    if holder.endswith(".ome"):
        Path(holder).write_text(OME.format("", content))
    assert all(np.array_equal(vx.read_volume(path), DATA[0]) for path in Path().iterdir())
    assert [is_companion(Path(f"z{z}.tif")) for z in range(3)] == [False, True, True]
    Path(holder).unlink()
    with pytest.raises(vx.VolumeError, match=f"metadata in {holder!r}, and there is no such file"):
        vx.read_volume("z1.tif")


def test_a_file_for_each_channel_of_a_flat_image():
    content = CHANNELS.replace('SizeZ="3"', 'SizeZ="1"').replace('PlaneCount="3"', 'PlaneCount="1"')
    for c, data in enumerate(DATA):
        save_part(f"c{c}.ome.tif", data[0], content)
    assert np.array_equal(vx.read_volume("c0.ome.tif"), DATA[:, :1])


def test_a_file_for_each_image():
    content = "".join(image_xml({f"p{n}.ome.tif": 'PlaneCount="3"'}, step=n + 1) for n in range(2))
    for n, data in enumerate(DATA):
        save_part(f"p{n}.ome.tif", data, content, byteorder="<>"[n])
    for name, series in [("p0.ome.tif", 1), ("p0.ome.tif", "at 2"), ("p1.ome.tif", None)]:
        volume = vx.read_volume(name, series=series)
        assert np.array_equal(volume, DATA[1]) and volume.spacing[0] == 2e-3 and not is_companion(Path(name))
    Path("p0.ome.tif").unlink()
    volume = vx.read_volume(Path("p1.ome.tif").rename("renamed.tif"))
    assert np.array_equal(volume, DATA[1]) and volume.spacing[0] == 2e-3


def test_a_bad_file_of_a_set_is_named():
    save_part("c1.ome.tif", DATA[1], CHANNELS)
    with pytest.raises(vx.VolumeError, match=r"has planes in 'c0\.ome\.tif', and there is no such file"):
        vx.read_volume("c1.ome.tif")
    assert not is_companion(Path("c1.ome.tif"))
    save_part("c0.ome.tif", DATA[0], CHANNELS)
    save_part("c1.ome.tif", DATA[1].astype("f4"), CHANNELS)
    with pytest.raises(vx.VolumeError, match=r"those in 'c1\.ome\.tif' are float32"):
        vx.read_volume("c0.ome.tif")
    save_part("c1.ome.tif", DATA[1], CHANNELS)
    whole = Path("c1.ome.tif").read_bytes()
    for kept in (0, 5, 100, len(whole) // 2):
        Path("c1.ome.tif").write_bytes(whole[:kept])
        with pytest.raises(vx.VolumeError, match=r"c1\.ome\.tif"):
            vx.read_volume("c0.ome.tif")


@pytest.mark.parametrize("planes", [{}, {"original.tif": 'PlaneCount="3"'}])
def test_a_single_file_is_read_whatever_its_metadata_calls_it(planes):
    save_part("original.tif", DATA[1], image_xml(planes), "")
    save_part("copy.tif", DATA[0], image_xml(planes), "")
    volume = vx.read_volume("copy.tif")
    assert np.array_equal(volume, DATA[0]) and volume.spacing == (2e-3, 1e-3, 1e-3)
