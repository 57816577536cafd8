"""The networks of a prediction, with the settings that apply to them."""

from collections.abc import Mapping, Sequence
from typing import Any

from voxelith import ir
from voxelith.api.graph import Graph, check_graph
from voxelith.api.shapes import list_inputs
from voxelith.errors import ArgumentError
from voxelith.inference.scores import LabelRule, final_activation
from voxelith.shapes import TensorType


class Networks:
    """Each of `graphs` has one input and one output. Several are averaged. `ending` is their last activation."""

    def __init__(self, graphs: Sequence[object], overrides: Mapping[str, Any]) -> None:
        if not (given := [check_graph("predict", graph) for graph in graphs]):
            raise ArgumentError("predict needs a network.")
        carriers = [graph for graph in given if graph.settings.as_dict()] or given[:1]
        self.settings, *others = (graph.settings.overridden(**overrides) for graph in carriers)
        for other in others:
            if differing := [name for name, value in vars(other).items() if value != getattr(self.settings, name)]:
                raise ArgumentError(
                    f"Networks that are averaged need the same settings, but these differ in {', '.join(differing)}."
                )
        self.graphs = [_with_one_output(graph, self.settings.output_name) for graph in given]
        self.input_types = [_types(graph)[0] for graph in self.graphs]
        self.ending, *endings = map(final_activation, self.graphs)
        if any(bool(ending) != bool(self.ending) for ending in endings):
            raise ArgumentError("Networks that are averaged must all end in a softmax or sigmoid, or none may.")

    @property
    def channels(self) -> int | None:
        """That they take, if they say."""
        return _channels(self.input_types[0])

    def check_settings(self) -> None:
        """As far as the network's own shapes allow."""
        if shape := self.input_types[0].shape:
            self.settings._windows([1] * (len(shape) - 2))
        if classes := _channels(_types(self.graphs[0])[1]):
            rule = LabelRule.of("labels", self.settings.activation, self.settings.threshold, self.ending, classes)
            self.settings._labels(rule.label_count(classes))


def _types(graph: Graph) -> tuple[TensorType, TensorType]:
    types = ir.infer_types(graph._ir, {})
    return types[graph._ir.inputs[0]], types[graph._ir.outputs[0]]


def _channels(known: TensorType) -> int | None:
    return next((size for size in (known.shape or ())[1:2] if isinstance(size, int)), None)


def _with_one_output(graph: Graph, wanted: str | int | None) -> Graph:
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
