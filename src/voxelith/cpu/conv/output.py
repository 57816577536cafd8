"""The output stage of a convolution: the check for sums that are not finite, and the store.

Winograd spreads a NaN or an infinity over its whole tile. So its kernels store NaN wherever a sum is not finite, and
raise a flag; the direct kernel then runs in repair mode, and computes again only the blocks that hold a NaN.
"""

from collections.abc import Sequence

from voxelith.cpu.builder import Builder, Condition, Index, Pointer, Variable, Vector
from voxelith.cpu.tensor import Tensor

# A larger result would be gone from the caches before its reader comes, so it may as well bypass them.
STREAMED_BYTES = 24 << 20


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


def can_stream(y: Tensor, axis: int, lanes: int) -> bool:
    """Whether `y` is large, and all its runs along `axis` start on a vector's boundary."""
    others = (stride for index, stride in enumerate(y.strides) if index != axis and y.shape[index] > 1)
    return y.nbytes >= STREAMED_BYTES and all(stride % lanes == 0 for stride in others)


def store(k: Builder, places: Sequence[Pointer], values: Sequence[Vector], lanes: Index) -> None:
    """Store the first `lanes` lanes of each value."""
    for streams in k.cases((k.argument("stream") > 0) & (k.index(lanes) > k.lanes - 1)):
        for mask in [None] if streams else k.masks(0, lanes):
            for place, value in zip(places, values, strict=True):
                if streams:
                    place.stream(value)
                else:
                    place.store(value, mask)
