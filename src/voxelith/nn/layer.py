"""The base class of layers, and `Sequential`, which chains them."""

from collections.abc import Callable, Iterator
from typing import Any

from voxelith import ir
from voxelith.api.graph import Graph
from voxelith.arguments import as_name
from voxelith.errors import ArgumentError
from voxelith.functional.values import Value, input
from voxelith.ir.node import Initialiser
from voxelith.runtime.arrays import as_operand
from voxelith.shapes import TensorType


class Layer:
    """The base class of layers. A subclass defines `forward`, and gets its weights from `parameter`.

    The layer's result is called `name`, and a parameter `name.role`. A graph numbers unnamed layers by their `kind`.
    """

    def __init__(self, kind: str = "layer", name: str | None = None) -> None:
        self._scope = ir.Scope(kind, None if name is None else as_name(type(self).__name__, name))
        self._parameters: dict[str, Value] = {}

    def forward(self, *inputs: Value) -> Any:
        """Build the layer's result from graph values."""
        raise NotImplementedError

    def parameter(self, role: str, initialiser: Initialiser) -> Value:
        """Return the layer's parameter for this role, which is the same one in every call.

        Its shape and dtype are whatever the ops that read it imply.
        """
        if role not in self._parameters:
            value = ir.Value(None, TensorType(), initialiser=initialiser, scope=self._scope, role=role)
            self._parameters[role] = Value(value)
        return self._parameters[role]

    def __call__(self, *inputs: Any) -> Any:
        """Extend the graph if given graph values. Given arrays, compute the result as a graph does outside training."""
        inputs = tuple(inputs[0]) if len(inputs) == 1 and _is_list_of_tensors(inputs[0]) else inputs
        if not inputs:
            raise ArgumentError(f"{type(self).__name__} needs an input.")
        if not any(isinstance(x, Value) for x in inputs):
            arrays = [as_operand(x, f"{type(self).__name__}: input {index}") for index, x in enumerate(inputs)]
            values = [input(f"input {index}", x.shape, x.dtype) for index, x in enumerate(arrays)]
            return Graph(self(*values), values)(*inputs)
        if any(x is None for x in inputs):
            raise ArgumentError(f"{type(self).__name__} takes tensors, not None.")
        result = self.forward(*inputs)
        if not isinstance(first := result[0] if isinstance(result, list | tuple) and result else result, Value):
            raise ArgumentError(f"{type(self).__name__} must give graph values, not {type(first).__name__}.")
        y = first._value
        if y.node and y.name is None and (y.scope is None or self._scope.name) and not _is_among(y, inputs):
            y.scope = self._scope
        return result

    def _single_input(self, inputs: tuple[Value, ...]) -> Value:
        if len(inputs) != 1:
            raise ArgumentError(f"{type(self).__name__} takes one input, not {len(inputs)}.")
        return inputs[0]


def _is_list_of_tensors(given: object) -> bool:
    return isinstance(given, list | tuple) and all(hasattr(x, "shape") and x.shape != () for x in given)


def _is_among(y: ir.Value, inputs: tuple[Any, ...]) -> bool:
    return any(isinstance(x, Value) and x._value is y for x in inputs)


class Sequential(Layer):
    """Applies layers, or functions such as `vx.relu`, one after another. The first takes all the inputs."""

    def __init__(self, *layers: Callable[..., Any], name: str | None = None) -> None:
        super().__init__("sequential", name)
        for layer in layers:
            if not callable(layer) or isinstance(layer, type):
                raise ArgumentError(f"Sequential takes layers and functions, not {layer!r}.")
        self._layers = layers

    def forward(self, *inputs: Value) -> Any:
        result = self._layers[0](*inputs) if self._layers else self._single_input(inputs)
        for layer in self._layers[1:]:
            result = layer(result)
        return result

    def __getitem__(self, index: int | slice) -> Callable[..., Any]:
        """Return one layer, or for a slice a Sequential that shares those layers and their weights."""
        return Sequential(*self._layers[index]) if isinstance(index, slice) else self._layers[index]

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter(self._layers)

    def __len__(self) -> int:
        return len(self._layers)
