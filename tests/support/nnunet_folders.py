"""Results folders of a small plain U-Net, for tests that have PyTorch but not nnU-Net."""

from pathlib import Path

import nibabel
import numpy as np
import torch
from torch.nn import functional

from tests.support import nnunet_plans as described

WIDTHS = (4, 6)
SMALL = described.configuration((8, 12, 10), architecture=described.architecture(WIDTHS))


def random_weights(seed=0, channels=1, classes=3):
    """Return a state dict with the names that nnU-Net gives a U-Net of two stages."""
    (narrow, wide), generator = WIDTHS, torch.Generator().manual_seed(seed)
    convolutions = {
        "encoder.stages.0.0.convs.0": (narrow, channels),
        "encoder.stages.0.0.convs.1": (narrow, narrow),
        "encoder.stages.1.0.convs.0": (wide, narrow),
        "encoder.stages.1.0.convs.1": (wide, wide),
        "decoder.stages.0.convs.0": (narrow, 2 * narrow),
        "decoder.stages.0.convs.1": (narrow, narrow),
    }
    shapes = {"decoder.transpconvs.0.weight": (wide, narrow, 2, 2, 2), "decoder.transpconvs.0.bias": (narrow,)}
    for name, shape in convolutions.items():
        shapes[f"{name}.conv.weight"] = (*shape, 3, 3, 3)
        shapes |= {f"{name}.{role}": shape[:1] for role in ("conv.bias", "norm.weight", "norm.bias")}
    weights = {name: torch.randn(shape, generator=generator) / 2 for name, shape in shapes.items()}
    weights |= {name: x / 4 + name.endswith("weight") for name, x in weights.items() if ".norm." in name}
    # The features are about alike, so no class wins everywhere if each one's weights sum to 0.
    head, bias = torch.randn(classes, narrow, 1, 1, 1, generator=generator), torch.randn(classes, generator=generator)
    return weights | {"decoder.seg_layers.0.weight": head - head.mean(1, True), "decoder.seg_layers.0.bias": bias / 50}


def by_pytorch(weights, x):
    def pair(name):
        return weights[f"{name}.weight"].double(), weights[f"{name}.bias"].double()

    def stage(x, name, stride):
        for index, step in enumerate((stride, 1)):
            x = functional.conv3d(x, *pair(f"{name}.convs.{index}.conv"), step, 1)
            x = functional.leaky_relu(functional.instance_norm(x, None, None, *pair(f"{name}.convs.{index}.norm")))
        return x

    skip = stage(torch.tensor(x).double(), "encoder.stages.0.0", 1)
    up = functional.conv_transpose3d(stage(skip, "encoder.stages.1.0", 2), *pair("decoder.transpconvs.0"), 2)
    return functional.conv3d(
        stage(torch.cat([up, skip], 1), "decoder.stages.0", 1), *pair("decoder.seg_layers.0")
    ).numpy()


def save_checkpoint(path, weights, name="3d", **changes):
    path.parent.mkdir(exist_ok=True)
    contents = {
        "network_weights": weights,
        "optimizer_state": {"state": {0: {"momentum_buffer": torch.full([64], 7.0)}}},
        "logging": {"losses": [np.float32(0.5), np.float64(0.25)]},
        "init_args": {"configuration": name, "device": torch.device("cuda")},
        "trainer_name": "nnUNetTrainer",
        "inference_allowed_mirroring_axes": (0, 2),
    }
    torch.save(contents | changes, path)


def save_folder(own=SMALL, *, name="3d", folds=(0, 1), plans=None, dataset=None, channels=1, classes=3):
    """Write a folder below the working one, and return it."""
    labels = described.LABELS if classes == 3 else {"background": 0} | {f"organ {n}": n for n in range(1, classes)}
    plans, dataset = plans or described.plans({name: own}), dataset or described.dataset(channels, labels)
    folder = described.write_json_files(Path(), name, plans, dataset)
    for seed, fold in enumerate(folds):
        save_checkpoint(folder / f"fold_{fold}" / "checkpoint_final.pth", random_weights(seed, channels, classes), name)
    return folder


def save_cascade():
    """Write both stages, and return their folders."""
    stages = {"low": SMALL | {"spacing": [2, 2, 2]}, "cascade": SMALL | {"previous_stage": "low"}}
    same = {"plans": described.plans(stages), "dataset": described.dataset()}
    return save_folder(name="low", **same), save_folder(name="cascade", channels=3, **same)


def save_scan(name="scan.nii.gz", shape=(21, 19, 17), spacing=(1, 1.2, 1.5), seed=0):
    Path(name).parent.mkdir(exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(described.phantom(shape, seed), np.diag([*spacing, 1])), name)
    return name
