"""Plans on disk. An entry holds a plan as JSON, and then its kernels' object code and its small constants.

A large constant is an entry of its own, named by its checksum, so the plans for all sizes of one network share it.
What only a repair needs is left out: the plan is compiled again if some input calls for that.
"""

import json
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from voxelith.plan.data import Address, Buffer, Guard, Kernel, Launch, ObjectCode, Plan, Role
from voxelith.plan.lazy import Lazy
from voxelith.plan.tensor import Tensor, aligned_zeros
from voxelith.shapes.dtypes import STORED_HALF, Array, dtype_name, parse_dtype
from voxelith.system.disk_cache import CONSTANTS, LEAST_SEPARATE_BYTES, PLANS
from voxelith.system.thread_pool import map_in_parallel

_checksums: WeakKeyDictionary[Tensor, str] = WeakKeyDictionary()  # of the constants that this process has stored
_loaded: WeakValueDictionary[str, Tensor] = WeakValueDictionary()  # the large constants that plans are using


def save_plan(plan: Plan, name: str) -> None:
    """Store a CPU plan under a name. A plan that usually runs Python, or has a constant with gaps, is not stored."""
    usual = [launch for launch in plan.launches if not launch.is_repair]
    used = {x.buffer for launch in usual for x in launch.arguments.values() if isinstance(x, Address)}
    constants = [plan.buffers[number].tensor for number in plan.numbers(Role.CONSTANT) if number in used]
    compiled = {launch.kernel for launch in usual}
    if any(plan.kernels[n].is_python for n in compiled) or not all(x.within().flags.forc for x in constants):
        return
    large = [x for x in constants if x.nbytes >= LEAST_SEPARATE_BYTES]
    if not all(map_in_parallel(_store, large, plan.threads)):
        return
    payload = bytearray()

    def span(data: Any) -> list[int]:
        payload.extend(data)
        return [len(payload) - len(data), len(payload)]

    def kernel_entry(number: int, kernel: Kernel) -> list[Any]:
        code: ObjectCode | None = kernel.code.get() if number in compiled else None
        return [kernel.name, kernel.is_python, code and [code.parameters, span(code.code)]]

    def buffer_entry(number: int, buffer: Buffer) -> list[Any]:
        x, lifetime, content = buffer.tensor, buffer.lifetime, None
        if buffer.role == Role.CONSTANT and number in used:
            content = _checksums.get(x) or span(_bytes_of(x).data)
        layout = x.shape, x.strides, dtype_name(x.dtype), x.aligned, x.is_given and content is None
        return [buffer.role, *layout, content, lifetime.start, lifetime.stop, buffer.region, buffer.offset]

    kernels = [kernel_entry(*pair) for pair in enumerate(plan.kernels)]
    buffers = [buffer_entry(*pair) for pair in enumerate(plan.buffers)]
    heading = json.dumps([plan.target, plan.threads, kernels, buffers, plan.launches, plan.region_bytes, plan.pause])
    PLANS.write(name, heading.encode() + b"\n" + payload)


def load_plan(name: str, compile_again: Callable[[], Plan], given: Mapping[str, Tensor] = {}) -> Plan | None:
    """Return the plan that was stored under this name, or None if any part of it is missing or damaged.

    The caller has the `given` constants already, by their checksums, so they are not loaded.
    """
    if (entry := PLANS.read(name)) is None:
        return None
    heading, payload = entry.split(b"\n", 1)
    target, threads, kernels, buffers, launches, region_bytes, pause = json.loads(heading)
    # A buffer's fields 1 to 4 are its layout, and field 6 is its content. A large constant has a checksum there.
    keys = {n: json.dumps([entry[6], entry[1:5]]) for n, entry in enumerate(buffers) if isinstance(entry[6], str)}
    distinct = list(dict.fromkeys(keys.values()))
    large = dict(zip(distinct, map_in_parallel(partial(_large_constant, given), distinct, threads), strict=True))
    if not all(large.values()):
        return None
    launches = tuple(map(_launch, launches))

    @cache
    def whole() -> Plan:
        plan = compile_again()
        assert plan.launches == launches, "compiling is deterministic, so kernels and buffers keep their numbers"
        return plan

    def kernel(number: int, title: str, is_python: bool, code: Any) -> Kernel:
        if code is None:
            return Kernel(title, Lazy(lambda: whole().kernels[number].code.get()), is_python)
        return Kernel(title, Lazy.of(ObjectCode(tuple(code[0]), payload[slice(*code[1])])))

    def buffer(number: int, role: str, *fields: Any) -> Buffer:
        *layout, is_given, content, start, stop, region, offset = fields
        x = _tensor(*layout)
        if number in keys:
            x = large[keys[number]] or x
        elif content is not None:
            x = x.with_data(Lazy.of(x.over(_aligned_copy(payload[slice(*content)]))))
        elif role == Role.CONSTANT:
            x = x.with_data(Lazy(lambda: whole().buffers[number].tensor.within()), is_given)
        return Buffer(Role(role), x, range(start, stop), region, offset)

    parts = (
        tuple(kernel(number, *fields) for number, fields in enumerate(kernels)),
        tuple(buffer(number, *fields) for number, fields in enumerate(buffers)),
    )
    return Plan(target, threads, *parts, launches, tuple(region_bytes), pause)


def _tensor(shape: list[int], strides: list[int], dtype: str, is_aligned: bool) -> Tensor:
    parsed = STORED_HALF if dtype == dtype_name(STORED_HALF) else parse_dtype("plan", dtype)
    return Tensor(tuple(shape), tuple(strides), parsed, aligned=is_aligned)


def _layout(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.strides, x.dtype, x.aligned


def _large_constant(given: Mapping[str, Tensor], key: str) -> Tensor | None:
    """Return the constant with a checksum and layout, or None if it is lost. Plans for all sizes share one copy."""
    checksum, layout = json.loads(key)
    x, own = _tensor(*layout), given.get(checksum)
    if constant := own if own and _layout(own) == _layout(x) else _loaded.get(key):
        return constant
    if (memory := CONSTANTS.load(checksum)) is None:
        return None
    return _loaded.setdefault(key, x.with_data(Lazy.of(x.over(memory))))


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
