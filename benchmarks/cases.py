"""What is measured. Every engine gets the same network and the same input."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

CORPUS = Path(os.environ.get("VOXELITH_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))

NETWORKS, LAYERS, LARGE_KERNELS, DEPTHWISE, OTHERS = "network", "3x3x3", "large-kernel", "depthwise", "other-layer"
SURVEY, SURVEY_TRANSFORMERS, SURVEY_2D, DRAWN_LAYERS = "survey", "survey-transformer", "survey-2d", "drawn-layer"
TRAINING = "training"


@dataclass(frozen=True)
class Case:
    """`maker` names a function of `benchmarks.networks`. Its weights are random unless `trained` is in the corpus."""

    group: str
    name: str
    shape: tuple[int, ...]
    maker: str
    options: dict[str, Any] = field(default_factory=dict)
    trained: str | None = None

    @property
    def is_network(self) -> bool:
        return self.maker != "layer"

    @property
    def trained_file(self) -> Path | None:
        path = CORPUS / "models" / f"{self.trained}.onnx"
        return path if self.trained and path.exists() else None

    @property
    def is_at_hand(self) -> bool:
        return self.maker != "FromOnnx" or self.trained_file is not None

    def input(self) -> np.ndarray:
        return np.random.default_rng(0).random(self.shape, np.float32)

    def module(self) -> Callable[..., Any]:
        import torch

        from benchmarks import networks

        torch.manual_seed(0)
        if self.maker == "FromOnnx":
            return networks.FromOnnx(self.trained_file)
        module = getattr(networks, self.maker)(**self.options).eval()
        if self.trained_file:
            networks.load_convolutions(module, self.trained_file)
        return module

    def write_model(self, folder: Path) -> Path:
        """As users export it. Tracing runs the network, so the example is small and the sizes are left open.

        In the survey, some networks have their sizes built in, so all are exported at their own.
        """
        import torch

        if self.trained_file:
            return self.trained_file
        path, is_fixed = folder / f"{self.name}.onnx", self.group.startswith(SURVEY)
        example = torch.zeros(*self.shape[:2], *(n if is_fixed else min(n, 64) for n in self.shape[2:]))
        axes = None if is_fixed else {"x": {axis: f"size{axis}" for axis in range(2, len(self.shape))}}
        with torch.no_grad():
            torch.onnx.export(self.module(), (example,), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
        return path


def layer(
    group: str, channels: int, filters: int, size: int | tuple[int, ...], kernel: int | tuple[int, ...] = 3, **more: Any
) -> Case:
    """Its name has the channels, filters and size, then k, s, d or g for the kernel, stride, dilation or groups."""

    def text(numbers: int | tuple[int, ...]) -> str:
        return "x".join(map(str, np.atleast_1d(numbers)))

    sizes, batch = (size,) * 3 if isinstance(size, int) else size, more.pop("batch", 1)
    words = [f"{batch}of" * (batch > 1) + f"{channels}to{filters}", text(size), *[f"k{text(kernel)}"] * (kernel != 3)]
    words += [key if value is True else f"{key[0]}{value}" for key, value in more.items()]
    options = {"channels": channels, "filters": filters, "kernel": np.broadcast_to(kernel, len(sizes)).tolist()}
    return Case(group, "-".join(words), (batch, channels, *sizes), "layer", options | more)


def meshnet(name: str, trained: str, channels: int, dilations: tuple[int, ...], classes: int, **more: Any) -> Case:
    options = {"channels": channels, "dilations": dilations, "classes": classes} | more
    return Case(NETWORKS, name, (1, 1, 256, 256, 256), "meshnet", options, trained)


_PATCH = (1, 1, 128, 128, 128)

CASES = [
    meshnet("meshnet5", "meshnet5_tissue", 5, (1, 2, 4, 8, 16, 8, 4, 2, 1), 3),
    meshnet("meshnet11", "meshnet11_tissue", 11, (1, 2, 4, 8, 4, 2, 2, 1), 3),
    meshnet("meshnet21", "meshnet21_atlas104", 21, (1, 2, 2, 4, 4, 8, 8, 16), 104),
    meshnet("mindgrab", "mindgrab", 15, (16, 8, 4, 2, 1) * 5, 2, normed=True),
    Case(NETWORKS, "deepbet", (1, 1, 256, 256, 256), "FromOnnx", trained="deepbet_main"),
    Case(NETWORKS, "nnU-Net", _PATCH, "NnUNet"),
    Case(NETWORKS, "BasicUNet", _PATCH, "monai", {"name": "BasicUNet"}),
    Case(NETWORKS, "SegResNet", _PATCH, "monai", {"name": "SegResNet"}),
    layer(LAYERS, 5, 5, 256, dilation=4),
    layer(LAYERS, 11, 11, (97, 113, 91), dilation=2),
    layer(LAYERS, 15, 15, 128, dilation=8),
    layer(LAYERS, 16, 16, 96),
    layer(LAYERS, 21, 21, 96, dilation=8),
    layer(LAYERS, 30, 30, 128, dilation=16),
    layer(LAYERS, 32, 32, 64),
    layer(LAYERS, 64, 32, (61, 67, 53)),
    layer(LAYERS, 64, 64, 48),
    layer(LAYERS, 128, 128, 24),
    layer(LAYERS, 256, 256, 12),
    layer(LARGE_KERNELS, 16, 16, 64, 5),
    layer(LARGE_KERNELS, 64, 64, 32, 5),
    layer(LARGE_KERNELS, 16, 16, 64, 7),
    layer(LARGE_KERNELS, 48, 48, 32, 7),
    layer(DEPTHWISE, 64, 64, 64, groups=64),
    layer(DEPTHWISE, 32, 32, 48, 7, groups=32),
    layer(OTHERS, 1, 32, 128),
    layer(OTHERS, 4, 32, 96),
    layer(OTHERS, 3, 64, (16, 112, 112), (3, 7, 7), stride=2),
    layer(OTHERS, 32, 64, 96, stride=2),
    layer(OTHERS, 256, 320, 16, stride=2),
    layer(OTHERS, 64, 32, 48, 2, stride=2, transposed=True),
    layer(OTHERS, 32, 16, 40, stride=2, transposed=True),
    layer(OTHERS, 32, 3, 128, 1),
    layer(OTHERS, 64, 256, 32, 1),
    layer(OTHERS, 32, 32, (20, 160, 160), (1, 3, 3)),
    layer(OTHERS, 64, 64, (32, 56, 56), (3, 1, 1)),
    layer(OTHERS, 128, 128, 28, groups=8),
    layer(OTHERS, 320, 320, 4),
    layer(OTHERS, 64, 64, 16, batch=8),
    layer(OTHERS, 32, 32, (512, 512)),
    layer(OTHERS, 256, 256, (28, 28), batch=8),
]
