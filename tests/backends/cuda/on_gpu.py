"""Running the CPU's test cases on the GPU."""

from dataclasses import replace

import numpy as np
import pytest

import voxelith as vx
from tests.ops.test_ops import (
    assert_close,
    by_reference,
    cotangents,
    gradient_graph,
    graph_of,
    listed,
    lowered,
    sources,
)
from voxelith.backends.cuda import open_gpu
from voxelith.backends.cuda.compiling import is_interpreted
from voxelith.runtime.arrays import in_main_memory
from voxelith.shapes.dtypes import is_float

needs_hardware = pytest.mark.skipif(is_interpreted(), reason="it needs a GPU, and this is Triton's interpreter")


def some(cases, share):
    """The interpreter is slow, so it takes one in `share`."""
    return list(cases)[:: share if is_interpreted() else 1]


def dense(array):
    return open_gpu().upload(array.copy(order="C"))


def channels_last(array):
    return open_gpu().upload(np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1)) if array.ndim > 2 else dense(array)


def unaligned(array):
    whole = dense(np.concatenate([np.zeros(1, array.dtype), array.ravel()]))
    return replace(whole, address=whole.address + array.itemsize, shape=array.shape, strides=dense(array).strides)


def fetch(results):
    return [in_main_memory(y) for y in listed(results)]


def run_both_ways(sample, arrays, dtype, layout=dense):
    """Checks results and gradients against the references, and returns them."""
    graph, given = graph_of(sample, arrays), [layout(x) for x in arrays]
    outputs = fetch(graph(*given))
    assert [(y.shape, y.dtype) for y in outputs] == [(y.shape, y.dtype) for y in graph.outputs]
    assert_close(outputs, by_reference(graph._ir, arrays), dtype)
    gradients, seeds = [], cotangents(outputs)
    if is_float(np.dtype(dtype)):
        traced, pullback = vx.vjp(graph, *given)
        assert_close(fetch(traced), outputs, dtype)
        found = pullback(tuple(map(layout, seeds)))
        gradients = fetch([found[index] for index in sources(sample)])
        assert_close(gradients, by_reference(lowered(gradient_graph(sample, graph)), [*arrays, *seeds]), dtype, slack=2)
    return outputs, seeds, gradients
