"""From file to file in a new process, as the command's users meet it, beside a plain script for each peer."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.cases import CORPUS
from benchmarks.tables import heading, line

_CASES = [("meshnet5_tissue", (256, 256, 256)), ("deepbet_bbox", (96, 64, 64))]
_PEERS = ("ONNX Runtime", "OpenVINO")
_ROUNDS = 3


def report(threads: int) -> None:
    if not CORPUS.is_dir():
        print("\nThe runs from file to file need the corpus: set VOXELITH_CORPUS.")
        return
    print(f"\nFrom file to file, the median of {_ROUNDS} new processes in seconds:\n")
    heading("case", "Voxelith", "with empty caches", *_PEERS, "speed-up", "same labels")
    for name, shape in _CASES:
        with tempfile.TemporaryDirectory() as folder:
            line(f"{name}, {' × '.join(map(str, shape))}", *_measure(name, shape, threads, Path(folder)))


def _measure(name: str, shape: tuple[int, ...], threads: int, folder: Path) -> list[str]:
    head, model = nibabel.load(CORPUS / "volumes" / "t1_head_256.nii.gz"), CORPUS / "models" / f"{name}.onnx"
    middle = tuple(slice((whole - n) // 2, (whole + n) // 2) for whole, n in zip(head.shape, shape, strict=True))
    nibabel.save(head.slicer[middle], scan := folder / "scan.nii.gz")
    results = {engine: folder / f"{engine}.nii.gz" for engine in ("Voxelith", *_PEERS)}
    script, ours = Path(__file__).with_name("plain_script.py"), Path(sys.executable).with_name("voxelith")
    commands = {peer: [sys.executable, script, peer, model, scan, results[peer], threads] for peer in _PEERS}
    commands["Voxelith"] = [ours, "run", model, scan, "-o", results["Voxelith"], "--overwrite", "--threads", threads]
    commands["Voxelith"] += ["--scale", "minmax", "--labels", "--any-size"]
    # The engines take turns, so that a change in the machine's speed meets all alike. The first round fills the caches.
    rounds = [{engine: seconds(words, folder) for engine, words in commands.items()} for _ in range(1 + _ROUNDS)]
    median = {engine: statistics.median(each[engine] for each in rounds[1:]) for engine in commands}
    labels = [np.asarray(nibabel.load(path).dataobj) for path in results.values()]
    times = median["Voxelith"], rounds[0]["Voxelith"], *map(median.get, _PEERS)
    speed_up = min(map(median.get, _PEERS)) / median["Voxelith"]
    return [*(f"{each:.2f}" for each in times), f"{speed_up:.2f}×", f"{np.mean(labels[0] == labels[1]):.4%}"]


def seconds(words: list[object], cache: Path) -> float:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    subprocess.run(
        list(map(str, words)), check=True, capture_output=True, env=environment | {"VOXELITH_CACHE_DIR": str(cache)}
    )
    return time.perf_counter() - start
