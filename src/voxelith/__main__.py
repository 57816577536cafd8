"""The `voxelith` command. On a small scan, starting and ending Python takes longer than the network does."""

import gc
import io
import sys
from importlib import import_module


def main() -> None:
    gc.disable()  # Imports make many objects and no garbage, and each collection would look at them all again.
    from voxelith.cli import app

    # nibabel imports pydicom, if that is installed, for a header extension that Voxelith does not read.
    if hides := "pydicom" not in sys.modules:
        sys.modules["pydicom"] = None  # type: ignore[assignment]
    import_module("nibabel")
    if hides:
        del sys.modules["pydicom"]
    gc.freeze()
    gc.enable()
    # A file or a pipe on Windows takes only the characters of one code page, and a model's names may have any.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="voxelith")
    finally:
        gc.freeze()  # It spares the collections at exit. Every file has been closed.


if __name__ == "__main__":
    main()
