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
    """The U-Net that nnU-Net plans for a 128³ patch.

    With `blocks` it has a residual encoder, with so many in each stage. For thick slices, the first `flat_stages` keep
    their kernels and the strides after them within a slice.
    """

    def __init__(
        self,
        widths: Sequence[int] = (32, 64, 128, 256, 320, 320),
        classes: int = 3,
        blocks: Sequence[int] = (),
        flat_stages: int = 0,
    ) -> None:
        super().__init__()
        kernels = [(1 if stage < flat_stages else 3, 3, 3) for stage in range(len(widths))]
        strides = [(1, 1, 1), *((1 if stage < flat_stages else 2, 2, 2) for stage in range(len(widths) - 1))]
        if blocks:
            stages = zip(blocks, (widths[0], *widths), widths, kernels, strides, strict=False)
            self.down = nn.ModuleList(_residual_stage(*stage) for stage in stages)
            self.down[0].insert(0, nn.Sequential(*_normed(1, widths[0], kernels[0]), nn.LeakyReLU(inplace=True)))
        else:
            self.down = nn.ModuleList(map(_stage, (1, *widths), widths, kernels, strides))
        steps = list(zip(pairwise(widths), kernels, strides[1:], strict=False))[::-1]
        self.up = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, s, s) for (fine, coarse), _, s in steps)
        self.merge = nn.ModuleList(_stage(2 * fine, fine, k, depth=1 if blocks else 2) for (fine, _), k, _ in steps)
        self.last = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for stage in self.down:
            skips.append(x := stage(x))
        skips.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return self.last(x)


def _normed(channels: int, filters: int, kernel: Sequence[int], stride: Sequence[int] | int = 1) -> list[nn.Module]:
    return [layer(channels, filters, kernel, stride=stride), nn.InstanceNorm3d(filters, affine=True)]


def _stage(
    channels: int, filters: int, kernel: Sequence[int], stride: Sequence[int] | int = 1, depth: int = 2
) -> nn.Module:
    layers = [_normed(channels, filters, kernel, stride), *(_normed(filters, filters, kernel) for _ in range(1, depth))]
    return nn.Sequential(*(part for parts in layers for part in (*parts, nn.LeakyReLU(inplace=True))))


class _ResidualBlock(nn.Module):
    def __init__(self, channels: int, filters: int, kernel: Sequence[int], stride: Sequence[int]) -> None:
        super().__init__()
        self.main = _stage(channels, filters, kernel, stride)[:-1]
        projection = _normed(channels, filters, (1, 1, 1)) if channels != filters else []
        self.shortcut = nn.Sequential(*[nn.AvgPool3d(stride)] * (max(stride) > 1), *projection)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return functional.leaky_relu_(self.main(x).add_(self.shortcut(x)))


def _residual_stage(
    blocks: int, channels: int, filters: int, kernel: Sequence[int], stride: Sequence[int]
) -> nn.Module:
    later = (_ResidualBlock(filters, filters, kernel, (1, 1, 1)) for _ in range(1, blocks))
    return nn.Sequential(_ResidualBlock(channels, filters, kernel, stride), *later)


def planned_nnunet(
    widths: Sequence[int] = (32, 64, 128, 256, 320), blocks: Sequence[int] = (), deep_supervision: bool = True
) -> nn.Module:
    """nnU-Net's own class, as its trainer builds it. With `blocks` it has the residual encoder."""
    from dynamic_network_architectures.architectures.unet import PlainConvUNet, ResidualEncoderUNet

    stages, (kind, encoder, decoder) = (
        len(widths),
        (ResidualEncoderUNet, blocks, 1) if blocks else (PlainConvUNet, 2, 2),
    )
    parts = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}, "conv_bias": True}
    parts |= {"nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": True}, "deep_supervision": deep_supervision}
    module = kind(1, stages, widths, nn.Conv3d, 3, [1] + [2] * (stages - 1), encoder, 3, decoder, **parts)
    return module.apply(module.initialize)


def monai(name: str, **options: object) -> nn.Module:
    from monai.networks import nets

    return getattr(nets, name)(**options)


def video_resnet(in_channels: int) -> nn.Module:
    """ResNet-18 in three dimensions, whose first layer halves the frames' sides, for 400 classes of action."""
    stem = {"conv1_t_size": (3, 7, 7), "conv1_t_stride": (1, 2, 2), "no_max_pool": True}
    return monai("resnet18", n_input_channels=in_channels, **stem)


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
