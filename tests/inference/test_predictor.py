"""A predictor gives what the functions give, and keeps its plans."""

import json
import pickle
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zarr

import voxelith as vx
from tests.support.helpers import normal, work_budget
from tests.support.scans import OBLIQUE, load, save_nifti, voxelith
from tests.support.small_networks import dilated, unet
from voxelith.inference import files
from voxelith.inference.tiling import compiled, stores
from voxelith.runtime import compiling

pytestmark = pytest.mark.usefixtures("here")


@pytest.mark.parametrize("options", [{}, {"window": 8, "blend": "gaussian"}, {"spacing": 1.3, "restore": "scores"}])
def test_it_gives_what_the_functions_give(rng, options):
    (graph := unet(rng, norm=True)).save("model.onnx")
    volume, options = vx.Volume(normal(rng, 12, 16, 20), OBLIQUE), options | {"scale": "zscore"}
    vx.write_volume("scan.nii", volume)
    want = vx.predict(graph, volume, "labels", **options)
    for number, model in enumerate([graph, "model.onnx", [Path("model.onnx")]]):
        predictor = vx.Predictor(model, output="labels", **options)
        predictor.run("scan.nii", f"{number}.nii", report=f"{number}.json")
        for got in (predictor(volume), predictor(volume), vx.read_volume(f"{number}.nii")):
            assert np.array_equal(got, want) and np.allclose(got.affine, OBLIQUE)


@pytest.mark.parametrize("options", [{}, {"window": 8, "mirror": [0]}])
def test_later_calls_make_no_plan_and_leave_earlier_results_alone(rng, monkeypatch, options):
    graph, volumes = dilated(rng), [normal(rng, *shape) for shape in [(30, 40, 50), (9, 10, 11)] * 2]
    want, predictor = [vx.predict(graph, x, **options) for x in volumes], vx.Predictor(graph, **options)
    got = list(map(predictor, volumes[:2]))
    monkeypatch.setattr(compiling.PlanRequest, "__init__", lambda *_: pytest.fail("it planned again"))
    got += map(predictor, volumes[2:])
    assert all(map(np.array_equal, got, want))


def test_it_has_a_snapshot_of_the_weights_and_of_the_file(rng):
    (graph := dilated(rng)).save("model.onnx")
    x, predictors = normal(rng, 6, 7, 8), [vx.Predictor(graph), vx.Predictor("model.onnx")]
    want = vx.predict(graph, x)
    for weights in graph.parameters.values():
        weights *= 2
    graph.save("model.onnx")
    assert all(np.array_equal(predictor(x), want) for predictor in predictors)
    assert not np.allclose(vx.predict(graph, x), want)


def test_its_records_are_of_the_file_that_it_opened(rng):
    dilated(rng).save("model.onnx"), np.save("in.npy", normal(rng, 4, 4, 4))
    vx.predict_file("model.onnx", "in.npy", "first.npy", report="first.json")
    predictor = vx.Predictor("model.onnx")
    Path("model.onnx").unlink()
    predictor.run("in.npy", "second.zarr", report="second.json")
    first, second = (json.loads(Path(f"{name}.json").read_text())["models"] for name in ("first", "second"))
    assert first == second


def test_it_and_a_prepared_volume_can_be_pickled(rng):
    volume, options = vx.Volume(normal(rng, 6, 7, 8), OBLIQUE), {"orient": "LIA", "spacing": 2, "scale": "zscore"}
    predictor, fed = vx.Predictor(dilated(rng), "labels", **options), vx.prepare(volume, **options)
    want = predictor(volume)
    copy, fed = pickle.loads(pickle.dumps((predictor, fed)))
    assert np.array_equal(copy(volume), want) and np.array_equal(fed.restore(copy(fed)), want)


@pytest.mark.parametrize("options", [{}, {"window": 8}, {"memory": work_budget(800_000)}])
@pytest.mark.one_in(3)
def test_threads_may_share_one(rng, options):
    count = 6 if "memory" in options else 24  # Under a budget the calls take turns, and each plans anew.
    graph, volumes = unet(rng, norm=True), [normal(rng, 16, 8 + 4 * (n % 3), 20) for n in range(count)]
    predictor = vx.Predictor(graph, "probabilities", scale="minmax", **options)
    with ThreadPoolExecutor(6) as pool:
        got = list(pool.map(predictor, volumes))
    for x, own in zip(volumes[::5], got[::5], strict=True):
        assert np.array_equal(own, vx.predict(graph, x, "probabilities", scale="minmax", **options))


def test_options_for_files_are_refused_on_arrays(rng):
    with pytest.raises(vx.ArgumentError, match="apply to files"):
        vx.Predictor(dilated(rng), frame=1)(normal(rng, 4, 4, 4))


def test_tiles_are_read_and_written_while_the_network_runs(rng, monkeypatch):
    """Each tile's kernels wait here until a neighbour has been read or written, which a run in turns never would."""
    graph, x, touched, plans = dilated(rng), normal(rng, 40, 50, 60), threading.Semaphore(0), []
    read, write, compute = stores.Input.read, stores.Output.write, compiled.CompiledStage.compute
    want = vx.predict(graph, x)

    def waiting(*arguments):
        assert touched.acquire(timeout=60)
        compute(*arguments)

    def noting(function):
        return lambda *a: (function(*a), threading.current_thread() is threading.main_thread() or touched.release())[0]

    monkeypatch.setattr(stores.Input, "read", noting(read))
    monkeypatch.setattr(stores.Output, "write", noting(write))
    monkeypatch.setattr(compiled.CompiledStage, "compute", waiting)
    out = zarr.zeros(want.shape[1:], dtype="u1", chunks=(8, 8, 8))
    vx.predict(graph, zarr.array(x), "labels", out=out, memory=work_budget(3_000_000), on_plan=plans.append)
    assert plans[0].stages[0].tiles > 2 and plans[0].peak_bytes <= 3_000_000
    assert np.mean(out[...] == want.argmax(0)) > 0.9999


def test_a_callers_own_kind_of_array_stays_on_its_thread(rng):
    class Own:
        shape, dtype = (40, 50, 60), np.dtype("f4")

        def __getitem__(self, index):
            assert threading.current_thread() is threading.main_thread()
            return x[index]

    graph, x = dilated(rng), normal(rng, *Own.shape)
    np.testing.assert_allclose(vx.predict(graph, Own(), memory=work_budget(4_000_000)), vx.predict(graph, x), atol=1e-5)


def test_an_interrupt_stops_the_writer_before_the_batch_ends(rng, monkeypatch):
    Path("cases").mkdir()
    for name in "ab":
        save_nifti(f"cases/{name}.nii", normal(rng, 4, 4, 4))
    began, plans = threading.Event(), []

    def endless(path, volume, overwrite):
        began.set()
        for _ in range(60_000):
            np.asarray(volume), time.sleep(0.001)
        path.touch()

    def interrupting(plan):
        plans.append(plan)
        if plans[1:] and began.wait(60):
            raise KeyboardInterrupt

    monkeypatch.setattr(files, "write_file", endless)
    with pytest.raises(KeyboardInterrupt):
        vx.predict_folder(dilated(rng), "cases", "out", on_plan=interrupting)
    assert list(Path("out").iterdir()) == []


def test_a_batch_reads_and_writes_while_the_network_runs(rng, monkeypatch):
    Path("cases").mkdir()
    (graph := dilated(rng)).save("model.onnx")
    scans = {name: normal(rng, 6, 7, 8 + n) for n, name in enumerate("abde")}
    for name, scan in scans.items():
        save_nifti(f"cases/{name}.nii.gz", scan)
    Path("cases/c.nii.gz").write_bytes(b"cut off")
    written, write = {name: threading.Event() for name in scans}, files.write_file

    def noting(path, *others):
        write(path, *others)
        written[path.name[0]].set()

    def waiting(plan):
        if earlier := {9: "a", 11: "d"}.get(plan.stages[0].tile_shape[3]):
            assert written[earlier].wait(60)
            seen.append(earlier)

    def slow_to_write(path, *others):
        assert path.name[0] not in "ad" or threading.current_thread() is not threading.main_thread()
        noting(path, *others)

    seen = []
    monkeypatch.setattr(files, "write_file", slow_to_write)
    with pytest.raises(vx.BatchError) as failure:
        vx.predict_folder("model.onnx", "cases", "out", report="report.csv", on_plan=waiting)
    assert [each.status for each in failure.value.outcomes] == ["done", "done", "failed", "done", "done"]
    assert seen == ["a", "d"] and sorted(path.name[0] for path in Path("out").iterdir()) == list(scans)
    for name, scan in scans.items():
        assert np.array_equal(load(f"out/{name}.nii.gz")[0], vx.predict(graph, scan))


def test_convert_stores_the_new_settings_in_version_2(rng):
    dilated(rng).save("model.onnx")
    flags = "--crop nonzero --layout channels_first --restore scores --largest-component --fill-holes --dtype uint16"
    dropped = "--crop none --layout none --restore none --dtype none"
    voxelith(f"convert model.onnx -o new.onnx --labels {flags}")
    voxelith(f"convert new.onnx -o plain.onnx {dropped} --no-fill-holes --no-largest-component")
    shown = voxelith("inspect new.onnx")
    assert all(f"--{flag.strip()}\n" in shown + "\n" for flag in flags.split("--")[1:])
    assert vx.load("plain.onnx").settings == vx.Settings(output="labels")
    assert b'"version": 2' in Path("new.onnx").read_bytes() and b'"version": 1' in Path("plain.onnx").read_bytes()


def test_help_groups_the_flags_by_task():
    shown = voxelith("run --help")
    titles = ["Before the network", "Folders of cases", "Speed and memory", "Labels and probabilities", "Images"]
    assert all(title in shown for title in titles)
