"""Voxelith against itself: with more threads, with more voxels, and from a new process."""

import compileall
import math
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks.cases import CASES, Case
from benchmarks.tables import heading, line
from benchmarks.worker import in_new_process, peak_bytes

_NETWORKS = {case.name: case for case in CASES}
# Each with a size, and one of ten times the voxels.
_SIZES = {"meshnet11": ((128, 128, 128), (320, 256, 256)), "nnU-Net": ((64, 128, 128), (160, 256, 256))}
_ROUNDS, _START_UPS = 5, 3


def report(threads: int) -> None:
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        folder = Path(name)
        models = {name: _NETWORKS[name].write_model(folder) for name in (*_SIZES, "meshnet21")}
        print("\nScaling:\n")
        heading("case", f"{threads} threads against one", "time for ten times the voxels")
        for name, sizes in _SIZES.items():
            line(name, *(f"{ratio:.2f}×" for ratio in in_new_process(_ratios, models[name], sizes, threads)))

        print("\nWhat nnU-Net's first result takes beyond a later one, in seconds:\n")
        compileall.compile_dir(Path(find_spec("voxelith").origin).parent, quiet=1)  # as installing it does
        heading("caches", "import", "load and compile", "first run", "in all", "a new size")
        for state in ("empty", "warm"):
            caches = (folder / f"cache{number}" for number in range(_START_UPS))
            rows = [in_new_process(_start_up, models["nnU-Net"], cache, threads) for cache in caches]
            columns = zip(*((*parts, sum(parts), resized) for *parts, resized in rows), strict=True)
            line(state, *(f"{statistics.median(column):.2f}" for column in columns))

        peak = in_new_process(_labels_peak, _NETWORKS["meshnet21"], models["meshnet21"], folder, threads)
        print(f"\nmeshnet21 from a NIfTI file to its labels: a peak of {peak / 2**30:.2f} GiB.")


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _volume(size: tuple[int, ...]) -> np.ndarray:
    return np.random.default_rng(0).random((1, 1, *size), np.float32)


def _ratios(model: Path, sizes: tuple[tuple[int, ...], ...], threads: int) -> tuple[float, float]:
    import voxelith as vx

    graph, (small, large) = vx.load(model), sizes
    assert math.prod(large) == 10 * math.prod(small)
    settings = [(1, small), (threads, small), (threads, large)]
    calls = [partial(vx.compile(graph, threads=count), _volume(size)) for count, size in settings]
    times = [list(map(_seconds, calls)) for _ in range(1 + _ROUNDS)][1:]
    alone, together, larger = map(statistics.median, zip(*times, strict=True))
    return alone / together, larger / together


def _start_up(model: Path, cache: Path, threads: int) -> list[float]:
    os.environ["VOXELITH_CACHE_DIR"] = str(cache)
    start = time.perf_counter()
    from voxelith import compile, load

    imported = time.perf_counter()
    run = compile(load(model), threads=threads)
    times = [imported - start, time.perf_counter() - imported]
    for size in ((128, 128, 128), (96, 128, 160)):
        first, *later = (_seconds(partial(run, x)) for x in [_volume(size)] * 4)
        times.append(first - statistics.median(later))
    return times


def _labels_peak(case: Case, model: Path, folder: Path, threads: int) -> int:
    import nibabel

    import voxelith as vx

    nibabel.save(nibabel.Nifti1Image((255 * case.input()[0, 0]).astype(np.uint8), np.eye(4)), folder / "scan.nii")
    vx.predict_file(model, folder / "scan.nii", folder / "labels.nii", "labels", scale="minmax", threads=threads)
    return peak_bytes()
