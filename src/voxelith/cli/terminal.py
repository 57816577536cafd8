"""Messages and progress go to standard error, and results to standard output."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from voxelith.backends.cpu.driver.linking import Progress
from voxelith.errors import PaddingWarning, PrecisionWarning, VolumeWarning, VoxelithError, printable
from voxelith.inference.batch import BACKGROUND_CASE
from voxelith.system.signals import ending_on_signals

FAILED = 1


def say(message: str) -> None:
    typer.echo("\n".join(map(printable, message.split("\n"))), err=True)


@contextmanager
def failures_as_messages() -> Iterator[None]:
    try:
        with ending_on_signals():
            yield
    except VoxelithError as error:
        say(f"Error: {error}")
        raise typer.Exit(FAILED) from error
    except MemoryError as error:
        say("Error: There is not enough memory.")
        raise typer.Exit(FAILED) from error


@contextmanager
def warnings_as_notes(quiet: bool) -> Iterator[None]:
    with warnings.catch_warnings():
        for category in (PaddingWarning, PrecisionWarning, VolumeWarning):
            warnings.simplefilter("always", category)
        warnings.showwarning = lambda message, *_, **__: None if quiet else say(_note(message))
        yield


def _note(message: object) -> str:
    return f"Note on {case}: {message}" if (case := BACKGROUND_CASE.get()) else f"Note: {message}"


@contextmanager
def progress_bar(title: str, quiet: bool) -> Iterator[Progress]:
    if quiet or not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich import progress as bars  # It is slow to import.
    from rich.console import Console

    times = bars.TimeElapsedColumn(), bars.TextColumn("elapsed,"), bars.TimeRemainingColumn(), bars.TextColumn("left")
    columns = (bars.TextColumn(title), bars.BarColumn(), bars.TaskProgressColumn(), *times)
    with bars.Progress(*columns, console=Console(stderr=True), transient=True, speed_estimate_period=600) as bar:
        bar.add_task(title, total=1)
        (task,) = bar.tasks

        def show(done: float) -> None:
            if done < task.completed:  # The next case of a batch has begun.
                bar.reset(task.id)
            bar.update(task.id, completed=done)

        yield show
