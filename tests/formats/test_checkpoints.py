"""The reader of PyTorch's checkpoints builds only data, and gives a clear error on any damage."""

import collections
import os
import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import voxelith as vx
from tests.support.nnunet_folders import random_weights, save_checkpoint, save_folder
from voxelith.formats.pytorch import unpickling
from voxelith.formats.pytorch.checkpoint import open_checkpoint
from voxelith.formats.pytorch.unpickling import Call, unpickle

pytestmark = pytest.mark.usefixtures("here")


class Calling:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def rewrite(path, change, **options):
    """Replace each entry of an archive by change(name, contents), with a valid checksum."""
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", **options) as archive:
        for name, contents in entries.items():
            archive.writestr(name, change(name, contents))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_plain_data_comes_back(protocol):
    shared = [1, 2**70, -3.5, None, True, False, "größe"]
    data = {"a": shared, "b": ((), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)), "c": collections.OrderedDict(x=shared)}
    assert (found := unpickle(pickle.dumps(data | {3: "dropped"}, protocol))) == data
    assert found["a"] is found["c"]["x"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_tensors_and_views_come_back(dtype):
    whole = torch.arange(120).reshape(2, 3, 4, 5).to(dtype)
    saved = {"whole": whole, "view": whole[1, :, ::2].permute(2, 0, 1), "parameter": torch.nn.Parameter(whole[0])}
    torch.save(saved, "saved.pt")
    with open_checkpoint(Path("saved.pt")) as checkpoint:
        for name, tensor in saved.items():
            array = checkpoint.array(checkpoint.contents[name])
            assert array.dtype == np.float32 and array.flags.owndata and np.array_equal(array, tensor.detach().float())


def test_what_a_checkpoint_names_is_neither_run_nor_imported(tmp_path, monkeypatch):
    Path("planted.py").write_text("open('imported', 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    path = (folder := save_folder(folds=[0])) / "fold_0" / "checkpoint_final.pth"
    save_checkpoint(path, random_weights(), logging=[Calling(os.system, "touch ran"), Calling(os.getcwd)])
    rewrite(path, lambda _, contents: contents.replace(b"posix\ngetcwd", b"planted\ngetcwd"))
    assert vx.load(folder).parameters
    save_checkpoint(path, random_weights() | {"decoder.seg_layers.0.bias": Calling(os.system, "touch ran")})
    with pytest.raises(vx.ModelError, match=r"seg_layers\.0\.bias': it is not a tensor of floats"):
        vx.load(folder)
    torch.save(Calling(os.system, "touch ran"), "model.pt")
    with pytest.raises(vx.ModelError, match="not the network"):
        vx.load("model.pt")
    assert not Path("ran").exists() and not Path("imported").exists() and "planted" not in sys.modules


def test_the_optimisers_state_is_not_unpacked():
    path = (folder := save_folder(folds=[0])) / "fold_0" / "checkpoint_final.pth"
    contents, state = path.read_bytes(), np.full(64, 7, np.float32).tobytes()
    assert state in contents
    path.write_bytes(contents.replace(state, bytes(len(state))))  # Its checksum no longer holds.
    assert vx.load(folder).parameters


def test_a_damaged_weight_is_noticed():
    path = (folder := save_folder(folds=[0])) / "fold_0" / "checkpoint_final.pth"
    weight = random_weights()["decoder.transpconvs.0.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    with pytest.raises(vx.ModelError, match=r"checkpoint_final\.pth.*damaged.*CRC"):
        vx.load(folder)


@pytest.mark.parametrize(
    ("offset", "shape", "strides"),
    [
        (1, (6,), (1,)),
        (0, (2, 3), (4, 1)),
        (0, (2**40, 2**40), (0, 0)),
        (5, (6,), (-1,)),
        (0, (2, 3), (1,)),
        (0, ("6",), (1,)),
    ],
)
def test_a_tensor_must_lie_within_its_data(offset, shape, strides):
    torch.save(torch.ones(6), "saved.pt")
    with open_checkpoint(Path("saved.pt")) as checkpoint, pytest.raises(vx.ModelError, match="its data"):
        checkpoint.array(Call(checkpoint.contents.function, (checkpoint.contents.arguments[0], offset, shape, strides)))


def test_the_limits(monkeypatch):
    torch.save(torch.ones(6), "saved.pt")
    rewrite("saved.pt", lambda _, contents: contents, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(vx.ModelError, match="compressed"), open_checkpoint(Path("saved.pt")):
        pass
    # A huge place in the memo, and a key that is nested too deeply to hash.
    assert unpickle(b"}r\xff\xff\xff\x7f)" + b"\x85" * 200_000 + b"Ns.") == {}
    with pytest.raises(vx.ModelError, match="damaged"):
        unpickle(b"\x8e" + (2**62).to_bytes(8, "little") + b".")
    monkeypatch.setattr(unpickling, "_MOST_INSTRUCTIONS", 100)
    with pytest.raises(vx.ModelError, match="more than 100 instructions"):
        unpickle(pickle.dumps(list(range(100))))


def mutated(rng, contents):
    data = bytearray(contents)
    for _ in range(rng.integers(1, 4)):
        at, other, length = *rng.integers(len(data), size=2), rng.integers(1, 24)
        spans = [(1, rng.bytes(1)), (length, b""), (0, data[other : other + length]), (4, b"\xff\xff\xff\x7f")]
        count, new = spans[rng.integers(len(spans))]
        data[at : at + count] = new
    return bytes(data)


@pytest.mark.parametrize("part", ["the archive", "its directory", "the pickle"])
def test_any_damage_gives_a_model_or_a_model_error(rng, rounds, part):
    path = (folder := save_folder(folds=[0])) / "fold_0" / "checkpoint_final.pth"
    original, refused = path.read_bytes(), 0
    kept = original.index(b"PK\x01\x02") * (part == "its directory")
    for _ in range(count := rounds(150)):
        if part == "the pickle":
            path.write_bytes(original)
            rewrite(path, lambda name, contents: mutated(rng, contents) if name.endswith(".pkl") else contents)
        else:
            path.write_bytes(original[:kept] + mutated(rng, original[kept:]))
        try:
            vx.load(folder)
        except vx.ModelError as error:
            assert folder.name in str(error) and len(str(error)) < 2000
            refused += 1
    assert refused > count // 2
