"""Collects launches whose arguments are still tensors, and then numbers and allocates all that they refer to."""

from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from voxelith.plan.allocation import Overlay, ResultRegions, allocate
from voxelith.plan.data import Address, Buffer, Guard, Kernel, Launch, Plan, Role
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import INT64, Array

# What follows from the model's weights alone, such as their packed form. Plans for all shapes share it.
SharedConstants: TypeAlias = MutableMapping[Hashable, Tensor]


class LaunchDraft(NamedTuple):
    launch: Launch  # Its arguments and its guard are not filled in yet.
    arguments: Mapping[str, int | Tensor]
    guard: tuple[Tensor, bool] | None

    @property
    def owners(self) -> list[Tensor]:
        tensors = [*self.arguments.values(), *(self.guard or ())]
        return [x.owner for x in tensors if isinstance(x, Tensor)]


class PlanDraft:
    """A plan that a back end is adding launches to. Each back end's own kind knows how to name its kernels."""

    def __init__(self, target_name: str, threads: int, algorithm: str, shared: SharedConstants) -> None:
        self.threads, self.algorithm, self.shared = threads, algorithm, shared
        self.checks: list[tuple[Tensor, Callable[[Array], object]]] = []
        self._target_name = target_name
        self._kernels: list[Kernel] = []
        self._kernel_numbers: dict[Hashable, int] = {}
        self._drafts: list[LaunchDraft] = []
        self._offers: list[tuple[Overlay, range]] = []
        self._flags: set[Tensor] = set()
        self._layer: str | None = None
        self._guard: tuple[Tensor, bool] | None = None

    @contextmanager
    def layer(self, name: str | None) -> Iterator[None]:
        """Name the launches that are added in the block after this layer."""
        outer, self._layer = self._layer, name
        yield
        self._layer = outer

    def new_flag(self) -> Tensor:
        self._flags.add(flag := Tensor.dense((), INT64))
        return flag

    @contextmanager
    def guarded(self, flag: Tensor, is_raised: bool) -> Iterator[None]:
        """Let the launches that are added in the block run only if the flag is raised, or only if it is not."""
        assert self._guard is None, "guards do not nest"
        self._guard = flag, is_raised
        yield
        self._guard = None

    @contextmanager
    def overlaying(self, offers: Sequence[Overlay]) -> Iterator[None]:
        """State that the block's launches give the same results under any one of these overlays.

        The first is taken whose earlier tensor is not used after the block, nor its later one before.
        """
        start = len(self._drafts)
        yield
        self._offers += [(overlay, range(start, len(self._drafts))) for overlay in offers]

    def add_launch(
        self,
        key: Hashable,
        kernel: Kernel,
        tasks: int,
        arguments: Mapping[str, int | Tensor],
        description: str,
        cycles: float,
        multiply_adds: float = 0,
        scratch_bytes: int = 0,
    ) -> None:
        """Launches with equal keys share the first one's kernel."""
        if (number := self._kernel_numbers.setdefault(key, len(self._kernels))) == len(self._kernels):
            self._kernels.append(kernel)
        moved = sum(min(x.size * x.dtype.itemsize, x.nbytes) for x in arguments.values() if isinstance(x, Tensor))
        launch = Launch(number, tasks, {}, description, self._layer, cycles, multiply_adds, moved, scratch_bytes, None)
        self._drafts.append(LaunchDraft(launch, arguments, self._guard))

    @property
    def cycles(self) -> float:
        return sum(draft.launch.cycles for draft in self._drafts if not (draft.guard and draft.guard[1]))

    def finish(
        self, arguments: Sequence[Tensor], results: Sequence[Tensor], policy: ResultRegions, leading: int = 0
    ) -> Plan:
        """Return the plan. It can pause as soon as its first `leading` results are whole."""
        lifetimes: dict[Tensor, range] = {}
        for index, draft in enumerate(self._drafts):
            for owner in draft.owners:
                lifetimes[owner] = range(lifetimes[owner].start if owner in lifetimes else index, index + 1)
        pause = max((lifetimes[y].stop for y in results[:leading] if y in lifetimes), default=0)
        lifetimes |= {y: range(lifetimes.get(y, range(0)).start, len(self._drafts) + 1) for y in results}

        roles = dict.fromkeys(arguments, Role.ARGUMENT) | dict.fromkeys(results, Role.RESULT)
        for x in lifetimes:
            roles.setdefault(x, Role.CONSTANT if x.is_constant else Role.FLAG if x in self._flags else Role.TEMPORARY)
        placed = {x: lifetime for x, lifetime in lifetimes.items() if roles[x] in (Role.RESULT, Role.TEMPORARY)}
        overlays = self._overlays({x: lifetime for x, lifetime in placed.items() if roles[x] == Role.TEMPORARY})
        region_bytes, places = allocate(placed, overlays, results, policy, leading, pause)
        buffers = (Buffer(role, x, lifetimes.get(x, range(0)), *places.get(x, ())) for x, role in roles.items())

        numbers = {x: number for number, x in enumerate(roles)}
        launches = (_numbered(draft, numbers) for draft in self._drafts)
        parts = tuple(self._kernels), tuple(buffers), tuple(launches), tuple(region_bytes)
        return Plan(self._target_name, self.threads, *parts, pause, tuple(self.checks))

    def _overlays(self, temporaries: Mapping[Tensor, range]) -> list[Overlay]:
        taken: dict[range, Overlay] = {}
        for overlay, launches in self._offers:
            earlier, later = temporaries.get(overlay.earlier), temporaries.get(overlay.later)
            if earlier and later and earlier[-1] in launches and later[0] in launches:
                taken.setdefault(launches, overlay)
        return list(taken.values())


def _numbered(draft: LaunchDraft, numbers: Mapping[Tensor, int]) -> Launch:
    arguments = {
        name: Address(numbers[x.owner], x.offset * x.dtype.itemsize) if isinstance(x, Tensor) else int(x)
        for name, x in draft.arguments.items()
    }
    guard = Guard(numbers[draft.guard[0]], draft.guard[1]) if draft.guard else None
    return draft.launch._replace(arguments=arguments, guard=guard)
