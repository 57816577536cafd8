"""Infers a graph's types for users, and ends the message of a shape conflict with advice on what to do about it."""

from collections.abc import Iterator
from contextlib import suppress

from voxelith.errors import ShapeError, VoxelithError
from voxelith.ir.graph import Graph
from voxelith.ir.inference import Types, solve
from voxelith.ir.node import Value
from voxelith.ir.valid_sizes import SPATIAL_LABELS, label_axes, valid_sizes
from voxelith.shapes import SizeSet, Solver, TensorType


def infer_types(graph: Graph, given: Types, is_whole: bool = True) -> dict[Value, TensorType]:
    """Return the type of every value, as far as it follows from the graph and the types `given` for any values.

    A graph that is not whole is still being built, so later nodes may ask more of its inputs.
    """
    try:
        return solve(graph, given, Solver())
    except ShapeError as error:
        lines = [str(error)]
        with suppress(VoxelithError):  # If the search for advice fails too, no spatial size is the cause.
            lines += list(_fixed_sizes(graph, given)) or _remedies(graph, given, is_whole)
        raise ShapeError("\n".join(lines)) from None


def _fixed_sizes(graph: Graph, given: Types) -> Iterator[str]:
    for x in graph.inputs:
        declared, wanted = x.type.shape or (), given.get(x, x.type).shape or ()
        pairs = list(zip(declared, wanted, strict=False))
        differs = [isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs]
        if len(declared) == len(wanted) > 2 and any(differs) and not differs[1]:
            yield (
                f"The graph fixes the size of {graph.names[x]!r}. A model from a file may run at others if it is "
                "opened with any_size=True, or --any-size."
            )


def _remedies(graph: Graph, given: Types, is_whole: bool) -> Iterator[str]:
    actual = {x: x.type if given.get(x, x.type).shape is None else given.get(x, x.type) for x in graph.inputs}
    labels = label_axes(graph, actual)
    is_spatial = {x: [label in SPATIAL_LABELS for label in names] for x, names in labels.items()}
    if graph.inputs and not any(map(any, is_spatial.values())):
        is_spatial[graph.inputs[0]] = [axis > 1 for axis in range(len(labels[graph.inputs[0]]))]

    def freed(x: Value) -> TensorType:
        """Return the input's type without the spatial sizes that the caller chose."""
        if (shape := actual[x].shape) is None:
            return actual[x]
        declared = (x.type.shape if x in given else None) or [None] * len(shape)
        sizes = (own if is_free else n for n, own, is_free in zip(shape, declared, is_spatial[x], strict=False))
        return TensorType(tuple(sizes), actual[x].dtype)

    for x, axes in valid_sizes(graph, {x: freed(x) for x in graph.inputs}).axes.items():
        for axis, size in zip(axes or (), actual[x].shape or (), strict=False):
            if isinstance(size, int) and axis.sizes and size not in axis.sizes:
                yield _remedy(axis.label, graph.names[x], size, axis.sizes, is_whole)


def _remedy(label: str, name: str, size: int, sizes: SizeSet, is_whole: bool) -> str:
    label = label.replace("axis", "size on axis")
    if not is_whole and sizes.period > 1 and 0 in sizes.remainders:
        sizes = SizeSet(sizes.least, sizes.period)  # The skip connections still to be built will need a multiple.
    steps = (f"{verb} it to {n}" for verb, n in (("crop", sizes.below(size)), ("pad", sizes.above(size))) if n)
    if not (choices := " or ".join(steps)):
        return f"No {label} of {name!r} suits the graph."
    rule = sizes.pattern if sizes.remainders and size > sizes.least else str(sizes)
    return f"The {label} of {name!r} must be {rule}: {choices}."
