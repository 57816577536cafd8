"""Finds the files of a results folder that make up a model."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from voxelith.errors import ModelError
from voxelith.formats.files import blaming, read_bytes
from voxelith.formats.model_cache import digest_files
from voxelith.formats.nnunet.plans import Plans
from voxelith.formats.options import LoadOptions
from voxelith.formats.pytorch.checkpoint import Checkpoint, open_checkpoint
from voxelith.runtime.remembering import remembered

_FINAL, _POSTPROCESSING, _MOST_JSON_BYTES = "checkpoint_final.pth", "postprocessing.json", 1 << 26


def is_results_folder(path: Path) -> bool:
    return any((path / name).is_file() for name in ("plans.json", "dataset.json")) and any(path.glob("fold_*"))


class Training(NamedTuple):
    """What a checkpoint says beside its weights."""

    trainer: str
    configuration: str
    mirror_axes: list[int]

    @staticmethod
    def of(checkpoint: Checkpoint) -> Training:
        match checkpoint.contents:
            case {"trainer_name": str(trainer), "init_args": {"configuration": str(name)}, "network_weights": dict()}:
                axes = checkpoint.contents.get("inference_allowed_mirroring_axes") or ()
                if isinstance(axes, tuple | list) and all(type(axis) is int and 0 <= axis < 3 for axis in axes):
                    return Training(trainer, name, list(axes))
        raise ModelError(
            "it is not a checkpoint of nnU-Net v2, which names its trainer, configuration and mirror axes."
        )


@dataclass(frozen=True)
class ResultsFolder:
    """One configuration's folder, with the checkpoint of each fold that is to be used."""

    path: Path
    checkpoints: dict[str, Path]
    postprocessing: Path | None

    @staticmethod
    def of(path: Path, options: LoadOptions) -> ResultsFolder:
        with blaming(f"Cannot use the results folder {str(path)!r}"):
            try:
                found = _checkpoints(path, options)
                return ResultsFolder(path, found, _postprocessing(path, list(found)) if options.postprocess else None)
            except OSError as error:
                raise ModelError(f"{error.filename!r} cannot be read: {error.strerror}.") from error

    @property
    def files(self) -> list[Path]:
        described = self.path / "plans.json", self.path / "dataset.json", self.postprocessing
        return [*filter(None, described), *self.checkpoints.values()]

    def training(self) -> Training:
        """Return how the first fold was trained."""
        with self.opened(next(iter(self.checkpoints))) as checkpoint:
            return Training.of(checkpoint)

    def plans(self, configuration: str) -> Plans:
        with self.blamed():
            return Plans(read_json(self.path / "plans.json"), read_json(self.path / "dataset.json"), configuration)

    def blamed(self) -> AbstractContextManager[None]:
        return blaming(f"Cannot use the results folder {str(self.path)!r}")

    @contextmanager
    def opened(self, fold: str) -> Iterator[Checkpoint]:
        with blaming(f"Cannot use {str(path := self.checkpoints[fold])!r}"), open_checkpoint(path) as checkpoint:
            yield checkpoint


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_bytes(path, _MOST_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{str(path)!r} is not JSON, or is truncated: {error}.") from error


def stages_of(path: Path, options: LoadOptions) -> tuple[list[ResultsFolder], str | None]:
    """Return a folder and, for a cascade, the one of its earlier stage; and the name of that model in the caches."""
    digests = [digest_files((last := ResultsFolder.of(path, options)).files)]

    def earlier_stage() -> str | None:
        plans = last.plans((training := last.training()).configuration)
        return plans.earlier_stage and f"{training.trainer}__{plans.name}__{plans.earlier_stage}"

    stages = [last]
    if name := remembered(digests[0] and f"earlier stage of {digests[0]}", earlier_stage):
        if Path(name).name != name or not is_results_folder(beside := path.resolve().parent / name):
            raise ModelError(
                f"{str(path)!r} is the last stage of a cascade, which takes the labels of an earlier one. Put the "
                f"folder of that stage, {name!r}, beside it."
            )
        stages.append(ResultsFolder.of(beside, options._replace(postprocess=False)))
        digests.append(digest_files(stages[1].files))
    return stages, f"{digests} {[list(stage.checkpoints) for stage in stages]}" if all(digests) else None


def _checkpoints(path: Path, options: LoadOptions) -> dict[str, Path]:
    """Without a choice, those of the numbered folds, as in nnU-Net, or else that of fold_all."""
    for name in (name for name in ("plans.json", "dataset.json") if not (path / name).is_file()):
        raise ModelError(f"it has no {name}.")
    there = {folder.name.removeprefix("fold_"): folder for folder in path.glob("fold_*") if folder.is_dir()}
    numbered = sorted(filter(str.isdecimal, there), key=int)
    folds = options.folds or numbered or ["all"]
    for fold in (fold for fold in folds if fold not in there):
        raise ModelError(f"it has no fold_{fold}. Its folds are: {', '.join(sorted(there)) or 'none'}.")
    names = {fold: sorted(file.name for file in there[fold].glob("[!.]*.pth")) for fold in folds}
    kinds = {name for own in names.values() for name in own}
    name = options.checkpoint or (min(kinds) if len(kinds) == 1 else _FINAL)
    name = f"{name}.pth" if f"{name}.pth" in kinds else name
    for fold in (fold for fold in folds if not (there[fold] / name).is_file()):
        others = f", but {' and '.join(names[fold])}" * bool(names[fold])
        raise ModelError(f"fold_{fold} has no {name}{others}. --checkpoint names another, and --folds picks the folds.")
    return {fold: there[fold] / name for fold in folds}


def _postprocessing(path: Path, folds: list[str]) -> Path:
    """Return the file that lies beside the plans, or else in the results of a cross-validation."""
    crossed = sorted(path.glob(f"crossval_results_folds_*/{_POSTPROCESSING}"))
    of_these_folds = path / f"crossval_results_folds_{'_'.join(folds)}" / _POSTPROCESSING
    for file in filter(Path.is_file, [path / _POSTPROCESSING, of_these_folds, *crossed[: len(crossed) == 1]]):
        return file
    if crossed:
        raise ModelError(
            f"it has {len(crossed)} cross-validations. Copy the {_POSTPROCESSING} of one beside plans.json."
        )
    raise ModelError(f"it has no {_POSTPROCESSING} for --postprocess. nnUNetv2_find_best_configuration writes that.")
