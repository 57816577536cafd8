"""2-D networks on volumes, and networks with the channels last, against PyTorch and ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tifffile
import torch
from monai.inferers import sliding_window_inference
from onnx.helper import make_node
from torch import nn

import voxelith as vx
from tests.support.helpers import least_budget, normal, onnx_model, work_budget
from tests.support.scans import OBLIQUE, load, save_nifti, voxelith
from tests.support.torch_models import assert_labels, by_torch, exported, seeded
from voxelith.inference.tiling import slices

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def flat(monkeypatch):
    """Its norm would show any mixing of slices. It takes a few slices at once."""
    monkeypatch.setattr(slices, "_BATCH_PIXELS", 900)
    layers = nn.Conv2d(1, 5, 3, padding=1), nn.InstanceNorm2d(5), nn.ReLU(), nn.Conv2d(5, 3, 3, padding=1)
    return exported(seeded(*layers), "model.onnx", (1, 1, 8, 8))


def by_slices(module, volume, axis):
    return np.stack([by_torch(module, own[None]) for own in np.moveaxis(volume, axis, 0)], 1 + axis)


@pytest.mark.parametrize(
    ("name", "flags", "axis"),
    [
        *[("scan.nii", "", 2), ("scan.nii", "--slice-axis 0", 0), ("scan.nii", "--slice-axis j", 1)],
        *[("scan.nii", "--slice-axis z", 2), ("stack.tif", "", 0), ("stack.tif", "--slice-axis x", 2)],
        ("stack.npy", "", 0),
    ],
)
def test_slices_along_each_axis(rng, flat, name, flags, axis):
    volume = normal(rng, 11, 14, 17)
    save_nifti("scan.nii", volume), tifffile.imwrite("stack.tif", volume), np.save("stack.npy", volume)
    voxelith(f"run model.onnx {name} -o raw.nii {flags}")
    voxelith(f"run model.onnx {name} -o labels.zarr --labels {flags}")
    np.testing.assert_allclose(load("raw.nii")[0], want := by_slices(flat, volume, axis), atol=1e-5)
    assert_labels(load("labels.zarr")[0], want)
    assert name != "scan.nii" or np.allclose(load("raw.nii")[1], OBLIQUE)


def test_arrays_are_images_or_stacks(rng, flat):
    graph, stack, plans = vx.load("model.onnx"), normal(rng, 7, 14, 17), []
    want = by_slices(flat, stack, 0)
    for given in (stack, stack[None]):
        np.testing.assert_allclose(vx.predict(graph, given, on_plan=plans.append), want, atol=1e-5)
    assert plans[0].stages[0].tiles == 3
    for image in (stack[0], stack[:1]):
        np.testing.assert_allclose(vx.predict(graph, image), want[:, 0], atol=1e-5)
        np.testing.assert_allclose(
            vx.predict(graph, image, scale="window:0,1,0,1"), by_torch(flat, stack[:1].clip(0, 1)), atol=1e-5
        )


@pytest.mark.thorough
def test_a_budget_takes_fewer_slices_and_then_tiles_of_them(rng, flat):
    graph, stack, tiles = vx.load("model.onnx"), normal(rng, 3, 150, 170), set()
    want, out = by_slices(flat, stack, 0), np.memmap("out", "f4", "w+", shape=(3, 3, 150, 170))
    for size in (least_budget(vx.predict, graph, stack, out=out), 3_000_000):
        out[...] = 0
        vx.predict(
            graph, stack, out=out, memory=work_budget(size), on_plan=lambda plan: tiles.add(plan.stages[-1].tiles)
        )
        np.testing.assert_allclose(out, want, atol=1e-4)
    assert min(tiles) == 3 < max(tiles)


def test_windows_and_mirroring_stay_within_each_slice(rng, flat):
    save_nifti("scan.nii", volume := normal(rng, 20, 25, 13))
    voxelith("run model.onnx scan.nii -o out.nii --window 8,12 --blend gaussian --mirror 1")
    with torch.no_grad():
        batch = torch.tensor(np.moveaxis(volume, 2, 0)[:, None])
        want = sliding_window_inference(
            batch, (8, 12), 1, lambda x: (flat(x) + flat(x.flip(3)).flip(3)) / 2, mode="gaussian"
        )
    np.testing.assert_allclose(load("out.nii")[0], want.permute(1, 2, 3, 0), atol=1e-4)


class LessTheMean(nn.Module):
    def forward(self, x):
        return x - x.mean()


@pytest.mark.parametrize("free", [True, False])
def test_a_network_that_mixes_a_batch_or_takes_none_gets_single_slices(rng, free):
    module = exported(seeded(nn.Conv2d(1, 2, 3, padding=1), LessTheMean()), "model.onnx", (1, 1, 8, 9), free=free)
    save_nifti("scan.nii", volume := normal(rng, 8, 9, 5) + np.arange(5, dtype="f4"))
    voxelith("run model.onnx scan.nii -o out.nii")
    np.testing.assert_allclose(load("out.nii")[0], by_slices(module, volume, 2), atol=1e-5)


def test_slice_axis_needs_a_flat_network(rng):
    exported(seeded(nn.Conv3d(1, 2, 1)), "model.onnx", (1, 1, 4, 4, 4)), save_nifti("scan.nii", normal(rng, 4, 4, 4))
    assert "for a 2-D network" in voxelith("run model.onnx scan.nii -o out.nii --slice-axis 1", 1)


def test_the_published_output_of_a_trained_network(corpus):
    folder = corpus / "nuclei2d"
    tifffile.imwrite("nuclei.tif", np.load(folder / "test_input.npy")[0, 0])
    voxelith(f"run {folder / 'weights.onnx'} nuclei.tif -o out.tif --scale zscore --probabilities")
    np.testing.assert_allclose(tifffile.imread("out.tif"), np.load(folder / "test_output.npy")[0, 0], atol=1e-4)


def keras_like(rng, rank, channels, size=None):
    """As tf2onnx writes a network: transpositions around the convolutions, or a reshape where there is one channel."""
    weights = {"w": normal(rng, 3, channels, *[3] * rank), "half": np.float32(0.5)}
    turn = make_node("Transpose", ["scaled"], ["first"], perm=[0, rank + 1, *range(1, rank + 1)])
    if size:
        weights["shape"], turn = np.array([-1, 1, *size]), make_node("Reshape", ["scaled", "shape"], ["first"])
    nodes = [
        make_node("Mul", ["x", "half"], ["scaled"]),
        turn,
        make_node("Conv", ["first", "w"], ["scores"], pads=[1] * 2 * rank),
        make_node("Transpose", ["scores"], ["last"], perm=[0, *range(2, rank + 2), 1]),
        make_node("Softmax", ["last"], ["y"], axis=-1),
    ]
    onnx.save(onnx_model(nodes, weights, ("n", *(size or "dhw"[:rank]), channels)), "model.onnx")
    return lambda x: onnxruntime.InferenceSession("model.onnx").run(None, {"x": x})[0]


@pytest.mark.parametrize(("rank", "channels", "size"), [(3, 2, None), (3, 1, (6, 7, 8)), (2, 2, None), (2, 1, (6, 7))])
def test_channels_last_is_recognised(rng, rank, channels, size):
    network, volume = keras_like(rng, rank, channels, size), normal(rng, 6, 7, 8, channels)
    want = network(volume[None])[0] if rank == 3 else np.moveaxis(network(np.moveaxis(volume, 2, 0)), 0, 2)
    save_nifti("scan.nii", volume)
    voxelith("run model.onnx scan.nii -o shares.nii --probabilities --report report.json")
    voxelith("run model.onnx scan.nii -o labels.nii --labels --layout channels_last")
    np.testing.assert_allclose(load("shares.nii")[0], want := np.moveaxis(want, -1, 0), atol=1e-5)
    assert_labels(load("labels.nii")[0], want)
    assert len(json.loads(Path("report.json").read_text())["cases"][0]["labels"]) == 3


@pytest.mark.thorough
def test_an_array_in_the_models_own_layout_keeps_it(rng):
    network, volume = keras_like(rng, 3, 2), normal(rng, 6, 7, 8, 2)
    graph, want = vx.load("model.onnx"), network(volume[None])[0]
    np.testing.assert_allclose(vx.predict(graph, volume), want, atol=1e-5)
    first = np.moveaxis(volume, -1, 0)
    np.testing.assert_allclose(vx.predict(graph, first), np.moveaxis(want, -1, 0), atol=1e-5)
    tiled = vx.predict(graph, first, memory=work_budget(least_budget(vx.predict, graph, first)))
    np.testing.assert_allclose(tiled, np.moveaxis(want, -1, 0), atol=1e-5)


def test_an_array_with_its_channels_last_takes_any_option(rng):
    network, image = keras_like(rng, 2, 2), normal(rng, 6, 7, 2)
    graph, want = vx.load("model.onnx"), network(image[None])[0]
    mirrored = (want + network(image[None, :, ::-1])[0, :, ::-1]) / 2
    np.testing.assert_allclose(vx.predict(graph, image, mirror=[1], out=np.empty_like(want)), mirrored, atol=1e-5)
    np.testing.assert_allclose(vx.predict(graph, image, "probabilities", scale="window:-9,9,0,1"), want, atol=1e-5)
    assert_labels(vx.predict(graph, image, "labels"), np.moveaxis(want, -1, 0))


def spelled_softmax(y):
    powers = vx.exp(y - vx.amax(y, -1, True))
    return powers / vx.sum(powers, -1, True)


@pytest.mark.parametrize(
    ("classes", "ending"),
    [
        (1, lambda y: vx.reshape(vx.sigmoid(y), (1, 6, 7, 1))),
        (1, lambda y: vx.squeeze(vx.sigmoid(y), 1)),
        (3, lambda y: spelled_softmax(vx.transpose(y, (0, 2, 3, 1)))),
        (3, lambda y: vx.reshape(vx.softmax(vx.reshape(vx.transpose(y, (0, 2, 3, 1)), (42, 3)), 1), (1, 6, 7, 3))),
    ],
)
def test_a_final_activation_is_seen_however_it_is_written(rng, classes, ending):
    x = vx.reshape(vx.input("x", (1, 6, 7, 1)), (1, 1, 6, 7))
    (graph := vx.Graph(ending(vx.conv(x, normal(rng, classes, 1, 3, 3), padding=1)))).save("model.onnx")
    np.save("image.npy", image := normal(rng, 6, 7))
    voxelith("run model.onnx image.npy -o shares.npy --probabilities")
    voxelith("run model.onnx image.npy -o labels.npy --labels")
    want = graph(image[None, ..., None]).reshape(6, 7, classes)
    np.testing.assert_allclose(np.load("shares.npy")[:, 0], np.moveaxis(want, -1, 0), atol=1e-6)
    assert np.array_equal(np.load("labels.npy")[0], want.argmax(-1) if classes > 1 else want[..., 0] > 0.5)


@pytest.mark.parametrize(("size", "box"), [("8", np.s_[2:10, 3:11]), ("8,12", np.s_[2:10, 1:13])])
def test_a_size_is_that_of_a_slice(rng, flat, size, box):
    save_nifti("scan.nii", volume := normal(rng, 11, 14, 13))
    voxelith(f"convert model.onnx -o own.onnx --size {size}")
    voxelith("run own.onnx scan.nii -o out.nii")
    want = np.zeros((3, 11, 14, 13))
    want[:, *box] = by_slices(flat, volume[box], 2)
    np.testing.assert_allclose(load("out.nii")[0], want, atol=1e-5)


def test_an_image_is_one_slice_in_any_format(rng, flat):
    save_nifti("image.nii", image := normal(rng, 1, 14, 13))
    voxelith("run model.onnx image.nii -o out.nii")
    np.testing.assert_allclose(load("out.nii")[0], by_slices(flat, image, 0), atol=1e-5)


def test_a_fixed_size_names_the_flags_that_fit_a_scan_to_it(rng):
    keras_like(rng, 3, 1, (6, 7, 8)), save_nifti("scan.nii", normal(rng, 9, 9, 9))
    assert "--size 6,7,8 crops or pads the scan to that, and --window 6,7,8" in voxelith(
        "run model.onnx scan.nii -o o.nii", 1
    )


def test_an_unclear_layout_is_asked_for(rng):
    weights, volume = {"w": normal(rng, 2, 3)}, normal(rng, 6, 7, 8, 2)
    onnx.save(onnx_model([make_node("MatMul", ["x", "w"], ["y"])], weights, ("n", "d", "h", "w", 2)), "model.onnx")
    save_nifti("scan.nii", volume)
    assert "--layout channels_last" in voxelith("run model.onnx scan.nii -o out.nii", 1)
    voxelith("run model.onnx scan.nii -o out.nii --layout channels_last")
    np.testing.assert_allclose(load("out.nii")[0], np.moveaxis(volume @ weights["w"], -1, 0), atol=1e-5)
