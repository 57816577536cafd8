"""The commands and their arguments."""

import json
import re
import time
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from voxelith.api import inspection
from voxelith.api.execution import Tiling
from voxelith.api.graph import load
from voxelith.api.pipeline import check_distinct, predict_file
from voxelith.api.profile import Profile
from voxelith.cli.report import format_profile, format_report
from voxelith.cli.terminal import failures_as_messages, progress_bar, say, warnings_as_notes
from voxelith.cpu import MOST_THREADS
from voxelith.runtime.budget import parse_bytes
from voxelith.version import __version__

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 done, 1 failed (a message says why), 2 wrong usage, 130 interrupted, 143 terminated.",
)

Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress and no messages, only errors.")]

Model = Annotated[Path, Argument(readable=False, help="An ONNX model, or an MXNet checkpoint's -symbol.json file.")]
Params = Annotated[Path | None, Option(readable=False, help="A checkpoint's weights. By default, the latest epoch's.")]
AnySize = Annotated[bool, Option("--any-size", help="Free the input sizes that the model declares.")]
Threads = Annotated[int | None, Option(min=1, max=MOST_THREADS, help="By default, one for each usable CPU.")]


class Scale(StrEnum):
    none = "none"
    minmax = "minmax"


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


class Algorithm(StrEnum):
    auto = "auto"
    direct = "direct"
    tf32 = "tf32"


class Blend(StrEnum):
    constant = "constant"
    gaussian = "gaussian"


def _large(text: str, metavar: str, **more: Any) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="Large volumes", **more)


def _sliding(text: str, metavar: str | None = None) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="Sliding windows")


def _numbers(kind: type, text: str) -> Any:
    first, *later = map(kind, re.split("[,x]", text))
    return (first, *later) if later else first


def _parsed(option: str, parse: Callable[[str], Any], text: Any, wanted: str) -> Any:
    try:
        return parse(text)
    except ValueError:
        raise typer.BadParameter(f"it takes {wanted}, not {text!r}.", param_hint=option) from None


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"voxelith {__version__}")
        raise typer.Exit


@app.callback()
def options(
    _: Annotated[bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Run convolutional networks on volumes, fast, on a CPU or a GPU."""


@app.command()
def run(
    model: Model,
    volume: Annotated[Path, Argument(metavar="INPUT", readable=False, help="A NIfTI file or a Zarr array.")],
    output: Annotated[Path, Option("--output", "-o", readable=False, help="The .nii, .nii.gz or .zarr to write.")],
    scale: Annotated[Scale, Option(help="minmax maps the scan's range to 0..1 first.")] = Scale.none,
    labels: Annotated[bool, Option("--labels", help="Write each voxel's likeliest class.")] = False,
    probabilities: Annotated[bool, Option("--probabilities", help="Write each class's probability.")] = False,
    preview: Annotated[Path | None, Option(metavar="PNG", help="Also draw three slices with the labels.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing output.")] = False,
    memory: Annotated[
        str | None, _large("The most that the process may use, such as 2GB. By default, most of what is free.", "SIZE")
    ] = None,
    scratch: Annotated[Path | None, _large("For what does not fit. By default, the system's.", "FOLDER")] = None,
    workers: Annotated[int | None, _large("Spread Zarr-to-Zarr work over so many new processes.", "N", min=1)] = None,
    scheduler: Annotated[str | None, _large("Spread it over this Dask scheduler's workers.", "ADDRESS")] = None,
    window: Annotated[str | None, _sliding("Slide a window of this size, such as 128 or 64,160,160.", "SIZES")] = None,
    overlap: Annotated[str, _sliding("The share of a window that the next one covers.", "SHARES")] = "0.25",
    blend: Annotated[Blend, _sliding("gaussian trusts a window's centre more than its edges.")] = Blend.constant,
    mirror: Annotated[str | None, _sliding("Average over mirror images: all, or axes such as 0,2.", "AXES")] = None,
    ensemble: Annotated[list[Path] | None, _sliding("Average with this model too. May be repeated.", "MODEL")] = None,
    threads: Threads = None,
    device: Annotated[
        Device, Option(help="cuda runs on an NVIDIA GPU, whose memory --memory then bounds.")
    ] = Device.cpu,
    algorithm: Annotated[
        Algorithm, Option(help="direct rules out Winograd's convolution. tf32 lets a GPU round factors to 10 bits.")
    ] = Algorithm.auto,
    params: Params = None,
    any_size: AnySize = False,
    profile: Annotated[bool, Option("--profile", help="Print each layer's time, against the ceilings.")] = False,
    quiet: Quiet = False,
) -> None:
    """Run a network on a scan. The output has the scan's grid, and by default the network's raw values."""
    if labels and probabilities:
        raise typer.BadParameter("choose either --labels or --probabilities.")
    kind = "labels" if labels else "probabilities" if probabilities else "raw"
    if memory is not None:
        _parsed("--memory", parse_bytes, memory, "a size such as 2GB or 512MiB")
    sizes = None if window is None else _parsed("--window", partial(_numbers, int), window, "whole numbers")
    shares = _parsed("--overlap", partial(_numbers, float), overlap, "numbers")
    axes = mirror == "all" if mirror in (None, "all") else _parsed("--mirror", partial(_numbers, int), mirror, "axes")

    def tell(plan: Tiling) -> None:
        if not quiet and (memory or not plan.is_whole):
            say(str(plan))

    start, times = time.perf_counter(), Profile() if profile else None
    with failures_as_messages(), warnings_as_notes(quiet), progress_bar("Running", quiet) as progress:
        predict_file(
            [model, *(ensemble or ())],
            volume,
            output,
            kind,
            scale=scale.value,
            preview=preview,
            overwrite=overwrite,
            memory=memory,
            scratch=scratch,
            window=sizes,
            overlap=shares,
            blend=blend.value,
            mirror=axes,
            workers=workers,
            scheduler=scheduler,
            on_plan=tell,
            params=params,
            any_size=any_size,
            threads=threads,
            device=device.value,
            algorithm=algorithm.value,
            progress=progress,
            profile=times,
        )
    if not quiet:
        written = " and ".join(str(path) for path in (output, preview) if path)
        say(f"Wrote {written} in {time.perf_counter() - start:.1f} s.")
    if times:
        with failures_as_messages():
            typer.echo(format_profile(times))


@app.command()
def inspect(
    model: Model,
    shapes: Annotated[
        list[str] | None,
        Option("--shape", metavar="[NAME=]SIZES", help="Of an input, by default the next, as in 1,1,?,64,64."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    params: Params = None,
    any_size: AnySize = False,
    threads: Threads = None,
) -> None:
    """Show a model's layers, the input sizes that it accepts, its receptive field and its memory."""
    parsed = list(map(_parse_shape, shapes or ()))
    with failures_as_messages():
        graph = load(model, params, any_size=any_size)
        free = [str(x.name) for x in graph.inputs if x.name not in dict(parsed)]
        if sum(not name for name, _ in parsed) > len(free):
            raise typer.BadParameter(f"the model has {len(graph.inputs)} input(s).", param_hint="--shape")
        report = inspection.inspect(graph, {name or free.pop(0): shape for name, shape in parsed}, threads=threads)
    typer.echo(json.dumps(report, indent=2) if as_json else format_report(report))


def _parse_shape(text: str) -> tuple[str, list[int | str | None]]:
    name, _, sizes = text.rpartition("=")
    words = [word.strip() for word in sizes.strip("()[], ").split(",")]
    if not all(word.isdecimal() or word.isidentifier() or word == "?" for word in words):
        raise typer.BadParameter(f"{sizes!r} must be numbers, names or ?, with commas between.", param_hint="--shape")
    return name, [int(word) if word.isdecimal() else None if word in ("?", "None") else word for word in words]


@app.command()
def convert(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", readable=False, help="The ONNX file to write.")],
    params: Params = None,
    any_size: AnySize = False,
    quiet: Quiet = False,
) -> None:
    """Save a model as ONNX."""
    with failures_as_messages():
        check_distinct({"model": model, "weights": params, "output": output})
        load(model, params, any_size=any_size).save(output)
    if not quiet:
        say(f"Wrote {output}.")


@app.command()
def demo(
    output: Annotated[Path, Option("--output", "-o", metavar="FOLDER", help="Where to write.")] = Path("voxelith-demo"),
    quiet: Quiet = False,
) -> None:
    """Segment the MNI152 brain template with a small network that comes with Voxelith."""
    from voxelith.demo.run import run_demo

    with failures_as_messages(), progress_bar("Segmenting", quiet) as progress:
        result = run_demo(output, progress)
    typer.echo(f"Segmented {' x '.join(map(str, result.shape))} voxels in {result.seconds:.2f} s.")
    scores = ", ".join(f"{name} {dice:.3f}" for name, dice in result.dice.items())
    typer.echo(f"Dice on the slab left out of training: {scores}.")
    if not quiet:
        say(f"Wrote {result.labels} and {result.preview}.")
