"""Adds a window's weighted scores to the sums of the voxels that it covers."""

from dataclasses import dataclass

from voxelith.backends.cpu import jit
from voxelith.backends.cpu.builder import Builder
from voxelith.backends.cpu.kernels.volumes.calling import call_kernel
from voxelith.backends.cpu.schedule import KernelCall, Schedule, TensorArgument
from voxelith.shapes.dtypes import FLOAT32, Array, DType


@dataclass(frozen=True)
class _Blending(Schedule):
    stored: DType  # of the scores
    outer_axes: int  # the spatial axes before the last
    is_mirrored: bool  # whether the scores run backwards along the last axis

    def generate(self, k: Builder) -> None:
        sums = TensorArgument.argument(k, "sums", 1 + self.outer_axes)
        scores = TensorArgument.argument(k, "scores", 1 + self.outer_axes, self.stored, self.dtype)
        weights = TensorArgument.argument(k, "weights", 1 + self.outer_axes, FLOAT32, self.dtype)
        classes, *outer, width = k.argument_list("shape", 2 + self.outer_axes)
        with k.tasks() as channel:
            for is_class in k.cases(channel < classes):
                with k.loops(*outer) as row:
                    total, own, weight = sums.at(channel, *row), scores.at(channel, *row), weights.at(0, *row)
                    for index, mask in k.vectors(width):
                        term = (weight + index).load(mask)
                        if is_class and self.is_mirrored:
                            last = own + (1 - k.lanes - index)
                            backwards = last.load(None if mask is None else k.mask(k.lanes - (width - index), k.lanes))
                            term *= backwards.shuffle(backwards, range(k.lanes)[::-1])
                        elif is_class:
                            term *= (own + index).load(mask)
                        (total + index).store((total + index).load(mask) + term, mask)


def blend(sums: Array, scores: Array, weights: Array) -> None:
    """Add each class's scores times the weights to its channel of `sums`, and the weights to its last channel.

    The last axis of each array must be dense, but the scores may be mirrored along any axis.
    """
    schedule = _Blending(jit.host_target(), sums.dtype, scores.dtype, scores.ndim - 2, scores.strides[-1] < 0)
    call = KernelCall(schedule, len(sums), {"shape": scores.shape})
    call_kernel(call, {"sums": sums, "scores": scores, "weights": weights[None]}, sums.size, threads=1)
