"""Chains of elementwise ops that a convolution's kernel applies to what it loads, or to what it is about to store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from voxelith.backends.common.chains import Formula, formula_of
from voxelith.backends.cpu.builder import Builder, Index, Vector
from voxelith.ops.fused import Chain
from voxelith.plan.tensor import Tensor
from voxelith.shapes.dtypes import BOOL, arithmetic, is_float

_MOST_LINKS = 10


@dataclass(frozen=True)
class FusedChain:
    """A chain inside a convolution's kernel, with the names of its formula's operands by kind.

    `data` is what the kernel loads or is about to store. The `tabled` operands are per channel, and come from a table.
    The `whole` ones are tensors in the data's own layout.
    """

    formula: Formula
    data: str
    tabled: tuple[str, ...] = ()
    whole: tuple[str, ...] = ()

    def at(
        self, k: Builder, side: str, sample: Index, channel: Index, lanes_are_channels: bool
    ) -> Callable[..., Vector]:
        """Return the chain for one sample and channel, as a function of the data and the whole operands.

        `side` is "prologue" or "epilogue". `lanes_are_channels` says that the lanes are consecutive channels.
        """
        operands = {}
        if self.tabled:
            by_sample, by_operand = k.argument_list(f"{side} strides", 2)
            table = k.pointer(f"{side} table") + (by_sample * sample + channel)
            operands = {
                name: (table + by_operand * i).load(None, int(lanes_are_channels)) for i, name in enumerate(self.tabled)
            }
        names = (self.data, *self.whole)
        return lambda *values: self.formula.evaluate(operands | dict(zip(names, values, strict=True))).astype(k.dtype)


@dataclass(frozen=True)
class BoundChain:
    """A fused chain with the tensors of its operands. Each of `tabled` is (samples or 1, channels)."""

    chain: FusedChain
    tabled: Sequence[Tensor]
    whole: Sequence[Tensor]

    @staticmethod
    def of(chain: Chain, inputs: Sequence[Tensor], data: int) -> BoundChain | None:
        """Bind a chain whose input number `data` is the kernel's data.

        Return None if the chain is too long, or needs other arithmetic than the data's.
        """
        x, dtypes = inputs[data], [operand.dtype for operand in inputs]
        floats = {x.dtype, arithmetic(x.dtype)}
        if len(chain.links) > _MOST_LINKS or set(dtypes) - floats or set(chain.dtypes(dtypes)) - floats - {BOOL}:
            return None
        # The kernels flush denormals, which would turn a guard such as y / (y + 1e-40) into 0 / 0.
        numbers = (abs(scalar.value) for link in chain.links for scalar in link.op.scalars if scalar)
        if is_float(x.dtype) and any(0 < number < float(np.finfo(arithmetic(x.dtype)).tiny) for number in numbers):
            return None
        formula, operands = formula_of(chain, inputs)
        others = {name: t.broadcast(x.shape) for index, (name, t) in enumerate(operands.items()) if index != data}
        whole = {name: t for name, t in others.items() if any(np.multiply(t.strides[2:], np.array(t.shape[2:]) > 1))}
        tabled = {
            name: t.view([t.shape[0] if t.strides[0] else 1, t.shape[1]], t.strides[:2])
            for name, t in others.items()
            if name not in whole
        }
        if any(t.dtype != x.dtype for t in whole.values()):
            return None
        fused = FusedChain(formula, list(operands)[data], tuple(tabled), tuple(whole))
        return BoundChain(fused, list(tabled.values()), list(whole.values()))
