"""Layers and networks on every engine."""

import math
import statistics
import tempfile
import time
import warnings
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from itertools import chain, groupby
from pathlib import Path

import numpy as np

import voxelith as vx
from benchmarks.cases import DEPTHWISE, Case
from benchmarks.engines import BFLOAT16, ENGINES, HALF, IN_16_BITS, OURS, has_bfloat16
from benchmarks.tables import heading, line
from benchmarks.worker import Worker

_SETTLE_SECONDS = 0.05  # Thread pools spin for a while after their work, which would slow the next engine.
_OUT_OF_THE_RACE = 1.5  # A peer this many times slower than the fastest is not timed again.
_LONG_SECONDS = 20  # A longer run varies little, and is timed once.
_MOST_DISAGREEMENT = 2e-5  # on a layer, in relative L2: two engines, each within 1e-5 of the truth
_MOST_NETWORK_DISAGREEMENT = 1e-4  # with the nearest peer. Some sum a norm's 256³ voxels in float32, and are 4e-2 off.
_PEERS = [name for name in reversed(ENGINES) if name != OURS]


@dataclass
class Row:
    case: Case
    operations: int  # of a direct convolution, at two for each multiply-add
    moved_bytes: int  # of the input and the output
    times: dict[str, list[float]] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    samples: dict[str, np.ndarray] = field(default_factory=dict)

    def seconds(self, engine: str) -> float:
        return statistics.median(self.times.get(engine) or [math.inf])

    @property
    def fastest_peer(self) -> float:
        return min(map(self.seconds, _PEERS))

    @property
    def speed_up(self) -> float:
        return self.fastest_peer / self.seconds(OURS)

    @property
    def differences(self) -> list[float]:
        return [self.difference(name) for name in _PEERS if name in self.samples]

    def difference(self, engine: str) -> float:
        ours, other = (self.samples[name].astype(float) for name in (OURS, engine))
        return float(np.linalg.norm(ours - other) / np.linalg.norm(other))

    def is_racing(self, engine: str) -> bool:
        return engine not in _PEERS or self.seconds(engine) < _OUT_OF_THE_RACE * self.fastest_peer


def measure(case: Case, threads: int, rounds: int) -> Row:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        graph = vx.load(model := case.write_model(Path(folder)))
        found = vx.inspect(graph, {graph.inputs[0].name: case.shape})
        row = Row(
            case, 2 * found["multiply_adds"], 4 * (math.prod(case.shape) + math.prod(found["outputs"][0]["shape"]))
        )
        (_in_turn if case.is_network else _interleaved)(row, model, threads, rounds)
    which, most = (min, _MOST_NETWORK_DISAGREEMENT) if case.is_network else (max, _MOST_DISAGREEMENT)
    if not which(row.differences) <= most:
        raise SystemExit(f"{case.name}: {OURS} and its peers disagree by {row.differences}.")
    return row


def _interleaved(row: Row, model: Path, threads: int, rounds: int) -> None:
    workers = {name: Worker(name, row.case, model, threads) for name in (OURS, *_PEERS)}
    row.samples = {name: worker.warm_up()[1] for name, worker in workers.items()}
    for turn in range(rounds):
        for name in [name for name in workers if turn < 2 or row.is_racing(name)]:
            time.sleep(_SETTLE_SECONDS)
            row.times.setdefault(name, []).append(workers[name].seconds())
    row.peak_bytes = {name: worker.finish() for name, worker in workers.items()}


def _in_turn(row: Row, model: Path, threads: int, rounds: int) -> None:
    """On a network the engines would not fit in memory together. One that is killed for its memory has no figures."""
    for name in (OURS, HALF, *_PEERS, *[BFLOAT16] * has_bfloat16()):
        worker = Worker(name, row.case, model, threads)
        try:
            first, row.samples[name] = worker.warm_up()
            row.times[name] = [first]
            if row.is_racing(name):
                row.times[name] = [worker.seconds() for _ in range(1 if first > _LONG_SECONDS else rounds)]
            row.peak_bytes[name] = worker.finish()
        except BrokenProcessPool:
            if name in (OURS, HALF):
                raise


def report(cases: list[Case], threads: int, rounds: int | None, ceilings: tuple[float, float]) -> list[Row]:
    rows = []
    for group, members in groupby(cases, lambda case: case.group):
        print(f"\nMedian time in ms, {group}:\n")
        heading(
            "case", *ENGINES, "speed-up", "of its ceiling" if group == DEPTHWISE else "GFLOP/s as direct", "difference"
        )
        for case in members:
            rows.append(row := measure(case, threads, rounds or (3 if case.is_network else 9)))
            least = max(row.operations / ceilings[0], row.moved_bytes / ceilings[1])
            rate = (
                f"{least / row.seconds(OURS):.0%}"
                if group == DEPTHWISE
                else f"{row.operations / row.seconds(OURS) / 1e9:.0f}"
            )
            times = (_milliseconds(row.seconds(name)) for name in ENGINES)
            line(case.name, *times, f"{row.speed_up:.2f}×", rate, f"{min(row.differences):.0e}")
        ratios = [row.speed_up for row in rows if row.case.group == group]
        print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×.")

    if networks := [row for row in rows if row.case.is_network]:
        print("\nPeak resident size of the process in MiB:\n")
        heading("case", HALF, *ENGINES, "share of the leanest peer's", "in half precision")
        for row in networks:
            leanest = min(row.peak_bytes.get(name, math.inf) for name in _PEERS)
            sizes = (row.peak_bytes.get(name, 0) >> 20 or "–" for name in (HALF, *ENGINES))
            line(row.case.name, *sizes, *(f"{row.peak_bytes[name] / leanest:.2f}" for name in (OURS, HALF)))
        _report_16_bits(networks)
    return rows


def _report_16_bits(rows: list[Row]) -> None:
    names = [name for name in IN_16_BITS if name in rows[0].times]
    print("\nIn 16 bits: the median time in ms, and the difference from Voxelith's exact result:\n")
    heading("case", OURS, *(cell for name in names for cell in (name, "difference")))
    for row in rows:
        figures = ((_milliseconds(row.seconds(name)), f"{row.difference(name):.0e}") for name in names)
        line(row.case.name, _milliseconds(row.seconds(OURS)), *chain(*figures))


def _milliseconds(seconds: float) -> str:
    return "–" if seconds == math.inf else f"{1e3 * seconds:.{1 if seconds < 0.1 else 0}f}"
