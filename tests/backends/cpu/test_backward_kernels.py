"""Weight gradients, weights that are packed by a kernel, and fused sums: between guard pages, against float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import voxelith as vx
from tests.backends.cpu.test_conv_schedules import EVERY_TARGET
from tests.end_to_end.stress.harness import scaled
from tests.ops.test_random_ops import numbers, pick
from tests.support.helpers import guarded_copy, normal, reference_conv, relative_error
from voxelith import ir, passes
from voxelith.backends.cpu import jit
from voxelith.backends.cpu.kernels.conv.layer import is_pointwise
from voxelith.backends.cpu.kernels.gradients import choice, lowering
from voxelith.ops.conv import WeightGradient
from voxelith.ops.window import Window
from voxelith.runtime.forward_backward import ForwardBackward
from voxelith.runtime.function import GraphFunction
from voxelith.runtime.options import CompileOptions
from voxelith.runtime.plan_cache import PlanCache
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import arithmetic

pytestmark = pytest.mark.usefixtures("guarded_memory")


@pytest.fixture(params=EVERY_TARGET, ids=lambda target: target.name)
def _each_target(request, monkeypatch):
    monkeypatch.setattr(jit, "host_target", lambda: request.param)


def laid_out(rng, array):
    order = pick(rng, range(array.ndim), [0, *range(2, array.ndim), 1])
    return guarded_copy(array.transpose(order), rng.random() < 0.5).transpose(np.argsort(order))


def weight_gradient(op, x, dy, **options):
    """With the descriptions of its kernels."""
    inputs = [ir.Value(None, TensorType(each.shape, each.dtype)) for each in (x, dy)]
    run = GraphFunction(ir.Graph([op(*inputs)], inputs), **options)
    steps = [launch for launch in run.runner([x, dy]).plan.launches if not launch.is_repair]
    return run.run([x, dy])[0], " ".join(each.description for each in steps if "gradient" in each.description)


KINDS = ["Winograd", "direct", "depthwise", "depthwise, channels last", "unpacked, channels last", "unpacked rows"]


@pytest.mark.usefixtures("_each_target")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.one_in(4)
def test_random_weight_gradients(monkeypatch, rounds, kind, record_property):
    rng = np.random.default_rng(list(f"{kind}{jit.host_target().name}".encode()))

    def any_choice(target, dtype, layer, extent, allows_winograd):
        swaps = kind == KINDS[4] and is_pointwise(layer, extent) and layer.groups == 1
        schedules = choice.gradient_schedules(target, dtype, choice.swapped(layer) if swaps else layer, allows_winograd)
        suited = [s for s in schedules if kind in s.describe() and (kind != "depthwise" or "last" not in s.describe())]
        return [choice.GradientChoice(suited[rng.integers(len(suited))], 1, pick(rng, 1, 3, 40), swaps)]

    monkeypatch.setattr(lowering, "gradient_choices", any_choice)
    record_property("configurations", count := rounds(scaled(8, 40)))
    for _ in range(count):
        axes, groups = pick(rng, 2, 3, 3), pick(rng, 1, 1, 2)
        width, filters = pick(rng, 5, 16, 21, 70), pick(rng, 1, 8, 21, 40)
        kernel, stride, dilation = (list(numbers(rng, 1, most, axes)) for most in (5, 2, 3))
        pads = [numbers(rng, 0, 4, 2) for _ in range(axes)]
        if kind == "depthwise":
            groups, width, filters, stride[-2:], dilation[-2] = groups + 2, 1, 1, (1, 1), 1
        elif kind == "depthwise, channels last":
            groups, width, filters = pick(rng, 3, 16, 37, 70), 1, 1
        elif kind == "unpacked rows":
            groups, width, filters, stride[-1], kernel[-1] = 1, pick(rng, 1, 3, 8), None, 1, pick(rng, 3, 3, 6)
        elif kind == "unpacked, channels last" and rng.random() < 0.3:
            groups, filters, kernel, stride, pads = 1, pick(rng, 1, 3, 13), [1] * axes, [1] * axes, [(0, 0)] * axes
        elif kind == "unpacked, channels last":
            width, filters = pick(rng, 1, 3, 7, 16), pick(rng, 3, 8, 21, 70)
        elif kind == "Winograd":
            stride[axis := rng.integers(axes)], kernel[axis] = 1, pick(rng, 3, 3, 4, 5)
        sizes = [(k - 1) * d + n for k, d, n in zip(kernel, dilation, numbers(rng, 1, 9, axes), strict=True)]
        sizes[-2:] = np.add(sizes[-2:], pick(rng, (0, 0), (290, 0), (0, 290)) if axes == 2 else 0)
        sizes[-1] += 30 * (kind in ("depthwise", "unpacked rows"))
        dtype, window = (
            pick(rng, "f4", "f4", "f2", "f4" if kind == "Winograd" else "f8"),
            Window.parse("", stride, pads, dilation),
        )
        filters = filters or int(rng.integers(1, jit.host_target().lanes(arithmetic(np.dtype(dtype)))))
        outputs = [window.axis(i).output_size(int(size), kernel[i]) for i, size in enumerate(sizes)]
        x = laid_out(rng, normal(rng, 2, groups * width, *sizes).astype(dtype))
        dy, op = (
            laid_out(rng, normal(rng, 2, groups * filters, *outputs).astype(dtype)),
            WeightGradient(window, groups, tuple(kernel)),
        )
        got, described = weight_gradient(op, x, dy)
        (want,) = op.reference(x.astype(float), dy.astype(float))
        assert kind in described and relative_error(got, want) < {"f2": 5e-4, "f4": 1e-5, "f8": 1e-13}[dtype], op


def test_weight_gradients_in_two_parts(rng, monkeypatch, rounds):
    monkeypatch.setattr(lowering, "_MOST_COPIED_BYTES", -1)
    kernels = []
    for _ in range(rounds(16)):
        taps, stride, dilation = (pick(rng, *options) for options in ((1, 2, 3, 3), (1, 1, 2), (1, 2, 3, 4)))
        window = Window((stride, 1, 1), (dilation, 1, 1), (tuple(numbers(rng, 0, 5, 2)), (1, 1), (1, 1)))
        depth, op = (taps - 1) * dilation + int(rng.integers(1, 10)), WeightGradient(window, 1, (taps, 3, 3))
        x, dy = (normal(rng, 2, 32, size, 12, 12) for size in (depth, window.axis(0).output_size(depth, taps)))
        x, dy = (guarded_copy(each, True) for each in (x, dy))
        got, described = weight_gradient(op, x, dy)
        assert relative_error(got, op.reference(x.astype(float), dy.astype(float))[0]) < 1e-5, op
        kernels.append(described.count("gradient"))
    assert 2 in kernels


def test_a_chain_of_layers_trains_in_one_activation_for_each():
    layers = [part for d in (1, 2, 4, 8) for part in (vx.nn.Conv(21, 3, padding=d, dilation=d), vx.relu)]
    image = vx.input("image", (1, 1, 96, 96, 96))
    graph = passes.without_data(vx.Graph(vx.nn.Sequential(*layers, vx.nn.Conv(2, 1))(image))._ir)
    graph = passes.specialise(graph, [x.type for x in graph.inputs])
    arrays = [np.zeros(x.shape, x.dtype) for x in graph.inputs]
    plan = ForwardBackward(PlanCache(), graph, arrays, range(1, len(arrays)), [0], CompileOptions(2)).plan
    assert sum(plan.region_bytes) + plan.threads * plan.scratch_bytes < 4.5 * 21 * 96**3 * 4


@pytest.mark.parametrize(("groups", "kind"), [(1, "Winograd"), (16, "depthwise")])
def test_long_sums_threads_and_values_that_are_not_finite(rng, groups, kind):
    op = WeightGradient(Window(padding=1), groups, (3, 3, 3))
    x, dy = (np.moveaxis(rng.random((1, 64, 64, 64, 16), "f"), 4, 1) for _ in range(2))
    got, described = weight_gradient(op, x, dy, threads=1)
    want = torch.nn.grad.conv3d_weight(torch.tensor(x).double(), got.shape, torch.tensor(dy).double(), 1, 1, 1, groups)
    assert kind in described and relative_error(got, want.numpy()) < 1e-6
    assert np.array_equal(got, weight_gradient(op, x, dy, threads=5)[0])

    x[0, 2, 0, 0, 0], x[0, 3, 63, 5, 63] = np.inf, np.nan
    spoilt = np.broadcast_to(got[:, :1], (16, 16, 3, 3, 3)).copy() if groups > 1 else got.copy()
    spoilt[:, 2, :2, :2, :2], spoilt[:, 3, 1:, :, 1:] = np.inf, np.nan
    spoilt = spoilt[range(16), range(16)][:, None] if groups > 1 else spoilt
    np.testing.assert_allclose(weight_gradient(op, x, dy)[0], spoilt, rtol=1e-4)


@pytest.mark.parametrize(("filters", "kind"), [(3, "unpacked rows"), (32, "unpacked, channels last")])
def test_a_narrow_layers_long_sums_threads_and_values_that_are_not_finite(rng, filters, kind):
    op, x = WeightGradient(Window(padding=1), 1, (3, 3, 3)), rng.random((1, 3, 50, 64, 61), "f")
    dy = rng.random((1, filters, 50, 64, 61), "f")
    dy = dy if filters == 3 else np.moveaxis(np.moveaxis(dy, 1, 4).copy(), 4, 1)
    got, described = weight_gradient(op, x, dy, threads=1)
    assert relative_error(got, op.reference(x.astype(float), dy.astype(float))[0]) < 1e-6
    assert kind in described
    assert np.array_equal(got, weight_gradient(op, x, dy, threads=5)[0])
    x[0, 1, 0, 0, 0], x[0, 2, 49, 5, 60] = np.inf, np.nan
    got[:, 1, :2, :2, :2], got[:, 2, 1:, :, 1:] = np.inf, np.nan
    np.testing.assert_allclose(weight_gradient(op, x, dy)[0], got, rtol=1e-4)


def test_the_direct_weight_gradient_is_exact_on_whole_numbers(rng):
    x, dy = (np.moveaxis(rng.integers(-9, 9, (1, 20, 20, 20, 32)).astype("f"), 4, 1) for _ in range(2))
    op = WeightGradient(Window(padding=1), 1, (3, 3, 3))
    for got, _ in (
        weight_gradient(op, x, dy, algorithm="direct"),
        weight_gradient(replace(op, algorithm="direct"), x, dy),
    ):
        assert np.array_equal(got, op.reference(x, dy)[0])


@pytest.mark.usefixtures("_each_target")
@pytest.mark.parametrize(
    ("shape", "options", "dtype"),
    [
        ((40, 70, 3, 3, 3), {}, "f4"),
        ((42, 20, 3, 1, 5), {"groups": 2, "dilation": 2}, "f4"),
        ((33, 35, 3, 2, 3), {"stride": 2}, "f2"),
        ((48, 40, 4, 3), {"stride": (3, 2), "groups": 2}, "f8"),
        ((37, 45, 1, 1, 1), {}, "f4"),
    ],
)
def test_weights_that_vary_are_packed_from_any_layout(rng, shape, options, dtype):
    w = laid_out(rng, normal(rng, *shape).astype(dtype))
    x = np.moveaxis(normal(rng, 1, *(10, 9, 11)[5 - len(shape) :], shape[1] * options.get("groups", 1)), -1, 1).astype(
        dtype
    )
    y, pullback = vx.vjp(lambda x, w: vx.conv(x, w, padding=1, **options), x, w)
    dx, _ = pullback(dy := normal(rng, *y.shape).astype(dtype))
    gradient = getattr(torch.nn.grad, f"conv{len(shape) - 2}d_input")
    want = gradient(x.shape, torch.tensor(w).double(), torch.tensor(dy).double(), padding=1, **options).numpy()
    limit = {"f2": 5e-4, "f4": 1e-5, "f8": 1e-13}[dtype]
    assert relative_error(y, reference_conv(x, w, padding=1, **options)) < limit > relative_error(dx, want)


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("norm", ["instance_norm", "batch_norm", "group_norm"])
def test_the_gradient_of_a_large_norm(rng, norm, offset):
    x, (w, b), dy = offset + normal(rng, 2, 6, 30, 31, 32), normal(rng, 2, 6), normal(rng, 2, 6, 30, 31, 32)
    first = {"batch_norm": (None, None), "group_norm": (2,)}.get(norm, ())
    mode = {"training": True} if norm == "batch_norm" else {}
    step = vx.grad(
        lambda x, w, b, dy: vx.sum(vx.tanh(getattr(vx, norm)(x, *first, weight=w, bias=b, **mode)) * dy), (0, 1, 2)
    )
    tensors = [torch.tensor(each, dtype=torch.float64, requires_grad=True) for each in (x, w, b)]
    y = getattr(torch.nn.functional, norm)(tensors[0], *first, weight=tensors[1], bias=tensors[2], **mode)
    y.tanh().backward(torch.tensor(dy).double())
    for got, want in zip(step(laid_out(rng, x), w, b, dy), tensors, strict=True):
        assert relative_error(got, want.grad.numpy()) < 2e-6
