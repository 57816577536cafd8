"""Where a graph runs, and the plan that each kind of device makes of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from voxelith import passes
from voxelith.arguments import one_of
from voxelith.backends import cpu, cuda
from voxelith.backends.common.constants import Packed
from voxelith.errors import DeviceError
from voxelith.ir import Graph
from voxelith.plan.tensor import Tensor
from voxelith.runtime.gpu_plan import GpuPlan
from voxelith.runtime.plan import Plan

DEVICES = ("cpu", "cuda")
AnyPlan: TypeAlias = Plan | GpuPlan


@dataclass(frozen=True)
class CompileOptions:
    """How a graph is computed. `gpu` is a GPU's number, or None for the CPU."""

    algorithm: str = "auto"
    gpu: int | None = None

    def plan(
        self,
        graph: Graph,
        inputs: Sequence[Tensor],
        out: Tensor | None,
        threads: int,
        packed: Packed,
        compiles: bool = True,
        leading: int = 1,
    ) -> AnyPlan:
        """Of a specialised graph. So many `leading` outputs are whole before any other is begun."""
        graph = passes.fuse(passes.expand(graph), self.algorithm, DEVICES[self.gpu is not None])
        graph = passes.shallowest_first(graph, leading)
        if self.gpu is None:
            return Plan(
                graph, inputs, out, cpu.PlanBuilder(cpu.host_target(), threads, self.algorithm, packed, compiles)
            )
        gpu = cuda.open_gpu(self.gpu)
        return GpuPlan(graph, inputs, out, cuda.PlanBuilder(gpu.shared_bytes, self.algorithm, packed), gpu)


def parse_device(where: str, device: object) -> int | None:
    """The number of PyTorch's current GPU, or None for the CPU."""
    return None if one_of(where, "device", device, DEVICES) == "cpu" else cuda.open_gpu().index


def gpu_of(arrays: Iterable[object]) -> int | None:
    """The one that any of them are on."""
    found = {x.device for x in arrays if isinstance(x, cuda.DeviceArray)}
    if len(found) > 1:
        raise DeviceError(f"The arrays of one call must be on one GPU, but these are on {sorted(found)}.")
    return next(iter(found), None)
