"""Runs a folder of cases.

While the network runs on one case, another thread may write the last result and read the next scan. Both mostly
compress and decompress on one core, which would leave the others idle.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any, TypeVar

from voxelith.arguments import AnyPath, as_path, flag
from voxelith.errors import ArgumentError, BatchError, CancelledError, DeviceError, VolumeError, VoxelithError
from voxelith.inference.cohort import PlannedCase, check_apart, is_folder_of_cases, plan_cases
from voxelith.inference.figures import Figures
from voxelith.inference.files import FileRun, Inputs, OnFiles
from voxelith.inference.predictor import Models, OneBatch
from voxelith.inference.report import Report
from voxelith.inference.scores_table import is_table
from voxelith.inference.skipping import finish_case, skip_if_finished
from voxelith.runtime.budget import Budget
from voxelith.system.files import is_zarr, make_folder
from voxelith.system.locks import locked
from voxelith.system.thread_pool import beside
from voxelith.volumes.arrays.scratch import MemoryOrScratch, Scratch
from voxelith.volumes.formats import extension_of

_Result = TypeVar("_Result")

_BACKGROUND_SHARE = 10  # The default budget leaves a fifth of the memory free. Reading and writing each get half of it.
BACKGROUND_CASE: ContextVar[str | None] = ContextVar("background case", default=None)  # which a warning is about


@dataclass(frozen=True)
class Outcome:
    """What became of one case. `status` is "started", "done", "skipped" or "failed"."""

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
    pattern: str | None = None,
    **options: Any,
) -> list[Outcome]:
    """`predict_file` for each volume and each subfolder of `source`, into the folder `destination`.

    With a `pattern` such as "**/*_T1w.nii.gz", the cases are what matches it, and the results keep their subfolders.
    A result has its case's name, and the extension `format`: by default the input's, or .nii.gz if that is only read.
    `preview` names a folder, and so may `mask`. A case that fails stops no other, and `BatchError` is raised at the
    end. `skip_existing` replaces nothing: it continues the report, and makes only the results, previews and figures
    that are missing.

    `on_case` is told as each case starts and ends, and each then ends before the next starts. Without it and
    `on_input`, reading and writing overlap the network.
    """
    pictures, record = (None if path is None else as_path("predict_folder", path) for path in (preview, report))
    return run_batch(
        OneBatch(model, output, **options)._on_files,
        as_path("predict_folder", source),
        as_path("predict_folder", destination),
        pictures=pictures,
        record=record,
        pattern=pattern,
        format=format,
        skip_existing=flag("predict_folder", "skip_existing", skip_existing),
        on_case=on_case,
        may_overlap=on_case is None and options.get("on_input") is None,
    )


def run_batch(
    runner: OnFiles,
    inputs: Path,
    outputs: Path,
    *,
    pictures: Path | None,
    record: Path | None,
    pattern: str | None,
    format: str | None,
    skip_existing: bool,
    on_case: Callable[[Outcome], object] | None,
    may_overlap: bool,
) -> list[Outcome]:
    """Do what `predict_folder` does. If it `may_overlap`, another thread may tell of a case's end during the next."""
    options = runner.options
    if skip_existing and options.overwrite:
        raise ArgumentError("Choose either to skip existing results or to overwrite them.")
    check_apart(runner, cases := plan_cases(runner, inputs, outputs, pictures, pattern, format), record)
    for folder in filter(None, (outputs, pictures)):
        make_folder(folder)
    with runner.open_report(record, continues=skip_existing) as report:
        batch = _Batch(runner, report, on_case or (lambda _: None))
        if skip_existing:
            batch.finish(cases)
        else:
            batch.run(cases, overlaps=may_overlap and options.process_bytes is None and not options.is_spread)
    outcomes = [batch.outcomes[case.files.sources] for case in cases]
    if failed := [outcome for outcome in outcomes if outcome.error]:
        lines = (f"\n  {outcome.name}: {outcome.error}" for outcome in failed)
        summary = BatchError(f"{len(failed)} of {len(outcomes)} cases failed:{''.join(lines)}")
        summary.outcomes = outcomes
        raise summary
    return outcomes


def is_batch(sources: Sequence[Path], destination: Path) -> bool:
    """Tell whether the source is one folder, and the destination is named as no result is."""
    is_file = extension_of(destination) or (is_table(destination) and not destination.is_dir())
    return len(sources) == 1 and is_folder_of_cases(sources[0]) and not is_file


class _Batch:
    """Runs cases and records them. A case is told as done only once the report has it."""

    def __init__(self, runner: OnFiles, report: Report | None, on_case: Callable[[Outcome], object]) -> None:
        self._runner, self._report, self._on_case = runner, report, on_case
        self.outcomes: dict[Sequence[Path], Outcome] = {}
        self._read_ahead: dict[Sequence[Path], Inputs] = {}
        self._waiting: list[tuple[PlannedCase, FileRun]] = []  # at most one, whose result is yet to be written
        self._writing, self._is_interrupted = RLock(), False

    def finish(self, cases: Sequence[PlannedCase]) -> None:
        """Make what each case lacks."""

        def finish(case: PlannedCase) -> Figures | None:
            _make_ready(case)
            return finish_case(self._runner, case.files, self._report)

        for case in cases:
            if skip_if_finished(case.files, self._report):
                self._tell(case, "skipped")
            else:
                self._tell(case, "started")
                self._record(case, _attempt(partial(finish, case)))

    def run(self, cases: Sequence[PlannedCase], overlaps: bool) -> None:
        with ExitStack() as self._locks_of_waiting:
            try:
                with self._noting_interrupts():
                    for case, following in zip(cases, [*cases[1:], None], strict=True):
                        self._run(case, following, Budget.now(None).working // _BACKGROUND_SHARE if overlaps else 0)
                    self._write_waiting()
            except BaseException:
                with suppress(CancelledError):  # A result that waits is written, unless this is an interrupt.
                    self._write_waiting()
                raise

    def _run(self, case: PlannedCase, following: PlannedCase | None, spare: int) -> None:
        """Compute a case. With bytes to `spare`, its neighbours are written and read meanwhile, and it then waits."""
        self._tell(case, "started")
        meanwhile: list[Callable[[], None]] = [self._write_waiting] if self._waiting else []
        if following and spare:
            meanwhile.append(partial(self._read, following, spare))
        with ExitStack() as stack:
            computed: list[FileRun | str] = []
            beside(lambda: computed.append(self._compute(case, stack)), meanwhile)
            self._locks_of_waiting.close()
            (run,) = computed
            if spare and isinstance(run, FileRun) and run.writer_bytes <= spare:
                self._locks_of_waiting.enter_context(stack.pop_all())
                self._waiting.append((case, run))
                return
            ending = _attempt(run.write) if isinstance(run, FileRun) else run
        self._record(case, ending)

    @contextmanager
    def _noting_interrupts(self) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            self._is_interrupted = True
            raise

    def _compute(self, case: PlannedCase, stack: ExitStack) -> FileRun | str:
        def compute() -> FileRun:
            _make_ready(case)
            stack.enter_context(locked(case.files.destination, case.files.preview))
            run = FileRun(self._runner, case.files, self._report, stack)
            run.compute(inputs)
            return run

        inputs = self._read_ahead.pop(case.files.sources, None)
        with self._noting_interrupts():
            return _attempt(compute)

    def _write_waiting(self) -> None:
        """Write the result that waits, or wait until another thread has done so."""
        with self._writing:
            while self._waiting:
                case, run = self._waiting.pop()
                with _in_background(case):
                    self._record(case, _attempt(partial(run.write, lambda: self._is_interrupted)))

    def _read(self, case: PlannedCase, spare: int) -> None:
        """Read a case ahead. If that fails, it is read again in its turn. A Zarr array is only read as it runs."""
        if case.fault or any(map(is_zarr, case.files.sources)):
            return
        scratch = Scratch(self._runner.options.scratch)  # Its arrays outlive the block below.
        with _in_background(case), suppress(VoxelithError, MemoryError), scratch:
            room = MemoryOrScratch(scratch, lambda size: size * len(case.files.sources) <= spare)
            self._read_ahead[case.files.sources] = self._runner.read(case.files, room)

    def _record(self, case: PlannedCase, ending: Figures | str | None) -> None:
        """Record how a case has ended: with its figures, with an error's text, or skipped."""
        status = "skipped" if ending is None else "failed" if isinstance(ending, str) else "done"
        if self._report:
            found = {"error": ending} if isinstance(ending, str) else ending or {}
            self._report.add(case.files.sources, case.files.destination, status, name=case.name, **found)
        self._tell(case, status, ending if isinstance(ending, str) else None)

    def _tell(self, case: PlannedCase, status: str, error: str | None = None) -> None:
        outcome = Outcome(case.name, tuple(case.files.sources), case.files.destination, status, error)
        self.outcomes[case.files.sources] = outcome
        self._on_case(outcome)


def _attempt(work: Callable[[], _Result]) -> _Result | str:
    """Return what the work gives, or the text of an error that concerns only its own case."""
    try:
        return work()
    except (CancelledError, DeviceError):
        raise
    except (VoxelithError, MemoryError) as error:
        return str(error) or "There is not enough memory."


def _make_ready(case: PlannedCase) -> None:
    if case.fault:
        raise VolumeError(case.fault)
    for path in filter(None, (case.files.destination, case.files.preview)):
        make_folder(path.parent)


@contextmanager
def _in_background(case: PlannedCase) -> Iterator[None]:
    token = BACKGROUND_CASE.set(case.name)
    try:
        yield
    finally:
        BACKGROUND_CASE.reset(token)
