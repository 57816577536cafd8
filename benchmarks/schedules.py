"""How good the cost model's choice is: every legal schedule of some drawn layers, timed against the chosen one."""

import math
import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from benchmarks.tables import heading, line
from voxelith.backends.cpu import jit
from voxelith.backends.cpu.driver.linking import DriverRun, LinkedPlan
from voxelith.backends.cpu.kernels.conv.choice import Choice, Weights, choose, legal_schedules, suits_winograd
from voxelith.backends.cpu.kernels.conv.launches import ConvLaunches, ConvOperands
from voxelith.backends.cpu.kernels.conv.layer import CHANNEL_AXIS, ConvSchedule, Extent, Layer
from voxelith.backends.cpu.kernels.conv.lowering import as_layer
from voxelith.backends.cpu.kernels.working_layout import working_tensor
from voxelith.backends.cpu.plan_builder import PlanBuilder
from voxelith.backends.cpu.schedule import compile_schedule
from voxelith.ir import Value
from voxelith.ops.conv import Conv, ConvTranspose
from voxelith.ops.window import Window
from voxelith.plan.allocation import ResultRegions
from voxelith.plan.tensor import Tensor
from voxelith.shapes import TensorType
from voxelith.shapes.dtypes import FLOAT32
from voxelith.system.memory import fresh_bytes

_WORK, _MOST_ELEMENTS = 4e9, 2e7  # of a layer: multiply-adds as a direct convolution, and its larger tensor
_CLOSE = 1.3  # A schedule whose first time is within this factor of the best is timed again.


class Sample(NamedTuple):
    name: str
    layer: Layer
    extent: Extent
    x: Tensor
    w: Tensor
    y: Tensor


def sample(
    channels: int, filters: int, size: list[int], kernel: int, transposed: bool = False, **options: int
) -> Sample:
    groups, stride = options.get("groups", 1), options.get("stride", 1)
    first, second = (channels, filters) if transposed else (filters, channels)
    w = np.random.default_rng(0).normal(0, 0.05, (first, second // groups, *[kernel] * 3)).astype(FLOAT32)
    padding = (kernel - stride + 1) // 2 if transposed else kernel // 2 * options.get("dilation", 1)
    op = (ConvTranspose if transposed else Conv)(Window(stride, options.get("dilation", 1), padding), groups)
    y = op(*(Value(None, TensorType(shape, FLOAT32)) for shape in ((1, channels, *size), w.shape)))
    tensors = Tensor.dense((1, channels, *size), FLOAT32), Tensor.given(w), Tensor.dense(y.shape, FLOAT32)
    words = [f"{channels}to{filters}", "x".join(map(str, size)), f"k{kernel}"]
    words += [f"{key[0]}{value}" for key, value in options.items() if value > 1] + ["transposed"] * transposed
    return Sample("-".join(words), *as_layer(op, *tensors), *tensors)


def samples(seed: int) -> Iterator[Sample]:
    draw = random.Random(f"{seed} schedules")

    def between(least: int, most: int) -> int:
        return round(least * (most / least) ** draw.random())

    def drawn(channels: int, filters: int, kernel: int, growth: float = 1, **options: int) -> Sample:
        """`growth` is the number of output voxels for each of the input."""
        work = channels * filters / options.get("groups", 1) * kernel**3 * min(growth, 1)
        side = min(_WORK / work, _MOST_ELEMENTS / max(channels, filters * growth)) ** (1 / 3)
        return sample(
            channels, filters, [math.ceil(side * draw.uniform(0.75, 1.3)) for _ in range(3)], kernel, **options
        )

    for least, most, dilations in [(5, 9, 4), (10, 16, 5), (17, 28, 4), (29, 64, 3), (65, 256, 2)]:
        channels = between(least, most)
        yield drawn(channels, channels, 3, dilation=2 ** draw.randrange(dilations))
    channels = 8 * between(2, 12)
    yield drawn(between(1, 4), channels, 3)
    yield drawn(channels, 2 * channels, 3, 1 / 8, stride=2)
    yield drawn(2 * channels, channels, 2, 8, stride=2, transposed=True)
    yield drawn(2 * channels, channels, 3, 8, stride=2, transposed=True)
    yield drawn(between(16, 256), between(16, 256), 1)
    yield drawn(channels, channels, 3, groups=channels)


def timer(case: Sample, schedule: ConvSchedule, threads: int, memory: list[np.ndarray]) -> Callable[[], float]:
    """Return a function that runs the schedule on tensors in its own layouts, and gives the seconds that it took."""
    x = working_tensor(case.x, schedule.source_axis == CHANNEL_AXIS and case.x.shape[1] > 1)
    y = working_tensor(case.y, schedule.result_axis == CHANNEL_AXIS)
    builder, cycles = PlanBuilder(schedule.target, threads, "auto", {}), schedule.cycles(case.extent)
    launches = ConvLaunches(builder, Choice(schedule, schedule, cycles, cycles), case.extent, ConvOperands(case.w))
    launches.add(case.extent, range(case.extent.batch), x, y)
    linked = LinkedPlan(plan := builder.finish([x, y], [], ResultRegions.NOTHING), schedule.target)
    bases = [*memory, *map(fresh_bytes, plan.region_bytes)]
    scratch = [fresh_bytes(plan.scratch_bytes) for _ in range(linked.threads)]

    def run() -> float:
        start = time.perf_counter()
        DriverRun(linked).advance(bases, scratch, 0, len(plan.launches))
        return time.perf_counter() - start

    return run


def times(case: Sample, schedules: list[ConvSchedule], chosen: ConvSchedule, threads: int, rounds: int) -> dict:
    """Return each schedule's least time."""
    memory = [fresh_bytes(max(working_tensor(t, last).nbytes for last in (False, True))) for t in (case.x, case.y)]
    memory[0].view(FLOAT32)[:] = np.resize(np.random.default_rng(0).random(100_003, FLOAT32), memory[0].size // 4)
    found, close = {}, {}
    jit.compile_together([partial(compile_schedule, schedule) for schedule in schedules], threads)
    for schedule in schedules:
        close[schedule] = run = timer(case, schedule, threads, memory)
        found[schedule] = min(run(), run())
        close = {s: run for s, run in close.items() if s == chosen or found[s] < _CLOSE * min(found.values())}
    for _ in range(rounds):
        found |= {schedule: min(found[schedule], run()) for schedule, run in close.items()}
    return found


def report(seed: int, threads: int, rounds: int) -> None:
    print("\nLeast time in ms of the chosen schedule, and of the best:\n")
    heading("layer", "schedules", "chosen", "time", "best", "time", "excess")
    excesses = []
    for case in samples(seed):
        problem = jit.host_target(), FLOAT32, case.layer, case.extent, suits_winograd(case.layer)
        chosen = min(choose(*problem, Weights.KEPT), key=lambda choice: choice.cycles).best
        found = times(case, legal_schedules(*problem), chosen, threads, rounds)
        best = min(found, key=found.__getitem__)
        excesses.append(found[chosen] / found[best] - 1)
        cells = (
            (f"{s.describe()}, {s.tile.scalars}×{s.tile.vectors}", f"{1e3 * found[s]:.1f}") for s in (chosen, best)
        )
        line(case.name, len(found), *next(cells), *next(cells), f"{excesses[-1]:.0%}")
    print(f"\nMean excess {statistics.mean(excesses):.1%}, largest {max(excesses):.0%}.")
