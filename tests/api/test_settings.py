"""Output rules, and models that carry their settings."""

import hashlib
import json
from pathlib import Path

import nrrd
import numpy as np
import onnx
import pytest
import SimpleITK
import zarr
from scipy.special import expit, softmax

import voxelith as vx
from tests.support.helpers import normal
from tests.support.scans import SHEARED, load, save_nifti, voxelith
from tests.support.small_networks import dilated
from voxelith.volumes import preview

pytestmark = pytest.mark.usefixtures("here")

FLAGS = "--orient LIA --spacing 1.5 --size 12,14,16 --scale percentile:2,98,clip --axes kji --window 8 --overlap 0.5"
NAMES = ["background", 'Größe, "left" \\n {0} %s <b>&', "=1+1 := 脳 [red]"]


def passing(channels, ending=lambda y: y):
    return vx.Graph(ending(vx.input("x", (1, channels, None, None, None), "float32") * 1))


@pytest.fixture
def scan(rng):
    dilated(rng).save("plain.onnx")
    save_nifti("scan.nii", data := 100 * normal(rng, 9, 10, 11), SHEARED)
    return data


def last_above(probabilities, threshold):
    return ((threshold < probabilities.T) * np.arange(1, len(probabilities) + 1)).max(-1).T


def likeliest_above(probabilities, threshold):
    return (1 + probabilities[1:].argmax(0)) * (probabilities[1:].max(0) > threshold)


@pytest.mark.parametrize("window", [None, 4])
@pytest.mark.parametrize("is_included", [False, True])
@pytest.mark.parametrize(
    ("channels", "activation", "threshold"),
    [
        (1, None, 0.8),
        (3, "sigmoid", None),
        (255, "sigmoid", 0.99),
        (256, "sigmoid", 0.99),
        (2, None, 0.2),
        (4, "softmax", 0.4),
    ],
)
def test_thresholds(rng, channels, activation, threshold, is_included, window):
    scores, is_sigmoid = normal(rng, channels, 5, 6, 7), channels == 1 or activation == "sigmoid"
    ending = vx.sigmoid if is_sigmoid else lambda y: vx.softmax(y, 1)
    graph = passing(channels, ending) if is_included else passing(channels)
    graph.settings = vx.Settings(activation=activation, threshold=threshold, window=window)
    probabilities = expit(scores) if is_sigmoid else softmax(scores, 0)
    want = (last_above if is_sigmoid else likeliest_above)(probabilities, threshold or 0.5)
    got = vx.predict(graph, scores, "labels")
    assert np.array_equal(got, want) and got.dtype == (np.uint16 if channels == 256 else np.uint8)
    np.testing.assert_allclose(vx.predict(graph, scores, "probabilities"), probabilities, atol=1e-6)


@pytest.mark.parametrize(("values", "dtype"), [((0, 41, 3), "u1"), ((5, 2035, 5), "u2"), ((0, 1, 70000), "u4")])
def test_label_values_take_the_smallest_type(rng, values, dtype):
    got = vx.predict(passing(3), scores := normal(rng, 3, 4, 5, 6), "labels", label_values=values, size=(4, 5, 4))
    want = np.take(values, scores.argmax(0) * np.isin(np.arange(6), range(1, 5)))
    assert got.dtype == dtype and np.array_equal(got, want)


def test_a_choice_among_outputs(scan):
    x = vx.input("x", dtype="float32")
    vx.Graph([(x * 2).named("double"), (x * 3).named("triple")]).save("two.onnx")
    assert "--output-name" in (said := voxelith("run two.onnx scan.nii -o o.nii", 1)) and "'double', 'triple'" in said
    assert "no output 'single'" in voxelith("convert two.onnx -o m.onnx --output-name single", 1)
    for name, factor in {"triple": 3, "0": 2}.items():
        voxelith(f"run two.onnx scan.nii -o o.nii --overwrite --output-name {name}")
        assert np.array_equal(load("o.nii")[0], factor * scan)


def test_a_model_carries_its_settings(scan):
    voxelith(f"convert plain.onnx -o m.onnx {FLAGS} --labels --label-values 0,2,9 --label-names 'air, \"a, b\",c'")
    stored = json.loads(onnx.load("m.onnx").metadata_props[0].value)
    assert stored["version"] == 1 and stored["label_names"] == ["air", "a, b", "c"]
    shown = voxelith("inspect m.onnx")
    assert "--spacing 1.5,1.5,1.5\n" in shown and "--labels\n" in shown and '"a, b"' in shown
    assert json.loads(voxelith("inspect m.onnx --json"))["settings"] | {"version": 1} == stored

    said = voxelith("run m.onnx scan.nii -o carried.nii")
    assert "16 x 14 x 12 voxels, orientation AIL, spacing 1.5 x 1.5 x 1.5 mm, values 0 to 1" in said
    voxelith(f"run plain.onnx scan.nii -o flags.nii {FLAGS} --labels --label-values 0,2,9")
    want, graph = load("flags.nii")[0], vx.load("m.onnx")
    assert np.array_equal(load("carried.nii")[0], want) and {0, 9} <= set(np.unique(want)) <= {0, 2, 9}
    result = vx.predict(graph, vx.read_volume("scan.nii"))
    assert np.array_equal(result, want) and result.label_names == {0: "air", 2: "a, b", 9: "c"}
    fed = vx.prepare(vx.read_volume("scan.nii"), graph.settings)
    assert np.array_equal(fed.restore(vx.predict(graph, fed)), want)
    with pytest.raises(vx.VolumeError, match=r"does not say how it is oriented.*an affine in Python"):
        vx.predict(graph, scan)

    dropped = " ".join(f"--{name} none" for name in ("orient", "spacing", "size", "scale", "axes", "window"))
    voxelith(f"run m.onnx scan.nii -o bare.nii {dropped} --raw")
    np.testing.assert_allclose(load("bare.nii")[0], vx.predict(vx.load("plain.onnx"), scan), atol=1e-3)
    voxelith("convert m.onnx -o changed.onnx --scale zscore --window none")
    assert "exists already" in voxelith("convert m.onnx -o changed.onnx", 1)
    assert vx.load("changed.onnx").settings == graph.settings.overridden(scale="zscore", window="none")


def test_other_metadata_survives_and_damaged_settings_are_refused(scan):
    model = onnx.load("plain.onnx")
    onnx.helper.set_model_props(model, {"licence": "MIT"})
    onnx.save(model, "m.onnx")
    voxelith("convert m.onnx -o new.onnx --labels")
    assert {entry.key for entry in onnx.load("new.onnx").metadata_props} == {"licence", "voxelith.settings"}
    faults = ["{", "[]", "{}", '{"version": 1, "orient": "RAR"}', '{"version": 1, "colour": 3}', '{"version": 9}']
    for text in faults:
        onnx.helper.set_model_props(model, {"voxelith.settings": text})
        onnx.save(model, "m.onnx")
        with pytest.raises(vx.ModelError, match="a newer Voxelith" if "9" in text else r"'m\.onnx'.*are damaged"):
            vx.load("m.onnx")


def test_averaged_models_must_agree(rng):
    first, second, data = dilated(rng), dilated(rng), normal(rng, 5, 5, 5)
    first.settings, second.settings = vx.Settings(scale="minmax"), vx.Settings(scale="zscore")
    with pytest.raises(vx.ArgumentError, match="differ in scale"):
        vx.predict([first, second], data)
    assert vx.predict([first, second], data, scale="zscore").shape == (3, 5, 5, 5)


def test_names_stay_with_their_class():
    settings = vx.Settings(label_values=(0, 5, 9), label_names={9: "tumour"})
    assert settings.overridden(label_values=(0, 9, 1))._labels(3) == {0: "", 1: "tumour", 9: ""}
    assert vx.Settings(label_values=(0, 1, 1), label_names=["air", "left", "right"])._labels(3)[1] == "left + right"


@pytest.mark.parametrize(
    "flags",
    [
        *("--orient RAP", "--spacing 0", "--spacing 1,2,3,4", "--spacing 1kg", "--size 1.5", "--axes xyz"),
        "--nan nan",
        *("--scale percentile:95,5", "--scale percentile:1,101", "--scale window:1", "--scale window:0,1,0,0"),
        *("--threshold 1", "--activation relu", "--label-values 0,-1,2", "--frame -1", "--input-axes x", "--blend x"),
    ],
)
def test_a_value_that_can_never_work_is_wrong_usage(scan, flags):
    assert flags.split()[0] in voxelith(f"run plain.onnx scan.nii -o o.nii {flags}", 2)


@pytest.mark.parametrize("flag", ["--spacing", "--size"])
def test_two_numbers_do_not_suit_a_3d_network(scan, flag):
    assert f"{flag} takes one number or three" in voxelith(f"run plain.onnx scan.nii -o o.nii {flag} 1,2", 1)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--label-names liver,tumour", "has 2 entries, but there are 3 labels"),
        ("--label-values 0,1,2 --activation sigmoid", "there are 4 labels"),
        ("--window 8,8", "one for each of 3 axes"),
        ("--overlap 0.5", "give a window too"),
    ],
)
def test_convert_stores_nothing_that_could_not_run(scan, flags, words):
    assert words in voxelith(f"convert plain.onnx -o m.onnx {flags}", 1) and not Path("m.onnx").exists()


@pytest.mark.parametrize(
    "content",
    [
        ["air", "é", "b"],
        {"0": "air", "2": "b", "1": "é"},
        {"name": "x", "labels": {"air": 0, "b": 2, "é": 1}},
        {"labels": {"air": "0", "b": "2", "é": "1", "ignore": "3"}},
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_label_files(scan, content, encoding):
    Path("names.json").write_text(json.dumps(content, ensure_ascii=False), encoding)
    voxelith("convert plain.onnx -o m.onnx --label-file names.json --overwrite")
    assert vx.load("m.onnx").settings._labels(3) == {0: "air", 1: "é", 2: "b"}


@pytest.mark.parametrize("text", ["a\nb", '{"a": 1, "b": 1}', '{"1": "a", "1": "b"}', '{"a": [1, 2]}', "3"])
def test_a_label_file_that_is_unclear(scan, text):
    Path("names.json").write_text(text)
    assert "'names.json' is not JSON with names" in voxelith("convert plain.onnx -o m.onnx --label-file names.json", 1)


def test_regions_are_not_taken_for_labels(scan):
    Path("names.json").write_text('{"labels": {"background": 0, "all": [1, 2], "b": 2}, "regions_class_order": [1, 2]}')
    assert "--activation sigmoid" in voxelith("convert plain.onnx -o m.onnx --label-file names.json", 1)


@pytest.mark.parametrize(("name", "shown"), [("Côte é", "Cote e"), ("灰白質", "Label 1")])
def test_a_preview_without_a_font_for_a_name(monkeypatch, name, shown):
    monkeypatch.setattr(preview, "_SYSTEM_FONTS", ("absent.ttf",))
    scan = vx.Volume(np.ones((4, 4, 4), np.uint8))
    for path, text in {"a.png": name, "b.png": shown}.items():
        preview.write_preview(Path(path), scan, scan.like(scan.data, {1: text}))
    assert Path("a.png").read_bytes() == Path("b.png").read_bytes()


def test_what_was_cropped_counts_as_background(scan):
    flags = "--activation sigmoid --threshold 0.3 --size 4 --scale zscore --report o.json --overwrite"
    counted = []
    for output in ("labels", "raw"):
        voxelith(f"run plain.onnx scan.nii -o o.nii --{output} {flags}")
        counted.append(json.loads(Path("o.json").read_text())["cases"][0]["labels"])
    assert counted[0] == counted[1]


def test_names_stay_text_in_every_output(scan):
    graph = vx.load("plain.onnx")
    graph.settings = vx.Settings(output="labels", label_values=(0, 17, 4), label_names=NAMES)
    graph.save("m.onnx")
    voxelith("run m.onnx scan.nii -o o.seg.nrrd --report o.json --preview o.png")
    voxelith("run m.onnx scan.nii -o o.ome.zarr")
    want, image = {17: NAMES[1], 4: NAMES[2]}, SimpleITK.ReadImage("o.seg.nrrd")
    assert {int(image[f"Segment{n}_LabelValue"]): image[f"Segment{n}_Name"] for n in (0, 1)} == want
    assert nrrd.read_header("o.seg.nrrd")["Segment0_Extent"] == "0 8 0 9 0 10"
    properties = zarr.open("o.ome.zarr").attrs["ome"]["image-label"]["properties"]
    assert {each["label-value"]: each["name"] for each in properties[1:]} == want
    assert {x["value"]: x["name"] for x in json.loads(Path("o.json").read_text())["cases"][0]["labels"][1:]} == want
    assert json.dumps(NAMES, ensure_ascii=False) in voxelith("inspect m.onnx")
    for name in ("a\nSegment0_LabelValue:=3", "\x1b[2J", 3):
        with pytest.raises(vx.ArgumentError, match="one line of text"):
            vx.Settings(label_names=["air", name])
    assert "holds labels" in voxelith("run m.onnx scan.nii -o raw.seg.nrrd --raw", 1)


@pytest.mark.parametrize("output", ["labels", "probabilities", "raw"])
def test_the_report(scan, output):
    voxelith(f"run plain.onnx scan.nii -o o.nii --{output} --scale zscore --orient ras --threads 1 --report o.json")
    report = json.loads(Path("o.json").read_text())
    (case,), (model,), result = report["cases"], report["models"], load("o.nii")[0]
    assert [model["sha256"], case["sha256"]] == [
        hashlib.sha256(Path(x).read_bytes()).hexdigest() for x in ("plain.onnx", "scan.nii")
    ]
    assert report["version"] == vx.__version__ and report["options"]["threads"] == 1
    assert report["settings"] == {"output": output, "orient": "RAS", "scale": "zscore"}
    assert (case["input"]["orientation"], case["fed"]["orientation"]) == ("ALS", "RAS")
    counts = np.bincount((result if output == "labels" else result.argmax(0)).ravel())
    assert [label["voxels"] for label in case["labels"]] == counts.tolist()
    assert np.allclose([label["millilitres"] for label in case["labels"]], counts * 1 * 2 * 2.5 / 1000)
    assert "'o.json' exists already" in voxelith("run plain.onnx scan.nii -o other.nii --report o.json", 1)
