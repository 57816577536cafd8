"""Peak memory on large volumes, beside the two peers that take least. Each peer runs once."""

import tempfile
import warnings
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

from benchmarks import survey
from benchmarks.engines import HALF, OURS
from benchmarks.tables import heading, line
from benchmarks.worker import Worker

_PEERS = ("ONNX Runtime", "OpenVINO")


def report(seed: int, threads: int) -> None:
    print("\nPeak resident size of the process in MiB, its share of the leaner peer's, and Voxelith's time in s:\n")
    heading("case", OURS, HALF, *_PEERS, "share", "share, half", "time", "time, half")
    for case in survey.large_networks(seed):
        peaks, seconds = {}, {}
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            model = case.write_model(Path(folder))
            for name in (OURS, HALF, *_PEERS):
                try:
                    (worker := Worker(name, case, model, threads)).warm_up()
                    seconds[name] = 0 if name in _PEERS else worker.seconds()
                    peaks[name] = worker.finish()
                except BrokenProcessPool:  # It was killed for its memory.
                    if name not in _PEERS:
                        raise
        leanest = min((peaks[name] for name in _PEERS if name in peaks), default=float("nan"))
        sizes = (peaks.get(name, 0) >> 20 or "–" for name in (OURS, HALF, *_PEERS))
        shares, times = zip(*((f"{peaks[n] / leanest:.2f}", f"{seconds[n]:.1f}") for n in (OURS, HALF)), strict=True)
        line(case.name, *sizes, *shares, *times)
