"""Choices of the cost model that measurements have settled. Nothing is timed here."""

import pytest

from voxelith.backends.cpu.kernels.conv.choice import Weights, choose
from voxelith.backends.cpu.kernels.conv.layer import CHANNEL_AXIS, WIDTH_AXIS, Extent, Layer
from voxelith.backends.cpu.targets import TARGETS, on_machine
from voxelith.shapes.dtypes import FLOAT32


@pytest.mark.parametrize(("channels", "axis"), [(15, WIDTH_AXIS), (21, WIDTH_AXIS), (64, CHANNEL_AXIS)])
def test_wide_vectors_lie_along_the_width_if_the_channels_would_split_cache_lines(channels, axis):
    target, ones, size = on_machine(TARGETS["avx512"], True, 1 << 20), (1, 1, 1), (97, 136, 116)
    layer, extent = Layer(1, channels, channels, (3, 3, 3), ones, ones), Extent(1, size, size, ones)
    choices = choose(target, FLOAT32, layer, extent, True, Weights.KEPT)
    assert min(choices, key=lambda choice: choice.cycles).best.vector_axis == axis
