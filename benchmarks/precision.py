"""What half precision changes in the results of the corpus's trained models."""

import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import voxelith as vx
from benchmarks.cases import CORPUS
from benchmarks.tables import heading, line

_SAMPLED = np.s_[..., ::3, ::3, ::3]


def _inputs() -> Iterator[tuple[str, np.ndarray]]:
    """Yield each model's name, and the head scaled about as its authors do."""
    head = np.asarray(vx.read_volume(CORPUS / "volumes" / "t1_head_256.nii.gz"), np.float32)
    unit, (low, high) = (head - head.min()) / np.ptp(head), np.percentile(head, [5, 95])
    yield "meshnet5_tissue_published", unit.T
    for name in ("meshnet5_tissue", "meshnet11_tissue", "meshnet21_atlas104", "mindgrab"):
        yield name, unit
    for name in ("meshnet20_tissue", "meshnet30_subcortical18"):
        yield name, (head - low) / (high - low)
    ras = head.transpose(0, 2, 1)[::-1, :, ::-1]
    clipped = np.clip(ras / np.percentile(ras, 99.5), 0, 1)
    standard = 0.226 * (clipped - clipped.mean()) / clipped.std() + 0.449
    yield "deepbet_bbox", standard[1::2, 1::2, 1::2]
    yield "deepbet_main", standard
    bright = ras[ras > ras.mean()]
    yield "highres3dnet_parcellation", ((ras - bright.mean()) / bright.std())[64:192, 64:192, 80:208]


def report(threads: int) -> None:
    if not CORPUS.is_dir():
        return print("\nThe precision benchmark needs the corpus.")
    print("\nHalf precision against exact precision:\n")
    heading("model", "labels kept", "relative error of the scores")
    with warnings.catch_warnings(action="error", category=vx.PrecisionWarning):
        for name, volume in _inputs():
            graph, x = vx.load(CORPUS / "models" / f"{name}.onnx"), np.ascontiguousarray(volume, np.float32)[None, None]
            (scores,) = graph.outputs
            both = vx.Graph([vx.argmax(scores, 1), scores[_SAMPLED]])
            (labels, exact), (rough, half) = (vx.compile(both, threads, precision=p)(x) for p in ("exact", "half"))
            error = np.linalg.norm(half.astype(float) - exact) / np.linalg.norm(exact.astype(float))
            line(name, f"{np.mean(labels == rough):.4%}", f"{error:.1e}")
        _report_hippocampus(threads)


def _report_hippocampus(threads: int) -> None:
    model, data, labels = next((CORPUS / "nnunet").glob("*/*")), CORPUS / "hippocampus", {}
    truth = sorted((data / "labelsTs").iterdir())
    with tempfile.TemporaryDirectory() as folder:
        for precision in ("exact", "half"):
            vx.predict_folder(
                model, data / "imagesTs", out := Path(folder, precision), threads=threads, precision=precision
            )
            labels[precision] = [np.array(vx.read_volume(out / path.name)) for path in truth]
    true = [np.asarray(vx.read_volume(path)) for path in truth]
    kept = np.concatenate([np.ravel(a == b) for a, b in zip(*labels.values(), strict=True)]).mean()
    dice = {
        name: np.mean([_dice(a == c, b == c) for a, b in zip(found, true, strict=True) for c in (1, 2)])
        for name, found in labels.items()
    }
    print(
        f"\nHippocampus: {kept:.4%} of the labels kept. Mean Dice {dice['exact']:.5f} exact, {dice['half']:.5f} half."
    )


def _dice(a: np.ndarray, b: np.ndarray) -> float:
    return 2 * np.sum(a & b) / (a.sum() + b.sum())
