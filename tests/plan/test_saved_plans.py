"""Plans on disk: a new process gets the same bits from one, and never uses one that is damaged, foreign or stale."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import voxelith as vx
from tests.support.helpers import normal, plan_of
from tests.support.small_networks import dilated, unet
from tests.support.systems import open_files
from voxelith.backends.cpu import jit
from voxelith.inference.digests import digest_model
from voxelith.inference.model import Model
from voxelith.runtime import compiling
from voxelith.system import disk_cache
from voxelith.system.disk_cache import CONSTANTS, PLANS

pytestmark = pytest.mark.usefixtures("here")


@pytest.fixture(autouse=True)
def _no_plans(tmp_path, monkeypatch):
    """The kernels' cache stays, since compiling is slow."""
    monkeypatch.setattr(disk_cache.KERNELS, "name", disk_cache.KERNELS.directory)  # An absolute path stays as it is.
    (tmp_path / "cache").mkdir()
    monkeypatch.setenv("VOXELITH_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def compiled(monkeypatch):
    """The requests whose plans were compiled."""
    requests, real = [], compiling.compile_plan
    monkeypatch.setattr(compiling, "compile_plan", lambda request, *a: requests.append(request) or real(request, *a))
    return requests


def files_of(cache):
    return sorted(path for path in cache.directory.rglob("*") if path.is_file())


def from_file(name="model.onnx", **options):
    vx.predict_file(name, "in.npy", "out.npy", overwrite=True, **options)
    return np.load("out.npy")


@pytest.mark.parametrize("flags", [[], ["--window", "8", "--mirror", "0"], ["--report", "report.json"]])
@pytest.mark.one_in(3)
def test_a_second_process_gives_the_same_bits_without_onnx_or_the_compiler(rng, flags):
    unet(rng, norm=True, width=24).save("model.onnx")
    np.save("in.npy", normal(rng, 12, 16, 19))
    program = "import atexit, json, sys; atexit.register(lambda: print(json.dumps(list(sys.modules))))\n"
    command = [sys.executable, "-c", program + "from voxelith.__main__ import main; main()", "run", "model.onnx"]
    command += ["in.npy", "-o", "out.npy", "--overwrite", "--labels" if "--report" in flags else "--raw", *flags]

    def run():
        modules = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
        heavy = {"onnx", "voxelith.ir", "voxelith.ops", "voxelith.shapes.solver", "voxelith.backends.cpu.lowering"}
        return Path("out.npy").read_bytes(), heavy.intersection(modules)

    (first, imported), second = run(), run()
    assert len(imported) == 5 and second == (first, set())


def test_a_graph_finds_its_plan_by_its_structure_and_its_weights(rng, compiled):
    graph, x = unet(rng, norm=True, width=24), normal(rng, 1, 1, 8, 8, 16)
    first = vx.compile(graph)(x)
    assert np.array_equal(vx.compile(graph)(x), first) and len(compiled) == 1 and files_of(CONSTANTS)
    name = list(graph.parameters)[-1]
    graph.parameters[name] = 2 * graph.parameters[name]
    assert np.array_equal(vx.compile(graph)(x), 2 * first) and len(compiled) == 2


@pytest.mark.parametrize("cache", [PLANS, CONSTANTS], ids=["plan", "constant"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "empty", "gone", "another's"])
@pytest.mark.parametrize("least_mapped", [1, 1 << 30], ids=["mapped", "read"])
def test_a_damaged_plan_is_rebuilt(rng, compiled, monkeypatch, cache, damage, least_mapped):
    monkeypatch.setattr(disk_cache, "_LEAST_MAPPED_BYTES", least_mapped)
    graph, x = unet(rng, norm=True, width=32), normal(rng, 1, 1, 8, 8, 16)
    want = vx.compile(graph)(x)
    own = files_of(cache)[0]
    vx.compile(unet(rng, norm=True, width=32))(x)
    whole, other = own.read_bytes(), next(path for path in files_of(cache) if path != own).read_bytes()
    own.unlink()
    if damage != "gone":
        flipped = whole[:-99] + bytes([whole[-99] ^ 1]) + whole[-98:]
        own.write_bytes({"flipped": flipped, "cut": whole[:-64], "empty": b"", "another's": other}[damage])
    for _ in range(2):
        assert np.array_equal(vx.compile(graph)(x), want) and len(compiled) == 3


@pytest.mark.parametrize("difference", ["source", "cpu", "threads", "algorithm"])
def test_a_foreign_plan_is_not_used(rng, compiled, monkeypatch, difference):
    graph, x, host = unet(rng, norm=True), normal(rng, 1, 1, 8, 8, 16), jit.host_target()
    want, options = vx.compile(graph, threads=2)(x), {"threads": 2}
    if difference == "source":
        monkeypatch.setattr(disk_cache, "SOURCE_DIGEST", "edited")
    elif difference == "cpu":
        monkeypatch.setattr(jit, "host_target", lambda: replace(host, cache_bytes=host.cache_bytes // 2))
    else:
        options |= {"threads": 3} if difference == "threads" else {"algorithm": "direct"}
    np.testing.assert_allclose(vx.compile(graph, **options)(x), want, atol=1e-4)
    assert len(compiled) == 2


def test_a_saved_plan_still_repairs_what_is_not_finite(rng, compiled):
    dilated(rng, width=16).save("model.onnx")
    np.save("in.npy", volume := normal(rng, 16, 16, 32))
    from_file()
    volume[8, 8, 8] = np.nan
    np.save("in.npy", volume)
    got, want = from_file(), vx.predict(vx.load("model.onnx"), volume, algorithm="direct")
    assert 0 < np.isnan(want).mean() < 0.5
    np.testing.assert_allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("changed", ["model.onnx", "weights.data"])
def test_a_changed_model_with_the_same_size_and_time_gets_no_old_plan(rng, compiled, changed):
    def save(graph):
        graph.save("model.onnx")
        if changed == "weights.data":
            Path(changed).unlink(missing_ok=True)
            options = {"save_as_external_data": True, "location": changed, "size_threshold": 100}
            onnx.save(onnx.load("model.onnx"), "model.onnx", **options)

    np.save("in.npy", volume := normal(rng, 8, 8, 16))
    save(graph := dilated(rng))
    old, count, before, text = from_file(), len(compiled), Path(changed).stat(), Path("model.onnx").read_bytes()
    assert np.array_equal(from_file(), old) and len(compiled) == count
    name = next(iter(graph.parameters))
    graph.parameters[name] = 2 * graph.parameters[name]
    save(graph)
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Path(changed).stat().st_size == before.st_size
    assert (Path("model.onnx").read_bytes() == text) == (changed == "weights.data")
    np.testing.assert_allclose(from_file(), vx.predict(graph, volume), atol=1e-5)
    assert not np.allclose(from_file(), old)


def test_a_model_that_changes_before_it_is_needed_is_an_error(rng):
    dilated(rng).save("model.onnx")
    np.save("in.npy", normal(rng, 8, 8, 16))
    from_file(threads=1)
    with pytest.raises(vx.ModelError, match="changed during the run"):
        from_file(threads=2, on_input=lambda _: dilated(rng).save("model.onnx"))


@pytest.mark.parametrize("window", [None, 8])
def test_a_batch_reads_its_model_first_unless_one_plan_serves_all_sizes(rng, monkeypatch, window):
    dilated(rng).save("model.onnx")
    Path("cases").mkdir()
    np.save("cases/a.npy", normal(rng, 8, 8, 16))
    vx.predict_folder("model.onnx", "cases", "first", window=window)
    opened, real = [], Model.open
    monkeypatch.setattr(Model, "open", lambda model: opened.append(model) or real(model))
    vx.predict_folder("model.onnx", "cases", "second", window=window)
    assert bool(opened) == (window is None)
    assert np.array_equal(np.load("first/a.npy"), np.load("second/a.npy"))


def test_a_batch_of_slices_in_windows_outlives_its_model_file(rng):
    y = vx.input("x", (None, 1, None, None))
    for _ in range(9):
        y = vx.relu(vx.conv(y, normal(rng, 1, 1, 3, 3), padding=1))
    vx.Graph(y).save("model.onnx")
    Path("cases").mkdir()
    np.save("cases/a.npy", normal(rng, 20, 20, 20))
    vx.predict_folder("model.onnx", "cases", "first", window=16)
    np.save("cases/b.npy", normal(rng, 5, 6, 7))
    vx.predict_folder("model.onnx", "cases", "second", window=16, on_input=lambda _: Path("model.onnx").write_text(""))
    assert np.load("second/b.npy").shape[-3:] == (5, 6, 7)


def test_a_digest_is_never_remembered_for_another_file(rng):
    dilated(rng).save("model.onnx")
    original, model = Path("model.onnx").read_bytes(), Model("test", "model.onnx")
    dilated(rng).save("model.onnx")
    with pytest.raises(vx.ModelError, match="changed during the run"):
        model.description()
    Path("model.onnx").write_bytes(original)
    assert Model("test", "model.onnx").description()["digest"] == digest_model(
        [Path("model.onnx")], vx.load("model.onnx")
    )


def chain(weights):
    y = vx.input("x", (1, weights[0].shape[1], None, None, None))
    for w in weights:
        y = vx.relu(vx.conv(y, w, padding=1))
    return vx.Graph(y)


def test_tied_weights_and_equal_ones_have_plans_of_their_own(rng):
    w, x = normal(rng, 16, 16, 3, 3, 3) / 15, normal(rng, 16, 24, 24, 32)
    tied, copies = chain([w] * 9), chain([w.copy() for _ in range(9)])
    vx.predict(tied, x)
    x[0, 0, 0, 0] = np.nan
    np.testing.assert_allclose(vx.predict(copies, x), vx.predict(copies, x, algorithm="direct"), atol=1e-3)


def test_weights_that_are_edited_during_a_run_leave_no_plan_under_their_old_name(rng):
    weights, x = normal(rng, 9, 4, 4, 3, 3, 3) / 7, normal(rng, 4, 8, 8, 16)
    edited, fresh = chain(weights.copy()), chain(weights.copy())

    def edit(_):
        for array in edited.parameters.values():
            array *= 2

    vx.predict(edited, x, on_plan=edit)
    np.testing.assert_allclose(vx.predict(fresh, x), fresh(x[None])[0], atol=1e-4)


def test_loaded_plans_for_several_sizes_share_their_weights(rng, compiled):
    graph = chain(normal(rng, 9, 32, 32, 3, 3, 3) / 30)
    inputs = [normal(rng, 1, 32, depth, 4, 4) for depth in (3, 4)]
    for x in inputs:
        vx.compile(graph, algorithm="direct")(x)
    run = vx.compile(graph, algorithm="direct")
    first, second = ({x for x in plan_of(run, x).constants if x.nbytes > 1 << 16} for x in inputs)
    assert len(compiled) == 2 and len(first) == 9 and first == second


def test_a_model_from_the_cache_holds_no_file_open(rng, monkeypatch):
    monkeypatch.setattr(disk_cache, "_LEAST_MAPPED_BYTES", 1)
    dilated(rng, width=32).save("model.onnx")
    vx.load("model.onnx")
    before, graph = open_files(), vx.load("model.onnx")
    assert graph.parameters and files_of(CONSTANTS) and open_files() <= before


def test_constants_keep_to_their_bound(rng, monkeypatch):
    monkeypatch.setattr(CONSTANTS, "most_bytes", CONSTANTS.folders << 16)
    for _ in range(100):
        assert CONSTANTS.store(memoryview(rng.bytes(20_000)))
    assert sum(path.stat().st_size for path in files_of(CONSTANTS)) <= CONSTANTS.most_bytes
    assert CONSTANTS.store(memoryview(bytes(1 << 17))) is None


def test_a_model_is_loaded_again_without_onnx_and_with_weights_of_its_own(rng, monkeypatch):
    graph, x = dilated(rng, width=32), normal(rng, 1, 1, 8, 8, 8)
    graph.settings = vx.Settings(scale="zscore", label_names=["none", "größer", "c"])
    graph.save("model.onnx")
    first = vx.load("model.onnx")
    monkeypatch.setattr("voxelith.formats.onnx.reading.read_onnx", None)
    for _ in range(2):
        again = vx.load("model.onnx")
        assert str(again) == str(first) and again.settings == first.settings and np.array_equal(again(x), first(x))
        for name, weights in again.parameters.items():
            assert weights.flags.writeable == first.parameters[name].flags.writeable
            if weights.flags.writeable:
                weights *= 2
