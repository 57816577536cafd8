"""Train the small dilated network that `voxelith demo` runs, and write it as ONNX.

pip install ".[demo]"
python examples/train_demo.py src/voxelith/demo/tissue.onnx
"""

import argparse
from collections.abc import Iterator

import numpy as np

import voxelith as vx
from voxelith import nn
from voxelith.demo.template import HELD_OUT, SETTINGS, TISSUES, Template, load_template

CHANNELS = 12
DILATIONS = (1, 2, 4, 2, 1)
PATCH = 32
BATCH = 4


def network() -> nn.Layer:
    layers = []
    for dilation in DILATIONS:
        layers += [nn.Conv(CHANNELS, 3, padding=dilation, dilation=dilation, bias=False), nn.BatchNorm(), vx.relu]
    return nn.Sequential(*layers, nn.Conv(len(TISSUES), 1))


def patches(template: Template, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Random cubes that share no voxel with the held-out slab. Most of those without any brain are passed over."""
    while True:
        corner = rng.integers(0, np.subtract(template.labels.shape, PATCH), endpoint=True)
        if HELD_OUT.start - PATCH < corner[2] < HELD_OUT.stop:
            continue
        cube = tuple(slice(start, start + PATCH) for start in corner)
        if template.labels[cube].any() or rng.random() < 0.1:
            yield template.scan.data[cube], template.labels[cube]


def train(steps: int, seed: int) -> vx.Graph:
    logits = network()(vx.input("image", ("n", 1, "d", "h", "w"))).named("logits")
    loss = vx.Graph(nn.cross_entropy(logits, vx.input("labels", dtype="uint8")), seed=seed)
    # Small batches have noisy statistics, so the last quarter trains on those that inference will use.
    early, late = vx.value_and_grad(loss), vx.value_and_grad(loss, training=False)
    samples, optimiser = patches(load_template(), np.random.default_rng(seed)), nn.AdamW(loss.parameters)
    for step in range(1, steps + 1):
        images, labels = map(np.stack, zip(*(next(samples) for _ in range(BATCH)), strict=True))
        value, gradients = (early if step < steps * 3 // 4 else late)(image=images[:, None], labels=labels)
        optimiser.lr = np.interp(step / steps, [0, 0.15, 0.75, 1], [4e-4, 1e-2, 5e-4, 0])
        optimiser.step(gradients)
        if step % 100 == 0:
            print(f"step {step}: loss {value:.4f}", flush=True)
    return vx.Graph(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the ONNX file to write")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    graph = train(arguments.steps, arguments.seed)
    graph.settings = SETTINGS
    graph.save(arguments.output)


if __name__ == "__main__":
    main()
