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
from benchmarks.simulation import simulate
from benchmarks.tables import heading, line

_SIZES = {"meshnet11": (150, 181, 163), "nnU-Net": (128, 128, 128)}
_ROUNDS = 3
_TOO_MANY = 64  # threads, for the cores of most machines
_SIMULATED_CORES = (16, 64)
_CASES = [replace(case, shape=(1, 1, *_SIZES[case.name])) for case in CASES if case.name in _SIZES]


def report_simulation(_: int) -> None:
    print("\nSimulated efficiency by the number of cores, memory bandwidth aside:\n")
    heading("case", *map(str, _SIMULATED_CORES))
    for case in _CASES:
        graph, x = _graph(case), case.input()
        (alone, _), runs = simulate(graph, x, 1), {cores: simulate(graph, x, cores) for cores in _SIMULATED_CORES}
        # Finer tasks may add work. If they seem to save some, the machine has sped up meanwhile.
        line(case.name, *(f"{min(alone, work) / cores / elapsed:.0%}" for cores, (work, elapsed) in runs.items()))


def report(threads: int) -> None:
    counts = sorted({threads, *(1 << power for power in range(threads.bit_length())), _TOO_MANY})
    print("\nMedian time in ms by the number of threads, and the gain over one:\n")
    heading("case", *map(str, counts))
    for case in _CASES:
        times = _seconds(case, counts)
        line(case.name, *(f"{1e3 * seconds:.0f} ({times[0] / seconds:.2f}×)" for seconds in times))
    print(f"\nMedian time in ms on {threads} threads:\n")
    heading("case", *ENGINES, "speed-up")
    for case in _CASES:
        row = convolutions.measure(case, threads, _ROUNDS)
        line(case.name, *(f"{1e3 * row.seconds(name):.0f}" for name in ENGINES), f"{row.speed_up:.2f}×")


def _graph(case: Case) -> vx.Graph:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        return vx.load(case.write_model(Path(folder)))


def _seconds(case: Case, counts: list[int]) -> list[float]:
    """The counts take turns, so that a change in the machine's speed meets all alike."""
    graph, x = _graph(case), case.input()
    runs = [partial(vx.compile(graph, threads=count), x) for count in counts]
    rounds = [[timeit.timeit(run, number=1) for run in runs] for _ in range(1 + _ROUNDS)]
    return list(map(statistics.median, zip(*rounds[1:], strict=True)))
