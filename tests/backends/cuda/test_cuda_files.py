"""From file to file with --device cuda: every step of a recipe, every kind of network, and nnU-Net's folders."""

import json
import zlib
from pathlib import Path

import numpy as np
import pytest

import voxelith as vx
from tests.support.helpers import normal, relative_error
from voxelith.runtime.gpu_runner import GpuRunner

# `make test-gpu` also runs where the packages for files and for the command line are missing.
nibabel = pytest.importorskip("nibabel")
runner = pytest.importorskip("typer.testing").CliRunner()

from tests.support import nnunet_plans as described  # noqa: E402
from tests.support.nnunet_folders import save_cascade, save_checkpoint, save_folder, save_scan  # noqa: E402
from voxelith.cli import app  # noqa: E402
from voxelith.formats.nnunet.network import UNet  # noqa: E402

pytestmark = pytest.mark.usefixtures("gpu", "here")

SHAPE = (9, 8, 7)
FLAGS = [
    "--nan 0 --orient LPI --crop nonzero --axes kji --scale zscore --unscale --dtype int16 --raw",
    "--mask mask.nii --spacing 2 --interpolation cubic --scale minmax --probabilities",
    "--spacing 2 --scale zscore --labels --restore scores --label-values 0,5,9 --largest-component --fill-holes",
    "--size 8 --scale percentile:1,99 --labels --largest-of 1,2",
    "--scale zscore --window 6,8,8 --blend gaussian --mirror 2 --ensemble other.onnx --probabilities",
]


@pytest.fixture
def on_both(monkeypatch):
    """It runs a command on the CPU and on the GPU, compares the files, and returns the GPU's result."""
    start, work = GpuRunner.start, []

    def counted(self, *arguments):
        work.extend(launch.multiply_adds for launch in self.plan.launches)
        return start(self, *arguments)

    def run(line, suffix=".nii"):
        for device in ("cpu", "cuda"):
            assert not work
            arguments = ["run", *line.split(), "-o", device + suffix, "--device", device]
            done = runner.invoke(app, arguments, catch_exceptions=False)
            assert done.exit_code == 0, done.output
        assert sum(work), "the network must run on the GPU"
        if suffix == ".json":
            return [json.loads(Path(name + suffix).read_text()) for name in ("cuda", "cpu")]
        got, want = (nibabel.load(name + suffix) for name in ("cuda", "cpu"))
        assert np.array_equal(got.affine, want.affine) and got.get_data_dtype() == want.get_data_dtype()
        got, want = np.asarray(got.dataobj), np.asarray(want.dataobj)
        assert len(np.unique(want)) > 1
        # A near tie may fall either way.
        assert relative_error(got, want) < 2e-5 if got.dtype.kind == "f" else np.sum(got != want) <= 1
        return got

    monkeypatch.setattr(GpuRunner, "start", counted)
    return run


def save_network(rng, name="model.onnx", rank=3, classes=3, end=lambda y: y):
    x = vx.input("x", (None, 1, *[None] * rank))
    features = vx.tanh(vx.conv(x, normal(rng, 4, 1, *[3] * rank) / 3, padding=1))
    vx.Graph(end(vx.conv(features, normal(rng, classes, 4, *[1] * rank)))).save(name)


def save_mask():
    mask = described.phantom(SHAPE) > 90
    nibabel.save(nibabel.Nifti1Image(np.uint8(mask), nibabel.load("scan.nii.gz").affine), "mask.nii")


@pytest.mark.parametrize("flags", FLAGS)
def test_the_steps_of_a_recipe(rng, on_both, flags):
    save_network(rng, classes=1 if "--unscale" in flags else 3), save_network(rng, "other.onnx")
    save_scan(shape=SHAPE), save_mask()
    on_both(f"model.onnx scan.nii.gz {flags}")


def test_a_2d_network_takes_slices(rng, on_both):
    save_network(rng, rank=2), save_scan(shape=SHAPE)
    assert on_both("model.onnx scan.nii.gz --slice-axis i --scale zscore --labels").shape == SHAPE


def test_a_network_that_doubles_the_grid(rng, on_both):
    save_network(rng, classes=1, end=lambda y: vx.resize(y, scale_factor=2, mode="linear")), save_scan(shape=SHAPE)
    assert on_both("model.onnx scan.nii.gz --scale zscore").shape == (18, 16, 14)


def test_a_classifier(rng, on_both):
    save_network(rng, end=lambda y: vx.mean(y, (2, 3, 4))), save_scan(shape=SHAPE)
    got, want = on_both("model.onnx scan.nii.gz --scale zscore", ".json")
    np.testing.assert_allclose(got["scores"], want["scores"], rtol=1e-5)


@pytest.mark.parametrize("classes", [3, 20])
def test_an_nnunet_folder_with_two_folds(on_both, classes):
    on_both(f"{save_folder(classes=classes)} {save_scan(shape=(9, 8, 6))} --mirror 0")


def test_an_nnunet_cascade(on_both):
    on_both(f"{save_cascade()[1]} {save_scan(shape=(9, 8, 6))} --mirror none --folds 1")


@pytest.mark.parametrize(("patch", "residual"), [((8, 8, 8), True), ((8, 12), False)], ids=["residual", "2d"])
def test_nnunet_s_other_networks(on_both, monkeypatch, patch, residual):
    def drawn(_, name, shape):
        weight = normal(np.random.default_rng(zlib.crc32(name.encode())), *shape)
        return weight - weight.mean(1, keepdims=True) if "seg_layers" in name and weight.ndim > 1 else weight / 4

    architecture = described.architecture((4, 6), len(patch), residual)
    own = described.configuration(patch, (1.5,) * len(patch), architecture=architecture)
    folder = described.write_json_files(Path(), "own", described.plans({"own": own}), described.dataset())
    save_checkpoint(folder / "fold_0" / "checkpoint_final.pth", {}, "own", inference_allowed_mirroring_axes=None)
    monkeypatch.setattr(UNet, "_array", drawn)
    on_both(f"{folder} {save_scan(shape=(9, 8, 4))} --probabilities")
