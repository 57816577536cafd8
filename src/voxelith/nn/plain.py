"""Layers without weights. Each takes the arguments that its operator takes after x, but for `out`, and a `name`."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from voxelith.functional import moving, norms, pooling
from voxelith.functional.values import Value
from voxelith.nn.layer import Layer


class _Plain(Layer):
    operator: ClassVar[Callable[..., Any]]
    _signature: ClassVar[inspect.Signature]

    def __init_subclass__(cls) -> None:
        if "operator" in vars(cls):
            _, *taken = (each for each in inspect.signature(cls.operator).parameters.values() if each.name != "out")
            cls._signature = inspect.Signature([*taken, inspect.signature(_Plain.__init__).parameters["name"]])

    def __init__(self, *arguments: Any, name: str | None = None, **options: Any) -> None:
        self._signature.bind(*arguments, **options)
        super().__init__(type(self).operator.__name__, name)
        self._arguments, self._options = arguments, options

    def forward(self, *inputs: Value) -> Any:
        return type(self).operator(self._only(inputs), *self._arguments, **self._options)


class MaxPool(_Plain):
    """`vx.max_pool`, with its arguments after x, and a `name`."""

    operator = pooling.max_pool


class AvgPool(_Plain):
    """`vx.avg_pool`, with its arguments after x, and a `name`."""

    operator = pooling.avg_pool


class SumPool(_Plain):
    """`vx.sum_pool`, with its arguments after x, and a `name`."""

    operator = pooling.sum_pool


class LpPool(_Plain):
    """`vx.lp_pool`, with its arguments after x, and a `name`."""

    operator = pooling.lp_pool


class AdaptiveMaxPool(_Plain):
    """`vx.adaptive_max_pool`, with its arguments after x, and a `name`."""

    operator = pooling.adaptive_max_pool


class AdaptiveAvgPool(_Plain):
    """`vx.adaptive_avg_pool`, with its arguments after x, and a `name`."""

    operator = pooling.adaptive_avg_pool


class GlobalMaxPool(_Plain):
    """`vx.global_max_pool`, with its arguments after x, and a `name`."""

    operator = pooling.global_max_pool


class GlobalAvgPool(_Plain):
    """`vx.global_avg_pool`, with its arguments after x, and a `name`."""

    operator = pooling.global_avg_pool


class Upsample(_Plain):
    """`vx.resize`, with its arguments after x, and a `name`."""

    operator = pooling.resize


class Dropout(_Plain):
    """`vx.dropout`, with its arguments after x, and a `name`."""

    operator = norms.dropout


class Flatten(Layer):
    """Joins all axes after the batch."""

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__("flatten", name)

    def forward(self, *inputs: Value) -> Any:
        return moving.reshape(self._only(inputs), (None, -1))
