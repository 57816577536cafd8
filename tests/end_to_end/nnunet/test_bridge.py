"""The bridge in nnU-Net's own network and predictor."""

import numpy as np
import pytest
import torch

from benchmarks.networks import planned_nnunet
from benchmarks.nnunet.bridge import predict, two_folds
from tests.support.bridge import assert_all_convolutions_taken, assert_as_pytorch, assert_same_training
from voxelith.torch import accelerate

pytestmark = pytest.mark.filterwarnings("error::voxelith.FallbackWarning")


def test_outputs_gradients_and_twenty_steps():
    torch.manual_seed(0)
    x = torch.randn(2, 1, 32, 32, 32)
    fast = assert_as_pytorch(planned_nnunet([8, 16, 32, 32]), x)
    assert assert_all_convolutions_taken(fast, x).regions == 1
    assert_same_training(fast, x)
    fast.decoder.deep_supervision = False
    assert fast(x).shape == (2, 3, 32, 32, 32)


def test_two_folds_with_mirroring():
    predictor, shape = two_folds([16, 32, 64], patch=32), (32, 32, 48)
    want, chances = predict(predictor, shape)
    predictor.network = accelerate(predictor.network)
    # nnU-Net sums scores in float16, so rounding can settle a tie in its last place either way.
    second, first = np.sort(chances, 0)[-2:]
    for _ in range(2):
        labels, own = predict(predictor, shape)
        assert np.array_equal(labels[first - second > 2e-3], want[first - second > 2e-3])
        assert len(np.unique(labels)) == 3 and abs(own - chances).max() < 2e-3
