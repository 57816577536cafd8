"""Sliding windows, against MONAI's."""

from itertools import combinations

import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference

import voxelith as vx
from tests.support.helpers import least_budget, normal, relative_error, work_budget
from tests.support.small_networks import dilated, unet
from voxelith.backends.cpu.kernels.volumes.blending import blend
from voxelith.inference.tiling import sums, windows
from voxelith.volumes.arrays.windows import BLENDS

pytestmark = pytest.mark.filterwarnings("ignore::voxelith.PaddingWarning")


@pytest.fixture(autouse=True)
def _small_cells(monkeypatch):
    monkeypatch.setattr(windows, "CELL_VOXELS", 1 << 9)


def by_monai(graphs, volume, window, overlap=0.25, blend="constant", mirror=()):
    flips = [[2 + axis for axis in axes] for n in range(len(mirror) + 1) for axes in combinations(mirror, n)]

    def network(x):
        return torch.stack([graph(x.flip(axes)).flip(axes) for graph in graphs for axes in flips]).mean(0)

    return sliding_window_inference(torch.from_numpy(volume[None]), window, 1, network, overlap, blend)[0].numpy()


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_random_sizes_windows_and_overlaps(rng, rounds, rank):
    graph = vx.Graph(vx.instance_norm(vx.conv(vx.input("x"), normal(rng, 3, 2, *[3] * rank), padding=1), eps=0.1))
    for _ in range(rounds(8)):
        volume, window = normal(rng, 2, *rng.integers(3, 30, rank)), rng.integers(6, 20, rank).tolist()
        options = {
            "overlap": rng.choice([0, 0.1, 0.25, 0.5, 0.7], rank).tolist(),
            "blend": str(rng.choice(BLENDS)),
        }
        got = vx.predict(graph, volume, window=window, **options)
        assert relative_error(got, by_monai([graph], volume, window, **options)) < 2e-6, (volume.shape, window, options)


@pytest.mark.parametrize(("mirror", "axes"), [(True, (0, 1, 2)), ([0, -1], (0, 2)), (0, (0,)), (False, ())])
def test_models_and_mirror_images_are_averaged_before_the_softmax(rng, mirror, axes):
    graphs, volume = [unet(rng, norm=True), dilated(rng)], normal(rng, 1, 9, 20, 17)
    want, options = (
        by_monai(graphs, volume, 12, 0.5, "gaussian", axes),
        {"window": 12, "overlap": 0.5, "mirror": mirror},
    )
    got = vx.predict(graphs, volume, "probabilities", blend="gaussian", **options)
    assert relative_error(got, vx.softmax(want, 0)) < 1e-5
    labels = vx.predict(graphs, volume, "labels", blend="gaussian", **options)
    assert labels.dtype == np.uint8 and np.array_equal(labels, want.argmax(0))


def test_without_a_window_the_volume_is_one(rng):
    graphs, volume = [dilated(rng), dilated(rng)], normal(rng, 1, 9, 10, 11)
    want = by_monai(graphs, volume, (9, 10, 11), mirror=[1])
    assert relative_error(vx.predict(graphs, volume, mirror=[1]), want) < 1e-6


def test_a_volume_smaller_than_the_window_is_told_of(rng):
    with pytest.warns(vx.PaddingWarning, match="smaller than the window. It is padded with zeros to 8 x 9 x 8"):
        assert vx.predict(dilated(rng), normal(rng, 5, 9, 6), "labels", window=8).shape == (5, 9, 6)


@pytest.mark.thorough
def test_a_small_budget_repeats_windows_for_the_same_bits(rng):
    graph, volume, plans = dilated(rng), normal(rng, 20, 40, 44), []
    options = {"window": 12, "blend": "gaussian", "on_plan": plans.append}
    least = least_budget(vx.predict, graph, volume, **options)
    assert np.array_equal(
        vx.predict(graph, volume, **options), vx.predict(graph, volume, memory=work_budget(least), **options)
    )
    assert plans[0].windows == plans[1].windows == 50 and plans[0].work == 1 < plans[1].work


def test_finished_cells_leave_before_the_last_window(rng):
    out, done = np.full((40, 16, 16), 9, np.uint8), {}
    volume = normal(rng, *out.shape)
    vx.predict(dilated(rng), volume, "labels", window=8, out=out, progress=lambda s: done.update({s: np.mean(out < 9)}))
    assert all(written >= share - 0.4 for share, written in done.items())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"window": 0}, "window takes"),
        ({"window": (8, 8)}, "one for each of 3 axes"),
        ({"window": 10}, "multiple of 4"),
        ({"window": 8, "overlap": 1}, "from 0 to below 1"),
        ({"window": 8, "blend": "linear"}, "blend must be"),
        ({"window": 8, "mirror": [3]}, "spatial axes from 0 to 2"),
        ({"window": 10**7}, "too large for any machine"),
        ({"overlap": np.full(3, 0.5)}, "give a window too"),
    ],
)
def test_misuse(rng, options, words):
    with pytest.raises(vx.VoxelithError, match=words):
        vx.predict(unet(rng), normal(rng, 12, 12, 12), **options)


def test_networks_that_cannot_slide_or_be_averaged(rng):
    x, volume = vx.input("x"), normal(rng, 8, 8, 8)
    for graphs, words in [
        ([vx.Graph(vx.amax(x, 2))], "no place on the input's grid"),
        ([vx.Graph(vx.mean(x, (2, 3, 4)))], "nothing to blend"),
        ([dilated(rng), vx.Graph(vx.relu(x))], "must give one shape"),
        ([vx.Graph(vx.sigmoid(x)), vx.Graph(vx.relu(x))], "all end in a softmax or sigmoid"),
        ([vx.Graph(vx.argmax(x, 1, True))], "gives whole numbers"),
        ([], "needs a network"),
    ]:
        with pytest.raises(vx.VoxelithError, match=words):
            vx.predict(graphs, volume, window=4)


@pytest.mark.parametrize("has_room", [True, False])
def test_a_constant_window_runs_once(rng, monkeypatch, has_room):
    graphs, starts, start = [unet(rng), unet(rng)], [], windows._start
    monkeypatch.setattr(windows, "_start", lambda *arguments: starts.append(1) or start(*arguments))
    volume = np.repeat(np.float32([2, 2, 0, 2, -1, -1]), 16)[:, None, None] * np.ones((1, 1, 16, 16), "f4")
    volume[0, 40, 3, 3] = 1
    if not has_room:
        monkeypatch.setattr(windows.Blending, "scores_bytes", 1 << 60)
    got = vx.predict(graphs, volume, window=16, overlap=0, mirror=(0, 2))
    assert relative_error(got, by_monai(graphs, volume, 16, 0, mirror=(0, 2))) < 1e-5
    assert len(starts) == 2 * (4 + (2 if has_room else 5))


@pytest.mark.parametrize("output", ["raw", "probabilities", "labels"])
def test_the_input_of_a_wide_last_layer_is_blended(rng, monkeypatch, output):
    features = vx.relu(vx.conv(vx.input("x"), normal(rng, 3, 1, 3, 3, 3), padding=1))
    graph, blended = vx.Graph(vx.conv(features, normal(rng, 11, 3, 1, 1, 1), normal(rng, 11))), set()
    monkeypatch.setattr(sums, "blend", lambda *arrays: blended.add(len(arrays[0])) or blend(*arrays))
    got = vx.predict(graph, volume := normal(rng, 1, 20, 13, 17), output, window=8, blend="gaussian", mirror=[1])
    want = by_monai([graph], volume, 8, blend="gaussian", mirror=[1])
    assert blended == {3}
    if output == "labels":
        assert np.array_equal(got, want.argmax(0))
    else:
        assert relative_error(got, want if output == "raw" else vx.softmax(want, 0)) < 1e-5


def test_sums_in_the_result_equal_sums_in_cells(rng):
    graph, volume, options = dilated(rng), normal(rng, 1, 20, 7, 27), {"window": 12, "blend": "gaussian", "mirror": [2]}
    want = vx.predict(graph, volume, **options)
    assert np.array_equal(vx.predict(graph, volume, out=np.empty_like(want), **options), want)
