"""A plan for a GPU while it is being made. Making one needs neither Triton nor a GPU."""

from collections.abc import Hashable
from typing import NamedTuple

from voxelith.backends.cuda.kernel import KernelBuilder
from voxelith.errors import ShapeError
from voxelith.plan import data
from voxelith.plan.building import PlanDraft, SharedConstants
from voxelith.plan.lazy import Lazy
from voxelith.plan.tensor import Tensor

_MOST_PROGRAMS = (1 << 31) - 1
# A recent card's rates in cycles of the host, against which the tiler weighs halos. They come from data sheets.
_CYCLES_PER_BYTE, _MULTIPLY_ADDS_PER_CYCLE = 2e-3, 1e4


class Code(NamedTuple):
    """All that a compiled kernel depends on, but for the GPU."""

    name: str
    source: str
    warps: int
    stages: int  # Triton's pipeline depth: the loads in flight in a loop around a matrix product


class PlanBuilder(PlanDraft):
    """Collects the launches of a plan for a GPU. `shared_bytes` is the shared memory that a thread block may have."""

    def __init__(self, shared_bytes: int, algorithm: str, shared: SharedConstants) -> None:
        super().__init__("cuda", 1, algorithm, shared)
        self.shared_bytes = shared_bytes
        self.converted: dict[Hashable, Tensor] = {}  # copies in another layout, by their original

    def add(self, k: KernelBuilder, programs: int, warps: int = 4, stages: int = 1, multiply_adds: float = 0) -> None:
        if programs > _MOST_PROGRAMS:
            raise ShapeError(f"A GPU cannot launch the {programs:,} thread blocks that {k.name} needs for this size.")
        if programs:
            code = Code(k.name, k.source(), warps, stages)
            arguments = {str(position): x for position, x in enumerate(k.arguments)}
            moved = sum(x.nbytes for x in k.arguments if isinstance(x, Tensor))
            cycles = moved * _CYCLES_PER_BYTE + multiply_adds / _MULTIPLY_ADDS_PER_CYCLE
            self.add_launch(
                code, data.Kernel(k.name, Lazy.of(code)), programs, arguments, k.name, cycles, multiply_adds
            )
