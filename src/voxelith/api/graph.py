"""Graphs as users hold them: building, loading, asking for shapes, running and compiling."""

import os
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from voxelith import ir
from voxelith.api.values import Value, parse_shape
from voxelith.errors import ArgumentError
from voxelith.ir import Array
from voxelith.ops.arguments import one_of
from voxelith.runtime import Executable, Pool, as_array, result_converter
from voxelith.shapes import Dim, Shape, TensorType


class Shapes(Mapping[str, Shape]):
    """Each value's shape by name: a tuple with an int where the size is known, or None for an unknown rank."""

    def __init__(self, by_name: Mapping[str, Shape], outputs: Sequence[Shape]) -> None:
        self._by_name = by_name
        self.outputs = list(outputs)

    def __getitem__(self, name: str) -> Shape:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"Shapes({self._by_name})"


class Parameters(MutableMapping[str, Array]):
    """A graph's arrays by name. Editing or replacing one changes it for every graph that is built on it."""

    def __init__(self, graph: ir.Graph) -> None:
        self._values = {graph.names[value]: value for value in graph.parameters}

    def __getitem__(self, name: str) -> Array:
        return np.asarray(self._values[name].data)

    def __setitem__(self, name: str, array: ArrayLike) -> None:
        if name not in self._values:
            raise ArgumentError(f"The graph has no parameter called {name!r}.")
        value, new = self._values[name], as_array(array, f"Parameter {name!r}")
        if (given := TensorType(new.shape, new.dtype)) != value.type:
            raise ArgumentError(f"Parameter {name!r} is {value.type}, and cannot become {given}.")
        value.data = new

    def __delitem__(self, name: str) -> None:
        raise ArgumentError(f"Parameter {name!r} can be replaced, but not removed.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return "Parameters(" + ", ".join(f"{name!r}: {value.type}" for name, value in self._values.items()) + ")"


class Graph:
    """All that is needed to compute `outputs`. `inputs` sets the order of the arguments: by default, of first use."""

    def __init__(self, outputs: Value | Sequence[Value], inputs: Sequence[Value] | None = None) -> None:
        self._ir = ir.Graph(_unwrap("outputs", outputs), None if inputs is None else _unwrap("inputs", inputs))
        if not self._ir.outputs:
            raise ArgumentError("A graph needs an output.")
        ir.infer_types(self._ir, {})  # Each node has been checked alone, but two may ask different things of an input.
        names = self._ir.names
        self.inputs = [Value(value) for value in self._ir.inputs]
        self.outputs = [Value(value, names[value]) for value in self._ir.outputs]
        self._parameters = Parameters(self._ir)
        self._executable: Executable | None = None

    @property
    def parameters(self) -> Parameters:
        return self._parameters

    def infer_shapes(self, shapes: Mapping[str, Sequence[int | str | Dim | None] | None] | None = None) -> Shapes:
        """All the shapes that follow from the given ones, which may be partial and may be those of any value."""
        values = {name: value for value, name in self._ir.names.items()}
        given = {}
        for name, shape in (shapes or {}).items():
            if name not in values:
                raise ArgumentError(f"The graph has no value called {name!r}. Its inputs are {_listing(self._ir)}.")
            given[values[name]] = TensorType(parse_shape(repr(name), shape))
        types = ir.infer_types(self._ir, given)
        by_name = {name: types[value].shape for name, value in values.items()}
        return Shapes(by_name, [types[value].shape for value in self._ir.outputs])

    def __call__(self, /, *arrays: ArrayLike, **named: ArrayLike) -> Any:
        """Run on inputs given by position or by name, with the parameters as they are now. See also `compile`."""
        self._executable = self._executable or Executable(self._ir)
        results = self._executable.run([*bind(self._ir, arrays, named), *self.parameters.values()])
        return _like_inputs(results, arrays, named)

    def __str__(self) -> str:
        return str(self._ir)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_executable": None}  # Machine code does not travel.


class Compiled:
    """What `compile` returns. Call it as you would the graph, from any number of threads."""

    def __init__(self, graph: Graph, threads: int | None, algorithm: str, training: bool, seed: int | None) -> None:
        self._ir = graph._ir
        self._executable = Executable(
            graph._ir,
            list(graph.parameters.values()),
            threads,
            algorithm,
            training=training,
            seed=seed,
            pool=Pool(),
        )

    def __call__(self, /, *arrays: ArrayLike, **named: ArrayLike) -> Any:
        return _like_inputs(self._executable.run(bind(self._ir, arrays, named)), arrays, named)


def compile(
    graph: Graph,
    threads: int | None = None,
    device: str = "cpu",
    algorithm: str = "auto",
    training: bool = False,
    seed: int | None = 0,
) -> Compiled:
    """A fast form of `graph`, for many calls: it takes a snapshot of the weights, and reuses its memory.

    Kernels are generated at the first call. `algorithm="direct"` rules out Winograd's convolution and its rounding.
    `training` turns dropout on. Its masks differ from call to call, in a sequence that `seed` fixes.
    """
    one_of("compile", "device", device, ("cpu",))
    return Compiled(check_graph("compile", graph), threads, algorithm, training, seed)


def load(path: str | os.PathLike[str]) -> Graph:
    """Open an ONNX model."""
    from voxelith.formats.onnx import read_onnx  # The onnx package takes longer to import than all of Voxelith.

    graph = read_onnx(Path(path))
    return Graph([Value(y) for y in graph.outputs], [Value(x) for x in graph.inputs])


def check_graph(where: str, graph: object) -> Graph:
    if not isinstance(graph, Graph):
        raise ArgumentError(f"{where} takes a graph, from vx.load or vx.Graph, not {type(graph).__name__}.")
    return graph


def _unwrap(role: str, values: Value | Sequence[Value]) -> list[ir.Value]:
    listed: Sequence[Any] = values if isinstance(values, list | tuple) else [values]
    for value in listed:
        if not isinstance(value, Value):
            raise ArgumentError(f"A graph's {role} must be values that come from vx.input, not {type(value).__name__}.")
    return [value._value for value in listed]


def bind(graph: ir.Graph, arrays: Sequence[ArrayLike], named: Mapping[str, ArrayLike]) -> list[Array]:
    names = [graph.names[value] for value in graph.inputs]
    if len(arrays) > len(names) or set(named) != set(names[len(arrays) :]):
        by_name = f" and {', '.join(map(repr, named))} by name" if named else ""
        raise ArgumentError(f"The graph's inputs are {_listing(graph)}, but it got {len(arrays)} by position{by_name}.")
    given = dict(zip(names, arrays, strict=False)) | dict(named)
    return [as_array(given[name], f"Input {name!r}") for name in names]


def _listing(graph: ir.Graph) -> str:
    return ", ".join(repr(graph.names[value]) for value in graph.inputs) or "none"


def _like_inputs(results: Sequence[Array], arrays: Sequence[ArrayLike], named: Mapping[str, ArrayLike]) -> Any:
    return one_or_tuple(list(map(result_converter([*arrays, *named.values()]), results)))


def one_or_tuple(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
