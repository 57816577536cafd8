"""Series and named channels: in a `Volume`, read from each format, and written to it."""

from pathlib import Path

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
import tifffile
import zarr

import voxelith as vx
from tests.support.scans import LPS, OBLIQUE, distinct, save_dicom, save_nifti, save_ome_zarr
from tests.support.scans import held_or_mapped as held_or_mapped
from voxelith.volumes.writing import check_holds

pytestmark = pytest.mark.usefixtures("here")

DATA = distinct((3, 2, 4, 5, 6), "u2")
NAMES = ("DAPI", "GFP")
WRITTEN = [".nii", ".nii.gz", ".mgz", ".nrrd", ".mha", ".tif", ".ome.tif", ".btf", ".zarr", ".ome.zarr", ".npy"]


def test_a_series_has_frames_and_channels():
    series = vx.Volume(DATA, OBLIQUE, {0: "air"}, time_step=2.5, channel_names=NAMES)
    series.files = [Path("a.nii")]
    assert series.grid == (4, 5, 6) and np.array_equal(series.channels[1], DATA[:, 1])
    assert np.array_equal(series.frames, DATA) and repr(series).startswith("<Volume uint16 3 time points of 2 channels")
    for frame in series.frames:
        assert frame.geometry is series.geometry and frame.frames == [frame] and frame.time_step is None
        assert (frame.channel_names, frame.label_names, frame.files) == (NAMES, {0: "air"}, series.files)
    assert np.array_equal(vx.Volume(DATA[:, :1]).frames, DATA[:, 0])


def test_what_views_of_a_series_keep():
    series = vx.Volume(DATA, OBLIQUE, time_step=2.5, channel_names=NAMES)
    turned = series.turned([2, 0, 1], [0])
    assert np.array_equal(turned, DATA.transpose(0, 1, 4, 2, 3)[:, :, ::-1])
    assert (turned.time_step, turned.channel_names) == (2.5, NAMES)
    assert (series.like(DATA).time_step, series.like(DATA).channel_names) == (2.5, None)
    assert series.like(DATA[0]).time_step is None


@pytest.mark.parametrize(
    ("data", "options", "words"),
    [
        (DATA[None], {}, "five with time"),
        (DATA[0], {"time_step": 2}, "time_step is for a series"),
        (DATA, {"time_step": 0}, "seconds above 0"),
        (DATA, {"time_step": np.nan}, "seconds above 0"),
        (DATA, {"channel_names": ["one"]}, "each of 2 channel"),
        (DATA, {"channel_names": "ab"}, "each of 2 channel"),
        (DATA, {"channel_names": [1, 2]}, "each of 2 channel"),
        (DATA / 2, {"label_names": {}}, "whole numbers"),
    ],
)
def test_what_is_no_series_is_refused(data, options, words):
    with pytest.raises(vx.VoxelithError, match=words):
        vx.Volume(data, **options)


def save_timed_nifti(name, data, step=800, unit="msec"):
    image = nibabel.Nifti1Image(data.transpose(2, 3, 4, 0, 1), OBLIQUE)
    image.header["pixdim"][4] = step
    image.header.set_xyzt_units("mm", unit)
    nibabel.save(image, name)


def save_mgh(name, data):
    image = nibabel.MGHImage(np.moveaxis(data[:, 0], 0, 3).astype("i4"), OBLIQUE)
    image.header["tr"] = 800
    nibabel.save(image, name)


def save_by_itk(name, data):
    image = SimpleITK.GetImageFromArray(data[:, 0].transpose(0, 3, 2, 1), isVector=False)
    image.SetSpacing([1, 2, 3, 0.8])
    SimpleITK.WriteImage(image, name)


def save_timed_ome_zarr(name, data, version=2):
    save_ome_zarr(name, data, scale=(800, 1, 2, 0.5, 0.25), version=version)
    group = zarr.open_group(name)
    metadata = group.attrs.get("ome", group.attrs.asdict())
    metadata["multiscales"][0]["axes"][0]["unit"] = "millisecond"
    metadata["omero"] = {"channels": [{"label": label} for label in NAMES]}
    group.attrs.put(metadata if version == 2 else {"ome": metadata})


def save_ome_tiff(name, data):
    timing = {"TimeIncrement": 800, "TimeIncrementUnit": "ms"}
    tifffile.imwrite(name, data, metadata={"axes": "TCZYX", "Channel": {"Name": list(NAMES)}, **timing})


def save_timed_dicom(name, data, keyword="TriggerTime", values=(0, 800, 1600)):
    for time, (frame, value) in enumerate(zip(data, values, strict=True)):
        save_dicom(name, frame[0], time=time, **{keyword: value})


TIME_FIRST = {"kinds": ["time", *["domain"] * 3], "spacings": [800, 1, 1, 1], "units": ["ms", "mm", "mm", "mm"]}
TIMED = {  # how each is saved with a step of 0.8 s, and how many channels it holds
    "a.nii.gz": (save_timed_nifti, 2),
    "no unit.nii": (lambda name, data: save_timed_nifti(name, data, 0.8, None), 1),
    "a.mgz": (save_mgh, 1),
    "a.mgh": (save_mgh, 1),
    "a.mha": (save_by_itk, 1),
    "a.nrrd": (save_by_itk, 1),
    "spacings.nrrd": (lambda name, data: nrrd.write(name, data[:, 0], TIME_FIRST), 1),
    "a.tif": (
        lambda name, data: tifffile.imwrite(
            name, data.swapaxes(1, 2), imagej=True, metadata={"axes": "TZCYX", "finterval": 0.8 / 60, "tunit": "min"}
        ),
        2,
    ),
    "a.ome.tif": (save_ome_tiff, 2),
    "a.ome.zarr": (save_timed_ome_zarr, 2),
    "trigger": (save_timed_dicom, 1),
    "clock": (lambda *given: save_timed_dicom(*given, "AcquisitionTime", ["105959.2", "110000", "110000.8"]), 1),
}


@pytest.mark.usefixtures("held_or_mapped")
@pytest.mark.parametrize("name", TIMED)
def test_a_series_is_read_with_its_step(name):
    save, channels = TIMED[name]
    save(name, data := DATA[:, :channels])
    series = vx.read_volume(name, frame="all")
    assert np.array_equal(series, data) and series.time_step == pytest.approx(0.8)
    assert np.array_equal(series.frames[2], vx.read_volume(name, frame=2))
    assert (
        series.geometry.is_scan
        == series.turned([2, 1, 0]).geometry.is_scan
        == (".tif" not in name and "zarr" not in name)
    )
    assert np.array_equal(vx.read_volume(name, frame="all", channel=[channels - 1, 0]), data[:, [channels - 1, 0]])
    assert np.array_equal(vx.read_volume(name, frame="all", channel=channels - 1), data[:, -1:])


def test_a_step_is_not_made_up():
    save_timed_nifti("default.nii", DATA, 1, None)
    save_timed_nifti("spectrum.nii", DATA, 2, "hz")
    save_ome_zarr("no unit.ome.zarr", DATA)
    save_timed_dicom("uneven", DATA, values=(0, 800, 2400))
    save_timed_dicom("echoes", DATA, "EchoTime", (10, 20, 30))
    for name in ("default.nii", "spectrum.nii", "no unit.ome.zarr", "uneven", "echoes"):
        assert (series := vx.read_volume(name, frame="all")).is_series and series.time_step is None, name
    save_ome_tiff("a.ome.tif", DATA)
    swapped = vx.read_volume("a.ome.tif", frame="all", input_axes="ctzyx")
    assert np.array_equal(swapped, DATA.swapaxes(0, 1)) and (swapped.time_step, swapped.channel_names) == (None, None)


def test_a_file_without_time_is_no_series():
    save_nifti("a.nii", DATA[0, 0])
    save_ome_zarr("a.ome.zarr", DATA[:1])
    assert np.array_equal(vx.read_volume("a.nii", frame="all"), DATA[0, 0])
    assert np.array_equal(vx.read_volume("a.ome.zarr", frame="all"), DATA[0])


def test_a_video_is_a_series_of_slices():
    tifffile.imwrite("a.tif", DATA[:, :, 0], imagej=True, metadata={"axes": "TCYX", "finterval": 2})
    series = vx.read_volume("a.tif", frame="all")
    assert np.array_equal(series, DATA[:, :, :1]) and series.time_step == 2


@pytest.mark.parametrize("name", ["a.ome.tif", "a.ome.zarr", "3.ome.zarr"])
def test_channel_names_follow_the_choice(name):
    save_ome_tiff(name, DATA) if "tif" in name else save_timed_ome_zarr(name, DATA, 3 if "3" in name else 2)
    for channel, names in {None: NAMES, "each": NAMES, 1: ("GFP",), "1,0": ("GFP", "DAPI")}.items():
        assert vx.read_volume(name, frame=0, channel=channel).channel_names == names


def by_library(name):
    """The voxels as (time, channels, i, j, k), and the step in seconds if the library tells one."""
    if name.endswith((".nii", ".gz", ".mgz")):
        header, data = (image := nibabel.load(name)).header, np.asarray(image.dataobj)
        assert np.allclose(image.affine, OBLIQUE, atol=1e-5)
        seconds = 1e-3 if name.endswith(".mgz") else header.get_xyzt_units() == ("mm", "sec")
        return data.reshape(*data.shape[:4], -1).transpose(3, 4, 0, 1, 2), header.get_zooms()[3] * seconds
    if name.endswith(".nrrd"):
        data, header = nrrd.read(name)
        assert (header["space"], header["kinds"][-1]) == ("left-posterior-superior-time", "time")
        assert np.allclose(header["space directions"][-4:-1, :3].T, (LPS @ OBLIQUE)[:3, :3])
        return np.moveaxis(data.reshape(-1, *data.shape[-4:]), 4, 0), header["space directions"][-1, 3]
    if name.endswith(".mha"):
        return by_itk(name)
    if name.endswith((".tif", ".btf")):
        with tifffile.TiffFile(name) as file:
            axes, data = file.series[0].get_axes(False), file.series[0].asarray(squeeze=False)
            data = data.transpose([axes.index(letter) for letter in "TCZYXS"])[..., 0]
            if file.is_imagej:
                return data, file.imagej_metadata["finterval"]
            pixels = tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]
            return data, pixels["TimeIncrement"] * (pixels["TimeIncrementUnit"] == "s")
    if name.endswith(".ome.zarr"):
        (image,) = (group := zarr.open(name)).attrs["ome"]["multiscales"]
        assert image["axes"][:2] == [{"name": "t", "type": "time", "unit": "second"}, {"name": "c", "type": "channel"}]
        assert group["0"].metadata.dimension_names == tuple("tczyx")
        return group["0"][...], image["datasets"][0]["coordinateTransformations"][0]["scale"][0]
    return np.load(name) if name.endswith(".npy") else zarr.open(name)[...], None


def by_itk(name):
    data = SimpleITK.GetArrayFromImage(image := SimpleITK.ReadImage(name))
    if image.GetDimension() == 5:  # NIfTI's channels are an axis.
        data = np.moveaxis(data, 0, 4)
    steps = np.reshape(image.GetDirection(), (image.GetDimension(), -1)) * image.GetSpacing()
    assert np.allclose(np.column_stack([steps[:3, :3], image.GetOrigin()[:3]]), (LPS @ OBLIQUE)[:3], atol=1e-5)
    return data.reshape(*data.shape[:4], -1).transpose(0, 4, 3, 2, 1), steps[3, 3]


@pytest.mark.parametrize("extension", WRITTEN)
@pytest.mark.parametrize(("channels", "labels"), [(1, None), (2, None), (1, {0: "air"}), (2, {0: "air"})])
def test_a_series_is_written(extension, channels, labels):
    series, name = vx.Volume(data := DATA[:, :channels], OBLIQUE, labels, time_step=0.8), f"a{extension}"
    if extension == ".mgz" and channels > 1:
        with pytest.raises(vx.OutputError, match=r"either time or channels.*3 time points of 2 channels"):
            vx.write_volume(name, series)
        assert not list(Path().iterdir())
        return
    vx.write_volume(name, series)
    for read in [by_library, *[by_itk] * (extension in (".nii", ".nrrd"))]:
        theirs, step = read(name)
        assert np.array_equal(theirs, data)
        assert step == (None if extension in (".zarr", ".npy") else pytest.approx(0.8))
    ours = vx.read_volume(name, frame="all")
    assert np.array_equal(ours, data)
    if extension != ".npy":
        assert ours.time_step == pytest.approx(0.8) and np.allclose(ours.affine, OBLIQUE, atol=1e-5)


@pytest.mark.parametrize("extension", WRITTEN[:-1])
@pytest.mark.parametrize(("step", "grid"), [(None, (1, 5, 6)), (1, (4, 5, 1)), (60, (1, 1, 3))])
def test_any_step_and_any_short_axis_comes_back(extension, step, grid):
    for channels in (1,) if extension == ".mgz" else (1, 3):
        data = distinct((4, channels, *grid), "u2")
        vx.write_volume(name := f"{channels}{extension}", vx.Volume(data, time_step=step))
        assert np.array_equal(series := vx.read_volume(name, frame="all"), data) and series.time_step == step


def test_a_nifti_series_keeps_its_unit_of_time():
    save_timed_nifti("a.nii", DATA)
    series = vx.read_volume("a.nii", frame="all")
    vx.write_volume("b.nii", series.like(DATA[:, :1]))
    vx.write_volume("frame.nii", series.frames[0])
    header = nibabel.load("b.nii").header
    assert (header.get_data_shape(), header.get_zooms()[3]) == ((4, 5, 6, 3), 800)
    assert (header.get_xyzt_units()[1], nibabel.load("frame.nii").header.get_xyzt_units()[1]) == ("msec", "unknown")


@pytest.mark.parametrize("extension", WRITTEN)
def test_labels_for_each_channel_are_written(extension):
    vx.write_volume(name := f"a{extension}", vx.Volume(DATA[0], OBLIQUE, {0: "air"}))
    assert np.array_equal(vx.read_volume(name), DATA[0])


def test_a_segmentation_is_of_one_volume():
    for shape, words in {DATA.shape: "3 time points of 2 channels", DATA[0].shape: "has 2 channels"}.items():
        with pytest.raises(vx.OutputError, match=f"labels of one volume.*{words}"):
            check_holds(Path("a.seg.nrrd"), shape, True)
    vx.write_volume("a.seg.nrrd", vx.Volume(DATA[:1, :1], OBLIQUE, {1: "bone"}, time_step=2))
    assert np.array_equal(nrrd.read("a.seg.nrrd")[0], DATA[0, 0])


@pytest.mark.parametrize("name", ["a.ome.tif", "a.ome.zarr"])
@pytest.mark.parametrize(
    "names", [('β-tubulin <488> & "co"', "it's &amp; {0} \\1\n=A1"), ("", "only the second"), ("alone",)]
)
def test_channel_names_are_written_as_text(name, names):
    data = DATA[0] if len(names) > 1 else DATA[0, 0]
    vx.write_volume(name, vx.Volume(data, channel_names=names))
    assert np.array_equal(volume := vx.read_volume(name), data) and volume.channel_names == names
    if name == "a.ome.zarr":
        first = zarr.open(name).attrs["ome"]["omero"]["channels"][0]
        assert (first["window"]["start"], first["window"]["end"]) == (DATA[0, 0].min(), DATA[0, 0].max())


def test_a_character_that_xml_forbids_becomes_a_space():
    vx.write_volume("a.ome.tif", vx.Volume(DATA[0, 0], channel_names=["a\0b"]))
    assert vx.read_volume("a.ome.tif").channel_names == ("a b",)
