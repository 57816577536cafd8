"""Triton is installed, and there is no GPU to use."""

import os
import subprocess
import sys

import numpy as np
import pytest

import voxelith as vx

# `make test-gpu` does without the packages of the command line.
nibabel = pytest.importorskip("nibabel")
pytest.importorskip("typer")


def test_the_command_never_falls_back_to_the_cpu(tmp_path):
    vx.Graph(vx.relu(vx.input("x"))).save(tmp_path / "relu.onnx")
    nibabel.save(nibabel.Nifti1Image(np.ones((4, 4, 4), np.float32), np.eye(4)), tmp_path / "ones.nii")
    command = [sys.executable, "-c", "from voxelith.cli import app; app()", "run", "--device", "cuda"]
    files = [tmp_path / "relu.onnx", tmp_path / "ones.nii", "-o", tmp_path / "never.nii"]
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0", "COLUMNS": "300"}
    done = subprocess.run([*command, *files], capture_output=True, text=True, env=hidden)
    assert done.returncode == 1 and "is not available" in done.stderr and not (tmp_path / "never.nii").exists()
