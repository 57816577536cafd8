"""Finding a cohort's cases by a glob pattern."""

from pathlib import Path

import numpy as np
import pytest

import voxelith as vx
from tests.support.scans import save_dicom
from tests.support.systems import make_link
from voxelith.volumes.folders import list_cases

pytestmark = pytest.mark.usefixtures("here")


def touch(*names):
    for name in names:
        Path("in", name).parent.mkdir(parents=True, exist_ok=True)
        Path("in", name).touch()


def listed(pattern, channels=1, outputs=()):
    return list_cases(Path("in"), channels, list(map(Path, outputs)), pattern)


def names(pattern, **options):
    """A case that fails has an exclamation mark."""
    return [case.name + "!" * bool(case.fault) for case in listed(pattern, **options)]


@pytest.mark.parametrize(
    "pattern", ["**/*_T1w.nii", "*.nii", "*/*.nii", "s?/**/*.nii", "**/anat/**/*.nii", "./s[2-3]/*.nii", "**/**/*.nii"]
)
def test_a_pattern_finds_what_pathlib_finds(pattern):
    touch("a_T1w.nii", "s1/anat/s1_T1w.nii", "s1/anat/s1_T2w.nii", "s2/b_T1w.nii", "t/anat/x/anat/c_T1w.nii")
    cases = listed(pattern)
    assert sorted(case.paths[0] for case in cases) == sorted(set(Path("in").glob(pattern)))
    assert [Path("in", f"{case.name}.nii") for case in cases] == [case.paths[0] for case in cases]


@pytest.mark.parametrize("pattern", ["**", "**/*"])
def test_only_volumes_match(pattern):
    touch("s/a.nii.gz", "s/a.json", "s/README", "s/b.hdr", "s/b.img", "s/c.ome.zarr/0/x.npy", "s/notes/n.txt")
    touch("s/d/zarr.json", "s/d/x.npy", "s/e.zarr.partial/x.npy", ".git/a.nii", "s/._a.nii", "__MACOSX/s/a.nii")
    save_dicom("in/s/ct/1.2.3", np.zeros((2, 2, 2)))
    assert names(pattern) == ["s/a", "s/b", "s/c", "s/ct/1.2.3", "s/d"]


def test_a_series_is_matched_by_its_folder():
    save_dicom("in/s1/ct", np.zeros((2, 2, 2)))
    save_dicom("in/s2/ct/DICOM/0001", np.zeros((2, 2, 2)))
    touch("s3/ct/notes.txt")
    assert names("**/ct") == names("*/ct") == ["s1/ct", "s2/ct"]
    with pytest.raises(vx.VolumeError, match=r"matches the DICOM file .* folder of each series"):
        listed("**/I1*")


def test_the_batch_s_own_folders_are_passed_over():
    touch("s/a.nii", "derivatives/out/s/a.nii", "derivatives/other/a.nii")
    make_link("in/link", "derivatives/out/s")
    assert names("**/*.nii", outputs=["in/derivatives/out"]) == ["derivatives/other/a", "s/a"]
    assert names("s/*.nii", outputs=[".", "in"]) == ["s/a"]


def test_links_are_followed_but_not_in_circles():
    touch("s/a.nii", "../elsewhere/b.nii", "../beside.nii")
    for link, target in {
        "in/t": "../elsewhere",
        "in/s/up": "../..",
        "in/s/same": ".",
        "elsewhere/back": "../in",
    }.items():
        make_link(Path(link), target)
    assert names("**/*.nii") == ["s/a", "t/b"]


def test_a_bad_link_fails_if_it_may_hide_a_match():
    touch("s1/a_T1w.nii")
    for name in ("s2", "s1/b_T1w.nii", "s1/b_T2w.nii", "s1/events.tsv.gz"):
        make_link(Path("in", name), "nowhere")
    make_link("in/s3", "s3")
    assert names("**/*_T1w.nii") == ["s1/a_T1w", "s1/b_T1w!", "s2!", "s3!"]
    assert names("s1/a*") == ["s1/a_T1w"]


def test_a_folder_that_may_not_be_read_is_a_case_that_fails(monkeypatch):
    def guarded(path, iterdir=Path.iterdir):
        if path.name == "private":  # Modes would not stop root.
            raise PermissionError(13, "Permission denied", str(path))
        return iterdir(path)

    touch("s/a.nii", "s/private/a.nii")
    monkeypatch.setattr(Path, "iterdir", guarded)
    assert names("**/*.nii") == ["s/a", "s/private!"]
    assert listed("**/*.nii")[1].fault == f"Cannot read {str(Path('in/s/private'))!r}: Permission denied."
    assert names("*/*.nii") == ["s/a"]


def test_channels_are_joined_within_each_subfolder():
    touch("s/a_0000.nii", "s/a_0001.nii", "t/a_0000.nii", "u/a_0001.nii")
    assert names("**/*.nii", channels=2) == ["s/a", "t/a!", "u/a!"]
    assert listed("**/*.nii", channels=2)[0].paths == (Path("in/s/a_0000.nii"), Path("in/s/a_0001.nii"))


@pytest.mark.parametrize("pattern", ["/in/*.nii", "../in/*.nii", "s/../*.nii", "", ".", 3])
def test_a_pattern_must_stay_in_the_folder(pattern):
    touch("a.nii")
    with pytest.raises(vx.ArgumentError, match="pattern"):
        listed(pattern)


def test_no_match_is_an_error():
    with pytest.raises(vx.VolumeError, match="Cannot read 'in'"):
        listed("*.nii")
    touch("s/a.nii")
    with pytest.raises(vx.VolumeError, match=r"No volume in 'in' matches the pattern '\*.nii'.*all subfolders"):
        listed("*.nii")
