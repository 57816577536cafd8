"""The networks of a prediction, with the settings that apply to them.

What is remembered of a model needs no graph, so the modules that work on graphs are imported only where one is built.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from voxelith.errors import ArgumentError
from voxelith.inference.label_rule import LabelRule
from voxelith.inference.model import Model
from voxelith.inference.tiling.specialised import Built, Specialised
from voxelith.runtime.remembering import remembered
from voxelith.shapes import TensorType

if TYPE_CHECKING:
    from voxelith.api.graph import Graph


class _Ends(NamedTuple):
    """What a network declares of its input and its chosen output, and the activation that it ends in."""

    input: TensorType
    output: TensorType
    activation: str | None


class Networks:
    """One network, or several that are averaged.

    Each has one input and one chosen output. `ending` is their last activation.
    """

    def __init__(self, models: Sequence[Model], overrides: Mapping[str, Any]) -> None:
        if not models:
            raise ArgumentError("predict needs a network.")
        own = [model.remembered("settings", lambda graph: graph.settings) for model in models]
        carried = [settings for settings in own if settings.as_dict()] or own[:1]
        self.settings, *others = (settings.overridden(**overrides) for settings in carried)
        for other in others:
            if differing := [name for name, value in vars(other).items() if value != getattr(self.settings, name)]:
                raise ArgumentError(
                    f"Networks that are averaged need the same settings, but these differ in {', '.join(differing)}."
                )
        output = self.settings.output_name
        self._names = [model.name and f"{model.name} output {output!r}" for model in models]
        self._graph = cache(lambda index: _with_one_output(models[index].open(), output))
        self._ends = [
            remembered(name and f"ends of {name}", partial(self._ends_of, index))
            for index, name in enumerate(self._names)
        ]
        self.input_types = [ends.input for ends in self._ends]
        self.ending, *endings = (ends.activation for ends in self._ends)
        if any(bool(ending) != bool(self.ending) for ending in endings):
            raise ArgumentError("Networks that are averaged must all end in a softmax or sigmoid, or none may.")

    @property
    def channels(self) -> int | None:
        """The number of channels that they take, if they say."""
        return _channels(self.input_types[0])

    def check_settings(self) -> None:
        """Check the settings as far as the network's own shapes allow."""
        if shape := self.input_types[0].shape:
            self.settings._windows([1] * (len(shape) - 2))
        if classes := _channels(self._ends[0].output):
            rule = LabelRule.of("labels", self.settings.activation, self.settings.threshold, self.ending, classes)
            self.settings._labels(rule.label_count(classes))

    def specialised(self, index: int, given: TensorType) -> Specialised:
        """Return one of the networks for exactly this input."""

        def build() -> Built:
            from voxelith.inference.padding import specialised

            return specialised(self._graph(index), given)

        return Specialised.named((name := self._names[index]) and f"{name} on {given}", build)

    def at_accepted_size(self, given: TensorType, on_grid: bool) -> Specialised:
        """Return the first network for this input, or else for the nearest larger one that it accepts."""

        def build() -> Built:
            from voxelith.inference.padding import at_accepted_size

            return at_accepted_size(self._graph(0), given, on_grid)

        return Specialised.named((name := self._names[0]) and f"{name} near {given}, on its grid: {on_grid}", build)

    def _ends_of(self, index: int) -> _Ends:
        from voxelith.inference.scores import final_activation
        from voxelith.ir import infer_types

        graph = self._graph(index)
        types = infer_types(graph._ir, {})
        return _Ends(types[graph._ir.inputs[0]], types[graph._ir.outputs[0]], final_activation(graph))


def _channels(known: TensorType) -> int | None:
    return next((size for size in (known.shape or ())[1:2] if isinstance(size, int)), None)


def _with_one_output(graph: Graph, wanted: str | int | None) -> Graph:
    from voxelith.api.graph import Graph
    from voxelith.api.shapes import list_inputs

    if len(graph.inputs) != 1:
        raise ArgumentError(f"A volume needs a network with one input, and this one takes {list_inputs(graph._ir)}.")
    names = [y.name for y in graph.outputs]
    outputs = {str(index): y for index, y in enumerate(graph.outputs)}
    if isinstance(wanted, str):
        outputs |= dict(zip(map(str, names), graph.outputs, strict=True))
    if str(wanted) not in outputs and (wanted is not None or len(names) > 1):
        cause = f"has {len(names)} outputs" if wanted is None else f"has no output {wanted!r}"
        raise ArgumentError(
            f"The network {cause}. --output-name, or output_name, picks one by its index or its name: "
            f"{', '.join(map(repr, names))}."
        )
    return graph if len(names) == 1 else Graph(outputs[str(wanted)], graph.inputs)
