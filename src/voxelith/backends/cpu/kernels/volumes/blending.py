"""Adds a window's weighted scores to the sums of the voxels that it covers."""

from dataclasses import dataclass

from voxelith.backends.cpu import jit
from voxelith.backends.cpu.builder import Builder
from voxelith.backends.cpu.kernels.volumes.calling import call_kernel
from voxelith.backends.cpu.schedule import KernelCall, Schedule, TensorArgument
from voxelith.shapes.dtypes import FLOAT32, Array, DType


@dataclass(frozen=True)
class _Blending(Schedule):
    """A task takes one place along the first spatial axis, so that its weights stay in the cache for all classes."""

    stored: DType  # of the scores
    outer_axes: int  # the spatial axes before the last, of which there is at least one
    is_mirrored: bool  # whether the scores run backwards along the last axis

    def generate(self, k: Builder) -> None:
        sums, totals = (TensorArgument.argument(k, name, 1 + self.outer_axes) for name in ("sums", "totals"))
        scores = TensorArgument.argument(k, "scores", 1 + self.outer_axes, self.stored, self.dtype)
        weights = TensorArgument.argument(k, "weights", 1 + self.outer_axes, FLOAT32, self.dtype)
        classes, _, *outer, width = k.argument_list("shape", 2 + self.outer_axes)
        with k.tasks() as plane:
            with k.loops(*outer) as row:
                total, weight = totals.at(0, plane, *row), weights.at(0, plane, *row)
                for index, mask in k.vectors(width):
                    (total + index).store((total + index).load(mask) + (weight + index).load(mask), mask)
            with k.loop(classes) as channel, k.loops(*outer) as row:
                total, own, weight = (
                    sums.at(channel, plane, *row),
                    scores.at(channel, plane, *row),
                    weights.at(0, plane, *row),
                )
                for index, mask in k.vectors(width):
                    if self.is_mirrored:
                        last = own + (1 - k.lanes - index)
                        backwards = last.load(None if mask is None else k.mask(k.lanes - (width - index), k.lanes))
                        score = backwards.shuffle(backwards, range(k.lanes)[::-1])
                    else:
                        score = (own + index).load(mask)
                    (total + index).store((total + index).load(mask) + (weight + index).load(mask) * score, mask)


def blend(sums: Array, totals: Array, scores: Array, weights: Array, threads: int = 1) -> None:
    """Add each class's scores times the weights to its channel of `sums`, and the weights to `totals`.

    The last axis of each array must be dense, but the scores may be mirrored along any axis.
    """
    arrays = {"sums": sums, "totals": totals[None], "scores": scores, "weights": weights[None]}
    arrays = {name: x[:, None] for name, x in arrays.items()} if scores.ndim == 2 else arrays
    shape = arrays["scores"].shape
    schedule = _Blending(jit.host_target(), sums.dtype, scores.dtype, len(shape) - 2, scores.strides[-1] < 0)
    call_kernel(KernelCall(schedule, shape[1], {"shape": shape}), arrays, sums.size, threads)
