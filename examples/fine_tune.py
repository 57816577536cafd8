"""Fine-tune a 3-D segmentation model from a file or an nnU-Net folder on one's own scans, without PyTorch.

python examples/fine_tune.py model.onnx tuned.onnx --scans a.nii.gz b.nii.gz --labels a_labels.nii.gz b_labels.nii.gz
"""

import argparse

import numpy as np

import voxelith as vx
from voxelith import nn


def read_case(scan: str, labels: str, settings: vx.Settings) -> tuple[np.ndarray, np.ndarray]:
    """Return a scan as the network gets it, with its channels first, and the number of each voxel's class."""
    prepared = vx.prepare(vx.read_volume(scan), settings)
    values = np.asarray(prepared.labels_from(vx.read_volume(labels)))
    if settings.label_values:
        if unknown := np.setdiff1d(values, settings.label_values).tolist():
            raise SystemExit(f"{labels} has the label {unknown[0]}, which is none of {settings.label_values}.")
        values = (values[..., None] == settings.label_values).argmax(-1)
    return np.asarray(prepared, np.float32).reshape(-1, *prepared.grid), values.astype(np.int32)


def random_patch(case: tuple[np.ndarray, np.ndarray], size: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Cut the same box from a scan and its labels. One that is smaller than the box is padded with zeros."""
    corner = rng.integers(np.maximum(case[1].shape - size, 0), endpoint=True)
    boxes = [x[..., *map(slice, corner, corner + size)] for x in case]
    return [vx.pad(x, [(0, n) for n in (size - x.shape[-3:]).tolist()], dim=(-3, -2, -1)) for x in boxes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a network that gives a score for each class, before any softmax")
    parser.add_argument("output", help="the ONNX file to write")
    parser.add_argument("--scans", nargs="+", required=True)
    parser.add_argument("--labels", nargs="+", required=True, help="one file for each scan")
    parser.add_argument("--patch", type=int, default=64, help="the side of a patch, unless the model has a window")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--lr", type=float, default=3e-4)
    arguments = parser.parse_args()
    if len(arguments.scans) != len(arguments.labels):
        parser.error("--scans and --labels must name equally many files")

    model, rng = vx.load(arguments.model), np.random.default_rng(0)
    if model.settings.activation == "sigmoid":
        parser.error("this example's losses are for a softmax over the classes, and the model has a sigmoid")
    cases = [read_case(*files, model.settings) for files in zip(arguments.scans, arguments.labels, strict=True)]
    size = np.broadcast_to(model.settings.window or arguments.patch, 3)
    scores, truth = model(vx.input("image")), vx.input("labels", dtype="int32")
    loss = vx.Graph(nn.cross_entropy(scores, truth) + nn.dice_loss(scores, truth))  # It shares the model's weights.
    # One patch is too small a batch for a batch norm's statistics, so they stay as they are.
    step, optimiser = vx.value_and_grad(loss, training=False), nn.AdamW(loss.parameters)
    for number in range(arguments.steps):
        image, labels = random_patch(cases[rng.integers(len(cases))], size, rng)
        value, gradients = step(image=image[None], labels=labels[None])
        if not np.isfinite(value):
            raise SystemExit("The loss is not finite: a label is none of the model's classes, or --lr is too large.")
        optimiser.lr = arguments.lr * (1 - number / arguments.steps)
        optimiser.step(gradients)
        if number % 20 == 0:
            print(f"step {number}: loss {value:.4f}", flush=True)
    model.save(arguments.output)


if __name__ == "__main__":
    main()
