"""The geometry of a sliding window: kernel, stride, dilation and padding along each spatial axis."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from voxelith.arguments import each, listed, one_of, whole_number, whole_numbers
from voxelith.errors import ArgumentError
from voxelith.ir import Reach
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import Array

PerAxis: TypeAlias = int | Sequence[int]
PaddingArgument: TypeAlias = int | str | Sequence[int | Sequence[int]]
# Padding is (before, after), or the name of a rule: "same" and "same_lower" put an odd cell after or before, and
# "same_end" puts all the padding after.
Padding: TypeAlias = tuple[int, int] | str

_LONGEST_SPAN = 2**60  # Kernels add a few spans in 64-bit integers, which must not overflow.

_Size = TypeVar("_Size", int, Dim)
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Axis:
    stride: int = 1
    dilation: int = 1
    padding: Padding = (0, 0)
    # "full" keeps a last window that overhangs the padded input, and "ceil" does unless it begins after the input.
    rounding: str = "floor"

    def span(self, kernel: _Size) -> _Size:
        return (kernel - 1) * self.dilation + 1

    def output_size(self, size: _Size, kernel: _Size | int) -> _Size:
        if isinstance(self.padding, str):
            return (size + (self.stride - 1)) // self.stride
        span: Any = (kernel - 1) * self.dilation + 1
        return (size + (sum(self.padding) + self.overhang(kernel)) - span) // self.stride + 1

    def overhang(self, kernel: Dim | int) -> int:
        """Return how far beyond the padding the last window may reach."""
        if self.rounding == "floor" or isinstance(self.padding, str):
            return 0
        inside = self.span(Dim.of(kernel).constant) - 1 - self.padding[1]
        return self.stride - 1 if self.rounding == "full" else min(self.stride - 1, inside)

    def pads(self, size: int, kernel: int) -> tuple[int, int]:
        if not isinstance(self.padding, str):
            return self.padding
        total = max(0, (self.output_size(size, kernel) - 1) * self.stride + self.span(kernel) - size)
        before = {"same": total // 2, "same_lower": total - total // 2, "same_end": 0}[self.padding]
        return before, total - before

    def reach(self, size: int, kernel: int) -> Reach:
        before, _ = self.pads(size, kernel)
        return Reach(0, -before, self.span(kernel) - 1 - before, self.stride)

    def transposed_size(self, size: _Size, kernel: _Size) -> _Size:
        """Return the least input size whose output size is `size` or, under "same" padding, the greatest."""
        if isinstance(self.padding, str):
            return size * self.stride
        return (size - 1) * self.stride + self.span(kernel) - sum(self.padding)

    def windows(self, s: Solver, name: str, x: Operand, size: Dim, kernel: Dim) -> Dim:
        """Return how many windows fit into x's `size`, and state that at least one must."""
        kernel = kernel_size(s, name, kernel)
        s.at_least(Dim(_LONGEST_SPAN), self.span(kernel), lambda _, span: self._too_long(s.known(kernel), span))
        if not isinstance(self.padding, str):
            s.at_least(
                size,
                self.span(kernel) - sum(self.padding) - self.overhang(kernel),
                lambda size, least: (
                    f"needs a {name} of at least {least} for its window to fit (kernel_size {s.known(kernel) or '?'}, "
                    f"dilation {self.dilation}, padding {self.padding}), but {x} has {size}"
                ),
            )
        return self.output_size(size, kernel)

    def _too_long(self, kernel: int | None, span: Dim) -> str:
        return f"has kernel_size {kernel} and dilation {self.dilation}, which span {span} cells: more than 2^60"


@dataclass(frozen=True)
class Window:
    """A window's stride, dilation and padding. Each has one entry an axis, or a single entry for any number of axes."""

    stride: int | tuple[int, ...] = 1
    dilation: int | tuple[int, ...] = 1
    padding: int | str | tuple[tuple[int, int], ...] = 0

    @staticmethod
    def parse(op: str, stride: object, padding: object, dilation: object) -> Window:
        pads: int | str | tuple[tuple[int, int], ...]
        if isinstance(padding, str):
            names = ("valid", "same", "same_lower", "same_end")
            pads = 0 if one_of(op, "padding", padding, names) == "valid" else padding
        else:
            pads = parse_pads(op, padding)
        return Window(whole_numbers(op, "stride", stride, 1), whole_numbers(op, "dilation", dilation, 1), pads)

    def axis(self, index: int, rounding: str = "floor") -> Axis:
        padding = along(self.padding, index)
        pair = (padding, padding) if isinstance(padding, int) else padding
        return Axis(along(self.stride, index), along(self.dilation, index), pair, rounding)  # type: ignore[arg-type]

    def pads(self, sizes: Sequence[int], kernel: Sequence[int]) -> list[tuple[int, int]]:
        return [self.axis(index).pads(size, kernel[index]) for index, size in enumerate(sizes)]

    def taps(self, x: Array, kernel: Sequence[int], counts: Sequence[int]) -> Iterator[tuple[tuple[int, ...], Array]]:
        """Yield, for the references, each tap and the view of x that it reads. x is padded along its last axes."""
        axes = [self.axis(index) for index in range(len(kernel))]
        for tap in np.ndindex(*kernel):
            starts = (t * axis.dilation for t, axis in zip(tap, axes, strict=True))
            index = (slice(at, at + n * a.stride, a.stride) for at, n, a in zip(starts, counts, axes, strict=True))
            yield tap, x[trailing(index)]

    def attributes(self) -> list[str]:
        """Return the fields that differ from their defaults, as a listing shows them."""
        brief = ((name, _briefly(value)) for name, value in vars(self).items())
        return [f"{name}={value}" for name, value in brief if value != getattr(Window, name)]


def _briefly(argument: object) -> object:
    """Shorten a tuple of equal numbers to that one number."""
    if not isinstance(argument, tuple):
        return argument
    entries = tuple(map(_briefly, argument))
    return entries[0] if len(set(entries)) == 1 and isinstance(entries[0], int) else entries


def kernel_size(s: Solver, name: str, size: Dim) -> Dim:
    """Return the kernel's size along the named axis, as a number if it is known, and state that it is at least 1."""
    size = s.fixed(size)
    s.at_least(size, 1, lambda size, _: f"needs a kernel, but its {name} is {size}")
    return size


def parse_pads(op: str, padding: object) -> int | tuple[tuple[int, int], ...]:
    def pair(value: object) -> tuple[int, int]:
        if len(sides := listed(value)) not in (1, 2):
            raise ArgumentError(f"{op}: padding must hold numbers or (before, after) pairs, not {value!r}.")
        return whole_number(op, "padding", sides[0], 0), whole_number(op, "padding", sides[-1], 0)

    return each(padding, pair) or whole_number(op, "padding", padding, 0)


def along(argument: _Item | tuple[_Item, ...], index: int) -> _Item:
    return argument[index] if isinstance(argument, tuple) else argument


def trailing(index: Iterable[object]) -> Any:
    """Return an index that applies to an array's last axes."""
    return ..., *index


def channel_order(rank: int, channels_last: bool) -> tuple[int, ...]:
    """Return the positions of the batch, channel and spatial axes, in that order."""
    return (0, rank - 1, *range(1, rank - 1)) if channels_last else tuple(range(rank))
