"""Answers questions about a graph's shapes: those of its values, its valid input sizes and its receptive fields."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

from voxelith import ir, passes
from voxelith.arguments import whole_number
from voxelith.errors import ArgumentError, ShapeError, printable
from voxelith.functional.values import parse_shape
from voxelith.ir.inference import Types
from voxelith.ir.valid_sizes import SPATIAL_LABELS, AxisSizes, valid_sizes
from voxelith.shapes import Dim, Shape, TensorType
from voxelith.shapes.dtypes import FLOAT32

GivenShapes: TypeAlias = Mapping[str, Sequence[int | str | Dim | None] | None]
Fields: TypeAlias = dict[str, dict[str, tuple[passes.Field | None, ...]]]

_Item = TypeVar("_Item")
_EXAMPLE_SIZE = 128


class _ByName(Mapping[str, _Item]):
    def __init__(self, by_name: Mapping[str, _Item]) -> None:
        self._by_name = by_name

    def __getitem__(self, name: str) -> _Item:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._by_name})"


class Shapes(_ByName[Shape]):
    """Each value's shape by name: a tuple with an int where the size is known, or None for an unknown rank."""

    def __init__(self, by_name: Mapping[str, Shape], outputs: Sequence[Shape]) -> None:
        super().__init__(by_name)
        self.outputs = list(outputs)


class ValidSizes(_ByName[tuple[AxisSizes, ...] | None]):
    """The sizes that a graph accepts, by input name and axis.

    A size that is not among them never runs. If `exact`, every combination of those that are among them does.
    """

    def __init__(self, graph: ir.Graph, given: Types) -> None:
        stated = ir.infer_types(graph, given)
        # Where ops round, a size given for a later value allows several input sizes, which no one shape can state.
        later = {y: TensorType(_fixed_sizes(known.shape)) for y, known in given.items() if y.node}
        found = valid_sizes(graph, {x: stated[x] if given else x.type for x in graph.inputs}, later)
        super().__init__({graph.names[x]: axes for x, axes in found.axes.items()})
        self._graph, self._given, self.exact = graph, given, found.exact
        self._owners: dict[Dim, tuple[str, AxisSizes]] = {}  # the first axis that has each named size
        for name, axis in ((name, axis) for name, axes in self.items() for axis in axes or () if axis.size.terms):
            self._owners.setdefault(axis.size, (name, axis))

    def nearest(self, shape: Sequence[int], name: str | None = None) -> tuple[Shape, Shape]:
        """Return the valid shapes just below and just above `shape`, or None for one that is not found.

        `name` says which input the shape is for, by default the first.
        """
        name = next(iter(self), "") if name is None else name
        if name not in self:
            raise ArgumentError(f"The graph has no input called {name!r}.")
        axes, sizes = self[name], parse_shape("nearest", shape)
        if axes is None or sizes is None or len(axes) != len(sizes) or not all(isinstance(n, int) for n in sizes):
            raise ShapeError(f"nearest takes a size for each axis of {name!r}, not {shape}.")

        def moved(up: bool) -> Shape:
            # Axes that are tied together move from the farthest of their sizes.
            starts = dict(sorted(zip((a.size for a in axes), shape, strict=True), key=lambda p: p[1], reverse=not up))
            result = tuple(
                (a.sizes.above if up else a.sizes.below)(starts[a.size] if a.size.terms else n) if a.sizes else n
                for a, n in zip(axes, shape, strict=True)
            )
            return result if None not in result and self._accepts({name: result}) else None

        return moved(up=False), moved(up=True)

    def example(self, spatial_size: int = _EXAMPLE_SIZE) -> dict[str, tuple[int, ...]] | None:
        """Return a valid shape for each input, or None if none is found.

        Open spatial sizes are near `spatial_size`, and other open sizes are small.
        """
        spatial_size, chosen = whole_number("example", "spatial_size", spatial_size, 1), {}
        for size, (name, axis) in self._owners.items():
            if axis.sizes:
                start = spatial_size if any(a.size == size for a in _spatial_axes(self[name] or ())) else 1
                chosen[size] = axis.sizes.above(start) or axis.sizes.below(start) or start
        if None in self.values():
            return None
        shapes = {
            name: tuple(a.size.evaluate(lambda symbol: chosen.get(Dim.symbol(symbol), 1)) for a in axes or ())
            for name, axes in self.items()
        }
        return shapes if self._accepts(shapes) else None

    def describe(self, name: str, axis: AxisSizes) -> str:
        """Return the valid sizes of one axis of an input as text, or name the axis that it must equal."""
        owner, first = self._owners.get(axis.size, (name, axis))
        if first is not axis:
            return f"the {first.label} of {owner!r}"
        return str(axis.sizes or axis.size)

    def __str__(self) -> str:
        lines = []
        for name, axes in self.items():
            if axes is None or any(axis.size.terms or axis.is_spatial for axis in axes):  # Weights need no listing.
                lines += [name, *(f"  {a.label}: {self.describe(name, a)}" for a in axes or ())]
                lines += ["  its rank is not known"] * (axes is None)
        lines += ["Sizes may have to meet more conditions, which are not determined."] * (not self.exact)
        return "\n".join(map(printable, lines))

    def _accepts(self, shapes: GivenShapes) -> bool:
        try:
            ir.infer_types(self._graph, {**self._given, **parse_shapes(self._graph, shapes)})
        except (ShapeError, ArgumentError):
            return False
        return True


def _fixed_sizes(shape: Shape) -> Shape:
    return shape and tuple(size if isinstance(size, int) else None for size in shape)


def _spatial_axes(axes: Sequence[AxisSizes]) -> Sequence[AxisSizes]:
    """Return the spatial axes. If no op says which they are, take those after the channels.

    Those must not get the size 1 in an example, at which slices and broadcasts would not show.
    """
    return [axis for axis in axes if axis.is_spatial] or axes[2:][-len(SPATIAL_LABELS) :]


def parse_shapes(graph: ir.Graph, shapes: GivenShapes | None) -> dict[ir.Value, TensorType]:
    values = {name: value for value, name in graph.names.items()}
    if not isinstance(shapes, Mapping | None):
        raise ArgumentError(f"Shapes are given in a dict by name, not as {shapes!r}.")
    for name in shapes or ():
        if name not in values:
            raise ArgumentError(f"The graph has no value called {name!r}. Its inputs are {list_inputs(graph)}.")
    return {values[name]: TensorType(parse_shape(repr(name), shape)) for name, shape in (shapes or {}).items()}


def list_inputs(graph: ir.Graph) -> str:
    return ", ".join(repr(graph.names[value]) for value in graph.inputs) or "none"


def at_example(graph: ir.Graph, given: Types) -> ir.Graph | None:
    """Specialise the graph for the given shapes, with valid sizes for those left open.

    Return None if none are found.
    """
    if (shapes := ValidSizes(graph, given).example()) is None:
        return None
    found = ir.infer_types(graph, parse_shapes(graph, shapes))
    leaves = [found[x] for x in (*graph.inputs, *graph.parameters)]
    if not all(known.is_shape_known for known in leaves):
        return None
    return passes.specialise(graph, [TensorType(x.shape, FLOAT32 if x.dtype is None else x.dtype) for x in leaves])


def receptive_fields(graph: ir.Graph, specialised: ir.Graph, statistics: bool) -> Fields:
    names = {new: graph.names[x] for x, new in zip(graph.inputs, specialised.inputs, strict=False)}
    found = (passes.receptive_fields(specialised, y, statistics) for y in specialised.outputs)
    return {
        graph.names[y]: {names[x]: axes for x, axes in fields.items() if x in names}
        for y, fields in zip(graph.outputs, found, strict=True)
    }
