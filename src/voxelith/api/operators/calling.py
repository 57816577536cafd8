"""An operator is written for graph values. A call on arrays traces it once for each kind of arguments."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import wraps
from typing import Any, ParamSpec, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from voxelith import ir
from voxelith.api.values import Value
from voxelith.errors import ArgumentError, DTypeError, ShapeError
from voxelith.ir import Array
from voxelith.ops.arguments import as_number, is_sequence
from voxelith.runtime import Executable, as_array, result_converter
from voxelith.runtime.arrays import view_of
from voxelith.shapes import TensorType

Operand: TypeAlias = Value | ArrayLike
Out: TypeAlias = ArrayLike | None

_Arguments = ParamSpec("_Arguments")
_MOST_TRACES = 256  # for each operator
_PLAIN = frozenset({int, float, bool, str, type(None), type, tuple, list})
_TRACES: list[dict[Hashable, "_Trace"]] = []


def operator(function: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    """Parameters that are annotated as an `Operand`, or a sequence of them, take arrays. `out` is seen to here."""
    parameters = inspect.signature(function).parameters
    annotations = {name: parameter.annotation for name, parameter in parameters.items()}
    operands = {name for name, kind in annotations.items() if kind in (Operand, Operand | None)}
    sequences = {name for name, kind in annotations.items() if kind == Sequence[Operand]}
    traces: dict[Hashable, _Trace] = {}
    _TRACES.append(traces)

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays: list[Array] = []
        trace = traces.get(_describe(args, kwargs, arrays))
        if trace and trace.run_small:
            results = trace.run_small(arrays)
            return results[0] if trace.is_single else tuple(results)
        return call_slowly(args, kwargs)

    def call_slowly(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        where, out = function.__name__, kwargs.pop("out", None) if "out" in parameters else None
        if len(args) > len(parameters):
            return function(*args, **kwargs)  # It raises Python's own error.
        names, given = [*list(parameters)[: len(args)], *kwargs], [*args, *kwargs.values()]

        def map_operands(change: Callable[[str, Any], Any], values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
            changed = []
            for name, value in zip(names, values, strict=True):
                if name in sequences:
                    if not is_sequence(value) or not len(value):
                        raise ArgumentError(f"{where}: {name} must be a list of one or more arrays, not {value!r}.")
                    value = [change(f"{name}[{index}]", item) for index, item in enumerate(value)]
                elif name in operands and value is not None:
                    value = change(name, value)
                elif name in operands and parameters[name].default is not None:
                    raise ArgumentError(f"{where}: {name} must be an array, not None.")
                changed.append(value.tolist() if isinstance(value, np.ndarray) and name not in operands else value)
            return changed[: len(args)], dict(zip(kwargs, changed[len(args) :], strict=True))

        originals: list[Any] = []
        map_operands(lambda _, value: originals.append(value), given)
        if any(isinstance(value, Value) for value in originals):
            if out is not None:
                raise ArgumentError(f"{where}: out is for a call on arrays, and this one extends a graph.")
            return function(*args, **kwargs)

        has_array = any(as_number(value) is None for value in originals)

        def convert(name: str, value: Any) -> Any:
            number = as_number(value) if has_array else None
            return as_array(value, f"{where}: {name}") if number is None else number

        args, kwargs = map_operands(convert, given)
        arrays: list[Array] = []
        key = _describe(args, kwargs, arrays, trusted=True)
        if (trace := traces.get(key)) is None:
            inputs: list[ir.Value] = []

            def stand_in(name: str, value: Any) -> Any:
                if not isinstance(value, np.ndarray):
                    return value
                inputs.append(ir.Value(name, TensorType(value.shape, value.dtype)))
                return Value(inputs[-1])

            positional, named = map_operands(stand_in, [*args, *kwargs.values()])
            trace = _Trace(function(*positional, **named), inputs)
            if len(traces) >= _MOST_TRACES:
                traces.pop(next(iter(traces), None), None)
            traces[key] = trace
        results = list(map(result_converter(originals), trace.run(where, arrays, out)))
        results[0] = results[0] if out is None else out
        return results[0] if trace.is_single else tuple(results)

    return call


def forget_traces() -> None:
    """A small call does not look at the environment again, so this must follow a change of VOXELITH_TARGET."""
    for traces in _TRACES:
        traces.clear()


def _describe(args: Iterable[Any], kwargs: dict[str, Any], arrays: list[Array], trusted: bool = False) -> Hashable:
    """All that a trace depends on; the arrays go to `arrays`. None, unless `trusted`, if anything needs converting."""
    key: list[Hashable] = [*kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is np.ndarray:
            arrays.append(value)
            key.append((value.shape, value.strides, value.dtype))
        elif (kind is list or kind is tuple) and value and type(value[0]) not in _PLAIN:
            key.append(_describe(value, {}, arrays, trusted))
        elif trusted or kind in _PLAIN:
            key.append(repr(value))  # It tells 1 from 1.0 and True, and 0.0 from -0.0.
        else:
            return None
    return tuple(key)


class _Trace:
    def __init__(self, results: Value | Sequence[Value], inputs: Sequence[ir.Value]) -> None:
        self.is_single = isinstance(results, Value)
        graph = ir.Graph([y._value for y in ([results] if isinstance(results, Value) else results)], inputs)
        self._result, self._parameters = graph.outputs[0], [np.asarray(x.data) for x in graph.parameters]
        self._executable = Executable(graph, self._parameters, training=True)
        self.run_small: Callable[[Sequence[Array]], list[Array]] | None = None

    def run(self, where: str, arrays: Sequence[Array], out: Any) -> list[Array]:
        if out is None:
            plan = self._executable.plan(arrays)
            if plan.is_small and len(plan.arguments) == len(arrays):
                self.run_small = plan.run_small
            return self._executable.run(arrays)
        target = self._check_out(where, out)
        if target.dtype.isnative and target.flags.aligned and not any(np.may_share_memory(target, x) for x in arrays):
            return self._executable.run(arrays, out=target)
        results = self._executable.run(arrays)
        target[...] = results[0]
        return results

    def _check_out(self, where: str, out: Any) -> Array:
        if not isinstance(out, np.ndarray) and not hasattr(out, "__dlpack__"):
            raise ArgumentError(f"{where}: out must be an array in memory, not {type(out).__name__}.")
        target, y = view_of(out, f"{where}: out"), self._result
        if target.shape != y.shape:
            raise ShapeError(f"{where} gives the shape {y.shape}, but out has {target.shape}.")
        if target.dtype.type is not y.dtype.type and target.dtype.newbyteorder("=") != y.dtype:
            raise DTypeError(f"{where} gives {y.dtype}, but out is {target.dtype}.")
        repeats = any(size > 1 and not stride for size, stride in zip(target.shape, target.strides, strict=True))
        if not target.flags.writeable or (repeats and target.size):
            raise ArgumentError(f"{where}: out must be writable, and hold each element in a place of its own.")
        return target
