"""Plans on disk. An entry holds a plan as JSON, and then its kernels' object code and its small constants.

A large constant is an entry of its own, named by its checksum, so the plans for all sizes of one network share it.
What only a repair needs is left out: the plan is compiled again if some input calls for that.
"""

import json
from collections.abc import Callable
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from voxelith.plan.data import Address, Buffer, Guard, Kernel, Launch, ObjectCode, Plan, Role
from voxelith.plan.lazy import Lazy
from voxelith.plan.tensor import Tensor, aligned_zeros
from voxelith.shapes.dtypes import Array, parse_dtype
from voxelith.system.disk_cache import CONSTANTS, LEAST_SEPARATE_BYTES, PLANS
from voxelith.system.thread_pool import map_in_parallel

_checksums: WeakKeyDictionary[Tensor, str] = WeakKeyDictionary()  # of the constants that this process has stored


def save_plan(plan: Plan, name: str) -> None:
    """Store a CPU plan under a name. A plan that holds Python, or a constant with gaps, is not stored."""
    usual = [launch for launch in plan.launches if not launch.is_repair]
    used = {x.buffer for launch in usual for x in launch.arguments.values() if isinstance(x, Address)}
    constants = [plan.buffers[number].tensor for number in plan.numbers(Role.CONSTANT) if number in used]
    if any(kernel.is_python for kernel in plan.kernels) or not all(x.within().flags.forc for x in constants):
        return
    large = [x for x in constants if x.nbytes >= LEAST_SEPARATE_BYTES]
    if not all(map_in_parallel(_store, large, plan.threads)):
        return
    payload, compiled = bytearray(), {launch.kernel for launch in usual}

    def span(data: Any) -> list[int]:
        payload.extend(data)
        return [len(payload) - len(data), len(payload)]

    def kernel_entry(number: int, kernel: Kernel) -> list[Any]:
        code: ObjectCode | None = kernel.code.get() if number in compiled else None
        return [kernel.name, code and [code.parameters, span(code.code)]]

    def buffer_entry(number: int, buffer: Buffer) -> list[Any]:
        x, lifetime, content = buffer.tensor, buffer.lifetime, None
        if buffer.role == Role.CONSTANT and number in used:
            content = _checksums.get(x) or span(_bytes_of(x).data)
        layout = x.shape, x.strides, x.dtype.name, x.aligned, x.is_given and content is None
        return [buffer.role, *layout, content, lifetime.start, lifetime.stop, buffer.region, buffer.offset]

    kernels = [kernel_entry(*pair) for pair in enumerate(plan.kernels)]
    buffers = [buffer_entry(*pair) for pair in enumerate(plan.buffers)]
    heading = json.dumps([plan.target, plan.threads, kernels, buffers, plan.launches, plan.region_bytes, plan.pause])
    PLANS.write(name, heading.encode() + b"\n" + payload)


def load_plan(name: str, compile_again: Callable[[], Plan]) -> Plan | None:
    """Return the plan that was stored under this name, or None if any part of it is missing or damaged."""
    if (entry := PLANS.read(name)) is None:
        return None
    heading, payload = entry.split(b"\n", 1)
    target, threads, kernels, buffers, launches, region_bytes, pause = json.loads(heading)
    checksums = list({content: None for *_, content, _, _, _, _ in buffers if isinstance(content, str)})
    mapped = dict(zip(checksums, map_in_parallel(CONSTANTS.load, checksums, threads), strict=True))
    if any(memory is None for memory in mapped.values()):
        return None
    whole = cache(compile_again)  # Compiling is deterministic, so its kernels and buffers have the same numbers.

    def kernel(number: int, title: str, code: Any) -> Kernel:
        if code is None:
            return Kernel(title, Lazy(lambda: whole().kernels[number].code.get()))
        return Kernel(title, Lazy.of(ObjectCode(tuple(code[0]), payload[slice(*code[1])])))

    def buffer(number: int, role: str, *fields: Any) -> Buffer:
        shape, strides, dtype, is_aligned, is_given, content, start, stop, region, offset = fields
        x = Tensor(tuple(shape), tuple(strides), parse_dtype("plan", dtype), aligned=is_aligned)
        if content is not None:
            memory = mapped[content] if isinstance(content, str) else _aligned_copy(payload[slice(*content)])
            x = x.with_data(Lazy.of(x.over(memory)))
        elif role == Role.CONSTANT:
            x = x.with_data(Lazy(lambda: whole().buffers[number].tensor.within()), is_given)
        return Buffer(Role(role), x, range(start, stop), region, offset)

    parts = (
        tuple(kernel(number, *fields) for number, fields in enumerate(kernels)),
        tuple(buffer(number, *fields) for number, fields in enumerate(buffers)),
        tuple(map(_launch, launches)),
    )
    return Plan(target, threads, *parts, tuple(region_bytes), pause)


def _launch(fields: list[Any]) -> Launch:
    launch = Launch(*fields)
    arguments = {name: Address(*x) if isinstance(x, list) else x for name, x in launch.arguments.items()}
    return launch._replace(arguments=arguments, guard=launch.guard and Guard(*launch.guard))


def _store(constant: Tensor) -> bool:
    checksum = CONSTANTS.store(_bytes_of(constant).data, _checksums.get(constant))
    if checksum:
        _checksums[constant] = checksum
    return bool(checksum)


def _bytes_of(constant: Tensor) -> Array:
    return constant.within().reshape(-1, order="A").view(np.uint8)


def _aligned_copy(data: bytes) -> Array:
    memory = aligned_zeros([len(data)], np.dtype(np.uint8))
    memory[:] = np.frombuffer(data, np.uint8)
    return memory
