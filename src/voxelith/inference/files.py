"""Runs a predictor from a scan's files to a result's file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from voxelith.errors import ArgumentError, CancelledError, OutOfMemoryError, OutputError, ShapeError, VolumeError
from voxelith.inference.case import Case, Computing, check_takes_volumes
from voxelith.inference.digests import digest_contents, digest_mask, digest_volume
from voxelith.inference.execution import Execution, Kept
from voxelith.inference.figures import Figures, figures
from voxelith.inference.looping import Loop, case_for
from voxelith.inference.masks import on_grid, open_mask
from voxelith.inference.networks import Networks
from voxelith.inference.options import RunOptions
from voxelith.inference.paths import check_distinct
from voxelith.inference.report import Report
from voxelith.inference.resuming import recorded_digests, run_to_zarr
from voxelith.inference.scores_table import ScoresTable, is_table, write_table
from voxelith.runtime.budget import format_bytes
from voxelith.shapes.dtypes import Array
from voxelith.system.files import atomic_write, check_absent, check_writable, is_zarr
from voxelith.system.locks import locked
from voxelith.volumes.arrays.pieces import Mapped
from voxelith.volumes.arrays.scratch import MemoryOrScratch, Scratch
from voxelith.volumes.formats import ITK, ZARR, is_zarr_name
from voxelith.volumes.partial_zarr import PartialZarr
from voxelith.volumes.reading import read_case
from voxelith.volumes.volume import Volume, format_sizes
from voxelith.volumes.writing import check_holds, output_format, write_file


class CaseFiles(NamedTuple):
    """What one case reads and writes. The mask may also be a volume or an array."""

    sources: Sequence[Path]
    destination: Path
    preview: Path | None = None
    mask: Any = None


class Inputs(NamedTuple):
    """A case's volumes, as they are read from its files."""

    scan: Volume
    mask: Volume | None


class OnFiles:
    """A predictor's side for files: it reads cases, keeps their paths apart, and opens their report."""

    def __init__(self, networks: Networks, options: RunOptions, kept: Kept) -> None:
        check_takes_volumes(networks)
        networks.check_settings()
        self.networks, self.options, self.kept = networks, options, kept
        self.gives_labels = networks.output == "labels"

    def run(self, files: CaseFiles, report: Report | None) -> Figures:
        """Write a case's result and preview, whose locks the caller holds. Return its figures if there is a report."""
        with ExitStack() as stack:
            run = FileRun(self, files, report, stack)
            run.compute()
            return run.write()

    def read(self, files: CaseFiles, room: MemoryOrScratch) -> Inputs:
        scan = read_case(files.sources, self.options.reading, room, self.networks.channels)
        return Inputs(scan, open_mask(files.mask, room, self.options.reading))

    @contextmanager
    def scratch_room(self) -> Iterator[MemoryOrScratch]:
        """Yield room in scratch files alone, for volumes that must take nothing of a run's memory."""
        with Scratch(self.options.scratch) as scratch:
            yield MemoryOrScratch(scratch, lambda _: False)

    def digest_input(self, files: CaseFiles) -> str:
        """Return the `sha256` that a report has for this case."""
        with self.scratch_room() as room:
            return digest_contents(self.read(files._replace(mask=None), room).scan.files)

    def check_distinct(self, inputs: Iterable[tuple[str, object]], outputs: Iterable[tuple[str, Path | None]]) -> None:
        models = [("model", path) for model in self.networks.models for path in (model.source, *model.files)]
        check_distinct([*models, ("weights", self.options.params), *inputs], outputs)

    def check_case_distinct(self, files: CaseFiles, report: Path | None) -> None:
        inputs = [*(("input", source) for source in files.sources), ("mask", files.mask)]
        self.check_distinct(inputs, [("output", files.destination), ("preview", files.preview), ("report", report)])

    @property
    def deciding(self) -> dict[str, Any]:
        """The options on which a result depends, as reports and unfinished runs record them."""
        given = vars(self.options.reading) | {"mask": self.options.mask is not None}
        reading = {name: value for name, value in given.items() if value is not None and value is not False}
        return {"settings": {"output": "raw"} | self.networks.settings.as_dict(), "reading": reading}

    @contextmanager
    def open_report(self, path: Path | None, continues: bool = False) -> Iterator[Report | None]:
        """Yield the report, if there is a path for one. No other run can have it until the block ends."""
        if path is None:
            yield None
            return
        check_writable(path)
        options = self.options
        models = [model.description() for model in self.networks.models]
        means = options.recorded | {"memory": getattr(options.total_bytes, "total", options.total_bytes)}
        heading = {
            "models": models,
            **self.deciding,
            "options": means | {"threads": options.cpu_threads, "workers": options.workers},
        }
        with locked(path), Report(path, heading, continues, options.overwrite) as report:
            yield report


class FileRun:
    """One case, in two phases that may run on different threads. The stack holds what lasts until both are over."""

    def __init__(self, owner: OnFiles, files: CaseFiles, report: Report | None, stack: ExitStack) -> None:
        self._owner, self._files, self._report, self._stack = owner, files, report, stack
        options, destination = owner.options, files.destination
        if options.is_spread and not (all(map(is_zarr, files.sources)) and is_zarr_name(destination)):
            raise ArgumentError("Workers read and write a piece each, so the input and the output must both be Zarr.")
        self._format = None if is_table(destination) else output_format(destination, owner.gives_labels)
        if self._format is None:
            check_writable(destination)
        if files.preview is not None:
            from voxelith.volumes.preview import check_preview_writable  # Pillow is slow to import.

            check_preview_writable(files.preview)
        self._check_absent()
        self._execution = Execution(options, owner.kept, stack.enter_context(Scratch(options.scratch)))
        self._unfinished = stack.enter_context(PartialZarr(destination)) if self._format == ZARR else None
        self.writer_bytes = 0

    def compute(self, inputs: Inputs | None = None) -> None:
        """Read the case, unless that is done, and run it."""
        owner, files, execution = self._owner, self._files, self._execution
        self._scan, mask = inputs or owner.read(files, execution.room)
        self._read = [*self._scan.files, *(mask.files if mask else ())]
        owner.check_case_distinct(files._replace(sources=self._read), self._report.path if self._report else None)
        options = {"wants_labels": bool(files.preview or self._report), "as_table": self._format is None}
        self._case = case = case_for(owner.networks, self._scan, execution, on_grid(mask, self._scan), **options)
        self._check_result()
        state = list(map(digest_volume, self._read)) if self._unfinished else []
        computing = self._resuming(self._unfinished, state, mask) if self._unfinished else None
        if not owner.options.is_spread:
            with self._explaining():
                case.check_memory(self.writer_bytes, computing)
        self._prediction = case.run(computing)
        for path in (path for path, own in zip(self._read, state, strict=False) if digest_volume(path) != own):
            raise VolumeError(f"The volume {str(path)!r} changed during the run: the result mixes two states.")

    def write(self, is_cancelled: Callable[[], bool] | None = None) -> Figures:
        """Write the result and the preview. Return the case's figures if there is a report.

        No interrupt reaches another thread, so there the writing asks before each piece whether it `is_cancelled`.
        """
        (result, labels, fed), files, overwrite = self._prediction, self._files, self._owner.options.overwrite
        self._check_absent()  # Again, since a run can take days.
        axes = self._case.axes if isinstance(self._case, Loop) else ()
        found = figures(self._scan, fed, labels or result, axes) if self._report else {}
        if is_cancelled and isinstance(result, Volume):
            result.data = Mapped(result.data, partial(_unless, is_cancelled), result.data.dtype)
        with ExitStack() as stack:
            if files.preview and labels:
                from voxelith.volumes.preview import write_preview

                # It appears only after the result, so a run that fails in between leaves nothing in the way.
                write_preview(stack.enter_context(atomic_write(files.preview, overwrite=overwrite)), self._scan, labels)
            if self._report:
                self._report.withdraw_figures(files.sources, files.destination)
            if isinstance(result, ScoresTable):
                write_table(files.destination, result, overwrite)
            elif self._unfinished:
                self._unfinished.publish(result, overwrite, is_own=self._case.is_direct)
            else:
                write_file(files.destination, result, overwrite)
        return found

    def _check_absent(self) -> None:
        if not self._owner.options.overwrite:
            check_absent(self._files.destination, self._files.preview)

    def _check_result(self) -> None:
        """Refuse a destination that cannot hold the result, and note what writing it will take."""
        result, destination = self._case.outline.result, self._files.destination
        if isinstance(result, ScoresTable):
            if self._format or self._files.preview:
                raise ShapeError(
                    "The network gives one score for each class, and no volume. Name a .json or .csv file as the "
                    "output, and ask for no preview."
                )
        elif self._format is None:
            raise OutputError(
                f"Cannot write {str(destination)!r}: it would hold a classifier's scores, and the network gives a "
                f"volume of {format_sizes(result.grid)}. For each label's size, ask for a --report."
            )
        else:
            check_holds(destination, result.data.shape, self._owner.gives_labels)
            dtype = result.data.dtype if self._owner.gives_labels else np.promote_types(result.data.dtype, np.float32)
            self.writer_bytes = self._format.load().writing_bytes(result.data.shape, dtype)

    def _resuming(self, unfinished: PartialZarr, state: list[str], mask: Volume | None) -> Computing | None:
        """Return what computes into an unfinished Zarr array, where an earlier run of this case left off."""
        owner, options, execution = self._owner, self._owner.options, self._execution
        if not isinstance(self._case, Case):
            return None
        digests = recorded_digests(self._read, state, unfinished) + (
            [digest_mask(mask)] if mask and not mask.files else []
        )
        deciding = owner.deciding | options.recorded
        models = [model.description()["digest"] for model in owner.networks.models]
        unfinished.claim({"model": models, "input": digests, "options": deciding}, options.overwrite)
        cluster = None
        if options.is_spread:
            from voxelith.inference.tiling.cluster import connect

            threads = options.threads and int(options.threads)
            cluster = self._stack.enter_context(connect(options.scheduler, options.workers, threads, execution.scratch))
            for path in self._read:
                cluster.check_shared(path.absolute())
        return partial(run_to_zarr, unfinished, execution, cluster)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        """Turn a budget's refusal into an `OutputError` if writing this format from memory is what does not fit."""
        budget = self._execution.budget_now() if self._format == ITK else None
        try:
            yield
        except OutOfMemoryError as refusal:
            if budget is None or self.writer_bytes <= budget.working:
                raise
            raise OutputError(
                f"Cannot write {str(self._files.destination)!r}: NRRD and MHA are written from memory, which takes "
                f"{format_bytes(self.writer_bytes)} here. Allow more, or choose NIfTI, TIFF or Zarr, which are written "
                f"in pieces. {refusal}"
            ) from None


def _unless(is_cancelled: Callable[[], bool], piece: Array, _: object) -> Array:
    if is_cancelled():
        raise CancelledError("The run was cancelled.")
    return piece
