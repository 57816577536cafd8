"""One volume's way through a recipe and the networks, and back to its own grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from voxelith.api.settings import Settings
from voxelith.errors import ArgumentError, OutOfMemoryError, ShapeError
from voxelith.inference.execution import Execution
from voxelith.inference.networks import Networks
from voxelith.inference.recipe.cropping import BackgroundOutside, Mask
from voxelith.inference.recipe.nnunet import AppendLabels
from voxelith.inference.recipe.prepared import Prepared
from voxelith.inference.recipe.recipes import Recipe
from voxelith.inference.recipe.step import Context, Needs
from voxelith.inference.restoring import restored
from voxelith.inference.result_grid import warn_of_guesses
from voxelith.inference.scores_table import ScoresTable
from voxelith.inference.sized import FEATURES, SizedNetworks, at_size
from voxelith.shapes import format_shape
from voxelith.shapes.dtypes import FLOAT32, Array
from voxelith.volumes.arrays.pieces import Mapped, Sliceable, piece_bytes, size_in_bytes
from voxelith.volumes.formats import file_order
from voxelith.volumes.joining import sampled_on_grid_of
from voxelith.volumes.statistics import statistics_bytes
from voxelith.volumes.volume import Volume

_FOR_VOLUMES = ("dtype", "unscale", "largest_component", "largest_of", "fill_holes")

Result: TypeAlias = Volume | ScoresTable
# Runs the networks on what they are fed, and returns the array that it has put their result in.
Computing: TypeAlias = Callable[[SizedNetworks, Sliceable], Sliceable]


class Prediction(NamedTuple):
    """A case's result, its labels if they were wanted, and what the network was fed."""

    result: Result
    labels: Volume | None
    fed: Prepared


class Case:
    """One volume's run. Making one checks all that it can, and reads no voxel unless the recipe crops by them.

    `outline` is a prediction that has the right shapes and geometry, but no meaningful values. It `wants_labels` even
    if the result is of another kind. A result of one voxel is a table only if it is asked for `as_table`.
    """

    outline: Prediction

    def __init__(
        self,
        networks: Networks,
        source: Volume,
        execution: Execution,
        mask: Sliceable | None = None,
        *,
        recipe: Recipe | None = None,
        wants_labels: bool = False,
        as_table: bool = False,
    ) -> None:
        check_takes_volumes(networks)
        _check_channels(networks, source)
        self._networks, self._execution, self._mask = networks, execution, mask
        self._wants_labels, self._as_table = wants_labels, as_table
        self.source, self._recipe = source, recipe or networks.recipe
        steps = self._recipe.before
        if isinstance(source, Prepared):  # It has been through them all, but for the turn that a 2-D network needs.
            steps = Recipe.of(Settings(slice_axis=_prepared_slice_axis(networks.settings)), networks.rank == 2).before
        self._before = [*([] if mask is None else [Mask(mask)]), *steps]
        dtype = networks.ends[0].input.dtype
        options, dtype = execution.options, FLOAT32 if dtype is None else dtype
        self._context = Context(execution.room, options.cpu_threads, dtype, options.reading.input_spacing is not None)
        self._needs = Needs(), Needs()  # before the network, and after it
        self._earlier: Case | None = Case(networks.earlier, source, execution, mask) if networks.earlier else None

        outlining = replace(self._context, needs=self._needs[0])
        fed = self._prepared(
            outlining.computed(self._earlier.outline.result.data) if self._earlier else None, outlining
        )
        shape = (len(fed.channels), *fed.grid)
        self.sized = sized = at_size(networks, shape, on_grid=True)
        self._rule, self._is_on_grid = sized.rule, sized.grid == fed.grid
        self.label_names = networks.settings._labels(sized.rule.label_count(sized.classes))
        is_asked = networks.settings.restore == "scores" and sized.rule.output != "raw" and sized.gives_floats
        self._restores_scores = is_asked and self._is_on_grid and fed._interpolates
        if self._restores_scores:
            self.sized = sized = at_size(networks, shape, True, FEATURES)
        if not self._is_on_grid:
            warn_of_guesses(sized.axes)
        blank = np.broadcast_to(np.zeros((), sized.dtype), sized.shape)
        outlining = replace(self._context, needs=self._needs[1])
        outlining.note(0, sized.nbytes)
        self._blank: Sliceable = blank if self.is_table else Mapped(blank, _unchanged, sized.dtype)
        self.outline = self._finish(fed, self._blank, outlining)

    @property
    def is_table(self) -> bool:
        return len(self.sized.grid) < 3 or (self._as_table and self.sized.has_no_grid)

    @property
    def _has_certain_outside(self) -> bool:
        """Whether what was cropped is background with a probability of 1, as in nnU-Net, and not 0 in every class."""
        is_softmax = (self._rule.output, self._rule.activation) == ("probabilities", "softmax")
        return is_softmax and bool(self._networks.settings.convention)

    @property
    def is_direct(self) -> bool:
        """Whether the networks' result is the case's as it stands."""
        steps = self._recipe.after + self._recipe.for_labels * (self._rule.output == "labels")
        return not (steps or self.outline.fed._has_way_back or self.is_table or self._mask is not None)

    def check_memory(self, delivering: int, computing: Computing | None = None, held: int = 0) -> None:
        """Refuse a budget that is too small for the steps, or for `delivering` the result, before a voxel is read.

        Each view on the way states its own need. The refusal names a budget that also does for the network. `held`
        is what the caller will hold throughout.
        """
        if not self._earlier:
            return self._reserve(delivering, computing, held)
        # A cascade is refused before its first stage runs, and with a budget that suits both stages.
        refusals, labels = [], size_in_bytes(self._earlier.outline.result.data)
        for case, own, its_computing in ((self, delivering, computing), (self._earlier, labels, None)):
            try:
                case._reserve(own, its_computing, held)
                out = None if self._execution.room.holds(case.sized.nbytes) else case._blank
                self._execution.check_plan(case.sized, case.outline.fed.data, out, held + case._needs[0].held)
            except OutOfMemoryError as refusal:
                refusals.append(refusal)
        if refusals:
            raise max(refusals, key=lambda refusal: refusal._least)

    def _reserve(self, delivering: int, computing: Computing | None, held: int) -> None:
        (before, after), (result, labels, fed) = self._needs, self.outline
        delivering = max(delivering + piece_bytes(result.data), after.working)
        if labels:
            reading = max(piece_bytes(labels.data), piece_bytes(self.source.data))
            delivering = max(delivering, reading + statistics_bytes(labels.data))
        preparing = max(before.working, piece_bytes(fed.data) + statistics_bytes(fed.data))
        if not self._execution.reserve(preparing, before.held + held, delivering + after.held):
            (computing or self._compute)(self.sized, fed.data)  # This plans, and is refused before it runs.

    def run(self, computing: Computing | None = None) -> Prediction:
        share, labels = 0.0, None
        if earlier := self._earlier:
            with self._execution.within(0, share := earlier.sized.work / (earlier.sized.work + self.sized.work)):
                labels = self._context.computed(earlier.run().result.data, even_on_disk=True)
            self._execution.credit_reserve()
        fed = self._prepared(labels, self._context)
        if (on_input := self._execution.options.on_input) and self._execution.is_first_part:
            on_input(fed)
        with self._execution.within(share, 1 - share):
            return self._finish(fed, (computing or self._compute)(self.sized, fed.data), self._context)

    def _prepared(self, labels: Sliceable | None, context: Context) -> Prepared:
        """Return what the networks are fed, which in a cascade includes the labels of the earlier stage."""
        if labels is None:
            return Prepared(self.source, self._before, context)
        count = (self._networks.ends[0].channels[0] or 0) - len(self.source.channels)
        return Prepared(self.source, [*self._before, AppendLabels(self.source, labels, count, self._before)], context)

    def _compute(self, sized: SizedNetworks, fed: Sliceable) -> Sliceable:
        """Return the networks' result, in a scratch file if memory does not hold it."""
        if self.is_table or (room := self._execution.room).holds(sized.nbytes):
            return self._execution.compute(sized, fed)
        order = range(len(sized.shape)) if self._restores_scores else file_order(len(sized.shape))
        return self._execution.compute(sized, fed, room.scratch.array(sized.shape, sized.dtype, order))

    def _finish(self, fed: Prepared, computed: Sliceable, context: Context) -> Prediction:
        if self.is_table:
            return Prediction(self._table(np.asarray(computed)), None, fed)
        if self._is_on_grid:
            interpolating = partial(restored, self._rule, self.sized.head, context) if self._restores_scores else None
            result = self.source.like(fed._back(Volume(computed), interpolating).data)
        else:
            starts, steps, _ = zip(*self.sized.axes, strict=True)
            geometry = fed.geometry.moved([0, 1, 2], list(map(float, starts)), list(map(float, steps)))
            result = fed._back_on_own_grid(Volume(computed, geometry))
        if self._has_certain_outside and self._is_on_grid and (seen := fed._seen()) is not None:
            result = BackgroundOutside(seen).apply(result, context).volume
        labels, mask = None, self._mask
        if mask is not None:
            mask = mask if self._is_on_grid else sampled_on_grid_of(result, self.source.like(mask)).data
            result = Mask(mask).apply(result, context).volume
        if self._rule.output == "labels":
            result = labels = self._as_labels(result, mask, context)
        elif self._wants_labels:
            from voxelith.inference.scores import RuleApplied  # It needs the compiler.

            labels = result.like(RuleApplied(result.data, self._rule.labelling(), context.threads))
            for seen in (mask, fed._seen() if self._is_on_grid else None):  # A raw 0 may be above a threshold.
                labels = labels if seen is None else Mask(seen).apply(labels, context).volume
            labels = self._as_labels(labels, mask, context)
        for step in self._recipe.after:
            result = step.apply(result, context).volume
        if self._rule.output != "labels":
            result.channel_names = self._channel_names(len(result.channels))
        return Prediction(result, labels if self._wants_labels else None, fed)

    def _as_labels(self, classes: Volume, mask: Sliceable | None, context: Context) -> Volume:
        labels, settings = classes.like(classes.data, self.label_names), self._networks.settings
        steps = list(self._recipe.for_labels)
        if mask is not None and settings.fill_holes:  # The mask's own holes stay open.
            steps.append(Mask(mask, (settings.label_values or [0])[0]))
        for step in steps:
            labels = step.apply(labels, context).volume
        return labels.like(context.computed(labels.data), self.label_names) if self._wants_labels else labels

    def _class_names(self) -> list[str]:
        """Return a name or "" for each of the network's channels. Under a sigmoid, the background has no channel."""
        names: Any = self._networks.settings.label_names or {}
        values = self._networks.settings.label_values or range(self._rule.label_count(self.sized.classes))
        each = [names.get(value, "") for value in values] if isinstance(names, dict) else list(names)
        return each[-self.sized.classes :]

    def _channel_names(self, count: int) -> Sequence[str] | None:
        """Return the names of the classes, or else those of the input's channels for an image that has as many."""
        if any(names := self._class_names()):
            return names
        is_image = self._rule.output == "raw" and count == len(self.source.channels)
        return self.source.channel_names if is_image else None

    def _table(self, values: Array) -> ScoresTable:
        if not self.sized.has_no_grid:
            _ = self.sized.axes  # It says why the result has no place.
        settings, slices = self._networks.settings, self.sized.grid[: self.sized.in_slices]
        for name in (name for name in _FOR_VOLUMES if getattr(settings, name)):
            raise ArgumentError(f"--{name.replace('_', '-')} needs a volume, and this network is a classifier.")
        if self._rule.output == "labels":
            values = values.reshape(slices)
            values = np.asarray(settings.label_values)[values] if settings.label_values else values
        else:
            values = values.reshape(-1, *slices).T
        axes = ("slice",) * len(slices)
        return ScoresTable(np.asarray(values), self._rule.output, axes, self.label_names, self._class_names())


def check_takes_volumes(networks: Networks) -> None:
    if networks.rank not in (2, 3):
        shape = format_shape(networks.ends[0].input.shape)
        raise ShapeError(f"A scan needs a 2-D or a 3-D network, and this one takes {shape}.")


def _check_channels(networks: Networks, source: Volume) -> None:
    """Refuse the wrong number of channels before a step does, whose message would be about its own setting."""
    wanted, count = networks.channels, len(source.channels)
    if isinstance(wanted, int) and wanted != count and (networks.settings.convention or networks.earlier):
        raise ShapeError(
            f"The network takes {wanted} channel(s), but the volume has {count}. Name a file for each, in the order of "
            "channel_names in the model's dataset.json."
        )


def _prepared_slice_axis(settings: Settings) -> str | int | None:
    """Return where the slice axis lies once the axes have been put in order."""
    axis, axes = settings.slice_axis, settings.axes or "ijk"
    return axes.index(axis) if isinstance(axis, str) and axis in axes else axis


def _unchanged(piece: Array, _: object) -> Array:
    """Let an outline's blank result be read as a file's is, with the memory that this takes."""
    return piece
