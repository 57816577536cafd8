"""A network for inputs of one shape. Its graph is built only if an earlier process has not left its plan on disk."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

from voxelith.plan.lazy import Lazy
from voxelith.plan.tensor import Tensor
from voxelith.runtime.options import CompileOptions
from voxelith.runtime.plan_cache import PlanCache, Runner
from voxelith.runtime.remembering import remembered
from voxelith.shapes.dtypes import UINT64, Array, DType

if TYPE_CHECKING:
    from voxelith.ir import Graph
    from voxelith.runtime.compiling import PlanRequest

# A specialised graph with one output, and its constants, which are its inputs after the first.
Built: TypeAlias = "tuple[Graph, Sequence[Array]]"
_Value = TypeVar("_Value")


class ArrayType(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType


@dataclass(frozen=True)
class Specialised:
    """A network at one input shape. `name` says all that its graph and constants depend on, or else is None."""

    name: str | None
    built: Lazy[Built]
    input: ArrayType
    output: ArrayType
    last_layer: str
    weight_bytes: int
    is_random: bool  # whether it has a key for dropout, which must differ from run to run

    @staticmethod
    def named(name: str | None, build: Callable[[], Built]) -> Specialised:
        built = Lazy(build)
        facts = remembered(name and f"outline of {name}", lambda: _outline(*built.get()))
        return Specialised(None if facts[-1] else name, built, *facts)

    @staticmethod
    def of(graph: Graph, constants: Sequence[Array]) -> Specialised:
        return Specialised.named(None, lambda: (graph, constants))

    def changed(self, description: str, change: Callable[[Graph], Graph]) -> Specialised:
        """Return it with its graph changed in the way that the description says in full."""
        name, built = self.name and f"{self.name}, {description}", self.built
        return Specialised.named(name, lambda: (change(built.get()[0]), built.get()[1]))

    def remembered(self, question: str, answer: Callable[[Built], _Value]) -> _Value:
        return remembered(self.name and f"{question} of {self.name}", lambda: answer(self.built.get()))

    def runner(self, plans: PlanCache, order: Sequence[int] | None, options: CompileOptions, is_frugal: bool) -> Runner:
        """Return its runner for a dense input whose axes lie in this order."""

        def request() -> PlanRequest:
            graph, constants = self.built.get()
            return dense_request(plans, graph, [order], constants, options)

        if self.name and not is_frugal:
            return plans.named_runner(f"{self.name}, with axes {order}", options, request)
        key = self.built, order and tuple(order), options
        return plans.find(key) or plans.runner(request(), key, is_frugal)

    def __reduce__(self) -> tuple[Any, ...]:
        return Specialised.of, self.built.get()  # Another machine may not have the model's file.


def _outline(graph: Graph, constants: Sequence[Array]) -> tuple[Any, ...]:
    """Return the fields of a `Specialised` from `input` on."""
    x, (y,) = graph.inputs[0], graph.outputs
    is_random = any(array.dtype == UINT64 and not array.shape for array in constants)
    types = ArrayType(x.shape, x.dtype), ArrayType(y.shape, y.dtype)
    return *types, graph.names[y], sum(array.nbytes for array in constants), is_random


def dense_request(
    plans: PlanCache,
    graph: Graph,
    orders: Sequence[Sequence[int] | None],
    constants: Sequence[Array],
    options: CompileOptions,
) -> PlanRequest:
    """Return the request for a graph whose inputs are dense arrays with their axes in these orders, then constants."""
    from voxelith.runtime.compiling import PlanRequest

    dense = Tensor.unaligned if options.gpu is None else Tensor.dense
    arguments = [dense(x.shape, x.dtype, order) for x, order in zip(graph.inputs, orders, strict=False)]
    return PlanRequest(graph, [*arguments, *map(plans.constant, constants)], options)
