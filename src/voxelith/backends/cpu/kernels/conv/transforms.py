"""Winograd's F(m, r) along one axis: m outputs of an r-tap filter from n = m + r - 1 products.

    y = Aᵀ ((G w) ⊙ (Bᵀ x))

This is the transpose of multiplying two polynomials by evaluation and interpolation: A and G evaluate at n points, and
B interpolates. A strided convolution is a sum of unstrided ones, one for each phase of the input, and a transposed one
interleaves unstrided ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import ClassVar, TypeAlias

import numpy as np

from voxelith.backends.cpu.builder import Index, Int, Vector
from voxelith.backends.cpu.kernels.conv.layer import TransposedAxis
from voxelith.shapes.dtypes import Array

Matrix: TypeAlias = list[list[Fraction]]

# The points beside 0 and infinity, by the number of all. 2/3 and 3/2 cost the same as the usual 1 and 2, and cut the
# worst error tenfold. Eight points have ten times the error of six, which only half precision can afford.
_POINTS = {3: "1", 4: "1 -1", 5: "1 -1 1/2", 6: "2/3 -2/3 3/2 -3/2", 8: "1 -1 2 -2 1/2 -1/2"}


@dataclass(frozen=True)
class Transform:
    outputs: int
    taps: int

    stride: ClassVar[int] = 1

    @property
    def phases(self) -> int:
        """The number of outputs for each window, which is more than one in a transposed layer."""
        return 1

    @property
    def advance(self) -> int:
        """The inputs from one tile to the next."""
        return self.outputs * self.stride // self.phases

    @property
    def inputs(self) -> int:
        return (self.outputs - 1) * self.stride + self.taps

    @property
    def points(self) -> int:
        """The number of products for a tile."""
        return self.inputs

    @property
    def weight_numbers(self) -> Sequence[int]:
        """For each point, which of the transformed weights multiplies it."""
        return range(self.points)

    @property
    def weights(self) -> int:
        """The number of transformed weights."""
        return self.weight_numbers[-1] + 1

    def weight_of(self, point: Int) -> Int:
        """Look a point up in `weight_numbers` inside a kernel, where each number takes four bits of one integer."""
        if self.weights == self.points:
            return point
        return point.k.index(sum(n << 4 * i for i, n in enumerate(self.weight_numbers))) >> point * 4 & 15

    @property
    def middle_tap(self) -> int:
        """The input of a tile that is its baseline."""
        return self.taps // 2

    def baseline_of(self, output: Index) -> Index:
        """Return which sum of taps an output's baseline meets. Tap t is in the sum t % phases."""
        return 0

    @property
    def forward_operations(self) -> int:
        return {1: 0, 4: 4, 6: 12, 8: 26}[self.points]

    @property
    def backward_operations(self) -> int:
        return 0 if self.points == 1 else (self.points - 2) * (2 + self.outputs) // 2

    def __str__(self) -> str:
        return f"F({self.outputs},{self.taps})"

    @cached_property
    def matrices(self) -> tuple[Matrix, Matrix, Matrix]:
        """Aᵀ, G and Bᵀ, exactly. The denominators of interpolation go into G, which is applied only once."""
        if self.points == 1:
            return [[Fraction(1)]], [[Fraction(1)]], [[Fraction(1)]]
        finite = [Fraction(0), *map(Fraction, _POINTS[self.points].split())]

        def evaluate(terms: int) -> Matrix:
            at_infinity = [Fraction(power == terms - 1) for power in range(terms)]
            return [*([p**power for power in range(terms)] for p in finite), at_infinity]

        scales = [*(prod(p - q for q in finite if q != p) for p in finite), 1]
        g = [[entry / scale for entry in row] for row, scale in zip(evaluate(self.taps), scales, strict=True)]
        b = [*([*_with_roots([q for q in finite if q != p]), Fraction(0)] for p in finite), _with_roots(finite)]
        return _transposed(evaluate(self.outputs)), g, b

    def forward(self, x: Sequence[Vector]) -> list[Vector]:
        """Return Bᵀ x. The rows for p and -p are even ± odd, so they share their two parts."""
        if self.points == 1:
            return list(x)
        first, *middle, last = self.matrices[2]
        result = [_combine(first, x)]
        for row in middle[::2]:
            scale = row[-3]
            even, odd = _combine(row[::2], x[::2]), _combine([entry / scale for entry in row[1::2]], x[1::2])
            result += [_add(even, scale, odd), _add(even, -scale, odd)]
        return [*result, _combine(last, x)]

    def backward(self, m: Sequence[Vector]) -> list[Vector]:
        """Return Aᵀ m."""
        return list(m) if self.points == 1 else _summed(self.matrices[0], m)

    def weigh(self, w: Sequence[Vector]) -> list[Vector]:
        """Return G w."""
        return _evaluated(self.matrices[1], w)

    def spread(self, dy: Sequence[Vector]) -> list[Vector]:
        """Return A dy, the adjoint of `backward`."""
        return list(dy) if self.points == 1 else _evaluated(_transposed(self.matrices[0]), dy)

    def collect(self, m: Sequence[Vector]) -> list[Vector]:
        """Return Gᵀ m, the adjoint of `weigh`."""
        return _summed(_transposed(self.matrices[1]), m)


@dataclass(frozen=True)
class _Composite(Transform):
    """A transform that is put together from those of its phases. Its G has a row for each of the `weights`."""

    def forward(self, x: Sequence[Vector]) -> list[Vector]:
        return [_combine(row, x) for row in self.matrices[2]]

    def backward(self, m: Sequence[Vector]) -> list[Vector]:
        return [_combine(row, m) for row in self.matrices[0]]

    def weigh(self, w: Sequence[Vector]) -> list[Vector]:
        return [_combine(row, w) for row in self.matrices[1]]


@dataclass(frozen=True)
class StridedTransform(_Composite):
    """Three taps at stride 2: m outputs from 2m + 1 products, where a direct sum takes 3m.

    The outer taps meet only the even inputs, as F(m, 2). The middle tap meets only the odd ones, which need no
    transform. They are the last m points, and share one weight.
    """

    stride = 2

    @property
    def _even(self) -> Transform:
        return Transform(self.outputs, 2)

    @property
    def weight_numbers(self) -> Sequence[int]:
        return [min(point, self._even.points) for point in range(self.points)]

    def __str__(self) -> str:
        return f"F({self.outputs},2) in phases"

    @cached_property
    def matrices(self) -> tuple[Matrix, Matrix, Matrix]:
        m, (a, g, b) = self.outputs, (np.zeros((self.points, n), object) for n in (self.outputs, 3, self.points))
        even_a, g[: m + 1, ::2], b[: m + 1, ::2] = self._even.matrices
        a[: m + 1], g[m + 1 :, 1] = _transposed(even_a), 1
        a[m + 1 :] = b[m + 1 :, 1::2] = np.eye(m, dtype=int)
        return _fractions(a.T), _fractions(g[: self.weights]), _fractions(b)


@dataclass(frozen=True)
class TransposedTransform(_Composite):
    """One axis of a transposed layer, whose every phase is a plain convolution with some of the taps.

    The points are those of each phase in turn. A phase with one tap needs no transform, and its points share a weight.
    So three taps at stride 2 give 2m outputs from 2m + 1 products, where a direct sum takes 3m.
    """

    axis: TransposedAxis

    @property
    def phases(self) -> int:
        return self.axis.stride

    @property
    def inputs(self) -> int:
        return self.advance + self.axis.window - 1

    @cached_property
    def _parts(self) -> list[Transform]:
        return [Transform(self.advance, len(self.axis.places(phase))) for phase in range(self.phases)]

    @cached_property
    def weight_numbers(self) -> Sequence[int]:
        is_new = [part.taps > 1 or not point for part in self._parts for point in range(part.points)]
        return [count - 1 for count in accumulate(is_new)]

    @property
    def points(self) -> int:
        return len(self.weight_numbers)

    @property
    def middle_tap(self) -> int:
        return self.axis.window // 2

    def baseline_of(self, output: Index) -> Index:
        return (output + self.axis.lead % self.phases) % self.phases

    def __str__(self) -> str:
        return f"F({self.advance},{max(part.taps for part in self._parts)})" + " in phases" * (self.phases > 1)

    @cached_property
    def matrices(self) -> tuple[Matrix, Matrix, Matrix]:
        a, g, b = (np.zeros((self.points, n), object) for n in (self.outputs, self.taps, self.inputs))
        first = 0
        for phase, part in enumerate(self._parts):
            points, places = slice(first, first := first + part.points), self.axis.places(phase)
            taps = [phase + self.axis.lead - place * self.phases for place in places]
            identity = np.eye(self.advance, dtype=int)
            own_a, g[points, taps], own_b = part.matrices if part.taps > 1 else (identity, 1, identity)
            a[points, phase :: self.phases], b[points, places.start : places.start + part.points] = (
                np.array(own_a).T,
                own_b,
            )
        return _fractions(a.T), _fractions(g[np.unique(self.weight_numbers, return_index=True)[1]]), _fractions(b)


def transposed_transforms(axis: TransposedAxis) -> tuple[Transform, ...]:
    """Return the transforms for an axis of a transposed layer, with the larger tile first."""
    if axis.taps == 1:
        return (IDENTITY,)
    is_usual = axis.stride <= 2 and axis.taps <= axis.stride + 2
    return tuple(TransposedTransform(m * axis.stride, axis.taps, axis) for m in (4, 2) if is_usual)


IDENTITY = Transform(1, 1)

# The transforms for each kernel size, with the larger tile first.
TRANSFORMS = {1: (IDENTITY,), 3: (Transform(4, 3), Transform(2, 3)), 4: (Transform(3, 4),), 5: (Transform(2, 5),)}
COARSE_TRANSFORMS = {**TRANSFORMS, 3: (Transform(6, 3), Transform(4, 3))}
STRIDED_TRANSFORMS = (StridedTransform(4, 3), StridedTransform(2, 3))


def _with_roots(roots: Sequence[Fraction]) -> list[Fraction]:
    """Return the coefficients of the monic polynomial with these roots, lowest power first."""
    return list(map(Fraction, np.poly(np.array(roots))[::-1]))


def _fractions(matrix: Array) -> Matrix:
    return [list(map(Fraction, row)) for row in matrix.tolist()]


def _transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


def _evaluated(matrix: Matrix, terms: Sequence[Vector]) -> list[Vector]:
    """Multiply by a matrix with a row for each point. The rows for p and -p are even ± odd."""
    first, *middle, last = matrix
    halves = [(_combine(row[::2], terms[::2]), _combine(row[1::2], terms[1::2])) for row in middle[::2]]
    return [
        _combine(first, terms),
        *(v for even, odd in halves for v in (even + odd, even - odd)),
        _combine(last, terms),
    ]


def _summed(matrix: Matrix, m: Sequence[Vector]) -> list[Vector]:
    """Multiply by a matrix with a column for each point.

    Its even rows need only the sum of the values at p and -p, and its odd rows only their difference.
    """
    pairs = list(zip(m[1:-1:2], m[2:-1:2], strict=True))
    halves = [m[0], *(a + b for a, b in pairs), m[-1]], [m[0], *(a - b for a, b in pairs), m[-1]]
    return [_combine([row[0], *row[1:-1:2], row[-1]], halves[i % 2]) for i, row in enumerate(matrix)]


def _combine(coefficients: Sequence[Fraction], values: Sequence[Vector]) -> Vector:
    (first, total), *rest = sorted(
        ((c, v) for c, v in zip(coefficients, values, strict=True) if c), key=lambda t: t[0] != 1
    )
    if first != 1:
        total *= float(first)
    for coefficient, value in rest:
        total = _add(total, coefficient, value)
    return total


def _add(total: Vector, coefficient: Fraction, value: Vector) -> Vector:
    if abs(coefficient) == 1:
        return total + value if coefficient == 1 else total - value
    return value.fma(float(coefficient), total)
