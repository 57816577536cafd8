"""A transposed convolution as plain ones, so that no inserted zero is ever multiplied.

Input i and tap t meet at output i s + t d - before. So the outputs fall into s phases, each fed by its own taps, and
on one phase those taps, reversed, make a convolution of stride 1.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from voxelith.ops.slicing import Cut
from voxelith.ops.window import Axis


@dataclass(frozen=True)
class Phase:
    outputs: Cut
    inputs: Cut
    taps: Cut
    dilation: int
    padding: tuple[int, int]


def phases(index: int, axis: Axis, inputs: int, kernel: int, outputs: int) -> Iterator[Phase]:
    """Yield the phases along the tensors' axis `index`, except those that no input reaches."""
    common, before = math.gcd(axis.stride, axis.dilation), axis.pads(outputs, kernel)[0]
    period, dilation = axis.stride // common, axis.dilation // common
    for first_tap in range(min(period, kernel)):
        taps = range(first_tap, kernel, period)
        lead, first_output = divmod(taps[-1] * axis.dilation - before, axis.stride)
        count = len(range(first_output, outputs, axis.stride))
        trail = count + (len(taps) - 1) * dilation - inputs - lead
        start, stop = max(-lead, 0), inputs + min(trail, 0)  # Padding below zero is a crop.
        if count and start < stop:
            cuts = (
                Cut(index, first_output, None, axis.stride),
                Cut(index, start, stop),
                Cut(index, taps[-1], None, -period),
            )
            yield Phase(*cuts, dilation, (max(lead, 0), max(trail, 0)))
