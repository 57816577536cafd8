"""Tiled equals whole, on random graphs, sizes, tiles and budgets."""

import numpy as np
import pytest

import voxelith as vx
from tests.support.helpers import by_reference, least_budget, relative_error, work_budget
from tests.support.random_volumes import volume_networks
from voxelith import ir
from voxelith.inference.padding import specialised
from voxelith.inference.tiling.exact import Tiles
from voxelith.inference.tiling.network import tileable
from voxelith.inference.tiling.parts import Part
from voxelith.inference.tiling.stage import RESULT
from voxelith.runtime.options import CompileOptions
from voxelith.shapes import TensorType
from voxelith.volumes.arrays.boxes import slices


def evaluate(graph, arrays):
    """Every value, by the ops' references, after a check that the nodes' own relations allow the types they claim."""
    assert all(known == value.type for value, known in ir.infer_types(graph, {}).items())
    values = dict(zip(graph.inputs, arrays, strict=True))
    for node in graph.nodes:
        results = node.op.reference(*(values[x] for x in node.inputs))
        for y, result in zip(node.outputs, results, strict=True):
            values[y] = np.asarray(result, bool if y.dtype == bool else np.float64)
        assert [values[y].shape for y in node.outputs] == [y.shape for y in node.outputs], node.op
    return values


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.one_in(4)
def test_any_tile_of_any_value_from_any_stored_ones(seed, rounds):
    rng = np.random.default_rng(seed)
    for graph, volume in volume_networks(rng, rounds(20)):
        network = tileable(*specialised(graph, TensorType((1, *volume.shape), volume.dtype)))
        values = evaluate(network.graph, [volume[None].astype(np.float64), *network.constants.values()])
        assert relative_error(values[network.output], by_reference(graph, volume[None])[0]) < 1e-6

        computed = [node.outputs[0] for node in network.graph.nodes if not network.totalled & set(node.outputs)]
        for root in (network.output, *rng.choice(computed, 2)):
            part = Part(network, root, {x for x in computed if rng.random() < 0.1})
            lengths = [rng.integers(1, n // 2 + 2) if axis in part.axes else n for axis, n in enumerate(root.shape)]
            stage = Tiles(part, lengths, RESULT, (), CompileOptions(1))
            tiles = list(stage.tiles)
            for index in {tiles[0], tiles[-1], *(tiles[i] for i in rng.integers(len(tiles), size=2))}:
                given = [values[x][slices(box)] for x, box in zip(part.sources, stage.needs(index), strict=True)]
                tile = stage.graph(index)
                got = evaluate(tile, [*given, *(values[x] for x in part.constants)])[tile.outputs[0]]
                want = values[root][slices(stage.tiles.box(index))]
                np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6, err_msg=f"{graph}\n\n{tile}")


@pytest.mark.usefixtures("guarded_memory")
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.one_in(6)
def test_any_budget_gives_the_whole_result(seed, rounds, tmp_path, monkeypatch):
    monkeypatch.setattr("voxelith.inference.tiling.limits.SHORTEST_TILE", 7)
    rng, plans = np.random.default_rng(100 + seed), []
    for done, (graph, volume) in enumerate(
        volume_networks(rng, rounds(12), ((9000, 20000), (100, 160), (24, 36)), steps=4)
    ):
        if done >= rounds(4) and not all(plan.is_whole for plan in plans):  # Tiles save some networks nothing.
            break
        (want,) = by_reference(graph, volume[None])
        assert relative_error(vx.predict(graph, volume, on_plan=plans.append), want[0]) < 1e-5
        least, most = least_budget(vx.predict, graph, volume), plans[-1].peak_bytes
        memory = int(least + max(most - least, 0) * rng.choice([0, rng.random(), rng.random()]))
        got = vx.predict(graph, volume, memory=work_budget(memory), scratch=tmp_path, on_plan=plans.append)
        assert relative_error(got, want[0]) < 1e-5, f"{graph}\n{plans[-1]}"
        assert plans[-1].peak_bytes <= memory and not list(tmp_path.iterdir())
    assert not all(plan.is_whole for plan in plans)
