"""Turns TorchScript, a `torch.export` program or a live module into a graph, through PyTorch's exporters to ONNX.

Sizes are left free where PyTorch can export the network so. Otherwise the graph keeps the sizes of its example.
"""

import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import BytesIO
from itertools import product
from pathlib import Path
from typing import Any

import onnxscript  # noqa: F401  The exporter would miss it only later, and with a message of its own.
import torch

from voxelith import ir
from voxelith.errors import ArgumentError, ModelError, ModelShapeError, ShapeError, VoxelithError
from voxelith.formats.files import blaming
from voxelith.formats.onnx.reading import read_exported
from voxelith.formats.pytorch.archives import TORCHSCRIPT

_UNBOUNDED, _GROWTH = 1 << 20, 384  # The latter is a multiple of any stride that a network is likely to have.
_TRIED_SIZES = (64, 96, 128, 32, 160, 192, 224, 256)
# Operators whose arguments cannot hide a size of the example, as those of a reshape, a padding or a division can.
_SIZE_FREE = re.compile(
    r"aten\.(conv(_transpose)?[123]d|(batch|instance|group)_norm|(max|avg)_pool[123]d|(leaky_|p)?relu|[gs]?elu|silu"
    r"|mish|sigmoid|tanh|(log_)?softmax|cat|concat|(feature_)?dropout|clone|contiguous)_?\.\w+"
)


def read_program(path: Path, kind: str, any_size: bool) -> ir.Graph:
    with blaming(f"Cannot use the {kind} model {str(path)!r}"), _in_pytorch():
        if kind == TORCHSCRIPT:
            module = torch.jit.load(path, map_location="cpu").eval()  # type: ignore[no-untyped-call]
            return _read_script(module, any_size)
        with path.open("rb") as file:  # By its name, PyTorch would insist on the ending .pt2.
            program = torch.export.load(file)
        if not program.range_constraints and program.example_inputs and _hides_no_size(program):
            module, (example, _) = program.module(check_guards=False), program.example_inputs
            with suppress(Exception):
                return read_exported(_from_module(module, example, True), any_size)
        return read_exported(_from_program(program), any_size)


def read_module(module: Any, example: Any) -> ir.Graph:
    """Export a module as it is in evaluation mode, and leave it in the mode that it was in."""
    given = example if isinstance(example, tuple | list) else (example,)
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"from_torch takes a torch.nn.Module, not {type(module).__name__}.")
    if not given or not all(hasattr(x, "__dlpack__") for x in given):
        raise ArgumentError("from_torch takes a tensor or an array as its example, or a tuple with one for each input.")
    modes = {each: each.training for each in module.modules() if hasattr(each, "training")}
    # The older exporter is the only one for TorchScript, and has a few operators that the newer one lacks.
    exports = [(_from_module, True), (_from_module, False), (_from_script, False)]
    if isinstance(module, torch.jit.ScriptModule):
        exports = [(_from_script, True), (_from_script, False)]
    try:
        with blaming(f"Cannot use the module {type(module).__name__}"), _in_pytorch():
            example, errors = tuple(map(torch.as_tensor, given)), list[Exception]()
            for export, has_free_sizes in exports:
                try:
                    return read_exported(export(module.eval(), example, has_free_sizes), False)
                except Exception as error:
                    errors.append(error)
            raise errors[1]
    finally:
        for each, is_training in modes.items():
            each.training = is_training


def _read_script(module: Any, any_size: bool) -> ir.Graph:
    """TorchScript does not say at which size it is meant to run, so it must be exported for any."""
    advice = 'In Python, give it an input: vx.from_torch(torch.jit.load("model.pt"), example).save("model.onnx").'
    if (example := _example_for(module)) is None:
        raise ModelError(f"it does not show what input it takes. {advice}")
    try:
        return read_exported(_from_script(module, [example], True), any_size)
    except (torch.onnx.OnnxExporterError, ShapeError, ModelShapeError) as error:
        raise ModelError(f"PyTorch cannot export it for free sizes: {_cause(error)}\n{advice}") from error


def _free_axes(x: torch.Tensor) -> list[int]:
    return [axis for axis in range(x.ndim) if axis != 1]


def _from_script(module: Any, example: Sequence[torch.Tensor], has_free_sizes: bool) -> bytes:
    inputs = {"input" + f"_{number}" * (len(example) > 1): x for number, x in enumerate(example)}
    free = {name: {axis: f"{name}_{axis}" for axis in _free_axes(x)} for name, x in inputs.items() if has_free_sizes}
    file: Any = BytesIO()
    torch._C._jit_set_onnx_log_output_stream("stderr")  # On a failure it prints the graph, which is no result.
    torch.onnx.export(
        module, tuple(x.clone() for x in example), file, input_names=list(inputs), dynamic_axes=free, dynamo=False
    )
    return file.getvalue()


def _from_module(module: torch.nn.Module, example: Sequence[torch.Tensor], has_free_sizes: bool) -> bytes:
    example = [x.clone() for x in example]  # PyTorch would take one tensor that is given twice for one input.
    sizes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for x in example if has_free_sizes else ():
        sizes[x] = dict.fromkeys(_free_axes(x), torch.export.Dim.AUTO)
    program = torch.export.export(module, tuple(example), dynamic_shapes=sizes)  # type: ignore[arg-type]
    _check_holds_when_larger(program, example)
    return _from_program(program)


def _check_holds_when_larger(program: torch.export.ExportedProgram, example: Sequence[torch.Tensor]) -> None:
    """ONNX drops the guards with which PyTorch ties free sizes to the example's, as after `int(x.numel())`."""
    if any(bounds.upper < _UNBOUNDED for bounds in program.range_constraints.values()):
        raise ModelError("it does something else at larger sizes.")
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in program.graph_signature.user_inputs]
    larger = [
        torch.empty(
            [n + _GROWTH * (type(size) is not int) for n, size in zip(x.shape, traced.shape, strict=True)],
            device="meta",
        )
        for x, traced in zip(example, inputs, strict=True)
    ]
    if guards := getattr(program.module(), "_guards_fn", None):
        guards(*larger)


def _from_program(program: torch.export.ExportedProgram) -> bytes:
    exported = torch.onnx.export(program, verbose=False)
    assert exported is not None
    return exported.model_proto.SerializeToString()


def _hides_no_size(program: torch.export.ExportedProgram) -> bool:
    """Tell whether a program that was exported at one size means the same at others."""

    def is_free(node: torch.fx.Node) -> bool:
        name = str(node.target)
        if re.fullmatch(r"aten\.(add|sub|mul)_?\.Tensor", name):
            return all(isinstance(x, torch.fx.Node) and x.op != "placeholder" for x in node.args[1:])
        is_by_factor = re.fullmatch(r"aten\.upsample_\w+\.vec", name) and node.args[1] is None
        return bool(is_by_factor or _SIZE_FREE.fullmatch(name))

    return all(is_free(node) for node in program.graph.nodes if node.op == "call_function")


def _example_for(module: Any) -> torch.Tensor | None:
    """Return an input that a module takes: a cube with the channels of its first convolution, or its narrowest."""
    weights = [x for x in module.state_dict().values() if x.ndim in (3, 4, 5)]
    likely = [*weights[:1], *sorted(weights, key=lambda x: x.shape[1])[:1]]
    for size, (channels, rank, dtype) in product(
        _TRIED_SIZES, dict.fromkeys((x.shape[1], x.ndim, x.dtype) for x in likely)
    ):
        with suppress(RuntimeError, torch.jit.Error), torch.no_grad():
            module(x := torch.zeros(1, channels, *[size] * (rank - 2), dtype=dtype))
            return x
    return None


def _cause(error: BaseException) -> str:
    """Return the one line of PyTorch's long message that says what went wrong."""
    cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__ else error
    lines = [line.strip() for line in str(cause).splitlines() if line.strip()] or [type(cause).__name__]
    return lines[-1 if "TorchScript interpreter" in lines[0] else 0].partition("  [Caused by")[0]


@contextmanager
def _in_pytorch() -> Iterator[None]:
    """Keep the exporters' remarks from the user, and turn their errors, which are of many kinds, into ours."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except (VoxelithError, MemoryError):
        raise
    except Exception as error:
        raise ModelError(f"PyTorch cannot export it: {_cause(error)}") from error
    finally:
        logging.disable(disabled)
