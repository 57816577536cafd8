"""What a user would write with ONNX Runtime or OpenVINO, to get from a NIfTI scan to a NIfTI file of labels."""

import sys

import nibabel
import numpy as np

engine, model, source, destination, threads = sys.argv[1:]
scan = nibabel.load(source)
x = scan.get_fdata(dtype=np.float32)
x = np.ascontiguousarray((x - x.min()) / np.ptp(x))[None, None]

if engine == "ONNX Runtime":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = int(threads)
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    scores = session.run(None, {session.get_inputs()[0].name: x})[0][0]
else:
    sys.modules["openvino_telemetry"] = None  # Importing OpenVINO would report home.
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    network.reshape(list(x.shape))
    settings = {"INFERENCE_NUM_THREADS": int(threads), "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    scores = request.infer([x], share_inputs=True, share_outputs=True)[0][0]

nibabel.save(nibabel.Nifti1Image(scores.argmax(0).astype(np.uint8), scan.affine), destination)
