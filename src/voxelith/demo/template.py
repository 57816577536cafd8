"""The demo's data: the MNI152 template (ICBM152 2009a) and its tissue maps, as nilearn ships them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from voxelith.api.settings import Settings
from voxelith.errors import extra
from voxelith.volumes.volume import Volume

TISSUES = ("background", "white matter", "grey matter")
SETTINGS = Settings(orient="RAS", spacing=1, scale="minmax", output="labels", label_names=TISSUES)

# Axial slices that training never sees. The template is left-right symmetric, so a hemisphere would not do.
HELD_OUT = slice(80, 104)


@dataclass(frozen=True)
class Template:
    scan: Volume  # with values from 0 to 1
    labels: NDArray[np.uint8]  # at each voxel, the index of the likeliest of TISSUES


def load_template() -> Template:
    with extra("demo"):
        from nilearn import datasets

    image = datasets.load_mni152_template(resolution=1)
    white = datasets.load_mni152_wm_template(resolution=1).get_fdata(dtype=np.float32)
    grey = datasets.load_mni152_gm_template(resolution=1).get_fdata(dtype=np.float32)
    labels = np.argmax([1 - white - grey, white, grey], axis=0).astype(np.uint8)
    return Template(Volume(image.get_fdata(dtype=np.float32), image.affine), labels)
