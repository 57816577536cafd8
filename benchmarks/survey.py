"""Networks and layers at sizes that nobody chose: a seed draws them. Tune on some seeds, and report another."""

import math
import random
from dataclasses import replace
from functools import partial
from typing import Any

from benchmarks.cases import (
    CASES,
    DRAWN_LAYERS,
    NETWORKS,
    SURVEY,
    SURVEY_2D,
    SURVEY_TRANSFORMERS,
    TRAINING,
    Case,
    layer,
)

_LAYERS = 20
_LAYER_WORK = 1e10  # multiply-adds of a direct convolution, at which a peer takes about a tenth of a second
_MOST_LAYER_SIDE = 180


def _sizes(seed: int, name: str, least: int, most: int, step: int = 1, rank: int = 3) -> tuple[int, ...]:
    draw = random.Random(f"{seed} {name}")  # So one network's size does not depend on which others there are.
    return tuple(draw.randrange(least, most + 1, step) for _ in range(rank))


def networks(seed: int) -> list[Case]:
    """Each network gets a size that it accepts, at which the fastest peer takes seconds."""
    shape = partial(_sizes, seed)

    def known(name: str, *sides: int) -> Case:
        return _named(next(case for case in CASES if case.name == name), SURVEY, (1, 1, *shape(name, *sides)))

    def new(title: str, size: tuple[int, ...], maker: str, group: str = SURVEY, **options: Any) -> Case:
        return _named(Case(group, title, (), maker, options), group, (1, options.get("in_channels", 1), *size))

    def monai(name: str, size: tuple[int, ...], group: str = SURVEY, **options: Any) -> Case:
        return new(name, size, "monai", group, name=name, **{"spatial_dims": len(size), "in_channels": 1} | options)

    thick = (*shape("thick", 16, 32, 8, 1), *shape("fine", 160, 256, 32, 2))
    clip = (*shape("frames", 16, 48, 1, 1), *shape("frame", 100, 180, 1, 2))
    dynamic = {"kernel_size": [3] * 5, "strides": [1, 2, 2, 2, 2], "upsample_kernel_size": [2] * 4, "res_block": True}
    plain = {"channels": (16, 32, 64, 128, 256), "strides": (2, 2, 2, 2), "num_res_units": 2}
    tokens, swin = shape("UNETR", 64, 112, 16), shape("SwinUNETR", 64, 96, 32)
    return [
        known("meshnet5", 150, 230),
        known("meshnet11", 130, 200),
        known("meshnet21", 90, 140),
        known("mindgrab", 90, 130),
        known("deepbet", 160, 288, 32),
        known("nnU-Net", 96, 160, 32),
        new("nnU-Net-residual", shape("residual", 64, 128, 32), "NnUNet", blocks=(1, 3, 4, 6, 6, 6)),
        new("nnU-Net-anisotropic", thick, "NnUNet", flat_stages=2),
        known("BasicUNet", 80, 144, 16),
        known("SegResNet", 104, 184, 8),
        monai("UNet", shape("UNet", 160, 256, 16), out_channels=3, **plain),
        monai("DynUNet", shape("DynUNet", 80, 128, 16), out_channels=3, **dynamic),
        monai("AttentionUnet", shape("gates", 72, 128, 8), out_channels=3, channels=(24, 48, 96, 192), strides=[2] * 3),
        monai("HighResNet", shape("HighResNet", 50, 80), out_channels=3),
        monai("MedNeXt", shape("MedNeXt", 64, 112, 16), out_channels=3, kernel_size=3),
        new("video-ResNet", clip, "video_resnet", in_channels=3),
        monai("SwinUNETR", swin, SURVEY_TRANSFORMERS, out_channels=3),
        monai("UNETR", tokens, SURVEY_TRANSFORMERS, out_channels=3, img_size=tokens),
        monai("BasicUNet", shape("2-D", 800, 1600, 16, 2), SURVEY_2D),
    ]


def large_networks(seed: int) -> list[Case]:
    """The networks whose tensors dwarf all else, at 256³, and the U-Nets also at a drawn size of 160 to 192."""
    draw, cases = random.Random(f"{seed} large"), []
    for case in networks(seed):
        title, is_3d = case.name.rpartition("-")[0], len(case.shape) == 5
        is_u_net = is_3d and title in ("nnU-Net", "BasicUNet", "DynUNet")
        sizes = [tuple(draw.choice((160, 192)) for _ in range(3))] * is_u_net
        sizes += [(256,) * 3] * (is_u_net or title in ("meshnet11", "mindgrab"))
        cases += [_named(replace(case, name=title), NETWORKS, (1, 1, *size)) for size in sizes]
    return cases


def training_networks(seed: int) -> list[Case]:
    """Each network gets a batch and a patch at which PyTorch takes seconds for a step."""
    known = {case.name.rpartition("-")[0]: case for case in networks(seed) if len(case.shape) == 5}
    known["nnU-Net"] = Case(TRAINING, "", (), "planned_nnunet")
    known["nnU-Net-residual"] = Case(TRAINING, "", (), "planned_nnunet", {"blocks": (1, 3, 4, 6, 6)})
    known["VNet"] = Case(TRAINING, "", (), "monai", {"name": "VNet", "out_channels": 3})

    def drawn(name: str, batch: int, *sides: int) -> Case:
        size, case = _sizes(seed, f"training {name}", *sides), known[name]
        options = case.options | ({"img_size": size} if "img_size" in case.options else {})
        return _named(replace(case, name=f"step-{name}-{batch}of", options=options), TRAINING, (batch, 1, *size))

    return [
        drawn("nnU-Net", 2, 32, 64, 16),
        drawn("nnU-Net-residual", 2, 32, 64, 16),
        drawn("BasicUNet", 2, 36, 56),
        drawn("SegResNet", 2, 56, 88, 8),
        drawn("UNet", 2, 64, 112, 16),
        drawn("DynUNet", 2, 32, 64, 16),
        drawn("AttentionUnet", 2, 40, 56, 8),
        drawn("HighResNet", 1, 30, 44),
        drawn("VNet", 2, 32, 48, 16),
        drawn("MedNeXt", 1, 32, 64, 16),
        drawn("UNETR", 2, 48, 64, 16),
    ]


def _named(case: Case, group: str, shape: tuple[int, ...]) -> Case:
    return replace(case, group=group, name=f"{case.name}-{'x'.join(map(str, shape[2:]))}", shape=shape)


def layers(seed: int) -> list[Case]:
    """3×3×3 layers of 5 to 256 channels, evenly on a logarithmic scale. A side holds at least five dilations."""
    draw, cases = random.Random(seed), []
    for _ in range(_LAYERS):
        channels = round(5 * (256 / 5) ** draw.random())
        side = min((_LAYER_WORK / 27 / channels**2) ** (1 / 3), _MOST_LAYER_SIDE)
        size = tuple(math.ceil(side * draw.uniform(0.75, 1.3)) for _ in range(3))
        dilation = draw.choice([each for each in (1, 2, 4, 8, 16) if 5 * each <= min(size)])
        cases.append(layer(DRAWN_LAYERS, channels, channels, size, **{"dilation": dilation} if dilation > 1 else {}))
    return sorted(cases, key=lambda case: case.shape[1])
