"""How much memory a process may use, and how much of that is left for the work."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, replace
from numbers import Real
from typing import cast

from voxelith.errors import ArgumentError, OutOfMemoryError
from voxelith.system import limits

_DEFAULT_SHARE = 0.8  # of the free memory
RESERVED_BYTES = 96 << 20  # for LLVM's work, the kernels, the plans and the allocator's waste
LARGE_MODEL_BYTES = 16 << 20  # Loading more weights than this leaves enough unused memory to be worth releasing.
MOST_HELD_BYTES = 32 << 20  # Under a given budget, a file's array that is larger stays on disk.

_UNITS = {"": 1} | {p + i: base**n for n, p in enumerate("kmgt", 1) for i, base in (("", 1000), ("i", 1024))}


def parse_bytes(size: object) -> int:
    number = size
    if isinstance(size, str) and (found := re.fullmatch(r"(\d+\.?\d*|\.\d+) *([kmgt]i?|)b?", size.strip().lower())):
        number = float(found[1]) * _UNITS[found[2]]
    if isinstance(number, bool) or not isinstance(number, Real) or not 1 <= cast(float, number) < 2**80:
        raise ArgumentError(f"memory must be a size such as '2GB' or '512MiB', or a number of bytes, not {size!r}.")
    return round(float(number))


def format_bytes(size: float) -> str:
    """Write a size to three digits, rounded up, and as `parse_bytes` reads it."""
    power = min(max(int(math.log10(max(size, 1))) // 3, 0), 4)
    step = 10 ** max(len(str(int(size))) - 3, 0)
    return f"{math.ceil(size / step) * step / 1000**power:g}{('B', 'kB', 'MB', 'GB', 'TB')[power]}"


@dataclass(frozen=True)
class Budget:
    """A bound on a process's resident size, or else on only the work's own arrays, as on a GPU.

    `taken` is resident already, or set aside. `other_peak` is the most that the run needs at any other time than this,
    as while it loads the model or writes the result.
    """

    total: int
    taken: int = 0
    is_given: bool = True
    is_of_process: bool = False
    other_peak: int = 0
    resident: int | None = None  # when it was made, if it bounds this process
    least_for_tiles: int = 32 << 20  # In less, tiles would be nearly all halo.
    jitter: int = 8 << 20  # Two starts of one program differ by less.

    @staticmethod
    def now(total: int | Budget | None, sharers: int = 1) -> Budget:
        """Return this process's budget, by default most of the free memory. One that is made already stays as it is."""
        if isinstance(total, Budget):
            return total
        resident = limits.resident_bytes()
        default = resident + int(_DEFAULT_SHARE * min(limits.free_bytes() / sharers, limits.mappable_bytes()))
        return Budget(total or default, resident + RESERVED_BYTES, total is not None, True, resident=resident)

    @staticmethod
    def of_gpu(total: int | Budget | None, free: int, most: int) -> Budget:
        """Return the budget of the tensors on a GPU."""
        if isinstance(total, Budget):
            return total
        return Budget(total or min(int(_DEFAULT_SHARE * free), most), 0, total is not None)

    @property
    def working(self) -> int:
        return self.total - self.taken

    def less_buffers(self, size: int) -> Budget:
        """Set aside what readers and writers take, which is no array of the work's own."""
        return self.less(size * self.is_of_process)

    def less(self, size: int) -> Budget:
        return replace(self, taken=self.taken + size)

    def holds(self, size: int) -> bool:
        """Tell whether a file's array should be kept in memory. The least budget must not depend on the given one."""
        return size <= (MOST_HELD_BYTES if self.is_given else max(self.working // 4, MOST_HELD_BYTES))

    def is_about(self, working: int) -> bool:
        return working <= self.working + self.jitter

    def refusal(self, working: int, advice: str = "") -> OutOfMemoryError:
        """Return the error for work that needs so many bytes, which names the smallest budget that would do."""
        # Planning has grown the process, and would do so again.
        grown = 0 if self.resident is None else max(limits.resident_bytes() - self.resident, 0)
        least = max(self.taken + grown + working, self.other_peak) + self.jitter
        given = "A memory budget of {}" if self.is_given else "The default budget of {}, most of the free memory,"
        error = OutOfMemoryError(
            f"{given.format(format_bytes(self.total))} is too small for this network and volume. "
            f"The smallest that would do is {format_bytes(least)}. {advice}".strip()
        )
        error._least = least
        return error
