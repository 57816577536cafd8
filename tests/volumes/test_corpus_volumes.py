"""Real files, each against a second library."""

import zlib

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK
from nibabel import processing
from PIL import Image, ImageSequence

import voxelith as vx
from tests.support.scans import LPS, affine_of, load, voxelith
from tests.volumes.test_preparation import ORDERS


def by_itk(path):
    image = SimpleITK.ReadImage(path)
    data = SimpleITK.GetArrayFromImage(image).T
    return (np.moveaxis(data, 3, 0), affine_of(image[..., 0])) if data.ndim > 3 else (data, affine_of(image))


def by_hand(path):
    """No second library reads MetaImage."""
    head, packed = path.read_bytes().split(b"ElementDataFile = LOCAL\n")
    fields = {key: value.split() for key, value in (line.split(" = ") for line in head.decode().splitlines())}
    affine, sizes = np.eye(4), np.array(fields["DimSize"], int)
    affine[:3, :3] = np.array(fields["TransformMatrix"], float).reshape(3, 3).T * np.array(
        fields["ElementSpacing"], float
    )
    affine[:3, 3] = fields["Offset"]
    return np.frombuffer(zlib.decompress(packed), "<i2").reshape(sizes, order="F"), LPS @ affine


def by_pydicom(path):
    images = sorted(map(pydicom.dcmread, path.iterdir()), key=lambda image: image.ImagePositionPatient[2])
    first, affine = images[0], np.eye(4)
    affine[:3, :2] = np.reshape(first.ImageOrientationPatient, (2, 3)).T * first.PixelSpacing[::-1]
    affine[:3, 2:] = np.transpose([np.subtract(images[1].ImagePositionPatient, at := first.ImagePositionPatient), at])
    return np.stack([pydicom.pixels.apply_rescale(x.pixel_array, x).T for x in images], 2), LPS @ affine


def by_pillow(path):
    return np.stack([np.asarray(page) for page in ImageSequence.Iterator(Image.open(path))]), None


@pytest.mark.thorough
def test_every_file(corpus):
    paths = [path for path in (corpus / "volumes").rglob("*") if path.suffix or "dicom" in path.name]
    assert len(paths) >= 17
    for path in paths:
        readers = {".mha": [by_hand], "": [by_pydicom], ".tif": [by_pillow], ".nrrd": [load], ".mgz": [load]}
        # ITK refuses a sheared sform, and NIfTI-2 in some versions.
        only_nibabel = path.name in ("ct_head_hu.nii.gz", "nifti2_4d.nii.gz")
        for reader in readers.get(path.suffix, [load] if only_nibabel else [load, by_itk]):
            volume, (data, affine) = vx.read_volume(path), reader(path)
            np.testing.assert_allclose(volume, data, rtol=1e-6, err_msg=path.name)
            assert volume.affine is None if affine is None else np.allclose(volume.affine, affine, atol=1e-3), path.name
    beads = vx.read_volume(corpus / "volumes/microscopy_beads_zstack.tif")
    assert np.allclose(beads.spacing, np.array([0.125, 1 / 44.460534, 1 / 44.460534]) / 1000, atol=0)


@pytest.mark.parametrize("name", ["mni152_t1.nii.gz", "ct_head_hu.nii.gz", "formats/ct_phantom_oblique.nii.gz"])
def test_conforming(corpus, name):
    image = nibabel.load(path := corpus / "volumes" / name)
    image = nibabel.Nifti1Image(image.get_fdata(), image.affine)
    want = processing.conform(image, (128,) * 3, (2,) * 3, order=1, orientation="LIA")
    got = vx.prepare(vx.read_volume(path), orient="LIA", spacing=2, size=128)
    assert np.allclose(got.affine, want.affine) and np.allclose(got, want.dataobj, atol=1e-3)


@pytest.mark.usefixtures("here")
@pytest.mark.thorough
def test_a_crop_of_the_t1_in_all_48_voxel_orders(corpus):
    crop, found = nibabel.load(corpus / "volumes/t1_head_256.nii.gz").slicer[90:160, 60:140, 80:155], []
    model = corpus / "models/meshnet5_tissue.onnx"
    for order in ORDERS:
        nibabel.save(crop.as_reoriented(order), "in.nii")
        voxelith(f"run '{model}' in.nii -o o.nii --orient LIA --scale minmax --labels --overwrite")
        found.append(nibabel.as_closest_canonical(nibabel.load("o.nii", mmap=False)))
        assert np.array_equal(found[-1].get_fdata(), found[0].get_fdata())
        assert np.allclose(found[-1].affine, found[0].affine)
    assert len(np.unique(found[0].get_fdata())) == 3


@pytest.mark.thorough
def test_the_template_gives_what_its_conformed_copy_does(corpus):
    graph, path = vx.load(corpus / "models/meshnet5_tissue.onnx"), corpus / "volumes/mni152_t1.nii.gz"
    graph.settings = vx.Settings(orient="LIA", spacing=1, size=256, scale="minmax", output="labels")
    conformed = processing.conform(image := nibabel.load(path), order=0, orientation="LIA")
    labels = nibabel.Nifti1Image(
        vx.predict(graph, conformed.get_fdata(), orient="none", spacing="none"), conformed.affine
    )
    want = processing.resample_from_to(labels, image, order=0)
    assert np.array_equal(vx.predict(graph, vx.read_volume(path)), want.dataobj)
