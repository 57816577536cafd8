"""What is measured. Every engine gets the same ONNX file and the same input."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

CORPUS = Path(os.environ.get("VOXELITH_CORPUS", Path(__file__).parents[2] / "shared" / "corpus"))


@dataclass(frozen=True)
class Convolution:
    channels: int
    filters: int
    kernel: int = 3
    dilation: int = 1


@dataclass(frozen=True)
class Case:
    """A chain of size-keeping convolutions with ReLU between them, and random weights unless `trained` is at hand."""

    name: str
    size: tuple[int, int, int]
    layers: tuple[Convolution, ...]
    trained: str | None = None

    @property
    def is_network(self) -> bool:
        return len(self.layers) > 1

    @property
    def operations(self) -> int:
        """Of a direct convolution, at two for each multiply-add."""
        return 2 * math.prod(self.size) * sum(c.channels * c.filters * c.kernel**3 for c in self.layers)

    def input(self) -> np.ndarray:
        return np.random.default_rng(0).random((1, self.layers[0].channels, *self.size), np.float32)

    def write_model(self, folder: Path) -> Path:
        import onnx
        from onnx import helper, numpy_helper

        if self.trained and (CORPUS / "models" / self.trained).exists():
            return CORPUS / "models" / self.trained
        rng, nodes, weights, value = np.random.default_rng(1), [], [], "x"
        for index, layer in enumerate(self.layers):
            shape = (layer.filters, layer.channels, *[layer.kernel] * 3)
            arrays = {f"w{index}": rng.normal(0, (2 / math.prod(shape[1:])) ** 0.5, shape)}
            arrays[f"b{index}"] = rng.normal(0, 0.1, layer.filters)
            weights += [numpy_helper.from_array(array.astype(np.float32), name) for name, array in arrays.items()]
            if index:
                nodes.append(helper.make_node("Relu", [value], [value := f"relu{index}"]))
            geometry = {"dilations": [layer.dilation] * 3, "pads": [layer.kernel // 2 * layer.dilation] * 6}
            nodes.append(helper.make_node("Conv", [value, *arrays], [value := f"conv{index}"], **geometry))
        x, y = (
            helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, channels, *self.size])
            for name, channels in (("x", self.layers[0].channels), (value, self.layers[-1].filters))
        )
        graph = helper.make_graph(nodes, self.name, [x], [y], weights)
        path = folder / f"{self.name}.onnx"
        onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
        return path


def layer(channels: int, filters: int, size: int | tuple[int, int, int], dilation: int = 1) -> Case:
    sizes = (size,) * 3 if isinstance(size, int) else size
    name = f"{channels}to{filters}-{size if isinstance(size, int) else 'x'.join(map(str, size))}-d{dilation}"
    return Case(name, sizes, (Convolution(channels, filters, 3, dilation),))


def meshnet(channels: int, dilations: tuple[int, ...]) -> Case:
    hidden = [Convolution(channels if i else 1, channels, 3, dilation) for i, dilation in enumerate(dilations)]
    return Case(
        f"meshnet{channels}", (256,) * 3, (*hidden, Convolution(channels, 3, 1)), f"meshnet{channels}_tissue.onnx"
    )


CASES = [
    meshnet(5, (1, 2, 4, 8, 16, 8, 4, 2, 1)),
    meshnet(11, (1, 2, 4, 8, 4, 2, 2, 1)),
    layer(5, 5, 256, 4),
    layer(11, 11, (97, 113, 91), 2),
    layer(15, 15, 128, 8),
    layer(16, 16, 96),
    layer(21, 21, 96, 8),
    layer(30, 30, 128, 16),
    layer(32, 32, 64),
    layer(64, 32, (61, 67, 53)),
    layer(64, 64, 48),
    layer(128, 128, 24),
    layer(256, 256, 12),
]
