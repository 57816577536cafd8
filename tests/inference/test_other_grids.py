"""Results that are not on their input's grid, and those with no grid at all."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import special
from torch import nn

import voxelith as vx
from tests.support.helpers import least_budget, normal, work_budget
from tests.support.scans import OBLIQUE, load, save_nifti, save_ome_zarr, voxelith
from tests.support.torch_models import by_torch, exported, seeded

pytestmark = pytest.mark.usefixtures("here")


class Shuffle(nn.Module):
    def forward(self, x):
        n, _, d, h, w = x.shape
        return x.reshape(n, 1, 2, 2, 2, d, h, w).permute(0, 1, 5, 2, 6, 3, 7, 4).reshape(n, 1, 2 * d, 2 * h, 2 * w)


class Excited(nn.Module):
    def forward(self, x):
        return x * x.mean((2, 3, 4), keepdim=True).sigmoid()


# The layers, and where the result's first voxel lies and its step, in the input's voxels.
NETWORKS = {
    "valid": ([nn.Conv3d(1, 3, 3), nn.Conv3d(3, 2, (1, 3, 5))], (1, 2, 3), (1, 1, 1)),
    "stride": ([nn.Conv3d(1, 2, 3, (2, 1, 3), 1)], (0, 0, 0), (2, 1, 3)),
    "pooled": ([nn.Conv3d(1, 2, 1), nn.AvgPool3d(2)], (0.5, 0.5, 0.5), (2, 2, 2)),
    "transposed": ([nn.ConvTranspose3d(1, 2, (1, 2, 4), (1, 2, 4))], (0, -0.25, -0.375), (1, 0.5, 0.25)),
    "linear": ([nn.Upsample(scale_factor=3, mode="trilinear")], [-1 / 3] * 3, [1 / 3] * 3),
    "shuffled": ([nn.Conv3d(1, 8, 3), Shuffle()], [0.75] * 3, [0.5] * 3),
    "excited": ([nn.Conv3d(1, 2, 3), Excited(), nn.Upsample(scale_factor=2)], [0.75] * 3, [0.5] * 3),
}


def moved(affine, starts, steps):
    change = np.diag([*steps, 1.0])
    change[:3, 3] = starts
    return affine @ change


def save_network(name):
    layers, starts, steps = NETWORKS[name]
    return exported(seeded(*layers), "model.onnx", (1, 1, 12, 12, 12)), starts, steps


@pytest.mark.parametrize("name", NETWORKS)
def test_the_result_lies_where_its_receptive_fields_do(rng, name):
    module, starts, steps = save_network(name)
    save_nifti("scan.nii", volume := normal(rng, 11, 14, 17))
    assert "Note" not in voxelith("run model.onnx scan.nii -o out.nii --preview out.png --report out.json")
    got, affine = load("out.nii")
    np.testing.assert_allclose(got, by_torch(module, volume[None]).squeeze(), atol=1e-5)
    np.testing.assert_allclose(affine, moved(OBLIQUE, starts, steps), atol=1e-5)


@pytest.mark.parametrize("output", [".nii.gz", ".mgz", ".nrrd", ".mha", ".tif", ".ome.tif", ".zarr", ".ome.zarr"])
@pytest.mark.parametrize("source", ["scan.nii", "stack.ome.zarr"])
def test_every_format_has_the_geometry(rng, source, output):
    _, starts, steps = save_network("shuffled")
    save_nifti("scan.nii", volume := normal(rng, 6, 7, 8))
    save_ome_zarr("stack.ome.zarr", volume, "zyx", (2, 0.5, 0.25))
    voxelith(f"run model.onnx {source} -o out{output}")
    want = moved(vx.read_volume(source).geometry.affine, starts, steps)
    got = vx.read_volume(f"out{output}").geometry
    lps = source != "scan.nii" and output in (".nrrd", ".mha")  # These claim ITK's orientation for a stack.
    np.testing.assert_allclose(got.lps if lps else got.affine, want, rtol=1e-5, atol=1e-7)


def test_turned_axes_are_turned_back_and_a_new_spacing_stays(rng):
    """A network that averages a ramp of positions must give each voxel its own position."""
    exported(nn.Sequential(nn.AvgPool3d((2, 3, 1), (2, 1, 3))), "model.onnx", (1, 3, 8, 8, 8))
    places = np.tensordot(OBLIQUE[:3, :3], np.indices((21, 20, 19)), 1) + OBLIQUE[:3, 3, None, None, None]
    save_nifti("scan.nii", np.moveaxis(places, 0, -1).astype("f4"))
    voxelith("run model.onnx scan.nii -o out.nii --orient LIA --axes jki --spacing 1.5 --size 9")
    got, affine = load("out.nii")
    want = np.tensordot(affine[:3, :3], np.indices(got.shape[1:]), 1) + affine[:3, 3, None, None, None]
    np.testing.assert_allclose(got, want, atol=1e-4)
    assert vx.read_volume("out.nii").orientation == vx.read_volume("scan.nii").orientation


@pytest.mark.parametrize("shape", [(24, 24, 24), (19, 23, 29), (7, 30, 9)])
@pytest.mark.parametrize("name", ["valid", "pooled", "transposed", "shuffled"])
def test_windows_give_the_whole_result_where_no_window_pads(rng, name, shape):
    module, starts, steps = save_network(name)
    save_nifti("scan.nii", volume := normal(rng, *shape))
    voxelith("run model.onnx scan.nii -o out.nii --window 12 --blend gaussian --overlap 0.3")
    got, affine = load("out.nii")
    np.testing.assert_allclose(got, by_torch(module, volume[None]).squeeze(), atol=1e-5)
    np.testing.assert_allclose(affine, moved(OBLIQUE, starts, steps), atol=1e-5)


@pytest.mark.parametrize("options", [{}, {"window": 12}])
@pytest.mark.one_in(2)
def test_a_budget_changes_nothing(rng, options):
    module, *_ = save_network("shuffled")
    graph, volume, plans = vx.load("model.onnx"), normal(rng, 40, 45, 50), []
    out = np.memmap("out", "f4", "w+", shape=(1, 76, 86, 96))
    size = least_budget(vx.predict, graph, volume, out=out, **options)
    vx.predict(graph, volume, out=out, memory=work_budget(size), on_plan=plans.append, **options)
    np.testing.assert_allclose(out, by_torch(module, volume[None]), atol=1e-5)
    assert plans[0].stages[0].tiles > 1


def test_mirroring_needs_a_result_in_the_middle(rng):
    module, *_ = save_network("valid")
    volume = normal(rng, 12, 12, 12)
    want = (by_torch(module, volume[None]) + by_torch(module, volume[None, ::-1])[:, ::-1]) / 2
    np.testing.assert_allclose(vx.predict(vx.load("model.onnx"), volume, mirror=[0]), want, atol=1e-5)
    save_network("stride")
    with pytest.raises(vx.ShapeError, match="off the middle of its input along axis 0"):
        vx.predict(vx.load("model.onnx"), volume, mirror=[0])


def test_averaged_networks_must_place_their_results_alike(rng):
    x = vx.input("x", (1, 1, None, None, None))
    with pytest.raises(vx.ShapeError, match="must give one grid"):
        vx.predict([vx.Graph(vx.avg_pool(x, 2)), vx.Graph(vx.avg_pool(x, 1, stride=2))], normal(rng, 4, 4, 4))


def test_a_mask_follows_the_result_to_its_grid(rng):
    graph, mask = (
        vx.Graph(vx.resize(vx.input("x", (1, 1, None, None, None)), scale_factor=2) + 1),
        rng.random((4, 5, 6)) > 0.5,
    )
    got = vx.predict(graph, vx.Volume(np.ones((4, 5, 6)), OBLIQUE), mask=mask, orient="LIA")
    assert np.array_equal(got.data[0], np.kron(mask, np.full((2, 2, 2), 2)))


def test_a_network_that_rounds_sizes_down_keeps_the_grid(rng):
    module = exported(seeded(nn.MaxPool3d(4), nn.Upsample(scale_factor=4)), "model.onnx", (1, 1, 8, 8, 8))
    save_nifti("scan.nii", volume := normal(rng, 9, 12, 15))
    assert "padded with zeros to 12 x 12 x 16" in voxelith("run model.onnx scan.nii -o out.nii")
    want = by_torch(module, np.pad(volume, [(0, 3), (0, 0), (0, 1)])[None])[0, :9, :, :15]
    assert np.array_equal(load("out.nii")[0], want) and np.allclose(load("out.nii")[1], OBLIQUE)


def classifier(rank=3, flat=True, classes=3):
    conv, pool = (nn.Conv3d, nn.AdaptiveAvgPool3d) if rank == 3 else (nn.Conv2d, nn.AdaptiveAvgPool2d)
    last = [nn.Flatten(), nn.Linear(4, classes)] if flat else [conv(4, classes, 1)]
    return exported(seeded(conv(1, 4, 3), nn.ReLU(), pool(1), *last), "model.onnx", (1, 1, *[8] * rank))


def rows(name):
    return list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))


@pytest.mark.parametrize("flat", [True, False])
def test_a_classifier_writes_its_scores(rng, flat):
    save_nifti("scan.nii", volume := normal(rng, 9, 10, 11))
    want = by_torch(module := classifier(flat=flat), volume[None]).ravel()
    voxelith("run model.onnx scan.nii -o raw.json --report report.json")
    voxelith("run model.onnx scan.nii -o shares.csv --probabilities --label-names '=1+1,größe,c' --mirror 2")
    voxelith("run model.onnx scan.nii -o label.json --labels --label-names a,b,c --label-values 5,6,7")
    np.testing.assert_allclose(json.loads(Path("raw.json").read_text())["scores"], want, atol=1e-5)
    mean = (want + by_torch(module, volume[None, :, :, ::-1]).ravel()) / 2
    np.testing.assert_allclose([float(row["score"]) for row in rows("shares.csv")], special.softmax(mean), atol=1e-5)
    assert [row["name"] for row in rows("shares.csv")] == ["'=1+1", "größe", "c"]
    found = json.loads(Path("label.json").read_text())
    assert (found["label"], found["name"]) == (5 + want.argmax(), "abc"[want.argmax()])
    assert len(json.loads(Path("report.json").read_text())["cases"][0]["scores"]) == 3


def test_a_classifier_of_slices_of_a_series_and_of_a_folder(rng):
    module, series = classifier(rank=2), normal(rng, 9, 10, 4, 2)
    Path("cases").mkdir(), save_nifti("cases/a.nii", series)
    voxelith("run model.onnx cases -o out --frame all")
    found = json.loads(Path("out/a.json").read_text())
    want = [[by_torch(module, series[None, :, :, k, t]) for k in range(4)] for t in range(2)]
    np.testing.assert_allclose(found["scores"], want, atol=1e-5)
    assert found["axes"] == ["frame", "slice", "class"]
    voxelith("run model.onnx cases -o out --frame all --skip-existing --report table.csv")
    assert len(rows("table.csv")) == 24


@pytest.mark.thorough
def test_a_regressor_in_python_and_within_a_budget(rng):
    class Age(nn.Sequential):
        def forward(self, x):
            return super().forward(x).mean((1, 2, 3, 4))

    torch.manual_seed(0)
    module = exported(Age(nn.Conv3d(1, 8, 3), nn.ReLU()), "model.onnx", (1, 1, 8, 8, 8))
    graph, volume = vx.load("model.onnx"), vx.Volume(normal(rng, 40, 40, 40), OBLIQUE)
    for memory in (None, work_budget(least_budget(vx.predict, graph, volume))):
        np.testing.assert_allclose(
            vx.predict(graph, volume, memory=memory), [by_torch(module, volume.data[None])], 1e-5
        )


def test_the_output_must_suit_the_network(rng):
    save_nifti("scan.nii", normal(rng, 9, 10, 11)), classifier()
    assert "Name a .json or .csv file" in voxelith("run model.onnx scan.nii -o out.nii", 1)
    save_network("valid")
    assert "ask for a --report" in voxelith("run model.onnx scan.nii -o out.csv", 1)
    assert sorted(path.name for path in Path().iterdir()) == ["model.onnx", "scan.nii"]
