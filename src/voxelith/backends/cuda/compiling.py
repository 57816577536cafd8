"""Turns a kernel's source into Triton's functions and binaries. Triton keeps the binaries on disk."""

import hashlib
import linecache
from functools import cache
from threading import Lock
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from voxelith.backends.cuda.boxes import WARP
from voxelith.backends.cuda.driver import Binary
from voxelith.backends.cuda.plan_builder import Code

# The compiler must neither form FMAs that the source does not spell out, nor flush denormals.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
_PRELUDE = "@triton.jit\ndef multiply(a, b):\n    return a * b\n@triton.jit\n"
_PARSING = Lock()


class _Source(ASTSource):  # type: ignore[misc, unused-ignore]
    """A kernel's source, which only one thread parses at a time.

    Before Python 3.11.8, `ast.parse` raises SystemError if another thread calls it meanwhile. The phases that take
    most of the time, LLVM and the assembler, still run side by side.
    """

    def hash(self) -> Any:
        with _PARSING:
            return super().hash()  # type: ignore[no-untyped-call, unused-ignore]

    def make_ir(self, *arguments: Any, **options: Any) -> Any:
        with _PARSING:
            return super().make_ir(*arguments, **options)


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


@cache
def function(code: Code) -> Any:
    """Return Triton's function for a kernel. Triton reads its source by `inspect`, so that goes in the line cache."""
    source = _PRELUDE + code.source
    name = f"voxelith-{hashlib.sha256(source.encode()).hexdigest()[:16]}.py"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    scope: dict[str, Any] = {"triton": triton, "tl": tl, "__name__": "voxelith_kernels"}
    exec(compile(source, name, "exec"), scope)
    return scope[code.name]


def compiled(code: Code, capability: int) -> Any:
    """Compile a kernel, which needs no GPU. Several threads may call this at once."""
    source = _Source(function(code), dict.fromkeys(function(code).arg_names, "i64"))
    options = _OPTIONS | {"num_warps": code.warps, "num_stages": code.stages}
    return triton.compile(source, GPUTarget("cuda", capability, WARP), options)


def binary(code: Code, capability: int) -> Binary:
    """Compile a kernel, and return what the driver needs to load and launch it."""
    kernel = compiled(code, capability)
    assert not kernel.metadata.global_scratch_size, "the driver passes no scratch memory"
    return Binary(kernel.name, kernel.kernel, kernel.metadata.num_warps * WARP, kernel.metadata.shared)
