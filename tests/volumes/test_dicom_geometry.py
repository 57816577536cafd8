"""Where DICOM frames lie, for each way in which a file can say so."""

import numpy as np
import pytest
from pydicom import uid
from pydicom.tag import Tag

import voxelith as vx
from tests.support.dicom_files import (
    NORMAL,
    PLANE,
    STRICT,
    affine,
    check,
    distinct_pixels,
    groups,
    item,
    placed,
    position,
    save,
    save_enhanced,
    save_slices,
)

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings(STRICT)]
PIXELS = distinct_pixels(4, 5, 6)
CLASSES = [
    uid.CTImageStorage,
    uid.MRImageStorage,
    uid.EnhancedCTImageStorage,
    uid.PositronEmissionTomographyImageStorage,
    uid.NuclearMedicineImageStorage,
    uid.SecondaryCaptureImageStorage,
    uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage,
    uid.XRay3DAngiographicImageStorage,
    uid.OphthalmicTomographyImageStorage,
    "1.2.3.999",
]


@pytest.mark.parametrize("kind", CLASSES)
def test_the_class_does_not_matter(kind):
    scaled = {"kind": kind, "RescaleSlope": 2, "RescaleIntercept": -5}
    save_slices("slices", PIXELS, **scaled)
    save("top.dcm", PIXELS, **placed(0), SpacingBetweenSlices=3, SliceThickness=1, **scaled)
    save_enhanced("enhanced.dcm", PIXELS[[2, 0, 3, 1]], [2, 0, 3, 1], **scaled)
    for k, plane in enumerate(PIXELS):
        save_enhanced(f"one frame each/{k}", plane[None], [k], **scaled)
    for name in ("slices", "top.dcm", "enhanced.dcm", "one frame each"):
        check(name, 2.0 * PIXELS - 5)


def test_a_negative_spacing_stacks_against_the_normal():
    check(save("a.dcm", PIXELS[::-1], **placed(3), SpacingBetweenSlices=-3), PIXELS)


def test_thickness_stands_in_for_spacing_with_a_note():
    save("a.dcm", PIXELS, **placed(0), SliceThickness=3)
    with pytest.warns(vx.VolumeWarning, match=r"thickness of 3 mm.*--input-spacing"):
        check("a.dcm", PIXELS)


@pytest.mark.parametrize(
    ("pixels", "tags", "cause"),
    [
        (PIXELS, {}, "how far apart"),
        (PIXELS, {"SpacingBetweenSlices": 0, "SliceThickness": ""}, "how far apart"),
        (PIXELS[0], {}, "how far apart"),
        (PIXELS, {"SpacingBetweenSlices": 3, "PixelSpacing": None}, "how large a pixel"),
        (PIXELS, {"SpacingBetweenSlices": 3, "PixelSpacing": [0, 0]}, "how large a pixel"),
    ],
)
def test_no_length_is_made_up(pixels, tags, cause):
    save("a/scan.dcm", pixels, **placed(0) | tags)
    with pytest.raises(vx.VolumeError, match=rf"{cause}.*'scan.dcm'. --input-spacing"):
        vx.read_volume("a")
    check("a", pixels.reshape(-1, 5, 6), input_spacing="0.5,0.8,3")


def test_one_slice_is_as_deep_as_it_says():
    save_slices("a", PIXELS[:1], SliceThickness=3)
    save_enhanced("b/0", PIXELS[:1], [0])
    check("a", PIXELS[:1])
    check("b", PIXELS[:1], affine(step=1))
    with pytest.warns(vx.VolumeWarning, match="is one slice"):
        check("b/0", PIXELS[:1], affine(step=1))


def test_slices_without_positions_are_stacked_only_when_asked():
    for k, plane in enumerate(PIXELS):
        save(f"a/{9 - k}", plane, uid.SecondaryCaptureImageStorage, InstanceNumber=8 + k)
    with pytest.raises(vx.VolumeError, match=r"where they lie.*'6'.*--input-spacing"):
        vx.read_volume("a")
    volume = vx.read_volume("a", input_spacing="1,2,3")
    assert np.array_equal(volume, PIXELS.T) and (volume.spacing, volume.orientation) == ((1, 2, 3), None)


def test_one_slice_without_a_position_is_named():
    save_slices("a", PIXELS)
    save("a/3", PIXELS[3], **PLANE)
    with pytest.raises(vx.VolumeError, match=r"where they lie.*: '3'\.$"):
        vx.read_volume("a", input_spacing=1)


@pytest.mark.parametrize("cosines", [None, [0] * 6, [1, 0, 0, 1, 0, 0]])
def test_spacings_are_kept_without_an_orientation(cosines):
    save("a.dcm", PIXELS, PixelSpacing=[0.8, 0.5], SpacingBetweenSlices=-3, ImageOrientationPatient=cosines)
    volume = vx.read_volume("a.dcm")
    assert np.array_equal(volume, PIXELS.T) and (volume.spacing, volume.orientation) == ((0.5, 0.8, 3), None)


def test_an_orientation_without_a_position():
    save("a.dcm", PIXELS, **PLANE, SpacingBetweenSlices=3)
    with pytest.warns(vx.VolumeWarning, match="no position"):
        check("a.dcm", PIXELS, affine() * [1, 1, 1, 0] + np.diag([0, 0, 0, 1]))


def test_shared_groups_with_a_position_at_the_top():
    shared = groups(PixelMeasures={"PixelSpacing": [0.8, 0.5], "SpacingBetweenSlices": 3})
    tags = placed(0) | {"PixelSpacing": [1, 1], "SharedFunctionalGroupsSequence": [shared]}
    check(save("a.dcm", PIXELS, uid.EnhancedCTImageStorage, **tags), PIXELS)


def test_ultrasound_is_placed_relative_to_its_probe():
    shared = groups(
        PlaneOrientationVolume={"ImageOrientationVolume": [1, 0, 0, 0, 1, 0]}, PixelMeasures={"PixelSpacing": [2, 1]}
    )
    own = [groups(PlanePositionVolume={"ImagePositionVolume": [0, 0, 0.5 * k]}) for k in (3, 2, 1, 0)]
    tags = {"SharedFunctionalGroupsSequence": [shared], "PerFrameFunctionalGroupsSequence": own}
    volume = vx.read_volume(save("a.dcm", PIXELS[::-1], uid.EnhancedUSVolumeStorage, **tags))
    assert np.array_equal(volume, PIXELS.T) and (volume.spacing, volume.orientation) == ((1, 2, 0.5), None)


def save_dose(pixels, offsets, name="a.dcm", **tags):
    tags = placed(0) | {"DoseGridScaling": 0.25, "SliceThickness": 1, "GridFrameOffsetVector": offsets} | tags
    return save(name, pixels.astype(np.uint32), uid.RTDoseStorage, **tags)


def test_dose_offsets():
    check(save_dose(PIXELS, [0, 3, 6, 9]), PIXELS / 4)
    check(save_dose(PIXELS[::-1], [0, -3, -6, -9], **placed(3)), PIXELS / 4)
    with pytest.warns(vx.VolumeWarning, match="neither with 0 nor"):
        check(save_dose(PIXELS, [1, 4, 7, 10]), PIXELS / 4)
    with pytest.raises(vx.VolumeError, match="4 frames, but 3 numbers in its GridFrameOffsetVector"):
        vx.read_volume(save_dose(PIXELS, [0, 3, 6]))


@pytest.mark.parametrize("down", [1, -1])
def test_dose_offsets_that_are_coordinates(down):
    tags = {"ImagePositionPatient": [1, 2, -50], "ImageOrientationPatient": [1, 0, 0, 0, down, 0]}
    volume = vx.read_volume(save_dose(PIXELS, [-50, -47, -44, -41], **tags))
    assert np.array_equal(volume, PIXELS[::down].T / 4)
    assert np.allclose(volume.affine[2], [0, 0, 3, -50] if down == 1 else [0, 0, -3, -41])


def test_uneven_dose_offsets():
    save_dose(PIXELS[[0, 1, 3]], [0, 3, 9])
    with pytest.raises(vx.VolumeError, match=r"'a.dcm'.*--fill-gaps"):
        vx.read_volume("a.dcm")
    check("a.dcm", np.stack([PIXELS[0], PIXELS[1], (PIXELS[1] + PIXELS[3]) / 2, PIXELS[3]]) / 4, fill_gaps=True)


def test_the_doses_of_two_beams_are_two_volumes():
    save_dose(PIXELS, [0, 3, 6, 9], "a/1", InstanceNumber=1)
    save_dose(PIXELS + 4, [0, 3, 6, 9], "a/2", InstanceNumber=2)
    with pytest.raises(vx.VolumeError, match="--series"):
        vx.read_volume("a")
    check("a", PIXELS / 4 + 1, series="7.2")


def test_slice_locations():
    locations = [round(NORMAL @ position(k), 4) for k in range(4)]
    check(save("a.dcm", PIXELS, **placed(0), SliceLocationVector=locations), PIXELS)


def save_nuclear(pixels, image_type, k=0, **tags):
    detector = item(ImagePositionPatient=position(k), ImageOrientationPatient=PLANE["ImageOrientationPatient"])
    tags |= {"ImageType": ["ORIGINAL", "PRIMARY", image_type], "DetectorInformationSequence": [detector]}
    return save("a.dcm", pixels, uid.NuclearMedicineImageStorage, PixelSpacing=[0.8, 0.5], **tags)


def test_nuclear_medicine():
    check(save_nuclear(PIXELS, "RECON TOMO", SpacingBetweenSlices=3, SliceVector=[1, 2, 3, 4]), PIXELS)
    check(save_nuclear(PIXELS, "RECON TOMO", SpacingBetweenSlices=3, SliceVector=[4, 3, 2, 1]), PIXELS[::-1])
    check(save_nuclear(PIXELS, "RECON TOMO", k=3, SpacingBetweenSlices=-3), PIXELS[::-1])
    projections = vx.read_volume(save_nuclear(PIXELS, "TOMO", SliceThickness=3))
    assert np.array_equal(projections, PIXELS.T) and projections.affine is None


def test_gated_nuclear_medicine():
    pixels, vectors = (
        distinct_pixels(2, 4, 5, 6),
        {"SliceVector": [1, 2, 3, 4] * 2, "TimeSlotVector": [2] * 4 + [1] * 4},
    )
    save_nuclear(pixels[::-1].reshape(8, 5, 6), "RECON GATED TOMO", SpacingBetweenSlices=3, **vectors)
    for time in range(2):
        check("a.dcm", pixels[time], frame=time)


def test_a_film_of_one_placed_slice_has_time_points():
    save("a.dcm", PIXELS, **placed(0), SliceThickness=3, FrameIncrementPointer=Tag("FrameTime"), FrameTime=40)
    check("a.dcm", PIXELS[2:3], frame=2)
