"""Networks as exporters write them, against ONNX Runtime and PyTorch."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import voxelith as vx
from tests.conftest import CORPUS
from tests.support.helpers import normal, relative_error

INDEX = CORPUS / "exported" / "index.json"
EXPORTED = json.loads(INDEX.read_text("utf-8")) if INDEX.exists() else [{"file": "none"}]
MODELS = sorted(path.name for path in CORPUS.glob("models/*.onnx")) or ["none"]


def check(path, graph, x):
    session = onnxruntime.InferenceSession(path)
    got, want = vx.compile(graph)(x), session.run(None, {session.get_inputs()[0].name: x})
    for ours, theirs in zip(got if isinstance(got, tuple) else [got], want, strict=True):
        assert relative_error(ours, theirs) < 2e-5


@pytest.mark.parametrize("entry", EXPORTED, ids=lambda entry: entry["file"])
@pytest.mark.thorough
def test_exported_corpus(corpus, rng, entry):
    graph = vx.load(path := corpus / "exported" / entry["file"])
    for key in ("input_shape", "second_shape") if entry["dynamic"] else ("input_shape",):
        check(path, graph, normal(rng, *entry[key]))
        assert graph.valid_sizes().nearest(entry[key]) == (tuple(entry[key]),) * 2


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.thorough
def test_trained_corpus(corpus, t1, name):
    graph = vx.load(path := corpus / "models" / name)
    # deepbet normalises at 1/32 of the size, which for a handful of voxels amplifies any engine's rounding.
    shapes = (
        [(1, 1, 128, 128, 128), (2, 1, 96, 128, 64)] if "deepbet" in name else [(1, 1, 16, 24, 32), (2, 1, 19, 9, 21)]
    )
    for shape in [(1, 1, 256, 256, 256)] if "published" in name else shapes:
        middle = tuple(slice(128 - n // 2, 128 + (n + 1) // 2) for n in shape[2:])
        check(path, graph, np.stack([t1[middle], t1.T[middle]])[: shape[0], None])


class AttentionGate(nn.Module):
    """A U-Net level that gates its skip, and pads what comes up to the skip's size."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1, padding_mode="reflect"), nn.GroupNorm(2, 4), nn.GELU())
        self.inner = nn.Sequential(nn.MaxPool3d(2), nn.Conv3d(4, 8, 5, padding=2), nn.PReLU(8))
        self.up, self.gate, self.last = nn.ConvTranspose3d(8, 4, 2, 2), nn.Conv3d(4, 1, 1), nn.Conv3d(16, 2, 1)

    def forward(self, x):
        skip = self.first(x)
        up = self.up(inner := self.inner(skip))
        missing = [skip.shape[axis] - up.shape[axis] for axis in (4, 3, 2)]
        up = functional.pad(up, [side for n in missing for side in (n // 2, n - n // 2)])
        smooth = functional.interpolate(inner, skip.shape[2:], mode="trilinear")
        return self.last(torch.cat([skip * torch.sigmoid(self.gate(skip + up)), up, smooth], 1))


class VideoClassifier(nn.Module):
    """A residual (2+1)-D block with squeeze and excitation, on every other frame."""

    def __init__(self):
        super().__init__()
        self.space = nn.Sequential(nn.Conv3d(1, 6, (1, 3, 3), (1, 2, 2), (0, 1, 1)), nn.BatchNorm3d(6), nn.ReLU())
        self.time = nn.Conv3d(6, 6, (3, 1, 1), padding=(1, 0, 0), groups=6)
        self.excite = nn.Sequential(nn.AdaptiveAvgPool3d(1), nn.Conv3d(6, 6, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(6, 3), nn.Softmax(1))

    def forward(self, x):
        x = self.space(x[:, :, ::2])
        x = x + self.time(x) * self.excite(x)
        return self.head(functional.adaptive_avg_pool3d(x, 1).view(x.size(0), -1))


def export(module, path, opset=20, dynamic=True):
    axes = {"x": {0: "n", 2: "d", 3: "h", 4: "w"}} if dynamic else None
    example = (torch.zeros(1, 1, 8, 8, 8),)
    torch.onnx.export(module, example, path, dynamo=False, opset_version=opset, input_names=["x"], dynamic_axes=axes)
    return path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("network", [AttentionGate, VideoClassifier])
def test_dynamic_export(rng, tmp_path, network, opset):
    torch.manual_seed(0)
    graph = vx.load(export(module := network().eval(), tmp_path / "net.onnx", opset))
    for x in (normal(rng, 1, 1, 8, 8, 8), normal(rng, 2, 1, 7, 10, 13)):
        assert relative_error(graph(x), module(torch.tensor(x)).detach().numpy()) < 1e-5


@pytest.mark.filterwarnings("ignore")
def test_a_fixed_size_is_freed_on_request(rng, tmp_path):
    torch.manual_seed(0)
    layers = nn.Conv3d(1, 4, 3, 2, 1), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2), nn.Conv3d(4, 2, 1)
    path, x = (
        export(module := nn.Sequential(*layers), tmp_path / "net.onnx", dynamic=False),
        normal(rng, 2, 1, 5, 6, 12),
    )
    with pytest.raises(vx.ShapeError, match="any_size=True"):
        vx.load(path)(x)
    assert relative_error(vx.load(path, any_size=True)(x), module(torch.tensor(x)).detach().numpy()) < 1e-5
