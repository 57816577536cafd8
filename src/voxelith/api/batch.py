"""A folder of cases."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from voxelith.api.graph import AnyPath, as_path
from voxelith.api.pipeline import Models, Pipeline
from voxelith.errors import (
    ArgumentError,
    BatchError,
    CancelledError,
    DeviceError,
    OutputError,
    VolumeError,
    VoxelithError,
)
from voxelith.files import is_zarr, make_folder
from voxelith.ops.arguments import flag
from voxelith.volumes.folders import Listed, list_cases
from voxelith.volumes.formats import FORMATS, WRITTEN, extension_of


@dataclass(frozen=True)
class Outcome:
    """Of one case. `status` is "started", "done", "skipped" or "failed"."""

    name: str
    sources: tuple[Path, ...]
    destination: Path
    status: str
    error: str | None = None


def predict_folder(
    model: Models,
    source: AnyPath,
    destination: AnyPath,
    output: str | None = None,
    *,
    format: str | None = None,
    skip_existing: bool = False,
    preview: AnyPath | None = None,
    report: AnyPath | None = None,
    on_case: Callable[[Outcome], object] | None = None,
    **options: Any,
) -> list[Outcome]:
    """`predict_file` for each volume and each subfolder of `source`, into the folder `destination`.

    A result has its case's name, and the extension `format`: by default the input's, or .nii.gz if that is only read.
    `preview` names a folder. `on_case` is told as each case starts and ends. A case that fails stops no other, and
    `BatchError` is raised at the end.
    """
    inputs, outputs = as_path("predict_folder", source), as_path("predict_folder", destination)
    pictures, record = (None if path is None else as_path("predict_folder", path) for path in (preview, report))
    pipeline = Pipeline(model, output=output, **options)
    if flag("predict_folder", "skip_existing", skip_existing) and pipeline.overwrite:
        raise ArgumentError("Choose either to skip existing results or to overwrite them.")
    extension = None if format is None else _extension(format, pipeline.gives_labels)
    ours = [path for path in (outputs, pictures) if path]
    if outputs.resolve() == inputs.resolve():
        raise OutputError(f"The results need another folder than the cases', {str(inputs)!r}.")
    cases = list_cases(inputs, pipeline.networks.channels, ignored=ours)
    planned = [Outcome(case.name, case.paths, outputs / _file_name(case, extension), "started") for case in cases]
    _check_apart(planned)
    pipeline.check_distinct([path for case in cases for path in case.paths], {"report": record})
    for folder in ours:
        make_folder(folder)
    journal, outcomes = record and pipeline.open_report(record, continues=skip_existing), []
    pipeline.keep_plans()
    pipeline.overwrite |= skip_existing  # A case that stopped may have left its preview, or a part of a Zarr array.

    tell = on_case or (lambda _: None)
    for case, outcome in zip(cases, planned, strict=True):
        found: dict[str, Any] = {}
        if skip_existing and outcome.destination.exists():
            outcome = replace(outcome, status="skipped")
        else:
            tell(outcome)
            try:
                if case.fault:
                    raise VolumeError(case.fault)
                picture = pictures and pictures / f"{case.name}.png"
                found = pipeline.run(case.paths, outcome.destination, picture, counts=bool(journal))
                outcome = replace(outcome, status="done")
            except (CancelledError, DeviceError):
                raise
            except (VoxelithError, MemoryError) as error:
                outcome = replace(outcome, status="failed", error=str(error) or "There is not enough memory.")
                found = {"error": outcome.error}
        outcomes.append(outcome)
        if journal:
            journal.add(case.paths, outcome.destination, outcome.status, **found)
            if outcome.status != "skipped" or len(outcomes) == len(cases):
                journal.write()
        tell(outcome)
    if failed := [outcome for outcome in outcomes if outcome.error]:
        lines = (f"\n  {outcome.name}: {outcome.error}" for outcome in failed)
        summary = BatchError(f"{len(failed)} of {len(outcomes)} cases failed:{''.join(lines)}")
        summary.outcomes = outcomes
        raise summary
    return outcomes


def is_batch(sources: Sequence[Path], destination: Path) -> bool:
    """One folder, and a destination that is named as no volume is."""
    return len(sources) == 1 and os.path.isdir(sources[0]) and not is_zarr(sources[0]) and not extension_of(destination)  # noqa: PTH112


def _extension(format: object, are_labels: bool) -> str:
    if (extension := "." + str(format).lower().lstrip(".")) not in FORMATS or not FORMATS[extension].is_written:
        raise ArgumentError(f"format must be {WRITTEN}, not {format!r}.")
    if extension == ".seg.nrrd" and not are_labels:
        raise ArgumentError("A .seg.nrrd file holds labels, so ask for --labels.")
    FORMATS[extension].load()
    return extension


def _file_name(case: Listed, extension: str | None) -> str:
    own = extension_of(case.paths[0])
    return case.name + (extension or (own if own and FORMATS[own].is_written else ".nii.gz"))


def _check_apart(outcomes: list[Outcome]) -> None:
    seen: dict[str, Outcome] = {}
    for outcome in outcomes:
        if (first := seen.setdefault(outcome.name.casefold(), outcome)) is not outcome:
            raise OutputError(
                f"{str(first.sources[0])!r} and {str(outcome.sources[0])!r} would both be the case {outcome.name!r}. "
                "Rename one, or move it away."
            )
