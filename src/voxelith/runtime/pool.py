"""Blocks of memory that outlive a run. The first touch of fresh memory can cost more than the layer that fills it."""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import Array
from voxelith.system.memory import MemoryBlock


class MemoryPool:
    """Keeps one spare block for each region, of up to `largest` bytes. It needs no lock: a block leaves in one step."""

    def __init__(self, largest: float = math.inf) -> None:
        self.largest = largest
        self.expected: Sequence[int] = ()  # by region: the most that runs will ask, which spares growing step by step
        self._spares: dict[int, MemoryBlock] = {}
        self._loans: dict[int, _Loan] = {}

    @property
    def spare_bytes(self) -> int:
        return sum(block.bytes.size for block in list(self._spares.values()))

    def clear(self) -> None:
        self._spares = {}

    def take(self, region: int, size: int) -> MemoryBlock:
        self._loans.pop(region, None)
        block = self._spares.pop(region, None)
        size = max(size, self.expected[region]) if 0 <= region < len(self.expected) else size
        # One that is much too large is dropped, or a result would hold on to the memory of an earlier, larger scan.
        if block is None or not size <= block.bytes.size <= 2 * size:
            del block
            return MemoryBlock(size)
        return block

    @contextmanager
    def arguments(self, tensors: Sequence[Tensor]) -> Iterator[list[Array]]:
        """Yield arrays for a caller to fill, in regions that no plan uses."""
        blocks = {-2 - index: self.take(-2 - index, tensor.nbytes) for index, tensor in enumerate(tensors)}
        yield [tensor.over(block.bytes) for block, tensor in zip(blocks.values(), tensors, strict=True)]
        for region, block in blocks.items():
            self.give_back(region, block)

    def give_back(self, region: int, block: MemoryBlock) -> None:
        if block.bytes.size <= self.largest:
            self._spares[region] = block

    def lend(self, region: int, block: MemoryBlock, size: int) -> Array:
        """Return the first `size` bytes for a caller to keep. The block comes back when their last view is gone."""
        owner = np.asarray(block.bytes[:size].data)  # Through a memoryview, later views refer to this array.
        weakref.finalize(owner, _give_back, weakref.ref(self), region, block).atexit = False
        self._loans[region] = _Loan(owner, block)
        return owner


class _Loan:
    """While this lives, the unlent rest of a block stays resident, in the hope that it returns before the next run."""

    def __init__(self, owner: Array, block: MemoryBlock) -> None:
        weakref.finalize(self, _trim, weakref.ref(owner), block).atexit = False


def _give_back(pool: weakref.ref[MemoryPool], region: int, block: MemoryBlock) -> None:
    if alive := pool():
        alive.give_back(region, block)


def _trim(owner: weakref.ref[Array], block: MemoryBlock) -> None:
    if (alive := owner()) is not None:
        block.release_after(alive.size)
