"""The resident size of a real process stays inside its budget, with an empty kernel cache."""

import os
import re
import subprocess
import sys

import nibabel
import numpy as np
import pytest

from tests.support.helpers import normal
from tests.support.small_networks import dilated, unet
from tests.support.systems import WINE_BYTES, needs_peak
from voxelith.runtime.budget import parse_bytes

pytestmark = needs_peak

PEAK = """
import atexit
from voxelith.system.limits import highest_resident_bytes
atexit.register(lambda: print(highest_resident_bytes()))
"""


@pytest.fixture
def python(tmp_path):
    def run(script, *arguments):
        environment = os.environ | {"VOXELITH_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-c", PEAK + script, *map(str, arguments)]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return int(result.stdout), result.stderr

    return run


@pytest.fixture
def voxelith(python):
    return lambda *arguments: python("from voxelith.cli import app; app()", "run", *arguments)


@pytest.mark.parametrize(("name", "memory"), [("meshnet21_atlas104", "1.5GB"), ("mindgrab", "1GB")])
@pytest.mark.thorough
def test_trained_networks_on_the_scan(corpus, tmp_path, voxelith, name, memory):
    model, scan = corpus / "models" / f"{name}.onnx", corpus / "volumes" / "t1_head_256.nii.gz"
    peak, said = voxelith(model, scan, "-o", "out.nii", "--scale", "minmax", "--labels", "--memory", memory)
    assert peak <= parse_bytes(memory) and "exact tiles" in said
    labels = np.asarray(nibabel.load(tmp_path / "out.nii").dataobj)
    assert np.mean(labels == np.load(corpus / "expected" / f"{name}.npz")["labels"]) >= 0.9999


@pytest.mark.parametrize("flags", [(), ("--window", "64", "--blend", "gaussian")])
@pytest.mark.thorough
def test_the_smallest_budget_does_for_files_that_do_not_fit_it(rng, tmp_path, voxelith, flags):
    unet(rng, norm=True).save(tmp_path / "model.onnx")
    nibabel.save(
        nibabel.Nifti1Image(rng.integers(2, size=(192, 192, 256)).astype(float), np.eye(4)), tmp_path / "in.nii.gz"
    )
    command = [
        "model.onnx",
        "in.nii.gz",
        "-o",
        "out.nii",
        "--scale",
        "minmax",
        "--preview",
        "out.png",
        *flags,
        "--memory",
    ]
    least = smallest_budget(voxelith(*command, "10MB")[1])
    peak, said = voxelith(*command, least)
    assert "Wrote" in said and peak <= parse_bytes(least)


def test_a_preview_of_wide_planes(rng, tmp_path, voxelith):
    dilated(rng, (1,)).save(tmp_path / "model.onnx")
    nibabel.save(nibabel.Nifti1Image(rng.integers(9, size=(2, 3000, 3000), dtype="u1"), np.eye(4)), tmp_path / "in.nii")
    memory = 400_000_000 + WINE_BYTES
    peak, said = voxelith(
        "model.onnx", "in.nii", "-o", "out.nii", "--labels", "--preview", "out.png", "--memory", memory
    )
    assert "Wrote" in said and peak <= memory


def test_memory_maps_larger_than_the_budget(rng, tmp_path, python):
    dilated(rng, (1,)).save(tmp_path / "model.onnx")
    np.save(tmp_path / "in.npy", np.broadcast_to(normal(rng, 320), (320, 320, 320)))
    memory = 350_000_000 + WINE_BYTES
    script = f"""
import numpy as np, voxelith as vx
out = np.lib.format.open_memmap("out.npy", "w+", np.float32, (3, 320, 320, 320))
vx.predict(vx.load("model.onnx"), np.load("in.npy", "r"), out=out, memory={memory})
"""
    peak, said = python(script)
    assert not said and peak <= memory < WINE_BYTES + (tmp_path / "out.npy").stat().st_size
    assert np.load(tmp_path / "out.npy", "r")[:, -1, -1].any()


def smallest_budget(refusal):
    return max(re.findall(r"would do is (\S+B)\.", refusal), key=parse_bytes)


@pytest.mark.parametrize("out", ["None", "np.empty((32, 120, 120, 120), np.float32)"])
@pytest.mark.one_in(2)
def test_a_result_that_is_turned_back_counts(python, out):
    script = f"""
import sys, numpy as np, voxelith as vx
graph = vx.Graph(vx.conv(vx.input("x", (1, 1, None, None, None)), np.ones((32, 1, 1, 1, 1), np.float32)))
volume = vx.Volume(np.ones((120, 120, 120), np.float32), np.diag([-1.0, -1, 1, 1]))
vx.predict(graph, volume, memory=sys.argv[1], orient="RAS", out={out})
"""
    least = smallest_budget(python(script, "1MB")[1])
    peak, said = python(script, least)
    assert not said and peak <= parse_bytes(least)


@pytest.mark.thorough
def test_the_smallest_budget_does_for_every_case_of_a_folder(rng, tmp_path, voxelith):
    dilated(rng, width=16).save(tmp_path / "model.onnx")
    (tmp_path / "in").mkdir()
    for name in "abc":
        np.save(tmp_path / "in" / f"{name}.npy", normal(rng, 48, 48, 48))
    command = ["model.onnx", "in", "-o", "out", "--labels", "--overwrite", "--memory"]
    voxelith(*command, "1MB")  # From now on the model comes from the cache, which takes less memory.
    least = smallest_budget(voxelith(*command, "1MB")[1])
    peak, said = voxelith(*command, least)
    assert len(list((tmp_path / "out").glob("?.*"))) == 3 and peak <= parse_bytes(least), said
