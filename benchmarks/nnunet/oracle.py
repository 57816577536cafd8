"""Results folders with random weights from nnU-Net's own networks, and the command that runs them in nnU-Net."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from nnunetv2.utilities.label_handling.label_handling import determine_num_input_channels
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager

from tests.support.nnunet_plans import write_json_files


def write_folder(root, name, plans, dataset, *, folds=(0,), mirror=None) -> Path:
    """Each checkpoint has what a trainer saves, the optimiser's state and a log of NumPy scalars included."""
    folder, manager = write_json_files(root, name, plans, dataset), PlansManager(plans)
    configuration, classes = manager.get_configuration(name), manager.get_label_manager(dataset).num_segmentation_heads
    channels = determine_num_input_channels(manager, configuration, dataset)
    for seed, fold in enumerate(folds):
        torch.manual_seed(seed)
        network = nnUNetTrainer.build_network_architecture(manager, configuration, channels, classes, True)
        for vector in (x for x in network.state_dict(keep_vars=True).values() if x.ndim == 1):
            vector.data += 0.2 * torch.rand_like(vector) - 0.1
        moments = {n: {"momentum_buffer": torch.zeros_like(x)} for n, x in enumerate(network.parameters())}
        checkpoint = {
            "network_weights": network.state_dict(),
            "optimizer_state": {"state": moments},
            "logging": {f"curve {n}": list(np.linspace(0, 1, 1000, dtype=np.float32)) for n in range(6)},
            "init_args": {"plans": plans, "configuration": name, "fold": fold, "device": torch.device("cuda")},
            "trainer_name": "nnUNetTrainer",
            "inference_allowed_mirroring_axes": mirror,
        }
        (folder / f"fold_{fold}").mkdir()
        torch.save(checkpoint, folder / f"fold_{fold}" / "checkpoint_final.pth")
    return folder


def predicting(folder: Path, cases: Path, results: Path, *more: object) -> tuple[list[str], dict[str, str]]:
    """Return the words and the environment of `nnUNetv2_predict` for all the folds of a folder.

    It runs in one process, which on a few cores is faster than its default, and takes less memory.
    """
    trainer, plans, configuration = folder.name.split("__")
    folds = sorted(path.name.removeprefix("fold_") for path in folder.glob("fold_*"))
    words = [Path(sys.executable).with_name("nnUNetv2_predict"), "-i", cases, "-o", results, "-d", folder.parent.name]
    words += ["-tr", trainer, "-p", plans, "-c", configuration, "-f", *folds, "-device", "cpu"]
    words += ["-npp", 0, "-nps", 0, "--disable_progress_bar", *more]
    return list(map(str, words)), dict(os.environ, nnUNet_results=str(folder.parent.parent))
