"""From file to file on a results folder, beside `nnUNetv2_predict`. Each run is a new process on all the cores."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
from nibabel.processing import resample_to_output

from benchmarks.cases import CORPUS
from benchmarks.nnunet.oracle import predicting, write_folder
from benchmarks.tables import heading, line
from tests.support import nnunet_plans as described

_ROUNDS = 3
_VOXELITH = str(Path(sys.executable).with_name("voxelith"))
# A child's peak starts at its parent's size, so a small process starts the command and measures it.
_MEASURING = """import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)"""


class Job(NamedTuple):
    name: str
    folder: Path
    cases: Path


class Cost(NamedTuple):
    seconds: float
    peak_bytes: float


def body_model(root: Path, classes: int, spacing: float = 2.2) -> Path:
    """A network of the size that nnU-Net plans for a body CT, with one fold and no mirroring."""
    network = described.architecture((32, 64, 128, 256, 320, 320))
    configuration = described.configuration([128] * 3, [spacing] * 3, ["CT"], architecture=network)
    labels = {"background": 0} | {f"organ {value}": value for value in range(1, classes)}
    return write_folder(
        root, "3d_fullres", described.plans({"3d_fullres": configuration}), described.dataset(1, labels)
    )


def body_scan(folder: Path, spacing: Sequence[float]) -> Path:
    """Return a folder with the corpus's body CT at this spacing as its one case."""
    scan = resample_to_output(nibabel.load(CORPUS / "body_ct" / "ct_3mm.nii.gz"), spacing, order=1, mode="nearest")
    folder.mkdir(parents=True)
    nibabel.save(nibabel.Nifti1Image(scan.get_fdata().round().astype(np.int16), scan.affine), folder / "ct_0000.nii.gz")
    return folder


def jobs(root: Path) -> Iterator[Job]:
    cases = body_scan(root / "body", (1.2, 1.2, 2))
    for classes in (40, 118):
        yield Job(f"body CT, {classes} classes", body_model(root / str(classes), classes), cases)
    (trained,) = (CORPUS / "nnunet").glob("*/*__3d_fullres")
    yield Job("20 hippocampus scans", trained, CORPUS / "hippocampus" / "imagesTs")


def measure(words: Sequence[object], environment: dict[str, str]) -> Cost:
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    done = subprocess.run([sys.executable, "-c", _MEASURING, *map(str, words)], env=environment, capture_output=True)
    if done.returncode:
        raise RuntimeError(done.stderr.decode())
    return Cost(*map(float, done.stdout.split()))


def equal_foreground(first: Path, second: Path) -> float:
    """Return the share of equal labels among the voxels that either of two folders of results labels."""
    equal = total = 0
    for path in second.glob("*.nii.gz"):
        a, b = (np.asarray(nibabel.load(folder / path.name).dataobj) for folder in (first, second))
        equal, total = equal + np.sum((a == b) & (a > 0)), total + np.sum((a > 0) | (b > 0))
    return equal / total


def _compare(job: Job, scratch: Path) -> None:
    ours, theirs = scratch / "ours", scratch / "theirs"
    words = [_VOXELITH, "run", job.folder, job.cases, "-o", ours, "--overwrite", "--threads", os.cpu_count()]
    environment = dict(os.environ, VOXELITH_CACHE_DIR=str(scratch / "cache"))
    cold, first = measure(words, environment), measure(words, environment)
    peer = measure(*predicting(job.folder, job.cases, theirs))  # It takes minutes, so it runs once, in between.
    warm = Cost(
        *map(statistics.median, zip(first, *(measure(words, environment) for _ in range(_ROUNDS - 1)), strict=True))
    )
    times = f"{warm.seconds:.1f}", f"{cold.seconds:.1f}", f"{peer.seconds:.1f}", f"{peer.seconds / warm.seconds:.1f}×"
    sizes = (f"{cost.peak_bytes / 1e9:.2f}" for cost in (warm, cold, peer))
    line(job.name, *times, *sizes, f"{equal_foreground(ours, theirs):.2%}")


def _large_scan(root: Path) -> None:
    """A scan of 512 × 512 × 600 voxels under a budget, which nnU-Net's 118 scores alone would exceed tenfold."""
    small = nibabel.load(CORPUS / "body_ct" / "ct_3mm.nii.gz")
    places = [np.arange(new) * old // new for new, old in zip((512, 512, 600), small.shape, strict=True)]
    voxels = np.asarray(small.dataobj, np.int16)[np.ix_(*places)]
    nibabel.save(nibabel.Nifti1Image(voxels, np.diag([0.8, 0.8, 1, 1])), root / "large.nii.gz")
    words = [
        _VOXELITH,
        "run",
        body_model(root / "large", 118, 1.5),
        root / "large.nii.gz",
        "-o",
        root / "labels.nii.gz",
    ]
    cost = measure([*words, "--memory", "3GB"], dict(os.environ))
    print(
        f"\n512 × 512 × 600 voxels of 0.8 × 0.8 × 1 mm, 118 classes at 1.5 mm, --memory 3GB: {cost.seconds:.0f} s and "
        f"{cost.peak_bytes / 1e9:.2f} GB."
    )


def report(words: Sequence[str]) -> None:
    if not CORPUS.is_dir():
        print("The runs from file to file need the corpus: set VOXELITH_CORPUS.")
        return
    print(f"From file to file, in seconds and GB. Voxelith's are the median of {_ROUNDS} new processes.\n")
    cold = "with empty caches"
    heading("job", "Voxelith", cold, "nnU-Net", "speed-up", "peak", cold, "nnU-Net's peak", "equal foreground")
    with tempfile.TemporaryDirectory() as root:
        for job in jobs(Path(root)):
            if not words or any(word in job.name for word in words):
                _compare(job, Path(tempfile.mkdtemp(dir=root)))
        if not words or "large" in words:
            _large_scan(Path(root))
