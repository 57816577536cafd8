"""From a kernel's IR to a function that can be called: the only module that talks to LLVM."""

import ctypes
import json
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, wraps
from threading import get_ident
from typing import Any, ParamSpec, TypeVar

import llvmlite.binding as llvm

from voxelith.backends.cpu.targets import TARGETS, Target, on_machine
from voxelith.errors import ArgumentError, VoxelithError
from voxelith.plan.data import ObjectCode
from voxelith.system.caches import second_level_bytes
from voxelith.system.disk_cache import KERNELS
from voxelith.system.forking import hold_across_forks
from voxelith.system.machine_code import loadable_triple, support_code
from voxelith.system.thread_pool import in_parallel, map_in_parallel, run_uninterrupted

# The generators unroll and vectorise by hand, and LLVM's own attempts only cost time and registers. Level 2 takes a
# third longer than level 1, and gives no quicker kernels. Below level 1 nothing is hoisted, and networks lose 3 to 17%.
_TUNING = {"speed_level": 1, "loop_vectorization": False, "slp_vectorization": False, "loop_unrolling": False}
# Code addresses its constants relative to itself, which spares an instruction and a register for each.
_CODE_GENERATION = {"opt": 3, "jit": True, "codemodel": "small", "reloc": "pic"}

# llvmlite's own lock, which it also takes when the collector frees one of its objects, and for Numba's calls.
_lock = llvm.ffi.lib._lock
hold_across_forks(_lock)


class _Lendable:
    """The inside of llvmlite's lock, whose holder can let chosen threads through.

    LLVM itself is safe on many threads as long as each has a context of its own. The lock is for those who share one.
    """

    def __init__(self, lock: Any) -> None:
        self._lock, self.borrowers = lock, set[int]()

    def acquire(self) -> None:
        if get_ident() not in self.borrowers:
            self._lock.acquire()

    def release(self) -> None:
        if get_ident() not in self.borrowers:
            self._lock.release()


_lock._lock = _lendable = _Lendable(_lock._lock)

_engines: list[tuple[weakref.ref[Any], Any]] = []  # Each owns the code of a function.

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _in_llvm(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keep signals from a function that calls llvmlite, which frees an object twice if it is interrupted."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        def locked() -> _Result:
            with _lock:
                _initialise()
                return function(*arguments, **options)

        return run_uninterrupted(locked)

    return call


def host_target() -> Target:
    """Return the best target that this CPU runs, or the one that VOXELITH_TARGET names."""
    runnable = {target.name: target for target in runnable_targets()}
    name = os.environ.get("VOXELITH_TARGET") or next(iter(runnable))
    if name not in runnable:
        raise ArgumentError(f"VOXELITH_TARGET is {name!r}, but this CPU runs {', '.join(runnable)}.")
    return runnable[name]


@cache
def runnable_targets() -> list[Target]:
    architecture = _host_triple().split("-")[0].replace("arm64", "aarch64")
    features = _in_llvm(llvm.get_host_cpu_features)() if architecture == "x86_64" else {}
    found = [t for t in TARGETS.values() if t.architecture == architecture and all(map(features.get, t.requires))]
    if not found:
        raise VoxelithError(f"Voxelith runs on x86-64 and AArch64, and this CPU is {architecture}.")
    return [on_machine(target, bool(features.get("sse4a")), second_level_bytes()) for target in found]


def settings(target: Target) -> str:
    """Return all that a plan's kernels depend on, beside Voxelith's own source."""
    return repr((llvm.llvm_version_info, _triple(target), target, _TUNING, _CODE_GENERATION))


def cached_code(name: str, target: Target, build: Callable[[], Any]) -> ObjectCode:
    """Return the kernel with this name from the disk. If it is not there, compile the `Builder` that `build` gives."""
    key = f"{settings(target)} {name}"

    def generate() -> bytes:
        k = build()
        KERNELS.write(key, entry := json.dumps(list(k.arguments)).encode() + b"\n" + object_code(k.module(), target))
        return entry

    entry = KERNELS.read(key) or run_uninterrupted(generate)  # After an interrupt, the cache still gets it.
    parameters, code = entry.split(b"\n", 1)
    return ObjectCode(tuple(json.loads(parameters)), code)


def compile_together(jobs: Sequence[Callable[[], object]], threads: int) -> None:
    """Call functions that compile kernels, on several threads at once. After an interrupt no further one begins."""
    stopped: list[bool] = []

    def borrow(job: Callable[[], object]) -> None:
        _lendable.borrowers.add(get_ident())
        try:
            if not stopped:
                job()
        finally:
            _lendable.borrowers.discard(get_ident())

    def lend(_: int) -> None:
        with _lock:
            _initialise()
            map_in_parallel(borrow, jobs, threads)

    if min(len(jobs), threads) > 1:
        in_parallel(lend, 1, stop=lambda: stopped.append(True))


@lru_cache(maxsize=1024)
@_in_llvm
def load(code: bytes, target: Target) -> Callable[[int, int, int], None]:
    """Return the kernel in some object code. Calling it releases the GIL, and its code lives as long as it does."""
    # llvmlite's own memory manager puts code and constants side by side. LLVM's may put them out of each other's reach.
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target), use_lmm=True)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = engine.get_function_address("kernel")
    assert address, "the object file lacks its kernel"
    function: Any = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)(address)
    # Engines are freed here, and not by whichever thread drops a function.
    _engines[:] = [*(pair for pair in _engines if pair[0]() is not None), (weakref.ref(function), engine)]
    return function


@_in_llvm
def object_code(source: str, target: Target) -> bytes:
    with _machine(target) as machine, _optimised(source, machine) as module:
        return bytes(machine.emit_object(module))


@_in_llvm
def assembly(source: str, target: Target) -> str:
    """Return a kernel's assembly, for reading. Any machine can show any target's code."""
    with _machine(target) as machine, _optimised(source, machine) as module:
        return str(machine.emit_assembly(module))


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()


@cache
@_in_llvm
def _host_triple() -> str:
    return loadable_triple(llvm.get_process_triple())


def _triple(target: Target) -> str:
    is_native = any(target.architecture == runnable.architecture for runnable in runnable_targets())
    return _host_triple() if is_native else f"{target.architecture}-unknown-linux-gnu"


def _machine(target: Target) -> Any:
    """Return a new target machine each time, because an engine destroys the one that it is given."""
    # No level of x86-64 includes PREFETCHW, but the CPUs that lack it ignore it.
    features = "+prfchw" if target.architecture == "x86_64" else ""
    return llvm.Target.from_triple(_triple(target)).create_target_machine(target.cpu, features, **_CODE_GENERATION)


@contextmanager
def _optimised(source: str, machine: Any) -> Iterator[Any]:
    source = support_code(machine.triple) + source
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options()
        for name, value in _TUNING.items():
            setattr(options, name, value)
        with llvm.create_pass_builder(machine, options) as passes:
            manager = passes.getModulePassManager()
            try:
                manager.run(module, passes)
                # The manager's first base class hides this method, so closing it would leak most of a megabyte.
                llvm.NewPassManager._dispose(manager)
            finally:
                manager.detach()
        yield module
