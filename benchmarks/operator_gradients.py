"""The gradients of pooling, resizing and ROI operators, beside PyTorch's. Only the backward pass is timed."""

import statistics
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import voxelith as vx
from benchmarks.operators import LARGE, SETTLE_SECONDS
from benchmarks.tables import heading, line


@dataclass(frozen=True)
class Gradient:
    name: str
    shape: tuple[int, ...]
    ours: Callable[..., Any]
    theirs: Callable[..., Any]


def _roi_cases(shape: tuple[int, ...]) -> list[Gradient]:
    """A hundred boxes, each a tenth to a half of the volume along each axis. PyTorch needs several calls for them."""
    rng, sizes = np.random.default_rng(0), np.array(shape[:1:-1])
    sides = rng.integers(sizes // 10, sizes // 2, (100, 3))
    corners = rng.integers(sizes - sides)
    boxes = np.column_stack([np.zeros(100), corners, corners + sides]).astype(np.float32)
    places = np.stack(np.meshgrid(*[(np.arange(14) + 0.5) / 14] * 3, indexing="ij")[::-1], -1)
    grid = (corners[:, None, None, None] + sides[:, None, None, None] * places) * 2 / sizes - 1

    def pooled(x: torch.Tensor) -> torch.Tensor:
        crops = (
            x[..., *map(slice, first[::-1], (first + side + 1)[::-1])]
            for first, side in zip(corners, sides, strict=True)
        )
        return torch.cat([F.adaptive_max_pool3d(crop, 7) for crop in crops])

    def aligned(x: torch.Tensor) -> torch.Tensor:
        samples = F.grid_sample(
            x, torch.tensor(grid, dtype=x.dtype).view(1, -1, 14, 14, 3), "bilinear", "border", False
        )
        return F.avg_pool3d(samples, 2)[0].unflatten(1, (-1, 7)).transpose(0, 1)

    return [
        Gradient("gradient-roi_pool", shape, lambda x: vx.roi_pool(x, boxes, 7), pooled),
        Gradient(
            "gradient-roi_align", shape, lambda x: vx.roi_align(x, boxes, 7, sampling_ratio=2, aligned=True), aligned
        ),
    ]


def _sampling(shape: tuple[int, ...]) -> Gradient:
    axes = np.meshgrid(*(np.linspace(-1, 1, size, dtype=np.float32) for size in shape[2:]), indexing="ij")
    grid = np.stack(axes[::-1], -1)[None]
    grid = grid + 0.05 * np.sin(5 * grid[..., ::-1])
    theirs = partial(F.grid_sample, grid=torch.from_numpy(grid), align_corners=False)
    return Gradient("gradient-grid_sample", shape, lambda x: vx.grid_sample(x, grid), theirs)


GRADIENTS = [
    *(
        Gradient(f"gradient-{case.name}", case.shape, case.ours, case.theirs)
        for case in LARGE
        if "pool" in case.name or "resize" in case.name
    ),
    *_roi_cases((1, 64, 22, 30, 27)),
    _sampling((1, 4, 67, 91, 77)),
]


def report(cases: list[Gradient], threads: int, rounds: int) -> None:
    torch.set_num_threads(threads)
    print("\nMedian time of the backward pass in ms, with the channels first / last:\n")
    heading("case", "input", "Voxelith", "PyTorch", "speed-up over PyTorch's best")
    for case in cases:
        first = np.random.default_rng(0).standard_normal(case.shape, np.float32)
        ours, theirs = [], []
        for arrange in (np.ascontiguousarray, _channels_last):
            y, pullback = vx.vjp(lambda x, case=case: case.ours(x), x := arrange(first))
            ours.append(partial(pullback, dy := arrange(np.asarray(y))))
            result = case.theirs(tensor := torch.from_numpy(x).requires_grad_())
            theirs.append(partial(torch.autograd.grad, result, tensor, torch.from_numpy(dy), retain_graph=True))
            np.testing.assert_allclose(ours[-1]()[0], theirs[-1]()[0], rtol=1e-3, atol=1e-3, err_msg=case.name)
        times = [
            [time.sleep(SETTLE_SECONDS) or timeit.timeit(call, number=1) for call in ours + theirs]
            for _ in range(rounds)
        ]
        medians = list(map(statistics.median, zip(*times, strict=True)))
        pairs = (" / ".join(f"{1e3 * seconds:.1f}" for seconds in pair) for pair in (medians[:2], medians[2:]))
        ratios = " / ".join(f"{min(medians[2:]) / seconds:.1f}×" for seconds in medians[:2])
        line(case.name, "×".join(map(str, case.shape)), *pairs, ratios)


def _channels_last(x: np.ndarray) -> np.ndarray:
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)
