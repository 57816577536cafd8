"""Results folders as models. `end_to_end/nnunet` compares their labels with nnU-Net's own."""

import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import voxelith as vx
from tests.support import nnunet_plans as described
from tests.support.helpers import normal, relative_error
from tests.support.nnunet_folders import (
    SMALL,
    WIDTHS,
    by_pytorch,
    random_weights,
    save_cascade,
    save_checkpoint,
    save_folder,
    save_scan,
)
from tests.support.scans import voxelith

pytestmark = pytest.mark.usefixtures("here")


def read(name):
    return np.asarray(vx.read_volume(name))


@pytest.mark.parametrize(("folds", "seeds"), [(None, [0, 1, 2]), ("10,2", [1, 2]), (2, [1]), ("all", [3])])
@pytest.mark.parametrize("classes", [3, 20])
def test_the_graph_is_the_mean_of_the_folds(rng, folds, seeds, classes):
    folder, x = save_folder(folds=(0, 2, 10, "all"), classes=classes), normal(rng, 2, 1, 6, 8, 10)
    want = np.mean([by_pytorch(random_weights(seed, classes=classes), x) for seed in seeds], 0)
    assert relative_error(vx.load(folder, folds=folds)(x), want) < 1e-5


def test_the_settings():
    plans = described.plans(
        {"3d": SMALL | {"normalization_schemes": ["CTNormalization"]}}, "NibabelIOWithReorient", (2, 0, 1)
    )
    assert vx.load(save_folder(plans=plans)).settings == vx.Settings(
        convention="nnunet",
        orient="RAS",
        crop="nonzero",
        scale="window:-300,350,60,150",
        spacing=(1.3, 0.9, 1.1),
        interpolation="cubic",
        coarse_axis="auto",
        axes="ikj",
        window=(8, 12, 10),
        overlap=0.5,
        blend="gaussian",
        mirror=(0, 2),
        output="labels",
        activation="softmax",
        restore="scores",
        label_names=["background", "liver", "tumour"],
    )


def test_the_only_fold_and_the_only_checkpoint_need_no_flag():
    folder = save_folder(folds=["all"])
    (folder / "fold_all" / "checkpoint_final.pth").rename(best := folder / "fold_all" / "checkpoint_best.pth")
    (folder / "fold_all" / "._checkpoint_final.pth").touch()
    assert vx.load(folder).parameters
    shutil.copy(best, folder / "fold_all" / "checkpoint_latest.pth")
    with pytest.raises(vx.ModelError, match=r"no checkpoint_final\.pth, but checkpoint_best\.pth and .*--checkpoint"):
        vx.load(folder)
    assert vx.load(folder, checkpoint="checkpoint_best").parameters


@pytest.mark.parametrize("is_cascade", [False, True])
@pytest.mark.one_in(2)
def test_every_way_in_gives_the_same_labels(is_cascade):
    folder, scan = save_cascade()[1] if is_cascade else save_folder(), save_scan()
    said = voxelith(f"run {folder} {scan} -o labels.nii.gz --report report.json")
    assert "windows x 4 mirrors x 2 folds = " in said and said.count("Plan:") == 1 + is_cascade
    want, volume = read("labels.nii.gz"), vx.read_volume(scan)
    assert len(np.unique(want)) == 3 and "tumour" in Path("report.json").read_text()
    voxelith(f"convert {folder} -o one.onnx")
    assert "x 2 folds" in voxelith(f"run one.onnx {scan} -o converted.nii.gz")
    assert np.array_equal(read("converted.nii.gz"), want)
    assert np.array_equal(vx.predict(vx.load(folder), volume), want)
    shares = []
    assert np.array_equal(vx.Predictor(folder, progress=shares.append)(volume), want)
    assert shares == sorted(shares) and shares[-1] == pytest.approx(1)
    assert np.array_equal(pickle.loads(pickle.dumps(vx.Predictor(folder, folds=[0, 1])))(volume), want)
    assert not np.array_equal(vx.Predictor(folder, folds=[1])(volume), want)
    report = json.loads(voxelith(f"inspect {folder} --json --folds 1"))
    assert report["planned_for"]["scan"][2:] == [8, 12, 10] and report["settings"]["convention"] == "nnunet"


def test_options_reach_both_stages_of_a_cascade():
    folder, flags = save_cascade()[1], "--mirror none --overlap 0 --blend constant --orient RAS --nan 0"
    volume = vx.read_volume(save_scan())
    vx.write_volume(
        "turned.nii", vx.Volume(np.where(volume.data, volume.data, np.nan), volume.affine).turned([0, 1, 2], [0, 1])
    )
    assert "mirrors" not in voxelith(f"run {folder} scan.nii.gz -o want.nii {flags}")
    voxelith(f"convert {folder} -o one.onnx {flags}")
    for model, more in ((folder, flags), ("one.onnx", "")):
        voxelith(f"run {model} turned.nii -o got.nii --overwrite {more}")
        assert np.array_equal(read("got.nii")[::-1, ::-1], read("want.nii"))
    assert "first stage of a cascade" in voxelith("inspect one.onnx")


def test_a_folder_in_an_ensemble_with_a_file():
    folder, volume = save_folder(), vx.read_volume(save_scan())
    vx.load(folder, folds=1).save("other.onnx")
    got = vx.Predictor([folder, "other.onnx"], "raw", folds=0)(volume)
    assert relative_error(got.data, vx.Predictor(folder, "raw")(volume).data) < 1e-5


def test_a_changed_checkpoint_is_noticed_by_the_caches():
    (first, second), scan = save_cascade(), save_scan()
    voxelith(f"run {second} {scan} -o before.nii.gz")
    save_checkpoint(first / "fold_1" / "checkpoint_final.pth", random_weights(5), "low")
    voxelith(f"run {second} {scan} -o after.nii.gz")
    assert not np.array_equal(read("before.nii.gz"), read("after.nii.gz"))


def test_neither_pytorch_nor_nnunet_is_imported():
    code = f"import sys, voxelith as vx; vx.predict_file({str(save_folder())!r}, {save_scan()!r}, 'labels.nii')"
    subprocess.run([sys.executable, "-c", f"{code}; assert not {{'torch', 'nnunetv2'}} & set(sys.modules)"], check=True)
    assert Path("labels.nii").exists()


def test_a_batch_is_named_as_in_nnunet():
    for name in ("a_0000", "b.1_0000", "plain_2021", "two_0000", "two_0001"):
        save_scan(f"cases/{name}.nii.gz")
    said = voxelith(f"run {save_folder()} cases -o results", code=1)
    assert sorted(path.name for path in Path("results").iterdir()) == ["a.nii.gz", "b.1.nii.gz", "plain_2021.nii.gz"]
    assert "two: Its files have the channels [0, 1]" in said


def test_json_as_an_editor_saves_it():
    want = vx.load(
        folder := save_folder(dataset=described.dataset(labels={"background": 0, "Größe": 1, "b": "2"}))
    ).settings
    text = json.dumps(json.loads((folder / "dataset.json").read_text()), indent=2, ensure_ascii=False)
    for encoding in ("utf-8-sig", "utf-16"):
        (folder / "dataset.json").write_text(text, encoding, newline="\r\n")
        assert vx.load(folder).settings == want


def _with_network(**changes):
    return SMALL | {"architecture": described.architecture(WIDTHS, **changes)}


@pytest.mark.parametrize(
    ("own", "changes", "named"),
    [
        (SMALL | {"preprocessor_name": "MyPreprocessor"}, {}, "preprocessor 'MyPreprocessor'"),
        (SMALL | {"resampling_fn_data": "resample_torch_fornnunet"}, {}, "resampler 'resample_torch_fornnunet'"),
        (SMALL | {"resampling_fn_probabilities": "no_resampling_hack"}, {}, "resampler 'no_resampling_hack'"),
        (SMALL | described.resampling(order_z=1), {}, "order_z=1"),
        (SMALL | described.resampling(2), {}, "order=2"),
        (SMALL | described.resampling(mode="fast"), {}, "mode='fast'"),
        (SMALL | {"normalization_schemes": ["MyNormalization"]}, {}, "normalisation 'MyNormalization'"),
        (SMALL, {"image_reader_writer": "MyReader"}, "reader 'MyReader'"),
        (SMALL, {"label_manager": "MyManager"}, "label manager 'MyManager'"),
        (SMALL | {"architecture": SMALL["architecture"] | {"network_class_name": "my.PlainConvUNet"}}, {}, "'my.Plain"),
        (_with_network(nonlin="torch.nn.Mish"), {}, "layer 'Mish'"),
        (_with_network(squeeze_excitation=True), {}, "argument 'squeeze_excitation'"),
        (_with_network(conv_bias=False), {}, "'nnUNetTrainer'.* has the weight '.*bias'"),
        (_with_network(n_conv_per_stage=3), {}, "lacks the weight 'encoder.stages.0.0.convs.2.conv.weight'"),
        (_with_network(kernel_sizes=5), {}, r"has the shape \(4, 1, 3, 3, 3\)"),
    ],
)
def test_what_cannot_be_reproduced_is_refused_by_name(own, changes, named):
    with pytest.raises(vx.ModelError, match=f"cannot reproduce .*{named}.*accelerate"):
        vx.load(save_folder(plans=described.plans({"3d": own}, **changes)))


def test_a_trainers_own_norm_is_refused():
    weights = random_weights() | {"encoder.stages.0.0.convs.0.norm.running_mean": torch.zeros(4)}
    save_checkpoint(
        (folder := save_folder()) / "fold_0" / "checkpoint_final.pth", weights, trainer_name="nnUNetTrainerBN"
    )
    with pytest.raises(vx.ModelError, match=r"trainer 'nnUNetTrainerBN'.*running_mean"):
        vx.load(folder)


def _truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def _replan(folder, **configurations):
    (folder / "plans.json").write_text(json.dumps(described.plans(configurations)))


def _relabel(folder, labels):
    (folder / "dataset.json").write_text(json.dumps(described.dataset(labels=labels)))


CHECKPOINT = "fold_1/checkpoint_final.pth"
FAULTS = {
    "checkpoint_final.pth': it is truncated or damaged": (lambda folder: _truncate(folder / CHECKPOINT), ""),
    "fold_1 has no checkpoint_final.pth": (lambda folder: (folder / CHECKPOINT).unlink(), ""),
    "it has no fold_3. Its folds are: 0, 1.": (None, "--folds 0,3"),
    "folds takes different numbers": (None, "--folds 0,0"),
    "fold_0 has no other.pth, but checkpoint_final.pth": (None, "--checkpoint other.pth"),
    "takes 1 channel(s), but the volume has 2": (None, "scan.nii.gz"),
    "it has no postprocessing.json": (None, "--postprocess"),
    "it has no dataset.json": (lambda folder: (folder / "dataset.json").unlink(), ""),
    "plans.json' is not JSON, or is truncated": (lambda folder: _truncate(folder / "plans.json"), ""),
    "patch_size must be a list of 2 or 3 numbers": (lambda x: _replan(x, **{"3d": SMALL | {"patch_size": None}}), ""),
    "spacing must be a list of 3 numbers": (lambda folder: _replan(folder, **{"3d": SMALL | {"spacing": [1, 1]}}), ""),
    "__3d': the labels of dataset.json must lead from names": (lambda x: _relabel(x, {"0": "background"}), ""),
    "gives 3 classes, and the labels of dataset.json call for 2": (
        lambda x: _relabel(x, {"background": 0, "a": 1}),
        "",
    ),
    "largest_of names the value 7": (None, "--largest-of 7"),
    "plans.json lacks '3d'": (lambda folder: _replan(folder, other=SMALL), ""),
    "inherits from itself": (lambda folder: _replan(folder, **{"3d": {"inherits_from": "3d"}}), ""),
    "'nnUNetTrainer__nnUNetPlans__low', beside it": (
        lambda x: _replan(x, **{"3d": SMALL | {"previous_stage": "low"}}),
        "",
    ),
    "not a checkpoint of nnU-Net v2": (lambda folder: torch.save(random_weights(), folder / CHECKPOINT), ""),
    "other mirror axes than the first fold": (
        lambda folder: save_checkpoint(folder / CHECKPOINT, random_weights(), inference_allowed_mirroring_axes=None),
        "",
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_gets_one_clear_message(message):
    folder, (damage, flags) = save_folder(), FAULTS[message]
    if damage:
        damage(folder)
    (line,) = voxelith(f"run {folder} {save_scan()} {flags} -o labels.nii.gz", code=1).splitlines()
    assert message in line and not Path("labels.nii.gz").exists()


def test_a_path_near_the_folder_leads_to_it():
    folder = save_folder()
    for path in (folder.parent, Path(), folder / "fold_0", folder / CHECKPOINT, folder / "plans.json"):
        with pytest.raises(vx.ModelError, match=f"Name .*{folder.name}'"):
            vx.load(path)
    voxelith(f"convert {folder} -o one.onnx")
    with pytest.raises(vx.ArgumentError, match="--folds is for an nnU-Net results folder"):
        vx.load("one.onnx", folds=0)


def test_no_output_replaces_a_file_of_the_model():
    folder, scan = save_folder(), save_scan()
    assert "replace the model" in voxelith(f"run {folder} {scan} -o x.nii --report {folder}/plans.json --overwrite", 1)
    assert "replace the model" in voxelith(f"convert {folder} -o {folder / CHECKPOINT} --overwrite", 1)


def test_postprocessing_is_stored_and_follows_new_label_values():
    folder, scan = save_folder(), save_scan()
    function, groups = "remove_all_but_largest_component_from_segmentation", [[1, 2], 2]
    recorded = {
        "postprocessing_fns": [function] * 2,
        "postprocessing_kwargs": [{"labels_or_regions": x} for x in groups],
    }
    (folder / "postprocessing.json").write_text(json.dumps(recorded))
    voxelith(f"convert {folder} -o one.onnx --postprocess")
    assert vx.load("one.onnx").settings.largest_of == ((1, 2), (2,))
    plain, cleaned = (vx.predict(vx.load(model), vx.read_volume(scan)).data for model in (folder, "one.onnx"))
    assert (plain != cleaned).any() and not cleaned[plain != cleaned].any()
    voxelith(f"run {folder} {scan} -o moved.nii --postprocess --label-values 0,2,7")
    assert np.array_equal(read("moved.nii"), np.array([0, 2, 7])[cleaned])
    assert "only to the output --labels" in voxelith(f"run {folder} {scan} -o x.nii --postprocess --probabilities", 1)


@pytest.mark.thorough
def test_the_trained_folder_finds_the_hippocampus(corpus):
    (folder,), data = (corpus / "nnunet").glob("*/*"), corpus / "hippocampus"
    scan = min((data / "imagesTs").iterdir())
    voxelith(f"run {folder} {scan} -o labels.nii.gz")
    found, truth = read("labels.nii.gz"), read(data / "labelsTs" / scan.name.replace("_0000", ""))
    assert 2 * np.sum((found == truth) & (truth > 0)) / (np.sum(found > 0) + np.sum(truth > 0)) > 0.8
