"""Decides which cases a folder has, and where the outputs of each go."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from voxelith.errors import ArgumentError, OutputError
from voxelith.inference import scores_table
from voxelith.inference.files import CaseFiles, OnFiles
from voxelith.inference.paths import folded, is_same_path
from voxelith.system.files import exists, is_zarr, real_path
from voxelith.volumes.folders import ListedCase, list_cases
from voxelith.volumes.formats import FORMATS, WRITTEN, extension_of


class PlannedCase(NamedTuple):
    """A case of a batch. `fault` says why it cannot run, if that is known already."""

    name: str
    files: CaseFiles
    fault: str | None


def plan_cases(
    runner: OnFiles, inputs: Path, outputs: Path, pictures: Path | None, pattern: str | None, format: str | None
) -> list[PlannedCase]:
    extension = _extension(runner, format)
    if is_same_path(real_path(outputs), real_path(inputs)):
        raise OutputError(f"The results cannot go into the folder of the scans, {str(inputs)!r}. Name another.")
    mask, channels = runner.options.mask, runner.networks.channels
    masks = Path(mask) if isinstance(mask, str | os.PathLike) and is_folder_of_cases(Path(mask)) else None
    if isinstance(channels, tuple):  # NAME_0000, NAME_0001 and so on are then its inputs.
        channels = len(channels)
    cases = []
    others, is_numbered = list(filter(None, (outputs, pictures, masks))), bool(runner.networks.settings.convention)
    for listed in list_cases(inputs, channels, others, pattern, is_numbered):
        own, fault = _mask_in(masks, listed.name) if masks else (mask, None)
        preview = pictures and pictures / f"{listed.name}.png"
        files = CaseFiles(listed.paths, outputs / _file_name(listed, extension), preview, own)
        cases.append(PlannedCase(listed.name, files, listed.fault or fault))
    return cases


def is_folder_of_cases(path: Path) -> bool:
    return os.path.isdir(path) and not is_zarr(path)  # noqa: PTH112


def _mask_in(folder: Path, name: str) -> tuple[Path | None, str | None]:
    """Return the mask that has a case's name, or else why there is none."""
    found = [path for extension in FORMATS if exists(path := folder / f"{name}{extension}")]
    if len(found) == 1:
        return found[0], None
    return None, f"The folder {str(folder)!r} has {len(found) or 'no'} masks with the name {name!r}, and one is needed."


def _extension(runner: OnFiles, format: object) -> str | None:
    if format is None:
        return ".json" if runner.networks.declares_no_grid else None
    if (extension := "." + str(format).lower().lstrip(".")) in scores_table.EXTENSIONS:
        return extension
    if extension not in FORMATS or not FORMATS[extension].is_written:
        raise ArgumentError(f"format must be {WRITTEN}, or .json or .csv for a classifier, not {format!r}.")
    if extension == ".seg.nrrd" and not runner.gives_labels:
        raise ArgumentError("A .seg.nrrd file holds labels, so ask for --labels.")
    FORMATS[extension].load()
    return extension


def _file_name(case: ListedCase, extension: str | None) -> str:
    own = extension_of(case.paths[0])
    return case.name + (extension or (own if own and FORMATS[own].is_written else ".nii.gz"))


def check_apart(runner: OnFiles, cases: Sequence[PlannedCase], report: Path | None) -> None:
    """Refuse a batch in which one file would be written twice, or written over an input. A faulty case writes none."""
    sound, seen = [case for case in cases if not case.fault], dict[str, PlannedCase]()
    for case in sound:
        if (first := seen.setdefault(folded(case.name), case)) is not case:
            raise OutputError(
                f"{str(first.files.sources[0])!r} and {str(case.files.sources[0])!r} would both be the case "
                f"{case.name!r}. Rename one, or move it away."
            )
    outputs = [pair for _, files, _ in sound for pair in (("output", files.destination), ("preview", files.preview))]
    inputs: list[tuple[str, object]] = [
        ("input", path) for case in cases for path in case.files.sources if exists(path)
    ]
    runner.check_distinct([*inputs, *(("mask", case.files.mask) for case in sound)], [*outputs, ("report", report)])
