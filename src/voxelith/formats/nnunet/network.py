"""Builds the plain and the residual-encoder U-Net from the plans' description and a checkpoint's weights.

A trainer may replace the planned network, and only its weights show that. So every weight that the plans call for must
be there in its shape, and every weight that is there must be used.
"""

import re
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from voxelith import ir
from voxelith.errors import ModelError
from voxelith.formats.files import blaming
from voxelith.formats.nnunet.plans import Plans, one_known, refusal
from voxelith.formats.pytorch.checkpoint import Checkpoint
from voxelith.functional import convolution, elementwise, moving, norms, pooling
from voxelith.functional.values import Value
from voxelith.shapes.dtypes import Array

_PLAIN, _RESIDUAL, _MOST_STAGES = "PlainConvUNet", "ResidualEncoderUNet", 16
_ARGUMENTS = {
    *("n_stages", "features_per_stage", "kernel_sizes", "strides", "n_conv_per_stage_decoder", "conv_op", "conv_bias"),
    *("norm_op", "norm_op_kwargs", "dropout_op", "dropout_op_kwargs", "nonlin", "nonlin_kwargs", "deep_supervision"),
}
_OWN_ARGUMENTS = {_PLAIN: {"n_conv_per_stage", "nonlin_first"}, _RESIDUAL: {"n_blocks_per_stage", "stem_channels"}}
_FIRST_WEIGHTS = ("encoder.stages.0.0.convs.0.conv.weight", "encoder.stem.convs.0.conv.weight")
# Second names of weights, the heads for deep supervision, and a counter.
_NOT_NEEDED = re.compile(r"^decoder\.(encoder|seg_layers)\.|\.all_modules\.|\.num_batches_tracked$")


class Fold(NamedTuple):
    """A network up to its last layer, and that layer's weights."""

    features: Value
    weight: Array
    bias: Array


def averaged(folds: Sequence[Fold], prefix: str) -> Value:
    """Return the mean of the folds' scores.

    That is one layer on all their features. It is built so if those are fewer than the classes, since a prediction
    then carries the features in place of the scores.
    """

    def head(features: Value, weight: Array, bias: Array, name: str) -> Value:
        shares = (
            _constant(x / len(folds), f"{prefix}{name}.{role}") for role, x in (("weight", weight), ("bias", bias))
        )
        return convolution.conv(features, *shares).named(prefix + name)

    features, weights, biases = zip(*folds, strict=True)
    if len(folds) == 1:
        return head(*folds[0], "scores")
    if sum(weight.shape[1] for weight in weights) < len(biases[0]):
        return head(moving.concat(features, 1), np.concatenate(weights, 1), np.sum(biases, 0), "scores")
    scores = (head(*fold, f"scores.{number}") for number, fold in enumerate(folds))
    return reduce(elementwise.add, scores).named(f"{prefix}scores")


def _constant(data: Array, name: str) -> Value:
    return Value(ir.constant(data, name))


class UNet:
    """The planned network. Making one checks its description."""

    def __init__(self, plans: Plans) -> None:
        self._plans = plans
        kind, self._arguments = plans.architecture()
        package, _, self._kind = kind.rpartition(".")
        if self._kind not in _OWN_ARGUMENTS or package.partition(".")[0] not in ("", "dynamic_network_architectures"):
            raise refusal(f"the network {kind!r}")
        for name in (name for name, value in self._arguments.items() if value is not None):
            one_known("network's argument", name, _ARGUMENTS | _OWN_ARGUMENTS[self._kind])
        self._stages: int = one_known("number of stages", self._arguments["n_stages"], range(2, _MOST_STAGES + 1))
        self._has_bias, rank = self._arguments.get("conv_bias", False), plans.rank
        self._layer("conv_op", [f"Conv{rank}d"])
        self._layer("dropout_op", [None, "Dropout", f"Dropout{rank}d"])  # It does nothing in inference.
        self._norm_kind = self._layer("norm_op", [None, f"InstanceNorm{rank}d", f"BatchNorm{rank}d"])
        self._activation = self._layer("nonlin", [None, "LeakyReLU", "ReLU"])
        self._depths = self._by_stage("n_conv_per_stage" if self._kind == _PLAIN else "n_blocks_per_stage")
        self._decoder_depths = self._by_stage("n_conv_per_stage_decoder", self._stages - 1)
        self._sizes = [self._by_stage(name) for name in ("features_per_stage", "kernel_sizes", "strides")]

    def build(self, x: Value, checkpoint: Checkpoint, prefix: str) -> Fold:
        """Build one fold. Its layers have the names that they have in PyTorch, after the prefix."""
        self._checkpoint, self._prefix, (widths, kernels, strides) = checkpoint, prefix, self._sizes
        self._records: dict[str, Any] = checkpoint.contents["network_weights"]
        self._unused = {name: None for name in self._records if not _NOT_NEEDED.search(name)}
        skips, channels = [], self._plans.channels
        if self._kind == _RESIDUAL:
            stem = self._arguments.get("stem_channels") or widths[0]
            x, channels = self._stack(x, "encoder.stem", 1, channels, stem, kernels[0], 1), stem
        for stage, (depth, *sizes) in enumerate(zip(self._depths, widths, kernels, strides, strict=True)):
            layers = self._stack if self._kind == _PLAIN else self._residual_blocks
            x = layers(x, f"encoder.stages.{stage}" + ".0" * (self._kind == _PLAIN), depth, channels, *sizes)
            skips.append(x)
            channels = widths[stage]
        for step, depth in enumerate(self._decoder_depths):
            stage, name = self._stages - 2 - step, f"decoder.transpconvs.{step}"
            width, stride = widths[stage], self._per_axis(strides[stage + 1])
            weights = self._weights(name, (widths[stage + 1], width, *stride), width * self._has_bias)
            x = convolution.conv_transpose(x, *weights, stride=stride).named(self._prefix + name)
            x = moving.concat([x, skips[stage]], 1).named(f"{self._prefix}decoder.joined.{step}")
            x = self._stack(x, f"decoder.stages.{step}", depth, 2 * width, width, kernels[stage], 1)
        name, classes = f"decoder.seg_layers.{self._stages - 2}", self._plans.classes
        weight = self._array(f"{name}.weight", (classes, widths[0], *self._per_axis(1)))
        for unused in self._unused:
            raise self._other_network(f"has the weight {unused!r}")
        return Fold(x, weight, self._array(f"{name}.bias", (classes,)))

    def _stack(self, x: Value, name: str, depth: int, inputs: int, outputs: int, kernel: Any, stride: Any) -> Value:
        for index in range(depth):
            own = f"{name}.convs.{index}"
            x = self._conv(x, own, inputs, outputs, kernel, stride, self._has_bias)
            if self._arguments.get("nonlin_first"):
                x = self._norm(self._activate(x, own), own, outputs)
            else:
                x = self._activate(self._norm(x, own, outputs), own)
            inputs, stride = outputs, 1
        return x

    def _residual_blocks(
        self, x: Value, name: str, depth: int, inputs: int, outputs: int, kernel: Any, stride: Any
    ) -> Value:
        """A shortcut averages where its block has a stride, and projects where the number of channels changes."""

        def normed(x: Value, name: str, inputs: int, kernel: Any, stride: Any, has_bias: bool) -> Value:
            return self._norm(self._conv(x, name, inputs, outputs, kernel, stride, has_bias), name, outputs)

        for index in range(depth):
            own, pools = f"{name}.blocks.{index}", max(self._per_axis(stride)) > 1
            shortcut = pooling.avg_pool(x, self._per_axis(stride)).named(f"{self._prefix}{own}.pool") if pools else x
            if inputs != outputs:
                shortcut = normed(shortcut, f"{own}.skip.{int(pools)}", inputs, 1, 1, False)
            x = self._activate(normed(x, f"{own}.conv1", inputs, kernel, stride, self._has_bias), f"{own}.conv1")
            x = normed(x, f"{own}.conv2", outputs, kernel, 1, self._has_bias)
            x, inputs, stride = self._activate((x + shortcut).named(f"{self._prefix}{own}.sum"), own), outputs, 1
        return x

    def _conv(self, x: Value, name: str, inputs: int, outputs: int, kernel: Any, stride: Any, has_bias: bool) -> Value:
        weights = self._weights(f"{name}.conv", (outputs, inputs, *self._per_axis(kernel)), outputs * has_bias)
        padding = [(size - 1) // 2 for size in self._per_axis(kernel)]
        return convolution.conv(x, *weights, stride=stride, padding=padding).named(f"{self._prefix}{name}.conv")

    def _norm(self, x: Value, name: str, channels: int) -> Value:
        if self._norm_kind is None:
            return x
        given, name = self._arguments.get("norm_op_kwargs") or {}, f"{name}.norm"
        is_batch_norm, eps = self._norm_kind.startswith("Batch"), given.get("eps", 1e-5)
        affine = self._weights(name, (channels,), channels) if given.get("affine", is_batch_norm) else []
        if not given.get("track_running_stats", is_batch_norm):  # nnU-Net predicts in batches of one.
            return norms.instance_norm(x, *affine, eps=eps).named(self._prefix + name)
        moments = (self._weight(f"{name}.running_{moment}", (channels,)) for moment in ("mean", "var"))
        return norms.batch_norm(x, *moments, *affine, eps=eps).named(self._prefix + name)

    def _activate(self, x: Value, name: str) -> Value:
        if self._activation is None:
            return x
        slope = (self._arguments.get("nonlin_kwargs") or {}).get("negative_slope", 0.01)
        y = elementwise.relu(x) if self._activation == "ReLU" else elementwise.leaky_relu(x, slope)
        return y.named(f"{self._prefix}{name}.nonlin")

    def _weights(self, layer: str, shape: tuple[int, ...], biases: int) -> list[Value]:
        weight = self._weight(f"{layer}.weight", shape)
        return [weight, self._weight(f"{layer}.bias", (biases,))] if biases else [weight]

    def _weight(self, name: str, shape: tuple[int, ...]) -> Value:
        return _constant(self._array(name, shape), self._prefix + name)

    def _array(self, name: str, shape: tuple[int, ...]) -> Array:
        if name not in self._records:
            raise self._other_network(f"lacks the weight {name!r}")
        with blaming(f"the weight {name!r}"):
            array = self._checkpoint.array(self._records[name])
        if ".seg_layers." in name and array.shape[1:] == shape[1:] and array.shape != shape:
            raise ModelError(f"it gives {len(array)} classes, and the labels of dataset.json call for {shape[0]}.")
        if name in _FIRST_WEIGHTS and array.shape != shape == (len(array), shape[1], *array.shape[2:]):
            raise ModelError(f"it takes {array.shape[1]} channel(s), and dataset.json calls for {shape[1]}.")
        if array.shape != shape:
            raise self._other_network(f"has the shape {array.shape} for {name!r}, in place of {shape}")
        self._unused.pop(name, None)
        return array

    def _other_network(self, sign: str) -> ModelError:
        trainer = self._checkpoint.contents["trainer_name"]
        return refusal(f"the network of the trainer {trainer!r}, which differs from the plans: it {sign}")

    def _layer(self, argument: str, known: Sequence[str | None]) -> str | None:
        """Return the name of one of PyTorch's layers without its module."""
        name = self._arguments.get(argument)
        return one_known("layer", name.rpartition(".")[2] if name and name.startswith("torch.nn.") else name, known)

    def _by_stage(self, argument: str, count: int | None = None) -> list[Any]:
        given, count = self._arguments[argument], count or self._stages
        if isinstance(given, list) and len(given) != count:
            raise ModelError(f"in plans.json, {argument} has {len(given)} entries in place of {count}.")
        listed = given if isinstance(given, list) else [given] * count
        if not all(type(n) is int and n > 0 for each in listed for n in self._per_axis(each)):
            raise ModelError(f"in plans.json, {argument} must have whole numbers from 1, unlike {given}.")
        return listed

    def _per_axis(self, sizes: Any) -> tuple[int, ...]:
        return tuple(sizes) if isinstance(sizes, list) else (sizes,) * self._plans.rank
