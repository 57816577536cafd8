"""Volumes larger than the memory that they are given, and sliding windows beside MONAI's."""

import math
import statistics
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.cases import CASES, Case
from benchmarks.engines import pytorch
from benchmarks.tables import heading, line
from benchmarks.worker import in_new_process, peak_bytes

_NETWORKS = {case.name: case for case in CASES}
# A network, the volume's edge, and the budget.
_TILED = [
    ("meshnet5", 256, None),
    ("meshnet5", 1024, "2GB"),
    ("meshnet21", 256, None),
    ("meshnet21", 256, "1.5GB"),
    ("mindgrab", 256, None),
    ("mindgrab", 256, "1GB"),
    ("nnU-Net", 256, "2GB"),
]
_WINDOW, _VOLUME = 128, 256


def report_tiles(threads: int) -> None:
    print("\nFrom a Zarr array of bytes to one of labels, with the kernels in the cache:\n")
    heading("case", "budget", "stages", "tiles", "work", "scratch GB", "peak GB", "seconds", "ns a voxel")
    with tempfile.TemporaryDirectory() as name, warnings.catch_warnings(action="ignore"):
        folder, ratios = Path(name), []
        for network, edge, memory in _TILED:
            model, source = _NETWORKS[network].write_model(folder), _write_volume(folder, edge)
            bare = []
            for _ in range(2):
                seconds, peak, plan = in_new_process(_tiled, model, source, memory, threads)
                bare += [in_new_process(_bare_rate, model, threads)] if edge > _VOLUME else []
            if bare:  # It is timed just before the run that counts, and just after.
                ratio = seconds / edge**3 / statistics.mean(bare)
                ratios.append(f"{network} at {edge}³ takes {ratio:.2f}× as long a voxel as vx.compile at {_VOLUME}³.")
            tiles = sum(stage.tiles for stage in plan.stages)
            figures = f"{plan.work:.2f}×", f"{plan.scratch_bytes / 1e9:.1f}", f"{peak / 1e9:.2f}", f"{seconds:.1f}"
            rate = f"{1e9 * seconds / edge**3:.0f}"
            line(f"{network}, {edge}³", memory or "none", len(plan.stages), tiles, *figures, rate)
    print("", *ratios, sep="\n")


def _bare_rate(model: Path, threads: int) -> float:
    """Return the seconds for each voxel that a compiled network takes, warm and in one piece."""
    import voxelith as vx

    graph, x = vx.load(model), np.random.default_rng(0).random((1, 1, *[_VOLUME] * 3), np.float32)
    run, times = vx.compile(graph, threads=threads), []
    for _ in range(10):
        start = time.perf_counter()
        run(x)
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) / x.size


def _write_volume(folder: Path, edge: int) -> Path:
    import zarr

    if not (path := folder / f"{edge}.zarr").exists():
        array, rng = (
            zarr.create_array(path, shape=(edge,) * 3, dtype="uint8", chunks=(128,) * 3),
            np.random.default_rng(0),
        )
        for start in range(0, edge, 128):
            array[start : start + 128] = rng.integers(256, size=(128, edge, edge), dtype=np.uint8)
    return path


def _tiled(model: Path, source: Path, memory: str | None, threads: int) -> tuple:
    import nibabel  # noqa: F401
    import zarr  # noqa: F401

    import voxelith as vx

    graph, plans, start = vx.load(model), [], time.perf_counter()
    options = {"scale": "minmax", "memory": memory, "threads": threads, "on_plan": plans.append, "overwrite": True}
    vx.predict_file(graph, source, source.with_name("labels.zarr"), "labels", **options)
    return time.perf_counter() - start, peak_bytes(), plans[0]


def report_windows(threads: int) -> None:
    print(f"\nLabels from nnU-Net in Gaussian windows of {_WINDOW}³ over {_VOLUME}³, in seconds and peak GB:\n")
    heading("classes", "Voxelith", "MONAI", "speed-up", "share of the memory", "equal labels")
    for classes in (3, 32):
        case = Case("windows", f"nnU-Net-{classes}", (1, 1, *[_VOLUME] * 3), "NnUNet", {"classes": classes})
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            ours = in_new_process(_our_windows, case, case.write_model(Path(folder)), threads)
        peer = in_new_process(_monai_windows, case, in_new_process(_prefers_channels_last, case, threads), threads)
        cells = (f"{seconds:.1f}, {peak / 1e9:.2f}" for seconds, peak, _ in (ours, peer))
        equal = math.floor(1e6 * np.mean(ours[2] == peer[2])) / 1e4
        line(classes, *cells, f"{peer[0] / ours[0]:.2f}×", f"{ours[1] / peer[1]:.0%}", f"{equal}%")


def _prefers_channels_last(case: Case, threads: int) -> bool:
    window, seconds = replace(case, shape=(1, 1, *[_WINDOW] * 3)), {}
    for channels_last in (False, True):
        run, start = pytorch(window, Path(), threads, channels_last), time.perf_counter()
        run()
        seconds[channels_last] = time.perf_counter() - start
    return seconds[True] < seconds[False]


def _our_windows(case: Case, model: Path, threads: int) -> tuple:
    import voxelith as vx

    graph, volume, start = vx.load(model), case.input()[0], time.perf_counter()
    labels = vx.predict(graph, volume, "labels", window=_WINDOW, blend="gaussian", threads=threads)
    return time.perf_counter() - start, peak_bytes(), labels


def _monai_windows(case: Case, channels_last: bool, threads: int) -> tuple:
    import torch
    from monai.inferers import sliding_window_inference

    torch.set_num_threads(threads)
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    module, volume, start = case.module().to(memory_format=layout), torch.from_numpy(case.input()), time.perf_counter()
    with torch.inference_mode():
        scores = sliding_window_inference(volume, [_WINDOW] * 3, 1, module, mode="gaussian")
        labels = scores[0].argmax(0).to(torch.uint8).numpy()
    return time.perf_counter() - start, peak_bytes(), labels
