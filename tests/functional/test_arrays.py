"""What operators take and give: other libraries' arrays, memory maps and `out`."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
import torch

import voxelith as vx
from tests.support.helpers import guarded_copy, normal


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int16])
def test_a_result_has_its_inputs_array_type(dtype):
    x = (10 * torch.randn(2, 3, 6, 8)).to(dtype).transpose(2, 3)
    want = torch.nn.functional.max_pool2d(x.float(), 2).to(dtype)
    graph = vx.Graph(vx.max_pool(vx.input("x", dtype=dtype), 2))
    out = torch.empty_like(want)
    for y in (vx.max_pool(x, 2), graph(x), vx.compile(graph)(x=x), vx.max_pool(x, 2, out=out)):
        assert type(y) is torch.Tensor and y.dtype == dtype and torch.equal(y, want)
    assert y is out


def test_gradients_have_it_too():
    x = torch.tensor([-1.0, 2])
    y, pullback = vx.vjp(vx.relu, x)
    assert torch.equal(pullback(y)[0], y) and torch.equal(vx.grad(lambda x: vx.sum(x * x))(x), 2 * x)


def test_anything_with_dlpack_will_do():
    class Foreign:
        array = np.float32([-1, 2])
        __dlpack__, __dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    assert vx.relu(Foreign()).tolist() == [0, 2]
    with pytest.raises(vx.DTypeError, match=r"relu: x .*detach"):
        vx.relu(torch.ones(2, requires_grad=True))


def test_any_byte_order_alignment_or_flag(rng):
    x = normal(rng, 1, 2, 9)
    unaligned = np.frombuffer(b"." + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    packed = np.zeros(x.shape, [("flag", "u1"), ("value", "f4")])
    packed["value"] = x
    for array in (x.astype(">f4"), unaligned, packed["value"], np.broadcast_to(x, x.shape), x.tolist()):
        for _ in range(2):
            assert np.array_equal(vx.max_pool(array, 3), x.reshape(1, 2, 3, 3).max(-1))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.usefixtures("guarded_memory")
def test_between_memory_maps_nothing_is_copied(rng, tmp_path, monkeypatch, dtype):
    shape, w = (1, 2, 64, 64, 128), normal(rng, 2, 2, 3, 3, 3).astype(dtype)
    normal(rng, *shape).astype(dtype).tofile(tmp_path / "x")
    x, out = (np.memmap(tmp_path / name, dtype, mode, shape=shape) for name, mode in (("x", "r"), ("y", "w+")))
    blocks, initialise = [], vx.system.memory.MemoryBlock.__init__
    monkeypatch.setattr(
        vx.system.memory.MemoryBlock, "__init__", lambda b, size: blocks.append(size) or initialise(b, size)
    )
    for call in (
        lambda **o: vx.conv(x, w, padding=1, **o),
        lambda **o: vx.avg_pool(x[..., ::-1], 3, stride=1, padding=1, **o),
        lambda **o: vx.group_norm(x, 1, **o),
        lambda **o: vx.softmax(x, 1, **o),
    ):
        want = call()
        call(out=out)
        blocks.clear()
        tracemalloc.start()
        assert call(out=out) is out
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert np.array_equal(out, want) and max(peak, *blocks) < x.nbytes / 2


def test_out_may_overlap_an_input_or_be_swapped(rng):
    x = normal(rng, 1, 1, 70000)
    want, swapped = vx.avg_pool(x, 3, stride=1, padding=1), np.empty(x.shape, ">f4")
    assert np.array_equal(vx.avg_pool(x, 3, stride=1, padding=1, out=swapped), want)
    assert np.array_equal(vx.avg_pool(x, 3, stride=1, padding=1, out=x), want)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((3, 2), "f"), vx.ShapeError, r"relu gives the shape \(2, 3\), but out has \(3, 2\)"),
        (np.zeros((2, 3)), vx.DTypeError, "relu gives float32, but out is float64"),
        (np.broadcast_to(np.float32(0), (2, 3)), vx.ArgumentError, "out must be writable"),
        ([[0] * 3] * 2, vx.ArgumentError, "out must be an array"),
    ],
)
def test_a_bad_out_is_left_alone(out, error, message):
    with pytest.raises(error, match=message):
        vx.relu(np.ones((2, 3), "f"), out=out)
    assert not np.any(out)


def test_a_large_out_need_not_be_aligned(rng):
    x, w = normal(rng, 1, 1, 64, 256, 256), normal(rng, 1, 1, 1, 1, 3)
    out = np.empty(x.size + 1, np.float32)[1:].reshape(x.shape)
    assert np.array_equal(vx.conv(x, w, padding="same", out=out), vx.conv(x, w, padding="same"))
    assert np.array_equal(vx.transpose(x, 3, 4, out=out), x.swapaxes(3, 4))


@pytest.mark.parametrize("seed", range(12))
def test_copies_between_any_two_layouts(every_target, seed):
    rng, dtype = np.random.default_rng(seed), (np.float32, np.uint8, np.float64)[seed % 3]
    shape = rng.choice([1, 3, 16, 35, 1100][: 5 - seed % 4 // 2], 2 + seed % 4 // 2 * 2)
    x = guarded_copy((200 * rng.random(shape)).astype(dtype), at_end=seed % 2).transpose(rng.permutation(len(shape)))
    x = x[tuple(slice(None, None, int(step)) for step in rng.choice([1, 1, 1, -1, 2], x.ndim))]
    y = vx.Graph(vx.input("x", dtype=dtype))(x)
    assert np.array_equal(y, x) and y.flags.c_contiguous and not np.shares_memory(y, x)


def test_a_transposing_copy_large_enough_to_stream(rng):
    x = rng.standard_normal((40, 131088), np.float32)
    for array in (x[:32].T, np.asfortranarray(x)):
        assert np.array_equal(vx.Graph(vx.input("x"))(array), array)


def test_a_results_memory_is_reused_only_once_it_is_gone(rng):
    x = normal(rng, 1 << 20)
    part, other = vx.abs(x)[:5], vx.negative(x)
    assert np.array_equal(part, np.abs(x[:5])) and np.array_equal(other, -x)
    address = other.ctypes.data
    del other
    assert vx.relu(x).ctypes.data == address


def test_any_rank(rng):
    x, order = normal(rng, *[2] * 12), rng.permutation(12)
    assert np.array_equal(vx.transpose(x, order), x.transpose(order))


def test_arrays_among_the_other_arguments_are_numbers():
    x = np.ones((1, 1, 2), np.float32)
    assert [vx.pad(x, [np.array(pair)]).tolist() for pair in ([1, 0], [0, 1])] == [[[[0, 1, 1]]], [[[1, 1, 0]]]]


def test_a_lazy_negation_is_not_lost():
    with pytest.raises(vx.DTypeError, match="resolve_neg"):
        vx.relu(torch.tensor([1 + 2j]).conj().imag)
