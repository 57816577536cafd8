"""The public `Value`, a thin wrapper around `ir.Value`, and the functions with which operators add graph nodes."""

import operator
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from voxelith import ir
from voxelith.arguments import as_name, as_number, whole_number
from voxelith.errors import ArgumentError, DTypeError
from voxelith.ops import arithmetic
from voxelith.ops.elementwise import Elementwise
from voxelith.ops.joining import Gather
from voxelith.ops.matmul import MatMul
from voxelith.ops.sizes import apply_sized
from voxelith.ops.slicing import Cut, Slice
from voxelith.ops.views import ExpandDims
from voxelith.runtime.arrays import as_array
from voxelith.shapes import Dim, Shape, Size, TensorType
from voxelith.shapes.dtypes import parse_dtype


def _operator(op: Elementwise, reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    return lambda value, other: elementwise(op, a=other, b=value) if reflected else elementwise(op, a=value, b=other)


class Value:
    """A tensor that is not computed yet: an input, or what an operator returns when it is given one.

    It has Python's arithmetic, its comparisons, and indexing by numbers, slices, `...` and None.
    """

    __array_ufunc__ = None  # This makes NumPy leave `array + value` to `__radd__`.

    def __init__(self, value: ir.Value, name: str | None = None) -> None:
        self._value, self._name = value, name

    @property
    def name(self) -> str | None:
        return self._name or self._value.name

    def named(self, name: str) -> "Value":
        """Name this value for listings, messages and saved files, and return it."""
        self._value.name = as_name("named", name)
        return self

    @property
    def shape(self) -> Shape:
        """The shape as far as it is known.

        An unknown rank or size is None, and a size may be an expression in named sizes.
        """
        return self._value.type.shape

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return self._value.type.dtype

    __add__, __radd__ = _operator(arithmetic.Add()), _operator(arithmetic.Add(), reflected=True)
    __sub__, __rsub__ = _operator(arithmetic.Subtract()), _operator(arithmetic.Subtract(), reflected=True)
    __mul__, __rmul__ = _operator(arithmetic.Multiply()), _operator(arithmetic.Multiply(), reflected=True)
    __truediv__, __rtruediv__ = _operator(arithmetic.Divide()), _operator(arithmetic.Divide(), reflected=True)
    __pow__, __rpow__ = _operator(arithmetic.Power()), _operator(arithmetic.Power(), reflected=True)
    __lt__, __gt__ = _operator(arithmetic.Less()), _operator(arithmetic.Greater())
    __le__, __ge__ = _operator(arithmetic.LessEqual()), _operator(arithmetic.GreaterEqual())

    def __eq__(self, other: Any) -> "Value":  # type: ignore[override]
        return elementwise(arithmetic.Equal(), a=self, b=other)

    def __ne__(self, other: Any) -> "Value":  # type: ignore[override]
        return elementwise(arithmetic.NotEqual(), a=self, b=other)

    __hash__ = object.__hash__

    def __neg__(self) -> "Value":
        return elementwise(arithmetic.Negative(), x=self)

    def __abs__(self) -> "Value":
        return elementwise(arithmetic.Abs(), x=self)

    def __matmul__(self, other: Any) -> Any:
        return build(MatMul(), a=self, b=other)

    def __rmatmul__(self, other: Any) -> Any:
        return build(MatMul(), a=other, b=self)

    def __getitem__(self, index: Any) -> "Value":
        entries = list(index) if isinstance(index, tuple) else [index]
        split = next((at for at, entry in enumerate(entries) if entry is ...), len(entries))
        leading = _index(self, entries[:split], from_end=False)
        return _index(leading, entries[split + 1 :], from_end=True)

    __iter__ = None  # Indexing could not tell where an axis of unknown size ends.

    def __bool__(self) -> bool:
        raise ArgumentError("A graph value is not computed yet, so it is neither true nor false: use vx.where.")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise DTypeError("A graph value is not computed yet, so only Voxelith's operators can take it.")

    def __repr__(self) -> str:
        return f"<Value {self.name!r}: {self._value.type}>" if self.name else f"<Value: {self._value.type}>"


def build_all(op: ir.Op, **operands: Any) -> tuple[Value, ...]:
    """Add a node for the op, and return its outputs. An array becomes a parameter, and None is an input left out."""
    given = {role: x for role, x in operands.items() if x is not None}
    inputs = (
        x._value if isinstance(x, Value) else ir.constant(as_array(x, f"{op.name}: {role}"))
        for role, x in given.items()
    )
    return tuple(map(Value, apply_sized(op, *inputs, roles=list(given)).outputs))


def build(op: ir.Op, **operands: Any) -> Any:
    """Add a node as `build_all` does, but return a single output by itself and not in a tuple."""
    outputs = build_all(op, **operands)
    return outputs[0] if len(outputs) == 1 else outputs


def elementwise(op: Elementwise, **operands: Any) -> Value:
    """Add a node for an elementwise op. A number is kept in the op, and adapts to the dtype of the tensors."""
    numbers = {role: as_number(x) for role, x in operands.items()}
    tensors = {
        role: x if isinstance(x, Value) else as_array(x, f"{op.name}: {role}")
        for role, x in operands.items()
        if numbers[role] is None
    }
    return build_all(op.with_numbers(list(numbers.values())), **tensors)[0]


def parse_cut(axis: int, start: object, stop: object, step: object) -> Cut:
    try:
        first, end, stride = (None if bound is None else operator.index(bound) for bound in (start, stop, step))  # type: ignore[arg-type]
    except TypeError:
        raise ArgumentError(
            f"slice: bounds must be whole numbers or None, not {start!r}, {stop!r}, {step!r}."
        ) from None
    if stride == 0:
        raise ArgumentError("slice: step must not be 0.")
    return Cut(axis, first, end, stride or 1)


def _index(x: Value, entries: Sequence[Any], from_end: bool) -> Value:
    """Apply index entries to x's first axes or, with `from_end`, to its last."""

    def numbered(items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        return enumerate(items, -len(items) if from_end else 0)

    cuts, picks = [], []
    for axis, entry in numbered([entry for entry in entries if entry is not None]):
        if isinstance(entry, slice):
            cuts.append(parse_cut(axis, entry.start, entry.stop, entry.step))
        elif isinstance(entry, Integral) and not isinstance(entry, bool):
            picks.append(Gather(axis, (int(entry),), ()))
        else:
            raise ArgumentError(f"A graph value is indexed by numbers, slices, one ... and None, not {entry!r}.")
    added = [axis for axis, entry in numbered([e for e in entries if not isinstance(e, Integral)]) if entry is None]
    # Removing an axis renumbers those beyond it, so the farthest is removed first.
    ops = [
        *[Slice(tuple(cuts))] * bool(cuts),
        *picks[:: 1 if from_end else -1],
        *[ExpandDims(tuple(added))] * bool(added),
    ]
    for op in ops:
        x = build(op, x=x)
    return x


def input(
    name: str, shape: Sequence[int | str | Dim | None] | None = None, dtype: DTypeLike | None = "float32"
) -> Value:
    """Create an input of a graph. None stands for an unknown size, rank or dtype. Sizes of the same name are equal."""
    as_name("input", name)
    element = None if dtype is None else parse_dtype(f"input {name!r}", dtype)
    return Value(ir.Value(name, TensorType(parse_shape(f"input {name!r}", shape), element)))


def parse_shape(where: str, shape: Sequence[int | str | Dim | None] | None) -> Shape:
    def parse(size: object) -> Size:
        if size is None or isinstance(size, Dim):
            return size
        return Dim.symbol(size) if isinstance(size, str) else whole_number(where, "a size", size, 0)

    if shape is not None and (isinstance(shape, str) or not isinstance(shape, Sequence)):
        raise ArgumentError(f"{where}: shape must be a tuple of sizes or None, not {shape!r}.")
    return None if shape is None else tuple(map(parse, shape))
