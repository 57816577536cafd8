"""What lies around an ONNX model's nodes: the names of subgraphs, local functions, and weights behind links."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest

import voxelith as vx
from tests.support.helpers import normal, small_network
from tests.support.systems import make_link
from voxelith.formats import onnx as backend
from voxelith.inference.digests import digest_model

X = np.float32([-2, -0.5, 1, 3])


def parsed(body, functions=""):
    """A model from x to y in ONNX's text format, with the conditions `yes` and `no`."""
    header = '<ir_version: 10, opset_import: ["" : 18, "local" : 1]>'
    graph = "net (float[4] x) => (float[4] y) <bool yes = {1}, bool no = {0}>"
    return onnx.parser.parse_model(f"{header} {graph} {{ {body} }} {functions}")


def choice(result, condition, then, otherwise="t = Neg(x)", weights="", output="t"):
    then_branch = f"then_branch = a () => (float[4] {output}) {weights} {{ {then} }}"
    return f"{result} = If({condition}) <{then_branch}, else_branch = b () => (float[4] t) {{ {otherwise} }}>\n"


def function(signature, body, opset=18):
    return f'<domain: "local", opset_import: ["" : {opset}, "local" : 1]> {signature} {{ {body} }}\n'


@pytest.fixture
def load(tmp_path):
    def save_and_load(model, **options):
        onnx.save(model, tmp_path / "model.onnx")
        return vx.load(tmp_path / "model.onnx", **options)

    return save_and_load


def weights(*numbers):
    return f"<float[4] w = {{{', '.join(map(str, numbers))}}}>"


SCOPES = {
    "siblings": (choice("p", "yes", "t = Relu(x)") + choice("q", "no", "t = Abs(x)") + "y = Add(p, q)", X.clip(0) - X),
    "a chain": (choice("p", "yes", "t = Neg(x)") + choice("y", "yes", "t = Relu(p)"), (-X).clip(0)),
    "nested": (
        choice(
            "p",
            "yes",
            choice("u", "yes", "t = Relu(x)") + choice("v", "no", "t = Abs(x)") + "s = Add(u, v)",
            output="s",
        )
        + choice("y", "yes", choice("u", "yes", "t = Mul(p, x)") + "t = Neg(u)"),
        -(X.clip(0) - X) * X,
    ),
    "weights": (
        choice("p", "yes", "t = Mul(x, w)", weights=weights(1, 2, 3, 4))
        + choice("y", "yes", "t = Add(p, w)", weights=weights(5, 6, 7, 8)),
        X * [1, 2, 3, 4] + [5, 6, 7, 8],
    ),
    "weights that hide an outer name": (
        "w = Abs(x)\n" + choice("p", "yes", "t = Mul(x, w)", weights=weights(1, 2, 3, 4)) + "y = Add(p, w)",
        X * [1, 2, 3, 4] + abs(X),
    ),
    "a name that the outer graph takes later": (
        choice("p", "yes", "t = Abs(x)") + "t = Neg(p)\n y = Add(t, x)",
        X - abs(X),
    ),
    "the output's name": (choice("p", "yes", "y = Abs(x)", output="y") + "y = Neg(p)", -abs(X)),
}


@pytest.mark.parametrize("any_size", [False, True])
@pytest.mark.parametrize(("body", "want"), SCOPES.values(), ids=SCOPES)
def test_a_subgraphs_names_are_its_own(load, tmp_path, body, want, any_size):
    onnx.checker.check_model(model := parsed(body))
    graph = load(model, any_size=any_size)
    graph.save(tmp_path / "saved.onnx")
    for run in (graph, vx.load(tmp_path / "saved.onnx")):
        np.testing.assert_array_equal(run(X), want)


def test_a_branchs_weights_keep_their_name_where_it_is_free(load):
    assert next(iter(load(parsed(SCOPES["weights"][0])).parameters)) == "w"


def test_a_branch_may_give_an_outer_value_that_a_later_node_computes(load):
    np.testing.assert_array_equal(load(parsed(choice("y", "yes", "", output="p") + "p = Abs(x)"))(X), abs(X))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (choice("p", "yes", "t = Abs(x)") + "y = Add(p, t)", "nothing computes 't'"),
        (choice("p", "yes", "s = Abs(x) t = Neg(s)") + choice("y", "yes", "t = Add(s, p)"), "nothing computes 's'"),
        ("t = Abs(x)\n" + choice("p", "yes", "t = Relu(x)") + "y = Add(p, t)", "'t' is defined twice"),
        (choice("y", "yes", "t = Abs(x) t = Neg(x)"), "'t' is defined twice"),
    ],
)
def test_names_out_of_their_scope_are_refused(load, body, words):
    with pytest.raises(vx.ModelError, match=words):
        load(parsed(body))


LEAKY = function("Leaky <slope: float = 0.25> (a) => (b)", "t = LeakyRelu <alpha: float = @slope> (a) b = Add(t, a)")
FUNCTIONS = {
    "called twice": ("t = local.Leaky <slope = 0.5> (x) y = local.Leaky <slope = 2.0> (t)", LEAKY),
    "a default": ("y = local.Leaky(x)", LEAKY),
    "nested, with a default": (
        "y = local.Twice(x)",
        LEAKY + function("Twice (x) => (y)", "t = local.Leaky(x) y = local.Leaky(t)"),
    ),
    "passed on": (
        "t = local.Outer <k = 0.5> (x) y = local.Outer(t)",
        LEAKY + function("Outer <k> (x) => (y)", "y = local.Leaky <slope: float = @k> (x)"),
    ),
    "with a branch": (
        "p = local.Pick(x, no) y = local.Pick(p, yes)",
        function("Pick (x, c) => (y)", choice("y", "c", "t = Relu(x)")),
    ),
    "in a branch": (choice("y", "yes", "t = local.Leaky <slope = 0.5> (x)"), LEAKY),
    "an input left out": ("y = local.Bound(x)", function("Bound (a, low) => (b)", "b = Clip(a, low)")),
    "another opset": ("y = local.Old(x)", function("Old (a) => (b)", "b = Relu(a)", opset=17)),
}


@pytest.mark.parametrize(("body", "functions"), FUNCTIONS.values(), ids=FUNCTIONS)
def test_local_functions(load, body, functions):
    model = parsed(body, functions)
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": X})
    np.testing.assert_array_equal(load(model)(X), want)
    assert backend.is_compatible(model) and np.array_equal(backend.run_model(model, [X])[0], want)


@pytest.mark.parametrize(
    ("functions", "words"),
    [
        (function("F0 (a) => (b)", "b = local.F1(a)") + function("F1 (a) => (b)", "b = local.F0(a)"), "calls itself"),
        (
            "".join(function(f"F{n} (a) => (b)", f"t = local.F{n + 1}(a) b = local.F{n + 1}(t)") for n in range(20)),
            "nodes, and the limit is",
        ),
        (function("F0 (a) => (b)", "b = Sin(a)"), "lacks: Sin"),
        (function("F0 (a) => (b)", "b = Softmax(a)", opset=11), "Softmax is defined differently"),
    ],
    ids=["recursive", "huge", "unknown operator", "old operator"],
)
def test_functions_that_cannot_be_read(load, functions, words):
    with pytest.raises(vx.ModelError, match=words):
        load(parsed("y = local.F0(x)", functions))


def into_blobs(snapshot):
    """As in Hugging Face's cache, each file becomes a link to one with a meaningless name. Returns their folder."""
    (blobs := snapshot.parent / "blobs").mkdir()
    for number, file in enumerate(sorted(path for path in snapshot.rglob("*") if path.is_file())):
        make_link(file, file.rename(blobs / f"{number:040x}"))
    return blobs


@pytest.fixture
def cached(rng, tmp_path):
    """The path of a model that is a link, as its weights are, with an input and the result for that."""
    (path := tmp_path / "snapshot" / "model.onnx").parent.mkdir()
    (path.parent / "data").mkdir()
    onnx.save(small_network(rng), path, save_as_external_data=True, size_threshold=0, location="data/weights")
    want = vx.load(path)(x := normal(rng, 1, 1, 4, 5, 6))
    into_blobs(path.parent)
    return path, x, want


def test_weights_may_be_links_into_the_folder_where_the_model_really_lies(cached, tmp_path):
    path, x, want = cached
    make_link(tmp_path / "alias", path.parent)
    for name in (path, tmp_path / "alias" / path.name):
        np.testing.assert_array_equal(vx.load(name)(x), want)


@pytest.mark.parametrize("plain", ["data/weights", "model.onnx"])
def test_only_the_model_or_only_its_weights_is_a_link(cached, plain):
    path, x, want = cached
    (path.parent / plain).resolve().replace(path.parent / plain)
    if plain == "model.onnx":
        with pytest.raises(vx.ModelError, match="outside the folder where the model really lies"):
            vx.load(path)
    else:
        np.testing.assert_array_equal(vx.load(path)(x), want)


@pytest.mark.parametrize("place", ["outside", "blobs-2/weights", "snapshot/weights"])
def test_a_blob_that_links_further_is_refused(cached, tmp_path, place):
    blob = (cached[0].parent / "data/weights").resolve()
    (tmp_path / place).parent.mkdir(exist_ok=True)
    make_link(blob, blob.rename(tmp_path / place))
    with pytest.raises(vx.ModelError, match="outside the folder where the model really lies"):
        vx.load(cached[0])


@pytest.mark.parametrize("target", ["absent", "loop"])
def test_a_broken_link_is_refused(cached, target):
    (blob := (cached[0].parent / "data/weights").resolve()).unlink()
    make_link(blob, blob if target == "loop" else target)
    with pytest.raises(vx.ModelError, match="external data"):
        vx.load(cached[0])


def test_the_digest_covers_linked_weights(cached):
    path, _, _ = cached
    before = digest_model([path], vx.load(path))
    with (path.parent / "data/weights").open("r+b") as file:
        file.write(bytes(4))
    assert digest_model([path], vx.load(path)) != before


def test_a_linked_symbol_finds_the_params_beside_it(tmp_path):
    checkpoints = Path(__file__).parents[1] / "conformance/checkpoints"
    (snapshot := tmp_path / "snapshot").mkdir()
    for file in checkpoints.glob("unet3d-*"):
        shutil.copy(file, snapshot)
    into_blobs(snapshot)
    got, want = (vx.load(folder / "unet3d-symbol.json").parameters for folder in (snapshot, checkpoints))
    assert list(got) == list(want) != [] and all(np.array_equal(got[name], want[name]) for name in want)
