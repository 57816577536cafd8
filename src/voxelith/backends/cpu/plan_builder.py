"""A plan for the CPU while it is being made."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

from voxelith.backends.cpu.driver.linking import DriverRun, LinkedPlan
from voxelith.backends.cpu.producers import Producer
from voxelith.backends.cpu.schedule import KernelCall, compile_schedule
from voxelith.backends.cpu.targets import Target
from voxelith.plan.allocation import ResultRegions
from voxelith.plan.building import LaunchDraft, PlanDraft, SharedConstants
from voxelith.plan.data import Kernel
from voxelith.plan.lazy import Lazy
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import Array
from voxelith.system.addresses import array_at
from voxelith.system.memory import fresh_bytes

CpuProducer: TypeAlias = "Producer[PlanBuilder]"


class PendingProducer(NamedTuple):
    producer: CpuProducer
    layer: str | None


class PlanBuilder(PlanDraft):
    def __init__(
        self, target: Target, threads: int, algorithm: str, shared: SharedConstants, is_half: bool = False
    ) -> None:
        super().__init__(target.name, threads, algorithm, shared)
        self.target, self.is_half = target, is_half
        self._producers: list[tuple[int, PendingProducer]] = []  # each with the number of launches before it
        self._peak: Tensor | None = None

    def add_producer(self, producer: CpuProducer) -> None:
        """Add a producer, which gets its launches once the memory of the whole plan has been thought out."""
        self._producers.append((len(self._drafts), PendingProducer(producer, self._layer)))

    def take_work(self) -> list[LaunchDraft | PendingProducer]:
        """Remove and return all launches and producers so far, in their order. `put_back` restores a launch."""
        work: list[LaunchDraft | PendingProducer] = list(self._drafts)
        for position, producer in reversed(self._producers):
            work.insert(position, producer)
        self._drafts, self._producers = [], []
        return work

    def put_back(self, launch: LaunchDraft) -> None:
        self._drafts.append(launch)

    @contextmanager
    def recording_peak(self, peak: Tensor | None) -> Iterator[None]:
        """Give the block's launches a word in which they record the largest magnitude that they store in 16 bits."""
        outer, self._peak = self._peak, peak
        yield
        self._peak = outer

    def add(self, description: str, call: KernelCall, cycles: float, multiply_adds: float = 0) -> None:
        """Add a launch. `cycles` estimates its time on one core."""
        if call.tasks:
            schedule = call.schedule
            kernel = Kernel(type(schedule).__name__.lstrip("_"), Lazy(partial(compile_schedule, schedule)))
            costs = cycles, multiply_adds, call.scratch_bytes
            arguments = call.arguments | ({"peak": self._peak} if self._peak else {})
            self.add_launch(schedule, kernel, call.tasks, arguments, description, *costs)

    def add_python(self, description: str, function: Callable[..., None], tensors: Mapping[str, Tensor]) -> None:
        """Add a launch that calls a function with arrays for these tensors, by name."""

        def call(addresses: Mapping[str, int]) -> None:
            function(
                **{name: array_at(addresses[name], x.shape, x.byte_strides, x.dtype) for name, x in tensors.items()}
            )

        self.add_launch(call, Kernel("Python", Lazy.of(call), is_python=True), 1, tensors, description, 0)

    def computed_constant(self, key: Hashable, like: Tensor, add: Callable[["PlanBuilder", Tensor], None]) -> Tensor:
        """Return a constant that kernels will compute from other constants, once, before the plan first runs.

        `add` gets a plan of its own and a tensor, and adds the launches that fill the tensor.
        """
        if (constant := self.shared.get(key)) is None:
            data = Lazy(partial(_computed, self.target, self.threads, like, add))
            constant = self.shared.setdefault(key, replace(like, data=data))
        return constant

    def run(self, arrays: Mapping[Tensor, Array], memory: Callable[[int], Array] = fresh_bytes) -> None:
        """Finish the plan and run it once, on arrays for its tensors. `memory` supplies any other bytes."""
        linked = LinkedPlan(plan := self.finish(list(arrays), [], ResultRegions.NOTHING), self.target)
        bases = [*arrays.values(), *map(memory, plan.region_bytes)]
        scratch = [memory(plan.scratch_bytes) for _ in range(linked.threads)]
        DriverRun(linked).advance(bases, scratch, 0, len(plan.launches))

    def traffic(self, *tensors: Tensor) -> float:
        """Return the cycles that it takes to read or write each element of these tensors once."""
        return sum(x.size * x.dtype.itemsize for x in tensors) / self.target.memory_bytes_per_cycle


def _computed(target: Target, threads: int, y: Tensor, add: Callable[[PlanBuilder, Tensor], None]) -> Array:
    add(plan := PlanBuilder(target, threads, "direct", {}), y)
    plan.run({y: (array := y.over(fresh_bytes(y.nbytes)))})
    return array
