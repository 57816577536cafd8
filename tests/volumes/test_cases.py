"""The files of one case, against the channels and the inputs of a network."""

from pathlib import Path

import numpy as np
import pytest
import tifffile

import voxelith as vx
from tests.support.scans import distinct
from voxelith.volumes.arrays.scratch import MemoryOrScratch, Scratch
from voxelith.volumes.reading import read_case
from voxelith.volumes.stored import Reading

pytestmark = pytest.mark.usefixtures("here")

DATA = distinct((4, 4, 5, 6), "u2")


def read(names, channels=None, **options):
    return read_case(list(map(Path, names)), Reading(**options), MemoryOrScratch(Scratch(), lambda _: True), channels)


def save_parts(counts):
    """Files with so many channels each."""
    names = [f"{index}.zarr" for index in range(len(counts))]
    for name, part in zip(names, np.split(DATA, np.cumsum(counts)), strict=False):
        vx.write_volume(name, part)
    return names


@pytest.mark.parametrize("inputs", [(1, 3), (1, None), (None, 3)])
@pytest.mark.parametrize("counts", [(1, 3), (1, 1, 1, 1), (4,)])
def test_files_that_fit_several_inputs(inputs, counts):
    assert np.array_equal(read(save_parts(counts), inputs), DATA)


@pytest.mark.parametrize(
    ("inputs", "counts"),
    [((1, 3), (3, 1)), ((1, 3), (2, 2)), ((1, 3), (1, 2, 1)), ((1, 3), (1, 1, 1)), ((1, 3), (3,)), ((None,) * 2, (3,))],
)
def test_files_that_do_not_fit_several_inputs(inputs, counts):
    with pytest.raises(vx.VolumeError, match=rf"takes 2 inputs, with .* channel\(s\), but '0.zarr' has {counts[0]}"):
        read(save_parts(counts), inputs)


def test_each_channel_of_an_unnamed_axis():
    np.save("a.npy", DATA)
    with pytest.raises(vx.VolumeError, match=r"time or channels.*--frame all.*--channel each"):
        read(["a.npy"], 1)
    assert np.array_equal(read(["a.npy"], 1, channel="each"), DATA)
    assert np.array_equal(read(["a.npy"], 1, frame="all"), DATA[:, None])


@pytest.mark.parametrize(("option", "words"), [("frame", "or all"), ("channel", "or each")])
def test_another_word_is_refused(option, words):
    with pytest.raises(vx.ArgumentError, match=words):
        Reading(**{option: "every"})


def test_several_series_are_channels():
    vx.write_volume("a.ome.tif", vx.Volume(DATA[:, None], time_step=2, channel_names=["DAPI"]))
    np.save("b.npy", DATA[::-1])
    case = read(["b.npy", "a.ome.tif"], 2, frame="all")
    assert np.array_equal(case, np.stack([DATA[::-1], DATA], 1))
    assert (case.time_step, case.channel_names) == (2, ("", "DAPI"))
    np.save("short.npy", DATA[:3])
    vx.write_volume("slow.nii", vx.Volume(DATA[:, None], time_step=3))
    for name, words in {"short.npy": "has 3", "slow.nii": "has 4 that are 3 s apart"}.items():
        with pytest.raises(vx.VolumeError, match=f"same time points.*'{name}' {words}"):
            read(["a.ome.tif", name], frame="all")


def test_a_2d_array_is_one_slice():
    np.save("a.npy", DATA[0, 0])
    assert np.array_equal(volume := read(["a.npy"]), DATA[0, :1]) and not volume.geometry.is_scan
    np.save("line.npy", DATA[0, 0, 0])
    with pytest.raises(vx.VolumeError, match="needs three axes, or two for one slice"):
        read(["line.npy"])


def test_a_2d_image_with_channels():
    image = DATA[:3, 0]
    tifffile.imwrite("rgb.tif", np.moveaxis(image, 0, 2), photometric="rgb")
    for channels, options in [(3, {}), (1, {"channel": "each"}), (None, {"input_axes": "yxc"})]:
        assert np.array_equal(read(["rgb.tif"], channels, **options), image[:, None])
    with pytest.raises(vx.VolumeError, match="has no depth"):
        read(["rgb.tif"], 1)


def test_the_axes_of_a_scan_can_be_given():
    np.save("a.npy", DATA[0])
    assert read(["a.npy"], input_axes="ijk").geometry.is_scan and not read(["a.npy"], input_axes="zyx").geometry.is_scan
