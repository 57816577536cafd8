"""Sliding windows, against MONAI's."""

from itertools import combinations

import numpy as np
import pytest
import torch
from monai.inferers import sliding_window_inference

import voxelith as vx
from tests.support.helpers import least_budget, normal, relative_error, work_budget
from tests.support.small_networks import dilated, unet
from voxelith.inference.tiling import windows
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
        ({"window": 10**7}, "No machine can"),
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
