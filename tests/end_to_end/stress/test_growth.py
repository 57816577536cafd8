"""Calls at ever new sizes. Once the caches are full, nothing grows."""

import gc
import sys
import threading

import numpy as np
import psutil
import pytest

import voxelith as vx
from tests.end_to_end.stress.harness import IS_FULL, Child, scaled
from tests.support.small_networks import dilated
from tests.support.systems import open_files
from voxelith.functional import calling
from voxelith.ir import node
from voxelith.runtime import function
from voxelith.system import disk_cache as cache
from voxelith.system.limits import resident_bytes


def volume(number):
    """No two numbers below 10,000 give one shape, and sizes do not rise with them."""
    shape = np.unravel_index(number * 7919 % 10_000, (10, 20, 50))
    return np.full((1, 1, *np.add(shape, (2, 2, 20))), number % 7, np.float32)


def sized_graph(rng):
    """It has constants that follow from the input's size."""
    x = vx.input("x", (1, 1, None, None, None))
    y = vx.conv(x, rng.standard_normal((4, 1, 3, 3, 3), np.float32), padding=1)
    return vx.Graph(vx.reshape(y - vx.mean(y, (2, 3, 4), keepdim=True), (4, -1)) + vx.var(x))


def compiled(rng):
    run = vx.compile(sized_graph(rng), threads=2)
    return lambda number: run(volume(number))


def operators(rng):
    weight = rng.standard_normal((4, 1, 3, 3, 3), np.float32)
    return lambda number: vx.resize(vx.conv(volume(number), weight, padding=1), scale_factor=1.5, mode="linear")


def gradients(_):
    gradient = vx.grad(lambda x: vx.mean(vx.relu(x)))
    return lambda number: gradient(volume(number))


def predictions(rng):
    graph = dilated(rng, (1,))
    return lambda number: vx.predict(graph, volume(number)[0], "labels")


def new_kernels(_):
    x = np.ones(3, np.float32)
    return lambda number: vx.add(x, number + 0.5)


def footprint():
    gc.collect()
    process = psutil.Process()
    return {
        "bytes": resident_bytes(),
        "objects": sys.getallocatedblocks(),
        "mappings": len(process.memory_maps(grouped=False)) if sys.platform == "linux" else 0,
        "files": open_files(),
        "threads": threading.active_count(),
    }


def growth(make, calls):
    """Over the second half of the calls."""
    node._MOST_INFERRED = 32  # That cache is emptied when full, so at its own bound two marks differ by chance.
    if not IS_FULL:
        calling._MOST_TRACES = function._MOST_PLANS = 4
    call, marks = make(np.random.default_rng(0)), []
    for half in np.split(np.arange(calls), 2):
        for number in half.tolist():
            assert np.isfinite(call(number)).all()
        marks.append(footprint())
    return {name: marks[1][name] - marks[0][name] for name in marks[0]}, marks[1]


CALLS = {compiled: 10_000, operators: 10_000, gradients: 3000, predictions: 3000, new_kernels: 3000}


@pytest.mark.parametrize("make", scaled([compiled], CALLS))
def test_nothing_grows(make):
    calls = scaled(60, CALLS[make])
    grown, reached = Child(growth, make, calls).result()
    print(f"{make.__name__}: {calls} calls end at {reached}, and the second half adds {grown}")
    assert grown["bytes"] < 16 << 20 and grown["mappings"] < 100 and grown["files"] == 0 and grown["threads"] < 8
    assert not IS_FULL or grown["objects"] < calls  # Bounded caches of 1,024 entries are not full in the quick slice.
    assert sum(path.stat().st_size for path in cache.KERNELS.directory.glob("*/*")) <= cache.KERNELS.most_bytes
