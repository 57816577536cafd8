"""The output stage of a convolution: the check for sums that are not finite, the activation and the store.

Winograd spreads a NaN or an infinity over its whole tile. So its kernels store NaN wherever a sum is not finite, and
raise a flag; the direct kernel then runs in repair mode, and computes again only the blocks that hold a NaN.
"""

from collections.abc import Sequence
from contextlib import nullcontext

from voxelith.cpu.builder import Builder, Condition, Index, Pointer, Variable, Vector
from voxelith.cpu.formulas import activate
from voxelith.ops.activation import Activation


class OutputStage:
    """After a store, a later one goes `ahead` elements further on."""

    def __init__(self, k: Builder, activation: Activation | None, ahead: Index) -> None:
        self._k, self._activation, self._ahead = k, activation, ahead
        self._noted = Variable(k.vector(0))  # 0 times everything noted: NaN as soon as anything is not finite

    def note(self, value: Vector) -> None:
        self._noted.value = value.fma(0, self._noted.value)

    def mark(self, sums: Sequence[Vector]) -> list[Vector]:
        """Note the sums, and turn infinities into NaN, which every activation keeps."""
        self.note(sum(sums[1:], sums[0]))
        return [value.fma(0, value) for value in sums]

    def raise_flag(self) -> None:
        with self._k.when(self._noted.value.is_nan().any()):
            self._k.pointer("flag")[0] = 1

    def must_compute(self) -> Condition:
        """For a direct kernel that, in repair mode, has noted the present contents of its block."""
        return self._k.argument("repair").equals(0) | self._noted.value.is_nan().any()

    def store(
        self, places: Sequence[Pointer], sums: Sequence[Vector], lanes: Index, exist: Sequence[Condition] = ()
    ) -> None:
        """Store the first `lanes` lanes of each. With `exist`, places from some point on may be missing."""
        k, values = self._k, [activate(self._activation, total) for total in sums]
        is_full = k.index(lanes) > k.lanes - 1
        for whole in k.cases(is_full & exist[-1] if exist else is_full):
            if whole:
                for streams in k.cases(k.argument("stream") > 0):
                    for place, value in zip(places, values, strict=True):
                        if streams:
                            place.stream(value)
                        else:
                            self._store_in_cache(place, value, None)
            else:
                for mask in k.masks(0, lanes) if exist else [k.mask(0, lanes)]:
                    for index, (place, value) in enumerate(zip(places, values, strict=True)):
                        with k.when(exist[index]) if exist else nullcontext():
                            self._store_in_cache(place, value, mask)

    def _store_in_cache(self, place: Pointer, value: Vector, mask: Condition | None) -> None:
        (place + self._ahead).prefetch(2)  # Stores wait for their lines one after another, and prefetches do not.
        place.store(value, mask)
