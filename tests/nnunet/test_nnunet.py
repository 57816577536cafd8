"""The bridge in nnU-Net's own network and predictor."""

import copy
import time

import numpy as np
import pytest
import torch
from bridge import assert_all_convolutions_taken, assert_as_pytorch, assert_same_training
from dynamic_network_architectures.architectures.unet import PlainConvUNet
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
from scipy import ndimage

from voxelith.torch import accelerate

pytestmark = pytest.mark.filterwarnings("error::voxelith.FallbackWarning")


def network(widths, deep_supervision):
    stages, nn = len(widths), torch.nn
    parts = {"norm_op": nn.InstanceNorm3d, "norm_op_kwargs": {"affine": True}, "conv_bias": True}
    parts |= {"nonlin": nn.LeakyReLU, "nonlin_kwargs": {"inplace": True}, "deep_supervision": deep_supervision}
    module = PlainConvUNet(1, stages, widths, nn.Conv3d, 3, [1] + [2] * (stages - 1), 2, 3, 2, **parts)
    return module.apply(module.initialize)


def test_outputs_gradients_and_twenty_steps():
    torch.manual_seed(0)
    x = torch.randn(2, 1, 32, 32, 32)
    fast = assert_as_pytorch(network([8, 16, 32, 32], deep_supervision=True), x)
    assert assert_all_convolutions_taken(fast, x).regions == 1
    assert_same_training(fast, x)
    fast.decoder.deep_supervision = False
    assert fast(x).shape == (2, 3, 32, 32, 32)


def test_two_folds_with_mirroring():
    torch.manual_seed(0)
    folds = [network([32, 64, 128, 256], deep_supervision=False) for _ in range(2)]
    configuration = {
        "architecture": {},
        "patch_size": [48] * 3,
        "spacing": [1.0] * 3,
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
    image = ndimage.gaussian_filter(np.random.default_rng(0).random((1, 48, 48, 64), np.float32), 2)

    def predict(title):
        start = time.perf_counter()
        found = predictor.predict_single_npy_array(image, {"spacing": [1.0] * 3}, save_or_return_probabilities=True)
        print(f"{title}: {time.perf_counter() - start:.1f} s")
        return found

    want, chances = predict("PyTorch")
    predictor.network = accelerate(predictor.network)
    for title in ("Voxelith, first scan", "Voxelith, second scan"):
        labels, own = predict(title)
        print(f"{(labels != want).sum()} of {want.size} labels differ")
        # nnU-Net sums scores in float16, so rounding can settle a tie in its last place either way.
        second, first = np.sort(chances, 0)[-2:]
        assert np.array_equal(labels[first - second > 2e-3], want[first - second > 2e-3])
        assert len(np.unique(labels)) == 3 and abs(own - chances).max() < 2e-3
