"""A graph lowered for given input shapes: steps in order, each with the tensors that it touches."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from voxelith.backends.common.constants import Packed
from voxelith.backends.common.steps import Step
from voxelith.backends.cpu.schedule import KernelCall
from voxelith.backends.cpu.targets import Target
from voxelith.plan.tensor import Tensor


@dataclass
class PlanBuilder:
    target: Target
    threads: int
    algorithm: str
    # What follows from the constants alone, such as weights in a kernel's order. Programs for all shapes share it.
    packed: Packed
    compiles: bool = True  # at once, and not when a step first runs
    steps: list[Step] = field(default_factory=list)
    packed_bytes: dict[Hashable, int] = field(default_factory=dict)  # what its runs may add to `packed`, by key

    def add(self, description: str, launch: KernelCall, cycles: float) -> None:
        if launch.tasks:
            self.prepare(launch)
            self.steps.append(
                Step(description, list(launch.tensors.values()), launch.scratch_bytes, cycles, launch.run)
            )

    def prepare(self, launch: KernelCall) -> None:
        if self.compiles:
            launch.prepare()

    def traffic(self, *tensors: Tensor) -> float:
        """The cycles that it takes to read or write each element of these once."""
        return sum(x.size * x.dtype.itemsize for x in tensors) / self.target.memory_bytes_per_cycle
