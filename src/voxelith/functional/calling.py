"""An operator is written for graph values. A call on arrays traces it once for each kind of arguments."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import wraps
from itertools import chain, repeat
from typing import Any, ParamSpec, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from voxelith import ir
from voxelith.arguments import as_number, is_sequence
from voxelith.backends.cuda import DeviceArray, is_on_gpu
from voxelith.errors import ArgumentError, DeviceError, DTypeError, ShapeError
from voxelith.functional.values import Value
from voxelith.runtime.arrays import AnyArray, as_operand, gpu_of, result_converter, view_of
from voxelith.runtime.cpu_runner import CpuRunner
from voxelith.runtime.function import GraphFunction, copy_as
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import Array, parse_dtype

Operand: TypeAlias = Value | ArrayLike
Out: TypeAlias = ArrayLike | None

_Arguments = ParamSpec("_Arguments")
_MOST_TRACES = 256  # for each operator
_PLAIN = frozenset({int, float, bool, str, type(None), type, tuple, list})
# The first touch of fresh memory takes as long as most operators do.
_POOL = MemoryPool(largest=256 << 20)
_OPERATORS: list["_Operator"] = []


def operator(function: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
    """Parameters that are annotated as an `Operand`, or a sequence of them, take arrays. `out` is seen to here."""
    _OPERATORS.append(general := _Operator(function))
    traces = general.traces

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        arrays: list[Any] = []
        trace = traces.get(_describe(args, kwargs, arrays))
        if trace and trace.run_small:
            results = trace.run_small(arrays)
            return results[0] if trace.is_single else tuple(results)
        return general.call(args, kwargs)

    return call


def forget_traces() -> None:
    """Drop all traces. This must follow a change of VOXELITH_TARGET, which a small call reads only once."""
    for general in _OPERATORS:
        general.traces.clear()


class _Operator:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._name = function, function.__name__
        self._parameters = inspect.signature(function).parameters
        kinds = {name: parameter.annotation for name, parameter in self._parameters.items()}
        self._required = {name for name, kind in kinds.items() if kind == Operand}
        self._operands = {name for name, kind in kinds.items() if kind in (Operand, Operand | None)}
        self._sequences = {name for name, kind in kinds.items() if kind == Sequence[Operand]}
        self.traces: dict[Hashable, _Trace] = {}

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        out = kwargs.pop("out", None) if "out" in self._parameters else None
        given: list[Any] = []
        self._map_operands(lambda _, value: given.append(value), args, kwargs)
        if any(isinstance(value, Value) for value in given):
            if out is not None:
                raise ArgumentError(f"{self._name}: out is for a call on arrays, and this one extends a graph.")
            return self._function(*args, **kwargs)
        has_array = any(as_number(value) is None for value in given)

        def convert(name: str, value: Any) -> Any:
            number = as_number(value) if has_array else None
            return as_operand(value, f"{self._name}: {name}") if number is None else number

        args, kwargs = self._map_operands(convert, args, kwargs)
        arrays: list[Any] = []
        key = _describe(args, kwargs, arrays, trusted=True)
        if (trace := self.traces.get(key)) is None:
            trace = self.traces[key] = self._trace(args, kwargs)
            for oldest in list(self.traces)[:-_MOST_TRACES]:
                self.traces.pop(oldest, None)
        results = trace.run(self._name, arrays, out)
        results = [*[out] * (out is not None), *map(result_converter([*given, out]), results[out is not None :])]
        return results[0] if trace.is_single else tuple(results)

    def _trace(self, args: Sequence[Any], kwargs: dict[str, Any]) -> "_Trace":
        inputs: list[ir.Value] = []

        def stand_in(name: str, value: Any) -> Any:
            if not isinstance(value, np.ndarray | DeviceArray):
                return value
            inputs.append(ir.Value(name, TensorType(value.shape, value.dtype)))
            return Value(inputs[-1])

        args, kwargs = self._map_operands(stand_in, args, kwargs)
        return _Trace(self._function(*args, **kwargs), inputs)

    def _map_operands(
        self, change: Callable[[str, Any], Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Any other argument that is an array becomes a list. Surplus ones pass, for Python to refuse."""

        def changed(name: str, value: Any) -> Any:
            if name in self._sequences:
                if not is_sequence(value) or not len(value):
                    raise ArgumentError(f"{self._name}: {name} must be a list of one or more arrays, not {value!r}.")
                return [change(f"{name}[{index}]", item) for index, item in enumerate(value)]
            if name not in self._operands:
                return _without_arrays(value)
            if value is None and name in self._required:
                raise ArgumentError(f"{self._name}: {name} must be an array, not None.")
            return None if value is None else change(name, value)

        positional = map(changed, chain(self._parameters, repeat("")), args)
        return list(positional), {name: changed(name, value) for name, value in kwargs.items()}


def _without_arrays(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_without_arrays, value))
    return value.tolist() if isinstance(value, np.ndarray) else value


def _describe(args: Iterable[Any], kwargs: dict[str, Any], arrays: list[Any], trusted: bool = False) -> Hashable:
    """Return a key for all that a trace depends on, and add the call's arrays to `arrays`.

    Unless the call is `trusted`, the key is None if any argument needs converting.
    """
    key: list[Hashable] = [*kwargs]
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind is np.ndarray:
            arrays.append(value)
            key.append((value.shape, value.strides, value.dtype))
        elif kind is DeviceArray:
            arrays.append(value)
            key.append((value.shape, value.dtype))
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
        self._result = graph.outputs[0]
        self._function = GraphFunction(graph, [np.array(x.data) for x in graph.parameters], training=True, pool=_POOL)
        self.run_small: Callable[[Sequence[Array]], list[Array]] | None = None

    def run(self, where: str, arrays: Sequence[Any], out: Any) -> list[Any]:
        if out is None:
            runner = self._function.runner(arrays)
            if isinstance(runner, CpuRunner) and runner.is_small and len(runner.plan.arguments) == len(arrays):
                self.run_small = runner.run_small
            return self._function.run(arrays)
        target = self._check_out(where, out)
        if isinstance(target, DeviceArray):
            if not any(map(target.may_share_memory, arrays)):
                return self._function.run(arrays, out=target)
            results = self._function.run(arrays)
            copy_as(target.dtype).run(results[:1], out=target)
            return results
        if gpu_of(arrays) is not None:
            raise DeviceError(f"{where}: an operand is on a GPU, so out must be there too.")
        if target.dtype.isnative and target.flags.aligned and not any(np.may_share_memory(target, x) for x in arrays):
            return self._function.run(arrays, out=target)
        results = self._function.run(arrays)
        target[...] = results[0]
        return results

    def _check_out(self, where: str, out: Any) -> AnyArray:
        if not isinstance(out, np.ndarray | DeviceArray) and not hasattr(out, "__dlpack__"):
            raise ArgumentError(f"{where}: out must be an array in memory, not {type(out).__name__}.")
        target, y = (as_operand if is_on_gpu(out) else view_of)(out, f"{where}: out"), self._result
        if target.shape != y.shape:
            raise ShapeError(f"{where} gives the shape {y.shape}, but out has {target.shape}.")
        if parse_dtype(where, target.dtype) != y.dtype:
            raise DTypeError(f"{where} gives {y.dtype}, but out is {target.dtype}.")
        repeats = any(size > 1 and not stride for size, stride in zip(target.shape, target.strides, strict=True))
        # JAX's arrays, which are changed through `at`, must never be written.
        is_writable = not hasattr(out, "at") if isinstance(target, DeviceArray) else target.flags.writeable
        if not is_writable or (repeats and 0 not in y.shape):
            raise ArgumentError(f"{where}: out must be writable, and hold each element in a place of its own.")
        return target
