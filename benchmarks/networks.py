"""The measured layers and networks, as PyTorch modules. Only the processes that need PyTorch import this."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import onnx
import torch
from torch import nn
from torch.nn import functional


def layer(
    channels: int, filters: int, kernel: Sequence[int], transposed: bool = False, **geometry: object
) -> nn.Module:
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{len(kernel)}d")
    padding = [0 if transposed else size // 2 * geometry.get("dilation", 1) for size in kernel]
    return kind(channels, filters, kernel, padding=padding, **geometry)


def meshnet(channels: int, dilations: Sequence[int], classes: int, normed: bool = False) -> nn.Module:
    layers = []
    for dilation in dilations:
        layers.append(layer(channels if layers else 1, channels, (3, 3, 3), dilation=dilation, bias=not normed))
        layers += [nn.GroupNorm(channels, channels, affine=False), nn.GELU()] if normed else [nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, nn.Conv3d(channels, classes, 1))


class NnUNet(nn.Module):
    """The plain U-Net that nnU-Net plans for a 128³ patch."""

    def __init__(self, widths: Sequence[int] = (32, 64, 128, 256, 320, 320), classes: int = 3) -> None:
        super().__init__()
        pairs = list(pairwise(widths))
        self.down = nn.ModuleList([_stage(1, widths[0], 1), *(_stage(fine, coarse, 2) for fine, coarse in pairs)])
        self.up = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in reversed(pairs))
        self.merge = nn.ModuleList(_stage(2 * fine, fine, 1) for fine, _ in reversed(pairs))
        self.last = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.last(x)


def _stage(channels: int, filters: int, stride: int) -> nn.Module:
    convolutions = nn.Conv3d(channels, filters, 3, stride, 1), nn.Conv3d(filters, filters, 3, 1, 1)
    return nn.Sequential(
        *(
            part
            for c in convolutions
            for part in (c, nn.InstanceNorm3d(filters, affine=True), nn.LeakyReLU(inplace=True))
        )
    )


def monai(name: str) -> nn.Module:
    from monai.networks import nets

    return getattr(nets, name)()


class FromOnnx(nn.Module):
    """A trained network of which there is no PyTorch source, node by node. Each value is dropped after its last use."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        graph = onnx.load(path).graph
        stored = {w.name: w for w in graph.initializer}
        stored |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
        self.weights = nn.ParameterList(torch.tensor(onnx.numpy_helper.to_array(w)) for w in stored.values())
        self._names = [graph.input[0].name, *stored]
        self._nodes = [(_function(n), n.input, n.output[0]) for n in graph.node if n.op_type != "Constant"]
        self._last_readers = {name: result for _, inputs, result in self._nodes for name in inputs}

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        values = dict(zip(self._names, [x, *self.weights], strict=True))
        for function, inputs, result in self._nodes:
            values[result] = function(*(values[name] for name in inputs))
            values = {name: value for name, value in values.items() if self._last_readers.get(name) != result}
        return values[result]


def _function(node: onnx.NodeProto) -> Callable[..., torch.Tensor]:
    given = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    names = {"strides": "stride", "dilations": "dilation", "output_padding": "output_padding", "pads": "padding"}
    window = {ours: given[theirs][:3] for theirs, ours in names.items() if theirs in given}
    return {
        "Conv": partial(torch.conv3d, **window),
        "ConvTranspose": partial(torch.conv_transpose3d, **window),
        "MaxPool": partial(functional.max_pool3d, kernel_size=given.get("kernel_shape"), **window),
        "InstanceNormalization": lambda x, w, b: functional.instance_norm(x, weight=w, bias=b, eps=given["epsilon"]),
        "Relu": torch.relu_,
        "Add": torch.add,
        "Softmax": partial(torch.softmax, dim=1),
    }[node.op_type]


def load_convolutions(module: nn.Module, path: Path) -> None:
    """Give the module's convolutions the weights of those in an ONNX file, in order."""
    graph = onnx.load(path).graph
    stored = {w.name: torch.tensor(onnx.numpy_helper.to_array(w)) for w in graph.initializer}
    arrays = [stored[name] for node in graph.node if node.op_type == "Conv" for name in node.input[1:]]
    module.load_state_dict(dict(zip(module.state_dict(), arrays, strict=True)))
