"""Tells PyTorch's programs from its checkpoints, without PyTorch. Both are zip archives."""

import zipfile
from contextlib import suppress
from pathlib import Path

from voxelith.errors import ModelError

TORCHSCRIPT, EXPORTED = "TorchScript", "torch.export"
_MARKS = {"constants.pkl": TORCHSCRIPT, "archive_format": EXPORTED, "serialized_exported_program.json": EXPORTED}
_SUFFIXES = (".pt", ".ts", ".pt2")


def program_kind(path: Path) -> str | None:
    """Return the kind of program that a file holds, or None. Opening one may run its code, so its name must say so."""
    names: list[str] = []
    with suppress(OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        if path.is_file():
            with zipfile.ZipFile(path) as archive:
                names = [name.rpartition("/")[2] for name in archive.namelist()]
    kind = next((kind for mark, kind in _MARKS.items() if mark in names), None)
    if kind and path.suffix.lower() not in _SUFFIXES:
        raise ModelError(
            f"{str(path)!r} is a {kind} program, which can run any code. If you trust it, give it a name that ends in "
            f"{'.pt2' if kind == EXPORTED else '.pt'}."
        )
    return kind
