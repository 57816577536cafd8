"""Tells what to do with a path that holds no model that can be opened, but something that leads to one."""

import zipfile
from io import BytesIO
from pathlib import Path

from voxelith.errors import ModelError
from voxelith.formats.nnunet.folder import is_results_folder

_FROM_TORCH = (
    """    vx.from_torch(network, torch.zeros(1, 1, 96, 96, 96)).save("model.onnx")  # a shape that it takes"""
)
_STATE_DICT = f"""holds weights, but not the network that they belong to. In Python, with your own class:
    network = MyNetwork()
    network.load_state_dict(torch.load("weights.pt", map_location="cpu"))
{_FROM_TORCH}"""
_KERAS = """is a Keras model. In Python, with Keras 3 and KERAS_BACKEND=torch in the environment:
    network = keras.saving.load_model("model.keras", compile=False)
    vx.from_torch(network, torch.zeros(1, 96, 96, 96, 1)).save("model.onnx")  # a shape that it takes"""
_BUNDLE = f"""is a MONAI bundle, whose network is made by Python code. In Python, with MONAI:
    parser = monai.bundle.ConfigParser()
    parser.read_config("bundle/configs/inference.json")
    network = parser.get_parsed_content("network_def")
    network.load_state_dict(torch.load("bundle/models/model.pt", map_location="cpu"))
{_FROM_TORCH}
Then give `voxelith convert` the preprocessing of inference.json as settings."""


def check_is_no_other_format(path: Path) -> None:
    """Refuse a file that another library saved. No ONNX file begins as these do."""
    try:
        with path.open("rb") if path.is_file() else BytesIO() as file:
            start = file.read(9)
    except (OSError, ValueError):
        return  # The reader says why.
    suffix, folder, is_zip = path.suffix.lower(), path.absolute().parent.parent, start.startswith(b"PK\x03\x04")
    if start.startswith(b"\x89HDF") or (is_zip and suffix == ".keras"):
        raise ModelError(f"{str(path)!r} {_KERAS}")
    if is_zip and not zipfile.is_zipfile(path):
        raise ModelError(f"{str(path)!r} is a truncated zip archive. Copy or download it again.")
    if is_zip and suffix == ".zip":
        raise ModelError(f"{str(path)!r} is a zip archive. Unpack it, and name the model or results folder in it.")
    if is_zip or start.startswith(b"\x80\x02\x8a") or (suffix, start[8:]) == (".safetensors", b"{"):
        check_is_no_part_of(folder, path)
        raise ModelError(f"{str(folder)!r} {_BUNDLE}" if _is_bundle(folder) else f"{str(path)!r} {_STATE_DICT}")


def check_is_no_part_of(folder: Path, file: Path) -> None:
    if is_results_folder(folder):
        raise ModelError(f"{str(file)!r} is a part of an nnU-Net model. Name its results folder, {str(folder)!r}.")


def for_folder(path: Path) -> ModelError:
    """Return the error for a folder that is no results folder."""
    if _is_bundle(path):
        return ModelError(f"{str(path)!r} {_BUNDLE}")
    if (path / "saved_model.pb").is_file():
        command = "python -m tf2onnx.convert --saved-model FOLDER --output model.onnx"
        return ModelError(f"{str(path)!r} is a TensorFlow SavedModel. With tf2onnx, this exports it:\n    {command}")
    near = [path.absolute().parent, *sorted(path.glob("*__*__*")), *sorted(path.glob("Dataset*/*__*__*"))]
    if found := [repr(str(folder)) for folder in near if is_results_folder(folder)]:
        return ModelError(f"{str(path)!r} is not itself an nnU-Net results folder. Name {' or '.join(found[:8])}.")
    if (path / "plans.pkl").is_file():
        return ModelError(f"{str(path)!r} is a results folder of nnU-Net v1, and Voxelith reads those of v2.")
    return ModelError(
        f"The folder {str(path)!r} is not a model. An nnU-Net results folder has plans.json, dataset.json and a "
        "subfolder for each fold, such as fold_0."
    )


def _is_bundle(folder: Path) -> bool:
    return (folder / "configs" / "metadata.json").is_file()
