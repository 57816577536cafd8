"""The geometry of a sliding window: kernel, stride, dilation and padding along each spatial axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from voxelith.ops.arguments import one_of, whole_number
from voxelith.shapes import Dim, Operand, Solver

PerAxis: TypeAlias = int | Sequence[int]
PaddingArgument: TypeAlias = int | str | Sequence[int | Sequence[int]]
# (before, after), or "same" or "same_lower": the odd cell goes after or before.
Padding: TypeAlias = tuple[int, int] | str

AXIS_NAMES = ("depth", "height", "width")

_Size = TypeVar("_Size", int, Dim)
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Axis:
    stride: int = 1
    dilation: int = 1
    padding: Padding = (0, 0)

    def span(self, kernel: _Size) -> _Size:
        return (kernel - 1) * self.dilation + 1

    def output_size(self, size: _Size, kernel: _Size) -> _Size:
        if isinstance(self.padding, str):
            return (size + (self.stride - 1)) // self.stride
        return (size + sum(self.padding) - self.span(kernel)) // self.stride + 1

    def pads(self, size: int, kernel: int) -> tuple[int, int]:
        if not isinstance(self.padding, str):
            return self.padding
        total = max(0, (self.output_size(size, kernel) - 1) * self.stride + self.span(kernel) - size)
        before = total // 2 if self.padding == "same" else total - total // 2
        return before, total - before

    def relate(self, s: Solver, name: str, x: Operand, y: Operand, axis: int, kernel: Dim) -> None:
        s.at_least(kernel, 1, lambda size, _: f"needs a kernel, but its {name} is {size}")
        if not isinstance(self.padding, str):
            s.at_least(
                x[axis],
                self.span(kernel) - sum(self.padding),
                lambda size, least: (
                    f"needs a {name} of at least {least} for its window to fit "
                    f"(dilation {self.dilation}, padding {self.padding}), but {x} has {size}"
                ),
            )
        s.gives(y, axis, self.output_size(x[axis], kernel))


@dataclass(frozen=True)
class Window:
    """Each field has one entry an axis, or is a single entry that stands for any number of axes."""

    stride: int | tuple[int, ...] = 1
    dilation: int | tuple[int, ...] = 1
    padding: int | str | tuple[tuple[int, int], ...] = 0

    @staticmethod
    def parse(op: str, stride: object, padding: object, dilation: object) -> Window:
        def numbers(name: str, value: object) -> int | tuple[int, ...]:
            return _each(value, lambda item: whole_number(op, name, item, 1)) or whole_number(op, name, value, 1)

        def pair(value: object) -> tuple[int, int]:
            before, after = sides if (sides := _each(value, lambda side: side)) and len(sides) == 2 else (value, value)
            return whole_number(op, "padding", before, 0), whole_number(op, "padding", after, 0)

        pads: int | str | tuple[tuple[int, int], ...]
        if isinstance(padding, str):
            pads = 0 if one_of(op, "padding", padding, ("valid", "same", "same_lower")) == "valid" else padding
        else:
            pads = _each(padding, pair) or whole_number(op, "padding", padding, 0)
        return Window(numbers("stride", stride), numbers("dilation", dilation), pads)

    def lengths(self) -> dict[str, int]:
        """The number of axes that each per-axis field speaks of."""
        return {name: len(value) for name, value in vars(self).items() if isinstance(value, tuple)}

    def axis(self, index: int) -> Axis:
        padding = self.padding[index] if isinstance(self.padding, tuple) else self.padding
        return Axis(
            self.stride if isinstance(self.stride, int) else self.stride[index],
            self.dilation if isinstance(self.dilation, int) else self.dilation[index],
            (padding, padding) if isinstance(padding, int) else padding,
        )

    def __str__(self) -> str:
        return "(" + ", ".join(f"{name} {value}" for name, value in vars(self).items()) + ")"


def _each(value: object, convert: Callable[[object], _Item]) -> tuple[_Item, ...]:
    """The converted items of a sequence; none for anything else."""
    items = value.tolist() if isinstance(value, np.ndarray) else value
    return tuple(map(convert, items)) if isinstance(items, Sequence) and not isinstance(items, str | bytes) else ()
