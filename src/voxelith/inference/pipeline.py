"""From a scan's files to a result's file."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from voxelith.api.volumes import as_paths, split_reading
from voxelith.arguments import AnyPath, as_path, flag, listed, whole_number
from voxelith.errors import ArgumentError, OutOfMemoryError, OutputError, ShapeError, VolumeError, extra
from voxelith.inference.case import Case
from voxelith.inference.digests import digest_contents, digest_volume
from voxelith.inference.execution import Execution, Tiling
from voxelith.inference.figures import describe_model, figures
from voxelith.inference.model import Model
from voxelith.inference.networks import Networks
from voxelith.inference.paths import check_distinct
from voxelith.inference.profile import Profile
from voxelith.inference.report import Report
from voxelith.inference.resuming import recorded_digests, run_to_zarr
from voxelith.runtime.budget import Budget, format_bytes
from voxelith.runtime.plan_cache import PlanCache
from voxelith.shapes import format_shape
from voxelith.system.cores import default_threads
from voxelith.system.files import atomic_write, check_absent, check_writable, is_zarr
from voxelith.system.limits import highest_resident_bytes
from voxelith.system.locks import locked
from voxelith.volumes.arrays.pieces import Sliceable
from voxelith.volumes.arrays.scratch import MemoryOrScratch, Scratch
from voxelith.volumes.formats import ITK, ZARR, Format, is_zarr_name
from voxelith.volumes.partial_zarr import PartialZarr
from voxelith.volumes.preparation import Prepared
from voxelith.volumes.reading import read_case
from voxelith.volumes.writing import output_format, write_file

if TYPE_CHECKING:
    from voxelith.api.graph import Graph

Models: TypeAlias = "Graph | AnyPath | Sequence[Graph | AnyPath]"


def predict_file(
    model: Models,
    source: AnyPath | Sequence[AnyPath],
    destination: AnyPath,
    output: str | None = None,
    *,
    preview: AnyPath | None = None,
    report: AnyPath | None = None,
    **options: Any,
) -> None:
    """`predict`, from a volume's file or folder, or several as channels, to a file on the same grid.

    `preview` names a PNG file for three slices with the labels laid over them, and `report` a JSON file for the run's
    record. `options` are `overwrite`, `params` and `any_size` for `load`, those of `read_volume`, and those of
    `predict` but for `out`. `on_input` is given what the network will be fed. From Zarr to Zarr, the work can go to so
    many new `workers`, or to the Dask `scheduler` with this address or client; `memory` and `threads` are then each's.

    All that can be checked is checked before the network runs. Each output appears whole or not at all, and replaces
    an earlier one only under `overwrite`. An output that another run is writing is refused. A run to Zarr continues
    if it is started again.
    """
    sources, result = as_paths("predict_file", source), as_path("predict_file", destination)
    picture, record = (None if path is None else as_path("predict_file", path) for path in (preview, report))
    pipeline = Pipeline(model, output=output, **options)
    pipeline.check_distinct(sources, [("output", result), ("preview", picture), ("report", record)])
    with pipeline.open_report(record) as opened, locked(result, picture):
        found = pipeline.run(sources, result, picture, opened)
        if opened:
            opened.add(sources, result, "done", **found)


class Pipeline:
    """Models, and the options for running them on one case after another."""

    def __init__(
        self,
        model: Models,
        *,
        overwrite: bool = False,
        params: AnyPath | None = None,
        any_size: bool = False,
        memory: int | str | None = None,
        scratch: AnyPath | None = None,
        workers: int | None = None,
        scheduler: Any = None,
        threads: int | None = None,
        device: str = "cpu",
        algorithm: str = "auto",
        progress: Callable[[float], object] | None = None,
        on_input: Callable[[Prepared], object] | None = None,
        on_plan: Callable[[Tiling], object] | None = None,
        profile: Profile | None = None,
        **options: Any,
    ) -> None:
        self.overwrite, self._models, self._params = flag("predict_file", "overwrite", overwrite), listed(model), params
        if params is not None and len(self._models) > 1:
            raise ArgumentError("params names the weights of one model, but there are several.")
        self._is_spread = workers is not None or scheduler is not None
        if self._is_spread:
            _check_spread(workers, scheduler, profile, device)
            with extra("dask"):
                from voxelith.inference.tiling.cluster import connect
            self._connect = connect
        self._workers, self._scheduler, self._scratch, self._on_input = workers, scheduler, scratch, on_input
        self._means = {
            "device": device,
            "algorithm": algorithm,
            "memory": memory,
            "threads": threads,
            "workers": workers,
        }
        self._execution = partial(
            Execution,
            memory,
            threads=threads,
            device=device,
            algorithm=algorithm,
            progress=progress,
            on_plan=on_plan,
            profile=profile,
        )
        self._execution(Scratch(scratch))  # It checks them.
        self._reading, overrides = split_reading(options)
        earlier_peak = highest_resident_bytes()
        self._opened = [Model("predict_file", each, params, any_size) for each in self._models]
        if memory is not None:  # The weights count against a budget, so they must be resident when it is made.
            self._open_models()
        self._reached_bytes = peak if (peak := highest_resident_bytes()) > earlier_peak else 0
        self.networks = Networks(self._opened, overrides)
        if (declared := self.networks.input_types[0].shape) is not None and len(declared) != 5:
            raise ShapeError(f"A scan needs a 3-D network, and this one takes {format_shape(declared)}.")
        self.networks.check_settings()
        self.gives_labels = self.networks.settings.output == "labels"
        self._plans: PlanCache | None = None
        self._first_resident: int | None = None

    def keep_plans(self) -> None:
        """Keep the models and their plans from case to case. Under a given budget each case starts without plans."""
        self._open_models()
        if self._execution(Scratch(self._scratch)).memory is None:
            self._plans = PlanCache()

    def _open_models(self) -> None:
        for model in self._opened:
            model.open()

    @contextmanager
    def scratch_room(self) -> Iterator[MemoryOrScratch]:
        """Yield room in scratch files alone, for volumes that must take nothing of a run's memory."""
        with Scratch(self._scratch) as scratch:
            yield MemoryOrScratch(scratch, lambda _: False)

    def digest_input(self, sources: Sequence[Path]) -> str:
        """Return the `sha256` that a report has for this case."""
        with self.scratch_room() as room:
            return digest_contents(read_case(sources, self._reading, room, self.networks.channels).files)

    def check_distinct(self, sources: Sequence[Path], outputs: Iterable[tuple[str, Path | None]]) -> None:
        inputs = [*(("model", each) for each in self._models), ("weights", self._params)]
        check_distinct([*inputs, *(("input", source) for source in sources)], outputs)

    @cached_property
    def _digests(self) -> list[str]:
        return [model.digest() for model in self._opened]

    @property
    def _deciding(self) -> dict[str, Any]:
        reading = {
            name: value for name, value in vars(self._reading).items() if value is not None and value is not False
        }
        return {"settings": {"output": "raw"} | self.networks.settings.as_dict(), "reading": reading}

    @contextmanager
    def open_report(self, path: Path | None, continues: bool = False) -> Iterator[Report | None]:
        """Yield the report, if there is a path for one. No other run can have it until the block ends."""
        if path is None:
            yield None
            return
        check_writable(path)
        models = list(map(describe_model, self._models, self._digests))
        execution = self._execution(Scratch(self._scratch))
        means = self._means | {
            "memory": getattr(memory := execution.memory or execution.gpu_memory, "total", memory),
            "threads": execution.threads or default_threads(),
        }
        heading = {"models": models, **self._deciding, "options": means}
        with locked(path), Report(path, heading, continues, self.overwrite) as report:
            yield report

    def run(
        self, sources: Sequence[Path], destination: Path, preview: Path | None, report: Report | None
    ) -> dict[str, Any]:
        """Write a case's result and preview, whose locks the caller holds. Return its figures if there is a report."""
        is_all_zarr = all(map(is_zarr, sources)) and is_zarr_name(destination)
        if self._is_spread and not is_all_zarr:
            raise ArgumentError("Workers read and write a piece each, so the input and the output must both be Zarr.")
        format_ = output_format(destination, self.gives_labels)
        if preview is not None:
            from voxelith.volumes.preview import check_preview_writable, write_preview  # Pillow is slow to import.

            check_preview_writable(preview)
        check_absent(*(kept := [] if self.overwrite else [destination, preview]))

        with ExitStack() as stack:
            execution = self._execution(stack.enter_context(Scratch(self._scratch)))
            execution.plans = self._plans
            execution.note_peak(self._reached_bytes)
            self._first_resident = execution.follow(self._first_resident)
            unfinished = stack.enter_context(PartialZarr(destination)) if format_ == ZARR else None
            room = MemoryOrScratch(execution.scratch, lambda _: False) if self._is_spread else execution.room
            source = read_case(sources, self._reading, room, self.networks.channels)
            outputs = [("output", destination), ("preview", preview), ("report", report.path if report else None)]
            self.check_distinct(source.files, outputs)
            case = Case(self.networks, source, keeps_grid=bool(preview) or not is_all_zarr)
            dtype = case.dtype if case.gives_labels else np.promote_types(case.dtype, np.float32)
            writer_bytes = format_.load().writing_bytes(case.shape, dtype)
            stand_in = (
                None if self._is_spread else case.reserve_memory(execution, writer_bytes, bool(preview or report))
            )
            if unfinished:
                state = list(map(digest_volume, source.files))
                options = self._deciding | {name: self._means[name] for name in ("device", "algorithm")}
                digests = recorded_digests(source.files, state, unfinished)
                unfinished.claim({"model": self._digests, "input": digests, "options": options}, self.overwrite)

            if stand_in is not None:
                with _explaining(destination, format_, writer_bytes, execution.budget_now()):
                    if unfinished:
                        self._to_zarr(case, stand_in, unfinished, execution, stack)
                    case.compute(stand_in, execution)
            fed = case.prepare(room)
            if self._on_input:
                self._on_input(fed)
            if unfinished:
                result = case.result(self._to_zarr(case, fed.data, unfinished, execution, stack))
                for path in (p for p, own in zip(source.files, state, strict=True) if digest_volume(p) != own):
                    raise VolumeError(f"The volume {str(path)!r} changed during the run: the result mixes two states.")
            else:
                result = case.result(case.compute(fed.data, execution))

            check_absent(*kept)  # Again, since a run can take days.
            found: dict[str, Any] = {}
            if preview or report:
                labels = case.labels(result)
                labels = labels.like(room.computed(labels.data), labels.label_names)
                result, found = labels if case.gives_labels else result, figures(source, fed, labels) if report else {}
            if preview:  # It appears only after the result, so a run that fails in between leaves nothing in the way.
                write_preview(stack.enter_context(atomic_write(preview, overwrite=self.overwrite)), source, labels)
            if report:
                report.withdraw_figures(sources, destination)
            if unfinished:
                unfinished.publish(result, self.overwrite, is_own=case.is_direct)
            else:
                write_file(destination, result, self.overwrite)
        return found

    def _to_zarr(
        self, case: Case, fed: Sliceable, unfinished: PartialZarr, execution: Execution, stack: ExitStack
    ) -> Sliceable:
        cluster = None
        if self._is_spread:
            cluster = stack.enter_context(
                self._connect(self._scheduler, self._workers, execution.threads, execution.scratch)
            )
            for path in case.source.files:
                cluster.check_shared(path.absolute())
        return run_to_zarr(case.prediction, fed, unfinished, execution, cluster)


def _check_spread(workers: int | None, scheduler: object, profile: Profile | None, device: str) -> None:
    if device != "cpu":
        raise ArgumentError(f"Workers run on the CPU, so they cannot be used with the device {device!r}.")
    if workers is not None and whole_number("predict_file", "workers", workers, 1) and scheduler is not None:
        raise ArgumentError("Choose either a number of new workers or a scheduler that has its own.")
    if profile:
        raise ArgumentError("A profile is of one process, and cannot be taken of workers.")


@contextmanager
def _explaining(destination: Path, format_: Format, needed: int, budget: Budget) -> Iterator[None]:
    """Turn a budget's refusal into an `OutputError` if writing this format from memory is what does not fit."""
    try:
        yield
    except OutOfMemoryError as refusal:
        if format_ != ITK or needed <= budget.working:
            raise
        raise OutputError(
            f"Cannot write {str(destination)!r}: NRRD and MHA are written from memory, which takes "
            f"{format_bytes(needed)} here. Allow more, or choose NIfTI, TIFF or Zarr, which are written in pieces. "
            f"{refusal}"
        ) from None
