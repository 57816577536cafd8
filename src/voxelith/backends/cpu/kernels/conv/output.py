"""The output stage of a convolution: all that happens between a finished sum and memory.

In order: the check for sums that are not finite, the epilogue, the moments, and the store.

Winograd spreads a NaN or an infinity over its whole tile. So its kernels store NaN wherever a sum is not finite, and
raise a flag; the direct kernel then runs in repair mode, and computes again only the blocks that hold a NaN.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial, reduce
from itertools import groupby
from operator import and_

from voxelith.backends.common.reducers import SUM
from voxelith.backends.cpu.builder import Builder, Condition, Index, Int, Pointer, Variable, Vector
from voxelith.backends.cpu.kernels.conv.layer import CHANNEL_AXIS, ConvSchedule, Operands
from voxelith.backends.cpu.kernels.reducers import across_lanes
from voxelith.backends.cpu.schedule import section
from voxelith.shapes.dtypes import FLOAT64, STORED_HALF

_NOT_FINITE = 1  # The value of a layer's flag that asks for a repair.


def is_repairing(k: Builder) -> Condition:
    """Tell whether a direct kernel is in repair mode. Its `repair` argument is the layer's flag, or else a zero."""
    return k.pointer("repair")[0].equals(_NOT_FINITE)


@contextmanager
def output_stage(
    k: Builder, schedule: ConvSchedule, o: Operands, task: Int, group: Int, ahead: Index
) -> Iterator["OutputStage"]:
    """Yield the output stage of one task, which keeps to one group, and then write the task's record of moments.

    Each store prefetches the place `ahead` elements further on, where a later store will go.
    """
    stage, layer = OutputStage(k, schedule, o, group, ahead), schedule.output_layer
    if layer.moments:
        with k.loop(0, 2 * schedule.moment_cells, k.lanes) as index:
            (section(k, "moments", FLOAT64) + index).store(k.vector(0, FLOAT64))
    yield stage
    if layer.moments:
        with k.loops(2, layer.filters) as (power, f):
            cell = section(k, "moments", FLOAT64) + power * schedule.moment_cells
            total = (
                (cell + f).splat() if stage.lanes_are_channels else across_lanes(SUM, [(cell + f * k.lanes).load()])[0]
            )
            (k.pointer("records", FLOAT64) + ((task * 2 + power) * layer.filters + f)).store(total, None, 0)


class OutputStage:
    def __init__(self, k: Builder, schedule: ConvSchedule, o: Operands, group: Int, ahead: Index) -> None:
        self._k, self._layer, self._y, self._ahead = k, schedule.output_layer, o.y.pointer, ahead
        self._first_filter, self._cells = group * schedule.output_layer.filters, schedule.moment_cells
        self.lanes_are_channels = schedule.vector_axis == CHANNEL_AXIS
        self._writes_channels = schedule.result_axis == CHANNEL_AXIS
        self._whole = [k.pointer(f"epilogue {index}", dtype) for index, dtype in enumerate(self._layer.whole)]
        self._noted = Variable(k.vector(0))  # 0 times everything noted: NaN as soon as anything is not finite

    def note(self, value: Vector) -> None:
        self._noted.value = value.fma(0, self._noted.value)

    def mark(self, sums: Sequence[Vector]) -> list[Vector]:
        """Note the sums, and if the layer can be repaired, turn infinities into NaN."""
        self.note(sum(sums[1:], sums[0]))
        return [value.fma(0, value) if self._layer.is_repairable else value for value in sums]

    def raise_flag(self) -> None:
        with self._k.when(self._noted.value.is_nan().any()):
            flag = self._k.pointer("flag")
            flag[0] = flag[0].max(_NOT_FINITE)

    def forget(self) -> None:
        self._noted.value = self._k.vector(0)

    def must_compute(self) -> Condition:
        """Return whether a direct kernel must compute its block: in repair mode, if a noted value is not finite."""
        return ~is_repairing(self._k) | self._noted.value.is_nan().any()

    def finish(self, sample: Int, f: Index, value: Vector, whole: Sequence[Vector] = ()) -> Vector:
        """Apply the epilogue, if there is one, to a sum of filter `f` of the group."""
        epilogue = self._layer.epilogue
        return (
            epilogue.at(self._k, "epilogue", sample, self._first_filter + f, self.lanes_are_channels)(value, *whole)
            if epilogue
            else value
        )

    def finish_all(self, sample: Int, filters: Sequence[Index], sums: Sequence[Vector]) -> list[Vector]:
        return self._k.interleaved([partial(self.finish, sample, *each) for each in zip(filters, sums, strict=True)])

    def store(
        self,
        sample: Int,
        filters: Sequence[Index],
        offsets: Sequence[Int],
        sums: Sequence[Vector],
        lanes: Index,
        exist: Sequence[Condition] = (),
    ) -> None:
        """Finish the sums, add them to any moments, and store the first `lanes` lanes of each.

        `exist` says which sums belong to y. The offsets of the others must be safe to read.
        """
        k, is_full = self._k, self._k.index(lanes) > self._k.lanes - 1
        values = [] if self._whole else self.finish_all(sample, filters, sums)
        for is_whole in k.cases(reduce(and_, exist, is_full)):
            for mask in [None] if is_whole else self.masks(lanes, may_be_full=bool(exist)):
                if self._whole:
                    operands = ([self._load(tensor + offset, mask) for tensor in self._whole] for offset in offsets)
                    values = [self.finish(sample, *each) for each in zip(filters, sums, operands, strict=True)]
                missing = () if is_whole else exist
                if self._layer.moments:
                    counted = [v.where(e.lanes(), 0) for v, e in zip(values, missing, strict=False)] or values
                    self.count(filters, [value.where(mask, 0) for value in counted])
                self.write(offsets, values, mask, missing)

    def masks(self, lanes: Index, may_be_full: bool) -> Iterator[Condition | None]:
        """Yield the mask of the first so many lanes, as `Builder.masks` does, for `write`."""
        k = self._k
        if not self._writes_channels:
            yield from k.masks(0, lanes) if may_be_full else [k.mask(0, lanes)]
        elif not (rest := self._layer.filters % k.lanes):
            yield None
        elif k.target.cheap_masks:
            yield k.mask(0, lanes)
        else:
            for is_full in k.cases(k.index(lanes) > rest) if may_be_full else [False]:
                yield None if is_full else k.mask(0, rest)

    def write(
        self, offsets: Sequence[Int], values: Sequence[Vector], mask: Condition | None, exist: Sequence[Condition] = ()
    ) -> None:
        k = self._k
        for streams in k.cases(k.argument("stream") > 0) if mask is None and not exist else [False]:
            for index, (offset, value) in enumerate(zip(offsets, values, strict=True)):
                with k.when(exist[index]) if exist else nullcontext():
                    if streams:
                        (self._y + offset).stream(value)
                    else:
                        # Stores wait for their lines one after another, and prefetches do not.
                        (self._y + offset + self._ahead).prefetch_to_write()
                        if mask is not None and self._writes_channels and not k.target.cheap_masks:
                            (self._y + offset).store_first(value, self._layer.filters % k.lanes)
                        else:
                            (self._y + offset).store(value, mask)

    def _load(self, place: Pointer, mask: Condition | None) -> Vector:
        (place + self._ahead).prefetch(2)
        return place.load(mask)

    def count(self, filters: Sequence[Index], values: Sequence[Vector]) -> None:
        """Add the values and their squares to the moments, lane by lane. float64 leaves the variance enough digits.

        They count as they will be stored, or a norm would blow up the rounding of a constant.
        """
        k = self._k
        values = [value.astype(STORED_HALF) for value in values] if self._layer.result == STORED_HALF else values
        for f, pairs in groupby(zip(filters, values, strict=True), lambda pair: pair[0]):
            cell = section(k, "moments", FLOAT64) + f * (1 if self.lanes_are_channels else k.lanes)
            total, squares = cell.load(), (cell + self._cells).load()
            for wide in (value.astype(FLOAT64) for _, value in pairs):
                total, squares = total + wide, wide.fma(wide, squares)
            cell.store(total)
            (cell + self._cells).store(squares)
