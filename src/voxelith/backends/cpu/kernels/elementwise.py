"""Computes chains of elementwise ops, and dropout's mask, by a sweep over their elements."""

from collections.abc import Sequence
from dataclasses import dataclass

from voxelith.backends.common.chains import Formula, formula_of, is_deep, random_mask
from voxelith.backends.cpu.kernels.sweep import POSITION, Lines, Sweep
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import lane_dtype
from voxelith.ops import dropout
from voxelith.ops.fused import Chain
from voxelith.plan.tensor import Tensor, positions
from voxelith.shapes.dtypes import UINT64


def add_chain(builder: PlanBuilder, chain: Chain, inputs: Sequence[Tensor], y: Tensor) -> None:
    formula, operands = formula_of(chain, inputs)
    tensors = {"y": y} | operands
    widest = lane_dtype(*(x.dtype for x in tensors.values() if x.size == y.size))
    deep = any(is_deep(link.op) for link in chain.links)
    Sweep(builder, tensors, dtype=widest, is_deep=deep).add(str(formula), _Map(formula))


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
