"""A folder of cases."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from voxelith.arguments import AnyPath, as_path, flag
from voxelith.errors import (
    ArgumentError,
    BatchError,
    CancelledError,
    DeviceError,
    OutputError,
    VolumeError,
    VoxelithError,
)
from voxelith.inference.paths import folded, is_same_path
from voxelith.inference.pipeline import Models, Pipeline
from voxelith.inference.report import Report
from voxelith.inference.skipping import Figures, finish_case, skip_if_finished
from voxelith.system.files import exists, is_zarr, make_folder, real_path
from voxelith.system.locks import locked
from voxelith.volumes.folders import ListedCase, list_cases
from voxelith.volumes.formats import FORMATS, WRITTEN, extension_of


@dataclass(frozen=True)
class Outcome:
    """What became of one case. `status` is "started", "done", "skipped" or "failed"."""

    name: str
    sources: tuple[Path, ...]
    destination: Path
    status: str
    error: str | None = None


class _Planned(NamedTuple):
    """A case, and where its outputs go."""

    listed: ListedCase
    destination: Path
    preview: Path | None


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
    `BatchError` is raised at the end. `skip_existing` replaces nothing: it continues the report, and makes only the
    results, previews and figures that are missing.
    """
    inputs, outputs = as_path("predict_folder", source), as_path("predict_folder", destination)
    pictures, record = (None if path is None else as_path("predict_folder", path) for path in (preview, report))
    pipeline = Pipeline(model, output=output, **options)
    if flag("predict_folder", "skip_existing", skip_existing) and pipeline.overwrite:
        raise ArgumentError("Choose either to skip existing results or to overwrite them.")
    extension = None if format is None else _extension(format, pipeline.gives_labels)
    ours = [path for path in (outputs, pictures) if path]
    if is_same_path(real_path(outputs), real_path(inputs)):
        raise OutputError(f"The results need another folder than the cases', {str(inputs)!r}.")
    cases = [
        _Planned(case, outputs / _file_name(case, extension), pictures and pictures / f"{case.name}.png")
        for case in list_cases(inputs, pipeline.networks.channels, ours)
    ]
    _check_apart(pipeline, cases, record)
    for folder in ours:
        make_folder(folder)
    pipeline.keep_plans()
    with pipeline.open_report(record, continues=skip_existing) as opened:
        outcomes = [_run_case(pipeline, case, opened, skip_existing, on_case or (lambda _: None)) for case in cases]
    if failed := [outcome for outcome in outcomes if outcome.error]:
        lines = (f"\n  {outcome.name}: {outcome.error}" for outcome in failed)
        summary = BatchError(f"{len(failed)} of {len(outcomes)} cases failed:{''.join(lines)}")
        summary.outcomes = outcomes
        raise summary
    return outcomes


def _run_case(
    pipeline: Pipeline, case: _Planned, report: Report | None, skip_existing: bool, tell: Callable[[Outcome], object]
) -> Outcome:
    """Run a case and record it. Only then is it told as done."""
    listed, destination, preview = case
    outcome = Outcome(listed.name, listed.paths, destination, "started")
    if skip_existing and skip_if_finished(listed.paths, destination, preview, report):
        tell(outcome := replace(outcome, status="skipped"))
        return outcome
    tell(outcome)
    found: Figures | None
    try:
        if listed.fault:
            raise VolumeError(listed.fault)
        if skip_existing:
            found = finish_case(pipeline, listed.paths, destination, preview, report)
        else:
            with locked(destination, preview):
                found = pipeline.run(listed.paths, destination, preview, report)
        outcome = replace(outcome, status="skipped" if found is None else "done")
    except (CancelledError, DeviceError):
        raise
    except (VoxelithError, MemoryError) as error:
        outcome = replace(outcome, status="failed", error=str(error) or "There is not enough memory.")
        found = {"error": outcome.error}
    if report:
        report.add(listed.paths, destination, outcome.status, **found or {})
    tell(outcome)
    return outcome


def is_batch(sources: Sequence[Path], destination: Path) -> bool:
    """Tell whether the source is one folder, and the destination is named as no volume is."""
    return len(sources) == 1 and os.path.isdir(sources[0]) and not is_zarr(sources[0]) and not extension_of(destination)  # noqa: PTH112


def _extension(format: object, are_labels: bool) -> str:
    if (extension := "." + str(format).lower().lstrip(".")) not in FORMATS or not FORMATS[extension].is_written:
        raise ArgumentError(f"format must be {WRITTEN}, not {format!r}.")
    if extension == ".seg.nrrd" and not are_labels:
        raise ArgumentError("A .seg.nrrd file holds labels, so ask for --labels.")
    FORMATS[extension].load()
    return extension


def _file_name(case: ListedCase, extension: str | None) -> str:
    own = extension_of(case.paths[0])
    return case.name + (extension or (own if own and FORMATS[own].is_written else ".nii.gz"))


def _check_apart(pipeline: Pipeline, cases: Sequence[_Planned], report: Path | None) -> None:
    """Refuse a batch in which one file would be written twice, or written over an input. A faulty case writes none."""
    sound = [case for case in cases if not case.listed.fault]
    seen: dict[str, ListedCase] = {}
    for listed in (case.listed for case in sound):
        if (first := seen.setdefault(folded(listed.name), listed)) is not listed:
            raise OutputError(
                f"{str(first.paths[0])!r} and {str(listed.paths[0])!r} would both be the case {listed.name!r}. "
                "Rename one, or move it away."
            )
    outputs = [output for case in sound for output in (("output", case.destination), ("preview", case.preview))]
    sources = [path for case in cases for path in case.listed.paths if exists(path)]
    pipeline.check_distinct(sources, [*outputs, ("report", report)])
