import errno
import os
import re
import signal
import struct
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import nibabel
import numpy as np
import onnx
import pytest
from PIL import Image
from typer.testing import CliRunner

import voxelith as vx
from tests.support.helpers import onnx_model, small_network
from tests.support.systems import COMMAND, quoted
from voxelith.cli import app
from voxelith.errors import extra
from voxelith.inference import execution

OBLIQUE = np.array([[0, -1.6, 1.5, 9], [-1, 0, 0, -4], [0, 1.2, 2, 7], [0, 0, 0, 1]])
RELU = onnx.helper.make_node("Relu", ["x"], ["y"])
OLD = b"an earlier result"


def save(data, name, affine=OBLIQUE):
    nibabel.save(nibabel.Nifti1Image(data, affine), name)


def listing():
    return sorted(path.name for path in Path().iterdir())


def voxelith(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.fixture(autouse=True)
def scan(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(small_network(rng), "model.onnx")
    data = rng.integers(-300, 900, (9, 12, 20)).astype(np.int16)
    save(data, "scan.nii.gz")
    return data


def test_labels_of_the_scaled_scan(scan):
    result = voxelith("run", "model.onnx", "scan.nii.gz", "-o", "out.nii.gz", "--scale", "minmax", "--labels")
    fed, written = result.stderr.splitlines()
    assert (result.exit_code, result.stdout) == (0, "") and re.fullmatch(r"Wrote out.nii.gz in .* s\.", written)
    assert fed == "Feeding the network 9 x 12 x 20 voxels, orientation PLS, spacing 1 x 2 x 2.5 mm, values 0 to 1."
    want = vx.predict(vx.load("model.onnx"), (scan - scan.min()) / np.ptp(scan), "labels")
    out = nibabel.load("out.nii.gz")
    assert out.get_data_dtype() == np.uint8 and np.array_equal(out.dataobj, want) and len(np.unique(want)) > 1
    assert listing() == ["model.onnx", "out.nii.gz", "scan.nii.gz"]


@pytest.mark.parametrize(("flags", "output"), [((), "raw"), (("--probabilities",), "probabilities")])
def test_channels_are_the_fourth_axis_both_ways(rng, flags, output):
    onnx.save(small_network(rng, channels=2), "model.onnx")
    save(data := rng.standard_normal((5, 6, 7, 2), np.float32), "scan.nii")
    result = voxelith("run", "model.onnx", "scan.nii", "-o", "out.nii", "-q", "--preview", "out.png", *flags)
    assert (result.exit_code, result.output) == (0, "") and Path("out.png").exists()
    want = vx.predict(vx.load("model.onnx"), np.moveaxis(data, -1, 0).copy(), output)
    np.testing.assert_allclose(nibabel.load("out.nii").dataobj, np.moveaxis(want, 0, -1), atol=1e-5)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("codes", [(1, 4), (0, 2), (1, 0), (0, 0)])
def test_geometry_is_kept_and_value_scaling_is_not(scan, kind, codes):
    image = kind(scan[..., None], None, kind.header_class(endianness=">"), dtype=np.int16)
    image.header.set_qform(OBLIQUE, codes[0])
    image.header.set_sform(OBLIQUE + np.eye(4, k=1) * [0, 0.3, 0, 0], codes[1])
    image.header.set_slope_inter(0.5, 3)
    image.header.set_xyzt_units("micron")
    image.header["cal_max"] = 900
    nibabel.save(image, "Tête 1.NII")
    assert voxelith("run", "model.onnx", "Tête 1.NII", "-o", "ré sult.NII.GZ", "--labels").exit_code == 0
    source, out = nibabel.load("Tête 1.NII"), nibabel.load("ré sult.NII.GZ")
    assert type(out) is kind and (out.header["qform_code"], out.header["sform_code"]) == codes
    for read in (
        lambda i: i.affine,
        lambda i: i.get_qform(),
        lambda i: i.get_sform(),
        lambda i: i.header.get_zooms()[:3],
    ):
        assert np.array_equal(read(out), read(source))
    assert out.header.get_xyzt_units()[0] == "micron" and out.header["cal_max"] == 0
    assert np.array_equal(out.dataobj, vx.predict(vx.load("model.onnx"), scan * 0.5 + 3, "labels"))


def test_the_preview_is_the_same_for_any_voxel_order():
    data = np.zeros((20, 30, 40), np.float32)
    data[12:18, 18:28, 25:38] = 1  # right, anterior, superior
    onnx.save(onnx_model([RELU], {}), "model.onnx")
    upright = nibabel.Nifti1Image(data, np.diag([2, 1.3, 1, 1]))
    pictures, flags = [], ("--labels", "--preview", "o.png", "--overwrite")
    for image in (upright, upright.as_reoriented([[2, -1], [0, 1], [1, -1]])):
        nibabel.save(image, "box.nii")
        assert voxelith("run", "model.onnx", "box.nii", "-o", "o.nii", *flags).exit_code == 0
        pictures.append(np.asarray(Image.open("o.png")))
    assert np.array_equal(*pictures)
    for panel in np.split(np.ptp(pictures[0], axis=-1) > 30, 3, axis=1):
        rows, columns = np.nonzero(panel)
        assert rows.max() < len(panel) / 2 < columns.min()


@pytest.mark.parametrize(("place", "form", "value"), [(108, "f", 0), (108, "f", 348), (254, "h", 9), (80, "f", 0)])
def test_headers_with_common_faults_give_the_same_values_quietly(scan, capfd, place, form, value):
    onnx.save(onnx_model([RELU], {}), "model.onnx")
    faulty = bytearray(nibabel.Nifti1Image(scan, OBLIQUE).to_bytes())
    struct.pack_into(form, faulty, place, value)
    Path("faulty.nii").write_bytes(faulty)
    result = voxelith("run", "model.onnx", "faulty.nii", "-o", "out.nii", "--quiet")
    assert (result.exit_code, result.output, capfd.readouterr().err) == (0, "", "")
    assert np.array_equal(nibabel.load("out.nii").dataobj, np.maximum(scan, 0))


def test_a_file_is_not_confused_with_its_namesake_in_another_case(scan):
    save(scan, "scan.nii", np.eye(4))
    Path("scan.Nii").write_bytes(nibabel.Nifti1Image(scan, OBLIQUE).to_bytes())
    assert voxelith("run", "model.onnx", "scan.Nii", "-o", "out.nii").exit_code == 0
    np.testing.assert_allclose(nibabel.load("out.nii").affine, OBLIQUE)


def test_more_classes_than_nifti1_holds(rng):
    save(np.ones((1, 1, 2), np.float32), "scan.nii")
    vx.predict_file(vx.Graph(vx.conv(vx.input("x"), np.ones((40000, 1, 1, 1, 1), "f"))), "scan.nii", "out.nii")
    assert nibabel.load("out.nii").shape == (1, 1, 2, 40000)


def test_a_preview_of_small_logits_shows_what_labels_would(rng):
    save(rng.random((6, 7, 8), np.float32) / 3, "scan.nii")
    for output in ("raw", "labels"):
        vx.predict_file(vx.Graph(vx.relu(vx.input("x"))), "scan.nii", f"{output}.nii", output, preview=f"{output}.png")
    assert Path("raw.png").read_bytes() == Path("labels.png").read_bytes()


def cut(name, length):
    Path(name).write_bytes(Path(name).read_bytes()[:length])


def spoil_checksum():
    whole = Path("scan.nii.gz").read_bytes()
    Path("scan.nii.gz").write_bytes(whole[:-8] + bytes(4) + whole[-4:])


def absent():
    """The system's words for a file that is not there."""
    with pytest.raises(FileNotFoundError) as raised:
        Path("absent").stat()
    return raised.value.strerror


def unsupported_ops():
    nodes = [onnx.helper.make_node("Sin", ["x"], ["a"]), onnx.helper.make_node("Cos", ["a"], ["y"])]
    onnx.save(onnx_model(nodes, {}), "model.onnx")


@pytest.mark.parametrize(
    ("prepare", "change", "words"),
    [
        (None, {"model": "."}, "The folder '.' is not a model"),
        (None, {"model": "absent.onnx"}, "Cannot read the model 'absent.onnx': " + absent()),
        (None, {"model": "scan.nii.gz"}, "'scan.nii.gz' is not an ONNX model"),
        (lambda: cut("model.onnx", 300), {}, "'model.onnx' is not an ONNX model, or is truncated"),
        (unsupported_ops, {}, "lacks: Cos, Sin"),
        (lambda: vx.Graph(vx.amax(vx.input("x"), 2)).save("model.onnx"), {}, "no place on the input's grid"),
        (None, {"input": "absent.nii"}, "Cannot read the volume 'absent.nii': No such file"),
        (None, {"input": "model.onnx"}, "'model.onnx' is not NIfTI, MGZ"),
        (lambda: Path("scan.nii.gz").write_text("text" * 200), {}, "is not a NIfTI file"),
        (lambda: cut("scan.nii.gz", 0), {}, "is not a NIfTI file"),
        (lambda: cut("scan.nii.gz", 2000), {}, "'scan.nii.gz' is truncated or damaged"),
        (lambda: (save(np.ones((9, 9, 9)), "a.nii"), cut("a.nii", 999)), {"input": "a.nii"}, "truncated or damaged"),
        (spoil_checksum, {}, "CRC check failed"),
        (lambda: save(np.ones((4, 4, 4, 3)), "scan.nii.gz"), {}, "may be time or channels"),
        (lambda: save(np.ones((4, 4, 4), np.complex64), "scan.nii.gz"), {}, "not a grid of real numbers"),
        (lambda: onnx.save(onnx_model([RELU], {}, (1, 1, 8)), "model.onnx"), {}, "needs a 2-D or a 3-D network"),
        (lambda: save(np.full((4, 4, 4), np.nan), "scan.nii.gz"), {}, "NaN or infinite. --nan"),
        (None, {"output": "absent/out.nii"}, "The folder 'absent' does not exist"),
        (None, {"output": "model.onnx/out.nii"}, f"Cannot write {quoted('model.onnx/out.nii')}"),
        (lambda: Path("folder.nii").mkdir(), {"output": "folder.nii"}, "It is a folder"),
        (None, {"output": "out.h5"}, "must end in .nii, .nii.gz, .mgz"),
        (None, {"output": "./scan.nii.gz"}, "The output would replace the input"),
        (None, {"preview": "absent/out.png"}, f"Cannot write {quoted('absent/out.png')}"),
    ],
)
def test_bad_input_gives_one_message_before_the_work(monkeypatch, prepare, change, words):
    Path("out.nii").write_bytes(OLD)
    if prepare:
        prepare()
    monkeypatch.setattr(execution, "run_job", lambda *_, **__: pytest.fail("the network ran"))
    before = listing()
    a = {"model": "model.onnx", "input": "scan.nii.gz", "output": "out.nii", "preview": "out.png", **change}
    result = voxelith(
        "run", a["model"], a["input"], "-o", a["output"], "--preview", a["preview"], "--scale", "minmax", "--overwrite"
    )
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ") and result.stderr.count("\n") == 1 and words in result.stderr
    assert Path("out.nii").read_bytes() == OLD and listing() == before


@pytest.fixture
def interruptible():
    """A shell's background job inherits SIGINT ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("interruptible")
@pytest.mark.parametrize(("fault", "code"), [(None, 1), (signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_write_that_stops_halfway_leaves_the_old_output(monkeypatch, fault, code):
    def stop(_, stream):
        stream.write(b"half")
        if fault:
            signal.raise_signal(fault)
        raise OSError(errno.ENOSPC, "No space left")

    Path("out.nii").write_bytes(OLD)
    monkeypatch.setattr(nibabel.Nifti1Header, "write_to", stop)
    assert voxelith("run", "model.onnx", "scan.nii.gz", "-o", "out.nii", "--overwrite").exit_code == code
    assert Path("out.nii").read_bytes() == OLD and len(listing()) == 3


@pytest.mark.parametrize("flags", [("--scale", "log"), ("--threads", "0"), ("--labels", "--probabilities")])
def test_wrong_usage(flags):
    assert voxelith("run", "model.onnx", "scan.nii.gz", "-o", "out.nii", *flags).exit_code == 2


def test_version():
    assert voxelith("--version").stdout == f"voxelith {vx.__version__}\n"


@pytest.mark.parametrize("quiet", [False, True])
@pytest.mark.skipif(not hasattr(os, "openpty"), reason="Windows has no such terminals")
def test_a_terminal_gets_a_progress_bar(quiet):
    ours, theirs = os.openpty()
    command = [*COMMAND, "run", "model.onnx", "scan.nii.gz", "-o", "out.nii"]
    subprocess.run(command + ["--quiet"] * quiet, stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    os.write(theirs, b"END")
    shown = b""
    while not shown.endswith(b"END"):
        shown += os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
    assert shown == b"END" if quiet else b"100%" in shown


def test_no_bar_is_started_without_a_terminal(monkeypatch):
    monkeypatch.setattr("rich.progress.Progress", lambda *_, **__: pytest.fail("old ones print an empty line"))
    assert voxelith("run", "model.onnx", "scan.nii.gz", "-o", "out.nii").exit_code == 0


def test_demo():
    pytest.importorskip("nilearn")
    result = voxelith("demo", "-o", "new/folder")
    scores = [float(score) for score in re.findall(r"matter (\d\.\d+)", result.stdout)]
    assert result.exit_code == 0 and len(scores) == 2 and min(scores) > 0.9
    assert nibabel.load("new/folder/tissue.nii.gz").shape == (197, 233, 189) and Path("new/folder/tissue.png").exists()

    written = Path("new/folder/tissue.nii.gz").stat().st_mtime_ns
    assert voxelith("demo", "-o", "new/folder").exit_code == 0
    assert Path("new/folder/tissue.nii.gz").stat().st_mtime_ns == written
    Path("tissue.nii.gz").write_bytes(OLD)
    assert "is not the demo's" in voxelith("demo", "-o", ".").stderr and Path("tissue.nii.gz").read_bytes() == OLD


def test_demo_without_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "nilearn", None)
    result = voxelith("demo")
    assert result.exit_code == 1 and 'pip install ".[demo]"' in result.stderr and not Path("voxelith-demo").exists()


def test_profile(monkeypatch):
    monkeypatch.setattr("voxelith.runtime.ceilings.ceilings", lambda threads: (1e11, 1e10))
    result = voxelith("run", "model.onnx", "scan.nii.gz", "-o", "out.nii", "--labels", "--profile")
    heading, first, second, total, _, ceilings = result.stdout.splitlines()
    assert re.split(r"\s{2,}", heading) == ["layer", "ms", "of all", "of FMA", "of copy", "kernel"]
    assert first.startswith("a ") and first.endswith("+ relu") and second.endswith("matrix product + argmax")
    assert total.startswith("total") and "FMA 100 GFLOP/s, copy 10.0 GB/s" in ceilings


def test_cuda_without_its_extra_never_falls_back_to_the_cpu(monkeypatch):
    onnx.save(onnx_model([RELU], {}), "relu.onnx")
    save(np.ones((4, 4, 4), np.float32), "ones.nii")
    program = "import sys; sys.modules['triton'] = None; from voxelith.cli import app; app()"
    arguments = ["run", "relu.onnx", "ones.nii", "-o", "never.nii", "--device", "cuda"]
    monkeypatch.setenv("COLUMNS", "300")
    done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert done.returncode == 1 and 'pip install ".[cuda]"' in done.stderr and not Path("never.nii").exists()


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (
            lambda x: x + vx.input("mask"),
            "The network takes 2 inputs, with 1 and 1 channel(s), but 'scan.nii.gz' has 1. Name one file for each "
            "input in that order, one file for each channel, or one file with all the channels.",
        ),
        (lambda x: vx.concat([x, x]), "One volume must give one result, but the network gives (2, 1, 9, 12, 20)."),
    ],
)
def test_an_unfit_network_is_refused_without_naming_a_python_function(build, words):
    vx.Graph(build(vx.input("x"))).save("model.onnx")
    assert voxelith("run", "model.onnx", "scan.nii.gz", "-o", "out.nii").stderr == f"Error: {words}\n"


def test_a_missing_extra_is_an_import_error_with_a_command_that_needs_no_checkout(monkeypatch):
    with (
        pytest.raises(ImportError, match=r'python\S* -m pip install "zarr>=[\d.]+"$'),
        extra("zarr"),
    ):
        raise ModuleNotFoundError("No module named 'zarr'")
    monkeypatch.setattr(metadata, "requires", lambda _: metadata.distribution("no such package"))
    with pytest.raises(vx.VoxelithError, match=r'pip install "\.\[zarr\]"$'), extra("zarr"):
        raise ModuleNotFoundError("No module named 'zarr'")
