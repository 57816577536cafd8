"""What Zarr, OME-Zarr and HDF5 files say of their axes and chunks, and how results keep it."""

import itertools
import json
import pickle
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import tifffile
import zarr

import voxelith as vx
from tests.support.scans import distinct, load, save_ome_zarr

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("error::UserWarning")]

SCAN = distinct((4, 5, 6), "u1") + np.uint8(1)
STEPS = {"z": 4, "y": 2, "x": 0.5}  # micrometres
COPIER = vx.Graph(vx.input("x") * 1)


def save_version_2(folder, data, separator, **metadata):
    """The `metadata` replaces the array's own, and None drops a key."""
    encoding = {"name": "v2", "separator": separator}
    zarr.create_array(folder, data=data, chunks=(2,) * data.ndim, zarr_format=2, chunk_key_encoding=encoding)
    file = Path(folder, ".zarray")
    kept = {key: value for key, value in json.loads(file.read_text()).items() if key not in metadata}
    file.write_text(json.dumps(kept | {key: value for key, value in metadata.items() if value is not None}))


@pytest.mark.parametrize("version", ["0.1", "0.2", "0.3", "0.4"])
@pytest.mark.parametrize(("separator", "announced"), list(itertools.product("./", [None, ".", "/"])))
def test_chunks_are_found_in_either_layout(version, separator, announced):
    axes = {"0.3": {"axes": list("tczyx")}, "0.4": {"axes": [{"name": name} for name in "tczyx"]}}.get(version, {})
    image = {"version": version, "datasets": [{"path": "0"}], **axes}
    zarr.create_group("a.zarr", zarr_format=2, attributes={"multiscales": [image]})
    save_version_2("a.zarr/0", SCAN[None, None], separator, dimension_separator=announced)
    for name in ("a.zarr", "a.zarr/0"):
        assert np.array_equal(pickle.loads(pickle.dumps(vx.read_volume(name).data)), SCAN)


@pytest.mark.parametrize("dtype", [">u1", "<u1", ">i1", "<i1", ">b1", "<b1", ">u2", ">f2", ">f8"])
def test_each_spelling_of_a_dtype(dtype):
    zarr.create_group("a.zarr", zarr_format=2)
    save_version_2("a.zarr/raw", SCAN.astype(dtype), ".", dtype=dtype, filters=[], fill_value=0)
    Path("a.zarr/.DS_Store").touch()
    for name in ("a.zarr", "a.zarr/raw"):
        volume = vx.read_volume(name)
        assert volume.data.dtype == np.dtype(dtype).newbyteorder("=") and np.array_equal(volume, SCAN.astype(dtype))


@pytest.mark.parametrize("separator", "./")
def test_version_3_with_shards_and_either_separator(separator):
    encoding = {"name": "default", "separator": separator}
    zarr.create_array("a.zarr", data=SCAN, chunks=(2, 2, 2), shards=(4, 4, 4), chunk_key_encoding=encoding)
    assert np.array_equal(vx.read_volume("a.zarr"), SCAN)


@pytest.mark.parametrize("version", [2, 3])
def test_a_flat_image_is_one_slice(version):
    save_ome_zarr("yx.zarr", SCAN[0], "yx", (2, 0.5), version=version)
    save_ome_zarr("cyx.zarr", SCAN, "cyx", (1, 2, 0.5), version=version)
    save_ome_zarr("tcyx.zarr", np.stack([0 * SCAN, SCAN]), "tcyx", (1, 1, 2, 0.5), version=version)
    for name, frame, want in [("yx", None, SCAN[:1]), ("cyx", None, SCAN[:, None]), ("tcyx", 1, SCAN[:, None])]:
        volume = vx.read_volume(f"{name}.zarr", frame=frame)
        assert np.array_equal(volume, want) and np.allclose(volume.spacing, [1e-3, 2e-3, 5e-4])
    assert vx.read_volume("cyx.zarr", input_axes="zyx").spacing is None


def save_in_order(name, order):
    """Save SCAN, whose axes are z, y and x, with its axes in another order."""
    data = SCAN.transpose(["zyx".index(letter) for letter in order])
    save_ome_zarr(name, data, order, [STEPS[letter] for letter in order])
    return data


@pytest.mark.parametrize("order", ["zyx", "xyz", "yxz", "zxy"])
@pytest.mark.parametrize("options", [{}, {"axes": "kij"}], ids=["direct", "turned"])
def test_results_keep_the_names_of_their_axes(order, options):
    data, steps = save_in_order("in.zarr", order), [STEPS[letter] for letter in order]
    for name in ("o.ome.zarr", "o.zarr", "o.tif", "o.ome.tif", "o.nii", "o.npy"):
        vx.predict_file(COPIER, "in.zarr", name, **options)
    (image,) = zarr.open("o.ome.zarr").attrs["ome"]["multiscales"]
    assert [axis["name"] for axis in image["axes"]] == ["c", *order]
    assert np.allclose(image["datasets"][0]["coordinateTransformations"][0]["scale"][1:], steps)
    for name in ("o.ome.zarr/0", "o.zarr"):
        assert zarr.open(name).metadata.dimension_names == ("c", *order) and np.array_equal(zarr.open(name)[0], data)
    for name in ("o.tif", "o.ome.tif"):
        assert np.array_equal(tifffile.imread(name), SCAN)
        assert np.allclose(vx.read_volume(name).spacing, [4e-3, 2e-3, 5e-4])
    assert np.array_equal(load("o.nii")[0], data) and np.array_equal(np.load("o.npy")[0], data)
    assert np.allclose(nibabel.load("o.nii").header.get_zooms(), np.divide(steps, 1e3))
    vx.write_volume("again.tif", vx.read_volume("o.zarr"))
    assert np.array_equal(tifffile.imread("again.tif"), SCAN)


def test_axes_with_names_of_their_own():
    save_ome_zarr("in.zarr", SCAN, names := ["ap", "si", "lr"], (4, 2, 1))
    vx.write_volume("o.ome.zarr", volume := vx.read_volume("in.zarr"))
    assert np.allclose(volume.spacing, [4e-3, 2e-3, 1e-3])
    assert [axis["name"] for axis in zarr.open("o.ome.zarr").attrs["ome"]["multiscales"][0]["axes"]] == names


def test_a_volume_that_its_user_turned_is_written_so():
    save_in_order("in.zarr", "zyx")
    vx.write_volume("o.tif", vx.read_volume("in.zarr").turned([2, 1, 0]))
    assert np.array_equal(tifffile.imread("o.tif"), SCAN.T)


def test_channels_are_aligned_by_the_names_of_their_axes():
    save_in_order("a.zarr", "zyx")
    np.save("c.npy", data := save_in_order("b.zarr", "xzy"))
    assert np.array_equal(vx.read_volume(["a.zarr", "b.zarr"]), [SCAN, SCAN])
    assert np.array_equal(vx.read_volume(["b.zarr", "c.npy"]), [data, data])


def test_a_level_of_a_pyramid_has_its_axes_and_spacing():
    save_ome_zarr("a.zarr", SCAN[..., None], "zyxc", (4, 2, 1, 1))
    for volume in (vx.read_volume("a.zarr/s0"), vx.read_volume("a.zarr", series="s0")):
        assert np.array_equal(volume, SCAN) and np.allclose(volume.spacing, [4e-3, 2e-3, 1e-3])


def test_ome_metadata_that_does_not_fit():
    save_ome_zarr("axes.zarr", SCAN, "czyx")
    with pytest.raises(vx.VolumeError, match=r"names 4 axes, and its array has the shape \(4, 5, 6\)"):
        vx.read_volume("axes.zarr")
    save_ome_zarr("scale.zarr", SCAN, "zyx", (1, 2))
    with pytest.warns(vx.VolumeWarning, match="spacing is unknown"):
        assert vx.read_volume("scale.zarr").spacing is None


def axistags(keys, **resolutions):
    return json.dumps({"axes": [{"key": key, "resolution": resolutions.get(key, 0)} for key in keys]})


def save_dataset(data, name="a.h5", **attributes):
    with h5py.File(name, "w") as file:
        file.create_dataset("group/data", data=data).attrs.update(attributes)
    return name


BOTH = np.stack([SCAN, 2 * SCAN])


@pytest.mark.parametrize("keys", ["zyxc", "czyx", "tzyxc", "txyzc", "zcyx"])
def test_ilastiks_axis_tags(keys):
    data = np.einsum(f"{'tczyx'[-len(keys) :]}->{keys}", BOTH[None] if "t" in keys else BOTH)
    tags = {"axistags": axistags(keys, **STEPS), "axis_units": json.dumps(dict.fromkeys("zyx", "μm"))}
    volume, order = vx.read_volume(save_dataset(data, **tags)), keys.replace("t", "").replace("c", "")
    assert np.array_equal(volume, np.einsum(f"czyx->c{order}", BOTH))
    assert np.allclose(volume.spacing, [STEPS[key] / 1e3 for key in order])


def test_ilastiks_flat_images_and_stale_tags():
    assert np.array_equal(vx.read_volume(save_dataset(SCAN[0], axistags=axistags("yx"))), SCAN[:1])
    flat = vx.read_volume(save_dataset(SCAN, "b.h5", axistags=np.bytes_(axistags("yxc"))))
    assert np.array_equal(flat, np.moveaxis(SCAN, 2, 0)[:, None]) and flat.spacing is None
    with pytest.raises(vx.VolumeError, match=r"axistags name 4 axes\. --input-axes"):
        vx.read_volume(save_dataset(SCAN, "c.h5", axistags=axistags("zyxc")))
    assert np.array_equal(vx.read_volume("c.h5", input_axes="zyx"), SCAN)


@pytest.mark.parametrize(
    "attributes",
    [
        {"DIMENSION_LABELS": ["Z", "Y", "X", "channel"]},
        {"DIMENSION_LABELS": np.array(["", "", "", "c"], "S")},
        {"axes": "ZYXC"},
        {"axes": "z:y:x:band"},
        {"axis_names": '["depth", "height", "width", "channels"]'},
    ],
)
def test_other_labels_of_axes(attributes):
    assert np.array_equal(vx.read_volume(save_dataset(np.moveaxis(BOTH, 0, 3), **attributes)), BOTH)


def test_dimension_scales_and_zarrs_dimension_names():
    names, data = ["z", "y", "x", "time"], np.moveaxis(BOTH, 0, 3)
    zarr.create_array("a.zarr", data=data, dimension_names=names)
    with h5py.File(save_dataset(data), "a") as file:
        for axis, name, size in zip(file["group/data"].dims, names, data.shape, strict=True):
            axis.attach_scale(file.create_dataset(name, data=np.arange(size)))
    for name in ("a.h5", "a.zarr"):
        assert np.array_equal(vx.read_volume(name, frame=1), BOTH[1])
