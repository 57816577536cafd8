"""The transforms of a `WinogradRows` tile along the depth and the height, which it does together in registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from voxelith.backends.cpu.builder import Condition, Index, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.conv.layer import InputStage
from voxelith.backends.cpu.kernels.conv.output import OutputStage
from voxelith.backends.cpu.kernels.conv.winograd import Side, TileCursor

_AHEAD = 48  # The CPU's own prefetcher cannot follow so many rows, so each load fetches this far along its own.


@dataclass(frozen=True)
class Plane:
    """A tile's inputs or outputs along both axes."""

    outer: Side
    inner: Side

    def baseline(self, x: Pointer, mask: Condition | None, exists: Condition, prepare: InputStage) -> Vector:
        """Return the input under the middle tap of the plane's first output, or zero if that is padding."""
        i, j = self.outer.transform.middle_tap, self.inner.transform.middle_tap
        value = Variable(x.k.vector(0))
        with x.k.when(exists & self.outer.exist[i] & self.inner.exist[j]):
            value.value = prepare((x + self.outer.offsets[i] + self.inner.offsets[j]).load(mask), mask)
        return value.value

    def forward(
        self, x: Pointer, mask: Condition | None, exists: Condition, prepare: InputStage, baseline: Vector
    ) -> Iterator[tuple[int, Vector]]:
        """Yield each point's index and value, for the input less the baseline. Outside the tensor, the input is 0."""
        k, outer, inner = x.k, self.outer, self.inner
        padding_row = inner.transform.forward([-baseline] * len(inner.offsets))
        halfway = [list(map(Variable, padding_row)) for _ in outer.offsets]
        for row_exists, offset, results in zip(outer.exist, outer.offsets, halfway, strict=True):
            with k.when(exists & row_exists):
                values = []
                for is_inside, step in zip(inner.exist, inner.offsets, strict=True):
                    place, inside = x + offset + step, is_inside.lanes()
                    if mask is None:
                        (place + _AHEAD).prefetch(1)
                        values.append(inside.select(prepare(place.load(), None), k.vector(0)))
                    else:
                        values.append(prepare(place.load(mask & inside), mask & inside))
                for result, value in zip(results, inner.transform.forward([v - baseline for v in values]), strict=True):
                    result.value = value
        for j, column in enumerate(zip(*halfway, strict=True)):
            for i, value in enumerate(outer.transform.forward([result.value for result in column])):
                yield i * len(inner.offsets) + j, value
            k.keep_order()

    def backward(
        self,
        points: Pointer,
        step: int,
        tile: TileCursor,
        f: Int,
        y: Int,
        bias: Vector,
        lanes: Index,
        stage: OutputStage,
    ) -> None:
        """Transform the points, which lie `step` apart, and store the first `lanes` lanes of the outputs at offset y.

        `bias` includes the baseline's product.
        """
        outer, inner = self.outer, self.inner
        rows, columns = outer.transform.points, inner.transform.points
        halfway = [
            outer.transform.backward([(points + (i * columns + j) * step).load() for i in range(rows)])
            for j in range(columns)
        ]
        # All sums are marked before the first branch, or LLVM would move the transform into it and keep every point
        # alive until then.
        sums: Sequence[Sequence[Vector]] = [
            stage.mark([value + bias for value in inner.transform.backward(row)]) for row in zip(*halfway, strict=True)
        ]
        for exists, offset, row in zip(outer.exist, outer.offsets, sums, strict=True):
            with y.k.when(exists):
                stage.store(
                    tile.batch,
                    [f] * len(row),
                    [y + offset + column for column in inner.offsets],
                    row,
                    lanes,
                    inner.exist,
                )
