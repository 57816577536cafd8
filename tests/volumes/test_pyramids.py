"""The coarser levels of a large OME-Zarr result, and the memory that writers take."""

import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import zarr

import voxelith as vx
from tests.support.scans import OBLIQUE
from voxelith.volumes.formats import pyramid
from voxelith.volumes.geometry import Geometry
from voxelith.volumes.partial_zarr import PartialZarr
from voxelith.volumes.writing import output_format, write_file

pytestmark = pytest.mark.usefixtures("here")

PATH = Path("a.ome.zarr")


def levels():
    """Each level's voxels, scale and translation."""
    (image,) = (group := zarr.open(PATH)).attrs["ome"]["multiscales"]
    assert sorted(group) == [level["path"] for level in image["datasets"]]
    for level in image["datasets"]:
        found = {step["type"]: step[step["type"]] for step in level["coordinateTransformations"]}
        yield group[level["path"]][...], found["scale"], found.get("translation", [0] * len(found["scale"]))


def halved(data, axes):
    for axis in axes:
        starts = np.arange(0, size := data.shape[axis], 2)
        data = (data.take(starts, axis) + data.take(np.minimum(starts + 1, size - 1), axis).astype(float)) / 2
    return data


@pytest.mark.parametrize(
    ("grid", "spacing", "coarser"),
    [
        ((256, 256, 256), (1, 1, 1), []),
        ((64, 512, 512), (1, 1, 1), [(32, 256, 256)]),
        ((64, 512, 512), (2, 1, 1), [(64, 256, 256)]),
        ((100, 2048, 2047), (4, 1, 1), [(100, 1024, 1024), (100, 512, 512), (50, 256, 256)]),
        ((1, 257, 20), (1, 1, 1), [(1, 129, 20)]),
        ((600, 100, 30), (9, 1, 1), [(300, 50, 30), (150, 25, 30)]),
    ],
)
def test_which_levels_a_volume_gets(grid, spacing, coarser):
    volume = vx.Volume(np.broadcast_to(0, grid), Geometry.of_spacing(spacing))
    assert [level.shape for level in pyramid.coarser_levels(volume)] == coarser


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f4"])
def test_an_image_is_averaged(rng, dtype):
    data = (rng.random((2, 2, 3, 515, 131)) * (255 if dtype == "u1" else 65535)).astype(dtype)
    geometry = Geometry.of_spacing([2e-3, 5e-4, 5e-4], [0.01, 0.02, 0.03])
    vx.write_volume(PATH, vx.Volume(data, geometry, time_step=3))
    found = list(levels())
    assert len(found) == 3 and np.array_equal(found[0][0], data)
    for index, (voxels, scale, translation) in enumerate(found):
        if index:
            want = halved(found[index - 1][0], (3, 4))
            assert voxels.dtype == dtype and np.allclose(voxels, want if dtype == "f4" else np.rint(want), 1e-6, 0)
        shift = 0.5 * (2**index - 1) / 2
        assert np.allclose(scale, [3, 1, 2, 0.5 * 2**index, 0.5 * 2**index])
        assert np.allclose(translation, [0, 0, 10, 20 + shift, 30 + shift])
        level = vx.read_volume(PATH / str(index), frame="all")
        assert np.array_equal(level, voxels) and level.time_step == 3
        assert np.allclose([level.spacing, level.geometry.origin], np.array([scale, translation])[:, 2:] / 1e3)


def test_a_level_of_a_scan_lies_over_the_scan():
    """Each voxel's value is its place, which averaging must keep true."""
    grid = (520, 40, 4)
    places = np.moveaxis(np.moveaxis(np.indices(grid), 0, 3) @ OBLIQUE[:3, :3].T + OBLIQUE[:3, 3], 3, 0)
    vx.write_volume(PATH, vx.Volume(places, OBLIQUE))
    level = vx.read_volume(PATH, series="2")
    assert level.grid == (130, 20, 4) and np.allclose(level.data[:, 7, 5, 3], (level.affine @ [7, 5, 3, 1])[:3])
    assert np.allclose(list(levels())[2][2], [0, 1.5 * 1, 0.5 * 2, 0])


def test_labels_are_subsampled(rng):
    data = rng.choice(np.array([0, 7, 300], "u2"), (35, 259, 70))
    vx.write_volume(PATH, vx.Volume(data, np.eye(4), {0: "", 7: "", 300: ""}))
    _, (voxels, scale, translation) = levels()
    assert np.array_equal(voxels, data[::2, ::2, ::2]) and (scale, translation) == ([2, 2, 2], [0, 0, 0])


def test_a_pyramid_is_overwritten_unless_it_holds_more(rng):
    vx.write_volume(PATH, rng.random((2, 600, 4)))
    vx.write_volume(PATH, data := rng.random((2, 300, 4)), overwrite=True)
    assert len(list(levels())) == 2
    for name in ("2", "labels"):
        zarr.open_group(PATH).create_array(name, data=np.ones(3))
        with pytest.raises(vx.OutputError, match="it exists, and is not a Zarr array"):
            vx.write_volume(PATH, data + 1, overwrite=True)
        del zarr.open_group(PATH)[name]
    assert np.array_equal(vx.read_volume(PATH), data)


def run(data, chunks=None, computes=True):
    """What a prediction does with its result's array."""
    with PartialZarr(PATH) as partial:
        partial.claim({"model": "m"}, overwrite=False)
        partial.outline(data.shape, data.dtype, 3, chunks=chunks)
        array = partial.begin()
        if computes:
            array[...] = data
        partial.check_complete()
        partial.publish(vx.Volume(array), overwrite=False, is_own=True)


@pytest.mark.parametrize("chunks", [None, (1, 1, 300, 40), (1, 7, 33, 9)])
def test_a_finished_array_gets_its_levels(rng, chunks):
    run(data := rng.random((1, 35, 300, 40), "f4"), chunks)
    (finest, _, _), (coarser, _, _) = levels()
    assert np.array_equal(finest, data) and np.allclose(coarser, halved(data, (1, 2, 3)))
    assert zarr.open(PATH / "0").chunks == (chunks or (1, 35, 64, 40)) and list(Path().iterdir()) == [PATH]


@pytest.mark.parametrize("step", ["volumes.formats.pyramid._halved", "volumes.partial_zarr.check_absent"])
def test_a_run_that_stops_as_it_publishes_keeps_its_voxels(rng, monkeypatch, step):
    def stop(*_):
        raise KeyboardInterrupt

    data = rng.random((3, 300, 8), "f4")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(f"voxelith.{step}", stop)
        run(data)
    assert not PATH.exists()
    run(data, computes=False)
    (finest, _, _), (coarser, _, _) = levels()
    assert np.array_equal(finest, data) and np.allclose(coarser, halved(data, [1]))


@pytest.mark.parametrize("extension", [".nii", ".mgz", ".mha", ".tif", ".ome.tif", ".ome.zarr", ".npy"])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 1, 64, 260, 130), "u1"), ((2, 1, 64, 260, 130), "f4"), ((40, 1, 60, 8, 8), "u1")]
)
@pytest.mark.one_in(4)
def test_a_writer_keeps_to_the_memory_that_it_declares(rng, extension, shape, dtype):
    geometry = Geometry.of_spacing([1, 1, 1]).moved([0, 1, 2], [0.25] * 3, [1 / 3] * 3)
    volume = vx.Volume(rng.integers(0, 255, shape).astype(dtype), geometry, channel_names=["DAPI"])
    write_file(Path(f"first{extension}"), vx.Volume(volume.data[:, :, :2, :2], geometry), False)  # Libraries load.
    declared = output_format(path := Path(f"a{extension}"), False).load().writing_bytes(shape, np.dtype(dtype))
    tracemalloc.start()
    try:
        write_file(path, volume, False)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak <= declared
