"""What users stored in format version 4 opens whole. See `released/README.md`."""

from pathlib import Path

import numpy as np

import voxelith as vx

STORED = Path(__file__).parents[1] / "released" / "4"


def test_a_model_keeps_its_constants_out_of_training():
    model = vx.load(STORED / "model.onnx")
    assert model.frozen == {"ones", "zeros"}
    gradients = vx.grad(vx.Graph(vx.sum(vx.relu(model(vx.input("x"))))))(np.arange(8, dtype="f").reshape(1, 1, 2, 2, 2))
    assert list(gradients) == ["w"]
