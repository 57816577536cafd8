"""Accelerated PyTorch modules beside PyTorch itself, eager and under Inductor, in both of its layouts."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from typing import Any

from benchmarks import survey
from benchmarks.cases import NETWORKS, Case, layer
from benchmarks.tables import heading, line
from benchmarks.worker import in_new_process, new_process, peak_bytes

_PEERS = list(product(("eager", "Inductor"), (False, True)))


@dataclass(frozen=True)
class Job:
    """`work` is "inference", "gradients" (by the input too), or "step": cross-entropy, its gradients and SGD."""

    name: str
    case: Case
    work: str


_MESHNET = {"channels": 21, "dilations": (1, 2, 2, 4, 4, 8, 8, 16), "classes": 3}
_NNUNET = Job("bridge-step-nnU-Net-2of64", Case(NETWORKS, "", (2, 1, 64, 64, 64), "NnUNet"), "step")
JOBS = [
    Job("bridge-nnU-Net-128", Case(NETWORKS, "", (1, 1, 128, 128, 128), "NnUNet"), "inference"),
    _NNUNET,
    Job("bridge-step-meshnet21-96", Case(NETWORKS, "", (1, 1, 96, 96, 96), "meshnet", _MESHNET), "step"),
    Job("bridge-gradients-64to64-64-g64", layer("", 64, 64, 64, groups=64), "gradients"),
]

_run: Callable[[], object]


def survey_jobs(seed: int) -> list[Job]:
    return [Job(case.name, case, "step") for case in survey.training_networks(seed)]


def _loss(scores: Any, labels: Any) -> Any:
    """Cross-entropy. A network with deep supervision also gives coarser scores, which get every few voxels' labels."""
    from torch.nn.functional import cross_entropy

    def term(y: Any) -> Any:
        steps = (slice(None, None, n // m) for n, m in zip(labels.shape[1:], y.shape[2:], strict=True))
        return cross_entropy(y, labels[:, *steps])

    return sum(map(term, scores if isinstance(scores, list) else [scores]))


def _prepare(job: Job, engine: str, channels_last: bool, threads: int) -> None:
    global _run
    import torch

    torch.set_num_threads(threads)
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    module = job.case.module().to(memory_format=layout).train(job.work != "inference")
    x = torch.from_numpy(job.case.input()).to(memory_format=layout)
    optimiser, labels = torch.optim.SGD(module.parameters(), 0.01, 0.9), torch.randint(2, x[:, 0].shape)
    if engine == "Voxelith":
        from voxelith.torch import accelerate

        module = accelerate(module)
    elif engine == "Inductor":
        module = torch.compile(module, dynamic=False, options={"freezing": job.work == "inference"})

    def step() -> None:
        optimiser.zero_grad()
        _loss(module(x), labels).backward()
        optimiser.step()

    if job.work == "gradients":
        dy = torch.rand_like(x.requires_grad_())
        _run = lambda: torch.autograd.grad(module(x), [x, *module.parameters()], dy)  # noqa: E731
    else:
        _run = step if job.work == "step" else torch.no_grad()(lambda: module(x))


def _seconds() -> float:
    start = time.perf_counter()
    _run()
    return time.perf_counter() - start


def _first_call(*arguments: Any) -> float:
    _prepare(*arguments)
    return _seconds()


def _measure(job: Job, threads: int, rounds: int) -> tuple[list[float], list[int]]:
    """Return the median seconds and the peak MiB of Voxelith and of each peer. Their processes take turns."""
    with ExitStack() as stack:
        processes = []
        for run in [("Voxelith", False), *_PEERS]:
            processes.append(stack.enter_context(new_process()))
            processes[-1].submit(_first_call, job, *run, threads).result()
        times = [[process.submit(_seconds).result() for process in processes] for _ in range(rounds)]
        peaks = [process.submit(peak_bytes).result() >> 20 for process in processes]
    return list(map(statistics.median, zip(*times, strict=True))), peaks


def report(jobs: list[Job], threads: int, rounds: int) -> None:
    print("\nSeconds, for PyTorch with the channels first / last. Its memory is the least of its four runs.\n")
    heading("case", "Voxelith", "eager", "Inductor", "speed-up", "peak MiB", "PyTorch's")
    ratios = []
    for job in jobs:
        (ours, *theirs), (peak, *peaks) = _measure(job, threads, rounds)
        pairs = (f"{first:.3g} / {last:.3g}" for first, last in (theirs[:2], theirs[2:]))
        ratios.append(min(theirs) / ours)
        line(job.name, f"{ours:.3g}", *pairs, f"{ratios[-1]:.2f}×", peak, min(peaks))
    print(f"\nThe geometric mean of the speed-ups is {statistics.geometric_mean(ratios):.2f}×.")


def report_first_step(threads: int) -> None:
    """Each first step is in a new process. Voxelith's caches are empty for its first, and then hold what that left."""
    print("\nSeconds for the first step of nnU-Net on 2 × 64³:\n")
    heading("Voxelith, empty caches", "warm caches", "eager", "eager, channels last")
    with tempfile.TemporaryDirectory() as caches:
        runs = [("Voxelith", False)] * 2 + _PEERS[:2]
        line(*(f"{in_new_process(_first_step, caches, _NNUNET, *run, threads):.1f}" for run in runs))


def _first_step(caches: str, *arguments: Any) -> float:
    os.environ["VOXELITH_CACHE_DIR"] = caches
    return _first_call(*arguments)


def report_gradients(seed: int, threads: int) -> None:
    print(
        "\nWhat `explain` shows, and the distance of all gradients together from those in float64, over their size:\n"
    )
    heading("case", "regions", "left in PyTorch", "Voxelith's error", "PyTorch's", "ratio")
    for case in survey.training_networks(seed):
        regions, left, ours, theirs = in_new_process(_gradient_errors, case, threads)
        line(case.name, regions, left, f"{ours:.1e}", f"{theirs:.1e}", f"{ours / theirs:.1f}")


def _gradient_errors(case: Case, threads: int) -> tuple[int, int, float, float]:
    import torch

    from voxelith.torch import accelerate, explain

    torch.set_num_threads(threads)
    module, x = case.module().train(), torch.from_numpy(case.input())
    labels, fast = torch.randint(2, x[:, 0].shape), accelerate(module)

    def gradients(module: Any, x: Any) -> Any:
        torch.manual_seed(0)  # for dropout
        parts = torch.autograd.grad(_loss(module(x), labels), list(module.parameters()), materialize_grads=True)
        return torch.cat([part.flatten() for part in parts])

    found, coverage = [gradients(each, x) for each in (fast, module)], explain(fast, x)
    exact = gradients(module.double(), x.double())
    ours, theirs = (float((each - exact).norm() / exact.norm()) for each in found)
    return coverage.regions, len(coverage.left), ours, theirs
