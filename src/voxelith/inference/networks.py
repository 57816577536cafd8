"""The networks of a prediction, with the settings that apply to them.

What is remembered of a model needs no graph, so the modules that work on graphs are imported only where one is built.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from voxelith.api.settings import FOR_ALL_STAGES
from voxelith.arguments import listed
from voxelith.errors import ArgumentError
from voxelith.formats.metadata import FOLDS
from voxelith.inference.label_rule import LabelRule
from voxelith.inference.model import Model
from voxelith.inference.recipe.intensities import Rescale
from voxelith.inference.recipe.recipes import Recipe
from voxelith.inference.tiling.specialised import Built, Specialised
from voxelith.runtime.remembering import remembered
from voxelith.shapes import TensorType

if TYPE_CHECKING:
    from voxelith.api.graph import Graph
    from voxelith.inference.adapting import Adapted

_Value = TypeVar("_Value")

_FOR_ONE_OUTPUT = {"unscale": "raw", "largest_component": "labels", "largest_of": "labels", "fill_holes": "labels"}


class Ends(NamedTuple):
    """What a network declares of its input and its chosen output, and the activation that it ends in.

    Both types have the channels first. The last four fields are those of `Adapted`.
    """

    input: TensorType
    output: TensorType
    activation: str | None
    channels: tuple[int | None, ...]
    takes_last: bool
    gives_last: bool
    is_layout_known: bool


class Networks:
    """One network, or several that are averaged. `ends` has an entry for each."""

    def __init__(self, models: Sequence[Model], overrides: Mapping[str, Any]) -> None:
        if not models:
            raise ArgumentError("predict needs a network.")
        self.models, self.overrides = models, overrides
        own = [model.remembered("settings", lambda graph: graph.settings) for model in models]
        carried = [settings for settings in own if settings.as_dict()] or own[:1]
        self.settings, *others = (settings.overridden(**overrides) for settings in carried)
        for other in others:
            if differing := [name for name, value in vars(other).items() if value != getattr(self.settings, name)]:
                raise ArgumentError(
                    f"Networks that are averaged need the same settings, but these differ in {', '.join(differing)}."
                )
        chosen = f"output {self.settings.output_name!r}, layout {self.settings.layout}"
        self._names = [model.name and f"{model.name} {chosen}" for model in models]
        self._adapted = cache(self._adapt)
        self.ends = [
            remembered(name and f"ends of {name}", partial(self._ends_of, index))
            for index, name in enumerate(self._names)
        ]
        if len({bool(ends.activation) for ends in self.ends}) > 1:
            raise ArgumentError("Networks that are averaged must all end in a softmax or sigmoid, or none may.")
        self.rank = 3 if (shape := self.ends[0].input.shape) is None else len(shape) - 2  # of the spatial axes
        self.recipe = Recipe.of(self.settings, in_slices=self.rank == 2)
        self.output = self.settings.output or "raw"
        self.sized: dict[object, Any] = {}  # See `sized.at_size`.
        self.folds = sum(model.remembered("folds", _fold_count) for model in models)
        self.earlier = self._earlier_stage()
        self.as_declared = cache(lambda: Networks(models, {**overrides, "layout": "channels_first"}))

    def _earlier_stage(self) -> Networks | None:
        """Return the networks whose labels these take, if they are the last stage of a cascade."""
        if not any(stages := [model.earlier_stage() for model in self.models]):
            return None
        if not all(stages):
            raise ArgumentError("A cascade can be averaged only with other cascades.")
        shared = {name: value for name, value in self.overrides.items() if name in FOR_ALL_STAGES}
        return Networks(list(filter(None, stages)), shared)

    @property
    def channels(self) -> int | tuple[int | None, ...] | None:
        """The number of channels that a scan needs, if they say. With several inputs there is one for each."""
        if self.earlier:
            return self.earlier.channels
        first, *others = channels = self.ends[0].channels
        return channels if others else first

    @property
    def declares_no_grid(self) -> bool:
        """Whether they are known to give one score for each class, as a classifier or a regressor does."""
        shape = self.ends[0].output.shape
        return shape is not None and all(size == 1 for size in shape[2:])

    def rule(self, output: str, classes: int) -> LabelRule:
        return LabelRule.of(output, self.settings.activation, self.settings.threshold, self.ends[0].activation, classes)

    def check_settings(self) -> None:
        """Check the settings as far as the network's own shapes allow."""
        settings, ends = self.settings, self.ends[0]
        if ends.input.shape:
            settings._windows([1] * self.rank)
        if classes := _channels(ends.output):
            settings._labels(self.rule("labels", classes).label_count(classes))
        if (
            (channels := _channels((self.earlier or self).ends[0].input))
            and channels > 1
            and listed(settings.scale)[1:]
        ):
            next(step for step in self.recipe.before if isinstance(step, Rescale)).for_each(channels)
        self.check_fit()

    def check_fit(self) -> None:
        """Refuse settings that could have no effect on these networks, or on the output that is asked for."""
        settings = self.settings
        if settings.slice_axis and self.rank != 2:
            raise ArgumentError(f"--slice-axis is for a 2-D network, and this one has {self.rank} spatial axes.")
        for name in ("spacing", "size"):
            if len(listed(getattr(settings, name))) == 2 != self.rank:
                raise ArgumentError(f"--{name} takes one number or three. Two are for the slices of a 2-D network.")
        if self.output == "probabilities" and np.dtype(settings.dtype or float).kind != "f":
            raise ArgumentError(f"Probabilities lie between 0 and 1, so --dtype {settings.dtype} would lose them.")
        if settings.coarse_axis and not settings.convention and "convention" not in self.overrides:
            raise ArgumentError("--coarse-axis is for nnU-Net's resampling, so give --convention nnunet too.")
        if settings.unscale and not settings.scale:
            raise ArgumentError("--unscale undoes --scale, so give --scale too.")
        # A model's own settings give way to another choice of output, but a caller's must agree with it.
        for name, output in _FOR_ONE_OUTPUT.items():
            if getattr(settings, name) and self.output != output and (self.overrides.get(name) or not settings.output):
                raise ArgumentError(f"--{name.replace('_', '-')} applies only to the output --{output}.")

    def specialised(self, index: int, given: TensorType) -> Specialised:
        """Return one of the networks for exactly this input."""

        def build() -> Built:
            from voxelith.inference.padding import specialised

            return specialised(self._adapted(index).graph, given)

        return Specialised.named((name := self._names[index]) and f"{name} on {given}", build)

    def at_accepted_size(self, given: TensorType, on_grid: bool) -> Specialised:
        """Return the first network for this input, or else for the nearest larger one that it accepts."""

        def build() -> Built:
            from voxelith.inference.padding import at_accepted_size

            return at_accepted_size(self._adapted(0).graph, given, on_grid)

        return Specialised.named((name := self._names[0]) and f"{name} near {given}, on its grid: {on_grid}", build)

    def ask_each(self, question: str, answer: Callable[[Graph], _Value]) -> list[_Value]:
        """Return each network's answer to a question about its graph, from the disk if it has been asked before."""
        return [
            remembered(name and f"{name}: {question}", lambda index=index: answer(self._adapted(index).graph))  # type: ignore[misc]
            for index, name in enumerate(self._names)
        ]

    def _adapt(self, index: int) -> Adapted:
        from voxelith.inference.adapting import adapt

        return adapt(self.models[index].open(), self.settings.output_name, self.settings.layout)

    def _ends_of(self, index: int) -> Ends:
        from voxelith.inference.scores import final_activation
        from voxelith.ir import infer_types

        graph = (adapted := self._adapted(index)).graph._ir
        types = infer_types(graph, {})
        return Ends(types[graph.inputs[0]], types[graph.outputs[0]], final_activation(graph, types), *adapted[1:])


def _fold_count(graph: Graph) -> int:
    return graph._metadata.get(FOLDS, "").count(",") + 1


def _channels(known: TensorType) -> int | None:
    return next((size for size in (known.shape or ())[1:2] if isinstance(size, int)), None)
