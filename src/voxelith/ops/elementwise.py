"""The base of ops that work element by element, with broadcasting, and the cast."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

import numpy as np

from voxelith.errors import DTypeError
from voxelith.ir import Footprint, Gradients, Node, Op, Operands, Reach, Value, apply, register
from voxelith.shapes import Dim, Operand, Solver
from voxelith.shapes.dtypes import BOOL, FLOAT64, Array, DType, Number, arithmetic, extremes, is_float, is_half, promote

Domain: TypeAlias = Literal["all", "numbers", "floats"]
_Input = TypeVar("_Input")


@dataclass(frozen=True)
class Scalar:
    """A Python number as an attribute. Unlike numbers, 1 and 1.0 and True all differ, as do 0.0 and -0.0."""

    value: Number = field(compare=False)
    _text: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_text", repr(self.value))

    def __repr__(self) -> str:
        return self._text


def _is_whole(number: Number | None) -> bool:
    return number is not None and number % 1 == 0


def _is_half(operand: Value | Number) -> bool:
    return isinstance(operand, Value) and is_half(operand.dtype)


def check_fits(number: Number, dtype: DType) -> DType:
    lowest, highest = extremes(dtype)
    limit = int(np.finfo(FLOAT64).max)
    whole_enough = lowest <= number <= highest and number % 1 == 0
    if not (isinstance(number, float) or abs(number) <= limit if is_float(dtype) else whole_enough):
        raise DTypeError(f"{dtype} cannot hold the number {number}: cast the array to a type that can.")
    return dtype


def relate_broadcast(s: Solver, inputs: Operands, y: Operand) -> None:
    if len(inputs) == 1:
        s.same_shape(inputs[0], y)
    elif None not in [s.rank(x) for x in inputs]:
        s.gives_shape(y, s.broadcast([(x, x.shape) for x in inputs]))
    if len(inputs) > 1 and (rank := s.rank(y)) is not None:
        # The result has the greatest rank among the inputs, and a size of 1 only where all the inputs have.
        if len(unknown := [x for x in inputs if x.dims is None]) == 1 and all(
            len(x.shape) < rank for x in inputs if x.dims is not None
        ):
            s.has_rank(unknown[0], rank)
        for x in (x for x in inputs if x.dims is not None):
            for axis in (axis for axis in range(-min(rank, len(x.shape)), 0) if s.known(y[axis]) == 1):
                s.agree(f"sizes on axis {axis}", (x, x[axis]), (y, y[axis]))


def broadcast_footprints(node: Node) -> list[Footprint]:
    y = node.outputs[0].shape
    added = (len(y) - len(x.shape) for x in node.inputs)
    return [
        {axis: Reach(axis + skip) for axis, size in enumerate(x.shape) if size == y[axis + skip]}
        for x, skip in zip(node.inputs, added, strict=True)
    ]


@dataclass(frozen=True)
class Elementwise(Op):
    """The base of elementwise ops, whose operands are tensors or Python numbers.

    The numbers are attributes: `scalars` lists them, with None in the tensors' places.
    """

    scalars: tuple[Scalar | None, ...] = field(default=(), kw_only=True, repr=False)
    broadcasts: bool = field(default=True, kw_only=True)  # Otherwise the shapes must be equal.

    domain: ClassVar[Domain] = "all"

    @abstractmethod
    def function(self, *operands: Any) -> Any:
        """Compute the op in NumPy."""

    def partials(self, dy: Value, y: Value, *operands: Any) -> Sequence[Any]:
        """Return dy times the derivative by each operand. The caller drops the entries for Python numbers."""
        return ()

    def on_sizes(self, s: Solver, *operands: Any) -> Dim | Number | None:
        """Apply the op to numbers, size expressions and unknowns (None). See `ops.sizes`.

        Return None unless the result is a number or an expression again.
        """
        whole = [x if isinstance(x, Dim) else Dim(int(x)) for x in operands if isinstance(x, Dim) or _is_whole(x)]
        return self.on_dims(s, *whole) if len(whole) == len(operands) else None

    def on_dims(self, s: Solver, *operands: Any, **_: Any) -> Dim | Number | None:
        return None

    def operand_dtypes(self, given: Sequence[DType | Number]) -> list[DType]:
        """Return the dtype that each operand is converted to."""
        dtype = promote(given, fractional=self.domain == "floats")
        if self.domain == "numbers" and dtype == BOOL:
            raise DTypeError("it takes numbers, not bool: cast an operand first.")
        return [arithmetic(dtype)] * len(given)

    def result_dtype(self, given: Sequence[DType | Number]) -> DType:
        return promote(given, fractional=self.domain == "floats")

    def operands(self, inputs: Sequence[_Input]) -> list[_Input | Number]:
        """Return all the operands: the inputs, with the Python numbers in their places."""
        rest = iter(inputs)
        return [next(rest) if scalar is None else scalar.value for scalar in self.scalars] or list(inputs)

    def relate(self, s: Solver, inputs: Operands, outputs: Operands) -> None:
        def result(dtypes: list[DType]) -> DType:
            given = self.operands(dtypes)
            for operand, dtype in zip(given, self.operand_dtypes(given), strict=True):
                if not isinstance(operand, np.dtype):
                    check_fits(operand, dtype)
            return self.result_dtype(given)

        s.gives_dtype(outputs[0], inputs, result)
        if len(inputs) == 1 and not isinstance(self, Cast):
            s.suggest_dtype(*inputs, *outputs)
        if self.broadcasts:
            return relate_broadcast(s, inputs, outputs[0])
        s.suggest_dtype(*inputs)
        for axis, x in product(range(s.same_rank(*inputs, *outputs) or 0), (*inputs[1:], *outputs)):
            s.agree(f"sizes on axis {axis}", (inputs[0], inputs[0][axis]), (x, x[axis]))

    def reference(self, *inputs: Array) -> tuple[Array]:
        return (self.evaluate(inputs, [x.dtype for x in inputs]),)

    def evaluate(self, inputs: Sequence[Array], dtypes: Sequence[DType]) -> Array:
        """Compute the op in NumPy as for inputs of these dtypes. The arrays may hold them with more digits."""
        pairs = zip(self.operands(inputs), self.operand_dtypes(self.operands(dtypes)), strict=True)
        return np.asarray(self.function(*(np.asarray(x).astype(dtype) for x, dtype in pairs)))

    def gradient(self, node: Node, dy: Value, *_: Value | None) -> Gradients:
        operands: list[Any] = self.operands(node.inputs)
        # The derivatives of ops in the domain "all" only add, multiply by dy or choose. Those of other ops are longer
        # formulas, so their 16-bit operands are widened first.
        y, *wide = (widen(x) if self.domain != "all" and _is_half(x) else x for x in (node.outputs[0], *operands))
        partials = self.partials(widen(dy), y, *wide)
        return [partial for partial, x in zip(partials, operands, strict=False) if isinstance(x, Value)]

    def footprints(self, node: Node) -> Sequence[Footprint]:
        return broadcast_footprints(node)

    def arguments(self, inputs: Sequence[str]) -> list[str]:
        return super().arguments(list(map(str, self.operands(inputs))))

    def with_numbers(self, operands: Sequence[object]) -> Elementwise:
        scalars = tuple(Scalar(x) if isinstance(x, int | float) else None for x in operands)
        return replace(self, scalars=scalars if any(scalars) else ())

    def __call__(self, *operands: Any) -> Value:
        return apply(self.with_numbers(operands), *(x for x in operands if isinstance(x, Value))).outputs[0]


@register
class Cast(Elementwise):
    """Converts to another dtype. Floats round to the nearest, and integers wrap round.

    A float that becomes an integer loses its fraction and saturates, and NaN becomes 0.
    """

    name = "cast"

    dtype: DType

    def operand_dtypes(self, given: Sequence[Any]) -> list[DType]:
        return [arithmetic(given[0])]

    def result_dtype(self, given: Sequence[DType | Number]) -> DType:
        return self.dtype

    def function(self, *operands: Array) -> Array:
        (x,) = operands
        if not is_float(x.dtype) or self.dtype.kind not in "iu":
            return x.astype(self.dtype)
        (lowest, highest), x = extremes(self.dtype), np.nan_to_num(x.astype(FLOAT64))
        too_high = x >= float(highest)
        return np.where(too_high, highest, np.where(too_high, 0, np.maximum(x, lowest)).astype(self.dtype))

    def partials(self, dy: Value, y: Value, *_: Any) -> Sequence[Any]:
        return (dy,)

    def on_dims(self, s: Solver, x: Dim) -> Dim | None:
        return x if self.dtype.itemsize >= 4 else None


def cast(x: Value, dtype: DType) -> Value:
    return x if x.dtype == dtype else Cast(dtype)(x)


def widen(x: Value) -> Value:
    """Cast x to the float dtype that arithmetic on it is done in."""
    return cast(x, arithmetic(promote([x.dtype], fractional=True)))
