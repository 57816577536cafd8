"""One harness for every registered op, over the calls in `samples.py`."""

import ctypes
import re

import ml_dtypes
import numpy as np
import pytest
import torch

import voxelith as vx
from tests.support.helpers import guarded_copy
from tests.support.refusals import REFUSALS
from tests.support.samples import INTERNAL, SAMPLES, Fixed
from voxelith import ir, passes
from voxelith.backends.cpu import jit
from voxelith.backends.cpu.driver import linking
from voxelith.backends.cpu.driver.layout import Record, State
from voxelith.backends.cpu.lowering import CpuLowering
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.targets import TARGETS
from voxelith.runtime.function import GraphFunction
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import is_float

pytestmark = pytest.mark.usefixtures("guarded_memory")

ALL = {f"{name}-{index}": sample for name, samples in SAMPLES.items() for index, sample in enumerate(samples)}
each_sample = pytest.mark.parametrize("sample", ALL.values(), ids=ALL)
TOLERANCES = {"float64": 1e-13, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def make(sample, dtype, seed=0):
    rng = np.random.default_rng(seed)

    def one(spec):
        if isinstance(spec, Fixed):
            return spec.array
        values = np.asarray(spec(rng) if callable(spec) else 2 * rng.standard_normal(spec), float)
        return (
            values.astype(dtype)
            if is_float(np.dtype(dtype))
            else np.asarray(np.rint(2 * values)).astype(int).astype(dtype)
        )

    return [one(spec) for spec in sample.inputs]


def listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def graph_of(sample, arrays):
    inputs = [vx.input(f"x{index}", x.shape, x.dtype) for index, x in enumerate(arrays)]
    return vx.Graph(listed(sample.ours(*inputs)), inputs)


def by_reference(graph, arrays):
    """In float64. Every node's inferred shape must be its reference's."""
    values = dict(zip(graph.inputs, arrays, strict=True))
    for node in graph.nodes:
        operands = [values[x] for x in node.inputs]
        is_boxes = [index == 1 and node.op.name.startswith("roi") for index in range(len(operands))]
        wide = (
            x.astype(float) if is_float(x.dtype) and not keep else x for x, keep in zip(operands, is_boxes, strict=True)
        )
        with np.errstate(all="ignore"):
            results = node.op.reference(*wide)
        assert [y.shape for y in results] == [y.shape for y in node.outputs], node.op
        values.update(zip(node.outputs, results, strict=True))
    return [values[y] for y in graph.outputs]


def assert_close(got, want, dtype, slack=1):
    for y, reference in zip(listed(got), listed(want), strict=True):
        assert y.shape == reference.shape
        if not is_float(y.dtype):
            np.testing.assert_array_equal(y, reference.astype(y.dtype))
            continue
        tolerance = slack * max(TOLERANCES[y.dtype.name], TOLERANCES.get(np.dtype(dtype).name, 0))
        y, reference = (np.clip(a.astype(float), *limits(y.dtype)) for a in (y, reference))
        scale = np.abs(reference).max(initial=1e-3, where=np.abs(reference) < 1e4)
        np.testing.assert_allclose(y, reference, rtol=tolerance, atol=tolerance * scale)


def limits(dtype):
    """The lowest finite value stands for an empty window, whatever the dtype."""
    return float(ml_dtypes.finfo(dtype).min), np.inf


def sources(sample):
    return [index for index, spec in enumerate(sample.inputs) if not isinstance(spec, Fixed)]


def cotangents(outputs):
    rng = np.random.default_rng(1)
    return [np.asarray(rng.standard_normal(y.shape)).astype(y.dtype) for y in outputs]


def specialised(graph):
    return passes.specialise(graph, [x.type for x in graph.inputs])


def gradient_graph(sample, graph):
    forward = passes.expand_to_differentiate(specialised(graph._ir))
    seeds = [ir.Value(None, y.type) for y in forward.outputs]
    gradients = passes.differentiate(forward, seeds, [forward.inputs[index] for index in sources(sample)])
    return ir.Graph(gradients, [*forward.inputs, *seeds])


def lowered(graph):
    return passes.fuse(passes.expand(graph), CpuLowering(jit.host_target(), 1, "auto", {}).fusion_rules).graph


def run_both_ways(sample, arrays, dtype, layout=guarded_copy):
    """Checks results and gradients against the references, and returns them."""
    graph = graph_of(sample, arrays)
    given = [layout(x) for x in arrays]
    outputs = listed(graph(*given))
    assert [(y.shape, y.dtype) for y in outputs] == [(y.shape, y.dtype) for y in graph.outputs]
    assert_close(outputs, by_reference(graph._ir, arrays), dtype)
    gradients, seeds = [], cotangents(outputs)
    if is_float(np.dtype(dtype)):
        traced, pullback = vx.vjp(graph, *given)
        assert_close(traced, outputs, dtype)
        found = pullback(tuple(map(layout, seeds)) if len(seeds) > 1 else layout(seeds[0]))
        gradients = [found[index] for index in sources(sample)]
        assert [dx.dtype for dx in gradients] == [arrays[index].dtype for index in sources(sample)]
        assert_close(gradients, by_reference(lowered(gradient_graph(sample, graph)), [*arrays, *seeds]), dtype, slack=2)
    assert all(np.array_equal(x, original, equal_nan=True) for x, original in zip(given, arrays, strict=True))
    assert not any(np.shares_memory(y, x) for y in (*outputs, *gradients) for x in given)
    return outputs, seeds, gradients


def test_every_op_has_samples():
    seen = set()
    for sample in ALL.values():
        graph = graph_of(sample, make(sample, np.float32))
        for whole in (graph._ir, gradient_graph(sample, graph)):
            for stage in (whole, specialised(whole), passes.expand(specialised(whole)), lowered(specialised(whole))):
                seen |= {node.op.name for node in stage.nodes}
    assert seen == set(ir.REGISTRY)
    operators = {name for name in vx.__all__ if hasattr(getattr(vx, name), "__wrapped__")}
    assert operators == set(SAMPLES) - INTERNAL == set(REFUSALS)


@each_sample
def test_on_every_target(sample, every_target):
    run_both_ways(sample, make(sample, np.float32), np.float32)


@each_sample
def test_against_finite_differences_and_pytorch(sample):
    arrays = make(sample, np.float64)
    outputs, seeds, gradients = run_both_ways(sample, arrays, np.float64)
    graph, step = graph_of(sample, arrays)._ir, 1e-6

    def loss(index, change):
        moved = by_reference(graph, [x + change * (i == index) if i == index else x for i, x in enumerate(arrays)])
        return sum(
            (np.where(np.abs(y) < 1e300, y, 0) * dy).sum()
            for y, dy in zip(moved, seeds, strict=True)
            if is_float(dy.dtype)
        )

    for index, gradient in zip(sources(sample), gradients, strict=True):
        for direction in np.random.default_rng(2).standard_normal((2, *gradient.shape)):
            slope = (loss(index, step * direction) - loss(index, -step * direction)) / (2 * step)
            assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-5, abs=1e-6)

    if sample.theirs:
        tensors = [torch.tensor(x, requires_grad=index in sources(sample)) for index, x in enumerate(arrays)]
        theirs = listed(sample.theirs(*tensors))
        assert_close(outputs, [y.detach().numpy() for y in theirs], np.float64, slack=100)
        if terms := [(y * torch.tensor(dy)).sum() for y, dy in zip(theirs, seeds, strict=True) if y.requires_grad]:
            wanted = torch.autograd.grad(sum(terms), [tensors[i] for i in sources(sample)], materialize_grads=True)
            assert_close(gradients, [dx.numpy() for dx in wanted], np.float64, slack=100)


def odd_strides(array):
    """Axes in another order, every second element, and backwards along the first."""
    order = np.random.default_rng(array.size).permutation(array.ndim)
    spaced = guarded_copy(np.zeros([2 * array.shape[axis] for axis in order], array.dtype), at_end=False)
    view = spaced[..., *(slice(None, None, -2 if axis == 0 else 2) for axis in order)].transpose(np.argsort(order))
    view[...] = array
    return view


@each_sample
@pytest.mark.one_in(4)
def test_odd_strides(sample):
    run_both_ways(sample, make(sample, np.float32), np.float32, odd_strides)


@each_sample
@pytest.mark.one_in(4)
def test_halves(sample):
    """In Fortran order, too. Rounded inputs can tie, so the references have the same ones."""
    dtype = (np.float16, ml_dtypes.bfloat16)[list(ALL.values()).index(sample) % 2]
    run_both_ways(sample, make(sample, dtype), dtype, lambda x: guarded_copy(x.T).T)


@each_sample
@pytest.mark.one_in(4)
def test_integers(sample):
    dtypes = (np.int16, np.uint8, np.int64, np.int32) if sample.integers else (np.int16,)
    dtype = dtypes[list(ALL.values()).index(sample) % len(dtypes)]
    dtype = np.int8 if dtype == np.uint8 and sample in SAMPLES["clip"] else dtype
    run_both_ways(sample, make(sample, dtype), dtype)


@each_sample
def test_empty_batch(sample):
    arrays = [x[:0] if index in sample.batched else x for index, x in enumerate(make(sample, np.float32))]
    run_both_ways(sample, arrays, np.float32)


@each_sample
def test_inference_from_partial_shapes(sample):
    arrays, rng = make(sample, np.float32), np.random.default_rng(3)
    graph = graph_of(sample, arrays)._ir
    for hidden in (0.3, 0.6, 1):
        shapes = [tuple(None if rng.random() < hidden else size for size in x.shape) for x in arrays]
        types = [
            TensorType(None) if rng.random() < hidden - 0.5 else TensorType(shape, x.dtype)
            for shape, x in zip(shapes, arrays, strict=True)
        ]
        values = {x: ir.Value(x.name, known) for x, known in zip(graph.inputs, types, strict=True)}
        for node in graph.nodes:
            values.update(zip(node.outputs, ir.apply(node.op, *map(values.get, node.inputs)).outputs, strict=True))
        partial = ir.Graph([values[y] for y in graph.outputs], [values[x] for x in graph.inputs])
        for given in ({}, {values[y]: y.type for y in graph.outputs}):
            found = ir.infer_types(partial, given)
            for truth, value in values.items():
                shape = found[value].shape or [None] * len(truth.shape)
                assert all(size in (None, real) for size, real in zip(shape, truth.shape, strict=True))


@pytest.mark.parametrize(
    "sample",
    [samples[0] for name, samples in SAMPLES.items() if name not in INTERNAL],
    ids=[name for name in SAMPLES if name not in INTERNAL],
)
def test_eager_calls_and_out(sample):
    arrays = make(sample, np.float32)
    want = listed(graph_of(sample, arrays)(*arrays))
    assert_close(sample.ours(*arrays), want, np.float32)
    if hasattr(sample.ours, "func") and sample.ours.func is not vx.split:
        for layout in (guarded_copy, odd_strides):
            out = layout(np.zeros_like(want[0]))
            assert listed(sample.ours(*arrays, out=out))[0] is out
            assert_close(out, want[0], np.float32)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.one_in(4)
def test_neon_kernels_call_nothing(name, monkeypatch):
    """Where a CPU lacks an instruction, LLVM calls a library, and a kernel would jump to address 0."""
    schedules, sample = set(), SAMPLES[name][0]
    monkeypatch.setattr(jit, "host_target", lambda: TARGETS["neon"])
    monkeypatch.setattr(PlanBuilder, "add", lambda _, description, call, *costs: schedules.add(call.schedule))
    arrays = make(sample, np.float16)
    graph = graph_of(sample, arrays)
    whole = gradient_graph(sample, graph)
    GraphFunction(ir.Graph([*whole.outputs], whole.inputs)).runner([*arrays, *cotangents(graph.outputs)])
    GraphFunction(graph._ir).runner(arrays)
    assert schedules
    for schedule in schedules:
        assert not re.search(r"\sblr?\s", jit.assembly(schedule.build().module(), schedule.target)), schedule


@pytest.mark.parametrize("name", REFUSALS)
def test_bad_arguments(name, monkeypatch):
    monkeypatch.undo()  # Guarded memory would be touched, however much was asked for.
    real = linking._driver(jit.host_target())

    def driver(state, *rest):
        """A plan may begin with Python that checks the values, such as boxes."""
        table = ctypes.c_int64.from_address(state + 8 * State.TABLE).value
        assert not ctypes.c_int64.from_address(table + 8 * Record.FUNCTION).value, "it reached a kernel"
        real(state, *rest)

    monkeypatch.setattr(linking, "_driver", lambda _: driver)
    for arguments, options, words in REFUSALS[name]:
        with pytest.raises(vx.VoxelithError) as refusal:
            getattr(vx, name)(*arguments, **options)
        assert all(word in str(refusal.value) for word in words), refusal.value
