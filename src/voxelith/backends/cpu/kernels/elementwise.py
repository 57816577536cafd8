"""Computes chains of elementwise ops, and dropout's mask, by a sweep over their elements."""

from collections.abc import Sequence
from dataclasses import dataclass

from voxelith.backends.common.chains import Formula, formula_of, is_deep, random_mask
from voxelith.backends.cpu.kernels.copy import add_copy
from voxelith.backends.cpu.kernels.sweep import LEAST_PAIRED, POSITION, Lines, Sweep
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import lane_dtype
from voxelith.ops import dropout
from voxelith.ops.fused import Chain
from voxelith.plan.tensor import Tensor, positions
from voxelith.shapes.dtypes import UINT64

_LEAST_REPEATING, _MOST_REPEATED = 1 << 20, 1 << 14  # elements of a result, and of an operand's table


def add_chain(builder: PlanBuilder, chain: Chain, inputs: Sequence[Tensor], y: Tensor) -> None:
    formula, operands = formula_of(chain, inputs)
    widest = lane_dtype(*(x.dtype for x in (y, *operands.values()) if x.size == y.size))
    deep = any(is_deep(link.op) for link in chain.links)
    if y.size >= _LEAST_REPEATING and len(y.order) > 1:
        run = y.shape[y.order[-1]]
        if run < LEAST_PAIRED and (deep or run % builder.target.lanes(widest)):
            operands = _repeated_along_rows(builder, operands, y)
    Sweep(builder, {"y": y} | operands, dtype=widest, is_deep=deep).add(str(formula), _Map(formula.stored_as(y.dtype)))


def _repeated_along_rows(builder: PlanBuilder, operands: dict[str, Tensor], y: Tensor) -> dict[str, Tensor]:
    """Return the operands, with those that have a value for each channel repeated for each voxel of a row.

    With the channels last, such an operand confines the vectors to one voxel's channels, which may be few and leave a
    partial vector. Repeated, it lets them run along the whole row. If that would not help, nothing changes.
    """
    *outer, row, channel = y.order
    full = {name: x.broadcast(y.shape) for name, x in operands.items()}
    apart = {name: x for name, x in full.items() if x.strides[row] != y.shape[channel] * x.strides[channel]}
    rows = {name: x.firsts([axis for axis in outer if not x.strides[axis]]) for name, x in apart.items()}
    is_dense = y.strides[row] == y.shape[channel] * y.strides[channel]
    if not is_dense or any(x.strides[row] or x.size > _MOST_REPEATED for x in rows.values()):
        return operands
    tables = {name: Tensor.dense(x.shape, x.dtype, y.order) for name, x in rows.items()}
    for name, table in tables.items():
        add_copy(builder, rows[name], table)
    return operands | tables


@dataclass(frozen=True)
class _Map:
    formula: Formula

    def __call__(self, lines: Lines) -> None:
        for at in lines.elements():
            at.store("y", self.formula.evaluate({name: at.load(name) for name in lines.operands if name != "y"}))


def add_random_mask(builder: PlanBuilder, op: dropout.RandomMask, keys: Sequence[Tensor], y: Tensor) -> None:
    tensors = {"y": y, POSITION: positions(y.shape, range(len(y.shape))), "origin": Tensor.of(op.origin[0], UINT64)}
    key = keys[0] if keys else Tensor.of(0, UINT64)
    Sweep(builder, tensors | {"key": key}, dtype=UINT64).add(op.name, _random_mask, {"threshold": op.threshold})


def _random_mask(lines: Lines) -> None:
    for at in lines.elements():
        origin = at.load("origin") + at.load("key")
        at.store("y", random_mask(at.load(POSITION), origin, lines.k.argument("threshold")))
