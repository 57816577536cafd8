"""The plans for one set of weights: the latest few in memory, and the CPU's also on disk."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, TypeAlias
from weakref import WeakValueDictionary

from voxelith.backends.cpu import jit
from voxelith.backends.cuda import open_gpu
from voxelith.plan.data import Plan
from voxelith.plan.lazy import Lazy
from voxelith.plan.saving import load_plan, save_plan
from voxelith.plan.tensor import Tensor
from voxelith.runtime.cpu_runner import CpuRunner
from voxelith.runtime.gpu_runner import GpuRunner
from voxelith.runtime.options import CompileOptions
from voxelith.shapes.dtypes import Array

if TYPE_CHECKING:
    from voxelith.runtime.compiling import PlanRequest

Runner: TypeAlias = CpuRunner | GpuRunner

_MOST_PLANS = 64


class PlanCache:
    """The runners for one set of weights.

    A packed weight is shared, and lives as long as a plan that uses it.

    It needs no lock: two threads may make the same plan, and either will do.
    """

    def __init__(self, most: int = _MOST_PLANS) -> None:
        self._most = most
        self._runners: dict[Hashable, Runner] = {}
        self._given: dict[int, Tensor] = {}
        self._shared: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()

    def __len__(self) -> int:
        return len(self._runners)

    def constant(self, array: Array) -> Tensor:
        """Return the one tensor that stands for an array of weights, which must not change while the cache lives."""
        return self._given.get(id(array)) or self._given.setdefault(id(array), Tensor.given(array))

    def find(self, key: Hashable) -> Runner | None:
        return self._runners.get(key)

    def runner(self, request: PlanRequest, key: Hashable = None, is_frugal: bool = False) -> Runner:
        """Return the runner of a request's plan. A caller that has a quicker `key` can `find` it under that.

        A frugal one is for a run within a memory budget. It takes no memory until it runs, so it does not come from the
        disk, which would map its weights at once.
        """
        key = request.key() if key is None else key
        return self.find(key) or self._add(
            key, request.options, None if is_frugal else request.name, lambda: request, request.frozen_constants
        )

    def named_runner(self, name: str, options: CompileOptions, request: Callable[[], PlanRequest]) -> Runner:
        """Return the runner of a plan whose name says all that it depends on, but for the options.

        If the plan is on disk, no request is made, so no model is opened and no compiler imported.
        """
        return self.find((name, options)) or self._add((name, options), options, lambda: name, cache(request))

    def _add(
        self,
        key: Hashable,
        options: CompileOptions,
        name: Callable[[], str | None] | None,
        request: Callable[[], PlanRequest],
        given: Callable[[], Mapping[str, Tensor]] = dict,
    ) -> Runner:
        if options.gpu is not None:
            runner: Runner = GpuRunner(_compile(request, self._shared), open_gpu(options.gpu))
        else:
            runner = _cpu_runner(options, name, request, given, self._shared)
        self._runners = dict([*list(self._runners.items())[1 - self._most :], (key, runner)])
        return runner


def _cpu_runner(
    options: CompileOptions,
    name: Callable[[], str | None] | None,
    request: Callable[[], PlanRequest],
    given: Callable[[], Mapping[str, Tensor]],
    shared: WeakValueDictionary[Hashable, Tensor],
) -> CpuRunner:
    """Return a runner whose plan is read from the disk and kept there, if it has a name."""
    compile_it, target, exact = partial(_compile, request, shared), jit.host_target(), None
    if options.precision != "exact" and name is not None:
        other = options.in_exact_precision
        exact = Lazy(lambda: _cpu_runner(other, name, lambda: replace(request(), options=other), given, shared))
    if name is None or (own := name()) is None:
        return CpuRunner(compile_it(), target, is_frugal=name is None, exact=exact)
    whole_name = f"{own} {options} {jit.settings(target)}"

    def save(plan: Plan) -> None:
        if name() == own:  # A caller's weights may have been edited before they were packed.
            save_plan(plan, whole_name)

    loaded = load_plan(whole_name, compile_it, given())
    return CpuRunner(loaded or compile_it(), target, None if loaded else save, exact=exact)


def _compile(request: Callable[[], PlanRequest], shared: WeakValueDictionary[Hashable, Tensor]) -> Plan:
    from voxelith.runtime.compiling import compile_plan

    return compile_plan(request(), shared)
