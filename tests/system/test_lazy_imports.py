"""Voxelith imports its parts when they are first needed. Whatever worked with eager imports still does."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import voxelith as vx

START = """
import os, signal, sys, threading
import numpy as np, voxelith as vx

x = np.float32([-1, 2])
"""


def python(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", START + script], env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not hasattr(os, "fork"), reason="it forks")
@pytest.mark.parametrize("module", ["voxelith.ops.pool", "voxelith.backends.cpu.kernels.conv.choice"])
def test_a_fork_while_another_thread_imports(module):
    script = f"""
inside, forked = threading.Event(), threading.Event()

def trace(frame, *_):
    if frame.f_globals.get("__name__") == {module!r} and not inside.is_set():
        inside.set()
        forked.wait()

threading.settrace(trace)
threading.Thread(target=lambda: vx.relu(x)).start()
threading.settrace(None)
assert inside.wait(60)
if not (child := os.fork()):
    signal.alarm(60)
    print(vx.relu(x), flush=True)
    os._exit(0)
forked.set()
assert os.waitpid(child, 0)[1] == 0
"""
    assert python(script) == "[0. 2.]\n"


def test_ctrl_c_in_the_first_use_of_a_name():
    script = """
def trace(frame, *_):
    if frame.f_code.co_name == "register" and len(frame.f_globals.get("REGISTRY", ())) == 2:
        raise KeyboardInterrupt

sys.settrace(trace)
try:
    vx.relu
except KeyboardInterrupt:
    print(vx.relu(x))
"""
    assert python(script) == "[0. 2.]\n"


def test_an_import_from_a_zip_file(tmp_path):
    archive = shutil.make_archive(tmp_path / "package", "zip", Path(vx.__file__).parents[1], "voxelith")
    assert python("print('.zip' in vx.__file__, vx.relu(x))", PYTHONPATH=archive) == "True [0. 2.]\n"
