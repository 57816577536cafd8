"""Reads an MXNet checkpoint into a graph, by calling the converter of each node in the file's order.

A variable becomes a parameter if the .params file has an array of its name, and otherwise an input.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from voxelith import ir
from voxelith.errors import ModelError, ModelShapeError
from voxelith.formats.common import check_operators, checked_graph, name_result
from voxelith.formats.files import blaming, read_bytes
from voxelith.formats.mxnet import layers, tensors
from voxelith.formats.mxnet.node import CONVERTERS, MxnetNode
from voxelith.formats.mxnet.params import DTYPES, parse_params
from voxelith.functional.values import Value, input
from voxelith.shapes.dtypes import Array

_CONVERTER_MODULES = (layers, tensors)  # Importing them registers their converters.
_MOST_BYTES = 1 << 26  # in the JSON file, which holds no weights


def read_checkpoint(path: Path, params: Path | None, any_size: bool) -> ir.Graph:
    try:
        symbol = json.loads(read_bytes(path, _MOST_BYTES))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{str(path)!r} is not an MXNet symbol, or is truncated: {error}.") from error
    if not isinstance(symbol, dict) or not all(isinstance(symbol.get(key), list) for key in ("nodes", "heads")):
        raise ModelError(f"{str(path)!r} is not an MXNet symbol: it needs lists of nodes and heads.")
    for index, node in enumerate(symbol["nodes"]):
        if not isinstance(node, dict) or not {"op", "name"} <= node.keys():
            raise ModelError(f"{str(path)!r} is damaged: its node {index} needs an op and a name.")
    arrays, params = {}, params or _latest_params(path)
    if params:
        data = read_bytes(params)
        with blaming(f"Cannot use the weights {str(params)!r}"):
            arrays = parse_params(data)
    with blaming(f"Cannot use the model {str(path)!r}"):
        if arrays and not any(node["name"] in arrays for node in symbol["nodes"]):
            raise ModelError(f"none of the arrays in {str(params)!r}, such as {next(iter(arrays))!r}, is for it.")
        return _SymbolReader(symbol, arrays, any_size).graph()


def _latest_params(path: Path) -> Path | None:
    """Return the .params file of the latest epoch beside the symbol, if there is one."""
    pattern = re.compile(re.escape(path.stem.removesuffix("-symbol")) + r"(?:-(\d+))?\.params")
    epochs = {int(match[1] or -1): file for file in path.parent.iterdir() if (match := pattern.fullmatch(file.name))}
    return epochs[max(epochs)] if epochs else None


class _SymbolReader:
    def __init__(self, symbol: dict[str, Any], arrays: Mapping[str, Array], any_size: bool) -> None:
        self._symbol, self._arrays, self._any_size = symbol, arrays, any_size
        self._version = int(symbol.get("attrs", {}).get("mxnet_version", ["int", 0])[1])
        self._variables: dict[str, Value] = {}
        self._results: list[list[Value]] = []
        self._names = {node["name"] for node in symbol["nodes"] if node["op"] == "null"}

    def graph(self) -> ir.Graph:
        check_operators([str(node["op"]) for node in self._symbol["nodes"]], ["null", *CONVERTERS])
        for node in self._symbol["nodes"]:
            with blaming(f"{node['op']} {node['name']!r}"):
                self._results.append(self._read(node))
        if not (outputs := list(map(self._look_up, self._symbol["heads"]))):
            raise ModelError("it has no outputs.")
        # A label that only a loss would read is no input.
        used = set(ir.Graph([y._value for y in outputs]).inputs)
        return checked_graph(outputs, [x for x in self._variables.values() if x._value in used])

    def _read(self, entry: dict[str, Any]) -> list[Value]:
        name, op = entry["name"], entry["op"]
        # Different versions of MXNet use different keys.
        attributes = {**entry.get("param", {}), **entry.get("attr", {}), **entry.get("attrs", {})}
        if not name or not all(isinstance(text, str) for text in (name, *attributes.values())):
            raise ModelError("its name and attributes must be strings.")
        if op == "null":
            return [self._variable(name, MxnetNode(op, attributes))]
        inputs = list(map(self._look_up, entry["inputs"]))
        if op.startswith("BatchNorm") and len(inputs) == 3:  # The oldest files leave the statistics implicit.
            inputs += [self._variable(f"{name}_moving_{role}", MxnetNode("null", {})) for role in ("mean", "var")]
        results = CONVERTERS[op](node := MxnetNode(op, attributes, inputs, self._version))
        node.check_all_read()
        results = [results] if isinstance(results, Value) else list(results)
        roles = ["output", "mean", "var"] if len(results) == 1 or "Norm" in op else []
        for index, y in enumerate(results):
            name_result(y, self._unique_name(f"{name}_{roles[index] if roles else f'output{index}'}"), name)
        return results

    def _unique_name(self, name: str) -> str:
        """Reserve the name, with a suffix if it is taken: Gluon gives several nodes one name."""
        while name in self._names:
            name += f"_{len(self._names)}"
        self._names.add(name)
        return name

    def _variable(self, name: str, node: MxnetNode) -> Value:
        if name not in self._variables:
            sizes = node.integers("__shape__", None)
            shape = sizes and tuple(size if size and size > 0 else None for size in sizes)
            if (array := self._arrays.get(name)) is None:
                shape = (None,) * len(shape) if shape and self._any_size else shape
                self._variables[name] = input(name, shape, DTYPES.get(node.integer("__dtype__", None)))
            elif shape and (len(shape) != array.ndim or any(a not in (None, b) for a, b in zip(shape, array.shape))):  # noqa: B905
                raise ModelShapeError(f"it declares the shape {sizes}, but its array has {array.shape}.")
            else:
                self._variables[name] = Value(ir.constant(array, name))
        return self._variables[name]

    def _look_up(self, entry: Any) -> Value:
        if not isinstance(entry, list) or [type(number) for number in entry[:2]] != [int, int]:
            raise ModelError(f"it is damaged: {str(entry)[:80]} should be the whole numbers of a node and its output.")
        node, output = entry[:2]
        if not 0 <= node < len(self._results):
            raise ModelError(f"it reads node {node}, which does not come before it: a cycle, or a damaged file.")
        if not 0 <= output < len(self._results[node]):
            raise ModelError(f"it reads output {output} of node {node}, which has {len(self._results[node])}.")
        return self._results[node][output]
