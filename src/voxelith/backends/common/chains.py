"""Chains of elementwise ops, and dropout's masks, as kernels compute them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from voxelith.backends.common.expressions import X
from voxelith.backends.common.formulas import as_bool, evaluate
from voxelith.backends.common.functions import coarse_gelu, fixed_power
from voxelith.ops import dropout
from voxelith.ops.activation import Activation, Gelu, LeakyRelu
from voxelith.ops.arithmetic import Add, Clip, Divide, Maximum, Minimum, Multiply, Power, Subtract
from voxelith.ops.elementwise import Elementwise
from voxelith.ops.fused import Chain, MultiplyAdd
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import BOOL, FLOAT32, STORED_HALF, UINT64, DType, is_float

_KEEP_NAN = (Activation, Add, Subtract, Multiply, MultiplyAdd, Divide, Maximum, Minimum, Clip)
_OPERATIONS: dict[type, int] = {LeakyRelu: 2, Divide: 10}


@dataclass(frozen=True)
class _Instruction:
    op: Elementwise
    operands: tuple[tuple[str | int, DType], ...]  # a tensor's name or an instruction's number, and a dtype
    is_bool: bool
    exponent: float | None  # set for a small whole power, which needs no logarithm


@dataclass(frozen=True)
class Formula:
    """A chain, as a kernel computes it."""

    instructions: tuple[_Instruction, ...]
    is_coarse: bool = False  # Its result is about to be rounded to 16 bits, so a GELU need not be more exact than that.

    def stored_as(self, dtype: DType) -> "Formula":
        return replace(self, is_coarse=dtype == STORED_HALF)

    def evaluate(self, named: Mapping[str, X]) -> X:
        values: dict[str | int, X] = {name: value for name, value in named.items()}  # noqa: C416
        for number, step in enumerate(self.instructions):
            operands = [values[source].astype(dtype) for source, dtype in step.operands]
            if self.is_coarse and isinstance(step.op, Gelu) and not step.op.approximate:
                result = coarse_gelu(operands[0])
            else:
                result = fixed_power(operands[0], step.exponent) if step.exponent else evaluate(step.op, *operands)
            values[number] = result.astype(BOOL) if step.is_bool else result
        return values[number]

    def __str__(self) -> str:
        return ", ".join(step.op.name for step in self.instructions)

    @property
    def operations(self) -> int:
        """A rough count of the operations for each vector. A long run of dependent ones counts as more than it has."""
        return sum(_OPERATIONS.get(type(step.op), 60 if is_deep(step.op) else 1) for step in self.instructions)

    @property
    def keeps_nan(self) -> bool:
        """Whether a NaN in any operand makes the result NaN."""
        return all(isinstance(step.op, _KEEP_NAN) for step in self.instructions)


def is_deep(op: Elementwise) -> bool:
    return op.domain == "floats" or isinstance(op, Power)


def formula_of(chain: Chain, inputs: Sequence[Tensor]) -> tuple[Formula, dict[str, Tensor]]:
    """Return a chain's formula and its operands by name.

    Those are the inputs, and then the chain's Python numbers as tensors, so that a new number needs no new kernel.
    """
    tensors = {f"x{i}": x for i, x in enumerate(inputs)}
    sources: list[str | int] = [*tensors, *range(len(chain.links))]
    dtypes, instructions = chain.dtypes([FLOAT32 if x.dtype == STORED_HALF else x.dtype for x in inputs]), []
    for link, result in zip(chain.links, dtypes[len(inputs) :], strict=True):
        given = link.op.operands([dtypes[i] for i in link.sources])
        places, operands = iter(link.sources), []
        for operand, dtype in zip(given, link.op.operand_dtypes(given), strict=True):
            if isinstance(operand, np.dtype):
                operands.append((sources[next(places)], dtype))
            else:
                tensors[name := f"x{len(tensors)}"] = Tensor.of(operand, dtype)
                operands.append((name, dtype))
        last = given[-1] if isinstance(link.op, Power) and is_float(result) else None
        exponent = last if isinstance(last, int | float) and last in (1, 2, 3, 4) else None
        instructions.append(_Instruction(replace(link.op, scalars=()), tuple(operands), result == BOOL, exponent))
    return Formula(tuple(instructions)), tensors


def random_mask(position: X, origin: X, threshold: object) -> X:
    """Return dropout's mask at these positions. `origin` is the counter's first value plus the key."""
    counter = position.astype(UINT64) * dropout.STEP + origin
    for shift, multiplier in dropout.ROUNDS:
        counter = (counter ^ counter >> shift) * multiplier
    return as_bool(counter >> 11 >= threshold)
