import numpy as np
import pytest

import voxelith as vx
from voxelith import ir
from voxelith.shapes import Dim, TensorType

W = np.ones((4, 2, 3, 3), np.float32)


def test_expressions_agree_with_integer_arithmetic(rng):
    for _ in range(300):
        a, b = (int(n) for n in rng.integers(0, 1000, 2))
        expression, number = Dim.symbol("a"), a
        for operation, n in zip(rng.integers(4, size=6), rng.integers(1, 7, 6).tolist(), strict=True):
            expression, number = (
                [size + other, size - n, size * n, size // n][operation]
                for size, other in ((expression, Dim.symbol("b")), (number, b))
            )
        assert expression.substitute({"a": Dim(a), "b": Dim(b)}).value == number
        assert eval(str(expression), {"a": a, "b": b}) == number


def test_named_sizes_flow_as_expressions():
    x = vx.input("x", (None, 2, "h", "w"))
    assert vx.conv(x, W, padding=1).shape == (None, 4, *x.shape[2:])
    assert str(vx.conv(x, W, stride=(1, 2), padding=(0, 1)).shape) == "(None, 4, h - 2, (w + 1) // 2)"


def test_sizes_flow_backwards_from_the_output():
    graph = vx.Graph(vx.relu(vx.conv(vx.input("x"), W, stride=(1, 2), dilation=2)))
    # Two widths give 7 at stride 2, so the width stays open.
    assert graph.infer_shapes({graph.outputs[0].name: (5, None, 10, 7)})["x"] == (5, 2, 14, None)


def test_weights_follow_from_data_and_output():
    graph = vx.Graph(vx.conv(vx.input("x"), vx.input("w"), vx.input("b"), groups=2, dilation=3))
    shapes = graph.infer_shapes({"x": (1, 6, 20), "conv_0": (None, 8, 14)})
    assert (shapes["w"], shapes["b"], shapes.outputs) == ((8, 3, 3), (8,), [(1, 8, 14)])


def test_partial_knowledge_is_kept():
    graph = vx.Graph(
        vx.conv(vx.input("x", (1, None, None, None)), vx.input("w", (64, None, 7, 7)), stride=2, padding=3)
    )
    assert graph.infer_shapes()["w"] == (64, None, 7, 7)
    assert graph.infer_shapes().outputs == [(1, 64, None, None)]


def test_unknown_rank_unknown_size_and_zero_differ():
    graph = vx.Graph(vx.relu(vx.input("x")))
    for shape in (None, (None, 3), (0, 3), ()):
        assert graph.infer_shapes({"x": shape}).outputs == [shape]


def test_dtypes_flow_both_ways():
    x = vx.input("x", dtype=None)
    graph = vx.Graph(vx.conv(vx.relu(x), W))
    assert ir.infer_types(graph._ir, {})[x._value] == TensorType((None, 2, None, None), np.dtype(np.float32))


def test_a_conflict_names_both_numbers_and_their_origins():
    graph = vx.Graph(vx.conv(vx.relu(vx.input("image")), W))
    with pytest.raises(vx.ShapeError) as caught:
        graph(np.ones((1, 3, 8, 8), np.float32))
    assert isinstance(caught.value, ValueError)
    assert str(caught.value).splitlines() == [
        "conv 'conv_0' takes 2 input channel(s), but 'relu_0' has 3.",
        "  3 comes from input 'image', shape (1, 3, 8, 8)",
        "  2 comes from parameter 'parameter_0', shape (4, 2, 3, 3)",
    ]


def test_declared_sizes_and_names_are_held_to():
    graph = vx.Graph(vx.relu(vx.input("x", (2, "side", "side"))))
    with pytest.raises(vx.ShapeError, match="3 on axis 0, but that must be 2"):
        graph.infer_shapes({"x": (3, 4, 4)})
    with pytest.raises(vx.ShapeError, match="5 on axis 2, but that must be 4"):
        graph.infer_shapes({"x": (2, 4, 5)})


def test_an_impossible_node_is_refused_as_it_is_built():
    with pytest.raises(vx.ShapeError, match="takes 2 input channel"):
        vx.conv(vx.input("x", (1, 3, None, None)), W)


def test_an_impossible_output_is_refused():
    graph = vx.Graph(vx.conv(vx.input("x"), W, padding=5))
    with pytest.raises(vx.ShapeError):
        graph.infer_shapes({"conv_0": (1, 4, 2, 20)})


def test_a_long_chain_needs_no_recursion():
    y = vx.input("x")
    for _ in range(3000):
        y = vx.relu(y)
    assert vx.Graph(y).infer_shapes({"relu_2999": (1, 2)})["x"] == (1, 2)


def test_valid_sizes_respect_a_given_output():
    valid = vx.Graph(vx.max_pool(vx.input("x", (1, 1, None)), 2).named("y")).valid_sizes({"y": (1, 1, 5)})
    assert [width for width in range(200) if width in valid["x"][2].sizes] == [10, 11]
    assert valid.nearest((1, 1, 20)) == ((1, 1, 11), None) and valid.example() == {"x": (1, 1, 11)}
    with pytest.raises(vx.ArgumentError, match="spatial_size"):
        valid.example("large")


def test_fields_of_open_axes_that_no_window_meets_are_not_taken_at_size_one():
    x = vx.input("x", (1, 1, None))
    assert vx.Graph((x + x[:, :, :1]).named("y")).receptive_fields()["y"]["x"][2] is None
    assert vx.Graph((x[:, :, 2:] + x[:, :, :-2]).named("y")).receptive_fields()["y"]["x"][2].size == 3
