"""A result on another grid than its input has its spacing and origin where other programs look for them."""

from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import zarr

import voxelith as vx
from tests.support.scans import LPS, OBLIQUE, distinct, load
from voxelith.volumes.geometry import Geometry

pytestmark = pytest.mark.usefixtures("here")

DATA = distinct((4, 5, 6), "u2")
STARTS, STEPS = np.array([-0.25, 2, 0.5]), np.array([0.5, 1, 2])
SOURCES = {  # each with its spacing and origin in the unit that is written, and that unit
    "scan": (Geometry.of_world(OBLIQUE), [1, 2, 2.5], [0, 0, 0], "mm"),
    "stack": (Geometry.of_spacing([2e-3, 5e-4, 2.5e-4], [0.01, 0.02, -0.03]), [2, 0.5, 0.25], [10, 20, -30], "µm"),
    "no unit": (Geometry.of_spacing([3, 1, 1], [5, 6, 7], has_unit=False), [3, 1, 1], [5, 6, 7], None),
    "nothing": (Geometry(), [1, 1, 1], [0, 0, 0], None),
}


def moved(geometry):
    return geometry.moved([0, 1, 2], STARTS.tolist(), STEPS.tolist())


def placement(name):
    """The spacing, the origin and the unit, as a format with no rotation states them."""
    if name.endswith(".zarr"):
        (image,) = zarr.open(name).attrs["ome"]["multiscales"]
        found = {step["type"]: step[step["type"]] for step in image["datasets"][0]["coordinateTransformations"]}
        unit = {"millimeter": "mm", "micrometer": "µm", None: None}[image["axes"][0].get("unit")]
        return found["scale"], found.get("translation", [0, 0, 0]), unit
    with tifffile.TiffFile(name) as file:
        if notes := file.imagej_metadata:
            spacing = np.array([notes["spacing"], *(1 / count for count in file.pages.first.resolution[::-1])])
            unit = {"mm": "mm", "micron": "µm", None: None}[notes.get("unit")]
            return spacing, -spacing * [notes.get(f"{axis}origin", 0) for axis in "zyx"], unit
        pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
    spacing, unit = [pixels.get(f"PhysicalSize{axis}") for axis in "ZYX"], pixels.get("PhysicalSizeXUnit")
    places = np.array([[plane[f"Position{axis}"] for axis in "ZYX"] for plane in pixels.get("Plane", ())])
    assert all(plane["PositionZUnit"] == unit for plane in pixels.get("Plane", ()))
    assert np.allclose(np.diff(places, axis=0), [spacing[0], 0, 0]) if len(places) else "Plane" not in pixels
    return spacing, places[0] if len(places) else [0, 0, 0], None if unit == "pixel" else unit


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif", "a.ome.zarr"])
def test_formats_without_a_rotation(source, name):
    geometry, spacing, origin, unit = SOURCES[source]
    vx.write_volume(name, vx.Volume(DATA, moved(geometry)))
    vx.write_volume("again.ome.zarr", back := vx.read_volume(name))
    for found in (placement(name), placement("again.ome.zarr")):
        assert np.allclose(found[:2], [spacing * STEPS, origin + spacing * STARTS]) and found[2] == unit
    assert np.array_equal(back.geometry.affine, moved(geometry).affine)
    assert (back.geometry.has_spacing, back.orientation) == (geometry.has_spacing, geometry.orientation)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("extension", [".nii.gz", ".mgz", ".nrrd", ".mha"])
def test_formats_with_a_matrix(source, extension):
    geometry = moved(SOURCES[source][0])
    vx.write_volume(name := f"a{extension}", vx.Volume(DATA, geometry))
    is_called_lps = extension in (".nrrd", ".mha") and not geometry.is_anatomical
    for affine in (load(name)[1], vx.read_volume(name).geometry.affine):
        assert np.allclose(affine, LPS @ geometry.affine if is_called_lps else geometry.affine, atol=1e-6)


def test_an_origin_gives_a_nifti_file_no_orientation():
    vx.write_volume("a.nii", vx.Volume(DATA, geometry := moved(SOURCES["stack"][0])))
    vx.write_volume("b.nii", vx.read_volume("a.nii"))
    for volume in map(vx.read_volume, ("a.nii", "b.nii")):
        assert volume.orientation is None and np.allclose(volume.geometry.affine, geometry.affine)


@pytest.mark.parametrize("name", ["a.tif", "a.ome.tif", "a.ome.zarr"])
def test_the_origin_follows_its_axis(name):
    geometry, spacing, origin, _ = SOURCES["stack"]
    vx.write_volume(name, vx.Volume(DATA, moved(replace(geometry, axis_names=("x", "y", "z")))))
    want = np.array([spacing * STEPS, origin + spacing * STARTS])
    assert np.allclose(placement(name)[:2], want if name.endswith(".zarr") else want[:, ::-1])


def test_a_move_between_a_turn_and_its_reverse():
    turned = vx.Volume(DATA, OBLIQUE).turned([2, 0, 1], [0])
    cropped = vx.Volume(turned.data[1:-2], turned.geometry.moved([0, 1, 2], [1, 0, 0], [1, 1, 1]))
    vx.write_volume("a.ome.zarr", back := cropped.turned([1, 2, 0], [2]))
    assert np.array_equal(back, DATA[:, :, 2:-1]) and np.allclose(placement("a.ome.zarr")[1], [0, 0, 2 * 2.5])


def test_a_grid_that_was_not_moved_gains_no_origin():
    for name in ("a.tif", "a.ome.tif", "a.nii"):
        vx.write_volume(name, vx.Volume(DATA, SOURCES["stack"][0].with_spacing([2, 1, 1])))
    vx.write_volume("a.ome.zarr", vx.Volume(DATA, OBLIQUE))
    assert not any(np.any(placement(path.name)[1]) for path in Path().iterdir() if path.suffix != ".nii")
    assert nibabel.load("a.nii").header["sform_code"] == 0
