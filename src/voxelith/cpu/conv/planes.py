"""Winograd's transforms along two axes at once, in registers, between a tensor and one vector for each point."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from voxelith.cpu.builder import Builder, Condition, Index, Int, Pointer, Variable, Vector
from voxelith.cpu.conv.layer import Layer, Operands
from voxelith.cpu.conv.output import NanWatch, store
from voxelith.cpu.conv.winograd import Transform
from voxelith.cpu.functions import activate


@dataclass(frozen=True)
class Side:
    """The positions of a tile along one axis. One that lies outside the tensor has offset 0."""

    transform: Transform
    exist: list[Condition]
    offsets: list[Int]

    @staticmethod
    def of_input(o: Operands, layer: Layer, axis: int, transform: Transform, first_output: Int) -> "Side":
        positions = [first_output - o.before[axis] + i * layer.dilation[axis] for i in range(transform.points)]
        return Side._of(transform, positions, o.input[axis], o.x.strides[2 + axis])

    @staticmethod
    def of_output(o: Operands, layer: Layer, axis: int, transform: Transform, first_output: Int) -> "Side":
        positions = [first_output + i * layer.dilation[axis] for i in range(transform.outputs)]
        return Side._of(transform, positions, o.output[axis], o.y.strides[2 + axis])

    @staticmethod
    def _of(transform: Transform, positions: Sequence[Int], size: Int, stride: Int) -> "Side":
        exist = [position.within(size) for position in positions]
        offsets = [e.select(position * stride, size.k.index(0)) for e, position in zip(exist, positions, strict=True)]
        return Side(transform, exist, offsets)


def forward_plane(
    k: Builder, x: Pointer, outer: Side, inner: Side, mask: Condition | None
) -> Iterator[tuple[int, Vector]]:
    """Each point's index and value. What lies outside the tensor counts as zero."""
    halfway = [[Variable(k.vector(0)) for _ in inner.offsets] for _ in outer.offsets]
    for exists, offset, results in zip(outer.exist, outer.offsets, halfway, strict=True):
        with k.when(exists):
            values = []
            for is_inside, step in zip(inner.exist, inner.offsets, strict=True):
                place, inside = x + offset + step, k.broadcast(Condition, is_inside)
                values.append(inside.select(place.load(), k.vector(0)) if mask is None else place.load(mask & inside))
            for result, value in zip(results, inner.transform.forward(values), strict=True):
                result.value = value
    for j, column in enumerate(zip(*halfway, strict=True)):
        for i, value in enumerate(outer.transform.forward([result.value for result in column])):
            yield i * len(inner.offsets) + j, value
        k.keep_order()


def backward_plane(
    k: Builder,
    points: Pointer,
    step: Index,
    y: Pointer,
    outer: Side,
    inner: Side,
    lanes: Index,
    ahead: Index,
    layer: Layer,
    bias: Vector,
    watch: NanWatch,
) -> None:
    """From points that lie `step` apart, through the output stage, into the first `lanes` lanes of y."""
    rows, columns = outer.transform.points, inner.transform.points
    halfway = [
        outer.transform.backward([(points + step * (i * columns + j)).load() for i in range(rows)])
        for j in range(columns)
    ]
    # All before the first branch, or LLVM would move the transform into it and keep every point alive until then.
    totals = [
        watch.mark([value + bias for value in inner.transform.backward(row)]) for row in zip(*halfway, strict=True)
    ]
    for exists, offset, sums in zip(outer.exist, outer.offsets, totals, strict=True):
        with k.when(exists):
            results = [activate(layer.activation, total) for total in sums]
            store(k, [y + offset + step for step in inner.offsets], results, lanes, ahead, inner.exist)
