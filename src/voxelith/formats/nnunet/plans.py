"""Turns plans.json and dataset.json into settings and the description of a network.

nnU-Net indexes a scan (k, j, i), and then permutes the axes by `transpose_forward`. Its spacing, patch and mirror axes
all count in that order. Of the settings, the window and the mirror axes do too, but the spacing counts along (i, j, k).
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from voxelith.errors import ModelError

_TIFF, _IMAGES = "Tiff3DIO", "NaturalImage2DIO"
_READERS = ("SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient", _TIFF, _IMAGES)
_SCALES = {"NoNormalization": "none", "RescaleTo01Normalization": "minmax", "RGBTo01Normalization": "rgb"}
_INTERPOLATIONS = {0: "nearest", 1: "linear", 3: "cubic"}
_COARSE_AXIS: dict[Any, str] = {None: "auto", True: "always", False: "never"}
# What nnU-Net's resampler takes for an argument that the plans leave out.
_RESAMPLER = {
    "is_seg": False,
    "order": 3,
    "order_z": 0,
    "force_separate_z": False,
    "separate_z_anisotropy_threshold": 3,
}
_LEAST_DEVIATION = 1e-8


def refusal(what: str) -> ModelError:
    return ModelError(
        f"Voxelith cannot reproduce {what}. nnU-Net's own predictor can still run on Voxelith's kernels, through the "
        "PyTorch bridge: predictor.network = voxelith.torch.accelerate(predictor.network)."
    )


def one_known(role: str, name: Any, known: Collection[Any]) -> Any:
    if name not in known:
        raise refusal(f"the {role} {name!r}")
    return name


class _Required(dict[str, Any]):
    """A JSON object whose missing keys are errors that name the file."""

    def __init__(self, file: str, entries: Any) -> None:
        if not isinstance(entries, dict):
            raise ModelError(f"{file} has {type(entries).__name__} in place of an object.")
        super().__init__(entries)
        self._file = file

    def __missing__(self, key: str) -> Any:
        raise ModelError(f"{self._file} lacks {key!r}.")

    def listed(self, key: str, kind: Any, *lengths: int) -> list[Any]:
        """Return a list that must have one of these lengths, and entries of this type."""
        if not (
            isinstance(found := self[key], list) and len(found) in lengths and all(isinstance(x, kind) for x in found)
        ):
            wanted = f"{' or '.join(map(str, lengths))} {'names' if kind is str else 'numbers'}"
            raise ModelError(f"in {self._file}, {key} must be a list of {wanted}, unlike {found!r}.")
        return found

    def part(self, key: str) -> _Required:
        return _Required(self._file, self[key])


class Plans:
    """One configuration of the plans, for one data set. The network takes so many `channels` and gives `classes`."""

    def __init__(self, plans: Any, dataset: Any, configuration: str) -> None:
        self._plans, self._dataset = _Required("plans.json", plans), _Required("dataset.json", dataset)
        self._own = _inherited(self._plans.part("configurations"), configuration)
        one_known("preprocessor", self._own["preprocessor_name"], ["DefaultPreprocessor"])
        one_known("label manager", self._plans.get("label_manager", "LabelManager"), ["LabelManager"])
        self.rank = len(self._own.listed("patch_size", int, 2, 3))
        self.earlier_stage: str | None = self._own.get("previous_stage")
        self._scans = len(self._dataset.part("modality" if "modality" in self._dataset else "channel_names"))
        self.name = self._plans["plans_name"] if self.earlier_stage else None  # It is part of that stage's folder's.
        self._labels, count = _label_settings(self._dataset)
        self.channels = self._scans + (count - 1) * bool(self.earlier_stage)
        self.classes = len(self._labels["label_names"]) - (self._labels["activation"] == "sigmoid")

    def architecture(self) -> tuple[str, Mapping[str, Any]]:
        """Return the name of the network's class, and its arguments."""
        if "architecture" in (own := self._own):
            return own.part("architecture")["network_class_name"], own.part("architecture").part("arch_kwargs")
        # Up to version 2.2, the plans held only the sizes.
        kind, depths = own["UNet_class_name"], own["n_conv_per_stage_encoder"]
        first, most = own["UNet_base_num_features"], own["unet_max_num_features"]
        return kind, {
            "n_stages": len(depths),
            "features_per_stage": [min(first << min(stage, 32), most) for stage in range(len(depths))],
            "kernel_sizes": own["conv_kernel_sizes"],
            "strides": own["pool_op_kernel_sizes"],
            "n_conv_per_stage" if kind == "PlainConvUNet" else "n_blocks_per_stage": depths,
            "n_conv_per_stage_decoder": own["n_conv_per_stage_decoder"],
            "conv_op": f"torch.nn.Conv{self.rank}d",
            "conv_bias": True,
            "norm_op": f"torch.nn.InstanceNorm{self.rank}d",
            "norm_op_kwargs": {"affine": True},
            "nonlin": "torch.nn.LeakyReLU",
        }

    def settings(self) -> dict[str, Any]:
        """Return the settings, but for the mirror axes, which a checkpoint holds."""
        reader = one_known("reader", self._plans["image_reader_writer"], _READERS)
        forward, backward = (self._plans.listed(f"transpose_{way}", int, 3) for way in ("forward", "backward"))
        if sorted(forward) != [0, 1, 2] or [forward.index(axis) for axis in range(3)] != backward:
            raise ModelError("in plans.json, transpose_backward does not undo transpose_forward.")
        axes = "".join("kji"[axis] for axis in forward)
        spacing = [
            step
            for _, step in sorted(
                zip(axes[-self.rank :], self._own.listed("spacing", int | float, self.rank), strict=True)
            )
        ]
        if reader == _IMAGES and spacing != [1, 1]:  # Its images all have that spacing, whatever their files say.
            raise refusal(f"the reader {reader!r} with the spacing {spacing}")
        return {
            "convention": "nnunet-tiff" if reader == _TIFF else "nnunet",
            "orient": "RAS" if reader.endswith("WithReorient") else None,
            "crop": "nonzero",
            "scale": [self._scale(channel) for channel in range(self._scans)],
            **({} if reader == _IMAGES else {"spacing": spacing, **self._resampling()}),
            "axes": axes,
            "slice_axis": axes[0] if self.rank == 2 else None,
            "window": self._own["patch_size"],
            "overlap": 0.5,
            "blend": "gaussian",
            "output": "labels",
            **self._labels,
        }

    def _scale(self, channel: int) -> str:
        if (scheme := self._own.listed("normalization_schemes", str, self._scans)[channel]) == "ZScoreNormalization":
            return "zscore:nonzero" if self._own.listed("use_mask_for_norm", int, self._scans)[channel] else "zscore"
        if scheme != "CTNormalization":
            return _SCALES[one_known("normalisation", scheme, _SCALES)]
        found = self._plans.part("foreground_intensity_properties_per_channel").part(str(channel))
        low, high, mean, deviation = (
            float(found[key]) for key in ("percentile_00_5", "percentile_99_5", "mean", "std")
        )
        return f"window:{low},{high},{mean},{max(deviation, _LEAST_DEVIATION)}"

    def _resampling(self) -> dict[str, Any]:
        """The scan may be interpolated in any of three ways. Scores and an earlier stage's labels must be linearly."""
        data = _RESAMPLER | self._own.part("resampling_fn_data_kwargs")
        for kind in ("data", "probabilities", *["seg"] * bool(self.earlier_stage)):
            one_known("resampler", self._own[f"resampling_fn_{kind}"], ["resample_data_or_seg_to_shape"])
            wanted = _RESAMPLER | {"force_separate_z": data["force_separate_z"], "is_seg": kind == "seg", "order": 1}
            for key, value in (_RESAMPLER | self._own.part(f"resampling_fn_{kind}_kwargs")).items():
                known = _INTERPOLATIONS if (kind, key) == ("data", "order") else [wanted[key]] if key in wanted else []
                if value not in known:
                    raise refusal(f"the resampler with {key}={value!r} in resampling_fn_{kind}_kwargs")
        found = {"interpolation": _INTERPOLATIONS[data["order"]], "coarse_axis": _COARSE_AXIS[data["force_separate_z"]]}
        return found | {"restore": "scores"}


def _inherited(configurations: _Required, name: str) -> _Required:
    """Return a configuration with what it inherits. A key of its own replaces its parent's whole."""
    lineage = [name]
    while (parent := configurations.part(lineage[-1]).get("inherits_from")) is not None:
        if parent in lineage:
            raise ModelError(f"in plans.json, the configuration {parent!r} inherits from itself.")
        lineage.append(parent)
    merged = {key: value for each in reversed(lineage) for key, value in configurations[each].items()}
    return _Required(f"the configuration {name!r} of plans.json", merged)


def _label_settings(dataset: _Required) -> tuple[dict[str, Any], int]:
    """Return the settings for labels, and the number of labels with the background.

    A region is a set of labels. It has a sigmoid of its own, and is painted as the value in `regions_class_order`.
    """
    given = {name: own if isinstance(own, list) else [own] for name, own in dataset.part("labels").items()}
    if not all(str(value).isdecimal() for values in given.values() for value in values):
        raise ModelError('the labels of dataset.json must lead from names to numbers, as {"background": 0} does.')
    groups = {name: list(map(int, values)) for name, values in given.items() if name != "ignore"}
    values = sorted({value for group in groups.values() for value in group})
    if groups.get("background") != [0] or values != list(range(len(values))):
        raise ModelError(
            f"the labels of dataset.json must count from 'background' at 0 without a gap, unlike {values}."
        )
    if all(len(group) == 1 for group in groups.values()):
        names = [" + ".join(name for name, group in groups.items() if group == [value]) for value in values]
        return {"activation": "softmax", "label_names": names}, len(values)
    regions = [name for name, group in groups.items() if any(group)]
    if len(order := dataset["regions_class_order"]) != len(regions):
        raise ModelError(f"dataset.json has {len(regions)} regions, and {len(order)} entries in regions_class_order.")
    painted = {"label_values": [0, *map(int, order)], "label_names": ["background", *regions]}
    return {"activation": "sigmoid", **painted}, len(values)


def postprocessing_groups(recorded: Any) -> list[list[int]]:
    """Return the groups of labels that keep only their largest component, in order, from postprocessing.json."""

    def flattened(labels: Any) -> list[int]:
        return [value for each in labels for value in flattened(each)] if isinstance(labels, list) else [int(labels)]

    found, groups = _Required("postprocessing.json", recorded), []
    for name, arguments in zip(found["postprocessing_fns"], found["postprocessing_kwargs"], strict=True):
        one_known("post-processing", name, ["remove_all_but_largest_component_from_segmentation"])
        one_known("post-processing with the background", arguments.get("background_label", 0), [0])
        groups.append(flattened(arguments["labels_or_regions"]))
    return groups
