"""Flags that stand for the Python calls' options of the same names."""

import inspect
import json
from collections.abc import Callable, Mapping
from csv import reader
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from typer import Option

from voxelith.api.settings import OUTPUTS, Settings
from voxelith.arguments import listed
from voxelith.errors import ArgumentError
from voxelith.volumes.label_files import read_label_names
from voxelith.volumes.scaling import SCALES
from voxelith.volumes.stored import Reading

_Command = TypeVar("_Command", bound=Callable[..., None])
_SWITCHES = ("largest_component", "fill_holes", "unscale")  # False turns a model's setting off.


def _panel(title: str, **flags: tuple[Any, str]) -> dict[str, Any]:
    """Return the parameters of one group of flags. Each flag gives the word for its value, and its help.

    A word in a list is that of a flag which may be repeated. None stands for a flag that takes no value, and `bool` for
    one that a flag with "no" turns off.
    """

    def parameter(name: str, word: Any, text: str) -> Any:
        kind = (
            bool
            if word is None
            else bool | None
            if word is bool
            else (list[str] if isinstance(word, list) else str) | None
        )
        flag = f"--{name}/--no-{name}" if word is bool else f"--{name}"
        metavar = word[0] if isinstance(word, list) else word if isinstance(word, str) else None
        return Annotated[kind, Option(flag, metavar=metavar, help=text, rich_help_panel=title, show_default=False)]

    return {name: parameter(name.replace("_", "-"), *flag) for name, flag in flags.items()}


BEFORE = "Before the network, in this order. The word none drops a model's setting"
READING = _panel(
    "Reading files",
    series=("NAME", "Which DICOM series, HDF5 dataset or image, if there are several."),
    frame=("N", "Which time point, from 0. With all, each runs in turn and the result is a series."),
    channel=("N,...", "Which channels, from 0. With each, a network of one channel runs on each in turn."),
    input_axes=("LETTERS", "What the stored axes are, such as tzyx or zyxc."),
    input_spacing=("MM,...", "The spacing, if the file has none or a wrong one."),
    input_orient=("CODE", "The orientation, if the file has none or a wrong one."),
    fill_gaps=(None, "Interpolate missing or unevenly spaced DICOM slices."),
)
NETWORK = "The network"
SETTINGS = (
    _panel(
        BEFORE,
        nan=("VALUE", "Put this in place of NaN and infinities."),
        orient=("CODE", "Turn and flip the axes to point this way, such as RAS or LIA."),
        crop=("RULE", "nonzero keeps the smallest box around the voxels that are not 0."),
        spacing=("MM,...", "Resample to this spacing, such as 1 or 1,1,2.5 or 2,0.5,0.5um."),
        size=("N,...", "Pad or crop to this size, about the centre."),
        interpolation=("KIND", "nearest, linear or cubic. By default, linear."),
        fill=("VALUE", "What --size pads with. By default, 0."),
        scale=(["RULE"], f"{SCALES}. Give it once, or once for each channel."),
        axes=("ORDER", "Feed the axes in this order: kji reverses them."),
        convention=("TOOL", "nnunet or nnunet-tiff: scale first, and resample and place windows as nnU-Net does."),
        coarse_axis=("WHEN", "auto, always or never: when nnU-Net's resampling takes the nearest thick slice."),
    )
    | _panel(
        NETWORK,
        layout=("KIND", "channels_first or channels_last, if the model does not show it."),
        slice_axis=("AXIS", "Along which a 2-D network takes slices. By default, k of a scan and z of a stack."),
        output_name=("NAME", "Which of the network's outputs, by name or index."),
    )
    | _panel(
        "Sliding windows and mirroring",
        window=("N,...", "Slide a window of this size, such as 128 or 64,160,160."),
        overlap=("SHARE,...", "How much of a window the next one covers. By default, 0.25."),
        blend=("KIND", "constant, or gaussian to trust a window's centre most."),
        mirror=("AXES", "Average over mirror images: all, or axes such as 0,2."),
    )
    | _panel(
        "Labels and probabilities",
        labels=(None, "Write each voxel's label."),
        probabilities=(None, "Write each class's probability."),
        activation=("KIND", "softmax, or sigmoid for classes that may overlap."),
        threshold=("SHARE", "The probability that a label must exceed."),
        restore=("KIND", "What is resampled back to the scan: labels (the default), or scores for smooth borders."),
        label_values=("N,...", "The value to write for each label, the background first."),
        label_names=("NAME,...", "The name of each label, the background first."),
        label_file=("JSON", "The names as a JSON list or object, or nnU-Net's dataset.json."),
        largest_component=(bool, "Keep only each label's largest connected part."),
        largest_of=(["N,..."], "Keep only the largest connected part of these labels together. May be repeated."),
        fill_holes=(bool, "Fill the background that a label encloses."),
    )
    | _panel(
        "Images",
        raw=(None, "Write the network's values as they are."),
        unscale=(bool, "Undo --scale on the result, which gives it the input's intensities."),
        dtype=("TYPE", "Round and clip the result to this type, such as uint16."),
    )
)


def taking(flags: Mapping[str, Any]) -> Callable[[_Command], _Command]:
    """They take the place of a command's `**` parameter."""

    def extend(command: _Command) -> _Command:
        *own, _ = inspect.signature(command).parameters.values()
        added = (
            inspect.Parameter(
                name, own[0].KEYWORD_ONLY, default=False if kind.__origin__ is bool else None, annotation=kind
            )
            for name, kind in flags.items()
        )
        command.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return command

    return extend


def as_options(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Turn flags into the options of `predict_file`. A value that can never work is wrong usage."""
    given = {name: value for name, value in flags.items() if value is not None and value != []}
    options = {name: value for name, value in given.items() if value is not False or name in _SWITCHES}
    if len(kinds := [kind for kind in OUTPUTS if options.pop(kind, False)]) > 1:
        raise typer.BadParameter("choose one of --raw, --probabilities and --labels.")
    options |= {"output": kinds[0]} if kinds else {}
    if "label_names" in options and "label_file" in options:
        raise typer.BadParameter("choose either --label-names or --label-file.")
    if (names := options.get("label_names", "none")) != "none":
        options["label_names"] = [
            name.strip() for row in reader(names.splitlines(), skipinitialspace=True) for name in row
        ]
    if "label_file" in options:
        options["label_names"] = read_label_names(Path(options.pop("label_file")))
    for name, value in options.items():
        try:
            (Reading if name in READING else Settings)(**{name: value})
        except ArgumentError as error:
            raise typer.BadParameter(str(error), param_hint=f"--{name.replace('_', '-')}") from None
    return options


def format_settings(settings: Mapping[str, Any]) -> list[str]:
    """Return a line for each setting, written as its flag."""

    def text(value: Any) -> str:
        if isinstance(value, list):
            return ",".join(map(text, value))
        if isinstance(value, bool):
            return "all" if value else "none"
        return str(value).removesuffix(".0" * isinstance(value, float))

    shown = dict(settings)
    names, kind = shown.pop("label_names", None), shown.pop("output", None)
    lines = [
        f"--{name.replace('_', '-')}" + f" {text(own)}" * (name not in _SWITCHES)
        for name, value in shown.items()
        for own in (listed(value) if name in ("scale", "largest_of") else [value])
    ] + [f"--{kind}"] * bool(kind)
    return lines + [f"label names: {json.dumps(names, ensure_ascii=False)}"] * bool(names)
