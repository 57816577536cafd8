"""MONAI's networks, unchanged, and the code that they are used in."""

import copy
import subprocess
import sys

import pytest
import torch
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from monai.networks import nets

from tests.support.bridge import assert_all_convolutions_taken, assert_as_pytorch, assert_same_training, without_kinks
from tests.support.helpers import thorough
from voxelith.torch import accelerate, explain

pytestmark = pytest.mark.filterwarnings("error::voxelith.FallbackWarning")

# Unlike a ReLU's, its derivative has no jump, so an input that rounds to the other side of 0 changes no gradient.
ELU = ("elu", {"inplace": True})

HIGH_RES = [
    {"name": "first", "n_features": 4, "kernel_size": 3},
    *({"name": "residual", "n_features": width, "kernels": (3, 3), "repeat": 1} for width in (4, 8)),
    *({"name": "last", "n_features": 8, "kernel_size": 1} for _ in range(2)),
]
NETWORKS = {
    "UNet": (lambda: nets.UNet(3, 1, 2, (8, 16, 32), (2, 2), num_res_units=1), 16),
    "BasicUNet": (lambda: without_kinks(nets.BasicUNet(features=[8] * 6)), 32),
    "DynUNet": (lambda: nets.DynUNet(3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, [8] * 4, deep_supervision=True), 16),
    "SegResNet": (lambda: nets.SegResNet(blocks_down=(1, 1, 1), blocks_up=(1, 1), dropout_prob=0.2, act=ELU), 16),
    "VNet": (nets.VNet, 32),
    "HighResNet": (lambda: nets.HighResNet(acti_type=ELU, layer_params=HIGH_RES), 10),
    "UNETR": (lambda: nets.UNETR(1, 2, 32, feature_size=2, hidden_size=16, mlp_dim=24, num_heads=2), 32),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("name", ["UNet", *map(thorough, list(NETWORKS)[1:])])
def test_outputs_gradients_and_twenty_steps(name):
    make, size = NETWORKS[name]
    x = torch.randn(1, 1, size, size, size)
    fast = assert_as_pytorch(make(), x)
    coverage = assert_all_convolutions_taken(fast, x)
    # DynUNet keeps its heads on the module, where a caller may ask for their gradients.
    assert (coverage.regions, coverage.left) == (1 + (name == "DynUNet"), []), str(coverage)
    assert_same_training(fast, x)


@pytest.mark.thorough
def test_a_transformer_with_shifted_windows():
    module, x = (
        nets.SwinUNETR(1, 2, depths=(1, 1, 1, 1), num_heads=(1,) * 4, feature_size=12, spatial_dims=2),
        torch.randn(1, 1, 64, 64),
    )
    coverage = assert_all_convolutions_taken(assert_as_pytorch(without_kinks(module), x), x)
    assert not {"linear", "matmul", "softmax", "roll"} & {each.operation for each in coverage.left}, str(coverage)


@pytest.mark.thorough
def test_sliding_windows_of_a_meta_tensor():
    module = NETWORKS["UNet"][0]().eval()
    x, fast = MetaTensor(torch.randn(1, 1, 20, 16, 30), affine=2 * torch.eye(4), meta={"who": "x"}), accelerate(module)
    with torch.no_grad():
        got, want = (sliding_window_inference(x, 16, 4, each, mode="gaussian") for each in (fast, module))
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        y, coverage = fast(part := x[..., :16, :, :16]), explain(fast, part)
        compiled = torch.compile(module, backend="voxelith")(part)
    assert (coverage.regions, coverage.left) == (1, [])
    for each in (y, compiled):
        assert type(each) is MetaTensor and each.meta["who"] == "x" and torch.equal(each.affine, x.affine)
        torch.testing.assert_close(each, module(part), rtol=1e-4, atol=1e-4)


TWO_PROCESSES = """
import copy, os, sys, torch, warnings
from torch import distributed, nn
import voxelith.torch

warnings.simplefilter("error", voxelith.FallbackWarning)
os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
distributed.init_process_group("gloo", "file://" + sys.argv[1], rank=(rank := int(sys.argv[2])), world_size=2)
torch.manual_seed(rank)
layers = nn.Conv3d(1, 112, 3), nn.BatchNorm3d(112), nn.Tanh(), nn.Conv3d(112, 112, 3), nn.Tanh(), nn.Conv3d(112, 2, 1)
module, x, found = nn.Sequential(*layers), torch.randn(2, 1, 7, 7, 7), []
for each in (voxelith.torch.accelerate(copy.deepcopy(module)), module):
    shared = nn.parallel.DistributedDataParallel(each, bucket_cap_mb=1)  # Dynamo cuts its graph at each bucket.
    optimiser = torch.optim.SGD(shared.parameters(), 0.1)
    for _ in range(3):
        optimiser.zero_grad()
        shared(x).square().mean().backward()
        optimiser.step()
    found.append((each.state_dict(), voxelith.torch.explain(shared, x).convolutions))
torch.testing.assert_close(found[0][0], found[1][0], rtol=1e-4, atol=1e-5)
print(found[0][1], found[0][0]["3.weight"].sum().item())
distributed.destroy_process_group()
"""


@pytest.mark.thorough
def test_distributed_data_parallel(tmp_path):
    command = [sys.executable, "-c", TWO_PROCESSES, tmp_path / "meeting"]
    processes = [subprocess.Popen([*command, rank], stdout=subprocess.PIPE, text=True) for rank in "01"]
    try:
        first, second = (process.communicate(timeout=300)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert first == second and first.startswith("3 ")


def test_training_twice_gives_the_same_bits():
    module, x, found = NETWORKS["UNet"][0](), torch.randn(1, 1, 16, 16, 16), []
    fast, start, threads = accelerate(module), copy.deepcopy(module.state_dict()), torch.get_num_threads()
    for count in (1, threads):
        torch.set_num_threads(count)
        fast.load_state_dict(start)
        optimiser = torch.optim.AdamW(fast.parameters())
        for _ in range(5):
            optimiser.zero_grad()
            fast(x).backward(x.repeat(1, 2, 1, 1, 1))
            optimiser.step()
        found.append(copy.deepcopy(fast.state_dict()))
    assert all(torch.equal(found[0][name], found[1][name]) for name in start)
