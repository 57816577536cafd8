"""Matrix products beside PyTorch's, in the shapes that networks on volumes have."""

import statistics
import time
import timeit
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

import voxelith as vx
from benchmarks.operators import SETTLE_SECONDS
from benchmarks.tables import heading, line


class Product(NamedTuple):
    name: str
    left: tuple[int, ...]
    right: tuple[int, ...]
    has_weights: bool  # The right one is the same at each call.


PRODUCTS = [
    Product("linear-48to192", (110592, 48), (48, 192), True),
    Product("linear-768to3072", (216, 768), (768, 3072), True),
    Product("linear-3072to768", (216, 3072), (3072, 768), True),
    Product("linear-batch-of-4", (4, 4096), (4096, 1024), True),
    Product("attention-scores", (96, 343, 16), (96, 16, 343), False),
    Product("attention-values", (12, 216, 216), (12, 216, 64), False),
    Product("square-1024", (1024, 1024), (1024, 1024), False),
    Product("long-inner-axis", (48, 110592), (110592, 192), False),
]


def report(cases: list[Product], threads: int, rounds: int) -> None:
    torch.set_num_threads(threads)
    print("\nMedian time of a matrix product, in ms:\n")
    heading("case", "shapes", "Voxelith", "PyTorch", "speed-up")
    for case in cases:
        rng = np.random.default_rng(0)
        a, b = (rng.standard_normal(shape, np.float32) for shape in (case.left, case.right))
        run = vx.compile(vx.Graph(vx.input("a") @ (b if case.has_weights else vx.input("b"))), threads)
        calls = partial(run, a, *[b] * (not case.has_weights)), partial(torch.matmul, *map(torch.from_numpy, (a, b)))
        ours, theirs = (np.asarray(call()) for call in calls)
        assert np.linalg.norm(ours - theirs) < 1e-5 * np.linalg.norm(theirs), case.name
        times = [], []
        for _ in range(rounds):
            for seconds, call in zip(times, calls, strict=True):
                time.sleep(SETTLE_SECONDS)
                seconds.append(timeit.timeit(call, number=3) / 3)
        ours, theirs = map(statistics.median, times)
        shapes = " by ".join("×".join(map(str, shape)) for shape in (case.left, case.right))
        line(case.name, shapes, f"{1e3 * ours:.1f}", f"{1e3 * theirs:.1f}", f"{theirs / ours:.1f}×")
