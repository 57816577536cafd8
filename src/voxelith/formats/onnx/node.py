"""The interface between the ONNX reader and its converters, which register themselves with `reads`.

A converter takes a `OnnxNode`, whose inputs are graph values already, and returns the values of its outputs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, TypeAlias

import numpy as np
import onnx

from voxelith import ir
from voxelith.errors import ModelError
from voxelith.formats.values import MOST_FOLDED, as_sizes, constant_value
from voxelith.functional.values import Value
from voxelith.functional.widening import in_float32
from voxelith.shapes import Shape
from voxelith.shapes.dtypes import Array

Converter: TypeAlias = Callable[["OnnxNode"], Value | Sequence[Value]]

CONVERTERS: dict[str, Converter] = {}
OLDEST_OPSET = 7  # Before it, operators broadcast by other rules.
_LONGEST_LIST = 1 << 16  # of sizes or axes. A split has the longest, with a size for each piece.


def reads(*op_types: str) -> Callable[[Converter], Converter]:
    """Register a function as the converter of these ONNX operators."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(op_types, converter))
        return converter

    return register


def rounding_once(converter: Callable[["OnnxNode"], Any]) -> Converter:
    """Make a converter that builds several ops compute halves in float32. The result has its inputs' common dtype."""

    def convert(node: OnnxNode) -> Any:
        def on_inputs(*inputs: Value | None) -> Any:
            node.inputs = list(inputs)
            return converter(node)

        return in_float32(on_inputs, node.inputs)

    return convert


class NotConstant(ModelError):
    """An operator needs the contents of an input, and they cannot be computed while the model is read."""

    inputs: frozenset[str] = frozenset()  # the inputs of the graph that those contents depend on


@dataclass
class Source:
    """The facts about a whole model that its converters need."""

    opset: int
    is_own: bool  # whether Voxelith saved it
    # Under `any_size`, this has each value's shape at the input size that the model declares.
    declared: Mapping[str, Shape] = field(default_factory=dict)
    computed: int = 0  # the elements of the constants that have been computed so far

    def count_computed(self, elements: int) -> None:
        """Count a constant that is about to be computed, and raise if that would pass the limit."""
        self.computed += elements
        if self.computed > MOST_FOLDED:
            raise ModelError(f"the model would compute {self.computed:,} constants, and the limit is {MOST_FOLDED:,}.")


class OnnxNode:
    """An ONNX node's inputs and attributes, checked against the operator's schema.

    Attributes have the schema's defaults. The node tracks which were read, so that none is ignored silently.
    """

    def __init__(
        self, proto: onnx.NodeProto, inputs: Sequence[Value | None], outputs: Sequence[str], wanted: int, source: Source
    ) -> None:
        """`outputs` has the results' names in our graph. `wanted` counts them up to the last that is read."""
        self.op_type, self.source, self.opset = proto.op_type, source, source.opset
        self.wanted, self.outputs = wanted, list(outputs)
        self.inputs: list[Any] = list(inputs)
        self.hints = {entry.key: entry.value for entry in proto.metadata_props}
        self._given = {attribute.name: _attribute(attribute) for attribute in proto.attribute}
        self._defaults: dict[str, Any] = {}
        self._unread = set(self._given)
        if proto.domain in ("", "ai.onnx"):
            self._follow_schema(proto)

    def _follow_schema(self, proto: onnx.NodeProto) -> None:
        if not onnx.defs.has(self.op_type, self.opset):
            raise ModelError(f"opset {self.opset} has no such operator.")
        schema = onnx.defs.get_schema(self.op_type, self.opset)
        if self.opset < OLDEST_OPSET and onnx.defs.get_schema(self.op_type, OLDEST_OPSET).since_version > self.opset:
            raise ModelError(f"Voxelith supports it from opset {OLDEST_OPSET} on, and the model's is {self.opset}.")
        if not schema.min_input <= len(self.inputs) <= schema.max_input:
            raise ModelError(f"it cannot take {len(self.inputs)} inputs.")
        if not schema.min_output <= len(self.outputs) <= schema.max_output:
            raise ModelError(f"it cannot give {len(self.outputs)} outputs.")
        optional = [x.option == onnx.defs.OpSchema.FormalParameterOption.Optional for x in schema.inputs]
        if any(x is None and not optional[min(index, len(optional) - 1)] for index, x in enumerate(self.inputs)):
            raise ModelError("it leaves out an input.")
        self.inputs += [None] * (len(optional) - len(self.inputs))
        kinds = {attribute.name: attribute.type for attribute in proto.attribute}
        for name, attribute in schema.attributes.items():
            if attribute.required and name not in kinds:
                raise ModelError(f"it lacks the attribute {name!r}.")
            if name in kinds and kinds[name] != int(attribute.type):  # type: ignore[call-overload]
                raise ModelError(f"its attribute {name!r} is of the wrong type.")
            if attribute.default_value.name:
                self._defaults[name] = _attribute(attribute.default_value)

    @property
    def x(self) -> Any:
        return self.inputs[0]

    def __getitem__(self, name: str) -> Any:
        return self.get(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._unread.discard(name)
        return self._given.get(name, self._defaults.get(name, default))

    def number(self, name: str) -> float:
        return as_written(self[name])

    def ignore(self, *names: str) -> None:
        self._unread.difference_update(names)

    def check_all_read(self) -> None:
        for name in sorted(self._unread):
            if (value := self._given[name]) != self._defaults.get(name):
                raise ModelError(f"Voxelith lacks its {name}={str(value)[:80]}.")

    def array(self, index: int) -> Array | None:
        """Return the contents of an input that must be a constant, or None if the input is left out."""
        if index >= len(self.inputs) or self.inputs[index] is None:
            return None
        if (data := constant_value(self.inputs[index])) is None:
            behind = ir.Graph([self.inputs[index]._value]).inputs
            error = NotConstant(f"its input {self.inputs[index].name!r} must be a constant, or follow from shapes.")
            error.inputs = frozenset(str(x.name) for x in behind)
            raise error
        return data

    def sizes(self, index: int, attribute: str = "") -> Any:
        """Return a list of numbers and slots from an input, or from the attribute that older opsets have instead."""
        if attribute in self._given or index >= len(self.inputs) or self.inputs[index] is None:
            return self[attribute]
        return as_sizes(self.inputs[index]) or _as_list(self.array(index))

    def axes(self, index: int) -> Any:
        given = self["axes"] if "axes" in self._given else self.array(index)
        return None if given is None else _as_list(given)

    def declared_shape(self, x: Value) -> Shape:
        """Return x's shape at the input size that the model declares, even under `any_size`."""
        return self.source.declared.get(str(x.name), x.shape)


def _as_list(numbers: Any) -> Any:
    if np.size(numbers) > _LONGEST_LIST:
        raise ModelError(f"it is given {np.size(numbers):,} sizes or axes, and the limit is {_LONGEST_LIST:,}.")
    return np.ravel(numbers).tolist()


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def as_written(number: float) -> float:
    """Return the number that was most likely rounded to this float32, such as 1e-5 or a third."""
    if not math.isfinite(number):
        return number
    simple = float(Fraction(number).limit_denominator(1000))
    return simple if np.float32(simple) == np.float32(number) else float(str(np.float32(number)))
