"""What users stored in format version 3 opens whole. See `released/README.md`."""

from pathlib import Path

import numpy as np

import voxelith as vx

STORED = Path(__file__).parents[1] / "released" / "3"


def test_a_cascade_keeps_its_stages_folds_and_settings():
    settings, plans = vx.load(STORED / "model.onnx").settings, []
    assert (settings.convention, settings.coarse_axis, settings.scale) == ("nnunet", "auto", "zscore:nonzero")
    assert settings.largest_of == ((1, 2), (2,))
    got = vx.Predictor(STORED / "model.onnx", on_plan=plans.append)(vx.read_volume(STORED / "scan.nii.gz"))
    want = np.asarray(vx.read_volume(STORED / "labels.nii.gz"))
    assert np.array_equal(got, want) and np.unique(want).tolist() == [0, 1, 2]
    assert [(plan.mirrors, plan.folds) for plan in plans] == [(4, 2), (4, 2)]
