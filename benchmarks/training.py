"""Accelerated PyTorch modules beside PyTorch itself, eager and under Inductor, in both of its layouts."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

from benchmarks.cases import NETWORKS, Case, layer
from benchmarks.tables import heading, line
from benchmarks.worker import in_new_process, peak_bytes

_ROUNDS, _LONG_SECONDS = 5, 5


@dataclass(frozen=True)
class Job:
    """`work` is "inference", "gradients" (by the input too), or "step": cross-entropy, its gradients and SGD."""

    name: str
    case: Case
    work: str


_MESHNET = {"channels": 21, "dilations": (1, 2, 2, 4, 4, 8, 8, 16), "classes": 3}
JOBS = [
    Job("bridge-nnU-Net-128", Case(NETWORKS, "", (1, 1, 128, 128, 128), "NnUNet"), "inference"),
    Job("step-nnU-Net-2of64", Case(NETWORKS, "", (2, 1, 64, 64, 64), "NnUNet"), "step"),
    Job("step-meshnet21-96", Case(NETWORKS, "", (1, 1, 96, 96, 96), "meshnet", _MESHNET), "step"),
    Job("gradients-64to64-64-g64", layer("", 64, 64, 64, groups=64), "gradients"),
]


def _prepare(job: Job, engine: str, channels_last: bool) -> Callable[[], object]:
    import torch

    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    module = job.case.module().to(memory_format=layout).train(job.work != "inference")
    x = torch.from_numpy(job.case.input()).to(memory_format=layout)
    if engine == "Voxelith":
        from voxelith.torch import accelerate

        module = accelerate(module)
    elif engine == "Inductor":
        module = torch.compile(module, options={"freezing": job.work == "inference"})
    if job.work == "inference":
        return torch.no_grad()(lambda: module(x))
    if job.work == "gradients":
        dy = torch.rand_like(x.requires_grad_())
        return lambda: torch.autograd.grad(module(x), [x, *module.parameters()], dy)
    optimiser, labels = torch.optim.SGD(module.parameters(), 0.01, 0.9), torch.randint(3, x[:, 0].shape)

    def step() -> None:
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(module(x), labels).backward()
        optimiser.step()

    return step


def measure(job: Job, engine: str, channels_last: bool, threads: int) -> tuple[float, float, int]:
    """The first call's seconds, the later ones' median, and the peak resident size."""
    import torch

    torch.set_num_threads(threads)
    run, times = _prepare(job, engine, channels_last), []
    while len(times) <= (2 if times and times[-1] > _LONG_SECONDS else _ROUNDS):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return times[0], statistics.median(times[1:]), peak_bytes()


def report(jobs: list[Job], threads: int) -> None:
    print("\nSeconds, with the channels first and then last. Memory is the least of an engine's two.\n")
    heading("case", "Voxelith", "eager", "Inductor", "speed-up", "first call", "peak MiB", "PyTorch's")
    for job in jobs:
        runs = product(("Voxelith", "eager", "Inductor"), (False, True))
        firsts, seconds, peaks = zip(*(in_new_process(measure, job, *run, threads) for run in runs), strict=True)
        pairs = (f"{first:.3g} / {last:.3g}" for first, last in zip(seconds[::2], seconds[1::2], strict=True))
        ratio = min(seconds[2:]) / min(seconds[:2])
        line(job.name, *pairs, f"{ratio:.1f}×", f"{firsts[0]:.0f}", min(peaks[:2]) >> 20, min(peaks[2:]) >> 20)
