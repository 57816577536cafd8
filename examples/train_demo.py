"""Train the small dilated network that `voxelith demo` runs, and write it as ONNX.

pip install ".[demo]" torch
python examples/train_demo.py src/voxelith/demo/tissue.onnx
"""

import argparse
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

import voxelith as vx
from voxelith.demo.template import HELD_OUT, SETTINGS, TISSUES, Template, load_template

CHANNELS = 12
DILATIONS = (1, 2, 4, 2, 1)
PATCH = 32
BATCH = 4


def network() -> nn.Sequential:
    layers: list[nn.Module] = []
    for index, dilation in enumerate(DILATIONS):
        conv = nn.Conv3d(CHANNELS if index else 1, CHANNELS, 3, padding=dilation, dilation=dilation, bias=False)
        layers += [conv, nn.BatchNorm3d(CHANNELS), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv3d(CHANNELS, len(TISSUES), 1))


def patches(template: Template, rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Random cubes that share no voxel with the held-out slab. Most of those without any brain are passed over."""
    while True:
        corner = rng.integers(0, np.subtract(template.labels.shape, PATCH), endpoint=True)
        if HELD_OUT.start - PATCH < corner[2] < HELD_OUT.stop:
            continue
        cube = tuple(slice(start, start + PATCH) for start in corner)
        if template.labels[cube].any() or rng.random() < 0.1:
            yield template.scan.data[cube], template.labels[cube]


def train(steps: int, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    samples = patches(load_template(), np.random.default_rng(seed))
    model = network().to(memory_format=torch.channels_last_3d)
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, max_lr=1e-2, total_steps=steps)
    for step in range(1, steps + 1):
        images, labels = zip(*(next(samples) for _ in range(BATCH)), strict=True)
        if step == steps * 3 // 4:
            model.eval()  # Small batches have noisy statistics: finish on those that inference will use.
        logits = model(torch.from_numpy(np.stack(images)[:, None]))
        loss = nn.functional.cross_entropy(logits, torch.from_numpy(np.stack(labels)).long())
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
    return model.eval()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", help="the ONNX file to write")
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    free = {0: "n", 2: "d", 3: "h", 4: "w"}
    torch.onnx.export(  # The exporter folds each batch norm into its convolution.
        train(arguments.steps, arguments.seed),
        (torch.zeros(1, 1, PATCH, PATCH, PATCH),),
        arguments.output,
        input_names=["image"],
        output_names=["logits"],
        dynamic_axes={"image": free, "logits": free},
        opset_version=17,
        dynamo=False,
    )
    graph = vx.load(arguments.output)
    graph.settings = SETTINGS
    graph.save(arguments.output)


if __name__ == "__main__":
    main()
