"""Copies and chains of elementwise ops."""

from collections.abc import Callable, Sequence

from voxelith.backends.common.chains import formula_of, random_mask
from voxelith.backends.cuda.plan_builder import PlanBuilder
from voxelith.backends.cuda.sweep import Sweep
from voxelith.backends.cuda.tiles import GpuTile
from voxelith.ops.dropout import RandomMask
from voxelith.ops.fused import Chain
from voxelith.plan.tensor import Tensor, positions
from voxelith.shapes.dtypes import UINT64


def add_copy(builder: PlanBuilder, x: Tensor, y: Tensor, change: Callable[[GpuTile], GpuTile] | None = None) -> None:
    """Add a launch that copies x into y, through `change` if it is given. x broadcasts to y."""
    if not y.size or x.place == y.place:
        return
    if x.dtype == y.dtype and not change:
        x, y = x.as_bits(), y.as_bits()
    with Sweep(builder, "copy", {"y": y, "x": x}) as sweep:
        value = sweep.line.load(sweep["x"])
        sweep.stores({"y": change(value) if change else value})


def add_chain(builder: PlanBuilder, chain: Chain, inputs: Sequence[Tensor], y: Tensor) -> None:
    formula, operands = formula_of(chain, inputs)
    with Sweep(builder, "chain", {"y": y} | operands) as sweep:
        sweep.stores({"y": formula.evaluate(sweep.loads(sweep.line, *operands))})


def add_random_mask(builder: PlanBuilder, op: RandomMask, keys: Sequence[Tensor], y: Tensor) -> None:
    tensors = {"y": y, "position": positions(y.shape, range(len(y.shape))), **dict(zip(["key"], keys, strict=False))}
    with Sweep(builder, op.name, tensors) as sweep:
        k, at = sweep.k, sweep.line
        origin = sum(sweep.loads(at, "key").values(), k.scalar(op.origin[0], UINT64))
        sweep.stores({"y": random_mask(k.index(at.offset(sweep["position"])), origin, k.scalar(op.threshold, UINT64))})
