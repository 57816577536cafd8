"""The standard backend interface."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from voxelith import ir
from voxelith.errors import ArgumentError, ModelError
from voxelith.formats.files import blaming
from voxelith.formats.onnx.functions import inline_functions
from voxelith.formats.onnx.node import NotConstant
from voxelith.formats.onnx.reading import check_model, convert
from voxelith.runtime.arrays import as_array
from voxelith.runtime.function import GraphFunction


class Prepared(base.BackendRep):
    """A graph's sizes must follow from its inputs' shapes. So a model that takes, say, its padding as an input is
    converted anew for each value of that.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        with blaming("Cannot use the model"):
            check_model(model := inline_functions(model))
        weights = {tensor.name for tensor in model.graph.initializer}
        self._model, self._names = model, [x.name for x in model.graph.input if x.name not in weights]
        self._results = base.namedtupledict("Outputs", [y.name for y in model.graph.output])
        self._fixed: frozenset[str] = frozenset()
        self._converted = lru_cache(maxsize=8)(self._convert)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            listed = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            inputs = dict(zip(self._names + [""] * len(listed), listed, strict=False))
        if set(inputs) != set(self._names):
            raise ArgumentError(f"The model's inputs are {self._names}, but it got {len(inputs)}: {list(inputs)}.")
        arrays = {name: as_array(array, f"Input {name!r}") for name, array in inputs.items()}
        while True:
            fixed = tuple((name, (x := arrays[name]).tobytes(), x.dtype, x.shape) for name in sorted(self._fixed))
            try:
                graph, function = self._converted(fixed)
            except NotConstant as error:
                if self._fixed >= error.inputs:
                    raise
                self._fixed |= error.inputs
            else:
                return self._results(*function.run([arrays[graph.names[x]] for x in graph.inputs]))

    def _convert(self, fixed: tuple[Any, ...]) -> tuple[ir.Graph, GraphFunction]:
        constants = {name: np.frombuffer(data, dtype).reshape(shape) for name, data, dtype, shape in fixed}
        with blaming("Cannot use the model"):
            graph = convert(self._model, constants=constants)
        return graph, GraphFunction(graph, [np.array(x.data) for x in graph.parameters])


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            with blaming("Cannot use the model"):
                check_model(inline_functions(model))
        except ModelError:
            return False
        return cls.supports_device(device)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0].upper() == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> Prepared:
        if not cls.supports_device(device):
            raise ArgumentError(f"prepare: device must be 'CPU', not {device!r}.")
        return Prepared(model)

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        arrays = dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = list(map(helper.make_empty_tensor_value_info, filter(None, node.output)))
        opset = helper.make_opsetid("", kwargs.get("opset_version", onnx.defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], "node", declared, results), opset_imports=[opset])
        return cls.prepare(model, device).run(arrays)
