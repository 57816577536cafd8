"""Normalisation: one kernel that finds a line's statistics and applies them, or three if lines are split."""

import math
from collections.abc import Sequence

from voxelith.backends.common.norms import COEFFICIENTS, norm_dtype, normalized, statistics
from voxelith.backends.common.reducers import SUM
from voxelith.backends.cuda.boxes import Place
from voxelith.backends.cuda.elementwise import add_copy
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.reductions import add_reduction
from voxelith.backends.cuda.sweep import Sweep
from voxelith.backends.cuda.tiles import GpuTile
from voxelith.ops.activation import Activation
from voxelith.ops.norm import Normalize
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import FLOAT64, DType

_OPERANDS = ("x", "weight", "bias")
_MOMENTS = ("mean", "variance")


def add_normalize(
    builder: PlanBuilder,
    op: Normalize,
    activation: Activation | None,
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor | None],
    dtype: DType,
) -> None:
    x, count = inputs[0], math.prod(inputs[0].shape[axis] for axis in op.axes)
    named = zip((*_OPERANDS, "y", *_MOMENTS), (x, *op.affine(inputs), *outputs), strict=True)
    tensors, dtype = {name: tensor for name, tensor in named if tensor}, norm_dtype(x, dtype)
    if not count:
        for moment in filter(None, outputs[1:]):
            add_copy(builder, Tensor.of(0, FLOAT64), moment)
        return
    origins = x.firsts(op.axes)
    if x.dtype.itemsize == 8:  # The sums are no wider than the data, so the origin must be near the mean.
        add_reduction(builder, SUM, x, op.axes, origins := Tensor.dense(origins.shape, FLOAT64, x.order), None, count)

    def coefficients(sweep: Sweep, sums: Sequence[GpuTile]) -> list[GpuTile]:
        numbers = (sweep.k.scalar(number, FLOAT64) for number in (1 / count, op.eps))
        moments, found = statistics(sweep.line.load(sweep["origin"]), sums, dtype, *numbers)
        sweep.stores(dict(zip((*_MOMENTS, *COEFFICIENTS), (*moments, *found), strict=True)))
        return found

    def terms(at: Place) -> list[GpuTile]:
        distance = at.load(first["x"]).astype(FLOAT64) - origin
        return [distance, distance * distance]

    with Sweep(builder, op.name, tensors | {"origin": origins}, op.axes, may_split=True) as first:
        origin = first.line.load(first["origin"]).astype(FLOAT64)
        sums = first.reduce(SUM, terms, count=2)
        if first.shares == 1:
            found = coefficients(first, sums)
            for at in first.elements() if "y" in tensors else ():
                at.store(first["y"], normalized(first.loads(at, *_OPERANDS), found, activation))
            return
        shares = dict(zip(("sum", "squares"), map(first.store_share, sums), strict=True))

    lines = {name: first.per_line(name) for name in ("origin", *_MOMENTS) if name in first.tensors}
    stored = {name: first.line_tensor(dtype) for name in COEFFICIENTS if "y" in tensors}
    with Sweep(builder, "statistics", shares | lines | stored, [0]) as second:
        coefficients(second, second.reduce(SUM, lambda at: list(second.loads(at, *shares).values()), count=2))
    if stored:
        operands = {name: first[name] for name in ("y", *_OPERANDS) if name in tensors}
        per_line = {name: line.view(line.shape[1:], line.strides[1:]) for name, line in stored.items()}
        with Sweep(builder, "rescale", operands | per_line) as third:
            found = list(third.loads(third.line, *stored).values())
            third.stores({"y": normalized(third.loads(third.line, *_OPERANDS), found, activation)})
