"""Matrix products that are not convolutions in the graph: batches of them, and those of extreme shapes.

A batch goes through the convolutions' own packing and kernel, with a group for each product. A product with very few
rows or columns, or a very long inner axis, is a contraction, whose vectors run along that axis.
"""

from voxelith.backends.cpu.kernels.contraction import add_contraction_of_rows
from voxelith.backends.cpu.kernels.conv.choice import direct_schedules
from voxelith.backends.cpu.kernels.conv.direct_channels import DirectChannels
from voxelith.backends.cpu.kernels.conv.launches import packed_weights
from voxelith.backends.cpu.kernels.conv.layer import Extent, Layer
from voxelith.backends.cpu.kernels.copy import contiguous
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import Arguments
from voxelith.passes.products import LEAST_SIDE, LONGEST_INNER
from voxelith.plan.tensor import Tensor, aligned_zeros
from voxelith.shapes.dtypes import INT64, arithmetic


def add_row_products(builder: PlanBuilder, left: Tensor, right: Tensor, y: Tensor) -> None:
    """Add the launches that compute `RowProducts`. y must be in C order."""
    (batch, rows, columns), inner, dtype = y.shape, left.shape[2], arithmetic(y.dtype)
    if min(rows, columns) < LEAST_SIDE or not 0 < inner <= LONGEST_INNER:
        return add_contraction_of_rows(builder, left, right, y)
    ones, left = (1, 1, 1), contiguous(builder, left)
    layer, extent = (
        Layer(batch, inner, columns, ones, ones, ones, left.dtype, y.dtype),
        Extent(1, (1, 1, rows), (1, 1, rows), (0, 0, 0)),
    )
    schedules = (s for s in direct_schedules(builder.target, dtype, layer) if isinstance(s, DirectChannels))
    schedule = min(schedules, key=lambda s: s.cycles(extent))
    x, result = (t.transpose([0, 2, 1]).with_unit_axes(2, 2) for t in (left, y))
    arguments: Arguments = {
        "group steps": (left.strides[0], y.strides[0]),
        "weights": packed_weights(builder, schedule, right.with_unit_axes(3, 3), builder.new_flag()),
        "bias": Tensor.like(aligned_zeros([batch * columns + schedule.lanes], dtype), constant=True),
        "repair": Tensor.of(0, INT64),
        "stream": 0,
    }
    call = schedule.launch(extent, x, result, builder.threads).bind(arguments)
    builder.add(schedule.describe(), call, schedule.cycles(extent), schedule.multiply_adds(extent))
