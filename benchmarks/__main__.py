"""Measures each case on every engine, with the runs interleaved, and prints Markdown tables."""

import argparse
import os
import statistics
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import numpy as np

from benchmarks.cases import CASES, Case
from benchmarks.engines import ENGINES, OURS
from benchmarks.tables import heading, line
from benchmarks.worker import Worker

_SETTLE_SECONDS = 0.15  # Thread pools spin for a while after their work, which would slow the next engine.
_MOST_DISAGREEMENT = 2e-5  # relative L2: two engines, each within 1e-5 of the truth
_OUT_OF_THE_RACE = 2  # A peer this many times slower than the fastest is timed only once.
_PEERS = [name for name in ENGINES if name != OURS]


@dataclass(frozen=True)
class Row:
    case: Case
    seconds: dict[str, float]
    peak_bytes: dict[str, int]
    disagreement: float

    @property
    def speed_up(self) -> float:
        return min(self.seconds[name] for name in _PEERS) / self.seconds[OURS]


def measure(case: Case, threads: int, rounds: int) -> Row:
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = case.write_model(folder)
        workers, disagreement = {}, 0.0
        for name in ENGINES:
            workers[name] = Worker(name, case, model, threads)
            workers[name].warm_up(folder / ("ours.npy" if name == OURS else "theirs.npy"))
            if name != OURS:
                ours, theirs = np.load(folder / "ours.npy"), np.load(folder / "theirs.npy")
                error = (np.square(ours - theirs).sum(dtype=float) / np.square(theirs).sum(dtype=float)) ** 0.5
                if not error <= _MOST_DISAGREEMENT:
                    raise SystemExit(f"{case.name}: {OURS} and {name} disagree by {error:.1e}.")
                disagreement = max(disagreement, error)

    times: dict[str, list[float]] = {name: [] for name in ENGINES}
    running = list(ENGINES)
    for _ in range(rounds):
        for name in running:
            time.sleep(_SETTLE_SECONDS)
            times[name].append(workers[name].seconds())
        fastest = min(min(times[name]) for name in _PEERS)
        running = [name for name in running if name == OURS or min(times[name]) < _OUT_OF_THE_RACE * fastest]
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    return Row(case, medians, {name: worker.finish() for name, worker in workers.items()}, disagreement)


def main() -> None:
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # PyTorch then allocates in huge pages, as Voxelith does.
    # Imported here because each worker imports this module, and a peer's memory must not include Voxelith.
    from benchmarks import operators
    from benchmarks.ceilings import ceilings
    from voxelith.cpu import default_threads, host_target

    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="measure only the cases whose names contain one of these")
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--rounds", type=int, help="timed runs of each engine: by default 9, or 3 for a network")
    arguments = parser.parse_args()
    everything = CASES, operators.LARGE, operators.TINY
    cases, large, tiny = (
        [c for c in group if any(w in c.name for w in arguments.words or [""])] for group in everything
    )
    if not (cases or large or tiny):
        parser.error("no case matches. The cases are " + ", ".join(c.name for group in everything for c in group))

    operations, copied = ceilings(arguments.threads)
    print(", ".join(f"{name} {version(name)}" for name in ("voxelith", "torch", "onnxruntime", "openvino")))
    print(f"{arguments.threads} threads, {host_target().name}.", end=" ")
    print(f"Ceilings: FMA {operations / 1e9:.0f} GFLOP/s, copy {copied / 1e9:.1f} GB/s (read plus written).")
    if cases:
        report(cases, arguments.threads, arguments.rounds)
    if large:
        operators.report_large(large, arguments.threads, arguments.rounds or 9)
    if tiny:
        operators.report_tiny(tiny)


def report(cases: list[Case], threads: int, rounds: int | None) -> None:
    print("\nMedian time in ms:\n")
    heading("case", *ENGINES, "speed-up", "GFLOP/s as direct", "difference")
    rows = []
    for case in cases:
        rows.append(row := measure(case, threads, rounds or (3 if case.is_network else 9)))
        times = (f"{1e3 * seconds:.{1 if seconds < 0.1 else 0}f}" for seconds in row.seconds.values())
        rate = case.operations / row.seconds[OURS] / 1e9
        line(case.name, *times, f"{row.speed_up:.2f}×", f"{rate:.0f}", f"{row.disagreement:.0e}")
    if ratios := [row.speed_up for row in rows if not row.case.is_network]:
        print(f"\nLayers: geometric mean {statistics.geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×.")

    print("\nPeak resident size of the process in MiB:\n")
    heading("case", *ENGINES)
    for row in rows:
        line(row.case.name, *(size >> 20 for size in row.peak_bytes.values()))


if __name__ == "__main__":
    main()
