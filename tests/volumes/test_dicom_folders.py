"""Folders of DICOM as they arrive: with litter, links, old files, and copies that stopped halfway."""

import os
import warnings
from pathlib import Path

import pydicom
import pytest
from pydicom import uid

import voxelith as vx
from tests.support.dicom_files import STRICT, check, distinct_pixels, item, placed, save, save_enhanced, save_slices
from tests.support.systems import make_link, make_pipe

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings(STRICT)]
PIXELS = distinct_pixels(4, 5, 6)


def test_litter_and_whole_reports_are_passed_over():
    paths = save_slices("a", PIXELS)
    for name in ("._0", ".DS_Store", "Thumbs.db", "__MACOSX/0", "@eaDir/0/SYNOINDEX", ".Trash/1"):
        Path("a", name).parent.mkdir(parents=True, exist_ok=True)
        Path("a", name).write_bytes(paths[0].read_bytes()[:-9])
    for name, kind in {"DICOMDIR": uid.MediaStorageDirectoryStorage, "plan": uid.RTPlanStorage}.items():
        item(SOPClassUID=kind, SOPInstanceUID="1.2.4").save_as(f"a/{name}", implicit_vr=True, enforce_file_format=True)
    assert check("a", PIXELS).files == paths


@pytest.mark.parametrize(("content", "reason"), [(b"", "empty"), (bytes(900), "not DICOM"), (b"<html>", "not DICOM")])
def test_a_file_that_is_no_slice_is_named(content, reason):
    paths = save_slices("a", PIXELS)
    paths[3].write_bytes(content)
    with pytest.warns(vx.VolumeWarning, match=rf"'a' has 1 file.*'3' \({reason}\)"):
        check("a", PIXELS[:3])
    paths = save_slices("a", PIXELS)
    paths[1].write_bytes(content)
    with pytest.raises(vx.VolumeError, match=rf"missing slice.*'1' \({reason}\)"):
        vx.read_volume("a")


@pytest.mark.skipif(os.name == "nt", reason="Links need a privilege on Windows, and it has no such pipes.")
def test_links_and_pipes():
    for path in save_slices("store", PIXELS):
        Path("a").mkdir(exist_ok=True)
        make_link(Path("a", path.name), path.absolute())
    for name, target in {"gone": "nowhere", "loop": "loop", "up": ".."}.items():
        make_link(Path("a", name), target)
    make_pipe("a/pipe")
    with pytest.warns(vx.VolumeWarning, match=r"'gone' \(a broken link\), 'loop' .*'pipe' .*'up' \(a link to a folder"):
        check("a", PIXELS)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian])
def test_a_slice_that_is_cut_off_anywhere_is_named(syntax):
    save_enhanced("a/first", PIXELS[:2], [0, 1], syntax=syntax)
    whole = save_enhanced("a/last", PIXELS[2:3], [2], syntax=syntax).read_bytes()
    for length in range(0, len(whole) - 2, 3):
        Path("a/last").write_bytes(whole[:length])
        with pytest.raises((vx.VolumeError, vx.VolumeWarning), match="'last'"):
            vx.read_volume("a")


def test_a_damaged_series_does_not_stop_another():
    save_slices("a", PIXELS)
    others = save_slices("a", PIXELS, "other", SeriesNumber=8, SeriesInstanceUID="1.2.3.8")
    others[0].write_bytes(others[0].read_bytes()[:-9])
    others[1].write_bytes(others[1].read_bytes()[:-100])
    with pytest.warns(vx.VolumeWarning, match="'other1'"):
        check("a", PIXELS, series=7)
    with pytest.raises(vx.VolumeError, match="'other0', that is truncated"):
        vx.read_volume("a", series=8)


@pytest.mark.parametrize("keeps_meta", [False, True])
@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian])
def test_files_with_no_preamble(syntax, keeps_meta):
    whole = save("a.dcm", PIXELS, syntax=syntax, **placed(0), SpacingBetweenSlices=3)
    for path in [whole, *save_slices("a", PIXELS, syntax=syntax)]:
        meta_bytes = 12 + pydicom.dcmread(path).file_meta.FileMetaInformationGroupLength
        path.write_bytes(path.read_bytes()[132 + meta_bytes * (not keeps_meta) :])
    check("a", PIXELS)
    check("a.dcm", PIXELS)
    check(Path("a.dcm").rename("IM0001"), PIXELS)


def test_a_file_without_an_image():
    item(SOPClassUID=uid.RTPlanStorage, SOPInstanceUID="1.2.4").save_as("plan.dcm", implicit_vr=True)
    Path("empty.dcm").touch()
    Path("text.dcm").write_text("notes")
    for name, cause in {"plan": "DICOM, but holds no image", "empty": "empty", "text": "not DICOM"}.items():
        with pytest.raises(vx.VolumeError, match=f"'{name}.dcm' is {cause}"):
            vx.read_volume(f"{name}.dcm")


def test_departures_from_the_standard_make_no_noise():
    for path in save_slices("a", PIXELS, SpecificCharacterSet="ISO_IR 100"):
        path.write_bytes(path.read_bytes().replace(b"1.2.3.7", b"1.02.x7").replace(b"ISO_IR 100", b"ISO IR 100"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        check("a", PIXELS)
