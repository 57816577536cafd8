import json
import re
import shutil
from pathlib import Path

import nrrd
import numpy as np
import pydicom
import pytest

import voxelith as vx
from tests.support.scans import OBLIQUE, SHEARED, save_dicom, save_frames, voxelith
from tests.support.small_networks import dilated

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def scan(rng):
    return 2 * rng.integers(-500, 900, (6, 7, 8)).astype(np.int16)


def test_a_tilted_series_among_other_files(scan, capfd):
    paths = save_dicom("study/series", scan, SHEARED)
    shutil.copy(paths[3], "study/copy.dcm")
    Path("study/README.txt").write_text("notes")
    report = pydicom.dcmread(paths[0])
    del report[0x00280000:]
    report.SOPClassUID = report.file_meta.MediaStorageSOPClassUID = pydicom.uid.BasicTextSRStorage
    report.SOPInstanceUID = "1.2.4"
    report.save_as("study/report.dcm")
    with pytest.warns(vx.VolumeWarning) as notes:
        volume = vx.read_volume("study")
    unusable, copies = (str(note.message) for note in notes)
    assert "1 file(s) that cannot be used: 'README.txt'" in unusable and paths[3].name in copies
    assert np.array_equal(volume, scan) and np.allclose(volume.affine, SHEARED, atol=1e-4)
    assert capfd.readouterr() == ("", "")


def test_each_slice_has_its_own_slope(scan):
    own, halved = save_dicom("a", scan), save_dicom("b", scan / 4, slope=0.25, intercept=3)
    halved[5].replace(own[5])
    assert np.array_equal(vx.read_volume("a"), scan / np.where(np.arange(8) == 5, 4, 1))


def test_two_series(scan):
    save_dicom("a", scan, series=2, SeriesDescription="plain")
    save_dicom("a", -scan, series=10, SeriesDescription="with contrast")
    with pytest.raises(vx.VolumeError, match=r"holds 2 series. --series picks one of: '2' \(plain, 8 slice.*'10'"):
        vx.read_volume("a")
    for name in (10, "with contrast", "1.2.3.10"):
        assert np.array_equal(vx.read_volume("a", series=name), -scan)
    with pytest.raises(vx.VolumeError, match="none named '3'"):
        vx.read_volume("a", series=3)
    save_dicom("a", scan[..., :1], np.eye(4), series=2, time=1)  # a localiser
    assert np.array_equal(vx.read_volume("a", series="2.1"), scan)


@pytest.mark.parametrize("missing", [[1], [3], [6], [2, 3]])
def test_a_missing_slice(scan, missing):
    paths, want = save_dicom("a", scan), scan.astype(float)
    for k in missing:
        paths[k].unlink()
    with pytest.raises(vx.VolumeError, match=rf"missing slice.* 2.5 mm apart.* after slice {missing[0]} .*--fill-gaps"):
        vx.read_volume("a")
    before, after = missing[0] - 1, missing[-1] + 1
    want[..., before : after + 1] = np.linspace(want[..., before], want[..., after], after - before + 1, axis=2)
    filled = vx.read_volume("a", fill_gaps=True)
    assert np.allclose(filled, want) and np.allclose(filled.affine, OBLIQUE, atol=1e-4)


def test_rounded_positions_are_even(scan):
    for k, path in enumerate(save_dicom("a", scan, np.diag([1, 1, 0.625, 1]))):
        image = pydicom.dcmread(path)
        image.ImagePositionPatient[2] = round(0.625 * k, 1)
        image.save_as(path)
    assert np.array_equal(vx.read_volume("a"), scan)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("length", [250, 500, -30, -1])
def test_a_truncated_last_slice_is_not_left_out(scan, packed, length):
    last = save_dicom("a", scan, packed=packed)[-1]
    last.write_bytes(last.read_bytes()[: length - 10 * packed])  # Packed voxels are followed by an end mark.
    with pytest.raises(vx.VolumeError, match=f"{last.name!r}, that is truncated"):
        vx.read_volume("a")


@pytest.mark.parametrize("kind", ["EnhancedCT", "EnhancedMR", "EnhancedPET", "LegacyConvertedEnhancedMR"])
@pytest.mark.parametrize("order", [range(8), range(7, -1, -1), [0, 2, 4, 6, 1, 3, 5, 7]])
def test_frames_are_placed_as_slices_are(scan, kind, order):
    paths = save_dicom("a", scan, SHEARED, slope=2, intercept=-10)
    save_frames("a.dcm", [paths[k] for k in order], getattr(pydicom.uid, f"{kind}ImageStorage"))
    volume = vx.read_volume("a.dcm")
    assert np.array_equal(volume, scan) and np.allclose(volume.affine, SHEARED, atol=1e-4)
    assert volume.files == [Path("a.dcm")]


def test_frames_that_are_no_even_stack(scan):
    paths = save_dicom("a", scan)
    save_frames("time.dcm", paths + save_dicom("b", -scan))
    assert np.array_equal(vx.read_volume("time.dcm", frame=1), -scan)
    save_frames("a.dcm", paths[:3] + paths[4:])
    with pytest.raises(vx.VolumeError, match=r"missing slice.*--fill-gaps"):
        vx.read_volume("a.dcm")


def test_no_geometry_is_made_up(scan):
    film = pydicom.Dataset()
    film.SOPClassUID = pydicom.uid.UltrasoundMultiFrameImageStorage
    film.set_pixel_data(scan.T.astype(np.uint8), "MONOCHROME2", 8)
    film.save_as("film.dcm", enforce_file_format=True)
    volume = vx.read_volume("film.dcm")
    assert np.array_equal(volume, scan.astype(np.uint8)) and (volume.orientation, volume.spacing) == (None, None)
    save_dicom("a", scan, PixelSpacing=None)
    with pytest.raises(vx.VolumeError, match="--input-spacing"):
        vx.read_volume("a")
    assert np.allclose(vx.read_volume("a", input_spacing="1,2,2.5").affine, OBLIQUE, atol=1e-4)


def test_slices_that_share_an_identifier_are_no_copies(scan):
    save_dicom("a", scan, SOPInstanceUID="1.2.4")
    assert np.array_equal(vx.read_volume("a"), scan)


@pytest.mark.parametrize("characters", ["ISO_IR 100", "ISO_IR 192"])
def test_a_description_with_accents(scan, characters):
    save_dicom("a", scan, SpecificCharacterSet=characters, SeriesDescription="Schädel")
    save_dicom("a", -scan, series=2)
    assert np.array_equal(vx.read_volume("a", series="Schädel"), scan)


def test_what_makes_no_volume(scan):
    with pytest.raises(vx.VolumeError, match="Name the folder"):
        vx.read_volume(save_dicom("a", scan, ImageType=["ORIGINAL", "PRIMARY"])[0])
    save_dicom("b", scan, ImageType=["ORIGINAL", "PRIMARY", "MOSAIC"])
    with pytest.raises(vx.VolumeError, match="mosaics"):
        vx.read_volume("b")


def test_the_manuals_way_from_a_folder_to_named_labels(rng, scan):
    save_dicom("scans/patient", np.tile(scan, (3, 3, 1)))
    dilated(rng).save("exported.onnx")
    page = (Path(__file__).parents[2] / "docs/from-dicom.md").read_text("utf-8").replace("\\\n", "")
    for line in re.findall(r"^voxelith (.*)$", page, re.MULTILINE):
        voxelith(line)
    labels, header = nrrd.read("patient.seg.nrrd")
    (case,) = json.loads(Path("patient.json").read_text())["cases"]
    assert [label["voxels"] for label in case["labels"]] == np.bincount(labels.ravel(), minlength=3).tolist()
    assert header["Segment1_Name"] == case["labels"][2]["name"] == "tumour" and Path("patient.png").exists()
    assert Path("results/patient.seg.nrrd").read_bytes() == Path("patient.seg.nrrd").read_bytes()
