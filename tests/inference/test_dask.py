"""Lazy arrays, and a real cluster of two processes."""

import os
import threading
import time
from contextlib import contextmanager
from functools import partialmethod
from unittest.mock import patch

import dask
import dask.array as da
import distributed
import numpy as np
import psutil
import pytest
import zarr
from typer.testing import CliRunner

import voxelith as vx
from tests.support.helpers import least_budget, normal, relative_error, work_budget
from tests.support.small_networks import dilated, unet
from voxelith.cli import app
from voxelith.inference.execution import Execution
from voxelith.inference.tiling import cluster as tiling_cluster
from voxelith.runtime.cpu_runner import CpuRunner

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.fixture
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with patch.dict(os.environ), distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        yield client


@pytest.mark.parametrize(
    ("network", "options"),
    [(dilated, {}), (lambda rng: unet(rng, norm=True), {}), (dilated, {"window": 16, "mirror": [0]})],
)
@pytest.mark.parametrize("output", ["raw", "labels"])
@pytest.mark.one_in(6)
def test_a_dask_array_gives_a_lazy_one(rng, network, options, output):
    graph, data, read = network(rng), normal(rng, 24, 40, 72), []
    volume = da.from_array(data, ((5, 0, 19), 16, 30)).map_blocks(lambda x: read.append(1) or x, meta=data[:0, :0, :0])
    memory = work_budget(1.1 * least_budget(vx.predict, graph, volume, output, **options))
    lazy = vx.predict(graph, volume, output, memory=memory, **options)
    want = vx.predict(graph, data, output, **options)
    assert isinstance(lazy, da.Array) and (lazy.shape, lazy.dtype) == (want.shape, want.dtype)
    assert lazy.npartitions > 1 and not read
    np.testing.assert_allclose(lazy.compute(), want, atol=1e-4)


def test_a_corner_reads_only_its_own_chunks_and_the_weights_as_they_were(rng):
    graph, data, read = dilated(rng), normal(rng, 1, 64, 64, 64), []
    volume = da.from_array(data, 16).map_blocks(lambda x: read.append(1) or x, meta=data[:0, :0, :0, :0])
    lazy, want = vx.predict(graph, volume, memory=work_budget("1MB")), vx.predict(graph, data)
    for array in graph.parameters.values():
        array[...] = 0
    assert relative_error(lazy[:, :4, :4, :4].compute(), want[:, :4, :4, :4]) < 1e-5 and len(read) < 64 / 3


def test_dasks_threads_do_not_multiply_ours(rng, monkeypatch):
    alone, run = threading.Lock(), CpuRunner.start

    def exclusive(*arguments):
        assert alone.acquire(blocking=False)
        try:
            return run(*arguments)
        finally:
            alone.release()

    monkeypatch.setattr(CpuRunner, "start", exclusive)
    lazy = vx.predict(dilated(rng), da.ones((40, 40, 40), chunks=10), memory=work_budget("1MB"))
    assert lazy.npartitions > 2 and lazy.compute(scheduler="threads", num_workers=4).shape == (3, 40, 40, 40)


@pytest.mark.thorough
def test_a_lazy_array_on_a_cluster(rng, client):
    graph, data = unet(rng, norm=True), normal(rng, 64, 64, 64)
    lazy = vx.predict(graph, da.from_array(data, 32))
    assert lazy.npartitions > 1 and relative_error(lazy.compute(), vx.predict(graph, data)) < 1e-5


def save(folder, data):
    zarr.create_array(folder / "in.zarr", data=data, chunks=(32,) * 3)
    return folder / "in.zarr"


@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.thorough
def test_a_worker_is_killed_midway(rng, tmp_path, client, norm):
    graph, data, killed = unet(rng, norm), normal(rng, 128, 128, 192), []

    def kill(share):
        if not killed and 0 < share < 1:
            killed.append(min(client.run(os.getpid).values()))
            psutil.Process(killed[0]).kill()

    memory = max(client.run(lambda: __import__("voxelith.system.limits").system.limits.resident_bytes()).values())
    options = {"scheduler": client, "progress": kill, "scratch": tmp_path, "memory": memory + 220e6}
    vx.predict_file(graph, save(tmp_path, data), tmp_path / "out.zarr", **options)
    assert killed and relative_error(zarr.open(tmp_path / "out.zarr")[...], vx.predict(graph, data)) < 1e-5
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.zarr", "out.zarr"]


@pytest.mark.thorough
def test_the_command_starts_workers_or_joins_a_scheduler(rng, tmp_path, client):
    graph, data = dilated(rng), normal(rng, 70, 64, 130)
    graph.save(tmp_path / "model.onnx")
    source = save(tmp_path, data)
    for name, flags, options in [
        ("a.zarr", ["--workers", "2"], {}),
        ("b.zarr", ["--scheduler", client.scheduler.address, "--window", "48"], {"window": 48}),
    ]:
        result = CliRunner().invoke(
            app, ["run", *map(str, [tmp_path / "model.onnx", source, "-o", tmp_path / name]), *flags]
        )
        assert result.exit_code == 0 and "tiles" in result.stderr, result.stderr
        assert relative_error(zarr.open(tmp_path / name)[...], vx.predict(graph, data, **options)) < 1e-5


def test_new_workers_leave_this_process_its_threads(rng, tmp_path):
    before = dict(os.environ)
    vx.predict_file(dilated(rng), save(tmp_path, normal(rng, 4, 4, 4)), tmp_path / "out.zarr", workers=1)
    assert dict(os.environ) == before


@pytest.mark.thorough
def test_a_cluster_that_loses_all_its_workers(rng, tmp_path, client, monkeypatch):
    monkeypatch.setattr("voxelith.inference.tiling.cluster._PATIENCE_SECONDS", 2)
    source = save(tmp_path, normal(rng, 256, 128, 128))

    def dismiss(_):
        client.cluster.scale(0)
        while client.nthreads():
            time.sleep(0.1)

    with pytest.raises(vx.ClusterError, match="no worker for 2 s"):
        vx.predict_file(
            unet(rng, norm=True), source, tmp_path / "out.zarr", scheduler=client, progress=dismiss, scratch=tmp_path
        )


@contextmanager
def local_client(workers, threads=1):
    """Its workers are threads of this process, which start quickly."""
    options = {"processes": False, "host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(n_workers=workers, threads_per_worker=threads, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def run_stand_ins(cluster, monkeypatch, tile, count, progress):
    """Runs `tile` in place of each of a stage's tiles."""
    monkeypatch.setattr(tiling_cluster, "compute_tile", lambda *_: tile())
    cluster.runner(None, {})(0, [(index,) for index in range(count)], progress)


@pytest.mark.parametrize("threads", [1, 8])
def test_workers_that_join_later_all_get_tiles_at_once(monkeypatch, threads):
    """No tile ends until four workers each have one. A worker's spare threads must not draw tiles away from others."""
    busy, all_busy = set(), threading.Event()

    def tile():
        busy.add(distributed.get_worker().address)
        if len(busy) == 4:
            all_busy.set()
        assert all_busy.wait(60)

    with local_client(1, threads) as client:
        cluster = tiling_cluster.Cluster(client, None)
        run_stand_ins(cluster, monkeypatch, tile, 12, lambda _: client.cluster.scale(4))
        assert (cluster.size, busy) == (1, set(client.nthreads()))


def test_new_workers_take_over_from_those_that_have_all_left(monkeypatch):
    seen = []

    def replace_workers(share):
        if share > 0 and first <= set(client.nthreads()):
            client.cluster.scale(0)
            while client.nthreads():
                time.sleep(0.05)
            client.cluster.scale(2)
            client.wait_for_workers(2)

    with local_client(2) as client:
        first, cluster = set(client.nthreads()), tiling_cluster.Cluster(client, None)
        run_stand_ins(cluster, monkeypatch, lambda: seen.append(distributed.get_worker().address), 20, replace_workers)
        assert len(seen) >= 20 and set(seen) - first == set(client.nthreads())


def test_an_adaptive_cluster_is_asked_for_its_first_worker():
    with local_client(0) as client:
        client.cluster.adapt(minimum=0, maximum=1, interval="100ms")
        assert tiling_cluster.Cluster(client, None).size == 1


def test_the_shared_paths_are_checked_again_for_each_tile(tmp_path, monkeypatch):
    """A worker that joins later may lack a mount, and would read a Zarr array's missing chunks as zeros."""
    (tmp_path / "input").mkdir()
    with local_client(1) as client:
        (cluster := tiling_cluster.Cluster(client, None)).check_shared(tmp_path / "input")
        (tmp_path / "input").rmdir()
        with pytest.raises(vx.ClusterError, match=r"cannot see .*input"):
            run_stand_ins(cluster, monkeypatch, lambda: None, 2, lambda _: None)


@pytest.mark.parametrize("options", [{}, {"window": 32}])
@pytest.mark.one_in(2)
def test_a_job_that_fits_one_worker_is_cut_for_those_that_may_join(rng, monkeypatch, options):
    plans, volume = [], np.broadcast_to(np.float32(0), (384, 384, 384))
    monkeypatch.setattr(Execution, "run", lambda *_: None)
    for may_grow in (False, True):
        with patch.object(Execution, "limits", partialmethod(Execution.limits, may_grow=may_grow)):
            out = zarr.zeros((3, *volume.shape), dtype="float32")
            vx.predict(dilated(rng), volume, out=out, memory="64GB", on_plan=plans.append, **options)
    assert plans[0].stages[0].tiles == 1 and plans[1].stages[0].tiles >= 8 and plans[1].work < 1.3


def test_workers_need_zarr_on_both_sides(rng, tmp_path):
    with pytest.raises(vx.ArgumentError, match="must both be Zarr"):
        vx.predict_file(dilated(rng), save(tmp_path, normal(rng, 4, 4, 4)), tmp_path / "out.nii", workers=2)


def test_a_scheduler_that_is_gone(rng, tmp_path):
    with distributed.LocalCluster(n_workers=0, dashboard_address="127.0.0.1:0") as cluster:
        address = cluster.scheduler_address
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "1s"}),
        pytest.raises(vx.ClusterError, match="Cannot reach"),
    ):
        vx.predict_file(dilated(rng), save(tmp_path, normal(rng, 4, 4, 4)), tmp_path / "out.zarr", scheduler=address)
    assert [path.name for path in tmp_path.iterdir()] == ["in.zarr"]
