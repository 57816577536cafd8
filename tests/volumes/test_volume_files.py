"""Each format, against its own library."""

import errno
import gzip
import itertools
import pickle
import re
import struct
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import nibabel
import nrrd
import numpy as np
import pytest
import tifffile
import zarr

import voxelith as vx
from tests.support.scans import (
    OBLIQUE,
    SHEARED,
    load,
    save_dicom,
    save_hdf5,
    save_itk,
    save_nifti,
    save_nrrd,
    save_ome_zarr,
    voxelith,
)
from tests.support.scans import held_or_mapped as held_or_mapped
from tests.support.small_networks import dilated
from voxelith.runtime.budget import Budget
from voxelith.volumes.arrays.pieces import is_mapped

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture
def scan(rng):
    return 2 * rng.integers(-150, 450, (7, 9, 11)).astype(np.int16)


def big(data):
    return data.astype(data.dtype.newbyteorder(">"))


def rescaled(name, data):
    image = nibabel.Nifti1Image((data + 1024) // 2, OBLIQUE)
    image.header.set_slope_inter(2, -1024)
    nibabel.save(image, name)


def big_mha(name, data):
    save_itk(name, data.byteswap())
    Path(name).write_bytes(Path(name).read_bytes().replace(b"MSB = False", b"MSB = True"))


def paged(name, data):
    with tifffile.TiffWriter(name) as file:
        for page in data:
            file.write(page)


def renamed(save, extension):
    return lambda name, data: (save(f"own{extension}", data), Path(f"own{extension}").rename(name))


PLACED = {
    "a.nii": save_nifti,
    "a.nii.gz": save_nifti,
    "Tête 2.NII.GZ": lambda name, data: save_nifti(name, data[..., None], kind=nibabel.Nifti2Image, endianness=">"),
    "slope.nii": rescaled,
    "a.mgz": lambda name, data: nibabel.save(nibabel.MGHImage(data, OBLIQUE), name),
    "Tête 2.MGH": renamed(lambda name, data: nibabel.save(nibabel.MGHImage(data, OBLIQUE), name), ".mgh"),
    "a.nrrd": save_nrrd,
    "Tête 2.NRRD": lambda name, data: save_nrrd(name, big(data), encoding="raw"),
    "text.nrrd": lambda name, data: save_nrrd(name, data, encoding="ascii"),
    "trailing.nrrd": lambda name, data: save_nrrd(
        name,
        data[..., None],
        kinds=["domain"] * 3 + ["list"],
        **{"space directions": np.vstack([OBLIQUE[:3, :3].T, [np.nan] * 3])},
    ),
    "detached.nhdr": save_nrrd,
    "a.mha": save_itk,
    "big.mha": big_mha,
    "Tête 2.MHA": renamed(lambda name, data: save_itk(name, data, compressed=True), ".mha"),
    "detached.mhd": save_itk,
    "série 2": lambda name, data: save_dicom(name, data, slope=2, intercept=-1024),
    "jpeg": lambda name, data: save_dicom(name, data, packed=True),
}
UNPLACED = {
    "a.tif": tifffile.imwrite,
    "Tête 2.TIFF": lambda name, data: tifffile.imwrite(name, data[..., None], byteorder=">", bigtiff=True),
    "imagej.tif": lambda name, data: tifffile.imwrite(name, data.astype("f"), imagej=True, metadata={"axes": "ZYX"}),
    "a.ome.tif": lambda name, data: tifffile.imwrite(name, data, metadata={"axes": "ZYX"}, compression="lzw"),
    "tiled.tif": lambda name, data: tifffile.imwrite(name, data, metadata=None, tile=(16, 16), compression="zlib"),
    "paged.tif": paged,
    "a.zarr": lambda name, data: zarr.create_array(name, data=data, chunks=(4, 4, 4)),
    "Tête 2.ZARR": lambda name, data: zarr.create_array(name, data=big(data)[..., None], zarr_format=2),
    "a.ome.zarr": lambda name, data: save_ome_zarr(name, data[None, None]),
    "a.npy": np.save,
    "Tête 2.NPY": renamed(lambda name, data: np.save(name, np.asfortranarray(big(data)[..., None])), ".npy"),
    "a.h5": lambda name, data: save_hdf5(name, raw=data, notes=np.ones(3)),
    "Tête 2.HDF5": lambda name, data: save_hdf5(name, **{"group/raw": big(data)[None, ..., None]}),
}
SAVERS = PLACED | UNPLACED


@pytest.mark.usefixtures("held_or_mapped")
@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.one_in(4)
def test_one_scan_in_each_format_gives_the_same_labels(rng, scan, name):
    SAVERS[name](name, scan)
    volume, graph = vx.read_volume(name), dilated(rng)
    assert np.array_equal(volume, scan) and volume.data.dtype.isnative
    assert np.allclose(volume.affine, OBLIQUE, atol=1e-4) if name in PLACED else volume.affine is None
    vx.predict_file(graph, name, "out.npy", "labels", scale="zscore")
    want = vx.predict(graph, (scan - scan.mean()) / scan.std(), "labels")
    assert np.array_equal(np.load("out.npy"), want) and len(np.unique(want)) > 1


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "jpeg", "a.tif", "tiled.tif", "a.npy"])
def test_what_memory_does_not_hold_is_mapped(scan, monkeypatch, name):
    SAVERS[name](name, scan)
    monkeypatch.setattr(Budget, "holds", lambda *_: False)
    assert is_mapped(vx.read_volume(name).data)


WRITTEN = [".nii", ".NII.GZ", ".mgz", ".mgh", ".nrrd", ".MHA", ".tif", ".ome.tif", ".btf", ".zarr", ".ome.zarr", ".npy"]


@pytest.mark.parametrize("extension", WRITTEN)
@pytest.mark.parametrize(
    ("channels", "dtype"), [((), "u1"), ((), "u2"), ((), "i4"), ((3,), "f4"), ((2,), "f2"), ((), "?")]
)
def test_values_and_geometry_are_written(rng, extension, channels, dtype):
    data, name = rng.integers(0, 40000, (*channels, 4, 5, 6)).astype(dtype), f"ré sult{extension}"
    place = SHEARED * [-1 if dtype in ("u2", "f4") else 1, 1, 1, 1]  # Both hands.
    vx.write_volume(name, vx.Volume(data, place))
    assert [path.name for path in Path().iterdir()] == [name]
    theirs, affine = load(name)
    assert np.array_equal(theirs, data) and (affine is None or np.allclose(affine, place, atol=1e-4))
    ours = vx.read_volume(name)
    assert np.array_equal(ours, data) and (extension == ".npy" or np.allclose(ours.affine, place, atol=1e-4))
    with pytest.raises(vx.OutputError, match="exists already"):
        vx.write_volume(name, data)
    vx.write_volume(name, data[..., ::-1], overwrite=True)
    assert np.array_equal(load(name)[0], data[..., ::-1])


@pytest.mark.parametrize("extension", WRITTEN)
@pytest.mark.parametrize("channels", [(), (3,)])
def test_short_axes_keep_their_places(rng, extension, channels):
    """Libraries drop axes of 1, and take a last one of 1, 3 or 4 for colours."""
    for grid in itertools.product((1, 5), (1, 6), (1, 3, 4)):
        data = rng.integers(0, 256, (*channels, *grid), np.uint8)
        vx.write_volume(name := f"a{extension}", vx.Volume(data, SHEARED), overwrite=True)
        axes = "czyx"[-data.ndim :] if extension == ".npy" else None
        assert np.array_equal(vx.read_volume(name, input_axes=axes), data)


MICROSCOPY = {
    "a.tif": lambda name, data: tifffile.imwrite(
        name, data, imagej=True, resolution=(4, 2), metadata={"axes": "ZYX", "spacing": 2, "unit": "\\u00B5m"}
    ),
    "a.ome.tif": lambda name, data: tifffile.imwrite(
        name,
        data,
        metadata={"axes": "ZYX", "PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}
        | {"PhysicalSizeY": 0.5, "PhysicalSizeZ": 2},
    ),
    "a.ome.zarr": lambda name, data: save_ome_zarr(name, data[None, None], version=3),
    "a.nrrd": lambda name, data: nrrd.write(name, data, {"spacings": [2, 0.5, 0.25], "units": ["um"] * 3}),
}


@pytest.mark.parametrize("source", MICROSCOPY)
def test_a_microscopes_spacing_reaches_the_output(rng, scan, source):
    MICROSCOPY[source](source, scan)
    for name in ("o.tif", "o.ome.tif", "o.ome.zarr", "o.nii", "o.mha"):
        vx.predict_file(dilated(rng), source, name, "labels", spacing="1um")
        assert np.allclose(vx.read_volume(name).spacing, [2e-3, 5e-4, 2.5e-4])
    with tifffile.TiffFile("o.tif") as imagej, tifffile.TiffFile("o.ome.tif") as ome:
        assert (imagej.imagej_metadata["spacing"], imagej.imagej_metadata["unit"]) == (2, "micron")
        assert imagej.pages.first.resolution == (4, 2) and imagej.series[0].axes == ome.series[0].axes == "ZYX"
        assert 'PhysicalSizeX="0.25"' in ome.ome_metadata
    (image,) = zarr.open("o.ome.zarr").attrs["ome"]["multiscales"]
    scale, *shift = image["datasets"][0]["coordinateTransformations"]
    assert scale["scale"] == [2, 0.5, 0.25] and [axis["unit"] for axis in image["axes"]] == ["micrometer"] * 3
    assert shift == [{"type": "translation", "translation": [10] * 3}] * (source == "a.ome.zarr")


@pytest.mark.parametrize(
    ("space", "signs"),
    [("right-anterior-superior-time", [1, 1]), ("LAST", [-1, 1]), ("left-posterior-superior-time", [-1, -1])],
)
def test_an_nrrd_space_with_time(scan, space, signs):
    affine = np.diag([*signs, 1, 1]) @ OBLIQUE
    steps = np.column_stack([affine[:, :3], [0, 0, 0, 1]]).T
    nrrd.write("a.nrrd", scan[..., None], {"space": space, "space directions": steps, "space origin": affine[:, 3]})
    assert np.allclose(vx.read_volume("a.nrrd").affine, OBLIQUE)


def test_an_nrrd_space_without_anatomy_keeps_its_place(scan):
    place = {"space directions": OBLIQUE[:3, :3].T, "space origin": OBLIQUE[:3, 3]}
    nrrd.write("a.nrrd", scan, {"space dimension": 3, **place})
    vx.write_volume("b.nrrd", volume := vx.read_volume("a.nrrd"))
    assert volume.orientation is None
    assert all(np.allclose(nrrd.read_header("b.nrrd")[name], value) for name, value in place.items())


def test_nifti_units_and_missing_codes():
    image = nibabel.Nifti1Image(np.ones((2, 3, 4), "f"), np.diag([20, 30, 40, 1]))
    image.header.set_xyzt_units("micron")
    nibabel.save(image, "a.nii")
    assert np.allclose(vx.read_volume("a.nii").spacing, [0.02, 0.03, 0.04])
    image.set_sform(None, 0)
    nibabel.save(image, "a.nii")
    with pytest.raises(vx.VolumeError, match=r"does not say how it is oriented.*--input-orient"):
        vx.prepare(vx.read_volume("a.nii"), orient="RAS")
    assert vx.prepare(vx.read_volume("a.nii", input_orient="spl"), orient="RAS").grid == (4, 3, 2)


FOUR_D = {
    "a.nii": lambda name, data: save_nifti(name, np.moveaxis(data, 0, 3)),
    "a.npy": np.save,
    "a.tif": lambda name, data: tifffile.imwrite(name, data, photometric="minisblack"),
    "time.tif": lambda name, data: tifffile.imwrite(name, data, imagej=True, metadata={"axes": "TZYX"}),
    "time.ome.zarr": lambda name, data: save_ome_zarr(name, data[:, None]),
    "dicom": lambda name, data: [save_dicom(name, frame, time=time) for time, frame in enumerate(data)],
}


@pytest.mark.parametrize("name", FOUR_D)
def test_time_or_channels(rng, scan, name):
    FOUR_D[name](name, data := np.stack([scan, scan + 2, -scan]))
    vx.Graph(vx.conv(vx.input("x"), np.ones((1, 1, 1, 1, 1), "f"))).save("m.onnx")
    said = voxelith(f"run m.onnx {name} -o o.npy", 1)
    assert "--frame" in said and ("3 time points" if name.startswith("time") else "time or channels") in said
    assert "has 3 time point(s)" in voxelith(f"run m.onnx {name} -o o.npy --frame 3", 1)
    voxelith(f"run m.onnx {name} -o o.npy --frame 2")
    assert np.array_equal(np.load("o.npy")[0], -scan)
    axes = {"a.nii": "ijkc", "dicom": "ijkc", "time.ome.zarr": "ctzyx"}.get(name, "czyx")
    assert np.array_equal(vx.read_volume(name, input_axes=axes, channel=[2, 0]), data[[2, 0]])


def test_axes_that_a_file_names(scan):
    tifffile.imwrite("zcyx.tif", np.stack([scan, -scan], 1), imagej=True, metadata={"axes": "ZCYX"})
    save_itk("vector.mha", both := np.stack([scan, -scan]))
    save_itk("vector.nrrd", both)
    np.save("last.npy", np.stack([scan, -scan], 3))
    for name, axes in {"zcyx.tif": None, "vector.mha": None, "vector.nrrd": None, "last.npy": "zyxc"}.items():
        assert np.array_equal(vx.read_volume(name, input_axes=axes), both)
    tifffile.imwrite("video.tif", scan, imagej=True, metadata={"axes": "TYX"})
    assert np.array_equal(vx.read_volume("video.tif"), scan)
    tifffile.imwrite("cyx.tif", scan, imagej=True)
    with pytest.raises(vx.VolumeError, match=r"calls its axes cyx.*--input-axes.*zyx"):
        vx.read_volume("cyx.tif")
    assert np.array_equal(vx.read_volume("cyx.tif", input_axes="zyx"), scan)


def test_a_file_of_several_images(scan):
    save_hdf5("a.h5", raw=scan, truth=-scan)
    for name, data in {"raw": scan, "truth": -scan}.items():
        zarr.open_group("a.zarr").create_array(name, data=data)
        tifffile.imwrite("a.tif", data, append=True, metadata={"name": name})
    for name in ("a.h5", "a.zarr", "a.tif"):
        with pytest.raises(vx.VolumeError, match=r"holds 2 \w+\. --series picks one of: '(raw|0)'"):
            vx.read_volume(name)
        assert np.array_equal(vx.read_volume(name, series="truth"), -scan)


def test_several_files_are_channels(scan):
    save_nifti("a.nii", scan)
    nibabel.save(nibabel.Nifti1Image(scan / np.float32(8), OBLIQUE).as_reoriented([[2, -1], [0, 1], [1, -1]]), "b.nii")
    assert np.array_equal(vx.read_volume(["a.nii", "b.nii"]), [scan, scan / 8])
    save_nifti("moved.nii", scan, OBLIQUE + np.eye(4, k=3))
    save_nifti("small.nii", scan[1:])
    for other, words in {"moved.nii": "voxels apart", "small.nii": "'small.nii' has 6 x 9 x 11"}.items():
        with pytest.raises(vx.VolumeError, match=f"must be on one grid.*{words}"):
            vx.read_volume(["a.nii", other])


@pytest.mark.usefixtures("held_or_mapped")
@pytest.mark.parametrize("name", [name for name in SAVERS if re.search(r"\.(?!zarr|nhdr|mhd)\w+$", name, re.I)])
@pytest.mark.parametrize("kept", [0, 0.03, 0.3, 0.7])
def test_a_truncated_file_is_refused(scan, capfd, name, kept):
    SAVERS[name](name, scan)
    Path(name).write_bytes(Path(name).read_bytes()[: int(kept * Path(name).stat().st_size)])
    with pytest.raises(vx.VolumeError, match=re.escape(name)):
        vx.read_volume(name)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (KeyError("key"), r"'a\.nii' could not be read: 'key' \(KeyError\)"),
        (OSError(errno.EIO, "Input/output error"), r"Cannot read 'a\.nii': Input/output error"),
    ],
)
def test_an_error_of_a_reader_is_not_called_damage(scan, monkeypatch, error, words):
    save_nifti("a.nii", scan)
    monkeypatch.setattr("voxelith.volumes.formats.nifti.read_voxels", Mock(side_effect=error))
    with pytest.raises(vx.VolumeError, match=words):
        vx.read_volume("a.nii")


def test_a_whole_file_that_holds_no_numbers_is_not_called_damaged():
    np.save("a.npy", np.full((2, 2, 2), None))
    with pytest.raises(vx.VolumeError, match="is not a grid of real numbers: it holds object"):
        vx.read_volume("a.npy")


def replaced(name, old, new, packed=False):
    content = (gzip.decompress if packed else bytes)(Path(name).read_bytes())
    assert old in content
    Path(name).write_bytes((gzip.compress if packed else bytes)(content.replace(old, new)))


def test_a_header_that_declares_too_much_takes_no_memory(scan):
    """Each declares 2 to 4 GB: little enough that the system would grant it."""
    for name in ("a.nii", "a.mgz", "a.nrrd", "Tête 2.NRRD", "a.mha", "Tête 2.MHA", "a.npy", "a.tif", "tiled.tif"):
        SAVERS[name](name, scan)
    save_nifti("a.nii.gz", scan)
    for name in ("a.nii", "a.nii.gz"):
        replaced(name, struct.pack("<3h", 7, 9, 11), struct.pack("<3h", *[1000] * 3), name.endswith("gz"))
    replaced("a.mgz", struct.pack(">3i", 7, 9, 11), struct.pack(">3i", *[1000] * 3), True)
    for name in ("a.nrrd", "Tête 2.NRRD", "a.mha", "Tête 2.MHA"):
        replaced(name, b" 7 9 11", b" 1000 1000 1000")
    replaced("a.npy", b"(7, 9, 11), }        ", b"(1000, 1000, 1000), }")
    for name in ("a.tif", "tiled.tif"):
        with tifffile.TiffFile(name, mode="r+") as file:
            for page in file.pages:
                for tag in ("ImageWidth", "ImageLength"):
                    page.tags[tag].overwrite(16000)
    for path in save_dicom("dicom", scan):
        for element, size in ((0x10, 9), (0x11, 7)):
            replaced(path, *(struct.pack("<HH2sHH", 0x28, element, b"US", 2, n) for n in (size, 32000)))
    code = """
import os, voxelith as vx
from voxelith.system.limits import highest_resident_bytes
for name in os.listdir():
    try:
        print(name, vx.read_volume(name))
    except vx.VolumeError as error:
        assert "truncated or damaged" in str(error), error
assert highest_resident_bytes() < 500e6
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_a_lazy_volume_is_indexed_as_an_array_is(scan):
    zarr.create_array("a.zarr", data=scan, chunks=(3, 4, 5))
    lazy = vx.prepare(vx.read_volume("a.zarr", input_orient="LIA"), orient="RAS").data
    want, lazy = scan[::-1, ::-1].transpose(0, 2, 1), pickle.loads(pickle.dumps(lazy))
    for index in np.s_[..., 2, -1, (1, 2, 3), np.s_[::-2, 1:5], np.s_[..., 7:1:-3], np.s_[3:3], np.s_[:, -2, ...]]:
        assert np.array_equal(lazy[index], want[index])


@pytest.mark.parametrize(("module", "name", "extra"), [("SimpleITK", "a.mha", "itk"), ("tifffile", "a.tif", "tiff")])
def test_a_missing_library_names_its_extra(scan, module, name, extra):
    SAVERS[name](name, scan)
    code = f"import sys; sys.modules[{module!r}] = None; import voxelith; voxelith.read_volume({name!r})"
    assert (
        f'pip install ".[{extra}]"'
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )
