"""Where arrays are and when work runs: other libraries, streams, tiles, and tensors past 2^31 elements."""

import os
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import voxelith as vx
from tests.backends.cuda.on_gpu import dense, fetch, needs_hardware
from tests.support import small_networks
from tests.support.helpers import least_budget, normal, relative_error, work_budget
from voxelith.backends.cuda import arrays, open_gpu
from voxelith.backends.cuda.gpu import Gpu
from voxelith.runtime.arrays import as_operand

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
_SLEEP_CYCLES = 1_000_000_000


def test_results_stay_with_their_inputs(gpu, rng):
    x, w = normal(rng, 1, 3, 9), normal(rng, 4, 3, 3)
    graph, want = vx.Graph(vx.conv(vx.input("x"), w)), vx.conv(x, w)
    run = vx.compile(graph, device="cuda")
    assert type(run(x)) is np.ndarray and type(run(torch.tensor(x))) is torch.Tensor
    for y in (
        run(x),
        run(x[..., ::-1].copy()[..., ::-1]),
        *fetch([run(dense(x)), graph(dense(x)), vx.conv(x, dense(w))]),
    ):
        assert relative_error(y, want) < 1e-6


def test_out(gpu, rng):
    x, w = normal(rng, 1, 3, 9), normal(rng, 3, 3, 3)
    out, same = dense(np.zeros_like(x)), dense(x)
    assert vx.conv(x, w, padding=1, out=out) is out and vx.conv(same, w, padding=1, out=same) is same
    for y in fetch([out, same]):
        assert relative_error(y, vx.conv(x, w, padding=1)) < 1e-6


def test_training_updates_the_statistics_and_draws_the_masks_of_the_cpu(gpu, rng):
    x, found = normal(rng, 2, 3, 4, 5), []
    for device in ("cpu", "cuda"):
        graph = vx.Graph(vx.dropout(vx.nn.BatchNorm()(vx.input("x", x.shape)), 0.5))
        run = vx.compile(graph, device=device, training=True)
        found.append([run(x), run(x), *graph.state.values()])
    for want, got in zip(*found, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda g, x: vx.compile(g)(x), vx.DeviceError, 'compile it with device="cuda"'),
        (lambda g, x: vx.relu(x, out=np.empty(x.shape, "f")), vx.DeviceError, "out must be there too"),
        (lambda g, x: vx.input("y") + x, vx.DeviceError, "must be in main memory"),
        (lambda g, x: vx.predict(g, x), vx.DeviceError, 'pass device="cuda"'),
        (
            lambda g, x: vx.predict(g, np.ones((4, 4, 4)), device="cuda", profile=vx.Profile()),
            vx.ArgumentError,
            "profile",
        ),
        (lambda g, x: vx.predict(g, np.ones((4, 4, 4)), device="cuda", memory=1), vx.OutOfMemoryError, "too small"),
    ],
)
def test_refusals(gpu, rng, call, kind, words):
    with pytest.raises(kind, match=words):
        call(small_networks.dilated(rng), dense(normal(rng, 1, 1, 4, 4, 4)))


@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("options", [{}, {"window": 8, "blend": "gaussian", "mirror": [0]}], ids=["tiles", "windows"])
def test_predict_queues_a_tile_before_it_fetches_the_last(rng, monkeypatch, options):
    x = vx.input("x", (1, 1, None, None, None))
    y = vx.conv(vx.instance_norm(vx.conv(x, normal(rng, 3, 1, 3, 3, 3), padding=1)), normal(rng, 2, 3, 1, 1, 1))
    graph, volume, events, plans = vx.Graph(y), normal(rng, 20, 8, 8), [], []
    for name in ("mark", "download"):
        kind = type(open_gpu())
        own = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given, name=name, own=own: events.append(name) or own(*given))
    memory = None if options else 28_000
    got = vx.predict(graph, volume, device="cuda", memory=work_budget(memory), on_plan=plans.append, **options)
    assert relative_error(got, vx.predict(graph, volume, **options)) < 1e-5
    assert not plans[0].is_whole and plans[0].peak_bytes <= plans[0].budget
    assert "mark mark download" in " ".join(events)


@needs_hardware
@pytest.mark.parametrize("norm", [False, True])
def test_predict_keeps_to_its_budget(rng, norm):
    graph, volume = small_networks.unet(rng, norm, width=8), normal(rng, 160, 160, 160)
    budget = 3 * least_budget(vx.predict, graph, volume, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before, plans = torch.cuda.memory_allocated(), []
    got = vx.predict(graph, torch.tensor(volume).numpy(), device="cuda", memory=budget, on_plan=plans.append)
    assert not plans[0].is_whole and torch.cuda.max_memory_allocated() - before <= budget
    whole = vx.predict(graph, torch.tensor(volume, device="cuda"), device="cuda")
    assert whole.is_cuda and relative_error(got, whole.cpu().numpy()) < 1e-5


@needs_hardware
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int16])
def test_pytorch_on_its_own_stream_without_waiting(rng, dtype):
    run = vx.compile(vx.Graph(vx.relu(vx.input("x", dtype=dtype)) + np.ones(100, np.int8)), device="cuda")
    weight, x = normal(rng, 2, 4, 1), torch.zeros(3, 4, 100, dtype=dtype, device="cuda")
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(2):  # The first round compiles.
            x.zero_()
            stream.synchronize()
            torch.cuda._sleep(_SLEEP_CYCLES)
            y = run(x.fill_(2))
            z = vx.conv(y, weight)
            is_done = stream.query()
        assert not is_done
        assert y.dtype == dtype and y.is_cuda and bool((y == 3).all())
        np.testing.assert_allclose(z.float().cpu()[0, :, 0], 3 * weight.sum((1, 2)), rtol=1e-5)


@needs_hardware
def test_a_run_can_be_captured_in_a_cuda_graph(rng):
    run, x = vx.compile(small_networks.unet(rng, True), device="cuda"), torch.rand(1, 1, 8, 8, 8, device="cuda")
    run(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = run(x)
    x.uniform_()
    graph.replay()
    assert torch.equal(y, run(x))


@needs_hardware
def test_pytorch_views_and_gradients():
    x = torch.randn(2, 4, 9, 9, device="cuda")
    view = x[:, 1:, 1::2].transpose(2, 3)
    assert as_operand(view, "x").address == view.data_ptr()
    assert torch.equal(vx.relu(view), view.relu()) and vx.sum(x[:0]).item() == 0
    assert torch.equal(vx.grad(lambda x: vx.sum(x * x))(view), 2 * view)
    assert vx.vjp(vx.relu, x)[1](torch.ones_like(x, dtype=torch.float64))[0].dtype == torch.float32
    with pytest.raises(vx.DTypeError, match="detach"):
        vx.relu(x.requires_grad_())


@needs_hardware
def test_a_run_on_cupy_arrays_can_be_captured_in_a_cuda_graph(rng):
    cupy, run = pytest.importorskip("cupy"), vx.compile(vx.Graph(vx.relu(vx.input("x"))), device="cuda")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        run(x := cupy.zeros(100, "f"))
        stream.synchronize()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=torch.cuda.ExternalStream(stream.ptr)):
            y = run(x)
        x.fill(3)
        stream.synchronize()
        graph.replay()
        torch.cuda.synchronize()
        assert y.tolist() == [3] * 100


def test_a_negative_stride_that_was_exported_without_its_sign():
    class OldExporter:
        dtype = np.dtype("f")

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, stream):
            capsule = np.zeros(4, "f")[::-1].__dlpack__()
            arrays._Description.from_address(arrays.capsule_pointer(capsule, b"dltensor")).strides[0] = 2**62 - 1
            return capsule

    assert arrays.as_device_array(OldExporter(), "x", lambda _: 0).strides == (-1,)


@needs_hardware
@pytest.mark.parametrize("kind", ["non_blocking", "ptds"])
def test_cupy_on_its_own_stream(kind):
    cupy = pytest.importorskip("cupy")
    x = cupy.zeros((4, 50), "f")
    cupy.cuda.Device().synchronize()
    with cupy.cuda.Stream(**{kind: True}) as stream:
        for _ in range(2):
            x[...] = 0
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(_SLEEP_CYCLES)
            x += cupy.arange(50, dtype="f")
            y, mixed = vx.relu(x[:, ::-2]), vx.add(torch.ones(50, device="cuda"), x)
            is_done = stream.done
        assert not is_done and isinstance(y, cupy.ndarray)
        assert y.get().tolist() == [list(range(49, 0, -2))] * 4 and mixed.tolist() == [list(range(1, 51))] * 4
        assert as_operand(x, "x").address == x.data.ptr


def test_with_arrays_of_two_libraries_each_stream_waits_for_the_other(gpu, monkeypatch):
    cuda = Mock(**{"current_device.return_value": gpu.index})
    monkeypatch.setattr(torch, "cuda", cuda)
    monkeypatch.setattr(gpu, "_driver", Mock(), raising=False)
    pytorchs, others = cuda.current_stream(), cuda.ExternalStream()
    with Gpu.working(gpu, {None, 7}):
        pytorchs.wait_stream.assert_called_once_with(others)
        others.wait_stream.assert_not_called()
    others.wait_stream.assert_called_once_with(pytorchs)


@needs_hardware
def test_jax():
    jnp = pytest.importorskip("jax.numpy")
    x = jnp.arange(-6, 6, dtype=jnp.bfloat16).reshape(3, 4)
    y = vx.relu(x)
    assert type(y) is type(x) and y.devices() == x.devices() and bool((y == jnp.maximum(x, 0)).all())
    assert as_operand(x, "x").address == x.unsafe_buffer_pointer()
    with pytest.raises(vx.ArgumentError, match="writable"):
        vx.relu(x, out=y)


@needs_hardware
def test_more_than_the_gpu_has_is_a_clear_error():
    with pytest.raises(vx.OutOfMemoryError, match="GPU refused"):
        vx.add(torch.ones(1 << 20, 1, device="cuda"), torch.ones(1 << 20, device="cuda"))


@needs_hardware
def test_past_2_to_the_31_elements():
    """The far end is compared with the same ops on a crop, which has small offsets."""
    if Gpu.free_bytes(open_gpu()) < 24 << 30:
        pytest.skip("it needs 24 GiB on the GPU")
    x = torch.empty(1, 8, 1056, 512, 512, dtype=torch.float16, device="cuda").uniform_(-1, 1)
    w, crop = torch.randn(8, 8, 3, 3, 3, device="cuda").half() / 8, x[:, :, -8:].contiguous()
    assert x.numel() > 1 << 31
    for function in (
        lambda x: vx.relu(vx.conv(x, w, padding=1)),
        lambda x: vx.conv(x, w[:, :1], padding=1, groups=8),
        lambda x: vx.max_pool(x, 3, stride=1, padding=1),
        lambda x: vx.softmax(x, 1),
    ):
        torch.testing.assert_close(function(x)[:, :, -6:], function(crop)[:, :, -6:], rtol=2e-3, atol=2e-3)
    x[0, -1, -1, -1, -2] = 2
    assert vx.argmax(x).item() == x.numel() - 2
    x[:, :, :-8] = 0
    crop = x[:, :, -9:].contiguous()
    got, want = (vx.vjp(lambda x, w: vx.conv(x, w, padding=1), part, w / 64)[1](part / 1024)[1] for part in (x, crop))
    torch.testing.assert_close(got, want, rtol=2e-3, atol=2e-3)
