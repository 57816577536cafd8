"""A plan: all that is needed to run one graph on inputs of one shape and layout.

It has kernels, buffers (of which some are constants) and launches, which refer to the other two by number. Nothing in
it depends on the graph that it came from, so it can be listed, saved, and run with no Python between its launches.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from voxelith.plan.lazy import Lazy
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import Array
from voxelith.shapes.rounding import round_up
from voxelith.system.caches import LONGEST_LINE


class ObjectCode(NamedTuple):
    """A compiled CPU kernel, with the names of its parameters in the order in which it reads them."""

    parameters: tuple[str, ...]
    code: bytes


class Kernel(NamedTuple):
    """The code that launches call: `ObjectCode` for the CPU, or Triton's source for a GPU.

    The code of a kernel that `is_python` is a function, which gets the launch's arguments by name. That serves work
    which may have to raise an exception.
    """

    name: str
    code: Lazy[Any]
    is_python: bool = False


class Role(StrEnum):
    ARGUMENT = "argument"  # The caller passes it.
    RESULT = "result"  # The caller keeps it.
    TEMPORARY = "temporary"
    FLAG = "flag"  # This one word is zero when a run starts. Kernels raise it, and launches are guarded by it.
    CONSTANT = "constant"


class Buffer(NamedTuple):
    """A tensor's memory. Results and temporaries lie at an `offset` in a `region`: see `allocation`."""

    role: Role
    tensor: Tensor
    lifetime: range  # the launches from its first use to its last
    region: int = 0
    offset: int = 0


class Address(NamedTuple):
    buffer: int
    offset: int  # in bytes


class Guard(NamedTuple):
    """Lets a launch run only if a flag is raised, or only if it is not."""

    flag: int  # the number of its buffer
    is_raised: bool


class Launch(NamedTuple):
    """One kernel's work, cut into tasks that any threads may take. It begins when the launch before it has ended."""

    kernel: int
    tasks: int
    arguments: Mapping[str, int | Address]
    description: str
    layer: str | None  # the name of the node that it comes from
    cycles: float  # the cost model's estimate for one core
    multiply_adds: float
    moved_bytes: int  # if each tensor is read or written once
    scratch_bytes: int  # for each thread
    guard: Guard | None

    @property
    def is_repair(self) -> bool:
        """Whether it runs only for unusual data. Its kernel is then not compiled until some input calls for it."""
        return self.guard is not None and self.guard.is_raised


@dataclass(frozen=True, eq=False)
class Plan:
    """`target` names a CPU's instruction set, or is "cuda". The tasks are cut for `threads` threads.

    A run may stop before the launch numbered `pause` and go on later, as between a forward and a backward pass.
    """

    target: str
    threads: int
    kernels: tuple[Kernel, ...]
    buffers: tuple[Buffer, ...]
    launches: tuple[Launch, ...]
    region_bytes: tuple[int, ...]
    pause: int = 0
    # A GPU's kernels cannot refuse a value. So each of these checks is applied if its tensor is in main memory.
    checks: tuple[tuple[Tensor, Callable[[Array], object]], ...] = ()

    def numbers(self, role: Role) -> list[int]:
        """Return the numbers of the buffers with this role. Arguments and results come in the caller's order."""
        return [number for number, buffer in enumerate(self.buffers) if buffer.role == role]

    @cached_property
    def arguments(self) -> list[Tensor]:
        return [self.buffers[number].tensor for number in self.numbers(Role.ARGUMENT)]

    @cached_property
    def results(self) -> list[Tensor]:
        return [self.buffers[number].tensor for number in self.numbers(Role.RESULT)]

    @cached_property
    def constants(self) -> list[Tensor]:
        return [self.buffers[number].tensor for number in self.numbers(Role.CONSTANT)]

    @cached_property
    def cycles(self) -> float:
        return sum(launch.cycles for launch in self.launches if not launch.is_repair)

    @cached_property
    def scratch_bytes(self) -> int:
        """The scratch memory of one thread, which shares no cache line with the next."""
        return round_up(max((launch.scratch_bytes for launch in self.launches), default=0), LONGEST_LINE)

    @cached_property
    def memory(self) -> "Memory":
        """What one run of this plan alone takes."""
        return memory_of([self])

    @property
    def is_for_gpu(self) -> bool:
        return self.target == "cuda"


class Memory(NamedTuple):
    """The bytes that some plans take, by kind."""

    arguments: int
    tensors: int  # results and temporaries
    scratch: int
    constants: int

    @property
    def total(self) -> int:
        return sum(self)


def memory_of(plans: Iterable[Plan], overlaps: bool = False) -> Memory:
    """Return what it takes to run these plans in turn, on memory that grows to the largest need for each purpose.

    A model's own weights are resident already, so they count only on a GPU, which needs a copy. If a GPU's runs
    `overlap`, the arguments of one and the results of another are being copied while a third computes.
    """
    sizes: dict[str, dict[Hashable, int]] = {kind: {} for kind in Memory._fields}

    def need(kind: str, items: Iterable[tuple[Hashable, int]]) -> None:
        for key, size in items:
            sizes[kind][key] = max(sizes[kind].get(key, 0), size)

    for plan in plans:
        arguments = [x.nbytes for x in plan.arguments]
        in_transit = sum(arguments) + sum(plan.region_bytes[1:]) if overlaps and plan.is_for_gpu else 0
        need("arguments", [*enumerate(arguments), ("in transit", in_transit)])
        need("tensors", enumerate(plan.region_bytes))
        need("scratch", [(None, plan.threads * plan.scratch_bytes)])
        need("constants", ((x, x.nbytes) for x in plan.constants if plan.is_for_gpu or not x.is_given))
    return Memory(*(sum(sizes[kind].values()) for kind in Memory._fields))
