"""Ending promptly on Ctrl-C, Ctrl-Break, SIGTERM or a closed terminal, with no temporary file left."""

import os
import signal
import socket
import sys
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from threading import Event, Thread

from voxelith.system import windows
from voxelith.system.files import remove_temporaries

_GRACE_SECONDS = 1.0
_CLOSING_SECONDS = 4.0  # Windows ends a process five seconds after its console is closed.


@contextmanager
def ending_on_signals() -> Iterator[None]:
    """Turn a signal to end into an exception, which lets each step clean up after itself.

    But Python raises none inside a call of ITK, and drops one that meets a finaliser. So a thread hears of the
    signal too, and ends the process if the block does not end soon.
    """
    endings = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)]
    heeded = [number for number in endings if signal.getsignal(number) != signal.SIG_IGN]  # nohup ignores one.
    (reader, writer), unwound = socket.socketpair(), Event()
    writer.setblocking(False)
    with writer, ExitStack() as stack:
        Thread(target=_watch, args=(reader, [*heeded, signal.SIGINT], unwound), daemon=True).start()
        stack.callback(unwound.set)
        stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
        for number in heeded:
            stack.callback(signal.signal, number, signal.signal(number, lambda number, _: sys.exit(128 + number)))
        if sys.platform == "win32":
            stack.enter_context(windows.on_console_closing(_end_in_time))
        yield


def _end_in_time() -> None:
    """Turn the closing of a console into SIGTERM, and keep Windows waiting while the process cleans up."""
    signal.raise_signal(signal.SIGTERM)
    time.sleep(_CLOSING_SECONDS)


def _watch(signals: socket.socket, endings: Collection[int], unwound: Event) -> None:
    with signals:
        while received := signals.recv(1):
            if received[0] in endings and not unwound.wait(_GRACE_SECONDS):
                try:
                    remove_temporaries()
                    if rich := sys.modules.get("rich.console"):  # A progress bar has hidden the cursor.
                        rich.Console(stderr=True).show_cursor()
                finally:
                    os._exit(128 + received[0])
