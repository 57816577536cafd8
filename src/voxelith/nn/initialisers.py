"""Initial values for parameters, as in PyTorch. An initialiser returns None until the graph knows the shape."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxelith.ir import Value
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import FLOAT32, Array, DType, arithmetic


def _dtype(known: TensorType) -> DType:
    return FLOAT32 if known.dtype is None else known.dtype


@dataclass(frozen=True)
class Filled:
    number: float

    def __call__(self, value: Value, types: Mapping[Value, TensorType], name: str, seed: int) -> Array | None:
        known: Any = types[value]
        return np.full(known.shape, self.number, _dtype(known)) if known.is_shape_known else None


@dataclass(frozen=True)
class Uniform:
    """Draws uniformly within ±1 / sqrt(fan-in). The fan-in is that of `weight`, or else of the parameter itself.

    The values depend on the graph's seed and the parameter's name or, if `seed` is given, on that and the parameter's
    role.
    """

    seed: int | None = None
    weight: Value | None = None

    def __call__(self, value: Value, types: Mapping[Value, TensorType], name: str, seed: int) -> Array | None:
        known: Any = types[value]
        weight: Any = types[self.weight or value]
        if not (known.is_shape_known and weight.is_shape_known):
            return None
        seed, text = (seed, name) if self.seed is None else (self.seed, value.role)
        generator = np.random.default_rng([seed, *text.encode(errors="replace")])
        bound = 1 / math.sqrt(math.prod(weight.shape[1:]) or 1)
        unit = generator.random(known.shape, arithmetic(_dtype(known)))
        return np.asarray((2 * unit - 1) * bound, _dtype(known))
