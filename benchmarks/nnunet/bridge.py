"""nnU-Net's own predictor, from array to labels, with and without `accelerate`."""

import copy
import time

import numpy as np
import torch
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy import ndimage

from benchmarks.networks import planned_nnunet
from benchmarks.tables import heading, line
from voxelith.torch import accelerate

_SPACING = [1.0] * 3


def two_folds(widths: list[int], patch: int) -> nnUNetPredictor:
    """With random weights, three classes, and mirroring along all axes."""
    torch.manual_seed(0)
    folds = [planned_nnunet(widths, deep_supervision=False) for _ in range(2)]
    configuration = {
        "architecture": {},
        "patch_size": [patch] * 3,
        "spacing": _SPACING,
        "preprocessor_name": "DefaultPreprocessor",
        "normalization_schemes": ["ZScoreNormalization"],
        "use_mask_for_norm": [False],
    }
    for kind in ("data", "seg", "probabilities"):
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{kind}_kwargs"] = {"is_seg": kind == "seg"}
    plans = {"configurations": {"3d": configuration}, "foreground_intensity_properties_per_channel": {"0": {}}}
    plans = PlansManager(plans | {"transpose_forward": [0, 1, 2], "transpose_backward": [0, 1, 2]})
    dataset = {"channel_names": {"0": "T1"}, "labels": {"background": 0, "a": 1, "b": 2}}
    predictor = nnUNetPredictor(use_mirroring=True, device=torch.device("cpu"), allow_tqdm=False)
    weights = [fold.state_dict() for fold in folds]
    predictor.manual_initialization(
        copy.deepcopy(folds[0]), plans, plans.get_configuration("3d"), weights, dataset, "nnUNetTrainer", (0, 1, 2)
    )
    return predictor


def predict(predictor: nnUNetPredictor, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The labels and probabilities of smooth noise."""
    image = ndimage.gaussian_filter(np.random.default_rng(0).random((1, *shape), np.float32), 2)
    return predictor.predict_single_npy_array(image, {"spacing": _SPACING}, save_or_return_probabilities=True)


def report() -> None:
    predictor, rows = two_folds([32, 64, 128, 256, 320], 64), []

    def measure(name: str) -> None:
        start, (labels, _) = time.perf_counter(), predict(predictor, (64, 64, 96))
        rows.append((name, time.perf_counter() - start, labels))

    measure("PyTorch")
    plain = predictor.network
    predictor.network = copy.deepcopy(plain).to(memory_format=torch.channels_last_3d)
    measure("PyTorch, channels last")
    predictor.network = accelerate(plain)
    measure("Voxelith, first scan")
    measure("Voxelith, second scan")
    heading("engine", "seconds", "equal labels")
    for name, seconds, labels in rows:
        line(name, f"{seconds:.1f}", f"{np.mean(labels == rows[0][2]):.4%}")
