"""What a caller asks of some networks on a volume of one shape, as a job for the tiler."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from voxelith.errors import DTypeError, OutOfMemoryError, ShapeError
from voxelith.inference.label_rule import LabelRule
from voxelith.inference.networks import Networks
from voxelith.inference.result_grid import ResultAxis, result_axes
from voxelith.inference.tiling.limits import TilingLimits
from voxelith.inference.tiling.slices import plan_slices, slices_at_once
from voxelith.inference.tiling.specialised import ArrayType, Built, Specialised
from voxelith.inference.tiling.stage import Job
from voxelith.inference.tiling.whole_or_tiles import plan_exact
from voxelith.inference.tiling.windows import Blending, plan_windows, scores_dtype
from voxelith.shapes import TensorType, format_shape
from voxelith.shapes.dtypes import FLOAT32, is_float
from voxelith.volumes.arrays.windows import SlidingWindows

if TYPE_CHECKING:
    from voxelith import ir
    from voxelith.api.graph import Graph
    from voxelith.backends.cpu.kernels.volumes.labelling import Head

_MOST_SIZES = 16
# What a job may give beside the outputs of `Settings`: the input of a `head`, or the raw scores if there is none.
FEATURES = "features"


def at_size(networks: Networks, volume: tuple[int, ...], on_grid: bool, output: str | None = None) -> SizedNetworks:
    """Return the networks for a volume of this shape. They keep those for the latest few shapes."""
    if (found := networks.sized.get(key := (volume, on_grid, output))) is None:
        with _giving_hints(networks, volume):
            found = SizedNetworks(networks, volume, on_grid, output or networks.output)
        if not found.is_random:
            networks.sized = dict([*list(networks.sized.items())[1 - _MOST_SIZES :], (key, found)])
    return found


class SizedNetworks:
    """The networks at the size of one volume. Making one checks all that the volume's shape allows.

    `batch` is that shape with a batch and a channel axis. The result has `shape` and `dtype`, and its last axes are
    `grid`. `padded` is the size at which the networks run, if that is more than the volume's.

    A 2-D network runs a volume `in_slices` along its first spatial axis, as a batch. The `_models` are for one slice.
    """

    def __init__(self, networks: Networks, volume: tuple[int, ...], on_grid: bool, output: str) -> None:
        """If the result should be `on_grid`, a size that the network would round is padded too."""
        self._networks = networks
        self.in_slices = networks.rank == 2 and len(volume) == 4
        self.batch, *others = (_batch_shape(volume, ends.input, self.in_slices) for ends in networks.ends)
        if any(other != self.batch for other in others):
            raise ShapeError("Networks that are averaged must take as many spatial axes as each other.")
        self._dtypes = [FLOAT32 if ends.input.dtype is None else ends.input.dtype for ends in networks.ends]
        self.input_dtype = self._dtypes[0]
        slices, self._size = self.batch[2 : 2 + self.in_slices], self.batch[2 + self.in_slices :]

        windows = networks.settings._windows([max(n, 1) for n in self._size])
        self._run_size = windows.size
        if networks.settings.window is None:
            given = TensorType((*self.batch[:2], *self._size), self.input_dtype)
            first = networks.at_accepted_size(given, on_grid or bool(windows.mirror or others))
            self._run_size = first.input.shape[2:]
            windows = replace(windows, size=tuple(max(n, 1) for n in self._run_size), slides=False)
        if is_blended := bool(windows.slides or windows.mirror or others):
            self._run_size = windows.size
        self._models = self._for_batch(1) if is_blended else [first]
        ran_at = tuple(map(max, self._size, self._run_size))
        self.padded = None if ran_at == self._size else (*slices, *ran_at)

        self.classes = self._models[0].output.shape[1]
        self.rule = networks.rule("raw" if output == FEATURES else output, self.classes)
        # Blending carries a head's input in place of the scores. The caller applies `head`, and else the rule does.
        self._carried = self._head() if output == FEATURES or (is_blended and self.gives_floats) else None
        self.head = self._carried if output == FEATURES else None
        self._finished, self._finishing = cache(self._finish), cache(self._finishing_for)
        self.windows: SlidingWindows | None = None
        if is_blended:
            self.windows, grid = self._result_windows(windows)
            channels = self.classes if self._carried is None else self._carried.weights.shape[1]
            one_voxel = ArrayType((1, channels, *[1] * len(self.batch[2:])), scores_dtype(self._models))
            result = self._finishing(one_voxel).output
        else:
            result = self._finished(1)[0].output
            grid = result.shape[2 + self.in_slices :]
        self.grid, self.dtype = (*slices, *grid), result.dtype
        self.shape = self.grid if output == "labels" else (result.shape[1], *self.grid)

    @property
    def weight_bytes(self) -> int:
        return sum(model.weight_bytes for model in self._models)

    @property
    def gives_floats(self) -> bool:
        return all(is_float(model.output.dtype) for model in self._models)

    @property
    def is_random(self) -> bool:
        return any(model.is_random for model in self._models)

    @property
    def warns_of_padding(self) -> bool:
        """nnU-Net trains its networks on scans that are padded to the window, so for them that is no news."""
        return not (self._networks.settings.convention and self._networks.settings.window)

    @property
    def mirrors(self) -> int:
        return len(self.windows.flips()) if self.windows else 1

    @property
    def folds(self) -> int:
        return self._networks.folds

    @property
    def work(self) -> int:
        """Roughly, the voxels that go through a network."""
        covered = self.grid
        if windows := self.windows:
            covered = tuple(len(windows.along(axis, size)) * windows.size[axis] for axis, size in enumerate(covered))
        return self.mirrors * self.folds * math.prod(covered)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def has_no_grid(self) -> bool:
        """Whether the networks give one score for each class, and in slices one for each slice."""
        return math.prod(self._models[0].output.shape[2:]) == 1 and math.prod(self._run_size) > 1

    @cached_property
    def axes(self) -> list[ResultAxis]:
        """Where the result lies along each spatial axis of the input."""
        model = self._models[0]
        if len(model.output.shape) not in (2, len(model.input.shape)):
            raise ShapeError(
                f"The network turns a grid of {model.input.shape[2:]} into {model.output.shape[2:]}, so its result has "
                "no place on the input's grid. vx.predict runs it on a bare array, with no settings."
            )
        if self.has_no_grid:
            own = [ResultAxis((size - 1) / 2, size) for size in map(Fraction, self._run_size)]
        elif model.output.shape[2:] == model.input.shape[2:]:
            own = [ResultAxis()] * len(self._size)
        else:
            own, *others = (each.remembered("result axes", result_axes) for each in self._models)
            if any(other != own for other in others):
                raise ShapeError(
                    "Networks that are averaged must give one grid, but their results lie in other places."
                )
        return [ResultAxis()] * self.in_slices + own

    def job(self, limits: TilingLimits) -> Job:
        if self.windows:
            models = self._finished(self.windows.size[0] if self.in_slices else 1)
            grid, steps = (*self.grid, *[1] * (len(self.batch) - 2 - len(self.grid))), [a.step for a in self.axes]
            stage = Blending(models, self.windows, self._finishing, self.batch, grid, steps, limits)
            return plan_windows(stage, limits, gives_means=self.rule.output == "raw" and self.head is self._carried)
        if not self.in_slices:
            return plan_exact(self._finished(1)[0], limits)
        depth = self.batch[2]
        try:
            return plan_slices(lambda count: self._finished(count)[0], depth, self._most_slices, limits)
        except OutOfMemoryError:
            if depth > 1 and not self._takes_batches:
                raise
        return plan_exact(self._finished(depth)[0], limits)  # Even one slice needs tiles.

    def _for_batch(self, count: int) -> list[Specialised]:
        shape = (count, self.batch[1], *self._run_size)
        return [self._networks.specialised(n, TensorType(shape, dtype)) for n, dtype in enumerate(self._dtypes)]

    @cached_property
    def _takes_batches(self) -> bool:
        given = TensorType(*self._models[0].input)
        return all(self._networks.ask_each(f"batches of {given}", partial(_keeps_samples_apart, given)))

    @property
    def _most_slices(self) -> int:
        count = slices_at_once(self.batch[2], math.prod(self._run_size))
        return count if count > 1 and self._takes_batches else 1

    def _head(self) -> Head | None:
        """Return the last layer if it is worth taking off. That of one network in an ensemble is not the others'."""
        return None if self._models[1:] else self._models[0].remembered("head", _head_of)

    def _finish(self, count: int) -> list[Specialised]:
        """Return the networks as a job runs them, on so many slices at once."""
        models = self._models if count == 1 else self._for_batch(count)
        if self.windows:  # The windows are padded as they are cut, and the rule comes after blending.
            changes = _Changes(bool(self._carried), None, None, len(models[0].output.shape) == 2, self.in_slices)
        else:
            changes = _Changes(bool(self.head), (count, self.batch[1], *self._size), self.rule, False, self.in_slices)
        return [model.changed(repr(changes), changes) for model in models]

    def _finishing_for(self, scores: ArrayType) -> Specialised:
        """Return the graph that applies the rule to scores of this type."""
        head, name = None if self.head else self._carried, self._models[0].name
        source = f" through the head of {name}" if head else ""
        return Specialised.named(
            name and f"{self.rule} on {scores}{source}", partial(_rule_alone, self.rule, scores, head)
        )

    def _result_windows(self, windows: SlidingWindows) -> tuple[SlidingWindows, tuple[int, ...]]:
        """Return the windows as they lie on the result, and the result's grid without any axis of slices."""
        shapes = [model.output.shape for model in self._models]
        if 0 in self.batch:
            raise ShapeError(f"Sliding windows need a volume with voxels, not one of shape {self.batch[1:]}.")
        if not self.gives_floats:
            raise DTypeError("Windows, mirroring and averaging blend scores, but the network gives whole numbers.")
        if len(set(shapes)) > 1:
            raise ShapeError(f"Networks that are averaged must give one shape, but these give {shapes}.")
        axes, sizes = self.axes[self.in_slices :], shapes[0][2:] or (1,) * len(self._size)
        if self.has_no_grid and any(map(int.__gt__, self._size, windows.size)):
            raise ShapeError(
                f"The network gives one score for each class, so windows of {windows.size} have nothing to blend. "
                "--size crops the volume instead."
            )
        for axis in (n for n in windows.mirror if not axes[n].is_symmetric(windows.size[n], sizes[n])):
            raise ShapeError(
                f"The network's result lies off the middle of its input along axis {axis}, so the result for a mirror "
                "image lies on another grid, and cannot be averaged with it."
            )
        grid = sizes if self.has_no_grid else tuple(map(ResultAxis.size_for, axes, self._size, windows.size, sizes))
        windows = replace(windows, size=sizes, multiples=tuple(axis.step.denominator for axis in axes))
        return windows.in_slices(self._most_slices) if self.in_slices else windows, grid[: len(shapes[0]) - 2]


# These import what they need themselves, since a run whose plan is on disk builds no graph and needs no compiler.


@dataclass(frozen=True)
class _Changes:
    """What is done to a network at one size before a job runs it, in this order. Its repr names the result's plan."""

    drops_head: bool
    true_size: tuple[int, ...] | None  # to which the input is cut, if it is padded
    rule: LabelRule | None
    as_one_voxel: bool
    in_slices: bool

    def __call__(self, graph: ir.Graph) -> ir.Graph:
        from voxelith.inference import padding, reshaping, scores

        graph = reshaping.without_head(graph) if self.drops_head else graph
        graph = graph if self.true_size is None else padding.on_true_size(self.true_size, graph)
        graph = scores.with_rule(self.rule, graph) if self.rule else graph
        graph = reshaping.as_one_voxel(graph) if self.as_one_voxel else graph
        return reshaping.in_slices(graph) if self.in_slices else graph


def _keeps_samples_apart(given: TensorType, graph: Graph) -> bool:
    from voxelith.inference.reshaping import keeps_samples_apart

    return keeps_samples_apart(given, graph)


def _head_of(built: Built) -> Head | None:
    from voxelith.inference.reshaping import head_of

    return head_of(built)


def _rule_alone(rule: LabelRule, scores: ArrayType, head: Head | None) -> Built:
    from voxelith.inference.scores import rule_alone

    return rule_alone(rule, scores, head)


@contextmanager
def _giving_hints(networks: Networks, volume: tuple[int, ...]) -> Iterator[None]:
    """Add the flags that may help to an error about shapes."""
    try:
        yield
    except ShapeError as error:
        ends, sizes = networks.ends[0], (networks.ends[0].input.shape or ())[2:]
        is_fixed = bool(sizes) and all(isinstance(size, int) for size in sizes)
        if not ends.is_layout_known:
            hint = "The model does not show where its channels are. If they come last, --layout channels_last says so."
        elif is_fixed and not networks.settings.window and sizes != volume[-len(sizes) :] and not networks.ends[1:]:
            size = ",".join(map(str, sizes))
            hint = f"The model takes a fixed size. --size {size} crops or pads the scan to that"
            hint += "." if networks.declares_no_grid else f", and --window {size} slides over it."
        else:
            raise
        raise type(error)(f"{error}\n{hint}") from error


def _batch_shape(shape: tuple[int, ...], wanted: TensorType, in_slices: bool) -> tuple[int, ...]:
    rank = 5 if wanted.shape is None else len(wanted.shape) + in_slices
    if rank < 3 or len(shape) not in (rank - 2, rank - 1):
        raise ShapeError(
            f"The network takes {format_shape(wanted.shape)}, so a volume needs {rank - 2} axes, or {rank - 1} with "
            f"the channels first. This one has shape {shape}."
        )
    batch = (1,) * (rank - len(shape)) + shape
    if wanted.shape and isinstance(wanted.shape[1], int) and wanted.shape[1] != batch[1]:
        raise ShapeError(f"The network takes {wanted.shape[1]} channel(s), but the volume has {batch[1]}.")
    return batch
