"""How the time of whole networks falls with more threads, and how the peers do with all of them."""

import statistics
import tempfile
import timeit
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import voxelith as vx
from benchmarks import convolutions
from benchmarks.cases import CASES, Case
from benchmarks.engines import ENGINES
from benchmarks.tables import heading, line

_SIZES = {"meshnet11": (150, 181, 163), "nnU-Net": (128, 128, 128)}
_ROUNDS = 3


def report(threads: int) -> None:
    cases = [replace(case, shape=(1, 1, *_SIZES[case.name])) for case in CASES if case.name in _SIZES]
    counts = sorted({threads, *(1 << power for power in range(threads.bit_length()))})
    print("\nMedian time in ms by the number of threads, and the gain over one:\n")
    heading("case", *map(str, counts))
    for case in cases:
        times = _seconds(case, counts)
        line(case.name, *(f"{1e3 * seconds:.0f} ({times[0] / seconds:.1f}×)" for seconds in times))
    print(f"\nMedian time in ms on {threads} threads:\n")
    heading("case", *ENGINES, "speed-up")
    for case in cases:
        row = convolutions.measure(case, threads, _ROUNDS)
        line(case.name, *(f"{1e3 * row.seconds(name):.0f}" for name in ENGINES), f"{row.speed_up:.2f}×")


def _seconds(case: Case, counts: list[int]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        graph, x = vx.load(case.write_model(Path(folder))), case.input()
    runs = (partial(vx.compile(graph, threads=count), x) for count in counts)
    return [statistics.median(timeit.repeat(run, number=1, repeat=1 + _ROUNDS)[1:]) for run in runs]
