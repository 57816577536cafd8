"""Each engine at its best settings, in float32 unless its name says otherwise.

An engine is imported only when used, so that its memory is its own.
Its `prepare` returns a function that computes the output. Whatever the engine can do ahead of time, such as
putting the input into its favourite layout, is done before that and not timed.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.cases import Case

Run = Callable[[], np.ndarray]


def voxelith(case: Case, model: Path, threads: int, precision: str = "exact") -> Run:
    import voxelith as vx

    return partial(vx.compile(vx.load(model), threads=threads, precision=precision), case.input())


def pytorch(case: Case, model: Path, threads: int, channels_last: bool = False) -> Run:
    import torch

    torch.set_num_threads(threads)
    last = torch.channels_last_3d if len(case.shape) == 5 else torch.channels_last
    layout = last if channels_last else torch.contiguous_format
    module, x = case.module().to(memory_format=layout), torch.from_numpy(case.input()).to(memory_format=layout)
    return torch.inference_mode()(lambda: module(x).numpy())


def onnx_runtime(case: Case, model: Path, threads: int) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: case.input()}
    return lambda: session.run(None, feed)[0]


def _openvino_core():
    sys.modules["openvino_telemetry"] = None  # Importing OpenVINO would report home.
    import openvino

    return openvino.Core()


def has_bfloat16() -> bool:
    return "BF16" in _openvino_core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def openvino(case: Case, model: Path, threads: int, precision: str = "f32") -> Run:
    core, x = _openvino_core(), case.input()
    network = core.read_model(model)
    network.reshape(list(x.shape))
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision, "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


OURS, HALF, BFLOAT16 = "Voxelith", "Voxelith, half", "OpenVINO, bfloat16"
ENGINES = {
    OURS: voxelith,
    "PyTorch": pytorch,
    "PyTorch, channels last": partial(pytorch, channels_last=True),
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
}
IN_16_BITS = {HALF: partial(voxelith, precision="half"), BFLOAT16: partial(openvino, precision="bf16")}
