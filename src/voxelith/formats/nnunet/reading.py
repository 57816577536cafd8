"""From a results folder to a graph with its metadata, as an ONNX file of the same model would give them."""

import json
from collections.abc import Sequence
from typing import Any

from voxelith import ir
from voxelith.errors import ModelError
from voxelith.formats import metadata
from voxelith.formats.common import checked_graph
from voxelith.formats.files import blaming
from voxelith.formats.nnunet.folder import ResultsFolder, read_json
from voxelith.formats.nnunet.network import Fold, UNet, averaged
from voxelith.formats.nnunet.plans import Plans, postprocessing_groups, refusal
from voxelith.formats.pytorch.checkpoint import Checkpoint
from voxelith.functional.values import Value, input


def read_stages(stages: Sequence[ResultsFolder]) -> tuple[ir.Graph, dict[str, str]]:
    inputs, outputs, recorded = zip(*map(_read_stage, stages, ("", metadata.EARLIER)), strict=True)
    with blaming(f"Cannot use the results folder {str(stages[0].path)!r}"):
        return checked_graph(outputs, inputs), {key: text for own in recorded for key, text in own.items()}


def _read_stage(folder: ResultsFolder, prefix: str) -> tuple[Value, Value, dict[str, str]]:
    folds: list[Fold] = []
    for fold in folder.checkpoints:
        with folder.opened(fold) as checkpoint:
            plans = folder.plans(checkpoint)
            if not folds:
                x = input(f"{prefix}scan", (None, plans.channels, *[None] * plans.rank))
                first = plans.configuration, _mirror_axes(checkpoint, plans)
            if (plans.configuration, _mirror_axes(checkpoint, plans)) != first:
                raise ModelError("it has another configuration or other mirror axes than the first fold.")
            folds.append(UNet(plans, checkpoint, f"{prefix}fold_{fold}.").build(x))
    with blaming(f"Cannot use the results folder {str(folder.path)!r}"):
        if prefix and plans.earlier_stage:
            raise refusal("a cascade of more than two stages")
        settings: dict[str, Any] = {"version": 3, **plans.settings(), "mirror": first[1] or None}
        if folder.postprocessing:
            settings["largest_of"] = postprocessing_groups(read_json(folder.postprocessing))
    recorded = {metadata.SETTINGS: json.dumps(settings), metadata.FOLDS: ",".join(folder.checkpoints)}
    return x, averaged(folds, prefix), {prefix + key: text for key, text in recorded.items()}


def _mirror_axes(checkpoint: Checkpoint, plans: Plans) -> list[int]:
    axes = checkpoint.contents.get("inference_allowed_mirroring_axes") or ()
    if not isinstance(axes, tuple | list) or not all(type(axis) is int and 0 <= axis < plans.rank for axis in axes):
        raise ModelError(f"its mirror axes are not numbers from 0 to {plans.rank - 1}.")
    return list(axes)
