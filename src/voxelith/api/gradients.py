"""Gradients of graphs, and of functions that are made of operators."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike

from voxelith import ir, passes
from voxelith.api.graph import Graph, bind, one_or_tuple
from voxelith.api.parameters import Statistics, arrays_of
from voxelith.arguments import flag, is_sequence, listed, whole_number
from voxelith.errors import ArgumentError, DTypeError, ShapeError
from voxelith.functional.values import Value
from voxelith.ops.dropout import parse_seed
from voxelith.ops.views import full
from voxelith.runtime.arrays import AnyArray, as_operand, result_converter
from voxelith.runtime.function import GraphFunction, copy_as, random_key
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import is_float

Function: TypeAlias = Graph | Callable[..., Any]


def vjp(
    f: Function, *arrays: ArrayLike, training: bool | None = None, seed: int | None = None
) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
    """Return (f(*arrays), pullback), where pullback(dy) gives the gradient of sum(y × dy) by each array.

    With several outputs, dy is a tuple in which None stands for zeros. An array that is not of floats gets None. The
    pullback keeps its own copy of what it needs, and can be called again. `training` and `seed` are as for `compile`.
    By default a function is in training and a graph is not, as when they are called.
    """
    inputs, convert = _arrays("vjp", arrays), result_converter(arrays)
    graph = f._ir if isinstance(f, Graph) else _trace("vjp", f, inputs)
    arguments = [*inputs, *(f._arrays(bind(graph, inputs, {})) if isinstance(f, Graph) else arrays_of(graph, inputs))]
    training = not isinstance(f, Graph) if training is None else flag("vjp", "training", training)
    statistics = Statistics(graph, training)
    sources = tuple(index for index, x in enumerate(inputs) if is_float(x.dtype))
    types = tuple(TensorType(x.shape, x.dtype) for x in arguments)
    forward, backward, keys = _split(_Structure(graph), types, sources, training, statistics.places)
    results = statistics.store(forward.run([*arguments, *[random_key(parse_seed("vjp", seed))] * keys]))
    saved = results[len(graph.outputs) :]
    outputs, count = [TensorType(y.shape, y.dtype) for y in results[: len(graph.outputs)]], len(inputs)

    def pullback(dy: Any) -> tuple[Any, ...]:
        given = list(dy) if isinstance(dy, tuple) or (isinstance(dy, list) and len(outputs) > 1) else [dy]
        if len(given) != len(outputs):
            raise ArgumentError(f"The pullback takes a gradient for each of {len(outputs)} outputs, not {len(given)}.")
        gradients = dict(zip(sources, backward.run([*map(_cotangent, given, outputs), *saved]), strict=True))
        return tuple(convert(gradients[index]) if index in gradients else None for index in range(count))

    return one_or_tuple(list(map(convert, results[: len(outputs)]))), pullback


def value_and_grad(
    f: Function,
    wrt: int | str | Sequence[int | str] | None = None,
    *,
    threads: int | None = None,
    algorithm: str = "auto",
    training: bool = True,
    seed: int | None = None,
) -> Callable[..., tuple[Any, Any]]:
    """Return a function that gives (value, gradients). f's first output must have one element; others pass through.

    For a graph, `wrt` names parameters or inputs, by default every parameter of floats that is not `frozen`, and the
    gradients come in a dict by name. Each call reads the parameters as they are then. For a function, `wrt` is the
    position of an argument, by default the first, or several; the gradients come likewise.
    """
    options = {"threads": threads, "algorithm": algorithm, "training": training, "seed": seed, "pool": MemoryPool()}

    @lru_cache(maxsize=8)
    def compiled(structure: _Structure, sources: tuple[int, ...], updated: tuple[int, ...]) -> GraphFunction:
        return GraphFunction(structure.graph, transform=partial(_with_gradients, sources), updated=updated, **options)  # type: ignore[arg-type]

    def run(
        structure: _Structure,
        state: Statistics,
        sources: tuple[int, ...],
        arguments: list[AnyArray],
        given: Sequence[Any],
    ) -> tuple[Any, list[Any]]:
        results = state.store(compiled(structure, sources, state.places).run(arguments))
        converted, count = list(map(result_converter(given), results)), len(structure.graph.outputs)
        return one_or_tuple(converted[:count]), converted[count:]

    if isinstance(f, Graph):
        structure, names, state = _Structure(f._ir), _named_sources(f, wrt), Statistics(f._ir, training)
        leaves = {f._ir.names[x]: index for index, x in enumerate((*f._ir.inputs, *f._ir.parameters))}
        sources = tuple(leaves[name] for name in names)

        def step(*arrays: ArrayLike, **named: ArrayLike) -> tuple[Any, Any]:
            given, inputs = [*arrays, *named.values()], bind(f._ir, arrays, named)
            value, gradients = run(structure, state, sources, [*inputs, *f._arrays(inputs)], given)
            return value, dict(zip(names, gradients, strict=True))

        return step

    positions = tuple(whole_number("value_and_grad", "wrt", index, 0) for index in listed(0 if wrt is None else wrt))

    def call(*arrays: ArrayLike) -> tuple[Any, Any]:
        if max(positions, default=-1) >= len(arrays):
            raise ArgumentError(f"value_and_grad: wrt is {wrt}, but the function got {len(arrays)} arguments.")
        inputs = _arrays("value_and_grad", arrays)
        graph = _trace("value_and_grad", f, inputs)
        arguments = [*inputs, *arrays_of(graph, inputs)]
        value, gradients = run(_Structure(graph), Statistics(graph, training), positions, arguments, arrays)
        return value, tuple(gradients) if is_sequence(wrt) else gradients[0]

    return call


def grad(
    f: Function,
    wrt: int | str | Sequence[int | str] | None = None,
    *,
    threads: int | None = None,
    algorithm: str = "auto",
    training: bool = True,
    seed: int | None = None,
) -> Callable[..., Any]:
    """Return a function like that of `value_and_grad`, which gives the gradients alone."""
    both = value_and_grad(f, wrt, threads=threads, algorithm=algorithm, training=training, seed=seed)
    return lambda *arrays, **named: both(*arrays, **named)[1]


class _Structure:
    """A graph as a cache key. A function is traced at every call, because what it closes over may have changed.

    Its parameters become inputs, so that a cache holds on to none of the caller's arrays.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.graph, self._key = passes.without_data(graph), graph.structure()
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Structure) and self._key == other._key)


def _arrays(where: str, given: Sequence[Any]) -> list[AnyArray]:
    if any(isinstance(x, Value) for x in given):
        raise ArgumentError(f"{where} takes arrays, not graph values: gradients cannot be nested.")
    return [as_operand(x, f"{where}: argument {index}") for index, x in enumerate(given)]


def _trace(where: str, f: Callable[..., Any], arrays: Sequence[AnyArray]) -> ir.Graph:
    if not callable(f):
        raise ArgumentError(f"{where} takes a graph or a function, not {type(f).__name__}.")
    inputs = [ir.Value(f"argument {index}", TensorType(x.shape, x.dtype)) for index, x in enumerate(arrays)]
    results = f(*map(Value, inputs))
    outputs = results if isinstance(results, tuple | list) else [results]
    if not outputs or not all(isinstance(y, Value) for y in outputs):
        raise ArgumentError(f"{where}: the function must return what operators make of its arguments, not {results!r}.")
    return ir.Graph([y._value for y in outputs], inputs)


def _named_sources(graph: Graph, wrt: object) -> list[str]:
    if wrt is None:
        floats = {graph._ir.names[x] for x in graph._ir.parameters if x.data is None or is_float(x.dtype)}
        trained = floats - graph.frozen
        return [name for name in graph.parameters if name in trained]
    for name in listed(wrt):
        if name not in [*graph.parameters, *(x.name for x in graph.inputs)]:
            raise ArgumentError(f"value_and_grad: the graph has no parameter or input called {name!r}.")
    return listed(wrt)


def _with_gradients(sources: Sequence[int], graph: ir.Graph) -> ir.Graph:
    graph = passes.expand_to_differentiate(graph)
    loss, inputs = graph.outputs[0], [graph.inputs[index] for index in sources]
    if set(loss.shape) - {1}:
        raise ShapeError(
            f"The first output must be one number, such as a loss, but has shape {loss.shape}. vx.vjp takes any shape."
        )
    for x in (loss, *inputs):
        if not is_float(x.dtype):
            raise DTypeError(f"Only floats have gradients, but {x.name or 'the first output'} is {x.dtype}.")
    gradients = passes.differentiate_with_recomputing(graph, [full(loss.shape, 1, loss.dtype)], inputs)
    return ir.Graph([*graph.outputs, *gradients], graph.inputs)


@lru_cache(maxsize=64)
def _split(
    structure: _Structure,
    types: tuple[TensorType, ...],
    sources: tuple[int, ...],
    training: bool,
    updated: tuple[int, ...],
) -> tuple[GraphFunction, GraphFunction, int]:
    """Return the forward and backward functions, and how many random keys the forward one takes."""
    graph = passes.set_mode(passes.specialise(structure.graph, types), training, updated)
    graph = passes.expand_to_differentiate(graph)
    halves = passes.split_pullback(graph, [graph.inputs[index] for index in sources], len(structure.graph.outputs))
    return GraphFunction(halves.forward), GraphFunction(halves.backward), len(graph.inputs) - len(types)


def _cotangent(given: Any, y: TensorType) -> AnyArray:
    shape, dtype = cast(tuple[int, ...], y.shape), np.dtype(y.dtype)
    if given is None or not is_float(dtype):
        return np.broadcast_to(np.zeros((), dtype), shape)
    array = as_operand(given, "The gradient of an output")
    if array.shape != shape:
        raise ShapeError(f"The pullback takes a gradient of the output's shape {shape}, not {array.shape}.")
    return array if array.dtype == dtype else copy_as(dtype).run([array])[0]
