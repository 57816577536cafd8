"""The CPUs that kernels are generated for. A CPU is a row of numbers."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from voxelith.backends.cpu.cost_table import XEON, ZEN, ZEN_AVX512, Costs


@dataclass(frozen=True)
class Target:
    name: str
    architecture: Literal["x86_64", "aarch64"]
    cpu: str  # LLVM's name for the instruction set
    requires: tuple[str, ...]  # LLVM's names for what the host must have
    vector_bytes: int
    registers: int
    cache_bytes: int  # the cache that one core can count on, beyond its first level
    # The bytes that one core can move in a cycle. The cost model needs only their rough proportion to the arithmetic.
    shared_cache_bytes_per_cycle: float
    memory_bytes_per_cycle: float
    cheap_masks: bool = False  # a masked load or store costs no more than a plain one
    fmas_per_cycle: float = 2
    converts_float16: bool = True
    permutes: bool = True  # one instruction reorders a vector's lanes by the numbers in another
    prefetch_level: int = 2  # the farthest cache that it pays to prefetch into
    costs: Costs = XEON

    def lanes(self, dtype: np.dtype[Any]) -> int:
        return self.vector_bytes // dtype.itemsize


_V3 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")

# The targets by name, best first.
TARGETS = {
    target.name: target
    for target in (
        Target("avx512", "x86_64", "x86-64-v4", _V4, 64, 32, 1024 << 10, 10, 5, cheap_masks=True),
        Target("avx2", "x86_64", "x86-64-v3", _V3, 32, 16, 512 << 10, 20, 6, costs=ZEN),
        Target(
            "sse",
            "x86_64",
            "x86-64",
            (),
            16,
            16,
            256 << 10,
            10,
            4,
            fmas_per_cycle=1,
            converts_float16=False,
            permutes=False,
        ),
        Target("neon", "aarch64", "generic", (), 16, 32, 1024 << 10, 20, 8, permutes=False),
    )
}

# Blocks were never tuned outside this range, and a virtual machine may report any size.
_CACHE_BYTES = 256 << 10, 2 << 20


def on_machine(target: Target, is_amd: bool, cache_bytes: int | None) -> Target:
    """Return a target with what is known of the machine that runs it."""
    least, most = _CACHE_BYTES
    target = replace(target, cache_bytes=min(max(cache_bytes or target.cache_bytes, least), most))
    if not is_amd:
        return target
    return replace(target, prefetch_level=1, costs=ZEN_AVX512 if target.name == "avx512" else ZEN)
