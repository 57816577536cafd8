"""One harness for every registered op: kernel against reference, and inferred against actual types."""

import numpy as np
import pytest
from helpers import guarded, guarded_copy

import voxelith as vx
from voxelith import ir, ops
from voxelith.runtime import Executable, memory
from voxelith.shapes import TensorType

_ANY = [[(2, 3, 5, 37)], [(70,)], [(0, 3)], [()]]

# For each op's name: the op, and the shapes of its inputs.
SAMPLES = {
    "relu": [(ops.Relu(), shapes) for shapes in _ANY],
    "leaky_relu": [(ops.LeakyRelu(0.3), _ANY[0])],
    "elu": [(ops.Elu(1.5), _ANY[0])],
    "sigmoid": [(ops.Sigmoid(), _ANY[0])],
    "softmax": [(ops.Softmax(axis), [shape]) for axis, shape in [(1, (2, 5, 3, 37)), (-1, (19, 600)), (0, (7,))]],
    "labels": [(ops.Labels(0.5), [(2, classes, 3, 21)]) for classes in (1, 2, 256, 257)],
    "conv": [(ops.Conv(ops.Window(2, 1, "same"), groups=2), [(2, 4, 9, 21), (6, 2, 3, 3), (6,)])],
    "fused": [(ops.Fused(ops.Conv(), ops.Elu()), [(1, 3, 40), (2, 3, 5)])],
}


@pytest.fixture(autouse=True)
def _guard_and_poison_all_memory(monkeypatch):
    def initialise(block, size):
        block._mapping, block.bytes = None, guarded(size, at_end=True, alignment=64)

    monkeypatch.setattr(memory.Block, "__init__", initialise)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ir.REGISTRY)
def test_kernel_and_types_match_the_reference(rng, every_target, name, dtype):
    for op, shapes in SAMPLES[name]:
        arrays = [np.asarray(3 * rng.standard_normal(shape), dtype) for shape in shapes]
        inputs = [ir.Value(f"x{i}", TensorType(array.shape, array.dtype)) for i, array in enumerate(arrays)]
        (y,) = ir.apply(op, *inputs).outputs
        (want,) = op.reference(*(array.astype(np.float64) for array in arrays))
        executable = Executable(ir.Graph([y], inputs), None)
        for layout in (guarded_copy, lambda array: guarded_copy(array.T, at_end=False).T):
            (got,) = executable.run([layout(array) for array in arrays])
            assert (got.shape, got.dtype) == (y.type.shape, y.type.dtype)
            assert got.shape == want.shape and (got.dtype == dtype or got.dtype == want.dtype)
            tolerance = 100 * np.finfo(dtype).eps
            np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * np.abs(want).max(initial=0) / 10)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("function", "op"), [(vx.elu, ops.Elu()), (vx.sigmoid, ops.Sigmoid()), (vx.relu, ops.Relu())])
def test_activations_over_the_whole_range(every_target, function, op, dtype):
    info = np.finfo(dtype)
    sizes = np.concatenate([np.geomspace(1e-30, 1e30, 2000), np.linspace(0, 800, 8000), [np.inf, np.nan, info.max]])
    x = np.concatenate([sizes, -sizes]).astype(dtype)
    np.testing.assert_allclose(function(x), op.function(x.astype(np.float64)), rtol=4 * info.eps, atol=2 * info.tiny)


def test_softmax_of_extreme_scores():
    x = np.array([[1e30, 1e30, -1e30], [-np.inf, 0, -np.inf], [0, np.nan, 0]], np.float32)
    np.testing.assert_array_equal(vx.softmax(x, 1), [[0.5, 0.5, 0], [0, 1, 0], [np.nan] * 3])


def test_labels_take_the_first_of_a_tie_or_the_first_nan():
    scores = np.array([[1, 2, 2], [-np.inf] * 3, [1, np.nan, np.nan], [np.nan, 5, 0]], np.float32).T
    assert vx.predict(vx.Graph(vx.input("x", (1, 3, None))), scores, "labels").tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize("seed", range(12))
def test_copies_between_any_two_layouts(every_target, seed):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 3, 16, 35, 1100][: 5 - seed % 4 // 2], 2 + seed % 4 // 2 * 2)
    x = guarded_copy(rng.standard_normal(shape, np.float32), at_end=seed % 2).transpose(rng.permutation(len(shape)))
    x = x[tuple(slice(None, None, int(step)) for step in rng.choice([1, 1, 1, -1, 2], x.ndim))]
    y = vx.Graph(vx.input("x"))(x)
    assert np.array_equal(y, x) and not np.shares_memory(y, x)


def test_a_transposing_copy_large_enough_to_stream(rng):
    x = rng.standard_normal((40, 131088), np.float32)
    for array in (x[:32].T, np.asfortranarray(x)):
        assert np.array_equal(vx.Graph(vx.input("x"))(array), array)
