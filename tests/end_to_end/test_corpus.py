"""Trained networks on a real scan, against the labels that ONNX Runtime gives."""

import nibabel
import numpy as np
import pytest

import voxelith as vx
from tests.support.helpers import by_reference, relative_error, thorough


@pytest.mark.parametrize("name", ["meshnet5_tissue", thorough("meshnet11_tissue"), thorough("meshnet21_atlas104")])
def test_labels_of_the_whole_scan(corpus, tmp_path, name):
    model, scan = corpus / "models" / f"{name}.onnx", corpus / "volumes" / "t1_head_256.nii.gz"
    vx.predict_file(model, scan, tmp_path / "labels.nii", "labels", scale="minmax")
    labels = np.asarray(nibabel.load(tmp_path / "labels.nii").dataobj)
    assert np.mean(labels == np.load(corpus / "expected" / f"{name}.npz")["labels"]) >= 0.9999


def test_the_published_model_with_its_own_axis_order(corpus, t1):
    labels = vx.predict(vx.load(corpus / "models" / "meshnet5_tissue_published.onnx"), t1.T, "labels").T
    assert np.mean(labels == np.load(corpus / "expected" / "meshnet5_tissue.npz")["labels"]) >= 0.9999


@pytest.mark.parametrize("name", ["meshnet20_tissue", "meshnet30_subcortical18"])
@pytest.mark.one_in(2)
def test_logits_of_a_crop(corpus, t1, name):
    graph, crop = vx.load(corpus / "models" / f"{name}.onnx"), t1[None, None, 100:117, 100:119, 100:135]
    assert relative_error(vx.compile(graph)(crop), by_reference(graph, crop)[0]) < 1e-5
