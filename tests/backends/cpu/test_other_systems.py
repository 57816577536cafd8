"""Kernels as Windows and macOS get them. LLVM makes and links their code on any machine, without running it."""

import numpy as np
import pytest

from tests.backends.cpu.test_conv_schedules import HOST, activated, legal_schedules
from tests.support.assembly import calls
from voxelith.backends.cpu import jit
from voxelith.backends.cpu.builder import Builder
from voxelith.backends.cpu.builder.emitter import Register
from voxelith.backends.cpu.driver.generator import build_driver
from voxelith.backends.cpu.kernels.conv.layer import Layer
from voxelith.backends.cpu.kernels.conv.winograd_rows import WinogradRows
from voxelith.backends.cpu.targets import TARGETS
from voxelith.ops.activation import Elu
from voxelith.system.machine_code import loadable_triple

ELF, MACH_O = b"\x7fELF", b"\xcf\xfa\xed\xfe"
WINDOWS = "x86_64-pc-windows-msvc"
on_x86 = pytest.mark.skipif(HOST.architecture != "x86_64", reason="llvmlite assembles only its own CPU's instructions")


def large_frame(target, size):
    """A kernel with a frame of so many bytes, of which it writes one that is only known when it runs."""
    k = Builder(target, np.dtype(np.float32))
    number = k.emit(Register, "i64", "load i64, ptr %arguments")
    place = k.emit(Register, "ptr", f"getelementptr i8, {k.allocate(f'[{size} x i8]')}, {number}")
    k.write(f"store volatile i8 1, {place}")
    return k.module()


@pytest.mark.parametrize(
    ("triple", "vectors", "magic"),
    [
        pytest.param(WINDOWS, "avx512", ELF, marks=on_x86),
        pytest.param(WINDOWS, "sse", ELF, marks=on_x86),
        ("arm64-apple-darwin23.0.0", "neon", MACH_O),
        ("aarch64-unknown-linux-gnu", "neon", ELF),
    ],
)
def test_kernels_link_and_need_only_what_the_system_supplies(monkeypatch, triple, vectors, magic):
    monkeypatch.setattr(jit, "_triple", lambda _: loadable_triple(triple))
    target = TARGETS[vectors]
    layer = Layer(1, 20, 20, (3, 3, 3), (1, 1, 1), (1, 1, 1), epilogue=activated(Elu()))
    kernel = legal_schedules(WinogradRows, target, layer, (1, 1, 1))[0].build().module()
    assert calls(jit.assembly(kernel, target)) <= ({"__chkstk"} if triple == WINDOWS else set())
    for source in (kernel, build_driver(target).module()):
        code = jit.object_code(source, target)
        assert code.startswith(magic) and jit.load(code, target)


@on_x86
def test_windows_probes_a_frame_beyond_a_page(monkeypatch):
    monkeypatch.setattr(jit, "_triple", lambda _: loadable_triple(WINDOWS))
    small, large = (calls(jit.assembly(large_frame(TARGETS["avx2"], size), TARGETS["avx2"])) for size in (64, 4200))
    assert (small, large) == (set(), {"__chkstk"})
    assert jit.load(jit.object_code(large_frame(TARGETS["avx2"], 4200), TARGETS["avx2"]), TARGETS["avx2"])
