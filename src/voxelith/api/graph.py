"""Graphs as users hold them: building, loading, saving, asking for shapes, running and compiling."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from numpy.typing import ArrayLike

from voxelith import ir, passes
from voxelith.api import shapes as questions
from voxelith.api.composing import call_on_values
from voxelith.api.parameters import Parameters, Statistics, arrays_of, initialise, is_initialised
from voxelith.api.settings import FOR_ALL_STAGES, Settings
from voxelith.api.shapes import Fields, GivenShapes, Shapes, ValidSizes, list_inputs, parse_shapes
from voxelith.arguments import AnyPath, as_path, flag, one_of
from voxelith.errors import ArgumentError, ShapeError, extra
from voxelith.formats import read_model, write_model
from voxelith.formats.files import blaming
from voxelith.formats.metadata import EARLIER, SETTINGS
from voxelith.formats.options import LoadOptions
from voxelith.functional.values import Value
from voxelith.ir.graph import check_node_count
from voxelith.ops.dropout import parse_seed
from voxelith.runtime.arrays import AnyArray, as_operand, result_converter
from voxelith.runtime.function import GraphFunction, random_key
from voxelith.runtime.options import DEVICES
from voxelith.runtime.pool import MemoryPool
from voxelith.shapes.dtypes import Array


class Graph:
    """All that is needed to compute `outputs`. `inputs` sets the order of the arguments: by default, of first use.

    Layers that have no weights yet draw them from `seed` and their names.
    """

    _earlier: "Graph | None" = None  # In a cascade, the stage whose labels this one takes beside the scan.

    def __init__(
        self, outputs: Value | Sequence[Value], inputs: Sequence[Value] | None = None, *, seed: int | None = 0
    ) -> None:
        self._ir = ir.Graph(_unwrap("outputs", outputs), None if inputs is None else _unwrap("inputs", inputs))
        if not self._ir.outputs:
            raise ArgumentError("A graph needs an output.")
        check_node_count(len(self._ir.nodes))
        self._seed = int(random_key(parse_seed("Graph", seed)))
        # Each node has been checked alone, but two may ask different things of an input.
        initialise(self._ir, ir.infer_types(self._ir, {}), self._seed)
        names, state = self._ir.names, set(passes.running_statistics(self._ir))
        self.inputs = [Value(value) for value in self._ir.inputs]
        self.outputs = [Value(value, names[value]) for value in self._ir.outputs]
        self._parameters = Parameters({names[x]: x for x in self._ir.parameters if x not in state})
        self._state = Parameters({names[x]: x for x in self._ir.parameters if x in state})
        self._function: GraphFunction | None = None
        self._settings, self._metadata = Settings(), dict[str, str]()  # The rest of a file's, such as its licence.
        self._loaded_as: str | None = None  # the name in the caches of the file that it came from

    @property
    def settings(self) -> Settings:
        """What `predict` and `predict_file` apply, and `save` stores. A call of the graph itself applies none."""
        return self._settings

    @settings.setter
    def settings(self, settings: Settings) -> None:
        if not isinstance(settings, Settings):
            raise ArgumentError(f"A graph's settings must be a vx.Settings, not {type(settings).__name__}.")
        if self._earlier:
            new = {name: getattr(settings, name) for name in FOR_ALL_STAGES}
            changes = {name: value for name, value in new.items() if value != getattr(self._settings, name)}
            self._earlier.settings = replace(self._earlier.settings, **changes)
        self._settings = settings

    @property
    def parameters(self) -> Parameters:
        """The weights, and a loaded model's constants that are `frozen`."""
        return self._parameters

    @property
    def frozen(self) -> frozenset[str]:
        """The names of the parameters that get no gradient by default, since the model's file has them as constants."""
        return frozenset(self._ir.names[x] for x in self._ir.parameters if x.is_frozen).intersection(self.parameters)

    @property
    def state(self) -> Parameters:
        """The running statistics of batch norms."""
        return self._state

    def infer_shapes(self, shapes: GivenShapes | None = None) -> Shapes:
        """Return all the shapes that follow from the given ones, which may be partial and may be those of any value."""
        types = ir.infer_types(self._ir, parse_shapes(self._ir, shapes))
        by_name = {name: types[value].shape for value, name in self._ir.names.items()}
        return Shapes(by_name, [types[value].shape for value in self._ir.outputs])

    def valid_sizes(self, shapes: GivenShapes | None = None) -> ValidSizes:
        """Return the sizes that each axis of each input may have, beside any that `shapes` fixes."""
        return ValidSizes(self._ir, parse_shapes(self._ir, shapes))

    def receptive_fields(self, shapes: GivenShapes | None = None, *, statistics: bool = True) -> Fields:
        """Return the receptive fields by output, input and the input's axis.

        None stands for an axis on all of which one cell may depend. A norm makes every cell depend on all that its
        statistics come from, unless `statistics` is False.
        """
        if (specialised := questions.at_example(self._ir, parse_shapes(self._ir, shapes))) is None:
            raise ShapeError("receptive_fields finds no valid shapes for the inputs by itself: give them.")
        return questions.receptive_fields(self._ir, specialised, flag("receptive_fields", "statistics", statistics))

    def save(self, path: AnyPath) -> None:
        """Write it as an ONNX file, whole or not at all."""
        arrays_of(self._ir)
        graph, metadata = self._ir, self._metadata | self._settings._as_metadata()
        if earlier := self._earlier:
            graph = ir.Graph([*graph.outputs, *earlier._ir.outputs], [*graph.inputs, *earlier._ir.inputs])
            own = earlier._metadata | earlier._settings._as_metadata()
            metadata |= {EARLIER + key: text for key, text in own.items()}
        write_model(graph, as_path("save", path), metadata)

    def __call__(self, /, *arrays: ArrayLike | Value, **named: ArrayLike | Value) -> Any:
        """Run on inputs given by position or by name, with the parameters as they are now. See also `compile`.

        If any input is a graph value, the results are graph values too. A graph that is made of them shares this one's
        parameters and state.
        """
        if any(isinstance(x, Value) for x in (*arrays, *named.values())):
            return one_or_tuple(call_on_values(self._ir, _by_name(self._ir, arrays, named)))
        self._function = self._function or GraphFunction(self._ir)
        inputs = bind(self._ir, arrays, named)
        return _like_inputs(self._function.run([*inputs, *self._arrays(inputs)]), arrays, named)

    def _arrays(self, inputs: Sequence[AnyArray]) -> list[Array]:
        return arrays_of(self._ir, inputs, self._seed)

    def __str__(self) -> str:
        return self._ir.listing(ir.infer_types(self._ir, {}), set(passes.running_statistics(self._ir)))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_function": None}  # Machine code does not travel.


class Compiled:
    """What `compile` returns. Call it as you would the graph, from any number of threads."""

    def __init__(
        self,
        graph: Graph,
        threads: int | None,
        device: str,
        algorithm: str,
        training: bool,
        seed: int | None,
        precision: str = "exact",
    ) -> None:
        self._statistics = Statistics(graph._ir, flag("compile", "training", training))
        # Running statistics change from call to call, so weights that have such company are arguments too.
        are_constant = is_initialised(graph._ir) and not self._statistics.places
        self._snapshot = (
            None if are_constant else {x: x.data.copy() for x in graph._ir.parameters if x.data is not None}
        )
        self._ir, self._seed = passes.snapshot(graph._ir) if are_constant else graph._ir, graph._seed
        self._function = GraphFunction(
            self._ir,
            arrays_of(self._ir) if are_constant else None,
            threads,
            algorithm,
            precision=precision,
            device=device,
            training=training,
            updated=self._statistics.places,
            seed=seed,
            pool=MemoryPool(),
        )

    def __call__(self, /, *arrays: ArrayLike, **named: ArrayLike) -> Any:
        inputs = bind(self._ir, arrays, named)
        results = self._function.run([*inputs, *self._weights(inputs)])
        return _like_inputs(self._statistics.store(results), arrays, named)

    def _weights(self, inputs: Sequence[AnyArray]) -> list[Array]:
        if (snapshot := self._snapshot) is None:
            return []
        current = dict(zip(self._ir.parameters, arrays_of(self._ir, inputs, self._seed), strict=True))
        snapshot |= {x: data.copy() for x, data in current.items() if x not in snapshot}
        updated = set(self._statistics.values.values())
        return [data if x in updated else snapshot[x] for x, data in current.items()]


def compile(
    graph: Graph,
    threads: int | None = None,
    device: str = "cpu",
    algorithm: str = "auto",
    training: bool = False,
    seed: int | None = 0,
    precision: str = "exact",
) -> Compiled:
    """Return a fast form of `graph` for many calls, which takes a snapshot of the weights and reuses its memory.

    Kernels are generated at the first call. `algorithm="direct"` rules out Winograd's convolution and its rounding.
    `precision="half"` stores the tensors between layers in 16 bits, which halves their memory.
    On the device "cuda", `algorithm="tf32"` allows the tensor cores for float32, and results go where the inputs are.
    In `training`, batch norm layers use the batch's statistics and update `graph.state`, and dropout is on. Its masks
    differ from call to call, in a sequence that `seed` fixes.
    """
    one_of("compile", "device", device, DEVICES)
    return Compiled(check_graph("compile", graph), threads, device, algorithm, training, seed, precision)


def load(
    path: AnyPath,
    params: AnyPath | None = None,
    *,
    any_size: bool = False,
    folds: Sequence[int | str] | int | str | None = None,
    checkpoint: str | None = None,
    postprocess: bool = False,
) -> Graph:
    """Open an ONNX model, an nnU-Net results folder, a TorchScript or `torch.export` file, or an MXNet checkpoint.

    A results folder gives the mean of its `folds`, by default all, with nnU-Net's recipe as its settings. `checkpoint`
    names the file in each fold, and `postprocess` adds what the folder's postprocessing.json says.

    TorchScript and `torch.export` files need the extra `torch`. They are programs, so open only those that you trust.

    An MXNet checkpoint is named by its `-symbol.json` file. Its weights come from `params`, or else from the latest
    epoch beside it. Weights that no file supplies are inputs.

    `any_size` frees the sizes that the model declares for its inputs.
    """
    options = LoadOptions.parse(params, any_size, folds, checkpoint, postprocess)
    read, metadata, name = read_model(as_path("load", path), options)
    with blaming(f"Cannot use the model {str(path)!r}"):
        graph = _with_metadata(read.outputs, read.inputs, metadata)
    graph._loaded_as = name
    return graph


def _with_metadata(outputs: Sequence[ir.Value], inputs: Sequence[ir.Value], metadata: Mapping[str, str]) -> Graph:
    """Return the graph with its settings. If it is a cascade, its second input and output are the earlier stage's."""
    if EARLIER + SETTINGS in metadata:
        (y, earlier_y), (x, earlier_x) = outputs, inputs
        own = {key: text for key, text in metadata.items() if not key.startswith(EARLIER)}
        earlier = {key.removeprefix(EARLIER): text for key, text in metadata.items() if key not in own}
        graph = _with_metadata([y], [x], own)
        graph._earlier = _with_metadata([earlier_y], [earlier_x], earlier)
        return graph
    settings, graph = Settings._of_metadata(metadata), Graph(list(map(Value, outputs)), list(map(Value, inputs)))
    graph.settings, graph._metadata = settings, {key: text for key, text in metadata.items() if key != SETTINGS}
    return graph


def from_torch(module: Any, example: Any) -> Graph:
    """Return the graph of a PyTorch module in evaluation mode, with a copy of its weights. It needs the extra `torch`.

    `example` is an input that the module takes, or a tuple of them. The graph takes other sizes too, as far as
    PyTorch's exporter finds that the module does.
    """
    with extra("torch"):
        from voxelith.formats.pytorch.programs import read_module

    read = read_module(module, example)
    return _with_metadata(read.outputs, read.inputs, {})


def check_graph(where: str, graph: object) -> Graph:
    if not isinstance(graph, Graph):
        raise ArgumentError(f"{where} takes a graph, from vx.load or vx.Graph, not {type(graph).__name__}.")
    return graph


def _unwrap(role: str, values: Value | Sequence[Value]) -> list[ir.Value]:
    listed: Sequence[Any] = values if isinstance(values, list | tuple) else [values]
    for value in listed:
        if not isinstance(value, Value):
            raise ArgumentError(f"A graph's {role} must be values that come from vx.input, not {type(value).__name__}.")
    return [value._value for value in listed]


def bind(graph: ir.Graph, arrays: Sequence[Any], named: Mapping[str, Any]) -> list[AnyArray]:
    return [as_operand(x, f"Input {name!r}") for name, x in _by_name(graph, arrays, named).items()]


def _by_name(graph: ir.Graph, arrays: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by the names of the graph's inputs, and in their order."""
    names = [graph.names[value] for value in graph.inputs]
    if len(arrays) > len(names) or set(named) != set(names[len(arrays) :]):
        by_name = f" and {', '.join(map(repr, named))} by name" if named else ""
        raise ArgumentError(
            f"The graph's inputs are {list_inputs(graph)}, but it got {len(arrays)} by position{by_name}."
        )
    given = dict(zip(names, arrays, strict=False)) | dict(named)
    return {name: given[name] for name in names}


def _like_inputs(results: Sequence[AnyArray], arrays: Sequence[Any], named: Mapping[str, Any]) -> Any:
    return one_or_tuple(list(map(result_converter([*arrays, *named.values()]), results)))


def one_or_tuple(results: Sequence[Any]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)
