"""HDF5 datasets, through h5py. They are read as they are sliced."""

from pathlib import Path
from typing import Any

import h5py

from voxelith.errors import VolumeError
from voxelith.storage.scratch import Room
from voxelith.volumes.stored import Reading, Stored, choose, named_axes


def read(path: Path, reading: Reading, _: Room) -> Stored:
    found: list[Any] = []
    h5py.File(path, "r").visititems(lambda _, item: found.append(item))
    volumes = [item for item in found if isinstance(item, h5py.Dataset) and item.ndim >= 3]
    if not volumes:
        raise VolumeError("holds no dataset of three or more axes")
    images = [((item.name[1:], item.name), f"{item.dtype} {item.shape}", item) for item in volumes]
    dataset = choose(images, reading.series, "datasets")
    micrometres = dataset.attrs.get("element_size_um", ())  # as Fiji and ilastik write it
    steps = {axis: float(step) / 1e3 for axis, step in zip("zyx", micrometres, strict=False)}
    return Stored(dataset, named_axes([axis.label for axis in dataset.dims]), steps=steps)
