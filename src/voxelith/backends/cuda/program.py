"""A graph lowered for a GPU: launches in order. Making one needs neither Triton nor a GPU."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from voxelith.backends.common.constants import Packed
from voxelith.backends.common.steps import Step
from voxelith.backends.cuda.kernel import Kernel
from voxelith.errors import ShapeError
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import Array

_MOST_PROGRAMS = (1 << 31) - 1
_CYCLES_PER_BYTE, _MULTIPLY_ADDS_PER_CYCLE = 1e-3, 1e5  # Only their ratio matters, for reports of progress.


class Code(NamedTuple):
    """All that a compiled kernel depends on, but for the GPU."""

    name: str
    source: str
    warps: int
    stages: int  # of loads in flight, in a loop around a matrix product


class Frame(NamedTuple):
    """What one run adds to a plan."""

    addresses: Mapping[Tensor, int]  # of each owner
    kernels: Mapping[Code, Callable[[int, int, list[int]], None]]  # Each takes its programs, the stream and arguments.
    stream: int


class Launch:
    def __init__(self, code: Code, programs: int, arguments: list[int | Tensor]) -> None:
        self.code, self.programs = code, programs
        self._numbers = [0 if isinstance(x, Tensor) else x for x in arguments]
        self._slots = [
            (i, x.owner, x.offset * x.dtype.itemsize) for i, x in enumerate(arguments) if isinstance(x, Tensor)
        ]

    def __call__(self, frame: Frame) -> None:
        numbers = self._numbers.copy()
        for index, owner, offset in self._slots:
            numbers[index] = frame.addresses[owner] + offset
        frame.kernels[self.code](self.programs, frame.stream, numbers)


@dataclass
class PlanBuilder:
    shared_bytes: int  # that one thread block may have
    algorithm: str
    packed: Packed
    steps: list[Step] = field(default_factory=list)
    codes: set[Code] = field(default_factory=set)
    converted: dict[Hashable, Tensor] = field(default_factory=dict)  # copies in another layout, by their original
    # For values that a kernel cannot refuse. Each is applied if its tensor is at hand in main memory.
    checks: list[tuple[Tensor, Callable[[Array], object]]] = field(default_factory=list)

    def add(self, k: Kernel, programs: int, warps: int = 4, stages: int = 1, multiply_adds: float = 0) -> None:
        if programs > _MOST_PROGRAMS:
            raise ShapeError(f"A GPU cannot launch the {programs:,} thread blocks that {k.name} needs for this size.")
        if programs:
            arguments, tensors = k.padded_arguments, [x for x in k.arguments if isinstance(x, Tensor)]
            self.codes.add(code := Code(k.name, k.source(), warps, stages))
            cycles = sum(x.nbytes for x in tensors) * _CYCLES_PER_BYTE + multiply_adds / _MULTIPLY_ADDS_PER_CYCLE
            self.steps.append(Step(k.name, tensors, 0, cycles, Launch(code, programs, arguments), multiply_adds))

    @property
    def constants(self) -> list[Tensor]:
        return list(dict.fromkeys(x.owner for step in self.steps for x in step.tensors if x.is_constant))

    @property
    def packed_bytes(self) -> dict[Hashable, int]:
        """What it keeps on the GPU between runs."""
        return {x: x.nbytes for x in self.constants}
