"""NIfTI, Analyze and FreeSurfer files, as other programs write them."""

import gzip
import struct
from pathlib import Path

import nibabel
import numpy as np
import pytest

import voxelith as vx
from tests.support.scans import OBLIQUE, distinct, load, save_dicom, save_frames, save_nifti
from tests.support.scans import held_or_mapped as held_or_mapped
from voxelith.volumes.formats import is_companion

pytestmark = pytest.mark.usefixtures("here", "held_or_mapped")

SCAN = distinct((4, 5, 6))
HALF_TURN = np.array([[-1, 0, 0, 0], [0, 0, 1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])


def with_fields(name, kind=nibabel.Nifti1Header, **fields):
    """Write SCAN under a header that nibabel has not corrected."""
    header = kind()
    header.set_data_shape(SCAN.shape)
    header.set_data_dtype(SCAN.dtype)
    for field, value in ({"vox_offset": kind.single_vox_offset} | fields).items():
        header[field] = value
    Path(name).write_bytes(header.binaryblock + bytes(4) + SCAN.tobytes("F"))


def compress(name):
    Path(f"{name}.gz").write_bytes(gzip.compress(Path(name).read_bytes()))
    Path(name).unlink()


def test_only_the_voxels_of_a_pair_are_a_companion():
    companions = ["a.img", "b.img.gz", "c.1.IMG", "d.img.gz"]
    for name in [*companions, "a.hdr", "b.hdr", "c.1.HDR", "d.hdr.gz", "alone.img", "a.nii", "empty.tif"]:
        Path(name).touch()
    assert sorted(path.name for path in Path().iterdir() if is_companion(path)) == companions


@pytest.mark.parametrize("kind", [nibabel.Nifti1Pair, nibabel.Nifti2Pair])
@pytest.mark.parametrize("packed", [(), ("a.img",), ("a.hdr",), ("a.hdr", "a.img")])
def test_a_pair_is_read_by_either_name(kind, packed):
    image = kind(SCAN, OBLIQUE, kind.header_class(endianness=">"), dtype=SCAN.dtype)
    image.header.set_slope_inter(2, -5)
    nibabel.save(image, "a.img")
    for name in packed:
        compress(name)
    for path in (files := sorted(Path().iterdir())):
        volume = vx.read_volume(path)
        assert np.array_equal(volume, 2 * SCAN - 5) and np.allclose(volume.affine, OBLIQUE) and volume.files == files
    vx.write_volume("out.nii", volume)
    assert np.array_equal(load("out.nii")[0], volume) and np.allclose(load("out.nii")[1], OBLIQUE)


def test_voxels_that_look_like_gzip_are_voxels():
    data = np.resize(np.uint8([0x1F, 0x8B]), (6, 5, 4)).T
    nibabel.save(nibabel.Nifti1Pair(data, OBLIQUE), "a.img")
    assert np.array_equal(vx.read_volume("a.hdr"), data)


@pytest.mark.parametrize(("kept", "lost"), [("a.hdr", "a.img"), ("a.img", "a.hdr")])
def test_the_missing_half_of_a_pair_is_named(kept, lost):
    nibabel.save(nibabel.Nifti1Pair(SCAN, OBLIQUE), "a.img")
    Path(lost).unlink()
    with pytest.raises(vx.VolumeError, match=f"{lost!r} is not beside it"):
        vx.read_volume(kept)


def test_a_dicom_file_may_end_in_img():
    save_frames("a.img", save_dicom("dicom", SCAN))
    assert np.array_equal(vx.read_volume("a.img"), SCAN)


def test_a_pair_is_one_case_of_a_batch():
    Path("in").mkdir()
    nibabel.save(nibabel.Nifti1Pair(SCAN, OBLIQUE), "in/a.img")
    (outcome,) = vx.predict_folder(vx.Graph(vx.input("x") * 1), "in", "out")
    assert outcome.destination == Path("out/a.nii.gz") and np.array_equal(load(outcome.destination)[0], SCAN)


def test_analyze_has_a_spacing_and_a_scale_but_no_orientation():
    image = nibabel.Spm2AnalyzeImage(SCAN, np.diag([-1, 2, 3, 1]))
    image.header["scl_slope"] = 0.5
    nibabel.save(image, "a.img")
    with pytest.warns(vx.VolumeWarning, match=r"a\.mat.*--input-orient"):
        vx.read_volume("a.hdr")
    Path("a.mat").unlink()
    volume = vx.read_volume("a.hdr")
    assert np.array_equal(volume, SCAN / 2) and volume.spacing == (1, 2, 3) and volume.orientation is None
    vx.write_volume("out.nii", volume)
    assert nibabel.load("out.nii").header.get_zooms() == (1, 2, 3)


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.img"])
@pytest.mark.parametrize("colours", ["RGB", "RGBA"])
def test_colours_are_channels(name, colours):
    data = distinct((2, 3, 4, 2, len(colours)), "u1")
    voxels = data.view([(colour, "u1") for colour in colours])[..., 0]
    nibabel.save(nibabel.Nifti1Image(voxels[..., 0], OBLIQUE), name)
    volume = vx.read_volume(name)
    assert np.array_equal(volume, np.moveaxis(data[..., 0, :], 3, 0)) and np.allclose(volume.affine, OBLIQUE)
    del volume  # Windows lets nobody write over a mapped file.
    nibabel.save(nibabel.Nifti1Image(voxels, OBLIQUE), name)
    assert np.array_equal(vx.read_volume(name, frame=1, channel=2), data[..., 1, 2])


@pytest.mark.parametrize("kind", [nibabel.Nifti1Header, nibabel.Nifti2Header])
@pytest.mark.parametrize("rounded", [0.7071068, 0.707107, 0.70711, 0.708, 0.71])
def test_a_rounded_quaternion_is_a_rotation(kind, rounded):
    with_fields("a.nii", kind, qform_code=1, quatern_c=rounded, quatern_d=rounded)
    vx.write_volume("out.nii", volume := vx.read_volume("a.nii"))
    assert np.allclose([volume.affine, load("out.nii")[1]], HALF_TURN, atol=1e-6)


def test_the_sform_wins_over_the_qform():
    rows = dict(zip(("srow_x", "srow_y", "srow_z"), OBLIQUE, strict=False))
    half_turn = {"qform_code": 1, "quatern_c": 0.5**0.5, "quatern_d": 0.5**0.5}
    with_fields("both.nii", sform_code=2, **rows, **half_turn)
    with_fields("bad qform.nii", sform_code=2, **rows, qform_code=1, quatern_b=3)
    with_fields("empty sform.nii", sform_code=2, **half_turn)
    for name, affine in {"both.nii": OBLIQUE, "bad qform.nii": OBLIQUE, "empty sform.nii": HALF_TURN}.items():
        assert np.allclose(vx.read_volume(name).affine, affine, atol=1e-6)
    with_fields("a.nii", qform_code=1, quatern_b=3)
    with pytest.raises(vx.VolumeError, match="quaternion has length 3"):
        vx.read_volume("a.nii")


@pytest.mark.parametrize(
    ("slope", "intercept", "want"),
    [(2, np.nan, 2 * SCAN), (1, np.nan, SCAN), (2, np.inf, 2 * SCAN), (np.nan, np.nan, SCAN), (0, 7, SCAN)],
)
def test_a_slope_or_intercept_that_is_not_finite_is_none(slope, intercept, want):
    with_fields("a.nii", scl_slope=slope, scl_inter=intercept)
    assert np.array_equal(vx.read_volume("a.nii"), want)


@pytest.mark.parametrize(("saved", "name"), [("a.nii", "b.nii.gz"), ("a.nii.gz", "b.nii")])
def test_compression_goes_by_the_content(saved, name):
    save_nifti(saved, SCAN)
    assert np.array_equal(vx.read_volume(Path(saved).rename(name)), SCAN)


@pytest.mark.parametrize("name", ["a.mgz", "a.mgh", "a.mgh.gz"])
@pytest.mark.parametrize("intent", [1, 2, 3, 0xFFFF])
def test_an_mgh_file_with_an_intent(name, intent):
    content = struct.pack(">i", intent << 8 | 1) + nibabel.MGHImage(SCAN, OBLIQUE).to_bytes()[4:]
    Path(name).write_bytes(content if name == "a.mgh" else gzip.compress(content))
    volume = vx.read_volume(name)
    assert np.array_equal(volume, SCAN) and np.allclose(volume.affine, OBLIQUE, atol=1e-5)


def test_a_type_that_nibabel_lacks_is_no_damage():
    content = nibabel.MGHImage(SCAN, OBLIQUE).to_bytes()
    Path("a.mgh").write_bytes(content[:20] + struct.pack(">i", 6) + content[24:])
    with_fields("a.nii", datatype=1)
    for name, words in {"a.mgh": "FreeSurfer's type 6", "a.nii": "data code 1 not supported"}.items():
        with pytest.raises(vx.VolumeError, match=words) as caught:
            vx.read_volume(name)
        assert "damaged" not in str(caught.value)
