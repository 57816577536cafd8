"""Kernels compile for Ampere and Hopper, which takes no GPU. The interpreter must be off."""

import ast
import re
import time
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

import voxelith as vx
from tests.ops.test_ops import gradient_graph, graph_of, make, specialised
from tests.support.samples import SAMPLES, Sample
from voxelith import passes
from voxelith.backends.cuda import gpu
from voxelith.backends.cuda.compiling import binary, compiled, function, is_interpreted
from voxelith.backends.cuda.lowering import CudaLowering
from voxelith.plan.allocation import ResultRegions
from voxelith.plan.tensor import Tensor

pytestmark = pytest.mark.skipif(is_interpreted(), reason="Triton cannot compile while its interpreter is on")

# That a thread block may have. Of the cards with capability 8.x, 8.6 and 8.9 have the least.
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}
each_gpu = pytest.mark.parametrize("capability", SHARED_BYTES)


def codes_of(sample, arrays, capability, algorithm="auto"):
    """Forward and backward."""
    graph, codes = graph_of(sample, arrays), set()
    for part in (specialised(graph._ir), gradient_graph(sample, graph)):
        lowering = CudaLowering(SHARED_BYTES[capability], algorithm, {})
        inputs, results = ([Tensor.dense(x.shape, x.dtype) for x in side] for side in (part.inputs, part.outputs))
        lowering.lower(passes.fuse(passes.expand(part), lowering.fusion_rules), inputs, results)
        plan = lowering.plan.finish(inputs, results, ResultRegions.WHAT_FITS)
        codes |= {kernel.code.get() for kernel in plan.kernels}
    return codes


def instructions(code, capability):
    kernel = compiled(code, capability)
    assert kernel.metadata.shared <= SHARED_BYTES[capability], code.name
    for atomic in re.findall(r"\b(?:atom|red)\.\S+", kernel.asm["ptx"]):
        assert re.search(r"\.(add|max|or)\.[bsu](32|64)$", atomic), "the result would depend on the programs' order"
    return kernel.asm["ptx"]


def test_kernels_load_on_threads_of_which_one_parses_at_a_time(monkeypatch, tmp_path):
    parse, inside, most_inside = ast.parse, [], []

    def slow_parse(*arguments, **options):
        inside.append(None)
        time.sleep(0.01)  # Let the other threads in.
        most_inside.append(len(inside))
        inside.pop()
        return parse(*arguments, **options)

    sample = SAMPLES["softmax"][0]
    codes = codes_of(sample, make(sample, np.float64), 80)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(ast, "parse", slow_parse)
    card = SimpleNamespace(kernels={}, _capability=80, _driver=SimpleNamespace(load=lambda binary: binary.name))
    gpu.Gpu.load(card, codes, threads=4)
    assert len(codes) > 1 and card.kernels == {code: code.name for code in codes} and max(most_inside) == 1


@each_gpu
@pytest.mark.parametrize("name", SAMPLES)
def test_every_op(name, capability):
    for code in set().union(*(codes_of(sample, make(sample, np.float32), capability) for sample in SAMPLES[name])):
        assert "mma" not in instructions(code, capability), "float32 must be exact"


@each_gpu
@pytest.mark.parametrize(
    ("dtype", "algorithm", "channels", "filters"),
    [
        (np.float16, "auto", 1, 5),
        (np.float16, "auto", 21, 21),
        (np.float16, "auto", 128, 256),
        (ml_dtypes.bfloat16, "auto", 64, 64),
        (np.float32, "tf32", 32, 32),
        (np.float32, "tf32", 128, 128),
    ],
)
def test_products_use_the_matrix_instructions(dtype, algorithm, channels, filters, capability):
    sample = Sample(lambda x, w: vx.conv(x, w, padding=1), None, (None, None))
    arrays = [np.empty(shape, dtype) for shape in ((1, channels, 48, 48, 48), (filters, channels, 3, 3, 3))]
    products = [code for code in codes_of(sample, arrays, capability, algorithm) if "tl.dot" in code.source]
    assert {code.name.rsplit("_", 1)[0] for code in products} == {"conv", "weight_gradient"}
    kind = "tf32" if algorithm == "tf32" else "f16" if dtype == np.float16 else "bf16"
    for code in products:
        ptx = instructions(code, capability)
        assert re.search(rf"mma\S*\.f32\.{kind}\.{kind}", ptx), code.name
        # For sm_80, Triton does not pipeline the loads of a weight gradient in halves.
        is_pipelined = capability > 80 or algorithm == "tf32" or code.name.startswith("conv")
        loads = r"cp\.async\.cg.*0x10" + r"|ld\.global\.v4\.b32" * (not is_pipelined)
        assert channels == 1 or re.search(loads, ptx), "the input must arrive in whole vectors"


@each_gpu
@pytest.mark.parametrize(
    ("operator", "shapes", "names"),
    [
        (
            lambda x, w: vx.conv(x, w, groups=8),
            [(1, 8, 32, 32, 32), (8, 1, 3, 3, 3)],
            {"depthwise", "direct_weight_gradient"},
        ),
        (vx.instance_norm, [(1, 2, 1 << 11, 1 << 10, 1 << 10)], {"statistics", "rescale"}),
    ],
)
def test_kernels_that_small_samples_do_not_reach(operator, shapes, names, capability):
    arrays = [np.broadcast_to(np.float16(0), shape) for shape in shapes]
    codes = codes_of(Sample(operator, None, tuple(shapes)), arrays, capability)
    assert names <= {code.name for code in codes if instructions(code, capability)}


def test_a_kernel_takes_its_own_arguments_and_two_more_with_no_c_compiler(monkeypatch, tmp_path):
    """The driver relies on this, whatever the version of Triton."""
    for name, value in {"TRITON_CACHE_DIR": str(tmp_path), "PATH": "", "CC": "no-such-compiler"}.items():
        monkeypatch.setenv(name, value)
    sample = SAMPLES["softmax"][0]
    for code in codes_of(sample, make(sample, np.float32), 80):
        own = len(function(code).arg_names)
        assert re.findall(r"^\s*\.param (\.\w+)", instructions(code, 80), re.MULTILINE) == [".u64"] * (own + 2)
        name, image, threads, _ = binary(code, 80)
        assert (name, image[:4], threads) == (code.name, b"\x7fELF", 32 * code.warps)
