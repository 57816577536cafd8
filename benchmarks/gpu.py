"""Voxelith beside PyTorch with cuDNN, on one GPU. Run it as `make bench-gpu`; it makes its own networks and data.

Both engines get the same weights and an input that is already on the GPU. PyTorch runs in cuDNN's benchmark mode, and
its time is that of the faster of its two layouts. So is Voxelith's. Errors are against PyTorch in exact float32.
"""

import argparse
import copy
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch

import voxelith as vx
from benchmarks import cases, survey
from benchmarks.cases import CASES, Case
from benchmarks.tables import heading, line

PRECISIONS = {"float16": (torch.float16, "auto"), "tf32": (torch.float32, "tf32"), "float32": (torch.float32, "auto")}
_LAYOUTS = (torch.contiguous_format, torch.channels_last_3d)
_ROUNDS, _ROUND_SECONDS = 5, 0.02


def seconds(call: Callable[[], object]) -> float:
    """Of one call among several in a row, by the host's clock: the median of some rounds."""

    def mean(count: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / count

    mean(1)
    count = max(int(_ROUND_SECONDS / mean(1)), 1)
    return statistics.median(mean(count) for _ in range(_ROUNDS))


def chosen(words: list[str], seed: int) -> list[Case]:
    """Return the 3-D cases that the words pick. Those of MONAI's networks are left out where it is not installed."""
    lacking = {"FromOnnx"} if find_spec("monai") else {"FromOnnx", "monai", "video_resnet"}
    every_case = [*survey.networks(seed), *survey.layers(seed), *CASES]
    usable = (replace(c, trained=None) for c in every_case if c.maker not in lacking and len(c.shape) == 5)
    return [case for case in usable if not words or any(word in f"{case.name} {case.group}" for word in words)]


def module_of(case: Case) -> torch.nn.Module:
    """With weights that keep the signal's size, so that an error in an early layer shows at the end."""
    module = case.module()
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv3d | torch.nn.ConvTranspose3d):
            torch.nn.init.kaiming_normal_(layer.weight)
    return module.requires_grad_(False).cuda()


def graph_of(module: torch.nn.Module, x: torch.Tensor) -> vx.Graph:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (x,), path := Path(folder) / "model.onnx", dynamo=False)
        return vx.load(path)


def error(y: torch.Tensor, exact: torch.Tensor) -> float:
    return float(torch.linalg.vector_norm(y - exact) / torch.linalg.vector_norm(exact))


def use_cudnn(benchmark: bool, tf32: bool) -> None:
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = benchmark, tf32
    torch.backends.cuda.matmul.allow_tf32 = tf32


def measure(case: Case, precisions: list[str]) -> None:
    original, data = module_of(case), torch.tensor(case.input(), device="cuda")
    use_cudnn(benchmark=False, tf32=False)
    exact = original(data)
    for precision in precisions:
        dtype, algorithm = PRECISIONS[precision]
        module, x = copy.deepcopy(original).to(dtype), data.to(dtype)
        use_cudnn(benchmark=False, tf32=algorithm == "tf32")
        run, ours, theirs = vx.compile(graph_of(module, x), device="cuda", algorithm=algorithm), [], []
        use_cudnn(benchmark=True, tf32=algorithm == "tf32")
        for layout in _LAYOUTS:
            module, x = module.to(memory_format=layout), torch.empty_like(x, memory_format=layout).copy_(x)
            ours.append(seconds(lambda run=run, x=x: run(x)))
            theirs.append(seconds(lambda module=module, x=x: module(x)))
        times = (f"{1e3 * min(each):.3g}" for each in (ours, theirs))
        errors = (f"{error(engine(x), exact):.0e}" for engine in (run, module))
        line(case.name, precision, *times, f"{min(theirs) / min(ours):.2f}×", *errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help=f"rows whose names or groups contain one, such as {cases.DEPTHWISE}")
    parser.add_argument("--precision", choices=PRECISIONS, action="append", help="by default, all")
    parser.add_argument("--seed", type=int, default=0, help="draws every size that is not fixed")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}\n")
    heading("Case", "Precision", "Voxelith, ms", "PyTorch, ms", "Speed", "Voxelith's error", "PyTorch's")
    for case in chosen(options.words, options.seed):
        measure(case, options.precision or list(PRECISIONS))


if __name__ == "__main__":
    main()
