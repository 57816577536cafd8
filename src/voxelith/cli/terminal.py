"""Messages and progress go to standard error, and results to standard output."""

import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import typer
from rich import progress as bars
from rich.console import Console

from voxelith.errors import PaddingWarning, VoxelithError, printable
from voxelith.runtime import Progress

FAILED = 1
_RESENDING_SECONDS = 0.05


def say(message: str) -> None:
    typer.echo("\n".join(map(printable, message.split("\n"))), err=True)


@contextmanager
def _signals_as_exceptions() -> Iterator[None]:
    """Ending by an exception lets a write that is under way remove its temporary file."""

    def send_again(dropped: Any) -> None:
        """Python drops an exception that is raised in a finaliser."""
        if not isinstance(error := dropped.exc_value, KeyboardInterrupt | SystemExit):
            return earlier_hook(dropped)
        number = signal.SIGINT if isinstance(error, KeyboardInterrupt) else error.args[0] - 128
        threading.Timer(_RESENDING_SECONDS, signal.raise_signal, [number]).start()

    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    heeded = (number for number in endings if signal.getsignal(number) != signal.SIG_IGN)  # nohup ignores one.
    handlers = {number: signal.signal(number, lambda number, _: sys.exit(128 + number)) for number in heeded}
    earlier_hook, sys.unraisablehook = sys.unraisablehook, send_again
    try:
        yield
    finally:
        sys.unraisablehook = earlier_hook
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def failures_as_messages() -> Iterator[None]:
    try:
        with _signals_as_exceptions():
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
        warnings.simplefilter("always", PaddingWarning)
        warnings.showwarning = lambda message, *_, **__: None if quiet else say(f"Note: {message}")
        yield


@contextmanager
def progress_bar(title: str, quiet: bool) -> Iterator[Progress]:
    if quiet or not (console := Console(stderr=True)).is_terminal:
        yield lambda _: None  # In older versions of rich, a disabled bar prints an empty line.
        return
    columns = (bars.TextColumn(title), bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn())
    with bars.Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task(title, total=1)
        yield lambda done: bar.update(task, completed=done)
