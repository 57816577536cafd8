"""Every convolution kernel, launched by itself between guard pages, against the float64 reference.

Outputs, scratch memory and the gaps between rows start as NaN, so a stray read or a missing write shows.
"""

import re
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from tests.end_to_end.stress.harness import scaled
from tests.support.assembly import calls
from tests.support.helpers import POISON, guarded, guarded_copy, reference_conv, relative_error, run_kernel
from tests.support.systems import IS_WINDOWS, sparse_memory
from voxelith.backends.common.chains import formula_of
from voxelith.backends.cpu import jit
from voxelith.backends.cpu.kernels.conv.choice import direct_schedules, weights_suit_winograd, winograd_schedules
from voxelith.backends.cpu.kernels.conv.depthwise import Depthwise
from voxelith.backends.cpu.kernels.conv.depthwise_channels import DepthwiseChannels
from voxelith.backends.cpu.kernels.conv.direct_channels import DirectChannels
from voxelith.backends.cpu.kernels.conv.direct_rows import DirectRows
from voxelith.backends.cpu.kernels.conv.fused_chains import FusedChain
from voxelith.backends.cpu.kernels.conv.layer import CHANNEL_AXIS, Extent, Layer
from voxelith.backends.cpu.kernels.conv.lowering import as_layer
from voxelith.backends.cpu.kernels.conv.packing import packing_call
from voxelith.backends.cpu.kernels.conv.sub_grids import axis_tiles
from voxelith.backends.cpu.kernels.conv.transforms import Transform
from voxelith.backends.cpu.kernels.conv.transposing_direct import RowsFromChannels, RowsToChannels
from voxelith.backends.cpu.kernels.conv.winograd_channels import WinogradChannels
from voxelith.backends.cpu.kernels.conv.winograd_lanes import WinogradLanes
from voxelith.backends.cpu.kernels.conv.winograd_rows import WinogradRows
from voxelith.backends.cpu.targets import TARGETS
from voxelith.ops.activation import Elu, LeakyRelu, Relu, Sigmoid
from voxelith.ops.conv import ConvTranspose
from voxelith.ops.fused import Chain, Link
from voxelith.ops.window import Window
from voxelith.plan import tensor
from voxelith.plan.tensor import Tensor

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)
HOST = jit.runnable_targets()[0]
RUNNABLE = {target.name: target for target in jit.runnable_targets()}
WINOGRADS = [WinogradRows, WinogradLanes, WinogradChannels]
KERNELS = [DirectRows, DirectChannels, *WINOGRADS, RowsFromChannels, RowsToChannels, Depthwise, DepthwiseChannels]

# A target that this CPU cannot run still has its schedules run: LLVM splits or widens the vectors.
EVERY_TARGET = [
    RUNNABLE.get(target.name) or replace(target, architecture=HOST.architecture, cpu=HOST.cpu)
    for target in TARGETS.values()
]
each_target = pytest.mark.parametrize("target", EVERY_TARGET, ids=lambda target: target.name)
each_kernel = pytest.mark.parametrize("kind", KERNELS)


def activated(activation):
    return activation and FusedChain(formula_of(Chain((Link(activation, (0,)),)), [Tensor.dense((), F32)])[0], "x0")


def legal_schedules(kind, target, layer, before, dtype=F32, is_half=False):
    """Of the layer, or of the nearest one that this kind of kernel takes."""
    if kind is Depthwise:
        kernel = (layer.kernel[0], max(layer.kernel[1], 2), layer.kernel[2])
        layer = replace(layer, groups=3, channels=1, filters=1, kernel=kernel, stride=(1, 1, 1), dilation=(1, 1, 1))
    if kind is DepthwiseChannels:
        layer = replace(layer, groups=layer.channels + layer.filters, channels=1, filters=1)
    if kind in (RowsFromChannels, RowsToChannels):
        layer = replace(layer, channels=max(layer.channels, 9), filters=max(layer.filters, 9))
    if kind is WinogradLanes:
        step = 1 << (layer.dilation[2].bit_length() - 1)
        layer = replace(layer, kernel=(*layer.kernel[:2], 3), dilation=(*layer.dilation[:2], step))
    extent = Extent(1, (1, 1, 1), (1, 1, 1), before)
    found = [*direct_schedules(target, dtype, layer), *winograd_schedules(target, dtype, layer, extent, is_half)]
    return [schedule for schedule in found if type(schedule) is kind]


def random_extent(rng, layer, before, largest=(9, 11, 70)):
    """Any padding after the end, even more than the window spans."""
    sizes, outputs = [], []
    for k, s, d, pad, most in zip(layer.kernel, layer.stride, layer.dilation, before, largest, strict=True):
        span = (k - 1) * d + 1
        after = int(rng.integers(span + 2))
        sizes.append(max(span - pad - after, 1) + int(rng.integers(most)))
        outputs.append((sizes[-1] + pad + after - span) // s + 1)
    return Extent(int(rng.integers(1, 3)), tuple(sizes), tuple(outputs), before)


def lay_out(rng, shape, dtype, axis, multiple):
    """Contiguous along `axis`, and otherwise in any order, with gaps."""
    strides, stride = [0] * 5, 1
    for index in [axis, *rng.permutation([index for index in range(5) if index != axis])]:
        strides[index] = stride
        stride = tensor.round_up(stride * shape[index] + int(rng.integers(3)), multiple)
    return Tensor(shape, tuple(strides), dtype)


def view(memory, t):
    return np.ndarray(t.shape, t.dtype, memory, strides=t.byte_strides)


def applied(stage, x):
    return stage.formula.instructions[0].op.function(x) if stage else x


def expected(layer, extent, x, w, b):
    if layer.transposed:
        # It is a plain convolution, with its taps reversed, of the input with zeros between its voxels.
        spread = np.zeros((*x.shape[:2], *np.multiply(x.shape[2:], layer.phases)))
        spread[(..., *(slice(None, None, step) for step in layer.phases))] = applied(layer.prologue, x)
        before = [
            a.taps - 1 - a.lead + pad * a.stride for a, pad in zip(layer.transposed, extent.pad_before, strict=True)
        ]
        plain = replace(layer, kernel=w.shape[2:], transposed=(), prologue=None)
        sizes = Extent(extent.batch, spread.shape[2:], np.multiply(extent.output, layer.phases), before)
        cut = (..., *map(slice, sizes.output))
        return expected(plain, sizes, spread, w[..., ::-1, ::-1, ::-1], b)[cut]
    geometry = zip(
        layer.kernel, layer.stride, layer.dilation, extent.input, extent.output, extent.pad_before, strict=True
    )
    pads = [(pad, max((out - 1) * s + (k - 1) * d + 1 - size - pad, 0)) for k, s, d, size, out, pad in geometry]
    y = reference_conv(
        applied(layer.prologue, x),
        w,
        b,
        stride=layer.stride,
        dilation=layer.dilation,
        padding=pads,
        groups=layer.groups,
    )
    return applied(layer.epilogue, y)


def packed_weights(schedule, w, flag=None):
    """As the packing kernel gives them. A place that it leaves out stays NaN."""
    w = guarded_copy(w.reshape(schedule.layer.groups, -1, *w.shape[1:]))
    if (layout := schedule.packed_layout()) is None:
        return w
    packed = guarded(layout.elements * w.itemsize, True).view(w.dtype)
    arrays = {Tensor.like(array): array for array in (w, packed, np.zeros(1, np.int64) if flag is None else flag)}
    source, result, word = arrays
    run_kernel(packing_call(schedule, layout, source, result).bind({"flag": word}), arrays)
    return packed


def check(rng, schedule, extent, layouts=None, is_blank=False, tolerance=1e-5, least_norm=0):
    layer, dtype, at_end = schedule.layer, schedule.dtype, bool(rng.integers(2))
    multiple = schedule.lanes if rng.integers(2) else 1
    shapes = [(extent.batch, layer.groups * layer.channels, *extent.input)]
    results = [
        max(n * phases - int(rng.integers(phases)), 1) for n, phases in zip(extent.output, layer.phases, strict=True)
    ]
    shapes += [(extent.batch, layer.groups * layer.filters, *results)]
    axes = schedule.source_axis, schedule.result_axis
    x, y = (lay_out(rng, shape, dtype, axis, multiple) for shape, axis in zip(shapes, axes, strict=True))
    memory = {t: guarded(t.nbytes, at_end, multiple * dtype.itemsize) for t in (x, y)}
    if layouts:
        x, y, memory = layouts(x, y)
    arrays = {t: view(memory[t], t) for t in (x, y)}
    values = rng.standard_normal((*x.shape[:2], 1, 1, 1) if is_blank else x.shape).astype(dtype)
    arrays[x][...] = values = np.broadcast_to(values, x.shape)
    kernel = [axis.taps for axis in layer.transposed] or layer.kernel
    w = rng.normal(0, (layer.channels * layer.taps) ** -0.5, (y.shape[1], layer.channels, *kernel)).astype(dtype)
    b = rng.standard_normal(y.shape[1]).astype(dtype)

    threads, flag = int(rng.integers(1, 4)), np.zeros(1, np.int64)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tensor, "_STREAMED_BYTES", 0 if multiple > 1 else 1 << 60)
        launch = schedule.launch(extent, x, y, threads)
    given = {"weights": packed_weights(schedule, w), "bias": guarded_copy(np.pad(b, (0, schedule.lanes))), "flag": flag}
    tensors = {name: Tensor.like(array) for name, array in given.items()}
    launch.bind({**tensors, "repair": Tensor.of(0, np.int64)})
    run_kernel(launch, arrays | {tensors[name]: array for name, array in given.items()}, threads, at_end)

    case = f"{schedule}\n{extent}"
    want = expected(layer, extent, values, w, b)[(..., *map(slice, results))]
    assert relative_error(arrays[y], want, least_norm) < (tolerance if dtype == F32 else 1e-13), case
    assert not flag[0], case
    for phase in product(*map(range, layer.phases)) if is_blank else ():
        assert not np.ptp(arrays[y][(..., *map(slice, phase, [None] * 3, layer.phases))], axis=(2, 3, 4)).any(), case
    assert np.array_equal(arrays[x], values), case
    if not layouts:
        written = memory[y].view(f"u{dtype.itemsize}") != int.from_bytes([POISON] * dtype.itemsize)
        assert written.sum() == y.size, case


@pytest.mark.parametrize("kind", WINOGRADS)
@pytest.mark.parametrize("odd_one", [0.5, 3.0, -(2.0**23) - 1, 1e31, np.inf, np.nan])
def test_packing_raises_the_flag_for_weights_that_do_not_suit_winograd(rng, kind, odd_one):
    """All but one of them are whole numbers."""
    layer = Layer(2, 70, 21, (3, 1, 5), (1, 1, 1), (1, 1, 1))
    layer = (schedule := legal_schedules(kind, HOST, layer, (0, 0, 0))[0]).layer
    for place in [0, -1, *rng.integers(2 * 70 * 21 * layer.taps, size=3)]:
        w, flag = rng.integers(-3, 4, (42, 70, *layer.kernel)).astype(F32), np.zeros(1, np.int64)
        w.flat[place] = odd_one
        packed_weights(schedule, w, flag)
        assert (not flag[0]) == weights_suit_winograd(w) == (odd_one == 0.5)


@each_kernel
@each_target
@pytest.mark.thorough
def test_every_legal_schedule(rng, target, kind):
    layer, before = (
        Layer(1, 7, 4 * target.lanes(F32) + 3, (3, 3, 3), (1, 1, 1), (1, 2, 1), epilogue=activated(Relu())),
        (1, 2, 1),
    )
    schedules = legal_schedules(kind, target, layer, before)
    assert schedules
    for schedule in schedules:
        for _ in range(2):
            check(rng, schedule, random_extent(rng, schedule.layer, before, (7, 9, 40)))


@pytest.mark.parametrize("stride", [(2, 2, 2), (1, 2, 2), (2, 1, 1), (1, 1, 2)])
@each_target
@pytest.mark.one_in(4)
def test_strided_winograd_on_channels_that_fill_several_chunks(rng, target, stride):
    layer = Layer(2, 9 * target.lanes(F32) + 1, 8 * target.lanes(F32) + 3, (3, 3, 3), stride, (1, 1, 1))
    schedules = legal_schedules(WinogradChannels, target, replace(layer, prologue=activated(Sigmoid())), (1, 0, 1))
    for schedule in (schedules[0], schedules[rng.integers(len(schedules))]):
        check(rng, schedule, random_extent(rng, layer, (1, 0, 1), (7, 9, 30)))
        sizes = tuple(4 * s + 3 for s in stride)
        check(rng, schedule, Extent(1, sizes, (5, 5, 5), (0, 0, 0)), is_blank=True)


@pytest.mark.parametrize("kind", WINOGRADS)
@each_target
@pytest.mark.one_in(3)
def test_every_blocking(rng, monkeypatch, target, kind):
    for dilation, extent in [
        ((1, 1, 1), Extent(2, (5, 19, 64), (5, 19, 64), (1, 1, 1))),
        ((2, 3, 5), Extent(1, (11, 14, 83), (9, 15, 100), (0, 4, 19))),
    ]:
        layer = Layer(
            1, 5, 2 * target.lanes(F32) + 1 if kind is WinogradChannels else 6, (3, 3, 3), (1, 1, 1), dilation
        )
        schedule = legal_schedules(kind, target, layer, extent.pad_before)[0]
        for blocking in schedule.blockings(extent):
            monkeypatch.setattr(kind, "_blocking", lambda *_, blocking=blocking: blocking)
            check(rng, schedule, extent)


@pytest.mark.parametrize("dilation", [1, 2, 4, 8, 16, 48])
@each_target
@pytest.mark.one_in(4)
def test_lanes_hold_tiles_at_each_dilation(rng, target, dilation):
    layer, before = Layer(2, 6, 7, (3, 3, 3), (1, 1, 1), (1, 1, dilation)), (1, 1, dilation)
    schedules = legal_schedules(WinogradLanes, target, layer, before)
    schedule = replace(schedules[rng.integers(len(schedules))], layer=layer)
    for width in [1, *map(int, rng.integers(2, 300, 4)), 1100]:
        check(rng, schedule, Extent(2, (5, 9, width), (5, 9, width), before))


def test_a_block_of_lanes_keeps_to_one_sample():
    """Its tiles run from line to line, so a large sample would otherwise put noise on a small one."""
    schedule = legal_schedules(WinogradLanes, HOST, Layer(1, 6, 6, (3, 3, 3), (1, 1, 1), (1, 1, 1)), (1, 1, 1))[0]
    extent = Extent(2, (12, 12, 9), (12, 12, 9), (1, 1, 1))
    assert {blocking.lines for blocking in schedule.blockings(extent)} == {1, 3, 9}


@pytest.mark.parametrize("kind", WINOGRADS)
@pytest.mark.parametrize("dilation", [1, 4])
@each_target
@pytest.mark.one_in(4)
def test_the_large_tiles_of_half_precision(rng, target, kind, dilation):
    """Their error must stay well below float16's rounding, of 2e-4."""
    layer = Layer(1, 9, 11, (3, 3, 3), (1, 1, 1), (dilation,) * 3, prologue=activated(Sigmoid()))
    schedules = legal_schedules(kind, target, layer, layer.dilation, is_half=True)
    schedule = next(s for s in schedules if {transform.outputs for transform in s.transforms} == {6})
    for _ in range(8):
        shape = tuple(map(int, rng.integers(5, 14 * dilation, 3)))
        check(rng, schedule, Extent(1, shape, shape, schedule.layer.dilation), tolerance=4e-5)


@pytest.mark.parametrize("kind", WINOGRADS)
@pytest.mark.parametrize("dilation", [2, 3, 8])
@pytest.mark.one_in(4)
def test_joined_sub_grids_of_every_length(rng, kind, dilation):
    layer = Layer(1, 5, 5, (3, 3, 3), (1, 1, 1), (dilation,) * 3, prologue=activated(Sigmoid()))
    schedule = legal_schedules(kind, HOST, layer, layer.dilation)[0]
    steps = schedule.layer.dilation
    schedule = legal_schedules(kind, HOST, schedule.layer, steps)[0]
    sizes = range(3 * dilation, 10 * dilation + 1)
    for size, axis in product(sizes, range(3)):
        shape = tuple(size if a == axis else 3 for a in range(3))
        check(rng, schedule, Extent(1, shape, shape, steps))
        # Without padding after the end, a sub-grid's last tap meets the input.
        longer = tuple(n + int(rng.integers(step + 1)) for n, step in zip(shape, steps, strict=True))
        check(rng, schedule, Extent(1, longer, shape, steps))


def test_joining_leaves_at_most_one_empty_place_to_a_sub_grid():
    for size in range(80, 300):
        joined, apart = (4 * axis_tiles(Transform(4, 3), size, 16, is_padded).tiles for is_padded in (True, False))
        assert size <= joined <= min(apart, size + 16 + 4)


@pytest.mark.parametrize(
    "axes",  # The stride, the taps and the padding.
    [
        [(2, 3, 1)] * 3,
        [(2, 4, 1), (2, 3, 0), (2, 4, 2)],
        [(1, 3, 1), (2, 2, 0), (2, 3, 2)],
        [(1, 1, 0), (2, 4, 3), (1, 2, 0)],
        [(2, 2, 1), (1, 3, 0), (2, 4, 0)],
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [WinogradChannels, DepthwiseChannels, DirectChannels, DirectRows])
@each_target
@pytest.mark.one_in(4)
def test_transposed_layers(rng, target, kind, axes):
    strides, kernel, pads = zip(*axes, strict=True)
    op = ConvTranspose(Window(strides, 1, tuple((pad, pad) for pad in pads)), groups=2)
    x, w, y = (Tensor.dense(shape, F32) for shape in [(1, 22, 5, 5, 5), (22, 19, *kernel), (1, 38, 9, 9, 9)])
    layer, extent = as_layer(op, x, w, y)
    schedules = legal_schedules(kind, target, replace(layer, prologue=activated(Sigmoid())), extent.pad_before)
    schedule = schedules[rng.integers(len(schedules))]
    for largest in [(1, 1, 1), (6, 7, 30)]:
        check(rng, schedule, random_extent(rng, layer, extent.pad_before, largest))
    if kind is WinogradChannels:  # Each phase of a blank input gives one value.
        check(rng, schedule, Extent(1, tuple(6 + n for n in layer.kernel), (7, 7, 7), (0, 0, 0)), is_blank=True)


def random_layer(rng, kind):
    def each_axis(choices):
        return tuple(int(choice) for choice in rng.choice(choices, 3))

    kernel, stride = each_axis([1, 1, 2, 3, 3, 4]), each_axis([1, 1, 1, 2, 3, 5])
    if kind in WINOGRADS:
        kernel, stride = each_axis([1, 3, 3, 4, 5]), (1, 1, 1)
        kernel = (kernel[0], max(kernel[1], 3), kernel[2])
    if kind in (DirectRows, WinogradRows):
        kernel = (*kernel[:2], int(rng.choice([1, 2, 3, 3, 5, 9])))
    dilation = (*each_axis([1, 1, 2, 3])[:2], int(rng.choice([1, 1, 2, 4, 6, 16])))
    if kind is WinogradChannels:
        stride = tuple(int(rng.integers(1, 3)) if axis == (3, 1) else 1 for axis in zip(kernel, dilation, strict=True))
    channels, filters = (int(rng.choice([1, 2, 5, 8, 13, 16, 19, 33])) for _ in range(2))
    before, after = (
        activated([None, Relu(), Elu(0.7), LeakyRelu(-0.2), Sigmoid()][i]) for i in rng.integers(5, size=2)
    )
    return Layer(
        int(rng.choice([1, 1, 2, 3])), channels, filters, kernel, stride, dilation, prologue=before, epilogue=after
    )


@pytest.mark.parametrize("seed", range(4))
@each_kernel
@each_target
@pytest.mark.one_in(4)
def test_a_constant_gives_a_constant_to_the_bit(target, kind, seed):
    """There is no padding, and the sizes leave tiles that overhang the result."""
    rng = np.random.default_rng([seed, KERNELS.index(kind), EVERY_TARGET.index(target)])
    schedules = legal_schedules(kind, target, random_layer(rng, kind), (0, 0, 0))
    schedule = schedules[rng.integers(len(schedules))]
    for _ in range(3):
        layer, outputs = schedule.layer, tuple(map(int, rng.integers(2, (11, 14, 50))))
        geometry = zip(outputs, layer.kernel, layer.stride, layer.dilation, strict=True)
        sizes = tuple((out - 1) * s + (k - 1) * d + 1 for out, k, s, d in geometry)
        check(rng, schedule, Extent(2, sizes, outputs, (0, 0, 0)), is_blank=True)


@pytest.mark.parametrize("seed", range(scaled(8, 24)))
@each_kernel
@each_target
@pytest.mark.one_in(4)
def test_random_layers(target, kind, seed, record_property):
    rng = np.random.default_rng([seed, KERNELS.index(kind), EVERY_TARGET.index(target)])
    layer = random_layer(rng, kind)
    before = tuple(int(rng.integers((k - 1) * d + 3)) for k, d in zip(layer.kernel, layer.dilation, strict=True))
    before = (*before[:2], min(before[2], 128))
    dtype = F64 if seed == 0 and kind in (DirectRows, DirectChannels) else F32
    layer = layer if dtype == F32 else layer.plain
    is_half = kind in WINOGRADS and seed >= 20  # It allows the larger tiles, which round more.
    schedules = legal_schedules(kind, target, layer, before, dtype, is_half)
    schedule = schedules[rng.integers(len(schedules))]
    tolerance = 4e-5 if is_half and schedule not in legal_schedules(kind, target, layer, before, dtype) else 1e-5
    bounds = [(1, 1, 1), (3, 4, 18), (9, 11, 40), (2, 3, 300), *[(3, 4, 18), (5, 3, 9), (2, 2, 70)] * scaled(0, 18)]
    record_property("configurations", len(bounds))
    for largest in bounds:
        # A typical sum is about 1. A lone one that cancels, or that a ReLU nearly cuts off, has no relative accuracy.
        extent = random_extent(rng, schedule.layer, before, largest)
        check(rng, schedule, extent, tolerance=tolerance, least_norm=scaled(0, 0.1))


@pytest.mark.parametrize("kind", [DirectRows, DirectChannels])
@pytest.mark.parametrize(
    "layer",
    [
        Layer(1, 250, 3, (3, 3, 3), (1, 1, 1), (1, 1, 1)),
        Layer(2, 1031, 3, (1, 2, 1), (1, 1, 1), (1, 1, 1), prologue=activated(Sigmoid())),
        Layer(1, 2, 3, (1, 1, 3), (1, 1, 2), (1, 1, 301)),
        Layer(1, 2, 3, (1, 2, 101), (1, 7, 4), (1, 1, 6)),
        Layer(5, 1, 1, (7, 7, 7), (1, 1, 1), (1, 1, 1)),
    ],
    ids=["long sum", "many channels", "far taps", "long kernel", "depthwise"],
)
def test_unusual_layers(rng, kind, layer):
    for _ in range(3):
        check(rng, legal_schedules(kind, HOST, layer, (1, 1, 1))[0], random_extent(rng, layer, (1, 1, 1), (3, 9, 40)))


@pytest.mark.parametrize("far_axis", range(5))
@each_kernel
def test_offsets_past_32_bits(rng, kind, far_axis):
    """One stride is over 2^32 elements, in memory of which only the pages in use exist."""
    layer = Layer(1, 2, 2, (3, 3, 3), (1, 1, 1), (1, 1, 1))
    schedule = legal_schedules(kind, HOST, layer, (1, 1, 1))[0]
    if far_axis in (schedule.source_axis, schedule.result_axis):
        far_axis = CHANNEL_AXIS + 1

    def far_apart(*tensors):
        x, y = (replace(t, strides=(*t.strides[:far_axis], 2**32 + 2**16, *t.strides[far_axis + 1 :])) for t in tensors)
        return x, y, {t: sparse_memory(t.nbytes) for t in (x, y)}

    check(rng, schedule, Extent(2, (2, 2, 2), (2, 2, 2), (1, 1, 1)), far_apart)


@each_kernel
def test_scratch_memory_does_not_grow_with_the_volume(kind):
    schedule = legal_schedules(kind, HOST, Layer(1, 32, 32, (3, 3, 3), (1, 1, 1), (1, 1, 1)), (1, 1, 1))[0]
    for size in [(256,) * 3, (4096,) * 3, (3, 3, 2**33)]:
        x = Tensor.dense((1, 32, *size), F32)
        assert schedule.launch(Extent(1, size, size, (1, 1, 1)), x, x, 2).scratch_bytes < 4 << 20


@each_kernel
@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_each_target_gets_its_own_instructions_and_calls_nothing(target, kind):
    layer = Layer(1, 20, 20, (3, 3, 3), (1, 1, 1), (1, 1, 1), epilogue=activated(Elu()))
    code = jit.assembly(legal_schedules(kind, target, layer, (1, 1, 1))[0].build().module(), target)
    lines = [line.split() for line in code.splitlines() if line.startswith("\t")]
    name, register = {
        "avx512": ("vfmadd", "zmm"),
        "avx2": ("vfmadd", "ymm"),
        "sse": ("mulps", "xmm"),
        "neon": ("fmla", ".4s"),
    }[target.name]
    assert sum(line[0].startswith(name) and register in "".join(line) for line in lines) >= 8
    assert calls(code) <= ({"__chkstk"} if IS_WINDOWS else set())


def innermost_loops(code):
    """The instructions of each block that branches back to its own start."""
    for label, body in re.findall(r"^(\.?LBB\w+):.*\n((?:\t.*\n|\s*[#/;].*\n)+)", code, re.MULTILINE):
        if label + "\n" in body:
            yield body[: body.index(label + "\n")].splitlines()


@each_kernel
@pytest.mark.parametrize("name", ["avx512", "avx2", "neon"])
@pytest.mark.one_in(4)
def test_every_tile_has_a_loop_of_full_width_fmas_that_spills_nothing(name, kind):
    target = TARGETS[name]
    fma, on_stack = {
        "avx512": (r"vfmadd\w+ps.*zmm", r"\(%rsp\).*zmm|zmm.*\(%rsp\)"),
        "avx2": (r"vfmadd\w+ps.*ymm", r"\(%rsp\).*ymm|ymm.*\(%rsp\)"),
        "neon": (r"fmla.*\.4s", r"\sq\d+,.*\[sp"),
    }[name]
    layer = Layer(1, 40, 12 * target.lanes(F32), (3, 3, 3), (1, 1, 1), (1, 1, 1))
    for tile, schedule in {s.tile: s for s in legal_schedules(kind, target, layer, (1, 1, 1))[::-1]}.items():
        loops = innermost_loops(jit.assembly(schedule.build().module(), target))
        # A transform's loop has additions too.
        loops = [loop for loop in loops if not any(re.search(r"vaddps|vsubps|fadd|fsub", line) for line in loop)]
        products = [x for x in loops if sum(bool(re.search(fma, line)) for line in x) >= tile.scalars * tile.vectors]
        assert products, schedule
        assert not [line for loop in products for line in loop if re.search(on_stack, line)], schedule
