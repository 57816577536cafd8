"""`--restore scores`, against SciPy's interpolation of PyTorch's scores."""

import numpy as np
import pytest
from scipy import ndimage, special
from torch import nn

import voxelith as vx
from tests.support.helpers import guarded_copy, normal
from tests.support.scans import OBLIQUE, load, save_nifti, voxelith
from tests.support.torch_models import assert_labels, by_torch, exported, seeded
from voxelith.backends.cpu.kernels.volumes.labelling import Head, interpolated_labels
from voxelith.inference import restoring

pytestmark = pytest.mark.usefixtures("here")


def scores_on_scan(module, rng, classes, **steps):
    """Save a model and a scan. Return the scores interpolated onto the scan's grid, and where the network saw it."""
    exported(module, "model.onnx", (1, 1, 8, 8, 8))
    save_nifti("scan.nii", ndimage.gaussian_filter(normal(rng, 41, 30, 23), 2) * 20)
    fed = vx.prepare(vx.read_volume("scan.nii"), **steps)
    scores = by_torch(module, np.asarray(fed)[None]).astype(float)
    change = np.linalg.solve(fed.affine, vx.read_volume("scan.nii").affine)
    places = np.tensordot(change[:3, :3], np.indices((41, 30, 23)), 1) + change[:3, 3, None, None, None]
    seen = np.all([(along > -0.501) & (along < n - 0.499) for along, n in zip(places, fed.grid, strict=True)], 0)
    assert len(scores) == classes
    return np.stack([ndimage.map_coordinates(own, places, order=1, mode="nearest") for own in scores]), seen


def network(classes, *last):
    return seeded(nn.Conv3d(1, 6, 3, padding=1), nn.Tanh(), nn.Conv3d(6, classes, 1), *last)


STEPS = [
    {"spacing": 3},
    {"spacing": (0.8, 4.1, 2.5), "orient": "LIA", "axes": "kij"},
    {"spacing": 3.3, "size": (10, 30, 12)},
]


@pytest.mark.parametrize("steps", STEPS, ids=str)
@pytest.mark.parametrize(("classes", "last"), [(3, []), (104, []), (300, []), (40, [nn.Softmax(1)])], ids=str)
@pytest.mark.one_in(4)
def test_labels_are_the_arg_max_of_the_interpolated_scores(rng, monkeypatch, steps, classes, last):
    monkeypatch.setattr(restoring, "_BLOCK_SCORES", 500 * min(classes, 40))
    scores, seen = scores_on_scan(network(classes, *last), rng, classes, **steps)
    flags = " ".join(f"--{name} {str(value).strip('()').replace(' ', '')}" for name, value in steps.items())
    voxelith(f"run model.onnx scan.nii -o smooth.nii --labels --restore scores {flags}")
    voxelith(f"run model.onnx scan.nii -o nearest.nii --labels {flags}")
    labels, affine = load("smooth.nii")
    seen |= "size" not in steps
    assert_labels(labels[seen], scores[:, seen], 1e-5)
    assert not labels[~seen].any() and np.allclose(affine, OBLIQUE) and (labels != load("nearest.nii")[0]).any()


@pytest.mark.parametrize("flags", ["", "--window 64", "--mirror none --ensemble model.onnx", "--memory 2GB"])
@pytest.mark.one_in(4)
def test_other_ways_to_run(rng, flags):
    scores, _ = scores_on_scan(network(20), rng, 20, spacing=3, size=64 if "window" in flags else None)
    voxelith(
        f"run model.onnx scan.nii -o out.zarr --labels --restore scores --spacing 3 {flags}"
        + " --size 64" * ("window" in flags)
    )
    assert_labels(load("out.zarr")[0], scores, 1e-5)


def test_other_rules_follow_the_interpolation(rng):
    scores, seen = scores_on_scan(network(4), rng, 4, **STEPS[2])
    run = "run model.onnx scan.nii --restore scores --spacing 3.3 --size 10,30,12"
    voxelith(f"{run} -o shares.nii --probabilities --report report.json")
    voxelith(f"{run} -o regions.nii --labels --activation sigmoid --threshold 0.6")
    np.testing.assert_allclose(load("shares.nii")[0], special.softmax(scores, 0) * seen, atol=1e-5)
    want = np.max([(own > special.logit(0.6)) * (1 + label) for label, own in enumerate(scores)], 0) * seen
    assert np.mean(load("regions.nii")[0] != want) < 1e-4 and len(np.unique(want)) > 2


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("shape", "classes"), [((9, 7, 45), 104), ((1, 6, 3), 5), ((5, 1, 1), 300), ((6, 13, 70), None)]
)
def test_the_kernels(rng, every_target, shape, classes, dtype):
    x = ndimage.gaussian_filter(rng.normal(size=(4, *shape)), (0, 1, 1, 1)).astype(dtype)
    head = classes and Head(rng.normal(size=(classes, 4)), rng.normal(size=classes) / 50)
    scores = np.tensordot(head.weights, x, 1) + head.bias[:, None, None, None] if head else x.astype(float)
    places = [np.clip(np.arange(-1, n + 1, step), 0, n - 1) for n, step in zip(shape, (0.5, 0.37, 1.3), strict=True)]
    points = np.meshgrid(*places, indexing="ij")
    want = np.stack([ndimage.map_coordinates(own, points, order=1, mode="nearest") for own in scores])
    assert_labels(interpolated_labels(guarded_copy(x), head, places, np.dtype("u2"), 2), want, 1e-6)


def test_ties_infinities_and_nan_are_as_in_numpy():
    x = np.array([[1, 1, 0, -np.inf, 0], [1, 1, 3, 0, 0], [-np.inf, -np.inf, 0, 1, np.nan]], "f4")[:, None, None]
    labels = interpolated_labels(x, None, [np.zeros(1), np.zeros(1), np.arange(9) / 2], np.dtype("u1"), 1)
    assert labels.ravel().tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2]
