"""Dropout. Whether an element is kept is a function of a seed and its index, so threads and layout play no part."""

import math
from collections.abc import Sequence
from numbers import Integral

import numpy as np

from voxelith.errors import ArgumentError
from voxelith.ir import Footprint, Node, Op, Operands, Values, pointwise_except, register
from voxelith.ops.arithmetic import where
from voxelith.ops.elementwise import cast
from voxelith.shapes import Solver
from voxelith.shapes.dtypes import BOOL, Array

# SplitMix64's constants: the step of its counter, then the shifts and multipliers that scramble it.
STEP = 0x9E3779B97F4A7C15
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))


def parse_seed(where: str, seed: object) -> int | None:
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, Integral) or not 0 <= int(seed) < 2**64):
        raise ArgumentError(f"{where}: seed must be a whole number from 0 to 2^64 - 1, or None, not {seed!r}.")
    return None if seed is None else int(seed)


def scramble(counter: Array) -> Array:
    for shift, multiplier in ROUNDS:
        counter = (counter ^ (counter >> np.uint64(shift))) * np.uint64(multiplier)
    return counter


@register
class RandomMask(Op):
    """A mask that is False with probability p. An optional input, a uint64 key, changes it from run to run."""

    name = "random_mask"

    shape: tuple[int, ...]
    p: float
    seed: int

    @property
    def threshold(self) -> int:
        """The least value of a random number's upper 53 bits for which an element is kept."""
        return round(self.p * 2**53)

    @property
    def origin(self) -> Array:
        """The counter's first value, before the key is added."""
        return scramble(np.array([self.seed], np.uint64) + np.uint64(STEP))

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.has_dtype(outputs[0], BOOL)
        s.gives_shape(outputs[0], self.shape)

    def reference(self, *inputs: Array) -> tuple[Array]:
        counter = np.arange(math.prod(self.shape), dtype=np.uint64) * np.uint64(STEP) + sum(inputs, self.origin)
        return ((scramble(counter) >> np.uint64(11) >= self.threshold).reshape(self.shape),)


@register
class Dropout(Op):
    """Zeroes each element with probability p, and divides the others by 1 - p. An optional second input is the key.

    With `training` None it follows the mode in which its graph is run. With `seed` None, each run passes it a key.
    """

    name = "dropout"

    p: float = 0.5
    training: bool | None = None
    seed: int | None = None

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        s.gives_floats(outputs[0], inputs[0])
        s.same_shape(inputs[0], outputs[0])

    def reference(self, *inputs: Array) -> tuple[Array]:
        x, *key = inputs
        if not self.training:
            return (x,)
        return (np.where(RandomMask(x.shape, self.p, self.seed or 0).reference(*key)[0], x / (1 - self.p or 1.0), 0),)

    def expand(self, node: Node) -> Values:
        x, *key = node.inputs
        if not self.training or not self.p:
            return (cast(x, node.outputs[0].dtype),)
        return (where(RandomMask(x.shape, self.p, self.seed or 0)(*key), x * (1 / (1 - self.p or 1.0)), 0),)

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return [pointwise_except(node)]
