"""A graph's parameters: initialising them, and reading and replacing them by name."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence

from numpy.typing import ArrayLike

from voxelith import ir, passes
from voxelith.errors import ArgumentError, ShapeError
from voxelith.runtime.arrays import AnyArray, as_array, in_main_memory
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import Array
from voxelith.system.forking import freed_by_forks

_INITIALISING = freed_by_forks()


class Parameters(MutableMapping[str, Array]):
    """A graph's arrays by name. Editing or replacing one changes it for every graph that is built on it."""

    def __init__(self, values: Mapping[str, ir.Value]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> Array:
        return _data(name, self._values[name])

    def __setitem__(self, name: str, array: ArrayLike) -> None:
        if name not in self._values:
            raise ArgumentError(f"The graph has no parameter called {name!r}.")
        value, new = self._values[name], as_array(array, f"Parameter {name!r}")
        if (given := TensorType(new.shape, new.dtype)) != value.type and value.data is not None:
            raise ArgumentError(f"Parameter {name!r} is {value.type}, and cannot become {given}.")
        _fill(value, new)

    def __delitem__(self, name: str) -> None:
        raise ArgumentError(f"Parameter {name!r} can be replaced, but not removed.")

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return "Parameters(" + ", ".join(f"{name!r}: {value.type}" for name, value in self._values.items()) + ")"


def initialise(graph: ir.Graph, types: Mapping[ir.Value, TensorType], seed: int) -> None:
    """Initialise each parameter that has no data yet and whose shape `types` determines."""
    with _INITIALISING:
        for value in graph.parameters:
            if value.initialiser and (data := value.initialiser(value, types, graph.names[value], seed)) is not None:
                _fill(value, data)


def is_initialised(graph: ir.Graph) -> bool:
    return not any(value.initialiser for value in graph.parameters)


def arrays_of(graph: ir.Graph, inputs: Sequence[AnyArray] = (), seed: int = 0) -> list[Array]:
    """Return the current arrays of all parameters. Any that still lack a shape are initialised from the inputs."""
    if inputs and not is_initialised(graph):
        given = {x: TensorType(array.shape, array.dtype) for x, array in zip(graph.inputs, inputs, strict=True)}
        initialise(graph, ir.infer_types(graph, given), seed)
    return [_data(graph.names[value], value) for value in graph.parameters]


class Statistics:
    """The running statistics that a training run updates.

    Their new values follow the graph's outputs in its results.
    """

    def __init__(self, graph: ir.Graph, training: bool) -> None:
        updated = set(passes.running_statistics(graph, updated_only=True) if training else ())
        numbered = enumerate(graph.parameters, len(graph.inputs))
        self.values = {index: value for index, value in numbered if value in updated}
        self.places, self._outputs = tuple(self.values), len(graph.outputs)

    def store(self, results: Sequence[AnyArray]) -> list[AnyArray]:
        """Write the new statistics into their parameters, and return the other results."""
        end = self._outputs + len(self.places)
        for value, new in zip(self.values.values(), results[self._outputs : end], strict=True):
            value.data = in_main_memory(new)
        return [*results[: self._outputs], *results[end:]]


def _fill(value: ir.Value, data: Array) -> None:
    value.data, value.type, value.initialiser = data, TensorType(data.shape, data.dtype), None


def _data(name: str, value: ir.Value) -> Array:
    if value.data is None:
        raise ShapeError(
            f"Parameter {name!r} has no values yet, because its shape is not known. Give the graph's inputs a rank "
            "and channels, or run it once."
        )
    return value.data
