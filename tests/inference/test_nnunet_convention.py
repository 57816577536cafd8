"""nnU-Net's way with a scan, step by step against SciPy."""

from pathlib import Path

import nibabel
import numpy as np
import pytest
from scipy import ndimage

import voxelith as vx
from tests.support.helpers import least_budget, relative_error, work_budget
from tests.support.nnunet_folders import save_cascade, save_folder, save_scan
from tests.support.nnunet_plans import phantom
from tests.support.scans import voxelith
from voxelith.volumes.arrays.resampling import Stretched
from voxelith.volumes.arrays.voting import Voted
from voxelith.volumes.arrays.windows import NnunetWindows

pytestmark = pytest.mark.usefixtures("here")

IDENTITY = vx.Graph(vx.input("x", (None, None, None, None, None)) * 1)


def scan(data, spacing=(1, 1, 1)):
    return vx.Volume(data, np.diag([*spacing, 1]))


def zoomed(x, shape, order):
    resized = ndimage.zoom(x.astype(float), np.divide(shape, x.shape), order=order, mode="nearest", grid_mode=True)
    return resized.clip(x.min(), x.max())


@pytest.mark.parametrize(("interpolation", "order"), [("nearest", 0), ("linear", 1), ("cubic", 3)])
def test_resampling_keeps_the_edges_and_clips_each_channel(rng, rounds, interpolation, order):
    for _ in range(rounds(4)):
        x, spacing = (
            rng.random((2, *rng.integers(2, 30, 3)), "f4") * np.float32([[[[1]]], [[[9]]]]),
            rng.uniform(0.6, 1.7, 3),
        )
        fed = np.asarray(vx.prepare(scan(x, spacing), convention="nnunet", spacing=1, interpolation=interpolation))
        assert relative_error(fed, np.stack([zoomed(each, np.round(spacing * each.shape), order) for each in x])) < 1e-6


@pytest.mark.parametrize("axis", range(3))
def test_a_coarse_axis_takes_the_nearest_slice_and_each_slice_is_clipped(rng, axis):
    x = rng.random((6, 14, 11), "f4") * np.arange(1, 7, dtype="f4")[:, None, None]
    want = np.stack([zoomed(x[index], (21, 16), 3) for index in (np.arange(30) + 0.5).astype(int) // 5])
    volume, options = (
        scan(np.moveaxis(x, 0, axis), np.insert([1.5, 1.5], axis, 5)),
        {"convention": "nnunet", "spacing": 1},
    )
    assert relative_error(np.moveaxis(vx.prepare(volume, interpolation="cubic", **options), axis, 0), want) < 1e-6
    smooth = vx.prepare(volume, interpolation="cubic", coarse_axis="never", **options)
    assert relative_error(np.moveaxis(smooth, axis, 0), zoomed(x, want.shape, 3)) < 1e-6


@pytest.mark.parametrize("shape", [(20, 17, 15), (20, 1, 15)])
def test_zscore_within_the_nonzero_region_and_its_holes(shape):
    x = np.stack([phantom(shape, seed) for seed in range(2)])
    inside = ndimage.binary_fill_holes((x != 0).any(0))
    want = [(x[0] - x[0][inside].mean()) / x[0][inside].std() * inside, (x[1] - x[1].mean()) / x[1].std()]
    assert relative_error(np.asarray(vx.prepare(x, scale=["zscore:nonzero", "zscore"])), np.stack(want)) < 1e-6
    assert not np.asarray(vx.prepare(np.float32(inside) * 0.3, scale="zscore:nonzero")).any()


def test_rgb_refuses_other_ranges():
    assert np.allclose(vx.prepare(np.full((2, 2, 2), [51, 255]), scale="rgb"), [0.2, 1])
    with pytest.raises(vx.VolumeError, match="0 to 255, and the volume has 51 to 256"):
        vx.prepare(np.full((2, 2, 2), [51, 256]), scale="rgb")


@pytest.mark.parametrize("new", [(7, 6, 5), (19, 31, 23), (14, 9, 1)])
def test_labels_are_voted_for(rng, new):
    labels = rng.integers(0, 4, (14, 12, 10), np.uint8)
    votes = np.stack([zoomed(labels == value, new, 1) for value in range(4)]).round(9)
    nearest = zoomed(labels, new, 0).astype(int)
    want = np.where(np.take_along_axis(votes, nearest[None], 0)[0] == votes.max(0), nearest, votes.argmax(0))
    assert np.array_equal(Voted(labels, list(map(Stretched.between, labels.shape, new))), want)


@pytest.mark.parametrize(
    ("length", "overlap", "starts"),
    [
        (110, 0.5, [0, 23, 46]),
        (64, 0.5, [0]),
        (65, 0.5, [0, 1]),
        (59, 0.5, [-2]),
        (130, 0.5, [0, 22, 44, 66]),
        (128, 0, [0, 64]),
    ],
)
def test_windows_are_spread_evenly(length, overlap, starts):
    assert [window.start for window in NnunetWindows((64,), (overlap,), "gaussian", ()).along(0, length)] == starts


def test_a_stack_is_taken_as_z_y_x():
    predictor, volume = vx.Predictor(save_folder()), vx.read_volume(save_scan())
    np.save("stack.npy", np.asarray(volume).T)
    with pytest.raises(vx.VolumeError, match="--input-spacing"):
        predictor(vx.read_volume("stack.npy"))
    stack = vx.read_volume("stack.npy", input_spacing=volume.spacing[::-1])
    assert np.array_equal(predictor(stack).data.T, predictor(volume).data)


@pytest.mark.parametrize("name", ["copy.ome.zarr", "copy.zarr", "copy.tif", "copy.nrrd"])
def test_a_scan_that_was_saved_in_another_format_gives_the_same_labels(name):
    predictor, volume = vx.Predictor(save_folder()), vx.read_volume(save_scan())
    vx.write_volume(name, volume)
    assert np.array_equal(predictor(vx.read_volume(name)), predictor(volume))


def test_the_spacing_is_the_headers_pixdim():
    image = nibabel.Nifti1Image(phantom((4, 6, 8)), np.eye(4))
    image.header["pixdim"][1:4] = 2
    nibabel.save(image, "scan.nii")
    with pytest.warns(vx.VolumeWarning, match="pixdim is 2 x 2 x 2 mm, but its affine has 1 x 1 x 1"):
        assert vx.prepare(vx.read_volume("scan.nii"), convention="nnunet", spacing=1).grid == (8, 12, 16)


def test_workers_run_a_cascade():
    folder, options = save_cascade()[1], {"scale": "zscore:nonzero", "mirror": False}
    vx.write_volume("scan.zarr", volume := vx.read_volume(save_scan()))
    vx.predict_file(folder, "scan.zarr", "labels.zarr", workers=1, **options)
    assert np.array_equal(vx.read_volume("labels.zarr"), vx.Predictor(folder, **options)(volume))


def test_a_model_of_tiff_files_takes_the_spacing_beside_them_or_the_callers():
    def fed(flags=""):
        said = voxelith(f"run same.onnx a_0000.tif -o out.tif --overwrite --convention nnunet-tiff --spacing 1 {flags}")
        return said.partition("network ")[2].partition(" voxels")[0]

    IDENTITY.save("same.onnx")
    np.save("stack.npy", phantom((4, 6, 8)))
    vx.write_volume("a_0000.tif", vx.read_volume("stack.npy", input_spacing=3))
    assert fed() == "8 x 6 x 4"
    Path("a.json").write_text('{"spacing": [2, 1, 0.5]}')
    assert (fed(), fed("--input-spacing 2")) == ("4 x 6 x 8", "16 x 12 x 8")
    assert vx.read_volume("out.tif").spacing == (2, 2, 2)


def test_what_is_cropped_is_certainly_background():
    folder, volume = save_folder(classes=7), vx.read_volume(save_scan())
    chances, labels = (vx.Predictor(folder, output)(volume).data for output in ("probabilities", "labels"))
    assert np.allclose(chances.sum(0), 1, atol=1e-5) and (chances[0, -1] == 1).all()
    assert np.mean(chances.argmax(0) == labels) > 0.999


def test_groups_of_labels_keep_their_largest_components_and_ties():
    labels = np.array([[[1, 2, 0, 1, 0, 2, 2, 0, 3, 0, 3, 0, 4, 4, 0, 4]]])
    scores = np.float32(labels == np.arange(5)[:, None, None, None])
    found = vx.predict(IDENTITY, scores, "labels", largest_of=["1,2", 3, [2]])
    assert found.tolist() == [[[1, 0, 0, 0, 0, 2, 2, 0, 3, 0, 3, 0, 4, 4, 0, 4]]]


@pytest.mark.parametrize("is_cascade", [False, True])
@pytest.mark.one_in(2)
def test_the_least_budget_gives_the_same_labels(is_cascade):
    graph, volume = vx.load(save_cascade()[1] if is_cascade else save_folder(classes=20)), vx.read_volume(save_scan())
    budget = work_budget(least_budget(vx.predict, graph, volume))
    assert np.array_equal(vx.predict(graph, volume, memory=budget), vx.predict(graph, volume))


def test_a_prepared_volume_keeps_its_slice_axis(rng):
    graph = vx.Graph(vx.conv(vx.input("x"), rng.random((1, 1, 3, 3), "f4"), padding=1))
    graph.settings = vx.Settings(axes="kji", slice_axis="k")
    fed = vx.prepare(volume := scan(rng.random((5, 6, 7), "f4")), graph.settings)
    assert np.array_equal(fed.restore(vx.predict(graph, fed)), vx.predict(graph, volume))
