"""NIfTI, Analyze and FreeSurfer files, as other programs write them."""

from pathlib import Path

import pytest

from voxelith.volumes.formats import is_companion

pytestmark = pytest.mark.usefixtures("here")


def test_only_the_voxels_of_a_pair_are_a_companion():
    companions = ["a.img", "b.img.gz", "c.1.IMG", "d.img.gz"]
    for name in [*companions, "a.hdr", "b.hdr", "c.1.HDR", "d.hdr.gz", "alone.img", "a.nii"]:
        Path(name).touch()
    assert sorted(path.name for path in Path().iterdir() if is_companion(path)) == companions
