"""The manual's examples run, and it covers what is public. CONTRIBUTING.md says which blocks are run."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

import voxelith as vx
import voxelith.torch
from voxelith import nn
from voxelith.cli import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands


def read(name):
    return (ROOT / name).read_text("utf-8")


def blocks(page, *kinds):
    return re.findall(rf"^```({'|'.join(kinds)})\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


def commands(block):
    return [shlex.split(line, comments=True) for line in block.replace("\\\n", "").splitlines()]


def each_page_with(*kinds):
    return pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, *kinds)], ids=lambda page: page.name)


def make_stand_ins(rng):
    """For the files that the commands name."""
    image = vx.input("image", (None, 1, None, None, None))
    for name, classes in {"model": 3, "atlas104": 104}.items():
        vx.Graph(nn.Conv(classes, 1)(image)).save(f"{name}.onnx")
    vx.Graph(vx.concat([0.5 - image, image - 0.5], 1)).save("mindgrab.onnx")
    Path("regions.json").write_text(json.dumps([f"region {n}" for n in range(104)]))
    for name in ("scan", "t1"):
        vx.write_volume(f"{name}.nii.gz", vx.Volume(rng.integers(0, 256, (10, 12, 14), np.uint8), np.eye(4)))
    for path in ROOT.glob("tests/conformance/checkpoints/unet3d-*"):
        shutil.copy(path, path.name.replace("unet3d", "unet"))


@each_page_with("python", "sh")
def test_examples_run_and_print_what_their_comments_say(page, here, rng, capsys):
    if blocks(page, "sh"):
        make_stand_ins(rng)
    names = {}
    for kind, code in blocks(page, "python", "sh"):
        if kind == "python":
            exec(compile(code, str(page), "exec"), names)
            assert capsys.readouterr().out.splitlines() == re.findall(r"^print\(.*\)  # (.*)$", code, re.MULTILINE)
        for program, *arguments in commands(code) if kind == "sh" else ():
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
            assert (program, result.exit_code) == ("voxelith", 0), result.output


def test_commands_that_are_not_run_parse():
    text = "\n".join(code for page in PAGES for _, code in blocks(page, "text")).replace("\\\n", "")
    lines = re.findall(r"^voxelith .*", text, re.MULTILINE)
    assert lines
    for _, name, *arguments in commands("\n".join(lines)):
        COMMANDS[name].make_context(name, arguments)


def test_the_reference_names_every_operator():
    page = read("docs/operators.md")
    operators = [name for name in vx.__all__ if hasattr(getattr(vx, name), "__wrapped__") or name.endswith("_size")]
    assert operators and [name for name in operators if not re.search(rf"`{name}[(`]", page)] == []


def test_the_manual_names_every_flag():
    flags = {max(x.opts, key=len) for command in COMMANDS.values() for x in command.params if x.opts[0][0] == "-"}
    assert flags - set(re.findall(r"--[a-z-]+", "\n".join(map(read, PAGES)))) == set()


@pytest.mark.parametrize("module", [vx, nn, voxelith.torch], ids=lambda module: module.__name__)
def test_every_public_name_has_a_docstring_for_the_api_page(module):
    docstrings = {name: getattr(module, name).__doc__ for name in module.__all__}
    assert [name for name, text in docstrings.items() if not text or text.startswith(f"{name}(")] == []


def test_the_readme_lists_every_page():
    assert set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", read("README.md"), re.MULTILINE)) == {x.name for x in PAGES[1:]}


def test_both_kinds_of_ci_call_the_same_targets():
    (targets,) = re.findall(r"target: \[(.*)\]", read(".github/workflows/ci.yml"))
    assert targets.split(", ") == re.findall(r"^make (.*)$", read(".ci/run"), re.MULTILINE)
