"""How hard to try, and processes that may crash or hang without taking the tests along."""

import faulthandler
import multiprocessing
import os
import signal
import traceback

from tests.support.systems import IS_WINDOWS

IS_FULL = os.environ.get("VOXELITH_STRESS") == "1"
PATIENCE = 900 if IS_FULL else 120  # seconds, after which a process counts as hung

_FRESH = "spawn" if IS_WINDOWS else "forkserver"

if not IS_WINDOWS:  # The server's children are as fresh as spawned ones, but need not import these again.
    multiprocessing.set_forkserver_preload(["pytest", "voxelith.inference.predictor"])


def only_in_full(test):
    """It is not collected otherwise, so a skip in `make test` always means that something is missing."""
    test.__test__ = IS_FULL
    return test


def scaled(quick, full):
    return full if IS_FULL else quick


class Child:
    """Calls a function in a new process."""

    def __init__(self, function, *arguments, method=_FRESH):
        context = multiprocessing.get_context(method)
        self._pipe, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_answer, args=(theirs, dict(os.environ), function, arguments))
        self._process.start()
        theirs.close()

    def result(self, patience=PATIENCE, ends=True):
        try:
            if not self._pipe.poll(patience):
                if not IS_WINDOWS:
                    os.kill(self._process.pid, signal.SIGUSR1)  # Its standard error then shows where it is.
                    self._process.join(1)
                raise AssertionError("the process hangs")
            failure, value = self._pipe.recv()
            assert not failure, failure
            self._process.join(patience * ends)
        except (EOFError, BrokenPipeError):
            self._process.join(patience)
            raise AssertionError(f"the process died with code {self._process.exitcode}") from None
        finally:
            code = self._process.exitcode
            self._process.kill()
            self._pipe.close()
        assert code == 0 or not ends, f"the process answered, but its exit code is {code}"
        return value


def _answer(pipe, environment, function, arguments):
    os.environ.update(environment)
    if not IS_WINDOWS:
        faulthandler.register(signal.SIGUSR1)
    try:
        pipe.send((None, function(*arguments)))
    except BaseException:
        pipe.send((traceback.format_exc(), None))
