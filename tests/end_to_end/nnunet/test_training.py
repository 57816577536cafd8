"""nnU-Net's own training command, through the bridge."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest

import voxelith as vx
from benchmarks.nnunet.oracle import predicting
from tests.support.nnunet_plans import architecture, configuration, dataset, phantom, plans

NAME = "Dataset900_Test"
# The command, with a thousand epochs cut to two short ones. nnU-Net's own short trainers would import torchvision.
BRIEFLY = """
import runpy
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

def initialize(self, plain=nnUNetTrainer.initialize):
    self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 2, 100, 2
    plain(self)

nnUNetTrainer.initialize = initialize
runpy.run_module("voxelith.torch.nnunet_train", run_name="__main__")
"""


@pytest.mark.usefixtures("here")
def test_its_results_run_in_nnunet_and_in_voxelith():
    folders = {f"nnUNet_{kind}": str(Path(kind).absolute()) for kind in ("raw", "preprocessed", "results")}
    environment = os.environ | folders | {"nnUNet_n_proc_DA": "0", "nnUNet_def_n_proc": "1"}
    environment["PYTHONWARNINGS"] = "error:conv"  # the warning that one stays in PyTorch
    raw, prepared = Path("raw", NAME), Path("preprocessed", NAME)
    for folder in (raw / "imagesTr", raw / "labelsTr", prepared):
        folder.mkdir(parents=True)
    for seed in range(2):
        image = phantom((17, 18, 19), seed)
        nibabel.save(nibabel.Nifti1Image(image, np.eye(4)), raw / "imagesTr" / f"case{seed}_0000.nii.gz")
        truth = (image > 50).astype(np.uint8) + (image > 200)
        nibabel.save(nibabel.Nifti1Image(truth, np.eye(4)), raw / "labelsTr" / f"case{seed}.nii.gz")
    own = configuration((16,) * 3, (1,) * 3, architecture=architecture(), batch_size=2, batch_dice=False)
    own |= {"data_identifier": "nnUNetPlans_3d", "median_image_size_in_voxels": [17, 18, 19]}
    medians = {"original_median_spacing_after_transp": [1, 1, 1], "original_median_shape_after_transp": [17, 18, 19]}
    files = {raw / "dataset.json": dataset(numTraining=2), prepared / "dataset.json": dataset(numTraining=2)}
    files |= {prepared / "nnUNetPlans.json": plans({"3d": own}, **medians), prepared / "dataset_fingerprint.json": {}}
    for path, content in files.items():
        path.write_text(json.dumps(content))

    def run(*words):
        return subprocess.run(words, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout

    run(Path(sys.executable).with_name("nnUNetv2_preprocess"), "-d", "900", "-c", "3d", "-np", "1")
    printed = run(sys.executable, "-c", BRIEFLY, "900", "3d", "all")
    assert "Voxelith runs the network" in printed and "Mean Validation Dice" in printed

    results = Path("results", NAME, "nnUNetTrainer__nnUNetPlans__3d").absolute()
    run(*predicting(results, raw / "imagesTr", Path("theirs"))[0])
    vx.predict_file(results, raw / "imagesTr" / "case1_0000.nii.gz", "ours.nii.gz")
    ours, theirs = (np.asarray(vx.read_volume(path)) for path in ("ours.nii.gz", "theirs/case1.nii.gz"))
    assert np.mean(ours == theirs) > 0.995 and np.mean(ours == truth) > 0.9
