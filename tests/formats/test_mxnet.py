"""MXNet's checkpoints and its shape inference, as it recorded them; and files that are old, odd or damaged."""

import json
import shutil
import struct
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F

import voxelith as vx
from tests.support.helpers import normal

FOLDER = Path(__file__).parents[1] / "conformance"
SHAPES = json.loads((FOLDER / "shapes.json").read_text())
OPS = [case for case in json.loads((FOLDER / "ops.json").read_text()) if "mxnet" in case["source"]]
CHECKPOINTS = ["dilated_conv3d", "resnet2d", "unet3d"]


def symbol(op, attributes, inputs=("data",), outputs=1, version=10901):
    nodes = [{"op": "null", "name": name, "inputs": []} for name in inputs]
    links = [[index, 0, 0] for index in range(len(inputs))]
    nodes.append({"op": op, "name": "op", "attrs": {key: str(n) for key, n in attributes.items()}, "inputs": links})
    heads = [[len(inputs), index, 0] for index in range(outputs)]
    return {"nodes": nodes, "heads": heads, "attrs": {"mxnet_version": ["int", version]}}


def params(arrays, version=2):
    def record(array):
        magic = [b"", *(struct.pack("<I", 0xF993FAC7 + n) + b"\0" * 4 * (n > 1) for n in (1, 2, 3))][version]
        shape = struct.pack(f"<i{array.ndim}{'q' if version else 'I'}", array.ndim, *array.shape)
        return (
            magic + shape + struct.pack("<3i", 2, 5, ["float32", "float64"].index(array.dtype.name)) + array.tobytes()
        )

    names = (struct.pack("<Q", len(name)) + name.encode() for name in arrays)
    count = struct.pack("<Q", len(arrays))
    return struct.pack("<QQ", 0x112, 0) + count + b"".join(map(record, arrays.values())) + count + b"".join(names)


@pytest.fixture
def load(tmp_path):
    def write_and_load(content, **options):
        (tmp_path / "net-symbol.json").write_text(json.dumps(content))
        return vx.load(tmp_path / "net-symbol.json", **options)

    return write_and_load


def assert_close(got, want):
    assert got.shape == want.shape
    assert np.abs(got - want).max() <= 1e-4 * max(1, np.abs(want).max())


@pytest.mark.parametrize("case", SHAPES, ids=lambda case: case["id"])
def test_shape_inference(load, case):
    if case["id"].endswith("_large_dimension"):
        want = (1, 1, 2**30) if "pooling" in case["id"] else (1, 1, 3, 3)
        assert load(case["symbol"]).infer_shapes(case["given"]).outputs == [want]
    elif case["error"]:
        with pytest.raises(vx.ShapeError):
            load(case["symbol"]).infer_shapes(case["given"])
    else:
        graph = load(case["symbol"])
        assert {x.name for x in graph.inputs} == {*case["arguments"], *case["aux"]}
        shapes, witness = graph.infer_shapes(case["given"]), case["witness"]
        named = (
            (shapes[name], case[kind][name], witness[kind][name])
            for kind in ("arguments", "aux")
            for name in case[kind]
        )
        for ours, least, truth in [*named, *zip(shapes.outputs, case["outputs"], witness["outputs"], strict=True)]:
            assert ours is not None or least is None
            for size, known, real in zip(ours, least or [None] * len(truth), truth, strict=True) if ours else ():
                assert size == real or size is known is None


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_and_its_conversion(name, tmp_path):
    graph = vx.load(FOLDER / "checkpoints" / f"{name}-symbol.json")
    assert [x.name for x in graph.inputs] == ["data"]
    with np.load(FOLDER / "checkpoints" / f"{name}.npz") as stored:
        x, want = stored["input/data"], stored[f"output/{graph.outputs[0].name}"]
    assert_close(graph(x), want)
    assert graph.state and all("moving_" in key or "running_" in key for key in graph.state)
    graph.save(tmp_path / "net.onnx")
    assert_close(vx.load(tmp_path / "net.onnx")(x), want)
    assert_close(onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"data": x})[0], want)


@pytest.mark.parametrize("case", OPS, ids=lambda case: case["id"])
def test_recorded_operator(load, case):
    with np.load(FOLDER / "ops.npz") as stored:
        inputs = [stored[f"{case['id']}/in{index}"] for index in range(len(case["inputs"]))]
        want = stored[f"{case['id']}/out0"]
    graph = load(symbol(case["op"], case["attrs"], case["inputs"], version=20000 if " 2." in case["source"] else 10901))
    assert_close(vx.compile(graph, training=case["mode"] == "train")(*inputs), want)


X, Y = (2, 4, 5, 6), (2, 4, 3, 3)


@pytest.mark.parametrize(
    ("op", "attributes", "shapes", "theirs"),
    [
        ("LeakyReLU", {}, [X], lambda x: F.leaky_relu(x, 0.25)),
        ("LeakyReLU", {"act_type": "elu"}, [X], lambda x: F.elu(x, 0.25)),
        ("LeakyReLU", {"act_type": "selu"}, [X], F.selu),
        ("LeakyReLU", {"act_type": "prelu"}, [X, (4,)], F.prelu),
        ("Activation", {"act_type": "softrelu"}, [X], F.softplus),
        ("_rminus_scalar", {"scalar": "2.5"}, [X], lambda x: 2.5 - x),
        ("broadcast_mul", {}, [X, (1, 4, 1, 1)], torch.mul),
        ("add_n", {"num_args": 3}, [X, X, X], lambda *x: sum(x)),
        ("clip", {"a_min": 0, "a_max": 1}, [X], lambda x: x.clip(0, 1)),
        ("mean", {"axis": "(0, 1)", "exclude": True}, [X], lambda x: x.mean((2, 3))),
        ("softmax", {"axis": 1, "temperature": 2}, [X], lambda x: (x / 2).softmax(1)),
        ("UpSampling", {"scale": 2, "sample_type": "nearest"}, [X], lambda x: F.interpolate(x, scale_factor=2)),
        (
            "UpSampling",
            {"scale": 3, "sample_type": "bilinear", "num_filter": 4},
            [X, (4, 1, 5, 5)],
            lambda x, w: F.conv_transpose2d(x, w, stride=3, padding=1, groups=4),
        ),
        (
            "Convolution",
            {"kernel": "(2L, 3L)", "num_filter": 3, "no_bias": 1, "layout": "NHWC", "cudnn_tune": "off"},
            [X, (3, 2, 3, 6)],
            lambda x, w: F.conv2d(x.movedim(-1, 1), w.movedim(-1, 1)).movedim(1, -1),
        ),
        ("Crop", {"num_args": 2, "center_crop": True}, [X, Y], lambda x, _: x[..., 1:4, 1:4]),
        ("Crop", {"h_w": (2, 3), "offset": (0, 2)}, [X], lambda x: x[..., :2, 2:5]),
        (
            "Pad",
            {"mode": "edge", "pad_width": (0, 0, 0, 0, 1, 2, 3, 0)},
            [X],
            lambda x: F.pad(x, (3, 0, 1, 2), "replicate"),
        ),
        ("slice", {"begin": "(None, 1)", "end": "(None, -1)", "step": "()"}, [X], lambda x: x[:, 1:-1]),
        ("slice_axis", {"axis": 2, "begin": 2, "end": None}, [X], lambda x: x[:, :, 2:]),
        ("SliceChannel", {"num_outputs": 4, "squeeze_axis": 1}, [X], lambda x: x[:, 0]),
        ("SwapAxis", {"dim1": 1, "dim2": 3}, [X], lambda x: x.transpose(1, 3)),
        ("Reshape", {"shape": (0, -1, 0)}, [X], lambda x: x.reshape(2, 12, 5, 2).reshape(2, 24, 5)),
        ("Reshape", {"shape": (0, -4, -1, 2, -2)}, [X], lambda x: x.reshape(2, 2, 2, 5, 6)),
        ("Reshape", {"shape": (-3, -3)}, [X], lambda x: x.reshape(8, 30)),
        ("Reshape", {"shape": (-1, 0), "reverse": True}, [X], lambda x: x.reshape(40, 6)),
        ("FullyConnected", {"num_hidden": 3, "flatten": False}, [X, (3, 6), (3,)], F.linear),
        ("SoftmaxActivation", {}, [X], lambda x: x.flatten(1).softmax(1).reshape(X)),
    ],
)
def test_the_operators_around_them(rng, load, op, attributes, shapes, theirs):
    arrays = [normal(rng, *shape) for shape in shapes]
    content = symbol(op, attributes, [f"x{index}" for index in range(len(shapes))])
    content["nodes"][0]["attrs"] = {"__shape__": "(0, 0, 0, 0)"}
    graph = load(content)
    assert_close(graph(*arrays), theirs(*map(torch.tensor, arrays)).numpy())


SUM = symbol("elemwise_add", {}, ("data", "offset"))


def test_the_latest_epoch_is_found_or_one_is_named(load, tmp_path):
    zero = np.zeros(2, np.float32)
    assert [x.name for x in load(SUM).inputs] == ["data", "offset"]
    for name, epoch in [("net-0002", 2), ("net-10000", 10000), ("net-9999", 9999), ("network-20000", 0)]:
        (tmp_path / f"{name}.params").write_bytes(params({"arg:offset": zero + epoch}))
    assert load(SUM)(zero)[0] == 10000
    assert load(SUM, params=tmp_path / "net-0002.params")(zero)[0] == 2


@pytest.mark.parametrize("version", range(4))
def test_every_version_of_the_array_record(load, tmp_path, version):
    offset = np.arange(6.0).reshape(2, 3)
    (tmp_path / "net-0000.params").write_bytes(params({"offset": offset, "aux:other": offset[0]}, version))
    assert np.array_equal(load(SUM).parameters["offset"], offset)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_symbol_as_an_editor_saves_it(tmp_path, encoding):
    (tmp_path / "net.json").write_text(json.dumps(SUM, indent=2), encoding, newline="\r\n")
    assert len(vx.load(tmp_path / "net.json").inputs) == 2


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ([], "not an MXNet symbol"),
        (SUM | {"heads": [[7, 0, 0]]}, "node 7"),
        (SUM | {"heads": [[2, 1, 0]]}, "output 1"),
        (SUM | {"nodes": [{"op": "relu", "name": "a", "inputs": [[0, 0, 0]]}]}, "cycle"),
        (symbol("RNN", {}), "lacks: RNN"),
        (symbol("relu", {"new_option": 3}), "lacks its new_option=3"),
        (symbol("Pooling", {"kernel": "__import__('os').abort()"}), "kernel cannot be"),
        (symbol("Convolution", {"kernel": (3, 3), "num_filter": 2}), "takes 3 input"),
        (symbol("SliceChannel", {"num_outputs": 2**40}), "at most"),
    ],
)
def test_bad_symbols(load, content, words):
    with pytest.raises(vx.ModelError, match=words):
        load(content)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:-3], "truncated"),
        (lambda data: data + b"\0", "after its last name"),
        (lambda data: b"\x80\x04" + data[2:], "not an MXNet .params file"),
        (lambda data: data[:16] + struct.pack("<Q", 2**60) + data[24:], "net-0000"),
        (lambda data: data[:36] + struct.pack("<q", 2**60) + data[44:], "bytes should follow"),
        (lambda data: data[:28] + b"\1" + data[29:], "sparse"),
        (lambda data: data.replace(b"offset", b"onset_"), "none of the arrays"),
    ],
)
def test_bad_params(load, tmp_path, damage, words):
    (tmp_path / "net-0000.params").write_bytes(damage(params({"arg:offset": np.zeros(2)})))
    with pytest.raises(vx.ModelError, match=words):
        load(SUM)


def test_fuzzed_params_load_or_are_refused(rng, tmp_path, rounds):
    path = Path(shutil.copy(FOLDER / "checkpoints/dilated_conv3d-symbol.json", tmp_path))
    whole, refused = (FOLDER / "checkpoints/dilated_conv3d-0000.params").read_bytes(), 0
    for _ in range(rounds(400)):
        changed = bytearray(whole[: len(whole) if rng.random() < 0.8 else rng.integers(len(whole))] or b"0")
        for at in rng.integers(len(changed), size=rng.integers(1, 4)):
            changed[at] = rng.choice([0, 1, 127, 255, rng.integers(256)])
        (tmp_path / "dilated_conv3d-0000.params").write_bytes(changed)
        try:
            vx.load(path)
        except vx.ModelError:
            refused += 1
    assert refused > rounds(400) / 3


def test_fuzzed_symbols_load_or_are_refused(rng, load, rounds):
    oddities = [
        None,
        -1,
        0,
        2**70,
        1e999,
        "",
        "-1",
        "0",
        "nan",
        "(0,)",
        "(None,)",
        f"({2**47},)",
        "\x1b[2J",
        [],
        {},
        [[]],
    ]
    loaded = 0
    for _ in range(rounds(600)):
        content = json.loads(json.dumps(SHAPES[rng.integers(len(SHAPES))]["symbol"]))
        places, stack = [], [content]
        while stack:
            holder = stack.pop()
            keys = list(holder) if isinstance(holder, dict) else range(len(holder))
            places += [(holder, key) for key in keys]
            stack += [holder[key] for key in keys if isinstance(holder[key], dict | list)]
        (holder, key), (other, other_key) = (places[at] for at in rng.integers(len(places), size=2))
        holder[key] = json.loads(json.dumps([*oddities, *[other[other_key]] * 8][rng.integers(len(oddities) + 8)]))
        with suppress(vx.ModelError):
            assert "\x1b" not in str(load(content))
            loaded += 1
    assert 0 < loaded < rounds(600)


@pytest.mark.parametrize("link", [[0.0, 0, 0], ["0", 0], [None, 0], [0], 0])
def test_a_link_must_be_whole_numbers(load, link):
    with pytest.raises(vx.ModelError, match="whole numbers of a node"):
        load(symbol("relu", {}) | {"heads": [link]})


@pytest.mark.parametrize("node", [{"op": "null"}, {"name": "data"}, None])
def test_a_node_needs_an_op_and_a_name(load, node):
    with pytest.raises(vx.ModelError, match="node 0 needs an op and a name"):
        load({"nodes": [node], "heads": [[0, 0, 0]]})


def test_an_excluded_axis_must_exist(load):
    content = symbol("sum", {"axis": (3,), "exclude": True})
    content["nodes"][0]["attrs"] = {"__shape__": "(2, 3)"}
    with pytest.raises(vx.ModelError, match="its input has 2"):
        load(content)
