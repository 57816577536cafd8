"""What is said of shapes, against what happens, on random networks."""

import math
import sys

import numpy as np
import onnxruntime
import pytest

import voxelith as vx
from tests.support.helpers import by_reference, normal, thorough
from tests.support.random_networks import networks
from voxelith import ir
from voxelith.shapes import Dim, TensorType


def accepts(graph, width):
    try:
        graph.infer_shapes({"x": (1, 2, width)})
    except vx.ShapeError:
        return False
    return True


def test_inference_never_contradicts_the_truth(rng, rounds):
    for graph, valid in networks(rng, rounds(60), (None, 2, None)):
        if not (width := valid["x"][2].sizes.above(int(rng.integers(1, 40)))):
            continue
        truth = ir.infer_types(graph._ir, {graph._ir.inputs[0]: TensorType((3, 2, width))})
        for named in (False, True):
            values = {x: ir.Value(graph._ir.names[x], TensorType()) for x in (*graph._ir.inputs, *graph._ir.parameters)}
            for node in graph._ir.nodes:
                values.update(zip(node.outputs, ir.apply(node.op, *map(values.get, node.inputs)).outputs, strict=True))
            blank, share = ir.Graph([values[y] for y in graph._ir.outputs]), rng.random()
            given = {
                values[x]: TensorType(tuple(n if rng.random() < 0.6 else None for n in known.shape))
                for x, known in truth.items()
                if rng.random() < share
            }
            given |= {values[graph._ir.inputs[0]]: TensorType((None, None, Dim.symbol("w")))} if named else {}
            found = ir.infer_types(blank, given)
            for x, known in truth.items():
                for size, real in zip(found[values[x]].shape or known.shape, known.shape, strict=True):
                    assert size is None or Dim.of(size).evaluate(lambda _, width=width: width) == real, str(graph)


@pytest.mark.parametrize("count", [12, thorough(60)])
@pytest.mark.thorough
def test_sizes_called_valid_run_and_the_others_do_not(rng, rounds, count):
    for number, (graph, valid) in enumerate(networks(rng, rounds(count))):
        sizes = valid["x"][2].sizes
        widths = [*range(1, 26), *rng.integers(26, 1000, 8).tolist()]
        assert [width in sizes for width in widths] == [accepts(graph, width) for width in widths], str(graph)
        assert valid.exact or not sizes.above(1)
        below, above = valid.nearest((1, 2, 21))
        assert below == next(((1, 2, n) for n in range(21, 0, -1) if n in sizes), None)
        assert above == next(((1, 2, n) for n in range(21, 2000) if n in sizes), None)
        for width in range(20, 24) if number % 6 == 0 else ():
            if width in sizes:
                assert graph(normal(rng, 1, 2, width)).shape == graph.infer_shapes({"x": (1, 2, width)}).outputs[0]
            else:
                with pytest.raises(vx.ShapeError, match=r"(width|axis 2) of 'x'"):
                    graph(normal(rng, 1, 2, width))


def test_receptive_fields_match_an_impulse(rng, rounds):
    checked = 0
    for graph, valid in networks(rng, rounds(40), ("n", 1, "w"), linear=True, steps=4):
        if not (width := valid["x"][2].sizes.above(200)):
            continue
        field = graph.receptive_fields({"x": (width, 1, width)})[graph.outputs[0].name]["x"][2]
        (response,) = by_reference(graph, np.eye(width)[:, None])
        lines = [math.floor(o * field.stride) for o in range(response.shape[2])]
        seen = {o: np.flatnonzero(response[:, 0, o]) for o, at in enumerate(lines) if abs(at - width / 2) < 30}
        if not (seen := {o: cells for o, cells in seen.items() if cells.size}) or max(field.halo) > 60:
            continue
        halo = max(lines[o] - cells[0] for o, cells in seen.items()), max(c[-1] - lines[o] for o, c in seen.items())
        size = max(cells[-1] - cells[0] + 1 for cells in seen.values())
        assert halo[0] <= field.halo[0] and halo[1] <= field.halo[1] and size <= field.size, str(graph)
        assert (halo, size) == (field.halo, field.size), str(graph)
        checked += 1
    assert checked > rounds(40) / 3


def test_saving_and_loading_changes_nothing(rng, rounds, tmp_path):
    for graph, valid in networks(rng, rounds(25)):
        graph.save(tmp_path / "net.onnx")
        loaded = vx.load(tmp_path / "net.onnx")
        assert (loaded.inputs[0].shape, loaded.outputs[0].name) == (graph.inputs[0].shape, graph.outputs[0].name)
        assert list(loaded.parameters) == list(graph.parameters)
        if width := valid["x"][2].sizes.above(30):
            x = normal(rng, 2, 2, width)
            assert np.array_equal(loaded(x), graph(x)), str(graph)
            assert [a.sizes for a in loaded.valid_sizes()["x"]] == [a.sizes for a in valid["x"]], str(graph)
            if b"options" not in (tmp_path / "net.onnx").read_bytes():
                (theirs,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"x": x})
                np.testing.assert_allclose(theirs, graph(x), atol=1e-4, err_msg=str(graph))


def residual_chain(count):
    y, weight = vx.input("x"), vx.input("weight", (2, 2, 3))
    for _ in range(count // 5):
        y = vx.relu(vx.conv(vx.pad(y, 1), weight)) * y + 1
    return y


def rounding_chain(count):
    y = vx.input("x")
    for index in range(count // 2):
        y = vx.repeat(vx.max_pool(y, 2 + index % 2, padding="same"), 2 + index % 2, -1)
    return y


def wide_concat(count):
    return vx.concat([vx.relu(vx.input(f"x{index}")) for index in range(count)], 1)


@pytest.mark.parametrize("build", [residual_chain, rounding_chain, wide_concat])
@pytest.mark.thorough
def test_the_work_is_linear_and_nothing_recurses(build):
    """It counts Python's calls, which unlike time do not depend on the machine."""

    def calls(count):
        graph, made = ir.Graph([build(count)._value]), 0

        def count_call(*_):
            nonlocal made
            made += 1

        for value, shape in [(graph.inputs[0], (1, 2, Dim.symbol("w"))), (graph.outputs[0], (1, None, None))]:
            sys.setprofile(count_call)
            try:
                found = ir.infer_types(graph, {value: TensorType(shape)})
            finally:
                sys.setprofile(None)
            assert found[graph.inputs[0]].shape[0] == found[graph.outputs[0]].shape[0] == 1
        return made

    assert calls(1500) < 5.5 * calls(300)
