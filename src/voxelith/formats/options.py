"""The options with which a model is opened."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple

from voxelith.arguments import AnyPath, as_path, flag, is_sequence
from voxelith.errors import ArgumentError


class LoadOptions(NamedTuple):
    """Those of `vx.load`, by the same names."""

    params: Path | None = None
    any_size: bool = False
    folds: tuple[str, ...] | None = None
    checkpoint: str | None = None
    postprocess: bool = False

    @staticmethod
    def parse(params: AnyPath | None, any_size: bool, folds: Any, checkpoint: Any, postprocess: bool) -> LoadOptions:
        if checkpoint is not None and not (isinstance(checkpoint, str) and Path(checkpoint).name == checkpoint != ""):
            raise ArgumentError(
                f"checkpoint takes the name of a file in each fold, such as checkpoint_best.pth, not {checkpoint!r}."
            )
        return LoadOptions(
            None if params is None else as_path("load", params),
            flag("load", "any_size", any_size),
            None if folds is None else _folds(folds),
            checkpoint,
            flag("load", "postprocess", postprocess),
        )

    def check_none_is_for_folders(self, model: str) -> None:
        for name in ("folds", "checkpoint", "postprocess"):
            if getattr(self, name):
                raise ArgumentError(f"--{name} is for an nnU-Net results folder, and {model} is not one.")


def _folds(given: Any) -> tuple[str, ...]:
    names = [str(name).strip() for name in (given if is_sequence(given) else str(given).split(","))]
    if not names or not all(name == "all" or name.isdecimal() for name in names) or len(set(names)) < len(names):
        raise ArgumentError(f"folds takes different numbers, as in 0,1, or the word all for fold_all, not {given!r}.")
    return tuple(names)
