"""Normalisation layers.

With `affine`, each has a 'weight' that starts as ones and a 'bias' that starts as zeros. Other options are the
operator's.
"""

from collections.abc import Sequence
from typing import Any

from voxelith.arguments import flag
from voxelith.functional import norms
from voxelith.functional.values import Value
from voxelith.nn.initialisers import Filled
from voxelith.nn.layer import Layer


class _Norm(Layer):
    def __init__(self, kind: str, affine: bool, name: str | None, **options: Any) -> None:
        super().__init__(kind, name)
        self._operator, self._options = getattr(norms, kind), options
        if flag(type(self).__name__, "affine", affine):
            self._options |= {"weight": self.parameter("weight", Filled(1)), "bias": self.parameter("bias", Filled(0))}

    def forward(self, *inputs: Value) -> Any:
        return self._operator(self._single_input(inputs), **self._options)


class BatchNorm(_Norm):
    """A layer that applies `vx.batch_norm`.

    Its 'running_mean' and 'running_var' are in `graph.state`. Training updates them, and other runs use them.
    """

    def __init__(
        self,
        *,
        eps: float = 1e-5,
        momentum: float | None = None,
        affine: bool = True,
        track_running_stats: bool = True,
        convention: str = "pytorch",
        layout: str = "channels_first",
        name: str | None = None,
    ) -> None:
        options = {"eps": eps, "momentum": momentum, "convention": convention, "layout": layout, "training": None}
        super().__init__("batch_norm", affine, name, **options)
        if flag("BatchNorm", "track_running_stats", track_running_stats):
            starts = {"running_mean": 0, "running_var": 1}
            self._options |= {role: self.parameter(role, Filled(start)) for role, start in starts.items()}


class InstanceNorm(_Norm):
    """A layer that applies `vx.instance_norm`. If `affine`, it learns a weight and a bias for each channel."""

    def __init__(
        self, *, eps: float = 1e-5, affine: bool = False, layout: str = "channels_first", name: str | None = None
    ) -> None:
        super().__init__("instance_norm", affine, name, eps=eps, layout=layout)


class GroupNorm(_Norm):
    """A layer that applies `vx.group_norm`. If `affine`, it learns a weight and a bias for each channel."""

    def __init__(
        self,
        num_groups: int,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        layout: str = "channels_first",
        name: str | None = None,
    ) -> None:
        super().__init__("group_norm", affine, name, num_groups=num_groups, eps=eps, layout=layout)


class LayerNorm(_Norm):
    """A layer that applies `vx.layer_norm`.

    If `elementwise_affine`, it learns a weight and a bias of the normalised shape.
    """

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        *,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        dim: int | Sequence[int] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__("layer_norm", elementwise_affine, name, normalized_shape=normalized_shape, eps=eps, dim=dim)
