"""What a predictor costs beyond its network: for each call, for smooth borders, and for a folder."""

import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.cases import CASES, CORPUS
from benchmarks.tables import heading, line

_SMALL_SCAN, _COHORT = (96, 64, 96), 8
# The part of the head that is taken, and the spacing of the network's grid. The scan's own is half of that.
_HEADS = {
    "a head at 1 mm": (np.s_[:], 1),
    "a head at 2 mm": (np.s_[:], 2),
    "brain alone": (np.s_[80:176, 60:156, 70:166], 1),
}


def report(threads: int) -> None:
    if not CORPUS.is_dir():
        return print("\nThe predictor's rows need trained networks, since the borders between labels decide them.")
    with warnings.catch_warnings(action="ignore"), tempfile.TemporaryDirectory() as folder:
        _later_calls(threads)
        _smooth_borders(threads)
        _folder(Path(folder), threads)


def _medians(calls: Sequence[Callable[[], object]], rounds: int) -> list[float]:
    def seconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return list(map(statistics.median, zip(*[list(map(seconds, calls)) for _ in range(1 + rounds)][1:], strict=True)))


def _head() -> np.ndarray:
    import voxelith as vx

    return np.asarray(vx.read_volume(CORPUS / "volumes" / "t1_head_256.nii.gz"))


def _later_calls(threads: int) -> None:
    import voxelith as vx

    graph = vx.load(CORPUS / "models" / "deepbet_main.onnx")
    scan = np.array(_head()[tuple(slice(80, 80 + size) for size in _SMALL_SCAN)], np.float32)
    options = {"scale": "zscore", "threads": threads}
    bare, predictor = vx.compile(graph, threads=threads), vx.Predictor(graph, "labels", **options)
    times = _medians([lambda: bare(scan[None, None]), lambda: predictor(scan)], 100)
    times += _medians([lambda: vx.predict(graph, scan, "labels", **options)], 5)
    print("\ndeepbet_main with z-scores and labels, in ms:\n")
    heading("vx.compile", "a Predictor's later calls", "vx.predict")
    line(*(f"{1e3 * seconds:.1f} ({seconds / times[0]:.2f}×)" for seconds in times))


def _smooth_borders(threads: int) -> None:
    import voxelith as vx

    graph = vx.load(CORPUS / "models" / "meshnet21_atlas104.onnx")
    print("\nmeshnet21's 104 classes onto a grid twice as fine along each axis, in seconds:\n")
    heading("scan", "the network's labels", "restored as labels", "restored as scores", "added to the network's time")
    for name, (part, spacing) in _HEADS.items():
        head = vx.Volume(_head()[part], np.eye(4))
        coarse = vx.prepare(head, spacing=spacing)
        fine = vx.Volume(np.asarray(vx.prepare(head, spacing=spacing / 2), np.uint8), np.diag([spacing / 2] * 3 + [1]))
        runs = [
            (coarse.like(np.asarray(coarse)), {}),
            *((fine, {"spacing": spacing, "restore": kind}) for kind in ("labels", "scores")),
        ]
        predictor = partial(vx.Predictor, graph, "labels", scale="minmax", threads=threads)
        times = _medians(
            [partial(predictor(**options), scan) for scan, options in runs], 5 if coarse.grid[0] > 128 else 15
        )
        line(name, *(f"{seconds:.2f}" for seconds in times), f"{(times[2] - times[1]) / times[0]:.0%}")


def _folder(folder: Path, threads: int) -> None:
    import voxelith as vx

    (cases := folder / "cases").mkdir()
    for number in range(_COHORT):
        vx.write_volume(cases / f"{number}.nii.gz", vx.Volume(_head()[number:].astype(np.int16) * 9, np.eye(4)))
    model = next(case for case in CASES if case.name == "meshnet5").write_model(folder)

    def run(**options: object) -> None:
        vx.predict_folder(
            model, cases, folder / "out", "labels", scale="minmax", threads=threads, overwrite=True, **options
        )

    times = _medians([lambda: run(on_case=lambda _: None), run], 3)
    print(f"\nmeshnet5 on a folder of {_COHORT} heads in .nii.gz, in seconds for each:\n")
    heading("in turns", "overlapped")
    line(*(f"{seconds / _COHORT:.2f}" for seconds in times))
