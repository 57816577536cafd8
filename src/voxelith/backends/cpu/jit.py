"""From a kernel's IR to a function that can be called: the only module that talks to LLVM."""

import ctypes
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import llvmlite.binding as llvm

from voxelith.backends.cpu.targets import AMD, TARGETS, Target
from voxelith.errors import ArgumentError, VoxelithError
from voxelith.system.forking import hold_across_forks
from voxelith.system.thread_pool import run_uninterrupted

# The generators unroll and vectorise by hand, and LLVM's own attempts only cost time and registers.
_TUNING = {"speed_level": 2, "loop_vectorization": False, "slp_vectorization": False, "loop_unrolling": False}

# llvmlite's own lock, which it also takes when the collector frees one of its objects, and for Numba's calls.
_lock = llvm.ffi.lib._lock
hold_across_forks(_lock)

_engines: list[tuple[weakref.ref[Any], Any]] = []  # Each owns the code of a function.

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _in_llvm(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """llvmlite keeps track in Python of who owns what. Interrupted there, it frees an object twice."""

    @wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        def locked() -> _Result:
            with _lock:
                _initialise()
                return function(*arguments, **options)

        return run_uninterrupted(locked)

    return call


def host_target() -> Target:
    """The best target that this CPU runs, or the one that VOXELITH_TARGET names."""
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
    return [replace(t, **AMD) for t in found] if features.get("sse4a") else found


def settings(target: Target) -> object:
    """What object code depends on, beside its source."""
    return llvm.llvm_version_info, _triple(target), target.cpu, _TUNING


@_in_llvm
def load(code: bytes, target: Target) -> Callable[[int, int, int], None]:
    """The kernel in some object code. Calling it releases the GIL."""
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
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
    """For reading: any machine can show any target's code."""
    with _machine(target) as machine, _optimised(source, machine) as module:
        return str(machine.emit_assembly(module))


@cache
def _initialise() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
@_in_llvm
def _host_triple() -> str:
    return str(llvm.get_process_triple())


def _triple(target: Target) -> str:
    is_native = any(target.architecture == runnable.architecture for runnable in runnable_targets())
    return _host_triple() if is_native else f"{target.architecture}-unknown-linux-gnu"


def _machine(target: Target) -> Any:
    """A new one each time, because an engine destroys its machine."""
    return llvm.Target.from_triple(_triple(target)).create_target_machine(cpu=target.cpu, opt=3, jit=True)


@contextmanager
def _optimised(source: str, machine: Any) -> Iterator[Any]:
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
