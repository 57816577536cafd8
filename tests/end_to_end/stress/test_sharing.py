"""One model among many threads, and processes that start while it is in use."""

import itertools
import pickle
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import voxelith as vx
from tests.end_to_end.stress.harness import IS_FULL, Child, scaled
from tests.support.small_networks import dilated, unet
from tests.support.systems import IS_WINDOWS


def network():
    rng = np.random.default_rng(0)
    return unet(rng, norm=True) if IS_FULL else dilated(rng, (1,))


def volume(number):
    """There are more sizes than a graph keeps plans for."""
    shape = (1, 1, 8 + 4 * (number % 3), 12 + 4 * (number % 4), 32 + 4 * (number % 5))
    return np.random.default_rng(number).standard_normal(shape, np.float32)


def ways_to_call(graph):
    weight = next(iter(graph.parameters.values()))
    gradient = vx.grad(vx.Graph(vx.mean(graph.outputs[0] ** 2)))
    ways = [vx.compile(graph, threads=3), graph, lambda x: vx.conv(x, weight), lambda x: vx.predict(graph, x[0])]
    return ways + [lambda x: np.concatenate([dw.ravel() for dw in gradient(x).values()])] * IS_FULL


def call_from_threads(threads, calls):
    """Nothing is planned or loaded when they start. Results are kept, so one that is overwritten later shows."""
    sys.setswitchinterval(1e-4)
    shared, alone = ways_to_call(network()), ways_to_call(network())
    jobs = np.random.default_rng(0).integers((len(shared), 60), size=(calls, 2)).tolist()
    with ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(lambda job: shared[job[0]](volume(job[1])), jobs))
    want = {(way, number): alone[way](volume(number)) for way, number in set(map(tuple, jobs))}
    return [job for job, y in zip(jobs, results, strict=True) if not np.array_equal(y, want[tuple(job)])]


def test_one_model_gives_the_same_bits_to_many_threads():
    assert Child(call_from_threads, scaled(6, 16), scaled(40, 300)).result() == []


def new_kernel(number):
    x = np.arange(5, dtype=np.float32)
    assert np.array_equal(vx.Graph(vx.input("x") + number)(x), x + number)


def new_layer(_):
    graph = vx.Graph(vx.nn.Conv(2, 1)(vx.input("x", (1, 2, None))))
    assert all(np.isfinite(array).all() for array in graph.parameters.values())


def use_everything(run, want, number):
    new_kernel(-number)
    new_layer(number)
    run = vx.compile(pickle.loads(run)) if isinstance(run, bytes) else run
    return np.array_equal(run(volume(number)), want)


def start_processes(method, count):
    """While threads compile, plan, draw weights and run kernels; and the last one after they have ended."""
    graph, ended = network(), threading.Event()
    run, wants = vx.compile(graph, threads=3), [vx.compile(graph)(volume(number)) for number in range(count + 1)]
    given = run if method == "fork" else pickle.dumps(graph)

    def repeat(action):
        for number in itertools.takewhile(lambda _: not ended.wait(scaled(0.2, 0.002)), itertools.count(1)):
            action(number)

    def child(number):
        return Child(use_everything, given, wants[number], number, method=method).result(scaled(100, 60))

    with ThreadPoolExecutor() as pool:
        busy = [pool.submit(repeat, action) for action in (new_kernel, new_layer, lambda n: run(volume(n)))]
        try:
            agreed = [time.sleep(0.02) or child(number) for number in range(count)]
        finally:
            ended.set()
    return [*agreed, child(count), *(thread.result() is None for thread in busy)]


@pytest.mark.parametrize(("method", "count"), scaled([("fork", 2)], [("fork", 40), ("spawn", 3)]))
def test_processes_that_start_during_and_after_use(method, count):
    assert all(Child(start_processes, "spawn" if IS_WINDOWS else method, count).result())
