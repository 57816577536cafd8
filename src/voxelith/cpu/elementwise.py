"""Chains of elementwise ops, and dropout's mask, as maps."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from voxelith.cpu.builder import Vector
from voxelith.cpu.formulas import as_bool, evaluate
from voxelith.cpu.functions import fixed_power
from voxelith.cpu.kernel import lane_dtype
from voxelith.cpu.program import Program
from voxelith.cpu.sweep import POSITION, Lines, Sweep, positions
from voxelith.cpu.tensor import Tensor
from voxelith.ops import dropout
from voxelith.ops.arithmetic import Power
from voxelith.ops.elementwise import Chain, Elementwise
from voxelith.shapes.dtypes import BOOL, UINT64, DType, is_float


@dataclass(frozen=True)
class _Instruction:
    op: Elementwise
    operands: tuple[tuple[str | int, DType], ...]  # a tensor's name or an earlier instruction's number, and as what
    is_bool: bool
    exponent: float | None  # of a power that needs no logarithm


@dataclass(frozen=True)
class _Instructions:
    instructions: tuple[_Instruction, ...]

    def __call__(self, lines: Lines) -> None:
        for at in lines.elements():
            values: dict[str | int, Vector] = {name: at.load(name) for name in lines.operands if name != "y"}
            for number, step in enumerate(self.instructions):
                operands = [values[source].astype(dtype) for source, dtype in step.operands]
                result = fixed_power(operands[0], step.exponent) if step.exponent else evaluate(step.op, *operands)
                values[number] = result.astype(BOOL) if step.is_bool else result
            at.store("y", values[number])


def add_chain(program: Program, chain: Chain, inputs: Sequence[Tensor], y: Tensor) -> None:
    """Numbers reach the kernel as tensors, so that a new one does not need a new kernel."""
    tensors = {"y": y} | {f"x{i}": x for i, x in enumerate(inputs)}
    sources: list[str | int] = [*list(tensors)[1:], *range(len(chain.links))]
    dtypes, instructions = chain.dtypes([x.dtype for x in inputs]), []
    for link, result in zip(chain.links, dtypes[len(inputs) :], strict=True):
        given = link.op.operands([dtypes[i] for i in link.sources])
        places, operands = iter(link.sources), []
        for operand, dtype in zip(given, link.op.operand_dtypes(given), strict=True):
            if isinstance(operand, np.dtype):
                operands.append((sources[next(places)], dtype))
            else:
                tensors[name := f"x{len(tensors) - 1}"] = Tensor.of(operand, dtype)
                operands.append((name, dtype))
        last = given[-1] if isinstance(link.op, Power) and is_float(result) else None
        exponent = last if isinstance(last, int | float) and last in (1, 2, 3, 4) else None
        instructions.append(_Instruction(replace(link.op, scalars=()), tuple(operands), result == BOOL, exponent))
    widest = lane_dtype(*(x.dtype for x in tensors.values() if x.size == y.size))
    is_deep = any(link.op.domain == "floats" or isinstance(link.op, Power) for link in chain.links)
    description = ", ".join(link.op.name for link in chain.links)
    Sweep(program, tensors, dtype=widest, is_deep=is_deep).add(description, _Instructions(tuple(instructions)))


def add_random_mask(program: Program, op: dropout.RandomMask, keys: Sequence[Tensor], y: Tensor) -> None:
    tensors = {"y": y, POSITION: positions(y.shape, range(len(y.shape))), "origin": Tensor.of(op.origin[0], UINT64)}
    key = keys[0] if keys else Tensor.of(0, UINT64)
    Sweep(program, tensors | {"key": key}, dtype=UINT64).add(op.name, _random_mask, {"threshold": op.threshold})


def _random_mask(lines: Lines) -> None:
    for at in lines.elements():
        counter = at.load(POSITION).astype(UINT64) * dropout.STEP + at.load("origin") + at.load("key")
        for shift, multiplier in dropout.ROUNDS:
            counter = (counter ^ counter >> shift) * multiplier
        at.store("y", as_bool(counter >> 11 >= lines.k.argument("threshold")))
