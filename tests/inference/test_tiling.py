"""Budgets, plans, and the arrays that `predict` reads and writes a piece at a time."""

import errno
import pickle
import shutil
from types import SimpleNamespace

import dask.array
import h5py
import numpy as np
import pytest
import torch
import zarr

import voxelith as vx
from tests.support.helpers import least_budget, normal, relative_error, work_budget
from tests.support.small_networks import dilated, unet
from voxelith.inference.tiling import stores
from voxelith.runtime import budget
from voxelith.system import limits
from voxelith.volumes.arrays import pieces

pytestmark = pytest.mark.usefixtures("two_threads")


def planned(*arguments, **options):
    """Return the tiling that `predict` chooses, and run none of it."""

    class Stop(Exception):
        pass

    def stop(found):
        raise Stop(found)

    with pytest.raises(Stop) as stopped:
        vx.predict(*arguments, on_plan=stop, **options)
    return stopped.value.args[0]


@pytest.mark.parametrize(
    ("text", "size"),
    [("2GB", 2 * 10**9), ("1.5 gb", 15 * 10**8), ("2GiB", 2**31), ("512M", 512 * 10**6), (" 7 KiB", 7168), (1e3, 1000)],
)
def test_sizes(text, size):
    assert budget.parse_bytes(text) == size


@pytest.mark.parametrize("text", ["", "two", "-1GB", "0", "1,5GB", "2 GBs", 0, True, float("nan"), float("inf"), [1]])
def test_what_is_no_size(text):
    with pytest.raises(vx.ArgumentError, match="memory must be a size"):
        budget.parse_bytes(text)


def test_a_printed_size_is_never_less(rng):
    for size in (10 ** rng.uniform(0, 14, 300)).astype(int).tolist():
        assert size <= budget.parse_bytes(budget.format_bytes(size)) <= 1.01 * size


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": 900, "job/memory.current": 700, "job/memory.stat": "inactive_file 100"}),
        (
            "4:memory:/job",
            {
                "memory/job/memory.limit_in_bytes": 900,
                "memory/job/memory.usage_in_bytes": 700,
                "memory/job/memory.stat": "total_inactive_file 60\ntotal_active_file 40",
            },
        ),
    ],
)
def test_a_containers_limit_counts_and_its_page_cache_does_not(tmp_path, line, files):
    files = {"proc/self/cgroup": line, "sys/fs/cgroup/job/step/memory.max": "max"} | {
        f"sys/fs/cgroup/{name}": text for name, text in files.items()
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert limits.free_bytes(tmp_path) == 300


def test_the_default_budget_is_a_share_of_the_free_memory(rng, monkeypatch):
    monkeypatch.setattr(limits, "free_bytes", lambda: 200_000_000)
    monkeypatch.setattr(limits, "resident_bytes", lambda: 100_000_000)
    plans = []
    vx.predict(dilated(rng), normal(rng, 160, 160, 160), "labels", on_plan=plans.append)
    assert plans[0].peak_bytes <= plans[0].budget == 260_000_000 and not plans[0].is_whole


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.thorough
def test_a_unet_in_the_least_budget_and_in_no_less(rng, norm):
    graph, volume, plans = unet(rng, norm), normal(rng, 24, 32, 40), []
    least = least_budget(vx.predict, graph, volume)
    assert (
        relative_error(
            vx.predict(graph, volume, memory=work_budget(least), on_plan=plans.append), vx.predict(graph, volume)
        )
        < 1e-5
    )
    assert len(plans[0].stages) > 1 and "exact tiles in" in str(plans[0])
    with pytest.raises(vx.OutOfMemoryError):
        vx.predict(graph, volume, memory=work_budget(0.98 * least))


@pytest.mark.parametrize(("threads", "size"), [(1, (8, 24, 16)), (3, (24, 8, 40))])
@pytest.mark.one_in(2)
def test_the_budget_that_a_refusal_names_covers_the_tiles_at_the_borders(rng, threads, size):
    """A clipped tile may take other kernels than an inner one, with more scratch memory."""
    graph, volume = unet(rng, norm=True), normal(rng, *size)
    least = least_budget(vx.predict, graph, volume, threads=threads)
    assert planned(graph, volume, memory=work_budget(least), threads=threads).peak_bytes <= least


@pytest.mark.thorough
def test_stages_are_chosen_where_halos_would_waste_more(rng):
    def plan(graph, size, memory):
        return planned(graph, np.broadcast_to(np.float32(0), (size,) * 3), "labels", memory=work_budget(memory))

    shallow, wide = plan(dilated(rng, (1, 1, 1)), 256, "200MB"), plan(dilated(rng, (1, 8, 16, 16, 8, 1)), 256, "100MB")
    assert len(shallow.stages) == 1 and shallow.work < 1.1 and not shallow.scratch_bytes
    assert len(wide.stages) > 1 and wide.work < 2


def test_one_plan_gives_the_same_bits_each_time(rng):
    graph, volume = unet(rng, norm=True), normal(rng, 16, 24, 32)
    assert np.array_equal(*(vx.predict(graph, volume, memory=work_budget("1.2MB"), threads=2) for _ in range(2)))


def test_nan_reaches_the_same_voxels_in_tiles(rng):
    graph, volume = dilated(rng), normal(rng, 30, 30, 30)
    volume[14, 15, 16] = np.nan
    assert np.array_equal(
        np.isnan(vx.predict(graph, volume, memory=work_budget("800kB"))), np.isnan(vx.predict(graph, volume))
    )


def test_statistics_of_tiles_keep_their_precision_on_a_large_offset(rng):
    volume = normal(rng, 2, 30, 30, 30) + 1e4
    wide = volume.astype(float)
    want = (wide - wide.mean((1, 2, 3), keepdims=True)) / np.sqrt(wide.var((1, 2, 3), keepdims=True) + 1e-5)
    assert (
        relative_error(vx.predict(vx.Graph(vx.instance_norm(vx.input("x"))), volume, memory=work_budget("260kB")), want)
        < 1e-6
    )


def on_disk(kind, folder, name, data):
    if kind == "memmap":
        array = np.lib.format.open_memmap(folder / f"{name}.npy", "w+", data.dtype, data.shape, fortran_order=True)
    elif kind == "hdf5":
        array = h5py.File(folder / f"{name}.h5", "w").create_dataset(name, data.shape, data.dtype, chunks=True)
    else:
        chunks, version = (8,) * data.ndim, int(kind[-1])
        array = zarr.create_array(folder / name, shape=data.shape, dtype=data.dtype, chunks=chunks, zarr_format=version)
    array[...] = data
    return array


@pytest.mark.parametrize("kind", ["memmap", "hdf5", "zarr2", "zarr3"])
@pytest.mark.parametrize("output", ["labels", "probabilities"])
@pytest.mark.one_in(4)
def test_arrays_on_disk(rng, tmp_path, kind, output):
    graph, data = dilated(rng), rng.integers(-3, 4, (20, 30, 35)).astype(">i2")
    want = vx.predict(graph, data, output)
    out = on_disk(kind, tmp_path, "out", np.full_like(want, 9))
    assert vx.predict(graph, on_disk(kind, tmp_path, "in", data), output, memory=work_budget("500kB"), out=out) is out
    np.testing.assert_allclose(out[...], want, atol=1e-5)


def test_anything_sliceable_is_touched_a_piece_at_a_time(rng, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 2000)
    sizes = []

    class Watched:
        def __init__(self, data):
            self.data, self.shape, self.dtype = data, data.shape, data.dtype

        def __getitem__(self, index):
            sizes.append(self.data[index].size)
            return self.data[index]

        def __setitem__(self, index, piece):
            sizes.append(piece.size)
            self.data[index] = piece

    graph, data = dilated(rng), normal(rng, 20, 30, 35)
    out = vx.predict(graph, Watched(data), out=Watched(np.empty((3, *data.shape), np.float32)))
    assert max(sizes) <= 2000 and relative_error(out.data, vx.predict(graph, data)) < 1e-6


def test_changes_to_a_private_memory_map_survive(rng, tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((20, 20, 20), np.float32))
    (private := np.load(tmp_path / "a.npy", "c"))[...] = data = normal(rng, 20, 20, 20)
    assert np.array_equal(vx.predict(vx.Graph(-vx.input("x")), private, memory=work_budget("72kB"))[0], -data)
    assert np.array_equal(private, data)


def test_a_tensor_gives_a_tensor(rng):
    assert isinstance(vx.predict(dilated(rng), torch.zeros(6, 7, 8)), torch.Tensor)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda _: np.empty((3, 8, 8, 9), "f"), r"gives the shape \(1, 8, 8, 8\)"),
        (lambda _: np.empty((1, 8, 8, 8), np.uint8), "cannot hold"),
        (lambda x: np.broadcast_to(np.float32(0), x.shape), "read-only"),
        (lambda x: x, "overlaps the volume"),
        (lambda _: "out.zarr", "must be an array"),
    ],
)
def test_an_out_that_will_not_do(make, words):
    volume = np.zeros((1, 8, 8, 8), np.float32)
    with pytest.raises(vx.VoxelithError, match=words):
        vx.predict(vx.Graph(vx.relu(vx.input("x"))), volume, out=make(volume))


def test_a_file_that_is_opened_twice_overlaps_itself(tmp_path):
    data, graph = np.zeros((1, 8, 8, 8), np.float32), vx.Graph(vx.relu(vx.input("x")))
    pairs = [
        (on_disk("memmap", tmp_path, "a", data), np.load(tmp_path / "a.npy", "r+")),
        (on_disk("zarr3", tmp_path, "b", data), zarr.open_array(tmp_path / "b")),
        (dataset := on_disk("hdf5", tmp_path, "c", data), dataset.file["c"]),
    ]
    for volume, out in pairs:
        with pytest.raises(vx.ArgumentError, match="overlaps"):
            vx.predict(graph, volume, out=out)


@pytest.mark.parametrize("memory", [None, "600kB"])
@pytest.mark.one_in(2)
def test_a_size_that_the_network_refuses_is_padded_and_cropped(rng, memory):
    graph, volume = unet(rng, norm=True), normal(rng, 13, 20, 22)
    with pytest.warns(vx.PaddingWarning, match="13 x 20 x 22 .* padded with zeros to 16 x 20 x 24") as caught:
        got = vx.predict(graph, volume, memory=work_budget(memory))
    want = vx.predict(graph, np.pad(volume, [(0, 3), (0, 0), (0, 2)]))[:, :13, :, :22]
    assert relative_error(got, want) < 1e-5 and caught[0].filename == __file__


def test_a_coarser_result_keeps_the_cells_over_the_volume(rng):
    graph = vx.Graph(vx.space_to_depth(vx.input("x", (1, 1, None)), 4))
    with pytest.warns(vx.PaddingWarning):
        assert vx.predict(graph, np.arange(1, 7)).T.tolist() == [[1, 2, 3, 4], [5, 6, 0, 0]]


@pytest.mark.parametrize("stop", [False, KeyboardInterrupt])
@pytest.mark.one_in(2)
def test_cancelling_leaves_no_scratch_files(rng, tmp_path, stop):
    seen = []

    def progress(share):
        seen.append(share)
        if any(tmp_path.glob("*/*/tile*")):
            if stop:
                raise stop
            return False

    with pytest.raises(stop or vx.CancelledError):
        vx.predict(
            unet(rng, norm=True),
            normal(rng, 24, 32, 32),
            memory=work_budget("1.2MB"),
            scratch=tmp_path,
            progress=progress,
        )
    assert seen == sorted(seen) and seen[-1] < 0.9 and not list(tmp_path.iterdir())


def test_progress_rises_through_the_stages(rng):
    seen = []
    vx.predict(unet(rng, norm=True), normal(rng, 24, 32, 32), memory=work_budget("1.2MB"), progress=seen.append)
    assert np.diff(seen).min() > -1e-12 and np.diff(seen).max() < 0.2 and seen[-1] == 1


@pytest.mark.thorough
def test_too_little_scratch_space_is_refused_before_the_work(rng, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    graph, volume = unet(rng, norm=True), normal(rng, 24, 32, 32)
    with pytest.raises(vx.OutputError, match=r"of scratch files, and .* has 1kB free"):
        vx.predict(graph, volume, memory=work_budget(least_budget(vx.predict, graph, volume)), progress=lambda _: False)


def test_a_scratch_disk_that_fills_up(rng, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(stores, "write_whole", full)
    with pytest.raises(vx.OutputError, match=f"scratch files in '{tmp_path}': No space left"):
        vx.predict(unet(rng, norm=True), normal(rng, 24, 32, 32), memory=work_budget("1.2MB"), scratch=tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_deep_graph_pickles(rng):
    y = vx.input("x")
    for _ in range(1500):
        y = y + 1
    assert vx.predict(pickle.loads(pickle.dumps(vx.Graph(y))), np.zeros((1, 1, 1))).item() == 1500


def test_zarr_arrays_overlap_by_where_they_are(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data, graph = np.ones((1, 8, 8, 8), np.float32), vx.Graph(-vx.input("x"))
    out = zarr.open_group(tmp_path / "group").create_array("a", data=data)
    for volume in (zarr.open_array("group/a"), dask.array.from_zarr(out) + 1):
        with pytest.raises(vx.ArgumentError, match="overlaps"):
            vx.predict(graph, volume, out=out)
    assert (vx.predict(graph, zarr.array(data), out=zarr.array(data))[...] == -1).all()


def test_a_dask_array_is_read_into_out_by_its_own_chunks():
    read = []
    volume = dask.array.ones((64, 256, 256), chunks=(64, 128, 256))
    volume = volume.map_blocks(lambda x: read.append(1) or x, meta=np.empty((0, 0, 0)))
    assert vx.predict(vx.Graph(-vx.input("x")), volume, out=np.empty((1, *volume.shape), "f")).max() == -1
    assert len(read) == 2


@pytest.mark.thorough
def test_what_will_become_resident_counts(tmp_path):
    graph, data = vx.Graph(-vx.input("x")), np.zeros((1, 50, 50, 50), np.float32)
    np.save(tmp_path / "a.npy", data)
    shared, on_file = np.load(tmp_path / "a.npy", "r"), on_disk("memmap", tmp_path, "out", data)
    assert least_budget(vx.predict, graph, shared, out=on_file) < data.nbytes / 10
    assert least_budget(vx.predict, graph, shared, out=np.empty_like(data)) > data.nbytes
    assert least_budget(vx.predict, graph, np.load(tmp_path / "a.npy", "c"), out=on_file) > data.nbytes


def test_padding_ends_on_the_volumes_grid_where_the_network_rounds_up(rng):
    x, w = vx.input("x", (1, 1, None)), normal(rng, 1, 1, 3)
    half = vx.conv(x, w, stride=2, padding=1)
    inner = half + vx.repeat(vx.conv(half, w, stride=2, padding=1), 2, -1)
    graph, volume = vx.Graph(vx.repeat(inner, 2, -1)), normal(rng, 9)
    assert vx.predict(graph, normal(rng, 11)).shape == (1, 12)
    with pytest.warns(vx.PaddingWarning, match="padded with zeros to 12"):
        alone, twice = vx.predict(graph, volume), vx.predict([graph, graph], volume)
    assert np.array_equal(alone, vx.predict(graph, np.pad(volume, (0, 3)))[:, :9]) and np.array_equal(alone, twice)


def test_no_conversion_loses_values_quietly():
    with pytest.raises(vx.VolumeError, match="uint8 cannot hold"):
        vx.predict(vx.Graph(vx.input("x", dtype="uint8") + 1), np.full((2, 2, 2), 300.0))
    with pytest.raises(vx.OutputError, match="too large for float16"):
        vx.predict(vx.Graph(vx.input("x") * 1e9), np.ones((2, 2, 2)), out=np.empty((1, 2, 2, 2), np.float16))
