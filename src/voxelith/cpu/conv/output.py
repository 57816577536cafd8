"""The output stage of a convolution: the check for sums that are not finite, and the store.

Winograd spreads a NaN or an infinity over its whole tile. So its kernels store NaN wherever a sum is not finite, and
raise a flag; the direct kernel then runs in repair mode, and computes again only the blocks that hold a NaN.
"""

from collections.abc import Sequence
from contextlib import nullcontext

from voxelith.cpu.builder import Builder, Condition, Index, Pointer, Variable, Vector


class NanWatch:
    def __init__(self, k: Builder) -> None:
        self._k = k
        self._total = Variable(k.vector(0))

    def note(self, value: Vector) -> None:
        self._total.value = value.fma(0, self._total.value)

    def mark(self, values: Sequence[Vector]) -> list[Vector]:
        """Note the values, and turn infinities into NaN, which every activation keeps."""
        self.note(sum(values[1:], values[0]))
        return [value.fma(0, value) for value in values]

    def raise_flag(self) -> None:
        with self._k.when(self._seen()):
            self._k.pointer("flag")[0] = 1

    def must_compute(self) -> Condition:
        """For a direct kernel that, in repair mode, has noted the present contents of its block."""
        return self._k.argument("repair").equals(0) | self._seen()

    def _seen(self) -> Condition:
        return self._total.value.is_nan().any()


def store(
    k: Builder,
    places: Sequence[Pointer],
    values: Sequence[Vector],
    lanes: Index,
    ahead: Index,
    exist: Sequence[Condition] = (),
) -> None:
    """Store the first `lanes` lanes of each value. With `exist`, places from some point on may be missing.

    A later store will go `ahead` elements further on. Its line is asked for now, since stores wait for theirs in turn.
    """
    is_full = k.index(lanes) > k.lanes - 1
    for whole in k.cases(is_full & exist[-1] if exist else is_full):
        if whole:
            for streams in k.cases(k.argument("stream") > 0):
                for place, value in zip(places, values, strict=True):
                    if streams:
                        place.stream(value)
                    else:
                        (place + ahead).prefetch(2)
                        place.store(value)
        else:
            for mask in k.masks(0, lanes) if exist else [k.mask(0, lanes)]:
                for index, (place, value) in enumerate(zip(places, values, strict=True)):
                    with k.when(exist[index]) if exist else nullcontext():
                        (place + ahead).prefetch(2)
                        place.store(value, mask)
