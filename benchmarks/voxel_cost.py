"""How much a voxel's cost depends on the volume's size, in the dilated networks, where tiles fit worst."""

import math
import random
import tempfile
import timeit
import warnings
from functools import partial
from pathlib import Path

import numpy as np

import voxelith as vx
from benchmarks.cases import CASES
from benchmarks.tables import heading, line

_NETWORKS, _SIZES, _SIDES = ("meshnet11", "mindgrab"), 10, (90, 260)


def report(seed: int, threads: int, rounds: int) -> None:
    draw = random.Random(f"{seed} voxel cost")
    sizes = sorted((tuple(draw.randint(*_SIDES) for _ in range(3)) for _ in range(_SIZES)), key=math.prod)
    volumes = [np.random.default_rng(0).random((1, 1, *size), np.float32) for size in sizes]
    columns = []
    for case in (case for case in CASES if case.name in _NETWORKS):
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            run = vx.compile(vx.load(case.write_model(Path(folder))), threads)
        # The sizes take turns, so that a slow minute of the machine is not blamed on one. The first round compiles.
        seconds = [[timeit.timeit(partial(run, x), number=1) for x in volumes] for _ in range(1 + rounds)]
        columns.append(1e9 * np.min(seconds, axis=0) / [x.size for x in volumes])
    print("\nLeast time for a voxel, in ns:\n")
    heading("size", *_NETWORKS)
    for size, *costs in zip(sizes, *columns, strict=True):
        line("×".join(map(str, size)), *(f"{cost:.0f}" for cost in costs))
    line("dearest over cheapest", *(f"{max(column) / min(column):.2f}" for column in columns))
