"""Random runs of the command, each in the smallest budget that its refusal names, stay within that budget."""

import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import zarr

import voxelith as vx
from tests.end_to_end.stress.harness import PATIENCE, scaled
from tests.support.helpers import normal
from tests.support.systems import needs_peak
from voxelith.runtime.budget import parse_bytes

pytestmark = needs_peak

COMMAND = """
import atexit
from voxelith.__main__ import main
from voxelith.system.limits import highest_resident_bytes
atexit.register(lambda: print(highest_resident_bytes()))
main()
"""
INPUTS = [".nii", ".nii.gz", ".mgz", ".nrrd", ".mha", ".tif", ".npy", ".zarr", "one chunk"]
OUTPUTS = [".nii", ".nii.gz", ".mgz", ".nrrd", ".mha", ".ome.tif", ".npy", ".zarr", ".ome.zarr"]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def network(rng, classes):
    def layer(x, filters, size=3, **options):
        return vx.conv(
            x, normal(rng, filters, x.shape[1], *[size] * rank) / (x.shape[1] * size**rank) ** 0.5, **options
        )

    kind, rank = pick(rng, "shallow", "dilated", "normed", "wide", "strided"), pick(rng, 3, 3, 3, 2)
    x = vx.input("x", (None, 1, *[None] * rank))
    if kind == "wide":
        y = vx.relu(layer(x, 64, stride=2, padding=1))
        y = vx.relu(vx.conv_transpose(y, normal(rng, 64, 8, *[2] * rank) / 10, stride=2))
    else:
        y = layer(x, 8, padding=1, stride=2 if kind == "strided" else 1)
        y = vx.relu(vx.instance_norm(y) if kind == "normed" else y)
        y = y if kind == "shallow" else vx.relu(layer(y, 8, padding=4, dilation=4))
    return vx.Graph(layer(y, classes, 1))


def save_scan(rng, folder, voxels):
    sides = rng.uniform(1, pick(rng, 2, 2, 8), 3)
    shape = [2 * max(round(side * (voxels / sides.prod()) ** (1 / 3) / 2), 4) for side in sides]
    data, kind = rng.integers(200, size=shape, dtype="u1").astype(pick(rng, "u1", "i2", "f4")), pick(rng, *INPUTS)
    if kind == "one chunk":
        zarr.create_array(path := folder / "in.zarr", data=data, chunks=data.shape)
    else:
        vx.write_volume(path := folder / f"in{kind}", vx.Volume(data, np.eye(4)))
    return [path, "--input-spacing", "1", "--input-orient", "RAS"]


def random_arguments(rng, folder):
    classes, output = pick(rng, 1, 2, 5, 33, 104), pick(rng, "--labels", "--labels", "--probabilities", "--raw")
    network(rng, classes).save(folder / "model.onnx")
    voxels = min(rng.uniform(2e5, 6e6), (2e8 if output == "--labels" else 4e7) / classes)
    words = ["model.onnx", *save_scan(rng, folder, voxels), output, "-o", "out" + pick(rng, *OUTPUTS)]
    optional = [
        ["--scale", pick(rng, "minmax", "zscore", "percentile:1,99,clip")],
        ["--spacing", pick(rng, 0.9, 1.3, 2), "--interpolation", pick(rng, "nearest", "linear", "cubic")],
        ["--orient", pick(rng, "LIA", "PSR")],
        ["--size", pick(rng, 32, 64)],
        ["--window", 48, "--blend", "gaussian"],
        ["--report", "report.json"],
        ["--preview", "preview.png"],
        ["--restore", "scores"],
        ["--crop", "nonzero"],
        ["--mask", words[1]],
        {
            "--labels": ["--largest-component", "--fill-holes"],
            "--probabilities": ["--dtype", "float16"],
            "--raw": ["--dtype", "int16"],
        }[output],
    ]
    if rng.random() < 0.2:  # The scan is the mask, so it cannot be one as a series.
        optional.remove(["--mask", words[1]])
        scan = np.asarray(vx.read_volume(words[1]))[:, :, : max(vx.read_volume(words[1]).grid[2] // 6 * 2, 2)]
        vx.write_volume(folder / "series.nii.gz", vx.Volume(np.stack([scan[None]] * 3), np.eye(4)))
        words[1:2] = ["series.nii.gz", "--frame", "all"]
    return words + [word for flags in optional if rng.random() < 0.3 for word in flags]


def run(folder, words, memory):
    command = [sys.executable, "-c", COMMAND, "run", *map(str, words), "--memory", memory]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=PATIENCE)
    return done.returncode, done.stderr, int(done.stdout or 0)


@pytest.mark.parametrize("seed", range(scaled(2, 200)))
@pytest.mark.one_in(2)
def test_a_random_run_keeps_to_its_smallest_budget(seed, tmp_path):
    words = random_arguments(np.random.default_rng(seed), tmp_path)
    _, said, _ = run(tmp_path, words, "1MB")
    least = re.search(r"would do is (\S+B)\.", said)
    assert least, (words, said)
    code, said, peak = run(tmp_path, words, least[1])
    assert code == 0 and peak <= parse_bytes(least[1]), (" ".join(map(str, words)), least[1], peak, said)
    for path in tmp_path.iterdir():  # Two hundred results would fill a disk.
        shutil.rmtree(path) if path.is_dir() else path.unlink()
