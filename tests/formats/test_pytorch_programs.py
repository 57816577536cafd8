"""Programs and live modules give PyTorch's results. Other files get the lines that export them."""

import json
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import monai
import numpy as np
import pytest
import torch
from torch import nn

import voxelith as vx
from tests.support.helpers import relative_error
from tests.support.scans import voxelith

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")]

UNET = {"spatial_dims": 3, "in_channels": 1, "out_channels": 3, "channels": [4, 8], "strides": [2], "num_res_units": 1}
EXAMPLE = torch.ones(1, 1, 8, 8, 8)


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.conv, self.function = nn.Conv3d(1, 2, 3, padding=1), function

    def forward(self, x):
        return self.function(self.conv(x))


def assert_as_pytorch(graph, module, *shapes):
    inputs = [torch.randn(shape) for shape in shapes]
    with torch.no_grad():
        assert relative_error(graph(*inputs).numpy(), module.eval()(*inputs).numpy()) < 1e-5


@pytest.mark.parametrize("name", ["scripted.ts", "traced.pt", "fixed.pt2", "free.pt2"])
@pytest.mark.one_in(4)
def test_a_program_opens_with_free_sizes(name):
    module, free = monai.networks.nets.UNet(**UNET).eval(), [dict.fromkeys([2, 3, 4], torch.export.Dim.AUTO)]
    if name.endswith(".pt2"):
        torch.export.save(
            torch.export.export(module, (EXAMPLE,), dynamic_shapes=free if "free" in name else None), name
        )
    else:
        (torch.jit.script(module) if "scripted" in name else torch.jit.trace(module, EXAMPLE)).save(name)
    assert_as_pytorch(vx.load(name), module, (1, 1, 6, 12, 10))
    np.save("scan.npy", np.ones((6, 12, 10), "f4"))
    voxelith(f"run {name} scan.npy -o labels.npy --labels")
    assert np.load("labels.npy").shape == (6, 12, 10)


def test_a_fixed_program_that_may_hide_its_size_keeps_it():
    torch.export.save(torch.export.export(module := Calling(lambda x: x / x.shape[2]), (EXAMPLE,)), "model.pt2")
    assert vx.load("model.pt2").inputs[0].shape == EXAMPLE.shape
    assert_as_pytorch(vx.from_torch(module, EXAMPLE), module, (1, 1, 5, 6, 7))


@pytest.mark.parametrize("function", [lambda x: x.relu() if x.shape[2] > 20 else x, lambda x: x / int(x.numel())])
def test_what_does_not_hold_for_larger_inputs_fixes_the_size(function):
    assert vx.from_torch(Calling(function), EXAMPLE).inputs[0].shape == EXAMPLE.shape


def test_a_module_is_exported_for_evaluation_and_left_as_it_was():
    module = nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Dropout(), nn.BatchNorm2d(3).eval())
    graph = vx.from_torch(module, np.ones((1, 2, 8, 8), "f4"))
    assert [each.training for each in module] == [True, True, True, False] and not module[1].num_batches_tracked
    assert_as_pytorch(graph, module, (1, 2, 11, 9))


def test_several_inputs():
    assert_as_pytorch(
        vx.from_torch(module := nn.CosineSimilarity(), (EXAMPLE, EXAMPLE)), module, *[(1, 1, 3, 4, 5)] * 2
    )


def test_what_needs_its_size_needs_an_example():
    module = nn.Sequential(nn.Conv3d(1, 4, 3), nn.AdaptiveAvgPool3d(2), nn.Flatten(), nn.Linear(32, 2)).eval()
    torch.jit.trace(module, EXAMPLE).save("model.pt")
    with pytest.raises(vx.ModelError, match=r"(?s)adaptive_avg_pool3d.*vx\.from_torch"):
        vx.load("model.pt")
    for each in (module, torch.jit.load("model.pt")):
        assert_as_pytorch(vx.from_torch(each, EXAMPLE), module, EXAMPLE.shape)


def test_refusals():
    torch.jit.trace(nn.Conv3d(1, 1, 1), EXAMPLE).save("model.onnx")
    with pytest.raises(vx.ModelError, match=r"TorchScript program, which can run any code.*\.pt"):
        vx.load("model.onnx")
    Path("cut.pt").write_bytes(Path("model.onnx").read_bytes()[:-50])
    with pytest.raises(vx.ModelError, match="truncated"):
        vx.load("cut.pt")
    with pytest.raises(vx.ArgumentError, match=r"takes a torch\.nn\.Module, not OrderedDict"):
        vx.from_torch(nn.ReLU().state_dict(), EXAMPLE)
    with pytest.raises(vx.ModelError, match="Cannot use the module Conv3d: PyTorch cannot export it"):
        vx.from_torch(nn.Conv3d(2, 1, 1), EXAMPLE)


@pytest.mark.thorough
def test_deepbet(corpus):
    path = corpus / "torchscript" / "deepbet_bbox.pt"
    assert_as_pytorch(vx.load(path), torch.jit.load(path, map_location="cpu"), (1, 1, 96, 64, 128))


def recipe_for(path):
    """Return the lines in the error about a file, which the manual must have too."""
    with pytest.raises(vx.ModelError) as refusal:
        vx.load(path)
    code = textwrap.dedent("\n".join(re.findall(r"^    .*", str(refusal.value), re.MULTILINE)))
    assert code and code in (Path(__file__).parents[2] / "docs" / "models.md").read_text("utf-8")
    return code


def test_the_recipe_for_a_state_dict():
    torch.save((module := Calling(torch.relu)).state_dict(), "weights.pt")
    exec(recipe_for("weights.pt"), {"vx": vx, "torch": torch, "MyNetwork": lambda: Calling(torch.relu)})
    assert_as_pytorch(vx.load("model.onnx"), module, (1, 1, 5, 6, 7))


def test_the_recipe_for_a_monai_bundle():
    for name in ("configs", "models"):
        Path("bundle", name).mkdir(parents=True)
    Path("bundle/configs/metadata.json").write_text("{}")
    Path("bundle/configs/inference.json").write_text(json.dumps({"network_def": {"_target_": "UNet", **UNET}}))
    torch.save((module := monai.networks.nets.UNet(**UNET)).state_dict(), "bundle/models/model.pt")
    assert recipe_for("bundle") == recipe_for("bundle/models/model.pt")
    exec(recipe_for("bundle"), {"vx": vx, "torch": torch, "monai": monai})
    assert_as_pytorch(vx.load("model.onnx"), module, (1, 1, 6, 12, 10))


@pytest.mark.thorough
def test_the_recipe_for_keras():
    def run(code):
        environment = os.environ | {"KERAS_BACKEND": "torch", "KERAS_HOME": "."}
        subprocess.run(
            [sys.executable, "-c", f"import keras, numpy, torch, voxelith as vx\n{code}"], env=environment, check=True
        )

    np.save("x.npy", x := np.random.default_rng(0).random((1, 6, 8, 10, 1), "f4"))
    run("""
network = keras.Sequential([keras.Input((None, None, None, 1)), keras.layers.Conv3D(2, 3, activation="softmax")])
network.save("model.keras"), network.save("model.h5"), numpy.save("y.npy", network.predict(numpy.load("x.npy")))
""")
    assert recipe_for("model.keras") == recipe_for("model.h5")
    run(recipe_for("model.keras"))
    assert relative_error(vx.load("model.onnx", any_size=True)(x), np.load("y.npy")) < 1e-5
