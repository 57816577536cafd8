"""Each engine at its best settings, in float32. An engine is imported only when used, so that its memory is its own.

An engine's `prepare` returns a function that computes the output. Whatever the engine can do ahead of time, such as
putting the input into its favourite layout, is done before that and not timed.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

Run = Callable[[], np.ndarray]


def voxelith(model: Path, x: np.ndarray, threads: int) -> Run:
    import voxelith as vx

    return partial(vx.compile(vx.load(model), threads=threads), x)


def pytorch(model: Path, x: np.ndarray, threads: int, channels_last: bool = False) -> Run:
    import onnx
    import torch

    torch.set_num_threads(threads)
    graph = onnx.load(model).graph
    weights = {w.name: torch.tensor(onnx.numpy_helper.to_array(w)) for w in graph.initializer}
    layout = torch.channels_last_3d if channels_last else torch.contiguous_format
    layers = []
    for node in graph.node:
        if node.op_type == "Relu":
            layers.append(torch.relu_)
        else:
            attributes = {a.name: list(a.ints) for a in node.attribute}
            weight, bias = weights[node.input[1]].to(memory_format=layout), weights[node.input[2]]
            geometry = {"padding": attributes["pads"][:3], "dilation": attributes["dilations"]}
            layers.append(partial(torch.conv3d, weight=weight, bias=bias, **geometry))
    tensor = torch.from_numpy(x).to(memory_format=layout)

    @torch.inference_mode()
    def run() -> np.ndarray:
        y = tensor
        for layer in layers:
            y = layer(y)
        return y.numpy()

    return run


def onnx_runtime(model: Path, x: np.ndarray, threads: int) -> Run:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feed)[0]


def openvino(model: Path, x: np.ndarray, threads: int) -> Run:
    sys.modules["openvino_telemetry"] = None  # Importing OpenVINO would report home.
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape(list(x.shape))
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True)[0]


OURS = "Voxelith"
ENGINES = {
    OURS: voxelith,
    "PyTorch": pytorch,
    "PyTorch, channels last": partial(pytorch, channels_last=True),
    "ONNX Runtime": onnx_runtime,
    "OpenVINO": openvino,
}
