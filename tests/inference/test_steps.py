"""Several inputs, series, channels, and the steps before and after a network, through the command."""

import csv
import json
from pathlib import Path

import nibabel
import numpy as np
import pytest
import tifffile
import torch
import zarr
from scipy import ndimage
from torch import nn

import voxelith as vx
from tests.support.helpers import least_budget, normal, work_budget
from tests.support.scans import OBLIQUE, load, save_nifti, voxelith
from tests.support.scans import held_or_mapped as held_or_mapped
from tests.support.torch_models import assert_labels, by_torch, exported, seeded

pytestmark = pytest.mark.usefixtures("here")


def network(channels=1, classes=3):
    layers = nn.Conv3d(channels, 4, 3, padding=1), nn.Tanh(), nn.Conv3d(4, classes, 1)
    return exported(seeded(*layers), "model.onnx", (1, channels, 8, 8, 8))


def identity(channels=1):
    vx.Graph(vx.input("x", (1, channels, None, None, None)) * 1).save("model.onnx")


def standard(x):
    return (x - x.mean()) / x.std()


class Warp(nn.Module):
    """It moves an image by a flow that depends on it and on a second input of two channels."""

    def __init__(self):
        super().__init__()
        self.flow = seeded(nn.Conv3d(3, 3, 3, padding=1), nn.Tanh())

    def forward(self, moving, fixed):
        grid = self.flow(torch.cat([moving, fixed], 1)).permute(0, 2, 3, 4, 1)
        return nn.functional.grid_sample(moving, grid, align_corners=False)


@pytest.mark.thorough
def test_several_inputs_come_in_the_models_order(rng):
    module = exported(Warp(), "model.onnx", (1, 1, 8, 8, 8), (1, 2, 8, 8, 8))
    moving, fixed = normal(rng, 1, 20, 21, 22), normal(rng, 2, 20, 21, 22)
    save_nifti("moving.nii", moving[0]), save_nifti("fixed.nii", np.moveaxis(fixed, 0, -1))
    voxelith("run model.onnx moving.nii fixed.nii -o out.nii --scale none --scale zscore --scale zscore")
    want = by_torch(module, moving, np.stack(list(map(standard, fixed))))
    np.testing.assert_allclose(load("out.nii")[0], want[0], atol=2e-4)
    assert np.allclose(load("out.nii")[1], OBLIQUE)
    assert "'moving.nii'" in voxelith("run model.onnx moving.nii -o one.nii", 1)
    assert "channel(s)" in voxelith("run model.onnx fixed.nii moving.nii -o swapped.nii", 1)

    graph, want = vx.load("model.onnx"), by_torch(module, moving, fixed)
    budget = work_budget(least_budget(vx.predict, graph, [moving, fixed]))
    for got in (vx.predict(graph, [moving, fixed], memory=budget), vx.Predictor(graph)(moving[0], fixed)):
        np.testing.assert_allclose(got, want, atol=2e-4)


def test_each_channel_has_its_own_scale(rng):
    identity(3), save_nifti("scan.nii", volume := normal(rng, 5, 6, 7, 3) * 50)
    voxelith("convert model.onnx -o own.onnx --scale zscore --scale none --scale window:0,10")
    voxelith("run own.onnx scan.nii -o out.nii")
    want = [standard(volume[..., 0]), volume[..., 1], volume[..., 2].clip(0, 10) / 10]
    np.testing.assert_allclose(load("out.nii")[0], want, atol=1e-5)
    assert "--scale zscore\n  --scale none\n  --scale window:0,10" in voxelith("inspect own.onnx")
    assert "2 rules" in voxelith("run model.onnx scan.nii -o two.nii --scale zscore --scale minmax", 1)


@pytest.mark.parametrize("flags", ["", "--memory 2GB"])
@pytest.mark.usefixtures("held_or_mapped")
@pytest.mark.one_in(4)
def test_all_frames_keep_the_time_axis_and_its_step(rng, flags):
    module, series = network(), normal(rng, 6, 7, 8, 4) * np.arange(1, 5, dtype="f4")
    image = nibabel.Nifti1Image(series, OBLIQUE)
    image.header.set_xyzt_units("mm", "sec"), image.header.set_zooms((*image.header.get_zooms()[:3], 2.5))
    nibabel.save(image, "series.nii")
    run = f"run model.onnx series.nii --frame all --scale zscore {flags}"
    voxelith(f"{run} -o labels.nii --labels --report table.csv --preview first.png")
    voxelith(f"{run} -o raw.ome.zarr --report report.json")
    want = np.stack([by_torch(module, standard(series[None, ..., t])) for t in range(4)])
    labels = nibabel.load("labels.nii")
    assert_labels(np.moveaxis(np.asarray(labels.dataobj), 3, 0), want.swapaxes(0, 1))
    assert labels.header.get_zooms()[3] == 2.5 and labels.header.get_xyzt_units() == ("mm", "sec")
    np.testing.assert_allclose(zarr.open("raw.ome.zarr/0")[...], want, atol=1e-5)
    assert vx.read_volume("raw.ome.zarr", frame="all").time_step == 2.5
    counts = [np.sum(labels.dataobj[..., t] == label) for t in range(4) for label in range(3)]
    assert [
        int(row["voxels"]) for row in csv.DictReader(Path("table.csv").read_text("utf-8-sig").splitlines())
    ] == counts
    assert [each["voxels"] for each in json.loads(Path("report.json").read_text())["cases"][0]["labels"]] == counts


def test_progress_spans_a_series(rng):
    shares, module = [], network()
    series = vx.Volume(normal(rng, 3, 1, 6, 7, 8), OBLIQUE, time_step=2)
    got = vx.predict(vx.load("model.onnx"), series, progress=shares.append)
    np.testing.assert_allclose(got, [by_torch(module, frame) for frame in series.data], atol=1e-5)
    assert shares == sorted(shares) and {1 / 3, 2 / 3, 1} <= set(shares) and got.time_step == 2


def test_each_channel_of_an_image_comes_back_with_its_intensities_and_name(rng):
    module = exported(seeded(nn.AvgPool3d(3, 1, 1)), "model.onnx", (1, 1, 8, 8, 8))
    stack = np.stack([rng.integers(low, high, (5, 9, 10), "u2") for low, high in [(100, 900), (30000, 65535)]])
    scales = "--scale zscore --scale minmax"
    names = {"axes": "CZYX", "Channel": {"Name": ["DAPI", "µ & <b>"]}}
    tifffile.imwrite("cells.ome.tif", stack, metadata=names, photometric="minisblack")
    voxelith(f"run model.onnx cells.ome.tif -o out.ome.tif --channel each {scales} --unscale --dtype uint16")
    maps = [(stack[0].mean(), stack[0].std()), (int(stack[1].min()), int(np.ptp(stack[1])))]
    want = [
        by_torch(module, (x[None] - float(zero)) / unit)[0] * unit + zero
        for x, (zero, unit) in zip(stack, maps, strict=True)
    ]
    got = tifffile.imread("out.ome.tif")
    assert got.dtype == np.uint16 and abs(got - np.array(want)).max() < 0.51
    assert list(vx.read_volume("out.ome.tif").channel_names) == ["DAPI", "µ & <b>"]


def test_a_stored_dtype_goes_with_its_output(rng):
    network(), save_nifti("scan.nii", normal(rng, 4, 4, 4))
    voxelith("convert model.onnx -o own.onnx --labels --dtype uint16")
    voxelith("run own.onnx scan.nii -o labels.nii"), voxelith("run own.onnx scan.nii -o shares.nii --probabilities")
    assert (load("labels.nii")[0].dtype, load("shares.nii")[0].dtype) == (np.uint16, np.float32)


def test_the_holes_of_a_mask_are_not_filled():
    identity()
    mask = np.ones((5, 5, 5), bool)
    mask[2, 2, 2] = False
    got = vx.predict(
        vx.load("model.onnx"), np.ones((5, 5, 5)), "labels", mask=mask, fill_holes=True, label_values=[7, 1]
    )
    assert np.array_equal(got, np.where(mask, 1, 7))


def test_dtype_rounds_and_clips_values_but_never_labels(rng):
    identity(), save_nifti("scan.nii", np.array([-3, 0.4, 0.6, 254.6, 1e9, np.inf], "f4").reshape(1, 2, 3))
    voxelith("run model.onnx scan.nii -o out.zarr --dtype uint8")
    assert load("out.zarr")[0].ravel().tolist() == [0, 0, 1, 255, 255, 255]
    assert "too large" in voxelith("run model.onnx scan.nii -o half.npy --dtype float16", 1)
    assert "cannot hold" in voxelith("run model.onnx scan.nii -o a.nii --labels --label-values 0,300 --dtype uint8", 1)
    save_nifti("scan.nii", np.full((2, 2, 2), np.nan, "f4"))
    assert "has NaN" in voxelith("run model.onnx scan.nii -o b.nii --dtype int16", 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--unscale", "give --scale too"),
        ("--unscale --scale minmax --labels", "only to the output --raw"),
        ("--probabilities --dtype uint8", "would lose them"),
        ("--size 4,4", "slices of a 2-D network"),
        ("--fill-holes", "only to the output --labels"),
        ("--scale minmax --unscale", "has 2 channels and the result 3"),
        ("--channel each", "network of one channel"),
        ("--mask scan.nii", "one volume of one channel"),
        ("--mask other.nii", "the mask has 4 x 4 x 5"),
        ("--mask out.nii --overwrite", "would replace the mask"),
    ],
)
def test_what_cannot_apply_is_refused(rng, flags, words):
    network(2), save_nifti("scan.nii", normal(rng, 4, 4, 4, 2)), save_nifti("other.nii", normal(rng, 4, 4, 5))
    assert words in voxelith(f"run model.onnx scan.nii -o out.nii {flags}", 1)


@pytest.mark.usefixtures("held_or_mapped")
def test_crop_feeds_only_the_box_of_the_nonzero_voxels(rng):
    module, volume, box = network(2), np.zeros((2, 15, 16, 17), "f4"), np.s_[:, 2:11, 0:9, 5:17]
    volume[box] = normal(rng, 2, 9, 9, 12)
    volume[0, 2], volume[1, 10] = 0, 0
    save_nifti("scan.nii", np.moveaxis(volume, 0, -1))
    assert "9 x 9 x 12 voxels" in voxelith("run model.onnx scan.nii -o out.nii --crop nonzero --scale zscore")
    want = np.zeros((3, 15, 16, 17))
    want[box] = by_torch(module, list(map(standard, volume[box])))
    np.testing.assert_allclose(load("out.nii")[0], want, atol=1e-5)
    save_nifti("blank.nii", np.zeros((3, 4, 5, 2), "f4"))
    assert "3 x 4 x 5 voxels" in voxelith("run model.onnx blank.nii -o none.nii --crop nonzero")


def test_a_mask_applies_before_and_after_in_any_orientation(rng):
    module, volume, mask = network(), normal(rng, 9, 10, 11), np.zeros((9, 10, 11), "u1")
    mask[2:8, 1:7, 3:] = 7
    for folder in ("cases", "masks"):
        Path(folder).mkdir()
    save_nifti("cases/a.nii", volume), save_nifti("cases/b.nii", volume)
    vx.write_volume("masks/a.nrrd", vx.Volume(mask, OBLIQUE).turned([2, 0, 1], [1]))
    said = voxelith("run model.onnx cases -o out --mask masks --scale minmax --labels --label-values 9,1,2", 1)
    assert "has no masks with the name 'b'" in said
    fed = volume * (mask > 0)
    want = by_torch(module, (fed[None] - fed.min()) / np.ptp(fed))
    assert np.array_equal(load("out/a.nii")[0], np.array([9, 1, 2])[want.argmax(0) * (mask > 0)])
    got = vx.predict(vx.load("model.onnx"), volume, scale="minmax", mask=mask > 0)
    np.testing.assert_allclose(got, want * (mask > 0), atol=1e-5)


@pytest.mark.usefixtures("held_or_mapped")
def test_the_largest_components_are_kept_and_their_holes_filled(rng):
    identity(3)
    scores = ndimage.gaussian_filter(normal(rng, 30, 31, 32, 3), (1, 1, 1, 0)) + np.float32([0, 0.15, 0.02])
    save_nifti("scan.nii", scores)
    voxelith("run model.onnx scan.nii -o out.nii --labels --largest-component --fill-holes --report report.json")
    labels, want = scores.argmax(3), np.zeros((30, 31, 32), int)
    for label in (1, 2):
        parts, _ = ndimage.label(labels == label, np.ones((3, 3, 3)))
        want[parts == 1 + np.bincount(parts.ravel())[1:].argmax()] = label
    kept = want.copy()
    for label in (1, 2):
        want[ndimage.binary_fill_holes(kept == label) & (kept == 0)] = label
    assert np.array_equal(load("out.nii")[0], want) and (labels != kept).any() and (kept != want).any()
    counted = [each["voxels"] for each in json.loads(Path("report.json").read_text())["cases"][0]["labels"]]
    assert counted == np.bincount(want.ravel()).tolist()
