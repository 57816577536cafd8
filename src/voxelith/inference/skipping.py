"""What `--skip-existing` does with a case: it makes what is missing, and replaces nothing.

A case is finished when its result exists, and so do the preview and the entry in the report that were asked for. If
only one of those two is missing, nothing says where the result came from. So the case runs again into a hidden folder,
and its figures and preview count only if it gives the same result.
"""

import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from voxelith.errors import OutputError, VolumeError, VolumeWarning
from voxelith.inference.comparing import is_same_result
from voxelith.inference.figures import recounted
from voxelith.inference.pipeline import Models, Pipeline
from voxelith.inference.report import Report
from voxelith.system.files import TEMPORARIES, atomic_write, exists, hidden_beside, make_folder, remove_temporary
from voxelith.system.locks import locked, remove_stale_locks
from voxelith.volumes.reading import read_case
from voxelith.volumes.stored import Reading

Figures = dict[str, Any]


def continue_file(
    model: Models,
    sources: Sequence[Path],
    destination: Path,
    *,
    preview: Path | None,
    report: Path | None,
    **options: Any,
) -> bool:
    """Do what `predict_file` does, but only as far as it is not done. Return False if the case was skipped."""
    if report is None and skip_if_finished(sources, destination, preview, None):
        return False  # The model need not even be loaded.
    pipeline = Pipeline(model, **options)
    pipeline.check_distinct(sources, [("output", destination), ("preview", preview), ("report", report)])
    with pipeline.open_report(report, continues=True) as opened:
        if skip_if_finished(sources, destination, preview, opened):
            return False
        found = finish_case(pipeline, sources, destination, preview, opened)
        if opened:
            opened.add(sources, destination, "skipped" if found is None else "done", **found or {})
    return found is not None


def skip_if_finished(sources: Sequence[Path], destination: Path, preview: Path | None, report: Report | None) -> bool:
    """Tell whether a case lacks nothing. If so, remove any locks that a killed run left on it."""
    is_recorded = report is None or report.has_figures(sources, destination)
    if is_finished := is_recorded and all(map(exists, filter(None, (destination, preview)))):
        remove_stale_locks(destination, preview)
    return is_finished


def finish_case(
    pipeline: Pipeline, sources: Sequence[Path], destination: Path, preview: Path | None, report: Report | None
) -> Figures | None:
    """Make what a case lacks, and return its figures for the report. Return None if the case is skipped after all."""
    with locked(destination, preview):  # Only now is it settled what exists: another run may just have ended.
        missing_preview = preview if preview and not exists(preview) else None
        if not exists(destination):
            found = pipeline.run(sources, destination, missing_preview, report)
            if preview and not missing_preview:
                _note(f"The preview {str(preview)!r} exists and was kept, though it is older than its result.")
            return found
        entry = report.entry_of_result(destination) if report else None
        if entry and not entry.has_inputs(sources) and entry.keys.get("sha256") != pipeline.digest_input(sources):
            raise OutputError(
                f"The report says that {str(destination)!r} is the result of another scan, {str(entry.inputs[0])!r}. "
                "Choose another output."
            )
        if missing_preview is None and (entry or not report):
            return None
        return _finish_existing(pipeline, sources, destination, missing_preview, report)


def _finish_existing(
    pipeline: Pipeline, sources: Sequence[Path], destination: Path, preview: Path | None, report: Report | None
) -> Figures | None:
    skipped = "It is kept, and gets no figures or preview. Delete it to have it made again."
    with _hidden_folder(destination) as folder, pipeline.scratch_room() as room:
        try:
            stored = read_case([destination], Reading(), room)
        except VolumeError as error:
            _note(f"{error} {skipped}")
            return None
        again, drawn = folder / destination.name, preview and folder / preview.name
        found = pipeline.run(sources, again, drawn, report)
        if not is_same_result(stored, read_case([again], Reading(), room), pipeline.gives_labels):
            _note(f"The result {str(destination)!r} is not what this model gives for {str(sources[0])!r}. {skipped}")
            return None
        if preview and drawn:
            with atomic_write(preview, overwrite=False) as temporary:
                shutil.copyfile(drawn, temporary)
        return recounted(found, stored) if report and pipeline.gives_labels else found


@contextmanager
def _hidden_folder(destination: Path) -> Iterator[Path]:
    """Yield an empty folder beside the result, where a cluster's workers can reach it. The result's lock covers it."""
    folder = hidden_beside(destination, "again")
    remove_temporary(folder)  # A killed run may have left it.
    TEMPORARIES.add(folder)
    try:
        make_folder(folder)
        yield folder
    finally:
        remove_temporary(folder)


def _note(message: str) -> None:
    warnings.warn(message, VolumeWarning, stacklevel=2)
