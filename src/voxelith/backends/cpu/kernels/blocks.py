"""Cuts a box of indices into smaller boxes, one for each task. The cut never depends on the number of threads."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from voxelith.backends.cpu.builder import Builder, Int
from voxelith.backends.cpu.schedule import Arguments
from voxelith.shapes.rounding import ceil_div, even_share, round_up

WIDEST_VECTOR = 16


def fill_block(sizes: Sequence[int], elements: int) -> list[int]:
    """Return the shape of a block of about so many elements, which takes whole axes from the last on while it can."""
    block: list[int] = []
    for size in reversed(sizes):
        share = even_share(size, elements // math.prod(block))
        block.insert(0, share if block or share == size else round_up(share, WIDEST_VECTOR))
    return block


def cut(sizes: Sequence[int], block: Sequence[int]) -> tuple[int, Arguments]:
    """Return the number of tasks, and the arguments that `each_block` reads. An empty axis has one empty block."""
    grid = [ceil_div(size, share) or 1 for size, share in zip(sizes, block, strict=True)]
    return math.prod(grid), {"grid": grid, "size": sizes, "block": block}


class Block:
    """The block of indices that one task takes, as a kernel sees it."""

    def __init__(self, k: Builder, rank: int, task: Int) -> None:
        sizes, shares = k.argument_list("size", rank), k.argument_list("block", rank)
        self.numbers = task.digits(*k.argument_list("grid", rank)[1:])
        self.starts = [number * share for number, share in zip(self.numbers, shares, strict=True)]
        self.counts = [(sizes[axis] - start).min(shares[axis]) for axis, start in enumerate(self.starts)]


@contextmanager
def each_block(k: Builder, rank: int) -> Iterator[Block]:
    with k.tasks() as task:
        yield Block(k, rank, task)
