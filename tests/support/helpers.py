"""Guarded memory, the float64 oracle, and small ONNX files."""

import math
import mmap
import re

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import voxelith as vx
from tests.support.systems import forbid_page, sparse_memory
from voxelith.backends.cpu.driver.linking import WAKING_CYCLES
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.ops.conv import Conv
from voxelith.runtime.budget import Budget, parse_bytes

POISON = 0xFF  # as a float of either width, a NaN


def guarded(nbytes, at_end, alignment=1):
    """Poisoned bytes between two pages that kill the process when touched, flush against one of them."""
    inner = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE, access=mmap.ACCESS_COPY), np.uint8)
    memory[:] = POISON
    for guard in (0, mmap.PAGESIZE + inner):
        forbid_page(memory.ctypes.data + guard)
    start = mmap.PAGESIZE + ((inner - nbytes) // alignment * alignment if at_end else 0)
    return memory[start : start + nbytes]


def guarded_copy(array, at_end=True):
    copy = guarded(array.nbytes, at_end).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def reference_conv(*arrays, stride=1, padding=0, dilation=1, groups=1, layout="channels_first"):
    with np.errstate(invalid="ignore"):
        op = Conv.parse(stride, padding, dilation, groups, layout, "auto")
        return op.reference(*(np.asarray(array, np.float64) for array in arrays))[0]


def by_reference(graph, *arrays):
    values = dict(zip(graph._ir.inputs, arrays, strict=True)) | {p: p.data for p in graph._ir.parameters}
    for node in graph._ir.nodes:
        results = node.op.reference(*(values[x].astype(bool if x.dtype == bool else np.float64) for x in node.inputs))
        values.update(zip(node.outputs, results, strict=True))
    return [values[y] for y in graph._ir.outputs]


def relative_error(got, want, least_norm=0):
    assert got.shape == want.shape
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), least_norm, 1e-300)


def work_budget(size):
    """A budget for the work's own arrays and not for the process, so that tiny volumes are tiled as large ones are."""
    return size and Budget(parse_bytes(size), least_for_tiles=0, jitter=0)


def least_budget(call, *arguments, **options):
    """The smallest `work_budget` in bytes, as a refusal names it."""
    with pytest.raises(vx.OutOfMemoryError, match="too small") as refusal:
        call(*arguments, memory=work_budget(1), **options)
    return parse_bytes(re.search(r"would do is (\S+B)\.", str(refusal.value))[1])


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def compiled_conv(*weights, threads=None, **options):
    return vx.compile(vx.Graph(vx.conv(vx.input("x"), *weights, **options)), threads=threads)


def kernels(run, *arrays):
    """As `steps`, with convolutions' stages left out."""
    convolution = r"(Winograd|direct|matrix product|transposed|depthwise)[^+]*(?<! )"
    return [found[0] if (found := re.search(convolution, step)) else step for step in steps(run, *arrays)]


def plan_of(run, *arrays):
    """The plan of a compiled graph for these inputs."""
    return run._function.runner(arrays).plan


def launches(run, *arrays):
    """Without the repairs, which ordinary data never needs."""
    return [launch for launch in plan_of(run, *arrays).launches if not launch.is_repair]


def run_kernel(call, arrays, threads=1, at_end=True):
    """Launch one kernel on arrays for its tensors, with its scratch memory beside a guard page."""
    builder = PlanBuilder(call.schedule.target, threads, "direct", {})
    builder.add("test", call, cycles=threads * WAKING_CYCLES)
    builder.run(arrays, memory=lambda size: guarded(size, at_end, 64))


def steps(run, *arrays):
    """What a compiled graph does for these inputs."""
    return [launch.description for launch in launches(run, *arrays)]


def onnx_model(nodes, weights, shape=("n", 1, "d", "h", "w"), opset=17):
    """From input 'x' to output 'y'."""
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, s) for n, s in (("x", shape), ("y", None)))
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "test", [x], [y], initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)])


def small_network(rng, channels=1, classes=3, padding=1):
    weights = {"w1": normal(rng, 6, channels, 3, 3, 3), "b1": normal(rng, 6), "w2": normal(rng, classes, 6, 1, 1, 1)}
    nodes = [
        helper.make_node("Conv", ["x", "w1", "b1"], ["a"], pads=[padding] * 6),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("Conv", ["b", "w2"], ["y"]),
    ]
    return onnx_model(nodes, weights, ("n", channels, "d", "h", "w"))


def sparse_zeros(shape, dtype):
    return np.frombuffer(sparse_memory(math.prod(shape) * np.dtype(dtype).itemsize), dtype).reshape(shape)


def thorough(case):
    return pytest.param(case, marks=pytest.mark.thorough)
