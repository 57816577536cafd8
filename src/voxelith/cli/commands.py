"""The commands and their arguments. Those that need a graph import the compiler themselves, to spare `run`."""

import json
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from voxelith.cli.options import BEFORE, NETWORK, READING, SETTINGS, as_options, taking
from voxelith.cli.terminal import failures_as_messages, progress_bar, say, warnings_as_notes
from voxelith.errors import ArgumentError
from voxelith.inference.batch import Outcome, is_batch, run_batch
from voxelith.inference.model import Model
from voxelith.inference.networks import Networks
from voxelith.inference.paths import check_distinct
from voxelith.inference.predictor import OneBatch, predict_file
from voxelith.inference.profile import Profile
from voxelith.inference.skipping import continue_file
from voxelith.runtime.budget import parse_bytes
from voxelith.system.cores import MOST_THREADS
from voxelith.system.files import check_absent, exists
from voxelith.system.locks import locked
from voxelith.version import __version__
from voxelith.volumes.formats import WRITTEN

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Exit codes: 0 done, 1 failed (a message says why), 2 wrong usage, 129, 130 or 143 ended by a signal.",
)

Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress and no messages, only errors.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]

ModelPath = Annotated[
    Path,
    Argument(
        readable=False, help="An ONNX file, an nnU-Net results folder, a .pt or .pt2 program, or MXNet's -symbol.json."
    ),
]
_BATCHES, _SPEED, _NNUNET = "Folders of cases", "Speed and memory", "An nnU-Net results folder"
Params = Annotated[
    Path | None,
    Option(readable=False, help="An MXNet model's .params file. By default, the latest.", rich_help_panel=NETWORK),
]
AnySize = Annotated[
    bool, Option("--any-size", help="Accept other input sizes than the model declares.", rich_help_panel=NETWORK)
]
Folds = Annotated[
    str | None,
    Option(
        metavar="N,...",
        help="The folds to average. By default, the numbered ones; all is fold_all.",
        rich_help_panel=_NNUNET,
    ),
]
CheckpointName = Annotated[
    str | None,
    Option(metavar="NAME", help="Each fold's file. By default, checkpoint_final.pth.", rich_help_panel=_NNUNET),
]
Postprocess = Annotated[
    bool, Option("--postprocess", help="Apply the folder's postprocessing.json.", rich_help_panel=_NNUNET)
]
Threads = Annotated[
    int | None, Option(min=1, max=MOST_THREADS, help="By default, one for each physical core.", rich_help_panel=_SPEED)
]


class Device(StrEnum):
    cpu = "cpu"
    cuda = "cuda"


class Algorithm(StrEnum):
    auto = "auto"
    direct = "direct"
    tf32 = "tf32"


class Precision(StrEnum):
    exact = "exact"
    half = "half"


def _large(text: str, metavar: str, **more: Any) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel=_SPEED, **more)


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
@taking(SETTINGS | READING)
def run(
    model: ModelPath,
    inputs: Annotated[
        list[Path],
        Argument(
            metavar="INPUT...", readable=False, help="A scan, several as its channels or inputs, or a folder of cases."
        ),
    ],
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            readable=False,
            help=f"A file that ends in {WRITTEN}; .json or .csv for a classifier; or a batch's folder.",
        ),
    ],
    preview: Annotated[
        Path | None, Option(metavar="PNG", help="Also draw three slices with the labels. A batch takes a folder.")
    ] = None,
    report: Annotated[
        Path | None,
        Option(metavar="FILE", help="Also record each label's volume, in a .csv table or with the whole run in .json."),
    ] = None,
    overwrite: Overwrite = False,
    mask: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            readable=False,
            help="Set the scan and the result to 0 where this is 0. A batch may take a folder.",
            rich_help_panel=BEFORE,
        ),
    ] = None,
    pattern: Annotated[
        str | None,
        Option(
            metavar="GLOB",
            help="Take what matches, such as '**/*_T1w.nii.gz', and keep its subfolders.",
            rich_help_panel=_BATCHES,
        ),
    ] = None,
    skip_existing: Annotated[
        bool,
        Option("--skip-existing", help="Make only what is missing, and continue the report.", rich_help_panel=_BATCHES),
    ] = False,
    format: Annotated[
        str | None,
        Option(
            metavar="EXTENSION",
            help="The file format of a batch's results. By default, that of each input.",
            rich_help_panel=_BATCHES,
        ),
    ] = None,
    memory: Annotated[
        str | None, _large("The most that the process may use, such as 2GB. By default, most of what is free.", "SIZE")
    ] = None,
    scratch: Annotated[
        Path | None, _large("A folder for what does not fit in memory. By default, the temporary folder.", "FOLDER")
    ] = None,
    workers: Annotated[int | None, _large("Spread Zarr-to-Zarr work over N new processes.", "N", min=1)] = None,
    scheduler: Annotated[
        str | None, _large("Spread Zarr-to-Zarr work over this Dask scheduler's workers.", "ADDRESS")
    ] = None,
    ensemble: Annotated[
        list[Path] | None,
        Option(metavar="MODEL", help="Average with this model too. May be repeated.", rich_help_panel=NETWORK),
    ] = None,
    threads: Threads = None,
    device: Annotated[
        Device, Option(help="cuda runs on an NVIDIA GPU, whose memory --memory then bounds.", rich_help_panel=_SPEED)
    ] = Device.cpu,
    algorithm: Annotated[
        Algorithm,
        Option(
            help="direct rules out Winograd's convolution. tf32 lets a GPU round factors to 10 bits.",
            rich_help_panel=_SPEED,
        ),
    ] = Algorithm.auto,
    precision: Annotated[
        Precision,
        Option(help="half stores the tensors between layers in 16 bits, in half the memory.", rich_help_panel=_SPEED),
    ] = Precision.exact,
    params: Params = None,
    any_size: AnySize = False,
    folds: Folds = None,
    checkpoint: CheckpointName = None,
    postprocess: Postprocess = False,
    profile: Annotated[
        bool,
        Option("--profile", help="Print each layer's time and share of the CPU's peak speed.", rich_help_panel=_SPEED),
    ] = False,
    quiet: Quiet = False,
    **flags: Any,
) -> None:
    """Run a network on a scan, with the settings that the model carries. The output is aligned with the scan."""
    try:
        parse_bytes(1 if memory is None else memory)
    except ArgumentError as error:
        raise typer.BadParameter(str(error), param_hint="--memory") from None
    if skip_existing and overwrite:
        raise typer.BadParameter("choose either --skip-existing or --overwrite.")
    if not (many := is_batch(inputs, output)) and format:
        raise typer.BadParameter("it is for a folder of cases. One output has it in its name.", param_hint="--format")
    if not many and pattern is not None:
        raise typer.BadParameter("it needs one folder as the input, and one as the output.", param_hint="--pattern")

    def tell(message: object) -> None:
        if not quiet:
            say(str(message))

    kept: set[Path] = set()  # what was there before, under --skip-existing

    def note_existing(*paths: Path | None) -> None:
        kept.update(filter(exists, filter(None, paths)) if skip_existing else ())

    def tell_case(case: Outcome) -> None:
        if case.status == "started":
            note_existing(case.destination)
        if case.status != "done":
            tell(f"{case.name}:" + f" {case.status}." * (case.status != "started"))

    start, times, models = time.perf_counter(), Profile() if profile else None, [model, *(ensemble or ())]
    with failures_as_messages(), warnings_as_notes(quiet), progress_bar("Running", quiet) as progress:
        options: dict[str, Any] = as_options(flags) | {
            "mask": mask,
            "overwrite": overwrite,
            "memory": memory,
            "scratch": scratch,
            "workers": workers,
            "scheduler": scheduler,
            "params": params,
            "any_size": any_size,
            "folds": folds,
            "checkpoint": checkpoint,
            "postprocess": postprocess,
            "threads": threads,
            "device": device.value,
            "algorithm": algorithm.value,
            "precision": precision.value,
            "on_input": None if quiet else lambda fed: say(f"Feeding the network {fed}."),
            "on_plan": lambda plan: tell(plan) if memory or not plan.is_whole else None,
            "progress": progress,
            "profile": times,
        }
        check_distinct([("label file", flags["label_file"])], [("report", report)])
        if many:
            outcomes = run_batch(
                OneBatch(models, **options)._on_files,
                inputs[0],
                output,
                pictures=preview,
                record=report,
                pattern=pattern,
                format=format,
                skip_existing=skip_existing,
                on_case=tell_case,
                may_overlap=True,
            )
            done = [case for case in outcomes if case.status == "done"]
            completed = sum(case.destination in kept for case in done)
            written = f"{len(done) - completed} result(s) to {output}"
            written += f", and what {completed} earlier result(s) lacked," if completed else ""
        else:
            note_existing(output, preview)
            if not skip_existing:
                predict_file(models, inputs, output, preview=preview, report=report, **options)
            elif not continue_file(models, inputs, output, preview=preview, report=report, **options):
                return tell(f"Skipped, since {output} exists.")
            written = " and ".join(str(path) for path in (output, preview, report) if path and path not in kept)
    tell(f"Wrote {written} in {time.perf_counter() - start:.1f} s.")
    if times and times.layers:
        from voxelith.cli.report import format_profile

        with failures_as_messages():
            typer.echo(format_profile(times))


@app.command()
def inspect(
    model: ModelPath,
    shapes: Annotated[
        list[str] | None,
        Option(
            "--shape",
            metavar="[NAME=]SIZES",
            help="An input's shape, as in 1,1,?,64,64. Without NAME, inputs are taken in order.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    plan: Annotated[bool, Option("--plan", help="Print the kernels, buffers and launches that would run.")] = False,
    params: Params = None,
    any_size: AnySize = False,
    folds: Folds = None,
    checkpoint: CheckpointName = None,
    postprocess: Postprocess = False,
    threads: Threads = None,
) -> None:
    """Show a model's layers, the input sizes that it accepts, its receptive field, its memory and its settings."""
    from voxelith.api import inspection
    from voxelith.api.graph import load
    from voxelith.cli.report import format_report

    if as_json and plan:
        raise typer.BadParameter("choose either --json or --plan.")
    parsed = list(map(_parse_shape, shapes or ()))
    with failures_as_messages():
        graph = load(model, params, any_size=any_size, folds=folds, checkpoint=checkpoint, postprocess=postprocess)
        free = [str(x.name) for x in graph.inputs if x.name not in dict(parsed)]
        if sum(not name for name, _ in parsed) > len(free):
            raise typer.BadParameter(f"the model has {len(graph.inputs)} input(s).", param_hint="--shape")
        given = {name or free.pop(0): shape for name, shape in parsed}
        if plan:
            return typer.echo(inspection.plan_listing(graph, given, threads=threads))
        report = inspection.inspect(graph, given, threads=threads)
    typer.echo(json.dumps(report, indent=2) if as_json else format_report(report))


def _parse_shape(text: str) -> tuple[str, list[int | str | None]]:
    name, _, sizes = text.rpartition("=")
    words = [word.strip() for word in sizes.strip("()[], ").split(",")]
    if not all(word.isdecimal() or word.isidentifier() or word == "?" for word in words):
        raise typer.BadParameter(f"{sizes!r} must be numbers, names or ?, with commas between.", param_hint="--shape")
    return name, [int(word) if word.isdecimal() else None if word in ("?", "None") else word for word in words]


@app.command()
@taking(SETTINGS)
def convert(
    model: ModelPath,
    output: Annotated[Path, Option("--output", "-o", readable=False, help="The ONNX file to write.")],
    overwrite: Overwrite = False,
    params: Params = None,
    any_size: AnySize = False,
    folds: Folds = None,
    checkpoint: CheckpointName = None,
    postprocess: Postprocess = False,
    quiet: Quiet = False,
    **flags: Any,
) -> None:
    """Save a model as ONNX, with the settings that `run` will apply."""
    from voxelith.api.graph import load

    with failures_as_messages():
        options = as_options(flags)
        weights = output.parent / f"{output.name}.data"  # where those of a model past 2 GB go
        inputs = [("model", model), ("weights", params), ("label file", flags["label_file"])]
        check_distinct([*inputs, *(("model", path) for path in model.glob("fold_*/*"))], [("output", output)])
        with locked(output):
            check_absent(*(kept := [] if overwrite else [output, weights]))
            graph = load(model, params, any_size=any_size, folds=folds, checkpoint=checkpoint, postprocess=postprocess)
            graph.settings = graph.settings.overridden(**options)
            if graph.settings.as_dict():
                Networks([Model("convert", graph)], {}).check_settings()
            check_absent(*kept)  # Again, since other programs take no lock.
            graph.save(output)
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
        say(f"The labels are in {result.labels}, and their picture is {result.preview}.")
