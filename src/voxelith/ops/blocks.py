"""Moving blocks of cells between the spatial axes and the channels."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from voxelith.ir import Node, Operands, Reach, Value, register
from voxelith.ops.layout import Spatial
from voxelith.ops.views import inverse, reshape, transpose
from voxelith.ops.window import trailing
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import Array


@dataclass(frozen=True)
class _Blocks(Spatial):
    """The base of ops that move blocks of `block` cells along every spatial axis into or out of the channels.

    A block is spread out in space in the tensor `wide`, and lies in the channels of the tensor `deep`. Along those
    channels, the place in the block varies fastest or, with `blocks_first`, slowest.
    """

    block: int
    blocks_first: bool = False

    def relate_blocks(self, s: Solver, deep: Operand, wide: Operand, operands: Operands) -> None:
        s.same_dtype(deep, wide)
        if names := self.spatial_names(s, operands, {}):
            (batch, channels, *small), (_, groups, *large) = self.sizes(deep), self.sizes(wide)
            s.divides(channels, self.block ** len(names), f"channels of {deep}")
            for name, size in zip(names, large, strict=True):
                s.equal(size, size // self.block * self.block, partial(self._indivisible, name, wide))
            self.gives(s, wide, [batch, None, *(size * self.block for size in small)])
            self.gives(s, deep, [None, groups * self.block ** len(names), *[None] * len(names)])

    def _indivisible(self, name: str, x: Operand, size: Dim, _: Dim) -> str:
        return f"needs a {name} that is a multiple of its block_size {self.block}, but {x} has {size}"

    def axes(self, wide: tuple[int, ...]) -> tuple[list[int], list[int]]:
        """Return the wide shape split as (n, c, z, dz, y, dy...), and the order of those axes in the deep tensor."""
        shape = [*wide[:2], *(n for size in wide[2:] for n in (size // self.block, self.block))]
        inside = list(range(3, len(shape), 2))
        return shape, [0, *([*inside, 1] if self.blocks_first else [1, *inside]), *range(2, len(shape), 2)]


@register
class DepthToSpace(_Blocks):
    name = "depth_to_space"

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        self.relate_blocks(s, inputs[0], outputs[0], [*inputs, *outputs])

    def reach(self, node: Node, index: int, size: int) -> Reach:
        return Reach(0, divisor=self.block)

    def compute(self, *inputs: Array) -> tuple[Array]:
        (x,) = inputs
        places = list(np.ndindex((self.block,) * (x.ndim - 2)))
        channels = x.shape[1] // len(places)
        y = np.empty((len(x), channels, *(size * self.block for size in x.shape[2:])), x.dtype)
        for i, place in enumerate(places):
            source = slice(i * channels, (i + 1) * channels) if self.blocks_first else slice(i, None, len(places))
            y[trailing(slice(at, None, self.block) for at in place)] = x[:, source]
        return (y,)

    def simplify(self, node: Node) -> list[Value]:
        shape, order = self.axes(node.outputs[0].shape)
        blocks = reshape(node.inputs[0], [shape[axis] for axis in order])
        return [reshape(transpose(blocks, inverse(order)), node.outputs[0].shape)]


@register
class SpaceToDepth(_Blocks):
    name = "space_to_depth"

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        self.relate_blocks(s, outputs[0], inputs[0], [*inputs, *outputs])

    def reach(self, node: Node, index: int, size: int) -> Reach:
        return Reach(0, 0, self.block - 1, self.block)

    def compute(self, *inputs: Array) -> tuple[Array]:
        (x,) = inputs
        places = np.ndindex((self.block,) * (x.ndim - 2))
        parts = [x[trailing(slice(at, None, self.block) for at in place)] for place in places]
        y = np.stack(parts, 1 if self.blocks_first else 2)
        return (y.reshape(len(y), math.prod(y.shape[1:3]), *y.shape[3:]),)

    def simplify(self, node: Node) -> list[Value]:
        shape, order = self.axes(node.inputs[0].shape)
        return [reshape(transpose(reshape(node.inputs[0], shape), order), node.outputs[0].shape)]
