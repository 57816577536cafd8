"""Preparation against nibabel and NumPy, and the way back."""

from itertools import permutations, product

import nibabel
import numpy as np
import pytest
import zarr
from nibabel import orientations, processing

import voxelith as vx
from tests.support.helpers import normal, work_budget
from tests.support.scans import OBLIQUE, SHEARED, load, save_nifti, voxelith
from tests.support.small_networks import dilated
from voxelith.runtime.budget import Budget
from voxelith.volumes.arrays import pieces, resampling

ORDERS = [
    list(zip(axes, signs, strict=True)) for axes in permutations(range(3)) for signs in product((1, -1), repeat=3)
]
IDENTITY = vx.Graph(vx.input("x") * 1)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 700)
    monkeypatch.setattr(resampling, "PIECE_ELEMENTS", 700)


def code_of(order):
    return "".join(orientations.ornt2axcodes(order))


@pytest.mark.parametrize(("order", "interpolation"), [(0, "nearest"), (1, "linear"), (3, "cubic")])
def test_the_grid_and_values_of_conform(rng, rounds, order, interpolation):
    for _ in range(rounds(25)):
        affine = [OBLIQUE, SHEARED, np.diag([1, 2, 3, 1])][rng.integers(3)] @ np.diag([*rng.uniform(0.6, 1.5, 3), 1])
        data, code = rng.standard_normal(rng.integers(2, 20, 3)), code_of(ORDERS[rng.integers(48)])
        size, spacing, fill = rng.integers(1, 30, 3).tolist(), rng.uniform(0.7, 4, 3).tolist(), rng.integers(-9, 2)
        image = nibabel.Nifti1Image(data, affine)
        want = processing.conform(image, size, spacing, order, cval=float(fill), orientation=code)
        options = {"orient": code, "spacing": spacing, "size": size, "fill": fill, "interpolation": interpolation}
        got = vx.prepare(vx.Volume(data, affine), **options)
        to_source = np.linalg.solve(affine, want.affine)
        if (abs(np.linalg.norm(to_source[:3, :3], axis=0) - 1) < 0.005).any():
            continue
        places = nibabel.affines.apply_affine(to_source, np.moveaxis(np.indices(size), 0, 3))
        ties = [places, places - data.shape + 1, *[places % 1 - 0.5] * (order == 0)]
        clear = (np.abs(ties) > 1.1e-3).all((0, -1))
        assert np.allclose(got.affine, want.affine) and got.orientation == code
        np.testing.assert_allclose(np.asarray(got)[clear], want.get_fdata()[clear], atol=1e-5)


def test_rounding_in_a_spacing_decides_no_tie(rng):
    """Here it differs from conform, whose result depends on the last digit that a format kept."""
    data = rng.standard_normal((9, 9, 9))
    for interpolation, spacing in product(("nearest", "linear"), (0.5, 1)):
        exact, *rounded = (
            vx.prepare(vx.Volume(data, np.diag([n, n, n, 1])), spacing=spacing, size=21, interpolation=interpolation)
            for n in (1, 1 - 1e-6, 1 + 1e-6)
        )
        assert all(np.allclose(each, exact, atol=1e-4) for each in rounded)


def test_size_alone_pads_and_crops_about_the_centre(rng):
    data = rng.integers(1, 99, (5, 8, 7)).astype(np.uint8)
    got = vx.prepare(data, size=(8, 5, 7))
    assert got.data.dtype == np.uint8 and np.array_equal(got, np.pad(data[:, 1:6], [(1, 2), (0, 0), (0, 0)]))
    assert np.array_equal(got.restore(got), data * np.isin(np.arange(8), range(1, 6))[:, None])
    assert str(got).endswith("cropped") and "cropped" not in str(vx.prepare(data, size=8))
    assert np.asarray(vx.prepare(data, size=9, fill=-1000)).min() == -1000


def test_spacing_alone_covers_the_volume_and_pads_nothing():
    for spacing, grid in {0.5: (10, 32, 35), 3: (2, 5, 6), 100: (1, 1, 1)}.items():
        got = vx.prepare(vx.Volume(np.full((5, 8, 7), 0.3, "f"), OBLIQUE), spacing=spacing)
        assert got.grid == grid and np.allclose(got.spacing, spacing)
        assert np.all(np.asarray(got.restore(got)) == np.float32(0.3))


@pytest.mark.parametrize("affine", [OBLIQUE, SHEARED])
def test_a_result_returns_to_its_place_in_the_world(rng, affine):
    """The channels are the world's coordinates, which linear interpolation keeps."""

    def world(volume):
        return np.moveaxis(
            nibabel.affines.apply_affine(volume.affine, np.moveaxis(np.indices(volume.grid), 0, 3)), 3, 0
        )

    scan = vx.Volume(np.zeros((9, 10, 11)), affine)
    for order in ORDERS[::5]:
        axes = "".join(rng.permutation(list("ijk")))
        fed = vx.prepare(scan, orient=code_of(order), spacing=(0.8, 1.3, 1.7), size=(40, 30, 25), axes=axes)
        back = fed.restore(world(fed))
        assert np.array_equal(back.affine, affine) and np.allclose(back, world(scan))
        cells = np.asarray(fed.restore(np.arange(np.prod(fed.grid)).reshape(fed.grid)))
        offsets = np.linalg.solve(
            fed.affine[:3, :3], world(fed).reshape(3, -1)[:, cells.ravel()] - world(scan).reshape(3, -1)
        )
        assert abs(offsets).max() <= 0.502


@pytest.mark.usefixtures("here")
def test_all_48_voxel_orders_give_the_same_labels(rng):
    image, graph, found = nibabel.Nifti1Image(normal(rng, 8, 9, 10), SHEARED), dilated(rng), []
    for order in ORDERS:
        nibabel.save(turned := image.as_reoriented(order), "in.nii")
        vx.predict_file(graph, "in.nii", "out.nii", "labels", orient="LIA", spacing=1.25, size=16, overwrite=True)
        assert np.allclose(nibabel.load("out.nii").affine, turned.affine, atol=1e-5)
        found.append(np.asarray(nibabel.as_closest_canonical(nibabel.load("out.nii", mmap=False)).dataobj))
    assert len(np.unique(found[0])) > 1 and all(np.array_equal(labels, found[0]) for labels in found)


def percent(x, low, high):
    low, high = np.percentile(x, [low, high])
    return (x - low) / (high - low)


SCALES = {
    "minmax": lambda x: percent(x, 0, 100),
    "zscore": lambda x: (x - x.mean()) / x.std(),
    "percentile:5,95": lambda x: percent(x, 5, 95),
    "percentile:0.5,99.5,clip": lambda x: percent(x, 0.5, 99.5).clip(0, 1),
    "window:-20,80": lambda x: (x.clip(-20, 80) + 20) / 100,
    "window:-20,80,30,7": lambda x: (x.clip(-20, 80) - 30) / 7,
}


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "u2", ">i2", "i4", "u8", "i8", "f2", "f4", ">f4", "f8"])
def test_scales_take_each_channels_whole_statistics(rng, scale, dtype):
    data = rng.standard_normal((2, 11, 12, 13)) * [[[[30]]], [[[9]]]]
    data = (abs(data) if "u" in dtype else data).astype(dtype)
    got, want = vx.prepare(data, scale=scale), np.stack([SCALES[scale](x.astype(float)) for x in data])
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-7)
    assert np.allclose([(each.low, each.high) for each in got.ranges], [(x.min(), x.max()) for x in want])


@pytest.mark.parametrize("scale", ["minmax", "zscore", "percentile:5,95"])
def test_a_large_offset_costs_no_digits(rng, scale):
    data = rng.integers(0, 100, (9, 10, 11))
    np.testing.assert_allclose(vx.prepare(data + 10**12, scale=scale), SCALES[scale](data), atol=1e-5)


def test_the_scale_sees_the_padding_and_axes_come_last(rng):
    data = 5 + rng.random((3, 4, 5))
    want = np.pad(data, [(1, 1), (0, 0), (0, 0)]).transpose(1, 2, 0) / data.max()
    np.testing.assert_allclose(vx.prepare(data, size=(5, 4, 5), scale="minmax", axes="jki"), want, rtol=1e-6)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("value", [0, -7, 3e38])
def test_a_constant_channel_gives_zeros_and_a_warning(rng, scale, value):
    """A window does not depend on the values, so it maps a constant as it does any other."""
    data = np.stack([normal(rng, 5, 6, 7), np.full((5, 6, 7), value, "f")])
    with pytest.warns(vx.VolumeWarning, match="Every voxel of channel 1 of the volume is") as caught:
        got = np.asarray(vx.prepare(data, scale=scale))
    np.testing.assert_allclose(got[0], SCALES[scale](data[0].astype(float)), atol=1e-6)
    np.testing.assert_allclose(got[1], SCALES[scale](data[1]) if scale.startswith("window") else 0, rtol=1e-6)
    assert len(caught) == 1


@pytest.mark.usefixtures("here")
def test_the_command_notes_a_blank_volume():
    IDENTITY.save("m.onnx")
    save_nifti("blank.nii", np.full((5, 6, 7), 0.1, "f"))
    said = voxelith("run m.onnx blank.nii -o o.nii --scale zscore --spacing 0.7 --interpolation cubic")
    assert "Note: Every voxel of the volume is 0.1" in said and not load("o.nii")[0].any()


@pytest.mark.parametrize("scale", [scale for scale in SCALES if not scale.startswith("window")])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i8"])
def test_statistics_do_not_overflow(rng, scale, dtype):
    greatest = float((np.finfo if "f" in dtype else np.iinfo)(dtype).max)
    data = (rng.choice([-1, 1], (9, 10, 11)) * rng.uniform(0.6, 1, (9, 10, 11)) * greatest).astype(dtype)
    np.testing.assert_allclose(vx.prepare(data, scale=scale), SCALES[scale](data.astype(float) / greatest), atol=1e-6)


@pytest.mark.usefixtures("here")
def test_values_that_cannot_be_scaled():
    IDENTITY.save("m.onnx")
    data = np.zeros((5, 5, 5), np.float32)
    data[0, 0, :3] = 8, np.nan, -np.inf
    save_nifti("nan.nii", data)
    for scale in ("minmax", "zscore", "percentile:1,99"):
        assert "2 voxel(s) that are NaN or infinite. --nan" in voxelith(
            f"run m.onnx nan.nii -o o.nii --scale {scale}", 1
        )
    assert "both percentiles of the volume are 0" in voxelith(
        "run m.onnx nan.nii -o o.nii --nan 0 --scale percentile:5,95", 1
    )
    assert "values 0 to 8 and 2 NaN or infinite" in voxelith("run m.onnx nan.nii -o raw.nii")
    voxelith("run m.onnx nan.nii -o o.nii --nan 2 --scale minmax")
    assert load("o.nii")[0][0, 0].tolist() == [1, 0.25, 0.25, 0, 0]


def test_what_an_array_cannot_say():
    with pytest.raises(vx.VolumeError, match=r"no spacing.*--input-spacing"):
        vx.prepare(np.ones((2, 2, 2)), spacing=1)
    with pytest.raises(vx.VolumeError, match="would become 100000 x 200000 x 250000"):
        vx.prepare(vx.Volume(np.ones((100, 100, 100), "u1"), OBLIQUE), spacing="1um")


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("output", ["labels", "probabilities"])
@pytest.mark.one_in(2)
def test_tiles_of_a_lazily_prepared_volume_and_a_run_that_continues(rng, monkeypatch, output):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 9000)
    monkeypatch.setattr("voxelith.volumes.formats.zarr_arrays._CHUNK_EDGES", (8, 8))
    scan, graph, plans = vx.Volume(normal(rng, 30, 16, 14), SHEARED), dilated(rng), []
    graph.settings = vx.Settings(orient="RAS", spacing=1, scale="zscore", axes="kji", label_values=(0, 7, 300))
    want = np.asarray(vx.predict(graph, scan, output, algorithm="direct"))
    vx.write_volume("in.zarr", scan)
    monkeypatch.setattr(Budget, "holds", lambda *_: False)
    options, shares = {"memory": work_budget("700kB"), "algorithm": "direct", "on_plan": plans.append}, []
    with pytest.raises(vx.CancelledError):
        vx.predict_file(graph, "in.zarr", "out.ome.zarr", output, progress=lambda share: share < 0.7, **options)
    with pytest.raises(vx.OutputError, match="its options changed"):
        vx.predict_file(graph, "in.zarr", "out.ome.zarr", output, spacing=2, **options)
    vx.predict_file(graph, "in.zarr", "out.ome.zarr", output, progress=shares.append, **options)
    assert shares[0] > 0.4 and not plans[0].is_whole and np.allclose(zarr.open("out.ome.zarr/0"), want, atol=1e-5)
    out = zarr.create_array({}, shape=want.shape, dtype=want.dtype, chunks=(5,) * want.ndim)
    assert vx.predict(graph, scan, output, out=out, **options).data is out and np.allclose(out, want, atol=1e-5)
