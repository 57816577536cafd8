"""The base of ops on (batch, channels, *spatial) that also take the channels last."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from voxelith.ir import Footprint, Node, Op, Reach, Value, Values, apply
from voxelith.ops.views import inverse, transpose
from voxelith.ops.window import channel_order
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import Array


@dataclass(frozen=True)
class Spatial(Op):
    """An op with spatial axes, whose first input and outputs may have the channels last.

    Subclasses see only the channels first. A transposition is only a view, and kernels follow the strides, so the other
    layout costs nothing.
    """

    channels_last: bool = field(default=False, kw_only=True)

    def sizes(self, x: Operand) -> list[Dim]:
        return [x[axis] for axis in channel_order(len(x.shape), self.channels_last)]

    def spatial_names(self, s: Solver, operands: Sequence[Operand], arguments: Mapping[str, object]) -> Sequence[str]:
        """Return the names of the operands' spatial axes, or no names while their rank is unknown.

        Each of the `arguments` that is a tuple must have one entry for each spatial axis.
        """
        lengths = {name: len(value) for name, value in arguments.items() if isinstance(value, tuple)}
        if lengths and all(x.dims is None for x in operands):
            s.has_rank(operands[-1], 2 + max(lengths.values()))
        if (rank := s.same_rank(*operands)) is None:
            return ()
        if not 3 <= rank <= 5:
            s.fail(f"takes batch, channels and 1 to 3 spatial axes, but {operands[0]} has {rank} axes")
        for argument, length in lengths.items():
            if length != rank - 2:
                s.fail(f"needs one {argument} for each of its {rank - 2} spatial axes, but was given {length}")
        names = ("depth", "height", "width")[5 - rank :]
        for size, name in zip(self.sizes(operands[0]), ("batch", "channels", *names), strict=True):
            s.label(size, name)
        return names

    def gives(self, s: Solver, y: Operand, sizes: Sequence[Dim | int | None]) -> None:
        s.gives_shape(y, [sizes[axis] for axis in inverse(channel_order(len(sizes), self.channels_last))])

    def reference(self, *inputs: Array) -> tuple[Array, ...]:
        if not self.channels_last:
            return self.compute(*inputs)
        return tuple(np.moveaxis(y, 1, -1) for y in self.compute(np.moveaxis(inputs[0], -1, 1), *inputs[1:]))

    def expand(self, node: Node) -> Values | None:
        if not self.channels_last:
            return self.simplify(node)
        x = transpose(node.inputs[0], channel_order(len(node.inputs[0].shape), channels_last=True))
        outputs = apply(replace(self, channels_last=False), x, *node.inputs[1:]).outputs
        return [transpose(y, inverse(channel_order(len(y.shape), channels_last=True))) for y in outputs]

    def footprints(self, node: Node) -> Sequence[Footprint]:
        shape = node.inputs[0].shape
        batch, _, *spatial = channel_order(len(shape), self.channels_last)
        reaches = ((axis, self.reach(node, index, shape[axis])) for index, axis in enumerate(spatial))
        return [{batch: Reach(batch)} | {axis: replace(reach, axis=axis) for axis, reach in reaches if reach}]

    def reach(self, node: Node, index: int, size: int) -> Reach | None:
        """Return the reach along one spatial axis, on which the input has `size`. `footprints` fills in its `axis`."""
        return None

    def compute(self, *inputs: Array) -> tuple[Array, ...]:
        """Do the work of `reference` for tensors with the channels first."""
        raise NotImplementedError

    def simplify(self, node: Node) -> list[Value] | None:
        """Do the work of `expand` for tensors with the channels first."""
        return None


def empty_axis(name: str, x: Operand, size: Dim, _: Dim) -> str:
    """Return the complaint of an op that needs a cell along the spatial axis of this name."""
    return f"needs a {name} of at least 1, but {x} has {size}"
