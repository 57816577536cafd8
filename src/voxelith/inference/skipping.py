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
from voxelith.inference.comparing import is_same_result, is_same_table
from voxelith.inference.figures import Figures, recounted
from voxelith.inference.files import CaseFiles, OnFiles
from voxelith.inference.predictor import Models, OneRun
from voxelith.inference.report import Report
from voxelith.inference.scores_table import is_table
from voxelith.system.files import TEMPORARIES, atomic_write, exists, hidden_beside, make_folder, remove_temporary
from voxelith.system.locks import locked, remove_stale_locks
from voxelith.volumes.reading import read_case
from voxelith.volumes.stored import Reading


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
    files = CaseFiles(sources, destination, preview, options.get("mask"))
    if report is None and skip_if_finished(files, None):
        return False  # The model need not even be loaded.
    runner = OneRun(model, **options)._on_files
    runner.check_case_distinct(files, report)
    with runner.open_report(report, continues=True) as opened:
        if skip_if_finished(files, opened):
            return False
        found = finish_case(runner, files, opened)
        if opened:
            opened.add(sources, destination, "skipped" if found is None else "done", **found or {})
    return found is not None


def skip_if_finished(files: CaseFiles, report: Report | None) -> bool:
    """Tell whether a case lacks nothing. If so, remove any locks that a killed run left on it."""
    is_recorded = report is None or report.has_figures(files.sources, files.destination)
    if is_finished := is_recorded and all(map(exists, filter(None, (files.destination, files.preview)))):
        remove_stale_locks(files.destination, files.preview)
    return is_finished


def finish_case(runner: OnFiles, files: CaseFiles, report: Report | None) -> Figures | None:
    """Make what a case lacks, and return its figures for the report. Return None if the case is skipped after all."""
    sources, destination, preview, _ = files
    with locked(destination, preview):  # Only now is it settled what exists: another run may just have ended.
        missing = files._replace(preview=preview if preview and not exists(preview) else None)
        if not exists(destination):
            found = runner.run(missing, report)
            if preview and not missing.preview:
                _note(f"The preview {str(preview)!r} exists and was kept, though it is older than its result.")
            return found
        entry = report.entry_of_result(destination) if report else None
        if entry and not entry.has_inputs(sources) and entry.keys.get("sha256") != runner.digest_input(files):
            raise OutputError(
                f"The report says that {str(destination)!r} is the result of another scan, {str(entry.inputs[0])!r}. "
                "Choose another output."
            )
        if missing.preview is None and (entry or not report):
            return None
        return _finish_existing(runner, missing, report)


def _finish_existing(runner: OnFiles, files: CaseFiles, report: Report | None) -> Figures | None:
    sources, destination, preview, _ = files
    skipped = "It is kept, and gets no figures or preview. Delete it to have it made again."
    reading = Reading(frame="all" if runner.options.reading.frame == "all" else None)
    with _hidden_folder(destination) as folder, runner.scratch_room() as room:
        try:
            stored = None if is_table(destination) else read_case([destination], reading, room)
        except VolumeError as error:
            _note(f"{error} {skipped}")
            return None
        again, drawn = folder / destination.name, preview and folder / preview.name
        found = runner.run(files._replace(destination=again, preview=drawn), report)
        if stored:
            is_same = is_same_result(stored, read_case([again], reading, room), runner.gives_labels)
        else:
            is_same = is_same_table(destination, again)
        if not is_same:
            _note(f"The result {str(destination)!r} is not what this model gives for {str(sources[0])!r}. {skipped}")
            return None
        if preview and drawn:
            with atomic_write(preview, overwrite=False) as temporary:
                shutil.copyfile(drawn, temporary)
        return recounted(found, stored) if report and stored and runner.gives_labels else found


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
