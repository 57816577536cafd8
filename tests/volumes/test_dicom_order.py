"""Time points, copies, localisers and concatenations: which DICOM frames make the volume, and in which order."""

from pathlib import Path

import numpy as np
import pytest

import voxelith as vx
from tests.support.dicom_files import STRICT, check, distinct_pixels, placed, save, save_enhanced, save_slices

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings(STRICT)]
TIMES = distinct_pixels(3, 4, 5, 6)
PIXELS = TIMES[0]


def check_times(name, times=TIMES, **options):
    for time, pixels in enumerate(times):
        check(name, pixels, frame=time, **options)


def save_times(tags, times=TIMES):
    """`tags` has a value for each time point. The files' names and their numbers run against time."""
    for time, pixels in enumerate(times):
        own = {"InstanceNumber": 9 - time} | {keyword: values[time] for keyword, values in tags.items()}
        save_slices("a", pixels, f"{9 - time}-", **own)


@pytest.mark.parametrize(
    "tags",
    [
        {"TemporalPositionIdentifier": [1, 2, 10]},
        {"TriggerTime": [0, 90, 180], "AcquisitionTime": ["120002", "120000", "120001"]},
        {"TriggerTime": [402.5, 400, 405], "AcquisitionTime": ["120000", "120001", "120002"]},
        {"NominalPercentageOfCardiacPhase": [0, 40, 75]},
        {"FrameReferenceTime": [500, 1500, 12000]},
        {"AcquisitionTime": ["095959.5", "095959.75", "1000"]},
        {"AcquisitionTime": ["235958", "235959", "000001"], "AcquisitionDate": ["20200131", "20200131", "20200201"]},
        {"AcquisitionTime": ["235958", "235959", "000001"], "InstanceNumber": [1, 2, 3]},
        {"AcquisitionDateTime": ["20200131235959-0500", "20200201000000-0500", "20200201000001-0500"]},
        {"AcquisitionNumber": [1, 2, 3]},
        {"EchoTime": [2.5, 5, 10]},
        {"InstanceNumber": [-2, 9, 10]},
    ],
    ids="+".join,
)
def test_the_tags_order_the_time_points(tags):
    save_times(tags)
    check_times("a")


def test_an_order_that_no_tag_gives():
    save_times({"InstanceNumber": [1, 1, 1]})
    with pytest.raises(vx.VolumeError, match=r"no tag gives their order in time: '7-0', '8-0', '9-0'"):
        vx.read_volume("a", frame=0)


@pytest.mark.parametrize(
    ("group", "keyword"),
    [
        ("FrameContent", "TemporalPositionIndex"),
        ("FrameContent", "DimensionIndexValues"),
        ("CardiacSynchronization", "NominalCardiacTriggerDelayTime"),
        ("UnassignedPerFrameConvertedAttributes", "TemporalPositionIdentifier"),
    ],
)
def test_enhanced_frames_in_any_order(rng, group, keyword):
    times, slices = np.divmod(rng.permutation(12), 4)
    save_enhanced("a.dcm", TIMES[times, slices], slices, [{group: {keyword: int(time) + 1}} for time in times])
    check_times("a.dcm")


def test_one_enhanced_file_for_each_time():
    for time, pixels in enumerate(TIMES):
        own = [{"FrameContent": {"TemporalPositionIndex": time + 1}}] * 4
        save_enhanced(f"a/{9 - time}", pixels, range(4), own, InstanceNumber=9 - time)
    check_times("a")
    check("a", TIMES[2], series="7.1")  # Each file also has a name of its own.


def test_one_enhanced_file_for_each_slice():
    for k in range(4):
        save_enhanced(f"a/{k}", TIMES[:, k], [k] * 3)
    check_times("a")


def test_magnitude_and_phase_in_files_for_each_time():
    for time, pixels in enumerate(TIMES):
        for offset, kind in enumerate("MP"):
            save_enhanced(f"a/{kind}{time}", pixels + offset, range(4), ImageType=kind, InstanceNumber=time)
    with pytest.raises(vx.VolumeError, match=r"holds 2 series.*'7-1'.*'7-2'"):
        vx.read_volume("a", frame=0)
    check_times("a", TIMES + 1, series="7-2")


def test_echoes_at_several_times():
    times = distinct_pixels(4, 4, 5, 6)
    save_times({"EchoNumbers": [1, 1, 2, 2], "TemporalPositionIdentifier": [1, 2, 1, 2]}, times)
    with pytest.warns(vx.VolumeWarning, match=r"2 values of EchoNumbers.*--series 7:EchoNumbers=2"):
        vx.read_volume("a", frame=0)
    check_times("a", times[2:], series="7:EchoNumbers=2")
    with pytest.raises(vx.VolumeError, match="no image with EchoNumbers 3"):
        vx.read_volume("a", series="7:EchoNumbers=3")


def test_a_time_point_that_lacks_a_slice():
    save_times({"AcquisitionNumber": [1, 2, 3]})
    Path("a/7-3").unlink()
    with pytest.raises(vx.VolumeError, match=r"one has 2: '8-3', '9-3'. --series 7:AcquisitionNumber=[12] reads"):
        vx.read_volume("a", frame=2)
    check("a", TIMES[1], series="7:AcquisitionNumber=2")


def test_positions_that_lack_different_time_points():
    save_times({"TemporalPositionIdentifier": [1, 2, 3]})
    for name in ("7-0", "7-1", "7-2", "8-3"):
        Path("a", name).unlink()
    with pytest.raises(vx.VolumeError, match="different values of TemporalPositionIdentifier"):
        vx.read_volume("a", frame=1)


def test_time_points_may_differ_by_rounding_but_not_by_a_shift():
    save_times({}, TIMES[:2])
    save("a/8-1", TIMES[1, 1], **placed(1.002), InstanceNumber=8)
    assert np.array_equal(vx.read_volume("a", frame=1), PIXELS.T)
    corner = np.add(placed(1)["ImagePositionPatient"], [0, 0, 5]).tolist()
    save("a/8-1", TIMES[1, 1], **placed(1) | {"ImagePositionPatient": corner}, InstanceNumber=8)
    with pytest.raises(vx.VolumeError, match=r"5 mm apart.*'8-1'"):
        vx.read_volume("a", frame=1)


@pytest.mark.parametrize("copied", [[2], [0, 3], range(4)])
@pytest.mark.parametrize("number", [1, 2])
def test_slices_that_were_exported_twice(copied, number):
    save_slices("a", PIXELS, InstanceNumber=1)
    for k in copied:  # They are stored in another way, and have the same values.
        save(f"a/again{k}", PIXELS[k] + 10, **placed(k), InstanceNumber=number, RescaleIntercept=-10)
    with pytest.warns(vx.VolumeWarning, match=f"copies.*'again{copied[0]}'"):
        check("a", PIXELS)


def test_enhanced_files_and_frames_that_are_there_twice():
    save_enhanced("a/1", PIXELS, range(4))
    save_enhanced("a/2", PIXELS, range(4))
    save_enhanced("b.dcm", PIXELS[[0, 1, 1, 2, 3]], [0, 1, 1, 2, 3])
    for name in ("a", "b.dcm"):
        with pytest.warns(vx.VolumeWarning, match="copies"):
            check(name, PIXELS)


def test_a_slice_with_other_values_is_no_copy():
    save_slices("a", PIXELS, SOPInstanceUID="1.2.4")
    save("a/other", PIXELS[2], **placed(2), SOPInstanceUID="1.2.4", RescaleSlope=2)
    with pytest.raises(vx.VolumeError, match="one has 2: '2', 'other'"):
        vx.read_volume("a")


def test_equal_time_points_are_no_copies():
    save_times({"TriggerTime": [0, 100]}, [PIXELS, PIXELS])
    check_times("a", [PIXELS, PIXELS])


def test_blank_slices_of_several_time_points_are_no_copies():
    times = TIMES * np.uint16([0, 1, 1, 1])[:, None, None]
    save_times({"InstanceNumber": [1, 2, 3]}, times)
    check_times("a", times)
    save("a/again", times[1, 2], **placed(2), InstanceNumber=2)
    with pytest.warns(vx.VolumeWarning, match=r"copies of other images in 'again'\.$"):
        check_times("a", times)


@pytest.mark.parametrize(("number", "name"), [(7, "7.2"), (1, "1")])
def test_a_localiser_is_left_out_and_named(number, name):
    save_slices("a", PIXELS, ImageType=["ORIGINAL", "PRIMARY", "AXIAL"])
    tags = {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"], "SliceThickness": 3, "SeriesNumber": number}
    save("a/scout", TIMES[1, 0], **placed(0), **tags)
    with pytest.warns(vx.VolumeWarning, match=f"localisers, in 'scout'. --series {name} "):
        check("a", PIXELS)
    check("a", TIMES[1, :1], series=name)


def test_an_enhanced_file_of_two_orientations():
    axial = {"PlaneOrientation": {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0]}}
    save_enhanced("a.dcm", np.concatenate([PIXELS, TIMES[1, :1]]), [0, 1, 2, 3, 0], [{}] * 4 + [axial])
    with pytest.raises(vx.VolumeError, match=r"holds 2 series.*'7.1' \(no description, 4 slice"):
        vx.read_volume("a.dcm")
    check("a.dcm", PIXELS, series="7.1")


def save_concatenation(total=None):
    """Three time points in three parts, which end in the middle of time points."""
    frames, slices = TIMES.reshape(12, 5, 6), list(range(4)) * 3
    for number, part in enumerate([slice(0, 3), slice(3, 11), slice(11, 12)], start=1):
        tags = {"InConcatenationNumber": number, "ConcatenationFrameOffsetNumber": part.start}
        tags |= {"ConcatenationUID": "1.2.5", "InConcatenationTotalNumber": total, "InstanceNumber": 1}
        save_enhanced(f"a/{4 - number}.dcm", frames[part], slices[part], **tags)


def test_a_concatenation():
    save_concatenation()
    check_times("a")
    with pytest.warns(vx.VolumeWarning, match="1 of the 2 or more parts.*name their folder"):
        check("a/3.dcm", PIXELS[:3])


@pytest.mark.parametrize(("total", "missing"), [(3, "1.dcm"), (None, "2.dcm"), (None, "3.dcm")])
def test_a_concatenation_that_lacks_a_part(total, missing):
    save_concatenation(total)
    Path("a", missing).unlink()
    with pytest.raises(vx.VolumeError, match="only 2 of the 3 or more parts"):
        vx.read_volume("a", frame=0)
