"""Half precision through every way of running a network, and its way back to exact precision."""

import json
from pathlib import Path

import dask.array
import numpy as np
import pytest
from typer.testing import CliRunner

import voxelith as vx
from tests.support.helpers import least_budget, normal, relative_error, work_budget
from tests.support.layered_networks import conv
from voxelith.backends.cpu.memory import storage
from voxelith.cli.commands import app

pytestmark = [
    pytest.mark.usefixtures("here", "two_threads"),
    pytest.mark.filterwarnings("error::voxelith.PrecisionWarning"),
]


@pytest.fixture
def graph(rng, monkeypatch):
    monkeypatch.setattr(storage, "_LEAST_ELEMENTS", 1)
    y = vx.relu(conv(rng, vx.input("x", (1, 1, "d", "h", "w")), 8))
    return vx.Graph(conv(rng, vx.relu(conv(rng, y, 8)), 2, 1))


@pytest.fixture
def scan(rng):
    return normal(rng, 40, 36, 44)


WAYS = {"whole": {}, "tiles": {"memory": work_budget("2MB")}, "windows": {"window": 24}}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.one_in(3)
def test_half_precision_is_near_and_raw_values_are_exact(graph, scan, way):
    exact = vx.predict(graph, scan, **WAYS[way])
    assert 1e-5 < relative_error(vx.predict(graph, scan, precision="half", **WAYS[way]), exact) < 2e-3
    with pytest.warns(vx.PrecisionWarning):
        raw = vx.predict(graph, 1e5 * scan, precision="half", **WAYS[way])
    assert relative_error(raw, vx.predict(graph, 1e5 * scan, **WAYS[way])) < 1e-5


@pytest.mark.thorough
def test_an_exact_run_is_planned_anew_within_the_budget(graph, scan):
    plans = []
    vx.predict(graph, scan, precision="half", on_plan=plans.append, memory=work_budget("1GB"))
    budget = work_budget(plans[0].peak_bytes + 1000)
    with pytest.warns(vx.PrecisionWarning):
        vx.predict(graph, 1e5 * scan, precision="half", on_plan=plans.append, memory=budget)
    assert [plan.is_whole for plan in plans] == [True, True, False] and plans[2].peak_bytes <= budget.total


@pytest.mark.thorough
def test_a_lazy_result_falls_back_tile_by_tile(graph, scan):
    memory = work_budget(2 * least_budget(vx.predict, graph, dask.array.from_array(scan)))
    lazy = vx.predict(graph, dask.array.from_array(1e5 * scan, 20), precision="half", memory=memory)
    with pytest.warns(vx.PrecisionWarning):
        assert relative_error(lazy.compute(scheduler="sync"), vx.predict(graph, 1e5 * scan)) < 1e-5
    assert lazy.npartitions > 1


@pytest.mark.thorough
def test_a_run_to_zarr_falls_back(graph, scan):
    scan[-1] *= 1e5
    vx.write_volume("scan.nii", vx.Volume(scan))
    with pytest.warns(vx.PrecisionWarning):
        vx.predict_file(graph, "scan.nii", "out.zarr", precision="half", memory=work_budget("3MB"))
    assert relative_error(np.asarray(vx.read_volume("out.zarr")), vx.predict(graph, scan)) < 1e-5


def test_the_command_records_the_precision_and_tells_of_an_exact_run(graph, scan):
    graph.save("model.onnx")
    vx.write_volume("scan.nii", vx.Volume(1e5 * scan))
    result = CliRunner().invoke(
        app, ["run", "model.onnx", "scan.nii", "-o", "out.nii", "--precision", "half", "--report", "r.json"]
    )
    assert result.exit_code == 0 and "exact precision instead" in result.output
    assert json.loads(Path("r.json").read_text())["options"]["precision"] == "half"


def test_an_accelerated_module_is_in_half_precision_only_without_gradients(graph, scan):
    torch = pytest.importorskip("torch")
    from voxelith.torch import accelerate

    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Conv3d(1, 8, 3), torch.nn.ReLU(), torch.nn.Conv3d(8, 2, 3))
    fast, x = accelerate(module, precision="half"), torch.from_numpy(scan)[None, None]
    with torch.no_grad():
        want = module(x).numpy()
        assert 1e-5 < relative_error(fast(x).numpy(), want) < 2e-3
    assert relative_error(fast(x).detach().numpy(), want) < 1e-5


@pytest.mark.thorough
def test_a_trained_meshnet_keeps_its_labels(corpus, t1):
    model, part = vx.load(corpus / "models" / "meshnet11_tissue.onnx"), t1[50:190, 60:170, 60:190]
    exact, half = (vx.predict(model, part, "labels", precision=each) for each in ("exact", "half"))
    assert np.mean(exact == half) > 0.9995 and len(np.unique(exact)) == 3
