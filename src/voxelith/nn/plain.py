"""Layers without weights. Most wrap one operator, and take its arguments except x and `out`, plus a `name`."""

import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from voxelith.functional import moving, norms, pooling
from voxelith.functional.values import Value
from voxelith.nn.layer import Layer


class _OperatorLayer(Layer):
    operator: ClassVar[Callable[..., Any]]
    _signature: ClassVar[inspect.Signature]

    def __init_subclass__(cls) -> None:
        if "operator" in vars(cls):
            _, *taken = (each for each in inspect.signature(cls.operator).parameters.values() if each.name != "out")
            cls._signature = inspect.Signature([*taken, inspect.signature(_OperatorLayer.__init__).parameters["name"]])

    def __init__(self, *arguments: Any, name: str | None = None, **options: Any) -> None:
        self._signature.bind(*arguments, **options)
        super().__init__(type(self).operator.__name__, name)
        self._arguments, self._options = arguments, options

    def forward(self, *inputs: Value) -> Any:
        return type(self).operator(self._single_input(inputs), *self._arguments, **self._options)


class MaxPool(_OperatorLayer):
    """A layer that applies `vx.max_pool`. It takes that function's arguments after x, and a `name`."""

    operator = pooling.max_pool


class AvgPool(_OperatorLayer):
    """A layer that applies `vx.avg_pool`. It takes that function's arguments after x, and a `name`."""

    operator = pooling.avg_pool


class SumPool(_OperatorLayer):
    """A layer that applies `vx.sum_pool`. It takes that function's arguments after x, and a `name`."""

    operator = pooling.sum_pool


class LpPool(_OperatorLayer):
    """A layer that applies `vx.lp_pool`. It takes that function's arguments after x, and a `name`."""

    operator = pooling.lp_pool


class AdaptiveMaxPool(_OperatorLayer):
    """A layer that applies `vx.adaptive_max_pool`. It takes that function's arguments after x, and a `name`."""

    operator = pooling.adaptive_max_pool


class AdaptiveAvgPool(_OperatorLayer):
    """A layer that applies `vx.adaptive_avg_pool`. It takes that function's arguments after x, and a `name`."""

    operator = pooling.adaptive_avg_pool


class GlobalMaxPool(_OperatorLayer):
    """A layer that applies `vx.global_max_pool`. It takes that function's arguments after x, and a `name`."""

    operator = pooling.global_max_pool


class GlobalAvgPool(_OperatorLayer):
    """A layer that applies `vx.global_avg_pool`. It takes that function's arguments after x, and a `name`."""

    operator = pooling.global_avg_pool


class Upsample(_OperatorLayer):
    """A layer that applies `vx.resize`. It takes that function's arguments after x, and a `name`."""

    operator = pooling.resize


class Dropout(_OperatorLayer):
    """A layer that applies `vx.dropout`. It takes that function's arguments after x, and a `name`."""

    operator = norms.dropout


class Flatten(Layer):
    """A layer that joins all axes after the batch into one."""

    def __init__(self, *, name: str | None = None) -> None:
        super().__init__("flatten", name)

    def forward(self, *inputs: Value) -> Any:
        return moving.reshape(self._single_input(inputs), (None, -1))
