"""A program that was written against a release must keep working. `released/surface.txt` says what it may rely on.

To record additions: python tests/end_to_end/test_public_surface.py > tests/released/surface.txt
"""

import dataclasses
import inspect
from functools import cached_property
from pathlib import Path

import typer

import voxelith as vx
import voxelith.torch
from voxelith.cli import app
from voxelith.cli.commands import Algorithm, Device
from voxelith.inference.profile import LayerTime
from voxelith.inference.tiling.summary import TiledStage
from voxelith.volumes.stored import Reading

RECORD = Path(__file__).parents[1] / "released" / "surface.txt"
ONLY_RETURNED = (vx.Compiled, vx.Prepared, vx.Shapes, vx.ValidSizes, vx.Value)  # Their constructors are not public.


def signature(function, skipped=0):
    parameters = list((inspect.signature(function) if callable(function) else function).parameters.values())[skipped:]
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def class_lines(name, kind):
    if issubclass(kind, BaseException):
        yield f"{name}: {', '.join(base.__name__ for base in kind.__bases__)}"
        return
    if hasattr(kind, "operator"):
        yield name + signature(kind._signature)
    else:
        yield name + ("" if kind in ONLY_RETURNED else signature(kind))
    fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
    for member, value in sorted(vars(kind).items()):
        if member.startswith("_") or member in fields or (issubclass(kind, vx.nn.Layer) and kind is not vx.nn.Layer):
            continue
        if isinstance(value, property | cached_property):
            yield f"{name}.{member}"
        elif callable(value):
            yield f"{name}.{member}{signature(value, skipped=inspect.isfunction(value))}"


def python_lines():
    for module in (vx, vx.nn, voxelith.torch):
        for name in sorted(module.__all__):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from class_lines(path, value)
            elif callable(value):
                yield path + signature(value)
    yield "an optimiser's step" + signature(vx.nn.SGD.step, skipped=1)
    yield "options of read_volume" + signature(Reading)
    own = inspect.signature(vx.Predictor).parameters
    yield "options of predict_file" + signature(inspect.Signature([own[name] for name in own if name != "output"]))
    yield "a stage of a Tiling" + signature(TiledStage)
    yield "a layer of a Profile" + signature(LayerTime)


def command_lines():
    group = typer.main.get_command(app)
    for title, command in {"voxelith": group, **{f"voxelith {n}": c for n, c in group.commands.items()}}.items():
        for each in command.params:
            flags = "/".join(each.opts + each.secondary_opts) if each.opts[0].startswith("-") else each.name.upper()
            takes_value = flags.startswith("-") and each.default is not False and not each.secondary_opts
            default = "(required)" if each.required else f"= {each.default}" * bool(each.default)
            yield " ".join(filter(None, [title, flags, "VALUE" * takes_value, default]))
    yield from (f"choices of --{kind.__name__.lower()}: {' '.join(kind)}" for kind in (Algorithm, Device))


def surface():
    return [*python_lines(), *command_lines()]


def test_signatures_and_flags_are_as_recorded():
    assert surface() == RECORD.read_text("utf-8").splitlines()


if __name__ == "__main__":
    print(*surface(), sep="\n")
