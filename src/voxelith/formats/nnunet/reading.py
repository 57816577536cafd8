"""From a results folder to a graph with its metadata, as an ONNX file of the same model would give them."""

import json
from collections.abc import Sequence
from typing import Any

from voxelith import ir
from voxelith.errors import ModelError
from voxelith.formats import metadata
from voxelith.formats.common import checked_graph
from voxelith.formats.nnunet.folder import ResultsFolder, Training, read_json
from voxelith.formats.nnunet.network import Fold, UNet, averaged
from voxelith.formats.nnunet.plans import postprocessing_groups, refusal
from voxelith.functional.values import Value, input


def read_stages(stages: Sequence[ResultsFolder]) -> tuple[ir.Graph, dict[str, str]]:
    inputs, outputs, recorded = zip(*map(_read_stage, stages, ("", metadata.EARLIER)), strict=True)
    with stages[0].blamed():
        return checked_graph(outputs, inputs), {key: text for own in recorded for key, text in own.items()}


def _read_stage(folder: ResultsFolder, prefix: str) -> tuple[Value, Value, dict[str, str]]:
    plans = folder.plans((training := folder.training()).configuration)
    with folder.blamed():
        if prefix and plans.earlier_stage:
            raise refusal("a cascade of more than two stages")
        settings: dict[str, Any] = {"version": 3, **plans.settings(), "mirror": training.mirror_axes or None}
        if folder.postprocessing:
            settings["largest_of"] = postprocessing_groups(read_json(folder.postprocessing))
        network = UNet(plans)
    x, folds = input(f"{prefix}scan", (None, plans.channels, *[None] * plans.rank)), list[Fold]()
    for fold in folder.checkpoints:
        with folder.opened(fold) as checkpoint:
            if Training.of(checkpoint)[1:] != training[1:]:
                raise ModelError("it has another configuration or other mirror axes than the first fold.")
            folds.append(network.build(x, checkpoint, f"{prefix}fold_{fold}."))
    recorded = {metadata.SETTINGS: json.dumps(settings), metadata.FOLDS: ",".join(folder.checkpoints)}
    return x, averaged(folds, prefix), {prefix + key: text for key, text in recorded.items()}
