"""Scans in each format, written and read by the format's own libraries."""

import shlex
from pathlib import Path

import h5py
import imagecodecs
import nibabel
import nrrd
import numpy as np
import pydicom
import pytest
import SimpleITK
import tifffile
import zarr
from pydicom import uid
from pydicom.encaps import encapsulate
from typer.testing import CliRunner

from voxelith.cli import app
from voxelith.runtime.budget import Budget
from voxelith.system.files import paths_in_utf8

OBLIQUE = np.array([[0, -1.6, 1.5, 9], [1, 0, 0, -4], [0, 1.2, 2, 7], [0, 0, 0, 1]])
SHEARED = OBLIQUE @ [[1, 0, 0, 0], [0, 1, 0.25, 0], [0, 0, 1, 0], [0, 0, 0, 1]]
LPS = np.diag([-1, -1, 1, 1])


@pytest.fixture(params=[True, False], ids=["held", "mapped"])
def held_or_mapped(request, monkeypatch):
    """A volume's file is read into memory, and then as one that memory does not hold."""
    monkeypatch.setattr(Budget, "holds", lambda *_: request.param)


def distinct(shape, dtype="i2"):
    """No two voxels are equal, so that any swap or flip shows."""
    return np.random.default_rng(1).permutation(np.prod(shape)).astype(dtype).reshape(shape)


def voxelith(line, code=0):
    """What it says."""
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False, env={"COLUMNS": "400"})
    assert result.exit_code == code, result.output
    return result.output


def save_nifti(name, data, affine=OBLIQUE, kind=nibabel.Nifti1Image, **header):
    image = kind(data, affine, kind.header_class(**header), dtype=data.dtype)
    nibabel.save(image, name)


def save_nrrd(name, data, affine=OBLIQUE, **header):
    place = {"space": "right-anterior-superior", "space directions": affine[:3, :3].T, "space origin": affine[:3, 3]}
    nrrd.write(str(name), data, place | header)


def save_itk(name, data, affine=OBLIQUE, compressed=False):
    image, spacing = SimpleITK.GetImageFromArray(data.T, isVector=data.ndim > 3), np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing)
    image.SetOrigin((LPS @ affine)[:3, 3])
    image.SetDirection(((LPS @ affine)[:3, :3] / spacing).ravel())
    with paths_in_utf8():
        SimpleITK.WriteImage(image, str(name), compressed)


def save_hdf5(name, **datasets):
    with h5py.File(name, "w") as file:
        for key, data in datasets.items():
            file.create_dataset(key, data=data, compression="gzip")


def save_ome_zarr(name, data, letters="tczyx", scale=(1, 1, 2, 0.5, 0.25), unit="micrometer", version=2):
    kinds = {"t": {"type": "time"}, "c": {"type": "channel"}}
    axes = [{"name": letter} | kinds.get(letter, {"type": "space", "unit": unit}) for letter in letters]
    steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": [10] * data.ndim}]
    image = {"multiscales": [{"axes": axes, "datasets": [{"path": "s0", "coordinateTransformations": steps}]}]}
    group = zarr.create_group(name, zarr_format=version, attributes=image if version == 2 else {"ome": image})
    group.create_array("s0", data=data)


def save_dicom(folder, data, affine=OBLIQUE, series=1, time=0, slope=1, intercept=0, packed=False, **tags):
    """The files' names do not sort as their slices do. It returns them in the slices' order."""
    Path(folder).mkdir(parents=True, exist_ok=True)
    lps, paths, spacing = LPS @ affine, [], np.linalg.norm(affine[:3, :2], axis=0)
    for k in range(data.shape[2]):
        image = pydicom.Dataset()
        image.SOPClassUID, image.Modality, image.SeriesNumber = uid.CTImageStorage, "CT", series
        image.SeriesInstanceUID, image.InstanceNumber = f"1.2.3.{series}", 100 * time + 50 - k
        image.ImagePositionPatient = np.round(lps @ [0, 0, k, 1], 6)[:3].tolist()
        image.ImageOrientationPatient = np.round(lps[:3, :2] / spacing, 6).T.ravel().tolist()
        image.PixelSpacing = np.round(spacing[::-1], 6).tolist()
        image.RescaleSlope, image.RescaleIntercept = slope, intercept
        image.set_pixel_data(((data[:, :, k].T - intercept) / slope).astype(np.int16), "MONOCHROME2", 16)
        image.update(tags)
        if packed:
            image.PixelData = encapsulate([imagecodecs.jpeg2k_encode(image.pixel_array, codecformat="j2k")])
            image.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
            image["PixelData"].VR = "OB"
        paths.append(Path(folder, f"I{series}{time}{7 * k % 100}"))
        image.save_as(paths[-1], enforce_file_format=True)
    return paths


def save_frames(name, slices, kind=uid.EnhancedCTImageStorage):
    """One file of these slices, in this order."""

    def group(image, **sequences):
        found = pydicom.Dataset()
        for sequence, names in sequences.items():
            found.update({f"{sequence}Sequence": [pydicom.Dataset()]})
            found[f"{sequence}Sequence"][0].update({name: image.pop(name).value for name in names.split()})
        return found

    images = list(map(pydicom.dcmread, slices))
    whole, frames = images[0], np.stack([image.pixel_array for image in images])
    own = {"PlanePosition": "ImagePositionPatient", "PixelValueTransformation": "RescaleSlope RescaleIntercept"}
    whole.PerFrameFunctionalGroupsSequence = [group(image, **own) for image in images]
    shared = group(whole, PlaneOrientation="ImageOrientationPatient", PixelMeasures="PixelSpacing")
    whole.SharedFunctionalGroupsSequence, whole.SOPClassUID = [shared], kind
    whole.set_pixel_data(frames, "MONOCHROME2", 16)
    whole.save_as(name, enforce_file_format=True)


def load(name):
    """The voxels with any channels first, and the affine if the format has one."""
    name = str(name)
    if name.lower().endswith((".nii", ".gz", ".mgz", ".mgh")):
        data = np.asarray((image := nibabel.load(name)).dataobj)
        return np.moveaxis(data, 3, 0) if data.ndim > 3 else data, image.affine
    if name.endswith(".nrrd"):
        data, header = nrrd.read(name)
        affine = np.eye(4)
        affine[:3, :3], affine[:3, 3] = header["space directions"][-3:].T, header["space origin"]
        return data, LPS @ affine if header["space"].startswith("left") else affine
    if name.lower().endswith(".mha"):
        with paths_in_utf8():
            image = SimpleITK.ReadImage(name, imageIO="MetaImageIO")
        return SimpleITK.GetArrayFromImage(image).T, affine_of(image)
    if ".tif" in name.lower() or name.endswith(".btf"):
        with tifffile.TiffFile(name) as file:
            return np.moveaxis(file.asarray(), max(file.series[0].axes.find("C"), 0), 0), None
    return np.load(name) if name.endswith(".npy") else zarr.open(name + "/0" * (".ome" in name))[...], None


def affine_of(image):
    affine = np.eye(4)
    affine[:3, :3], affine[:3, 3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing(), image.GetOrigin()
    return LPS @ affine
