"""Results folders give the labels of `nnUNetv2_predict`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from dynamic_network_architectures import architectures
from dynamic_network_architectures.architectures import unet
from nnunetv2.inference.predict_from_raw_data import predict_entry_point
from nnunetv2.postprocessing import remove_connected_components as postprocessing
from scipy import ndimage
from scipy.spatial.transform import Rotation

import voxelith as vx
from benchmarks.nnunet.oracle import predicting, write_folder
from tests.support.nnunet_plans import architecture, configuration, dataset, in_old_style, phantom, plans, resampling
from tests.support.scans import voxelith

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("ignore:Detected old nnU-Net plans")]

LEAST_EQUAL = 0.995  # of the foreground. nnU-Net sums in float16, which settles near-ties either way.
REGIONS = {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3}
MANY = {"background": 0} | {f"organ {value}": value for value in range(1, 20)}
FLAT = {"kernel_sizes": [[1, 3, 3], [3, 3, 3], [3, 3, 3]], "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]]}
TURNED = np.array([[0, 0, -1], [1, 0, 0], [0, -1, 0]]) @ Rotation.from_rotvec([0.1, -0.2, 0.15]).as_matrix()
BATCH_NORM = {"norm_op": "torch.nn.modules.batchnorm.BatchNorm3d", "nonlin": "torch.nn.ReLU", "conv_bias": False}
DROPOUT = {"dropout_op": "torch.nn.Dropout3d", "dropout_op_kwargs": {"p": 0.5}}


@pytest.fixture
def by_nnunet(monkeypatch):
    """The command's own function, which spares each test the import of PyTorch."""

    def run(folder, cases, results, *more):
        words, environment = predicting(folder, cases, results, *more)
        monkeypatch.setattr("sys.argv", words)
        monkeypatch.setenv("nnUNet_results", environment["nnUNet_results"])
        predict_entry_point()

    return run


def save_case(name, channels=1, shape=(41, 35, 33), spacing=(1, 1.2, 1.5), turn=None, ending=".nii.gz", as_bytes=False):
    Path("cases").mkdir(exist_ok=True)
    affine = nibabel.affines.from_matvec((np.eye(3) if turn is None else turn) * spacing, [5, -7, 9])
    for channel in range(channels):
        voxels, path = phantom(shape, channel), f"cases/{name}_{channel:04}{ending}"
        voxels = voxels.clip(0, 255).astype(np.uint8) if as_bytes else voxels
        if ending == ".tif":  # nnU-Net ignores the spacing in the file.
            stated = {"unit": "um", "axes": "ZYX"[shape[2] == 1 :]}
            tifffile.imwrite(path, voxels.T.squeeze(), imagej=True, resolution=(2, 2), metadata=stated)
        elif ending == ".nii.gz":
            nibabel.save(nibabel.Nifti1Image(voxels, affine), path)
        else:
            image = SimpleITK.GetImageFromArray(voxels.T)
            image.SetSpacing(spacing)
            SimpleITK.WriteImage(image, path)


def read(path):
    return np.asarray(vx.read_volume(path))


def assert_same_labels(ours="ours", theirs="theirs"):
    names = sorted(path.name for path in Path(theirs).iterdir() if path.suffix not in (".json", ".npz", ".pkl"))
    assert names and sorted(path.name for path in Path(ours).iterdir()) == names
    for name in names:
        got, want = read(Path(ours, name)), read(Path(theirs, name))
        assert got.dtype == want.dtype and len(np.unique(want)) > 1
        assert np.mean((got == want)[(got > 0) | (want > 0)]) >= LEAST_EQUAL, name


def variant(own=None, *, name="3d_fullres", planned=None, data=None, cases=({},), **training):
    return own or configuration(), name, planned or {}, data or {}, cases, training


VARIANTS = {
    "two folds and mirroring": variant(folds=(0, 1), mirror=(0, 1, 2)),
    "fold_all and two mirror axes": variant(folds=["all"], mirror=(0, 1)),
    "no resampling, and a scan smaller than the patch": variant(
        configuration((48, 24, 64), (1.5, 1.25, 1)), cases=[{"spacing": (1, 1.25, 1.5)}]
    ),
    "residual encoder": variant(configuration(architecture=architecture(residual=True))),
    "residual encoder with a stem and flat kernels": variant(
        configuration(architecture=architecture(residual=True, stem_channels=6, **FLAT))
    ),
    "batch norm, ReLU and dropout": variant(configuration(architecture=architecture(**BATCH_NORM, **DROPOUT))),
    "the activation first": variant(configuration(architecture=architecture(nonlin_first=True))),
    "old plans": variant(in_old_style(configuration())),
    "old plans of a residual encoder": variant(in_old_style(configuration(architecture=architecture(residual=True)))),
    "3d_lowres": variant(configuration((16, 16, 16), (2, 2, 2)), name="3d_lowres"),
    "2d": variant(configuration((24, 20), (0.9, 1.4)), name="2d", mirror=(0, 1), cases=[{}, {"spacing": (1, 1, 5)}]),
    "2d, transposed": variant(configuration((24, 20), (0.9, 1.4)), name="2d", planned={"transpose": (1, 2, 0)}),
    "every normalisation": variant(
        configuration(schemes=["CT", "ZScore", "No", "RescaleTo01"]), data={"channels": 4}, cases=[{"channels": 4}]
    ),
    "normalisation in the mask": variant(
        configuration(schemes=["ZScore", "CT"], masked=True), data={"channels": 2}, cases=[{"channels": 2}]
    ),
    "RGB": variant(
        configuration(schemes=["RGBTo01"] * 3), data={"channels": 3}, cases=[{"channels": 3, "as_bytes": 1}]
    ),
    "coarse axes": variant(
        configuration((8, 24, 20), (4, 1, 1), architecture=architecture(**FLAT)),
        cases=[{}, *({"spacing": mm} for mm in [(1, 1.1, 5), (0.8, 0.8, 8), (5, 1, 1), (1, 1, 3), (4, 4, 1)])],
    ),
    "a coarse axis never": variant(configuration(**resampling(force_separate_z=False)), cases=[{"spacing": (1, 1, 5)}]),
    "a coarse axis always": variant(configuration(**resampling(force_separate_z=True))),
    "linear resampling": variant(configuration(**resampling(1))),
    "nearest resampling": variant(configuration(**resampling(0))),
    "sizes that round from a half": variant(
        configuration(spacing=(1, 1, 1)),
        cases=[{"spacing": (1.5,) * 3, "turn": TURNED, "shape": (n,) * 3} for n in (27, 29)],
    ),
    **{f"transposed {order}": variant(planned={"transpose": order}, mirror=(0,)) for order in [(2, 0, 1), (1, 0, 2)]},
    **{
        reader: variant(planned={"reader": reader, "transpose": (1, 2, 0)}, cases=[{}, {"turn": TURNED}])
        for reader in ("SimpleITKIO", "SimpleITKIOWithReorient", "NibabelIO", "NibabelIOWithReorient")
    },
    "NRRD": variant(data={"ending": ".nrrd"}, cases=[{"ending": ".nrrd"}]),
    "MHA": variant(data={"ending": ".mha"}, cases=[{"ending": ".mha"}]),
    "NaturalImage2DIO": variant(
        configuration((24, 20), (1, 1)),
        name="2d",
        planned={"reader": "NaturalImage2DIO"},
        data={"ending": ".tif"},
        cases=[{"ending": ".tif", "shape": (61, 47, 1)}],
    ),
    "regions": variant(data={"labels": REGIONS, "regions_class_order": [2, 1, 3]}, folds=(0, 1)),
    "regions and an ignore label": variant(data={"labels": REGIONS | {"ignore": 4}, "regions_class_order": [1, 2, 3]}),
    "an ignore label": variant(data={"labels": {"background": 0, "b": 2, "a": 1, "ignore": 3}}),
    "more classes than features": variant(data={"labels": MANY}, folds=(0, 1)),
}


@pytest.mark.parametrize("title", VARIANTS)
def test_a_variant_with_random_weights(title, tmp_path, by_nnunet, monkeypatch):
    # Old plans name a module that has moved. nnU-Net would search for it by importing torchvision, among others.
    monkeypatch.setitem(sys.modules, f"{unet.__package__}.residual_unet", unet)
    monkeypatch.setattr(architectures, "residual_unet", unet, raising=False)
    own, name, planned, data, cases, training = VARIANTS[title]
    folder = write_folder(tmp_path, name, plans({name: own}, **planned), dataset(**data), **training)
    for number, case in enumerate(cases):
        save_case(f"case{number}", **case)
    by_nnunet(folder, "cases", "theirs")
    voxelith(f"run {folder} cases -o ours")
    assert_same_labels()


def test_tiff_with_and_without_a_spacing_beside_it(tmp_path, by_nnunet):
    folder = write_folder(tmp_path, "3d", plans({"3d": configuration()}, "Tiff3DIO"), dataset(ending=".tif"))
    for name in ("stated", "plain"):
        save_case(name, ending=".tif")
    Path("cases/stated.json").write_text('{"spacing": [2, 0.8, 1]}')
    by_nnunet(folder, "cases", "theirs")
    voxelith(f"run {folder} cases -o ours")
    assert_same_labels()


@pytest.mark.parametrize("data", [{}, {"labels": REGIONS, "regions_class_order": [1, 2, 3]}], ids=["labels", "regions"])
def test_the_cascade_and_inheritance(tmp_path, by_nnunet, data):
    configurations = {
        "3d_fullres": configuration(spacing=(0.75, 2.4, 0.9)),
        "3d_lowres": {"inherits_from": "3d_fullres", "spacing": [2, 2, 2], "next_stage": "3d_cascade_fullres"},
        "3d_cascade_fullres": {"inherits_from": "3d_fullres", "previous_stage": "3d_lowres"},
    }
    first, second = (
        write_folder(tmp_path, name, plans(configurations, transpose=(2, 0, 1)), dataset(**data), mirror=(1,))
        for name in ("3d_lowres", "3d_cascade_fullres")
    )
    save_case("case")
    by_nnunet(first, "cases", "their_first")
    voxelith(f"run {first} cases -o our_first")
    assert_same_labels("our_first", "their_first")
    # A random network magnifies the few ties of the first stage, so both second stages start from the same labels.
    by_nnunet(second, "cases", "theirs", "-prev_stage_predictions", "our_first")
    voxelith(f"run {second} cases -o ours")
    assert_same_labels()


def test_the_options(tmp_path, by_nnunet):
    folder = write_folder(tmp_path, "3d", plans({"3d": configuration()}), dataset(), folds=range(3), mirror=(0, 1, 2))
    (folder / "fold_1" / "checkpoint_final.pth").rename(folder / "fold_1" / "checkpoint_best.pth")
    shutil.copy(folder / "fold_0" / "checkpoint_final.pth", folder / "fold_2" / "checkpoint_best.pth")
    save_case("case")
    more = "-f", 1, 2, "-chk", "checkpoint_best.pth", "--disable_tta", "-step_size", 0.7, "--save_probabilities"
    by_nnunet(folder, "cases", "theirs", *more)
    flags = "--folds 1,2 --checkpoint checkpoint_best.pth --mirror none --overlap 0.3"
    voxelith(f"run {folder} cases -o ours {flags}")
    assert_same_labels()
    voxelith(f"run {folder} cases -o chances {flags} --probabilities")
    errors = abs(read("chances/case.nii.gz") - np.load("theirs/case.npz")["probabilities"].transpose(0, 3, 2, 1))
    assert np.quantile(errors, 0.99) < 2e-3  # float16 has too few digits in the volume's corners.


def test_postprocessing(tmp_path):
    folder = write_folder(tmp_path, "3d", plans({"3d": configuration()}), dataset(labels=MANY))
    function = postprocessing.remove_all_but_largest_component_from_segmentation
    arguments = [{"labels_or_regions": labels} for labels in ([1, 2, 3, 4, 5, 6], (6, 7), *range(1, 20, 2))]
    recorded = {"postprocessing_fns": [function.__name__] * len(arguments), "postprocessing_kwargs": arguments}
    (crossed := folder / "crossval_results_folds_0").mkdir()
    (crossed / "postprocessing.json").write_text(json.dumps(recorded))
    save_case("case")
    voxelith(f"run {folder} cases -o plain")
    voxelith(f"run {folder} cases -o ours --postprocess")
    plain = read("plain/case.nii.gz")
    want = postprocessing.apply_postprocessing(plain, [function] * len(arguments), arguments)
    assert np.array_equal(read("ours/case.nii.gz"), want) and (want != plain).any()


def copy_differently(source, destination, number, order):
    """Each case gets another spacing, some with a coarse axis, and has its axes turned and flipped."""
    rng, image = np.random.default_rng(number), nibabel.load(source)
    wanted = rng.uniform(0.6, 1.5, 3) if number % 3 else np.roll([0.7, 0.7, 2.4], number // 3)
    voxels = ndimage.zoom(np.asarray(image.dataobj), 1 / wanted, order=order, mode="nearest", grid_mode=True)
    image = nibabel.Nifti1Image(voxels, image.affine @ np.diag([*np.divide(image.shape, voxels.shape), 1]))
    turn = np.stack([rng.permutation(3), rng.choice([-1, 1], 3)], 1)
    nibabel.save(image.as_reoriented(turn) if number % 2 else image, destination)


def mean_dice(results, truths):
    pairs = [(read(Path(results, path.name)), read(path)) for path in Path(truths).iterdir()]
    return np.mean(
        [2 * np.sum((a == n) & (b == n)) / (np.sum(a == n) + np.sum(b == n)) for a, b in pairs for n in (1, 2)]
    )


@pytest.mark.parametrize("are_copies", [False, True], ids=["as they are", "other spacings and orientations"])
def test_the_twenty_hippocampus_scans(corpus, are_copies):
    (folder,), scans, truths = (
        (corpus / "nnunet").glob("*/*"),
        *(corpus / "hippocampus" / x for x in ("imagesTs", "labelsTs")),
    )
    if are_copies:
        for old, order in ((scans, 1), (truths, 0)):
            Path(old.name).mkdir()
            for number, path in enumerate(sorted(old.iterdir())):
                copy_differently(path, Path(old.name, path.name), number, order)
        scans, truths = Path(scans.name), Path(truths.name)
    words, environment = predicting(folder, scans, "theirs")
    subprocess.run(words, env=environment, check=True)
    voxelith(f"run {folder} {scans} -o ours")
    assert_same_labels()
    ours, theirs = mean_dice("ours", truths), mean_dice("theirs", truths)
    print(f"Mean Dice {ours:.4f}, and nnU-Net's {theirs:.4f}")
    assert abs(ours - theirs) <= 0.002 and (are_copies or ours > 0.86)
