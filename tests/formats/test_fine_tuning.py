"""Fine-tuning a loaded model: its constants stay, all its weights move, and labels follow their scan."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import voxelith as vx
from tests.support import nnunet_folders
from tests.support.helpers import normal, onnx_model

pytestmark = pytest.mark.usefixtures("here")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        norms = nn.InstanceNorm3d(4), nn.GroupNorm(2, 4), nn.GroupNorm(2, 4, affine=False)
        last = (
            nn.InstanceNorm3d(4, affine=True),
            nn.LayerNorm(6, elementwise_affine=False),
            nn.Linear(6, 6),
            nn.PReLU(4),
        )
        self.layers, self.gain = nn.Sequential(nn.Conv3d(1, 4, 3), *norms, *last), nn.Parameter(torch.ones(4))
        for weight in self.parameters():
            weight.data += torch.rand_like(weight)

    def forward(self, x):
        return self.layers(x) * self.gain.view(4, 1, 1, 1) + torch.linspace(0, 1, 6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.one_in(2)
def test_a_step_gives_what_it_gives_in_pytorch(rng, dynamo):
    torch.manual_seed(0)
    module, x = Network().eval(), torch.randn(1, 1, 8, 8, 8)
    torch.onnx.export(module, (x,), "exported.onnx", dynamo=dynamo, verbose=False)
    vx.load("exported.onnx").save("saved.onnx")
    module(x).sigmoid().sum().backward()
    torch.optim.SGD(module.parameters(), 0.003).step()
    for model in map(vx.load, ("exported.onnx", "saved.onnx")):
        loss = vx.Graph(vx.sum(vx.sigmoid(model(vx.input("x")))))
        gradients = vx.grad(loss)(x)
        assert model.frozen and loss.frozen == model.frozen == set(model.parameters) - set(gradients)
        assert sum(g.numel() for g in gradients.values()) == sum(w.numel() for w in module.parameters())
        vx.nn.SGD(loss.parameters, 0.003).step(gradients)
        torch.testing.assert_close(model(x), module(x), rtol=1e-3, atol=1e-3)
        assert set(vx.grad(loss, sorted(loss.frozen))(x)) == loss.frozen


def test_a_model_that_keeps_all_its_weights_in_nodes_is_trained(rng):
    weight = onnx.helper.make_node(
        "Constant", [], ["w"], value=onnx.numpy_helper.from_array(normal(rng, 2, 1, 3, 3, 3))
    )
    nodes = [
        weight,
        onnx.helper.make_node("Sub", ["x", "mean"], ["z"]),
        onnx.helper.make_node("Conv", ["z", "w"], ["y"]),
    ]
    onnx.save(onnx_model(nodes, {"mean": normal(rng, 1, 1, 1, 1, 1)}), "model.onnx")
    model = vx.load("model.onnx")
    assert (set(model.parameters), model.frozen) == ({"w", "mean"}, set())


@pytest.mark.parametrize(
    "settings",
    [
        {"orient": "PIR", "axes": "jki", "size": (12, 7, 13), "crop": "nonzero"},
        {"orient": "RAS", "spacing": 0.5, "interpolation": "nearest", "axes": "kji"},
        {"convention": "nnunet", "spacing": (0.5, 1, 1), "interpolation": "nearest", "crop": "nonzero", "axes": "kji"},
    ],
)
def test_labels_follow_their_scan(rng, settings):
    values = np.pad(rng.integers(1, 9, (6, 7, 8), np.uint8), ((1, 2), (0, 1), (3, 0)))
    scan = vx.Volume(values, np.diag([-1.5, 1, 3, 1]))
    prepared = vx.prepare(scan, **settings)
    for labels in (values, scan, scan.turned([2, 0, 1], [1])):
        assert np.array_equal(prepared.labels_from(labels), prepared)
    with pytest.raises(vx.VolumeError, match="must be on one grid"):
        prepared.labels_from(vx.Volume(values[1:], scan.affine))


@pytest.mark.thorough
def test_the_example_tunes_a_results_folder_without_pytorch():
    folder, scan = nnunet_folders.save_folder(folds=(0,)), vx.read_volume(nnunet_folders.save_scan())
    vx.write_volume("truth.nii.gz", scan.like(truth := (np.asarray(scan) > 100).astype(np.uint8) * 2))
    example = Path(__file__).parents[2] / "examples" / "fine_tune.py"
    code = f"import runpy, sys; sys.modules['torch'] = None; runpy.run_path({str(example)!r}, run_name='__main__')"
    words = [
        folder,
        "tuned.onnx",
        "--scans",
        "scan.nii.gz",
        "--labels",
        "truth.nii.gz",
        "--steps",
        "200",
        "--lr",
        "0.02",
    ]
    subprocess.run([sys.executable, "-c", code, *words], check=True)
    before, after = vx.load(folder), vx.load("tuned.onnx")
    assert after.settings == before.settings
    assert np.mean(vx.predict(before, scan).data == truth) < 0.85 < np.mean(vx.predict(after, scan).data == truth)
