"""Turns TorchScript, a `torch.export` program or a live module into a graph, through PyTorch's exporters to ONNX.

Each is exported with free sizes first. If PyTorch cannot do that, the graph keeps the sizes of its example.
"""

import logging
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import onnxscript  # noqa: F401  The exporter would miss it only later, and with a message of its own.
import torch

from voxelith import ir
from voxelith.errors import ArgumentError, ModelError, VoxelithError
from voxelith.formats.files import blaming
from voxelith.formats.onnx.reading import read_exported
from voxelith.formats.pytorch.archives import TORCHSCRIPT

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
            return _first_that_works(partial(_from_script, module, _example_for(module)), any_size)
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
    export = _from_script if isinstance(module, torch.jit.ScriptModule) else _from_module
    try:
        with blaming(f"Cannot use the module {type(module).__name__}"), _in_pytorch():
            return _first_that_works(partial(export, module.eval(), tuple(map(torch.as_tensor, given))), False)
    finally:
        for each, is_training in modes.items():
            each.training = is_training


def _first_that_works(export: Callable[[bool], bytes], any_size: bool) -> ir.Graph:
    with suppress(Exception):
        return read_exported(export(True), any_size)
    return read_exported(export(False), any_size)


def _free_axes(x: torch.Tensor) -> list[int]:
    return [axis for axis in range(x.ndim) if axis != 1]


def _from_script(module: Any, example: Sequence[torch.Tensor], has_free_sizes: bool) -> bytes:
    inputs = dict(zip((each.name for each in module.forward.schema.arguments[1:]), example, strict=False))
    free = {name: {axis: f"{name}_{axis}" for axis in _free_axes(x)} for name, x in inputs.items() if has_free_sizes}
    file: Any = BytesIO()
    torch.onnx.export(module, tuple(example), file, input_names=list(inputs), dynamic_axes=free, dynamo=False)
    return file.getvalue()


def _from_module(module: torch.nn.Module, example: Sequence[torch.Tensor], has_free_sizes: bool) -> bytes:
    sizes = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
    for x in example if has_free_sizes else ():
        sizes[x] = dict.fromkeys(_free_axes(x), torch.export.Dim.AUTO)
    return _from_program(torch.export.export(module, tuple(example), dynamic_shapes=sizes))  # type: ignore[arg-type]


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


def _example_for(module: Any) -> Sequence[torch.Tensor]:
    """Return the inputs that a module was traced on, or else the first cube that it takes, by its first convolution."""
    if traced := module._c._retrieve_traced_inputs().get("forward"):
        return [torch.zeros_like(x, device="cpu") for x in traced]
    for weight in [x for x in module.state_dict().values() if x.ndim in (3, 4, 5)][:1]:
        for size in _TRIED_SIZES:
            x = torch.zeros(1, weight.shape[1], *[size] * (weight.ndim - 2), dtype=weight.dtype)
            with suppress(RuntimeError, torch.jit.Error), torch.no_grad():
                module(x)
                return [x]
    raise ModelError(
        "it does not say what input it takes. In Python, give it one: "
        'vx.from_torch(torch.jit.load("model.pt"), example).save("model.onnx").'
    )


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
        cause = error.__cause__ if isinstance(error, torch.onnx.OnnxExporterError) and error.__cause__ else error
        lines = [line.strip() for line in str(cause).splitlines() if line.strip()] or [type(cause).__name__]
        raise ModelError(f"PyTorch cannot export it: {lines[-1 if 'TorchScript' in lines[0] else 0]}") from error
    finally:
        logging.disable(disabled)
