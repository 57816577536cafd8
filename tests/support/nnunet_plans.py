"""The JSON files of an nnU-Net results folder, with small defaults that a test changes, and a scan to run it on."""

import json

import numpy as np
from scipy import ndimage

LABELS = {"background": 0, "liver": 1, "tumour": 2}
_CT = {"mean": 60.0, "std": 150.0, "percentile_00_5": -300.0, "percentile_99_5": 350.0}


def architecture(widths=(8, 16, 16), rank=3, residual=False, **changes):
    stages, kind = len(widths), "ResidualEncoderUNet" if residual else "PlainConvUNet"
    arguments = {
        "n_stages": stages,
        "features_per_stage": list(widths),
        "conv_op": f"torch.nn.modules.conv.Conv{rank}d",
        "kernel_sizes": [[3] * rank] * stages,
        "strides": [[1] * rank] + [[2] * rank] * (stages - 1),
        "n_blocks_per_stage" if residual else "n_conv_per_stage": [2] * stages,
        "n_conv_per_stage_decoder": [1 if residual else 2] * (stages - 1),
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{rank}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    return {
        "network_class_name": f"dynamic_network_architectures.architectures.unet.{kind}",
        "arch_kwargs": arguments | changes,
        "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
    }


def resampling(order=3, **changes):
    found = {}
    for kind, own in {"data": order, "seg": 1, "probabilities": 1}.items():
        arguments = {"is_seg": kind == "seg", "order": own, "order_z": 0, "force_separate_z": None}
        found[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        found[f"resampling_fn_{kind}_kwargs"] = arguments | changes
    return found


def configuration(patch=(16, 24, 20), spacing=(1.3, 1.1, 0.9), schemes=("ZScore",), masked=False, **changes):
    own = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": list(patch),
        "spacing": list(spacing),
        "normalization_schemes": [f"{scheme}Normalization" for scheme in schemes],
        "use_mask_for_norm": [masked] * len(schemes),
        "architecture": architecture(rank=len(patch)),
    }
    return own | resampling() | changes


def in_old_style(own):
    """Return a configuration as nnU-Net wrote it up to version 2.2."""
    arguments, rest = own["architecture"]["arch_kwargs"], {k: v for k, v in own.items() if k != "architecture"}
    return rest | {
        "UNet_class_name": own["architecture"]["network_class_name"].rpartition(".")[2],
        "UNet_base_num_features": arguments["features_per_stage"][0],
        "unet_max_num_features": arguments["features_per_stage"][-1],
        "n_conv_per_stage_encoder": arguments.get("n_conv_per_stage") or arguments["n_blocks_per_stage"],
        "n_conv_per_stage_decoder": arguments["n_conv_per_stage_decoder"],
        "num_pool_per_axis": [sum(n > 1 for n in axis) for axis in zip(*arguments["strides"], strict=True)],
        "pool_op_kernel_sizes": arguments["strides"],
        "conv_kernel_sizes": arguments["kernel_sizes"],
    }


def plans(configurations, reader="SimpleITKIO", transpose=(0, 1, 2), **changes):
    return {
        "dataset_name": "Dataset900_Test",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": reader,
        "transpose_forward": list(transpose),
        "transpose_backward": [list(transpose).index(axis) for axis in range(3)],
        "configurations": configurations,
        "label_manager": "LabelManager",
        "foreground_intensity_properties_per_channel": {str(channel): _CT for channel in range(5)},
    } | changes


def dataset(channels=1, labels=LABELS, ending=".nii.gz", **changes):
    names = {str(channel): f"channel {channel}" for channel in range(channels)}
    return {"channel_names": names, "labels": labels, "numTraining": 1, "file_ending": ending} | changes


def write_json_files(root, name, plans, dataset, trainer="nnUNetTrainer"):
    """Make the folder of one configuration under a root of results, and return it."""
    folder = root / plans["dataset_name"] / f"{trainer}__{plans['plans_name']}__{name}"
    folder.mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(dataset))
    return folder


def phantom(shape, seed=0):
    """Smooth noise in an ellipsoid with a hole, and 0 around it, as in a skull-stripped scan."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).standard_normal(shape), 1.5)
    radius = sum(x**2 for x in np.ix_(*(np.linspace(-1.1, 1.25, n) * (n > 1) for n in shape)))
    return np.float32((100 + 150 * noise / noise.std()) * ((radius > 0.05) & (radius < 1)))
