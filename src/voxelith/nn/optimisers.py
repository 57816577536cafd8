"""Optimisers with PyTorch's rules and defaults, for the gradients that `vx.value_and_grad` gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from voxelith.arguments import finite_number, flag, listed
from voxelith.errors import ArgumentError, ShapeError
from voxelith.runtime.arrays import as_array
from voxelith.shapes.dtypes import Array, arithmetic


class Optimiser(ABC):
    """The base class of optimisers, which update a graph's `parameters`.

    `lr` may be changed between steps. `state` holds all that is kept from step to step, by parameter name.
    """

    def __init__(self, parameters: MutableMapping[str, Array], lr: float, weight_decay: float) -> None:
        self._name = type(self).__name__
        if not isinstance(parameters, MutableMapping):
            raise ArgumentError(f"{self._name} takes a graph's .parameters, not {type(parameters).__name__}.")
        self.parameters, self.lr = parameters, finite_number(self._name, "lr", lr, 0)
        self.weight_decay = finite_number(self._name, "weight_decay", weight_decay, 0)
        self.state: dict[str, dict[str, Any]] = {}

    def step(self, gradients: Mapping[str, Any]) -> None:
        """Replace each parameter that has a gradient by its updated value. If a gradient is refused, none changes."""
        if not isinstance(gradients, Mapping):
            raise ArgumentError(f"{self._name}.step takes gradients by name, not {type(gradients).__name__}.")
        lr = finite_number(self._name, "lr", self.lr, 0)
        arrays = {name: as_array(given, f"The gradient of {name!r}") for name, given in gradients.items()}
        for name, gradient in arrays.items():
            if name not in self.parameters:
                raise ArgumentError(f"{self._name} has no parameter called {name!r}.")
            if gradient.shape != (shape := self.parameters[name].shape):
                raise ShapeError(f"Parameter {name!r} has the shape {shape}, and its gradient {gradient.shape}.")
        for name, gradient in arrays.items():
            old = self.parameters[name]
            operands = (x.astype(arithmetic(old.dtype), copy=False) for x in (old, gradient))
            self.parameters[name] = np.asarray(self._updated(self.state.setdefault(name, {}), lr, *operands), old.dtype)

    @abstractmethod
    def _updated(self, state: dict[str, Any], lr: float, parameter: Array, gradient: Array) -> Array: ...


class SGD(Optimiser):
    """Gradient descent with momentum, by PyTorch's rule. `step(gradients)` updates a graph's `parameters`."""

    def __init__(
        self,
        parameters: MutableMapping[str, Array],
        lr: float = 1e-3,
        *,
        momentum: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
    ) -> None:
        super().__init__(parameters, lr, weight_decay)
        self.momentum, self.nesterov = finite_number("SGD", "momentum", momentum, 0), flag("SGD", "nesterov", nesterov)

    def _updated(self, state: dict[str, Any], lr: float, parameter: Array, gradient: Array) -> Array:
        direction = gradient + self.weight_decay * parameter if self.weight_decay else gradient
        if self.momentum:
            state["velocity"] = velocity = self.momentum * state.get("velocity", 0) + direction
            direction = direction + self.momentum * velocity if self.nesterov else velocity
        return parameter - lr * direction


class AdamW(Optimiser):
    """Adam with decoupled weight decay, by PyTorch's rule. `step(gradients)` updates a graph's `parameters`."""

    def __init__(
        self,
        parameters: MutableMapping[str, Array],
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        super().__init__(parameters, lr, weight_decay)
        self.betas = [finite_number("AdamW", "betas", beta, 0, 1) for beta in listed(betas)]
        if len(self.betas) != 2 or 1 in self.betas:
            raise ArgumentError(f"AdamW: betas must be two numbers from 0 to below 1, not {betas!r}.")
        self.eps = finite_number("AdamW", "eps", eps, 0)

    def _updated(self, state: dict[str, Any], lr: float, parameter: Array, gradient: Array) -> Array:
        first, second = self.betas
        state["steps"] = steps = state.get("steps", 0) + 1
        state["mean"] = mean = first * state.get("mean", 0) + (1 - first) * gradient
        state["square"] = square = second * state.get("square", 0) + (1 - second) * gradient * gradient
        size = np.sqrt(square / (1 - second**steps)) + self.eps
        return parameter * (1 - lr * self.weight_decay) - lr / (1 - first**steps) * mean / size
