"""A plan as text, for `voxelith inspect --plan`."""

from collections import Counter
from collections.abc import Iterator

from voxelith.errors import printable
from voxelith.plan.data import Address, Buffer, Launch, Plan, Role, memory_of
from voxelith.plan.tensor import CACHE_LINE
from voxelith.shapes.dtypes import dtype_name

_LETTERS = {Role.ARGUMENT: "a", Role.RESULT: "r", Role.TEMPORARY: "t", Role.FLAG: "f", Role.CONSTANT: "c"}


def listing(plan: Plan) -> str:
    """Return a line for each kernel, buffer and launch, and then the plan's memory."""
    names = [f"{_LETTERS[buffer.role]}{number}" for number, buffer in enumerate(plan.buffers)]
    uses, memory = Counter(launch.kernel for launch in plan.launches), memory_of([plan])
    lines = [
        f"Plan for {plan.target}" + f" and {plan.threads} thread(s)" * (not plan.is_for_gpu),
        "",
        "Kernels:",
        *(f"  k{number}: {kernel.name}, {uses[number]} launch(es)" for number, kernel in enumerate(plan.kernels)),
        "",
        "Buffers:",
        *(f"  {name}: {', '.join(_buffer(buffer))}" for name, buffer in zip(names, plan.buffers, strict=True)),
        "",
        "Launches:",
        *(f"  {number}: {_launch(launch, names)}" for number, launch in enumerate(plan.launches)),
        "",
        "Memory in bytes:",
        *(f"  {kind}: {size:,}" for kind, size in [*memory._asdict().items(), ("total", memory.total)]),
    ]
    return "\n".join(map(printable, lines))


def _buffer(buffer: Buffer) -> Iterator[str]:
    x = buffer.tensor
    yield f"{buffer.role} {dtype_name(x.dtype)} {x.shape}"
    if not x.is_in_c_order:
        yield f"strides {x.strides}"
    if x.nbytes > CACHE_LINE:
        yield f"{x.nbytes:,} bytes"
    if buffer.role in (Role.RESULT, Role.TEMPORARY):
        yield f"at {buffer.offset:,} in region {buffer.region}"
        yield f"from launch {buffer.lifetime.start}" + f" to {buffer.lifetime[-1]}" * (buffer.role == Role.TEMPORARY)


def _launch(launch: Launch, names: list[str]) -> str:
    addresses = ((name, x) for name, x in launch.arguments.items() if isinstance(x, Address))
    tensors = ", ".join(f"{name}={names[x.buffer]}" + f"+{x.offset}" * bool(x.offset) for name, x in addresses)
    guard = f"{'if' if launch.guard.is_raised else 'unless'} {names[launch.guard.flag]}: " if launch.guard else ""
    layer = f", for {launch.layer!r}" if launch.layer else ""
    return f"{guard}k{launch.kernel}({tensors}) {launch.description}, {launch.tasks:,} task(s){layer}"
