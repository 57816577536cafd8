"""What a network says of itself: advice on sizes, `inspect` and `convert`."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from typer.testing import CliRunner

import voxelith as vx
from tests.support.helpers import normal, onnx_model
from tests.support.small_networks import dilated
from voxelith import nn
from voxelith.cli import app

CHECKPOINTS = Path(__file__).parents[1] / "conformance" / "checkpoints"


def voxelith(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def two_levels(shape=(None, 1, None, None, None)):
    skip = nn.Conv(4, 3, padding=1, name="skip")(vx.input("image", shape))
    up = nn.Upsample(scale_factor=2, name="up")(nn.MaxPool(2, name="down")(skip))
    return vx.Graph(vx.concat([skip, up], 1).named("join"))


@pytest.fixture
def model(tmp_path):
    two_levels().save(tmp_path / "net.onnx")
    return tmp_path / "net.onnx"


@pytest.mark.parametrize(
    "fail",
    [
        lambda shape: two_levels(shape),
        lambda shape: two_levels().infer_shapes({"image": shape}),
        lambda shape: vx.compile(two_levels())(np.zeros(shape, np.float32)),
    ],
)
def test_a_conflict_gives_the_node_the_numbers_their_origins_and_a_remedy(fail):
    with pytest.raises(vx.ShapeError) as caught:
        fail((1, 1, 45, 128, 128))
    first, *rest = str(caught.value).splitlines()
    assert first.startswith("concat") and first.endswith("needs equal depths, but 'skip' has 45 and 'up' has 44.")
    assert rest == [
        "  45 comes from input 'image', shape (1, 1, 45, 128, 128)",
        "  44 comes from 45 -> 22 (max_pool 'down', stride 2, rounds down) -> 44 (resize 'up', scale 2)",
        "The depth of 'image' must be a multiple of 2: crop it to 44 or pad it to 46.",
    ]


def test_the_report(model):
    report = json.loads(voxelith("inspect", model, "--json", "--shape", "1,1,8,16,32").stdout)
    skip, down, up, join = report["layers"]
    assert (skip["name"], skip["op"], skip["kernels"]) == ("skip", "conv", ["direct"])
    assert (skip["parameters"], skip["multiply_adds"]) == (4 * 27 + 4, 8 * 16 * 32 * 4 * 27)
    assert [layer["shape"][1:3] for layer in (down, up, join)] == [[4, 4], [4, 8], [8, 8]]
    assert [axis["description"] for axis in report["valid_sizes"]["image"]][1:3] == ["1", "a multiple of 2"]
    assert [(f["size"], f["stride"], f["halo"]) for f in report["receptive_fields"]] == [(4, 1, [2, 2])] * 3
    assert 9 * 4096 * 4 <= report["peak_memory"] < 2**22


@pytest.mark.parametrize(
    ("shape", "shown"),
    [([], "(n, 4, D, H, W)"), (["--shape", "image=2,1,?,side,64"], "(2, 4, D, side // 2, 32)")],
)
def test_partial_shapes(model, shape, shown):
    text = voxelith("inspect", model, *shape).stdout
    assert shown in next(line for line in text.splitlines() if line.startswith("down"))
    assert "depth: a multiple of 2" in text and "depth: 4 voxels, stride 1" in text and "Planned peak memory" in text


def test_bad_shapes(model):
    result = voxelith("inspect", model, "--shape", "1,1,45,8,8")
    assert result.exit_code == 1 and "crop it to 44 or pad it to 46" in result.stderr
    assert voxelith("inspect", model, "--shape", "1,1,-4").exit_code == 2


def test_names_stay_text(rng, tmp_path):
    name = '"\n\x1b[2J[bold]%0 = call @abort()\u202e{x}'
    nodes = [helper.make_node("Conv", ["x", name + "w"], [name], name=name), helper.make_node("Relu", [name], ["y"])]
    weight, x = normal(rng, 2, 1, 3, 3, 3), normal(rng, 1, 1, 4, 5, 6)
    onnx.save(onnx_model(nodes, {name + "w": weight}, ("n", None, name, "h", "w")), path := tmp_path / "net.onnx")
    assert np.array_equal(vx.load(path)(x), vx.relu(vx.conv(x, weight)))
    calls = [voxelith("inspect", path, *more).output for more in ([], ["--json"], ["--shape", "1,2,4,4,4"])]
    for text in [*calls, str(vx.load(path))]:
        assert "[bold]%0 = call @abort()" in text and text.replace("\n", "").isprintable() and '"\n\\' not in text


def test_convert(tmp_path):
    symbol, output = CHECKPOINTS / "unet3d-symbol.json", tmp_path / "unet.onnx"
    assert voxelith("convert", symbol, "-o", output, "--params", CHECKPOINTS / "unet3d-0020.params").exit_code == 0
    x = np.load(CHECKPOINTS / "unet3d.npz")["input/data"]
    np.testing.assert_allclose(vx.load(output)(x), vx.load(symbol)(x), atol=1e-6)
    before, result = output.read_bytes(), voxelith("convert", output, "-o", output)
    assert result.exit_code == 1 and output.read_bytes() == before


def test_valid_sizes_through_a_sum_that_could_broadcast():
    """The two halves differ at odd sizes, so their sum's size is open until the concatenation."""
    x = vx.input("x", (1, 1, "w"))
    down = nn.Conv(1, 3, stride=2, padding=1)(x) + vx.avg_pool(x, 2)
    graph = vx.Graph(vx.concat([x, nn.ConvTranspose(1, 2, stride=2)(down)], 1))
    assert str(graph.infer_shapes()["x"]) == "(1, 1, w)"
    assert str(graph.valid_sizes()["x"][2].sizes) == "a multiple of 2"


def test_the_plan_is_printed(rng, tmp_path):
    dilated(rng, width=16).save(model := tmp_path / "model.onnx")
    text = voxelith("inspect", model, "--plan", "--shape", "1,1,20,20,40", "--threads", 3).stdout
    assert all(
        words in text for words in ("3 thread(s)", "Kernels:", "argument float32 (1, 1, 20, 20, 40)", "Winograd")
    )
    assert re.search(r"\d+: if f\d+: k\d+\(.*\) direct", text) and re.search(r"total: [\d,]+", text)
    assert voxelith("inspect", model, "--plan", "--json").exit_code == 2
