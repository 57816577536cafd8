"""Trains a U-Net from scratch on real scans through `accelerate`, and scores it on others.

The data is Task04 of the Medical Segmentation Decathlon (Antonelli et al., Nature Communications 2022), scanned and
labelled at Vanderbilt University Medical Center, under CC BY-SA 4.0: 100 crops of MRI to train on, and 20 to test on.
"""

import copy
import statistics
import time
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import voxelith as vx
from benchmarks.cases import CORPUS
from benchmarks.networks import NnUNet
from benchmarks.tables import heading, line
from voxelith.torch import accelerate

FOLDER = CORPUS / "hippocampus"
_WIDTHS, _PATCH, _BATCH, _STEPS = (16, 32, 64, 128), (40, 56, 40), 2, 1500
_CANVAS = (48, 64, 48)  # It holds every scan.


def _read(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the standardised scans and their labels, each in the middle of a canvas of zeros."""
    pairs = []
    for path in sorted((FOLDER / f"labels{part}").glob("*.nii.gz")):
        scan = vx.read_volume(FOLDER / f"images{part}" / path.name.replace(".nii", "_0000.nii"))
        image = vx.prepare(scan.like(np.asarray(vx.prepare(scan, scale="zscore"))), size=_CANVAS)
        pairs.append((np.asarray(image, np.float32), np.asarray(image.labels_from(vx.read_volume(path)), np.int64)))
    images, labels = (torch.from_numpy(np.stack(each)) for each in zip(*pairs, strict=True))
    return images[:, None], labels


def _batch(images: torch.Tensor, labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw patches that are turned, stretched and moved a little, with another brightness and contrast."""
    chosen, warps = torch.randint(len(images), [_BATCH]), torch.eye(3, 4) + 0.05 * torch.randn(_BATCH, 3, 4)
    warps[..., :3] *= (torch.tensor(_PATCH) / torch.tensor(_CANVAS)).flip(0)
    grid = functional.affine_grid(warps, [_BATCH, 1, *_PATCH], align_corners=False)
    x = functional.grid_sample(images[chosen], grid, align_corners=False)
    truth = functional.grid_sample(labels[chosen, None].float(), grid, "nearest", align_corners=False)
    gain, shift = 0.1 * torch.randn(2, _BATCH, 1, 1, 1, 1)
    return x * (1 + gain) + shift, truth[:, 0].long()


def _loss(scores: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    """Cross-entropy, less the mean soft Dice of the two parts of the hippocampus."""
    chances, wanted = scores.softmax(1)[:, 1:], torch.stack([truth == 1, truth == 2], 1)
    dice = 2 * (chances * wanted).sum((2, 3, 4)) / (chances.sum((2, 3, 4)) + wanted.sum((2, 3, 4)) + 1)
    return functional.cross_entropy(scores, truth) - dice.mean()


def _train(network: Any, data: tuple[torch.Tensor, torch.Tensor], steps: int, layout: Any) -> list[float]:
    """Return the seconds of each step, with the drawing of its batch."""
    optimiser, times = torch.optim.AdamW(network.parameters()), []
    for step in range(steps):
        start, (x, truth) = time.perf_counter(), _batch(*data)
        optimiser.param_groups[0]["lr"] = np.interp(step / steps, [0, 0.1, 1], [1e-4, 3e-3, 0])
        optimiser.zero_grad()
        _loss(network(x.to(memory_format=layout)), truth).backward()
        optimiser.step()
        times.append(time.perf_counter() - start)
    return times


def report(threads: int) -> None:
    if not FOLDER.exists():
        return print(f"\nTraining on the hippocampus needs the data in {FOLDER}. VOXELITH_CORPUS names another folder.")
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    start, data, network = time.perf_counter(), _read("Tr"), accelerate(plain := NnUNet(_WIDTHS))
    times = _train(network, data, _STEPS, torch.contiguous_format)
    minutes, (images, labels) = (time.perf_counter() - start) / 60, _read("Ts")
    with torch.no_grad():
        found = torch.cat([network(image[None]).argmax(1) for image in images])
    parts = [(found == label, labels == label) for label in (1, 2)]
    dice = [float((2 * (a & b).sum((1, 2, 3)) / (a.sum((1, 2, 3)) + b.sum((1, 2, 3)))).mean()) for a, b in parts]
    layouts = torch.contiguous_format, torch.channels_last_3d
    theirs = (_train(copy.deepcopy(plain).to(memory_format=each), data, 10, each) for each in layouts)
    print(f"\n{_STEPS} steps on the hippocampus. PyTorch's are eager, with the channels first / last:\n")
    heading("minutes in all", "Dice, anterior", "posterior", "mean", "seconds for a step", "PyTorch's")
    steps = f"{statistics.median(times):.3f}", " / ".join(f"{statistics.median(each):.3f}" for each in theirs)
    line(f"{minutes:.1f}", *(f"{each:.3f}" for each in (*dice, statistics.mean(dice))), *steps)
