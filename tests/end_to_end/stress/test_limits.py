"""What is past a stated limit is refused by name, under a cap on memory and processor time."""

import json
import math
import os
import struct
import sys
import time
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import onnx
import psutil
import pytest
import zarr
from onnx.helper import make_node

import voxelith as vx
from tests.end_to_end.stress.harness import IS_FULL, Child, only_in_full, scaled
from tests.support.helpers import onnx_model
from voxelith import ir
from voxelith.functional.values import Value
from voxelith.shapes.limits import MOST_AXES, MOST_NODES

pytestmark = pytest.mark.usefixtures("here")

SPARE_BYTES, CPU_SECONDS = 1 << 30, 5  # for each case
X, RELU, MANY = np.ones(1, np.float32), make_node("Relu", ["x"], ["y"]), scaled(1000, 10**5)


def model(nodes, weights=None, shape=(1,)):
    arrays = {name: np.array(array) for name, array in (weights or {}).items()}
    onnx.save(onnx_model(nodes, arrays, shape), "model.onnx")
    return partial(vx.load, "model.onnx")


def symbol(nodes=1, shape=(1,)):
    data = {"op": "null", "name": "data", "attrs": {"__shape__": str(shape)}, "inputs": []}
    chain = [{"op": "relu", "name": f"n{index}", "inputs": [[index, 0, 0]]} for index in range(nodes)]
    Path("net-symbol.json").write_text(json.dumps({"nodes": [data, *chain], "heads": [[nodes, 0, 0]]}))
    return partial(vx.load, "net-symbol.json")


def sparse(name, size, opened=None):
    Path(name).touch()
    os.truncate(name, size)
    return opened or partial(vx.load, name)


def params(*sizes):
    array = struct.pack(f"<Iii{len(sizes)}q3i", 0xF993FAC9, 0, len(sizes), *sizes, 1, 0, 0)
    Path("net-0000.params").write_bytes(struct.pack("<3Q", 0x112, 0, 1) + array)
    return symbol()


def weight(*sizes):
    proto = onnx_model([make_node("Add", ["x", "w"], ["y"])], {"w": X}, (1,))
    proto.graph.initializer[0].dims.extend(sizes)
    onnx.save(proto, "model.onnx")
    return partial(vx.load, "model.onnx")


def ranges(count, length, reader="Concat", **attributes):
    nodes = [make_node("Range", ["zero", "n", "one"], [f"r{index}"]) for index in range(count)]
    last = make_node(reader, ["x"] * (reader != "Concat") + [node.output[0] for node in nodes], ["y"], **attributes)
    return model([*nodes, last], {"zero": 0, "n": length, "one": 1})


def chain(count):
    """Its nodes are not checked one by one, which would take long."""
    y = vx.relu(vx.input("x", (1,)))._value
    for _ in range(count - 1):
        y = ir.Node.typed(y.node.op, [y], [y.type]).outputs[0]
    return partial(vx.Graph, Value(y))


def hdf5(*shape):
    with h5py.File("in.h5", "w") as file:
        file.create_dataset("raw", shape, "u1", chunks=(1,) * len(shape))
    return partial(vx.read_volume, "in.h5")


def store(*shape):
    zarr.create_array("in.zarr", shape=shape, dtype="u1", chunks=(64,) * len(shape))
    return partial(vx.read_volume, "in.zarr")


def prediction(destination, *shape):
    store(*shape)
    graph = vx.Graph(vx.conv(vx.input("x"), np.ones((2, 1, 3, 3, 3), np.float32), padding=1))
    return partial(vx.predict_file, graph, "in.zarr", destination, memory="2GB")


AXES, NODES, SIZES = "axes, and the limit is 64", "nodes, and the limit is 100,000", "2^48 on an axis and 2^56 elements"
# Each prepares its files, and gives the call that must be refused.
CASES = {
    "an input's rank": (lambda: partial(vx.input, "x", [1] * 65), AXES),
    "a reshape's rank": (lambda: partial(vx.reshape, X, [1] * MANY), AXES),
    "a broadcast's rank": (lambda: partial(vx.broadcast_to, X, [1] * MANY), AXES),
    "added axes": (lambda: partial(vx.expand_dims, X, range(MANY)), AXES),
    "a tiling's rank": (lambda: partial(vx.tile, X, [1] * MANY), AXES),
    "a given shape's rank": (lambda: partial(vx.Graph(vx.input("x") + 1).infer_shapes, {"x": [1] * MANY}), AXES),
    "an ONNX input's rank": (lambda: model([RELU], shape=[1] * MANY), AXES),
    "an ONNX weight's rank": (lambda: weight(*[2**40] * MANY), AXES),
    "an ONNX reshape's rank": (lambda: model([make_node("Reshape", ["x", "to"], ["y"])], {"to": [1] * 999}), AXES),
    "a symbol's rank": (lambda: symbol(shape=(1,) * MANY), AXES),
    "an array's rank in a checkpoint": (lambda: params(*[1] * 65), "has 65 axes"),
    "an ONNX model's nodes": (lambda: model([RELU] * (MOST_NODES + 1)), NODES),
    "an ONNX file's bytes": (lambda: sparse("model.onnx", 1 << 35), "limit is 2,147,483,648"),
    "a symbol's bytes": (lambda: sparse("net-symbol.json", 1 << 35), "limit is 67,108,864"),
    "a checkpoint's bytes": (lambda: sparse("net-0000.params", 1 << 35, symbol()), "not enough memory to read"),
    "an ONNX input's axis": (lambda: model([RELU], shape=(1, 2**48 + 1)), SIZES),
    "an ONNX input's elements": (lambda: model([RELU], shape=[2**20] * 3), SIZES),
    "an ONNX result's elements": (lambda: model([make_node("Expand", ["x", "to"], ["y"])], {"to": [2**40] * 2}), SIZES),
    "a symbol's elements": (lambda: symbol(shape=(2**20,) * 3), SIZES),
    "a weight that the file lacks": (lambda: weight(2**31), "is damaged"),
    "an array that the checkpoint lacks": (lambda: params(2**31), "truncated or damaged"),
    "a computed constant": (lambda: ranges(1, 2**40, axis=0), "limit is 67,108,864"),
    "a computed list of sizes": (lambda: ranges(1, 2**20, "Reshape"), "limit is 65,536"),
    "a Zarr array's elements": (lambda: store(2**20, 2**20, 2**20), SIZES),
    "a Zarr array's channels": (lambda: store(2**40, 8, 8, 8), "limit is 65,536"),
    "an HDF5 dataset's elements": (lambda: hdf5(2**20, 2**20, 2**20), SIZES),
    "a run's tiles": (lambda: prediction("out.zarr", *[2**18] * 3), "limit is 16,777,216"),
}
if IS_FULL:
    CASES["a graph's nodes"] = (lambda: chain(MOST_NODES + 1), NODES)
    CASES["a symbol's nodes"] = (lambda: symbol(MOST_NODES), NODES)
    CASES["many computed constants"] = (lambda: ranges(1000, 2**22, axis=0), "limit is 67,108,864")
    CASES["a result that no disk holds"] = (lambda: prediction("out.nii", *[2**16] * 3), "Make room")
    CASES["the tiles along an axis"] = (lambda: prediction("out.zarr", 8, 8, 2**44), "limit is 4,194,304")


def refusals(names):
    """The system ends the process if one takes too long, and refuses it the memory."""
    import resource

    found = {}
    for name in names:
        os.chdir(Path(name).mkdir() or name)
        call, start = CASES[name][0](), time.process_time()
        caps = {
            resource.RLIMIT_AS: psutil.Process().memory_info().vms + SPARE_BYTES,
            resource.RLIMIT_CPU: math.ceil(start) + CPU_SECONDS,
        }
        earlier = {kind: resource.getrlimit(kind) for kind in caps}
        for kind, cap in caps.items():
            resource.setrlimit(kind, (cap, earlier[kind][1]))
        print(name, end=": ", flush=True)
        with pytest.raises(vx.VoxelithError) as refusal:
            call()
        print(f"{time.process_time() - start:.2f} s")
        found[name] = str(refusal.value)
        for kind, limits in earlier.items():
            resource.setrlimit(kind, limits)
        os.chdir("..")
    return found


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
def test_each_is_refused_in_a_short_message():
    messages = Child(refusals, list(CASES)).result()
    assert {name: text[:500] for name, text in messages.items() if CASES[name][1] not in text or len(text) > 500} == {}


def test_the_highest_rank_works(rng):
    x = rng.standard_normal([2, 3, 4] + [1] * (MOST_AXES - 3), np.float32)
    value = vx.input("x", x.shape)
    vx.Graph(vx.relu(vx.transpose(value))).save("model.onnx")
    assert np.array_equal(vx.load("model.onnx")(x), np.maximum(x.T, 0))


def test_a_petavoxel_volume_opens():
    assert store(2**17, 2**17, 2**16)().data[-1:, -1:, -2:].ravel().tolist() == [0, 0]


@only_in_full
def test_the_most_nodes_run():
    assert chain(MOST_NODES)()(X).tolist() == [1]
